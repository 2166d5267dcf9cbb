"""Names the request on each store of a vLLM that has labels of its own."""

from typing import Any

import msgspec
from vllm.distributed.kv_events import BlockStored
from vllm.v1.request import Request

from . import vllm_internals
from .hooks import Hooks
from .request_notes import wire_id


class _NamedStore(BlockStored, tag="BlockStored"):  # type: ignore[call-arg]
    request_id: str | None = None
    admission: dict[str, Any] | None = None


def name_stores(scheduler: Any, hooks: Hooks) -> None:
    """After each call that may queue stores for a request, give those its id."""
    manager = scheduler.kv_cache_manager

    def name_latest(request: Request) -> None:
        queue = manager.block_pool.kv_event_queue
        for index in reversed(range(len(queue))):
            if isinstance(queue[index], _NamedStore):
                break
            if isinstance(queue[index], BlockStored):
                queue[index] = _NamedStore(**msgspec.structs.asdict(queue[index]))
                queue[index].request_id = wire_id(request)

    hooks.before(manager, "record_prefix_cache_stats", name_latest)  # for its reuse reports
    for pool in vllm_internals.pools(scheduler):
        hooks.after(pool, "cache_full_blocks", name_latest)
        hooks.after(pool, "cache_partial_block", name_latest)
