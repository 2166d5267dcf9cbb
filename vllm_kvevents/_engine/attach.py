"""Turns a newly built scheduler's stock events into labelled ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from vllm.distributed.kv_events import BlockRemoved
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from ..block_pool_ext import OriginBlockPool, report_hit, start_labelling
from . import request_notes, vllm_checks, vllm_internals
from .admissions import Admissions
from .context import EngineContext
from .describe import Description
from .fallback import Fallback
from .publishing import improve_publishing
from .settings import Settings, decline, events_enabled, logger, read_settings, warn_if_unused


class _OriginHostPool(OriginBlockPool, vllm_internals.SharedEventQueueBlockPool):
    """HiSparse's host pool, which writes to the GPU pool's event queue."""


def attach(scheduler: Any) -> None:
    """Upgrade the scheduler's own pools in place, and watch its admissions, loads and resets.

    Rebinding `BlockPool` would also catch the pools of offload connectors, and a scheduler
    subclass would take the user's one `--scheduler-cls`.
    """
    config = scheduler.vllm_config
    settings = read_settings(config)
    if not events_enabled(config):
        warn_if_unused(config)
        return
    obstacle = _obstacle(scheduler)
    if obstacle is not None:
        decline(config, obstacle)
        return

    pools = vllm_internals.pools(scheduler)
    fallback = Fallback(pools[0])
    for pool in pools:
        pool.__class__ = _upgrade_for(pool)
    reuse_has_tokens = settings.report_reuse != "hashes"
    admissions = Admissions(scheduler.requests)
    engine = EngineContext(reuse_has_tokens, Description(scheduler), admissions)
    start_labelling(pools, fallback, engine)
    for pool in pools:
        # Changing the class leaves CPython with a kind of __dict__ that slows every attribute.
        pool.__dict__ = dict(vars(pool).items())

    groups = vllm_internals.groups(scheduler)
    vllm_internals.observe_hits(scheduler, fallback.guard(partial(_hit, settings, groups)))
    vllm_internals.observe_admissions(
        scheduler, fallback.guard(partial(_admitted, settings, admissions, pools[0], fallback))
    )
    vllm_internals.observe_loads(
        scheduler,
        ready=fallback.guard(request_notes.note_load_ready),
        caching=fallback.guard(request_notes.note_load_result),
    )
    improve_publishing(scheduler, settings, fallback)
    logger.info("kvevents is active: KV cache events carry their origin (%s).", settings)


def _obstacle(scheduler: Any) -> str | None:
    """Why this scheduler cannot be labelled, if it cannot."""
    mismatch = vllm_checks.publishing_mismatch(scheduler) or vllm_checks.pool_mismatch(scheduler)
    if mismatch is not None:
        return mismatch
    for pool in vllm_internals.pools(scheduler):
        if _upgrade_for(pool) is None:
            kind = type(pool)
            return f"another plugin's pool is in use, {kind.__module__}.{kind.__name__}"
    return None


def _upgrade_for(pool: BlockPool) -> type[OriginBlockPool] | None:
    """The labelling class for exactly this kind of pool. A stranger's subclass has none."""
    kind = type(pool)
    if kind is vllm_internals.SharedEventQueueBlockPool:
        return _OriginHostPool
    # Another plugin may have rebound the name BlockPool before this module imported it.
    is_stock = kind is BlockPool and kind.__module__ == "vllm.v1.core.block_pool"
    return OriginBlockPool if is_stock or kind is OriginBlockPool else None


def _hit(
    settings: Settings,
    groups: Sequence[Any],
    request: Request,
    hit_blocks: Sequence[Sequence[KVCacheBlock]],
    num_local_tokens: int,
    num_external_tokens: int,
) -> None:
    if num_external_tokens:
        request_notes.note_load(request, num_local_tokens, num_local_tokens + num_external_tokens)
    if not _reports_reuse(settings, request):
        return
    for group_id, (group, found) in enumerate(zip(groups, hit_blocks, strict=True)):
        if found:
            # A load can push blocks that the lookup found out of the attention window.
            # The request's own table has those as null blocks.
            kept = group.req_to_blocks[request.request_id][: len(found)]
            pool = group.block_pool
            report_hit(pool, request, kept, num_local_tokens, group.block_size, group_id)


def _admitted(
    settings: Settings,
    admissions: Admissions,
    pool: BlockPool,
    fallback: Fallback,
    request: Request,
    num_local_tokens: int,
    reads_cache: bool,
) -> None:
    """The stores that the admission has made so far are the last in the pool's queue."""
    if fallback.taken:
        return
    local_hit = num_local_tokens if _reports_reuse(settings, request) else None
    admissions.note(request, local_hit, reads_cache=reads_cache)
    request_id = request_notes.wire_id(request)
    first_store = None
    for event in reversed(pool.kv_event_queue):
        if getattr(event, "request_id", None) == request_id:
            first_store = event
        elif not isinstance(event, BlockRemoved):
            break
    if first_store is not None:
        first_store.admission = admissions.take(request)


def _reports_reuse(settings: Settings, request: Request) -> bool:
    # Pooling requests have no report mode.
    is_requested = getattr(request, "kv_cache_report_mode", None) == "full"
    return settings.report_reuse != "requested" or is_requested
