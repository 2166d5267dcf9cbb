"""What the labelling relies on inside vLLM, and where the supported releases differ.

Private or undocumented names, all checked by `missing_names`:

Scheduler
    `__init__` has built `kv_cache_manager` when it returns, and no block is cached yet.
    `_update_from_kv_xfer_finished` learns that asynchronous loads are over.
    `_update_waiting_for_remote_kv` caches a load. A failed one has already cut
    `request.num_computed_tokens` back to the valid prefix.
    `kv_event_publisher` has sent nothing yet, and may be replaced by one that serves snapshots.
    `kv_events_config` and `parallel_config.data_parallel_index` are what it was made from.
KVCacheCoordinator
    `allocate_new_computed_blocks` is called once for each admission with a hit or a load, when
    it can no longer fail and before any of its blocks is cached.
    `emit_cached_block_events` is the stock reuse report, sent at every lookup.
    `single_type_managers` each have `block_pool`, `block_size` and `req_to_blocks`.
BlockPool
    `cache_full_blocks` and `cache_partial_block` are the only ways for a hash to gain a copy.
    `_emit_block_removed_events` is told of every copy that goes, except in a reset.
    `enable_kv_cache_events` switches the pool's own events off, and nothing else.
    `kv_event_queue`, `cached_block_hash_to_block` and `cached_block_hashes_by_block`.
    A key is the block hash followed by four bytes of group id.
HiSparse
    `SharedEventQueueBlockPool` is the only other pool on the scheduler's event queue.

The places where the patch adds lines are in `_patch/edits.py`.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.core import kv_cache_utils
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.hisparse.block_pool import SharedEventQueueBlockPool
from vllm.v1.request import Request

__all__ = ["SharedEventQueueBlockPool"]

GROUP_ID_BYTES = 4

_SCHEDULER_NAMES = ("_update_from_kv_xfer_finished", "_update_waiting_for_remote_kv", "requests")
_COORDINATOR_NAMES = ("allocate_new_computed_blocks", "emit_cached_block_events")
_POOL_NAMES = (
    "_emit_block_removed_events",
    "cache_partial_block",
    "cached_block_hash_to_block",
    "cached_block_hashes_by_block",
    "kv_event_queue",
)


def missing_names(scheduler: Any) -> list[str]:
    """The names that this scheduler lacks. A fork may differ from the release that it claims."""
    manager = scheduler.kv_cache_manager
    return [
        f"{type(owner).__name__}.{name}"
        for owner, names in (
            (scheduler, _SCHEDULER_NAMES),
            (manager.coordinator, _COORDINATOR_NAMES),
            (manager.block_pool, _POOL_NAMES),
        )
        for name in names
        if not hasattr(owner, name)
    ]


def pools(scheduler: Any) -> list[BlockPool]:
    """The pools that write to the scheduler's event queue. A connector's own pool is not one."""
    manager = scheduler.kv_cache_manager
    group_pools = (group.block_pool for group in manager.coordinator.single_type_managers)
    return list(dict.fromkeys((manager.block_pool, *group_pools)))


def observe_admissions(scheduler: Any, admitted: Callable[[Request, Any, int, int], None]) -> None:
    """Call `admitted(request, hit blocks by group, local tokens, external tokens)`."""
    coordinator = scheduler.kv_cache_manager.coordinator
    allocate, requests = coordinator.allocate_new_computed_blocks, scheduler.requests

    def allocate_new_computed_blocks(
        request_id: str,
        new_computed_blocks: Any,
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        hit = (new_computed_blocks, num_local_computed_tokens, num_external_computed_tokens)
        allocate(request_id, *hit, *args, **kwargs)
        # The cache manager can also be driven directly, with requests unknown to the scheduler.
        if (request := requests.get(request_id)) is not None:
            admitted(request, *hit)

    coordinator.allocate_new_computed_blocks = allocate_new_computed_blocks
    coordinator.emit_cached_block_events = lambda *args, **kwargs: None


def observe_loads(
    scheduler: Any, ready: Callable[[Request], None], caching: Callable[[Request], None]
) -> None:
    """Call `ready` when an asynchronous load is over, and `caching` before it is cached."""
    finish, cache = scheduler._update_from_kv_xfer_finished, scheduler._update_waiting_for_remote_kv
    requests = scheduler.requests

    def update_from_kv_xfer_finished(kv_connector_output: Any) -> Any:
        for request_id in kv_connector_output.finished_recving or ():
            if (request := requests.get(request_id)) is not None:
                ready(request)
        return finish(kv_connector_output)

    def update_waiting_for_remote_kv(request: Request) -> Any:
        caching(request)
        return cache(request)

    scheduler._update_from_kv_xfer_finished = update_from_kv_xfer_finished
    scheduler._update_waiting_for_remote_kv = update_waiting_for_remote_kv


def divert_removals(pool: BlockPool, sink: Callable[[list[bytes]], None]) -> None:
    """Give removed keys to `sink` in place of one stock event each."""
    pool._emit_block_removed_events = sink


def cached_keys(pool: BlockPool) -> list[bytes]:
    """One key for each physical copy in the pool."""
    return [
        key
        for block in pool.blocks
        if block.block_hash is not None
        for key in (block.block_hash, *pool.cached_block_hashes_by_block.get(block.block_id, ()))
    ]


def num_lookahead_tokens(pool: BlockPool) -> int:
    """Tokens past a block that its hash covers. vLLM 0.32 has none."""
    return getattr(pool, "num_hash_lookahead_tokens", 0)


def block_extra_keys(
    pool: BlockPool, request: Request, start: int, end: int, mm_index: int
) -> tuple[tuple[Any, ...] | None, int]:
    """One block's extra keys as they are hashed, and the next block's `mm_index`."""
    if lookahead := num_lookahead_tokens(pool):
        return kv_cache_utils.generate_lookahead_block_hash_extra_keys(
            request, start, end, end + lookahead, mm_index
        )
    return kv_cache_utils.generate_block_hash_extra_keys(request, start, end, mm_index)
