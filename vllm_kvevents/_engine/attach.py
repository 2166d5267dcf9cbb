"""Turns a newly built scheduler's stock events into labelled ones."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from ..block_pool_ext import OriginBlockPool
from . import request_notes, vllm_internals
from .settings import Settings, decline, events_enabled, logger, read_settings, settings_given
from .snapshot_publisher import serve_snapshots


class _OriginHostPool(OriginBlockPool, vllm_internals.SharedEventQueueBlockPool):
    """HiSparse's host pool, which writes to the GPU pool's event queue."""


def attach(scheduler: Any) -> None:
    """Upgrade the scheduler's own pools in place, and watch its admissions and loads.

    Rebinding `BlockPool` would also catch the pools of offload connectors, and a scheduler
    subclass would take the user's one `--scheduler-cls`.
    """
    config = scheduler.vllm_config
    settings = read_settings(config)
    if not events_enabled(config):
        if settings_given(config):
            logger.warning("kvevents settings have no effect: KV cache events are off.")
        return
    if missing := vllm_internals.missing_names(scheduler):
        return decline(config, f"this vLLM has no {', '.join(missing)}")
    pools = vllm_internals.pools(scheduler)
    upgrades = [_upgrade_for(pool) for pool in pools]
    if None in upgrades:
        other = type(pools[upgrades.index(None)])
        return decline(
            config, f"another plugin's pool is in use, {other.__module__}.{other.__name__}"
        )

    queue_pools: list[OriginBlockPool] = []
    for pool, upgrade in zip(pools, upgrades, strict=True):
        pool.__class__ = upgrade
        pool._start_labelling(queue_pools)
        # Changing the class leaves CPython with a kind of __dict__ that slows every attribute.
        pool.__dict__ = dict(vars(pool).items())
    groups = scheduler.kv_cache_manager.coordinator.single_type_managers
    vllm_internals.observe_admissions(scheduler, partial(_admitted, settings, groups))
    vllm_internals.observe_loads(
        scheduler, ready=request_notes.note_load_ready, caching=request_notes.note_load_result
    )
    if settings.snapshot_endpoint is not None:
        serve_snapshots(scheduler, settings.snapshot_endpoint)
    logger.info("kvevents is active: KV cache events carry their origin (%s).", settings)


def _upgrade_for(pool: BlockPool) -> type[OriginBlockPool] | None:
    """The labelling class for exactly this kind of pool. A stranger's subclass has none."""
    kind = type(pool)
    if kind is vllm_internals.SharedEventQueueBlockPool:
        return _OriginHostPool
    # Another plugin may have rebound the name BlockPool before this module imported it.
    is_stock = kind is BlockPool and kind.__module__ == "vllm.v1.core.block_pool"
    return OriginBlockPool if is_stock or kind is OriginBlockPool else None


def _admitted(
    settings: Settings,
    groups: Sequence[Any],
    request: Request,
    hit_blocks: Sequence[Sequence[KVCacheBlock]],
    num_local_tokens: int,
    num_external_tokens: int,
) -> None:
    if num_external_tokens:
        request_notes.note_load(request, num_local_tokens, num_local_tokens + num_external_tokens)
    # Pooling requests have no report mode.
    if settings.report_reuse == "all" or getattr(request, "kv_cache_report_mode", None) == "full":
        for group_id, (group, found) in enumerate(zip(groups, hit_blocks, strict=True)):
            if found:
                # A load can push blocks that the lookup found out of the attention window.
                # The request's own table has those as null blocks.
                kept = group.req_to_blocks[request.request_id][: len(found)]
                group.block_pool._report_hit(
                    request, kept, num_local_tokens, group.block_size, group_id
                )
