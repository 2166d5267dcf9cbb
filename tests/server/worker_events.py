"""A connector whose tensor-parallel workers each report the same labelled events."""

from vllm.distributed.kv_transfer.kv_connector.v1.lmcache_connector import LMCacheKVEvents

from vllm_kvevents._sandbox.offload_connector import SandboxOffloadConnector
from vllm_kvevents.block_pool_ext import OriginBlockStored


class WorkerEventsConnector(SandboxOffloadConnector):
    _reported = False
    _from_workers = None

    def get_kv_connector_kv_cache_events(self):
        if self._reported:
            return None
        self._reported = True
        events = LMCacheKVEvents(num_workers=1)  # vLLM's container around KVEventAggregator
        events.add_events(
            [
                OriginBlockStored([1], None, [2], 1, None, "WORKER", None, origin=origin)
                for origin in ("NEW", "REUSED", "PROMOTED")
            ]
        )
        return events

    def update_connector_output(self, connector_output):
        if connector_output.kv_cache_events is not None:
            self._from_workers = connector_output.kv_cache_events

    def take_events(self):
        events, self._from_workers = self._from_workers, None
        if events is None:
            return []
        assert (events.get_number_of_workers(), len(events.get_all_events())) == (2, 6)
        return events.aggregate().get_all_events()
