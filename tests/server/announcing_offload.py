"""The sandbox's offload tier, announcing its blocks as vLLM's offload connector does."""

from vllm.distributed.kv_events import BlockStored
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash

from vllm_kvevents._sandbox.offload_connector import SandboxOffloadConnector


class AnnouncingOffloadConnector(SandboxOffloadConnector):
    _announced = frozenset()

    def take_events(self):
        news = [each for each in self._offloaded if each not in self._announced]
        self._announced = frozenset(self._offloaded)
        hashes = [maybe_convert_block_hash(each) for each in news]
        return [BlockStored(hashes, None, [], 0, None, "CPU", None, group_idx=0)] if news else []
