"""Supplies what the records need on a vLLM with native labels, whose pools stay stock.

The records need each store's `request_id`, and the GPU pool's `num_copies`. On any other vLLM,
`OriginBlockPool` supplies both.
"""

from typing import Any

import msgspec
from vllm.distributed.kv_events import MEDIUM_GPU, BlockRemoved, BlockStored
from vllm.v1.request import Request

from . import vllm_internals
from .hooks import Hooks
from .wire_fields import wire_id


class _NamedStore(BlockStored, tag="BlockStored"):  # type: ignore[call-arg]
    request_id: str | None = None
    admission: dict[str, Any] | None = None


def name_stores(scheduler: Any, hooks: Hooks) -> None:
    """Add the request's id to each store that vLLM queues, and count the GPU pool's copies."""
    manager = scheduler.kv_cache_manager
    gpu_pool = manager.block_pool
    take_as_stock = gpu_pool.take_events

    def name_latest(request: Request) -> None:
        """The stores that have no id yet are the last in the queue, and are this request's."""
        queue = gpu_pool.kv_event_queue
        for index in reversed(range(len(queue))):
            if isinstance(queue[index], _NamedStore):
                break
            if isinstance(queue[index], BlockStored):
                queue[index] = _NamedStore(**msgspec.structs.asdict(queue[index]))
                queue[index].request_id = wire_id(request)

    def take_events(*args: Any, **kwargs: Any) -> list[Any]:
        events: list[Any] = take_as_stock(*args, **kwargs)
        try:
            for event in events:
                if not isinstance(event, BlockStored | BlockRemoved):
                    gpu_pool.num_copies = 0  # `AllBlocksCleared`
                elif event.medium == MEDIUM_GPU and getattr(event, "origin", None) != "REUSED":
                    sign = 1 if isinstance(event, BlockStored) else -1
                    gpu_pool.num_copies += sign * len(event.block_hashes)
        except Exception:
            hooks.on_fault()
        return events

    gpu_pool.num_copies = 0
    hooks.replace(gpu_pool, "take_events", take_events)
    hooks.before(manager, "record_prefix_cache_stats", name_latest)  # names the reuse reports
    for pool in vllm_internals.pools(scheduler):
        hooks.after(pool, "cache_full_blocks", name_latest)
        hooks.after(pool, "cache_partial_block", name_latest)
