"""Makes the stream report each reset of a cache, at once and for the right tier.

vLLM publishes events only at the end of a step, so an idle engine would not publish a reset.

When an offload connector is reset, `OffloadingConnector` sends nothing. `SimpleCPUOffloadConnector`
sends `AllBlocksCleared`, which means the GPU tier. Neither connector can list its blocks, so this
module counts the blocks in their events, and sends removals for those blocks at a reset.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from vllm.distributed.kv_events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVCacheEvent,
    KVEventBatch,
)

from .._cache.copies import Copies
from . import vllm_internals
from .hooks import Hooks, require

# Growing one set of a million hashes would delay a step, so the hashes are spread over many sets.
_SHARDS = 61

_Place = tuple[str | None, int | None, str | None]  # medium, group and locality


def publish_resets(scheduler: Any, hooks: Hooks) -> None:
    """Publish the events of each reset as soon as the reset is over."""
    require(scheduler, "connector", "kv_event_publisher")

    def publish_now() -> None:
        events = vllm_internals.take_events(scheduler)
        if events:
            scheduler.kv_event_publisher.publish(KVEventBatch(ts=time.time(), events=events))

    # These hooks also run after a failed reset, which may still have emptied a tier.
    hooks.after(scheduler, "reset_prefix_cache", publish_now)
    if scheduler.connector is not None:
        hooks.after(scheduler, "reset_connector_cache", publish_now)
        _watch_offload_connectors(scheduler, hooks)


def _watch_offload_connectors(scheduler: Any, hooks: Hooks) -> None:
    for connector in vllm_internals.connectors(scheduler):
        if vllm_internals.is_a(connector, "OffloadingConnector"):
            # This connector's secondary tiers, on storage or with an owner, outlive a reset.
            tier = _OffloadTier(connector, hooks.on_fault, medium="CPU")
            hooks.replace(connector, "take_events", tier.take_events)
            hooks.replace(connector, "reset_cache", tier.reset_cache)
        elif vllm_internals.is_a(connector, "SimpleCPUOffloadConnector"):
            tier = _OffloadTier(connector, hooks.on_fault)
            hooks.replace(connector, "take_events", tier.take_events)


class _OffloadTier:
    """Wraps a connector's `take_events` and `reset_cache`.

    Args:
        connector: the offload connector.
        on_fault: is called while an exception of this class's is being handled.
        medium: the one medium that a reset empties, or None for every medium.
    """

    def __init__(
        self, connector: Any, on_fault: Callable[[], None], medium: str | None = None
    ) -> None:
        self._take_events = connector.take_events
        self._reset_cache = connector.reset_cache
        self._on_fault = on_fault
        self._medium = medium
        self._stored: defaultdict[tuple[_Place, int], Copies] = defaultdict(Copies)
        self._pending: list[KVCacheEvent] = []

    def take_events(self, *args: Any, **kwargs: Any) -> list[KVCacheEvent]:
        events = list(self._take_events(*args, **kwargs) or ())
        if events:
            events = self._follow(events)
        if self._pending:
            events = self._pending + events
            self._pending = []
        return events

    def reset_cache(self, *args: Any, **kwargs: Any) -> bool | None:
        result: bool | None = self._reset_cache(*args, **kwargs)
        if result is not False:
            # The connector's waiting events are from before the reset, so they go first.
            self._pending = self.take_events()
            self._pending += self._remove_all()
        return result

    def _follow(self, events: Iterable[KVCacheEvent]) -> list[KVCacheEvent]:
        """Count the events' blocks, and replace each `AllBlocksCleared` with removals."""
        passed_on = []
        for event in events:
            if isinstance(event, AllBlocksCleared):
                passed_on += self._remove_all()
                continue
            passed_on.append(event)
            try:
                if isinstance(event, BlockStored | BlockRemoved):
                    self._count(event)
            except Exception:
                self._on_fault()
        return passed_on

    def _count(self, event: BlockStored | BlockRemoved) -> None:
        if event.ownership is not None or self._medium not in (None, event.medium):
            return
        place = (event.medium, event.group_idx, event.locality)
        for block_hash in event.block_hashes:
            copies = self._stored[place, hash(block_hash) % _SHARDS]
            if isinstance(event, BlockStored):
                copies.add([block_hash])
            else:
                copies.remove([block_hash])

    def _remove_all(self) -> list[BlockRemoved]:
        try:
            hashes: defaultdict[_Place, list[Any]] = defaultdict(list)
            for (place, _), copies in self._stored.items():
                hashes[place] += copies.beyond(Copies())  # each hash, once for each copy
            self._stored.clear()
            return [
                BlockRemoved(block_hashes=gone, medium=medium, group_idx=group, locality=locality)
                for (medium, group, locality), gone in hashes.items()
                if gone
            ]
        except Exception:
            self._on_fault()
            return []
