"""Turns a newly built scheduler's stock events into labelled ones."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from ..block_pool_ext import OriginBlockPool
from . import vllm_internals
from .describe import Description
from .fallback import Fallback
from .hooks import Hooks, MismatchError
from .settings import Settings


def label_events(
    scheduler: Any, settings: Settings, description: Description, fallback: Fallback, hooks: Hooks
) -> None:
    """Upgrade the scheduler's own pools in place, and report the hits of its admissions.

    Rebinding `BlockPool` would also catch the pools of offload connectors, and a scheduler
    subclass would take the user's one `--scheduler-cls`.
    """
    _report_hits(scheduler, hooks, reports_every_hit=settings.report_reuse != "requested")
    pools = vllm_internals.pools(scheduler)
    for pool in pools:
        # Stock vLLM reports reuse at every lookup. Ours comes once, on admission.
        hooks.replace(pool, "emit_cached_block_events", lambda *args, **kwargs: None)
        kind: type = type(pool)
        hooks.replace(pool, "__class__", _labelling_class(kind))
    reuse_has_tokens = settings.report_reuse != "hashes"
    for pool in pools:
        pool._start_labelling(pools, fallback, description, reuse_has_tokens)
        # Changing the class leaves CPython with a kind of __dict__ that slows every attribute.
        pool.__dict__ = dict(vars(pool).items())


@cache
def _labelling_class(kind: type) -> type[OriginBlockPool]:
    """The class for one of vLLM's own kinds of pool, such as HiSparse's on the host."""
    # Another plugin may have rebound the name BlockPool before this module imported it.
    is_vllms = kind.__module__.startswith("vllm.") and issubclass(kind, BlockPool)
    if kind is OriginBlockPool or (is_vllms and kind is BlockPool):
        return OriginBlockPool
    if is_vllms:
        return type(f"Origin{kind.__name__}", (OriginBlockPool, kind), {})
    raise MismatchError(f"another plugin's pool is in use, {kind.__module__}.{kind.__name__}")


def _report_hits(scheduler: Any, hooks: Hooks, *, reports_every_hit: bool) -> None:
    requests = scheduler.requests
    groups = vllm_internals.groups(scheduler)

    def took_hit(
        request_id: str,
        new_computed_blocks: Sequence[Sequence[KVCacheBlock]],
        num_local_computed_tokens: int,
    ) -> None:
        request = requests.get(request_id)
        # Pooling requests have no report mode.
        asks = getattr(request, "kv_cache_report_mode", None) == "full"
        if request is None or not (reports_every_hit or asks):
            return
        for group_id, found in enumerate(new_computed_blocks):
            if found:
                # A load can push blocks that the lookup found out of the attention window.
                # The request's own table has those as null blocks.
                group = groups[group_id]
                kept = group.req_to_blocks[request_id][: len(found)]
                tokens = num_local_computed_tokens
                group.block_pool._report_hit(request, kept, tokens, group.block_size, group_id)

    hooks.after(scheduler.kv_cache_manager.coordinator, "allocate_new_computed_blocks", took_hit)
