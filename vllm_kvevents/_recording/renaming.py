"""Keeps an engine's stream under its name when a recorder restarts with another address for it."""

from collections.abc import Mapping

from msgspec.structs import replace

from .._cache.position import Position, position_after
from ..updates import Batch, Gap, Snapshot, StreamId, Synced, Trouble, Update
from .records import MAX_SNAPSHOT_ITEMS, num_items


class EarlierNames:
    """Holds a new stream back while it catches up, since it may be a known stream's engine.

    It is the same engine if it has the same publisher id, or replays the very batch at which the
    known stream stopped. Its updates are then recorded under the known stream's name.

    Args:
        positions: where the earlier recorder stopped.
    """

    def __init__(self, positions: Mapping[StreamId, Position | None]) -> None:
        # The earlier streams that have not been heard yet, under their own name or a new one.
        self._unclaimed = {
            stream: position for stream, position in positions.items() if position is not None
        }
        # The name to record under, for each stream whose name is settled.
        self._names = {stream: stream for stream in positions}
        self._held: dict[StreamId, list[Update]] = {}
        self._held_items = 0
        # How far each renamed stream is already recorded, while it still repeats those batches.
        self._recorded: dict[StreamId, Position] = {}
        self._departed: set[StreamId] = set()

    @property
    def is_settled(self) -> bool:
        """Whether the name of every stream so far is settled."""
        return not self._held

    def source_for(self, source: str, rank: int) -> str:
        """The name under which this engine is recorded."""
        for stream, name in self._names.items():
            if stream.source == source and stream.rank == rank:
                return name.source
        return source

    def take(self, update: Update) -> list[Update]:
        """Take the subscriber's next update, and return the updates to record now."""
        if isinstance(update, Trouble):
            return [update]
        stream = update.stream
        name = self._names.get(stream)
        has_left = isinstance(update, Gap) and update.left
        if name == stream and has_left:
            if any(old == stream and new != stream for new, old in self._names.items()):
                return []  # only the old address has left. The engine goes on at a new one
            self._departed.add(stream)
        elif name == stream:
            self._unclaimed.pop(stream, None)
        elif name is not None:
            return self._renamed(update, name)
        elif self._unclaimed or stream in self._held:
            return self._hold(update, stream, is_last=has_left or isinstance(update, Synced))
        return [update]

    def release(self) -> list[Update]:
        """Remove and return all the updates that are still held back."""
        held = [update for updates in self._held.values() for update in updates]
        self._held.clear()
        return held

    def _hold(self, update: Update, stream: StreamId, *, is_last: bool) -> list[Update]:
        """Hold an update back. Returns all of the stream's updates once its name is settled."""
        self._held.setdefault(stream, []).append(update)
        self._held_items += _num_items(update)
        name = self._claim(update, stream)
        if name is None and not is_last and self._held_items <= MAX_SNAPSHOT_ITEMS:
            return []
        held = self._held.pop(stream)
        self._held_items -= sum(map(_num_items, held))
        self._names[stream] = name or stream
        if name is None:
            return held
        renamed = []
        for held_update in held:
            renamed += self._renamed(held_update, name)
        return renamed

    def _claim(self, update: Update, stream: StreamId) -> StreamId | None:
        """The earlier stream that this update proves `stream` to be, if any."""
        here = position_after(update, None)
        if here is None:
            return None
        for name, stopped in self._unclaimed.items():
            same_publisher = here.publisher_id and here.publisher_id == stopped.publisher_id
            if name.rank == stream.rank and (same_publisher or here == stopped):
                del self._unclaimed[name]
                # A stream that has left starts over instead, and readers skip its repeats.
                if name not in self._departed:
                    self._recorded[name] = stopped
                return name
        return None

    def _renamed(self, update: Update, name: StreamId) -> list[Update]:
        """The update under the earlier name, less whatever the earlier recorder has recorded."""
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
        if isinstance(update, Snapshot):
            update = replace(update, joined=False)
        return [update]


def _num_items(update: Update) -> int:
    return num_items(update.batch) if isinstance(update, Batch) else 0
