"""Makes the stream say that an offload tier's blocks are gone when its connector is reset.

`OffloadingConnector` says nothing then. `SimpleCPUOffloadConnector` sends `AllBlocksCleared`,
which means the GPU tier. Neither offers a list of its blocks, so what they announce is counted.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVCacheEvent

from .._cache.copies import Copies
from . import vllm_internals
from .hooks import Hooks

# Growing one set of a million hashes would hold up a step, so they are spread over many.
_SHARDS = 61

_Place = tuple[str | None, int | None, str | None]  # medium, group and locality


def announce_offload_resets(scheduler: Any, hooks: Hooks) -> None:
    """Watch each of the scheduler's connectors that has a tier which a reset empties."""
    for connector in vllm_internals.connectors(scheduler):
        if vllm_internals.is_a(connector, "OffloadingConnector"):
            # Its secondary tiers, on storage or with an owner, outlive a reset.
            tier = _OffloadTier(connector, hooks.on_fault, medium="CPU")
            hooks.replace(connector, "take_events", tier.take_events)
            hooks.replace(connector, "reset_cache", tier.reset_cache)
        elif vllm_internals.is_a(connector, "SimpleCPUOffloadConnector"):
            tier = _OffloadTier(connector, hooks.on_fault)
            hooks.replace(connector, "take_events", tier.take_events)


class _OffloadTier:
    """Stands in for a connector's methods. With a `medium`, a reset empties only that one."""

    def __init__(
        self, connector: Any, on_fault: Callable[[], None], medium: str | None = None
    ) -> None:
        self._take_events = connector.take_events
        self._reset_cache = connector.reset_cache
        self._on_fault = on_fault
        self._medium = medium
        self._announced: defaultdict[tuple[_Place, int], Copies] = defaultdict(Copies)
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
            # What it had not handed over yet is from before the reset.
            self._pending = self.take_events()
            self._pending += self._withdraw_all()
        return result

    def _follow(self, events: Iterable[KVCacheEvent]) -> list[KVCacheEvent]:
        """Count the events, and put removals in place of a clear."""
        passed_on = []
        for event in events:
            if isinstance(event, AllBlocksCleared):
                passed_on += self._withdraw_all()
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
        change = Copies.add if isinstance(event, BlockStored) else Copies.remove
        for block_hash in event.block_hashes:
            change(self._announced[place, hash(block_hash) % _SHARDS], [block_hash])

    def _withdraw_all(self) -> list[BlockRemoved]:
        try:
            hashes: defaultdict[_Place, list[Any]] = defaultdict(list)
            for (place, _), copies in self._announced.items():
                hashes[place] += copies.beyond(Copies())
            self._announced.clear()
            return [
                BlockRemoved(block_hashes=gone, medium=medium, group_idx=group, locality=locality)
                for (medium, group, locality), gone in hashes.items()
                if gone
            ]
        except Exception:
            self._on_fault()
            return []
