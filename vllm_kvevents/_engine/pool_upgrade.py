"""Makes a scheduler's own block pools `OriginBlockPool`s, and leaves all other pools alone.

Rebinding the name `BlockPool` for good would also change the pools of offload connectors, and a
subclass of the scheduler would use up `--scheduler-cls`. So `label_events` changes the class of
each pool that the scheduler has built.

CPython is slower to look up the attributes and methods of an object whose class has changed, and
vLLM calls its pool for every block of a hit. `pool_built_as_subclass` avoids that change.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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


@contextmanager
def pool_built_as_subclass() -> Iterator[None]:
    """Within this context, a `KVCacheManager` builds an `OriginBlockPool` that does not yet label.

    On leaving the context, a pool that `label_events` has not started becomes a stock pool.
    """
    from vllm.v1.core import kv_cache_coordinator  # the labels must not depend on these names
    from vllm.v1.core.kv_cache_manager import KVCacheManager

    stock_class: Any = kv_cache_coordinator.BlockPool
    labelling_class = _labelling_class(stock_class)
    init_manager = KVCacheManager.__init__
    built: list[OriginBlockPool] = []

    def build_pool(*args: Any, **kwargs: Any) -> OriginBlockPool:
        pool = object.__new__(labelling_class)
        pool._labelling = False
        pool._queue_pools = []
        stock_class.__init__(pool, *args, **kwargs)
        built.append(pool)
        return pool

    def build_manager(*args: Any, **kwargs: Any) -> None:
        # An offload connector builds a coordinator of its own, but no manager.
        with _replaced(kv_cache_coordinator, "BlockPool", build_pool):
            init_manager(*args, **kwargs)

    try:
        with _replaced(KVCacheManager, "__init__", build_manager):
            yield
    finally:
        for pool in built:
            if type(pool) is labelling_class and not pool._labelling:
                pool.__class__ = stock_class


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    old = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, old)


def label_events(
    scheduler: Any, settings: Settings, description: Description, fallback: Fallback, hooks: Hooks
) -> None:
    """Make the scheduler's own pools label their stores, and report the hit of each admission."""
    _report_hits(scheduler, hooks, reports_every_hit=settings.report_reuse != "requested")
    pools = vllm_internals.pools(scheduler)
    for pool in pools:
        # Stock vLLM reports reuse at every lookup. The plugin reports it once, on admission.
        hooks.replace(pool, "emit_cached_block_events", lambda *args, **kwargs: None)
        kind: type = type(pool)
        if kind is not OriginBlockPool:
            hooks.replace(pool, "__class__", _labelling_class(kind))
            # A new __dict__ restores the speed of attributes, though not of methods.
            pool.__dict__ = dict(vars(pool).items())
    reuse_has_tokens = settings.report_reuse != "hashes"
    for pool in pools:
        pool._start_labelling(pools, fallback, description, reuse_has_tokens)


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
