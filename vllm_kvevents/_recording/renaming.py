"""Keeps an engine's stream under its name when a recorder restarts with another address for it."""

from collections.abc import Mapping

from msgspec.structs import replace

from .._cache.position import Position, position_after
from ..updates import Batch, Gap, Snapshot, StreamId, Synced, Trouble, Update
from .records import MAX_SNAPSHOT_ITEMS, num_items


class EarlierNames:
    """Holds a new stream back while it catches up, since it may turn out to be a known one.

    It is, if it names the same publisher or replays the very batch at which the other stopped.

    Args:
        positions: where the earlier recorder stopped.
    """

    def __init__(self, positions: Mapping[StreamId, Position | None]) -> None:
        self._unclaimed = {stream: at for stream, at in positions.items() if at is not None}
        self._names = {stream: stream for stream in positions}  # of the streams that are settled
        self._held: dict[StreamId, list[Update]] = {}
        self._held_items = 0
        self._recorded: dict[StreamId, Position] = {}  # of renamed streams that repeat batches
        self._departed: set[StreamId] = set()

    @property
    def is_settled(self) -> bool:
        """Whether every stream so far has its name."""
        return not self._held

    def source_for(self, source: str, rank: int) -> str:
        """The name under which this engine is recorded."""
        renamed = (old for new, old in self._names.items() if new[:2] == (source, rank))
        return next((old.source for old in renamed), source)

    def take(self, update: Update) -> list[Update]:
        """Take the subscriber's next update, and return those to record now."""
        if isinstance(update, Trouble):
            return [update]
        stream = update.stream
        name = self._names.get(stream)
        has_left = isinstance(update, Gap) and update.left
        if name == stream and has_left:
            if any(old == stream != new for new, old in self._names.items()):
                return []  # only its old address is no longer among the sources
            self._departed.add(stream)
        elif name == stream:
            self._unclaimed.pop(stream, None)
        elif name is not None:
            return self._renamed(update, name)
        elif self._unclaimed or stream in self._held:
            return self._hold(update, stream, is_last=has_left or isinstance(update, Synced))
        return [update]

    def release(self) -> list[Update]:
        """All that is still held back."""
        held = [update for updates in self._held.values() for update in updates]
        self._held.clear()
        return held

    def _hold(self, update: Update, stream: StreamId, *, is_last: bool) -> list[Update]:
        self._held.setdefault(stream, []).append(update)
        self._held_items += num_items(update.batch) if isinstance(update, Batch) else 0
        name = self._claim(update, stream)
        if name is None and not is_last and self._held_items <= MAX_SNAPSHOT_ITEMS:
            return []
        held = self._held.pop(stream)
        self._held_items -= sum(num_items(each.batch) for each in held if isinstance(each, Batch))
        self._names[stream] = name or stream
        if name is None:
            return held
        return [renamed for each in held for renamed in self._renamed(each, name)]

    def _claim(self, update: Update, stream: StreamId) -> StreamId | None:
        here = position_after(update, None)
        if here is None:
            return None
        for name, stopped in self._unclaimed.items():
            same_publisher = here.publisher_id and here.publisher_id == stopped.publisher_id
            if name.rank == stream.rank and (same_publisher or here == stopped):
                del self._unclaimed[name]
                if name not in self._departed:  # or it starts over, and readers skip its repeats
                    self._recorded[name] = stopped
                return name
        return None

    def _renamed(self, update: Update, name: StreamId) -> list[Update]:
        recorded = self._recorded.get(name)
        update = replace(update, stream=name)
        if recorded is None:
            return [update]
        if isinstance(update, Batch) and recorded.covers(update):
            return []
        if isinstance(update, Gap) and update.joined:
            missed = (update.missed or 0) - (recorded.seq + 1)
            return [Gap(name, missed, update.reason)] if missed > 0 else []
        del self._recorded[name]
        return [replace(update, joined=False) if isinstance(update, Snapshot) else update]
