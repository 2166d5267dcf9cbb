"""An offload tier for the sandbox, where vLLM's own offload workers cannot run: they need CUDA.

The tier remembers the blocks of finished requests, and loads them back asynchronously. The
sandbox computes no KV, so no data is copied.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    SupportsHMA,
)
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.request import Request

_CAPACITY_BLOCKS = 1 << 16


@dataclass
class _Loads(KVConnectorMetadata):
    request_ids: set[str]


class SandboxOffloadConnector(KVConnectorBase_V1, SupportsHMA):
    """A KV connector that keeps the hashes of the most recently offloaded blocks."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._block_size: int
        self._block_size, hash_size = resolve_kv_cache_block_sizes(kv_cache_config, vllm_config)
        self._hashes_per_block: int = self._block_size // hash_size
        self._offloaded: OrderedDict[bytes, None] = OrderedDict()
        self._loading: set[str] = set()

    def _hashes(self, request: Request, num_tokens: int) -> list[bytes]:
        """The hash of each full block within the request's first `num_tokens`."""
        step = self._hashes_per_block
        hashes = request.block_hashes[step - 1 :: step]
        return hashes[: num_tokens // self._block_size]

    # The scheduler's half

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """How many tokens past the local hit the tier has, and whether it will load any."""
        hashes = self._hashes(request, request.num_tokens - 1)
        num_tokens = 0
        for block_hash in hashes[num_computed_tokens // self._block_size :]:
            if block_hash not in self._offloaded:
                break
            num_tokens += self._block_size
        return num_tokens, num_tokens > 0

    def update_state_after_alloc(
        self, request: Request, blocks: Any, num_external_tokens: int
    ) -> None:
        """Note that the request has blocks to load into."""
        if num_external_tokens:
            self._loading.add(request.request_id)

    def build_connector_meta(self, scheduler_output: Any) -> _Loads:
        """Hand this step's loads to the worker."""
        loads = self._loading
        self._loading = set()
        return _Loads(loads)

    def request_finished_all_groups(self, request: Request, block_ids: Any) -> tuple[bool, None]:
        """Offload the request's full blocks. vLLM may free them at once."""
        for block_hash in self._hashes(request, request.num_computed_tokens):
            self._offloaded[block_hash] = None
            self._offloaded.move_to_end(block_hash)
        while len(self._offloaded) > _CAPACITY_BLOCKS:
            self._offloaded.popitem(last=False)
        return False, None

    # The worker's half

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Take the loads that the scheduler sent."""
        self._loading |= self._get_connector_metadata().request_ids

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        """Report every load as finished, as there is no data to wait for."""
        loaded = self._loading
        self._loading = set()
        return None, loaded

    def wait_for_layer_load(self, layer_name: str) -> None:
        """No layer runs."""

    def save_kv_layer(self, *args: Any, **kwargs: Any) -> None:
        """No layer runs."""

    def wait_for_save(self) -> None:
        """Nothing is copied."""
