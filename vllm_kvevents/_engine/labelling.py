"""Turns a newly built scheduler's stock events into labelled ones."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from vllm.distributed.kv_events import BlockRemoved
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from ..block_pool_ext import OriginBlockPool, report_hit, start_labelling
from . import request_notes, vllm_internals
from .admissions import Admissions
from .context import EngineContext
from .describe import Description
from .hooks import Hooks, MismatchError, require
from .settings import Settings


def label_events(scheduler: Any, settings: Settings, hooks: Hooks) -> None:
    """Upgrade the scheduler's own pools in place, and watch its admissions and loads.

    Rebinding `BlockPool` would also catch the pools of offload connectors, and a scheduler
    subclass would take the user's one `--scheduler-cls`.
    """
    require(scheduler, "requests", "connector")
    manager = scheduler.kv_cache_manager
    require(manager, "prefix_cache_lookup_enabled")
    watcher = _Watcher(scheduler, settings, hooks)
    hooks.after(manager.coordinator, "allocate_new_computed_blocks", watcher.took_hit)
    hooks.before(manager, "record_prefix_cache_stats", watcher.admitted)
    if scheduler.connector is not None:
        hooks.before(scheduler, "_update_from_kv_xfer_finished", watcher.transfers_finished)
        hooks.before(scheduler, "_update_waiting_for_remote_kv", request_notes.note_load_result)

    pools = vllm_internals.pools(scheduler)
    for pool in pools:
        # Stock vLLM reports reuse at every lookup. The watcher does so once, on admission.
        hooks.replace(pool, "emit_cached_block_events", lambda *args, **kwargs: None)
        kind: type = type(pool)
        hooks.replace(pool, "__class__", _labelling_class(kind))
    reuse_has_tokens = settings.report_reuse != "hashes"
    engine = EngineContext(reuse_has_tokens, Description(scheduler), watcher.admissions)
    start_labelling(pools, hooks.fallback, engine)
    for pool in pools:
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


class _Watcher:
    """Observers of one scheduler. Their parameters have the names of vLLM's."""

    def __init__(self, scheduler: Any, settings: Settings, hooks: Hooks) -> None:
        self.admissions = Admissions(scheduler.requests)
        self._requests = scheduler.requests
        self._manager = scheduler.kv_cache_manager
        self._groups = vllm_internals.groups(scheduler)
        self._reports_every_hit = settings.report_reuse != "requested"
        self._fallback = hooks.fallback

    def took_hit(
        self,
        request_id: str,
        new_computed_blocks: Sequence[Sequence[KVCacheBlock]],
        num_local_computed_tokens: int,
        num_external_computed_tokens: int,
    ) -> None:
        # The cache manager can also be driven directly, with requests unknown to the scheduler.
        request = self._requests.get(request_id)
        if request is None:
            return
        local = num_local_computed_tokens
        if num_external_computed_tokens:
            request_notes.note_load(request, local, local + num_external_computed_tokens)
        if not self._reports_reuse(request):
            return
        for group_id, found in enumerate(new_computed_blocks):
            if found:
                # A load can push blocks that the lookup found out of the attention window.
                # The request's own table has those as null blocks.
                group = self._groups[group_id]
                kept = group.req_to_blocks[request_id][: len(found)]
                report_hit(group.block_pool, request, kept, local, group.block_size, group_id)

    def admitted(self, request: Request, num_hits: int) -> None:
        """The stores that the admission has made so far are the last in the pool's queue."""
        if self._fallback.taken:
            return
        local_hit = num_hits if self._reports_reuse(request) else None
        reads_cache = self._manager.prefix_cache_lookup_enabled(request)
        self.admissions.note(request, local_hit, reads_cache=reads_cache)
        request_id = request_notes.wire_id(request)
        first_store = None
        for event in reversed(self._manager.block_pool.kv_event_queue):
            if getattr(event, "request_id", None) == request_id:
                first_store = event
            elif not isinstance(event, BlockRemoved):
                break
        if first_store is not None:
            first_store.admission = self.admissions.take(request)

    def transfers_finished(self, kv_connector_output: Any) -> None:
        for request_id in getattr(kv_connector_output, "finished_recving", None) or ():
            if request_id in self._requests:
                request_notes.note_load_ready(self._requests[request_id])

    def _reports_reuse(self, request: Request) -> bool:
        # Pooling requests have no report mode.
        return self._reports_every_hit or getattr(request, "kv_cache_report_mode", None) == "full"
