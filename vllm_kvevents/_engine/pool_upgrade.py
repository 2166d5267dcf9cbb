"""Turns the stock block pools of a newly built scheduler into `OriginBlockPool`s."""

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
    """Change the class of the scheduler's own pools, and report the hit of each admission.

    The alternatives are worse. Rebinding the name `BlockPool` would also change the pools of
    offload connectors, and a subclass of the scheduler would use up `--scheduler-cls`.
    """
    _report_hits(scheduler, hooks, reports_every_hit=settings.report_reuse != "requested")
    pools = vllm_internals.pools(scheduler)
    for pool in pools:
        # Stock vLLM reports reuse at every lookup. The plugin reports it once, on admission.
        hooks.replace(pool, "emit_cached_block_events", lambda *args, **kwargs: None)
        kind: type = type(pool)
        hooks.replace(pool, "__class__", _labelling_class(kind))
    reuse_has_tokens = settings.report_reuse != "hashes"
    for pool in pools:
        pool._start_labelling(pools, fallback, description, reuse_has_tokens)
        # After a change of class, CPython reads attributes slowly until it gets a new __dict__.
        pool.__dict__ = dict(vars(pool).items())


@cache
def _labelling_class(kind: type) -> type[OriginBlockPool]:
    """The labelling subclass of one of vLLM's pool classes, such as HiSparse's host pool."""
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
        asks_for_report = getattr(request, "kv_cache_report_mode", None) == "full"
        if request is None or not (reports_every_hit or asks_for_report):
            return
        for group_id, found in enumerate(new_computed_blocks):
            if found:
                # A load can push blocks that the lookup found out of the attention window.
                # The request's own block table has null blocks in their place.
                group = groups[group_id]
                kept = group.req_to_blocks[request_id][: len(found)]
                group.block_pool._report_hit(
                    request, kept, num_local_computed_tokens, group.block_size, group_id
                )

    hooks.after(scheduler.kv_cache_manager.coordinator, "allocate_new_computed_blocks", took_hit)
