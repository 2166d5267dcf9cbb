"""How far a stream has got, so that its batches can be told from those of a later process."""

import msgspec

from ..updates import Batch, Gap, Restarted, Snapshot, StreamId, Synced, Trouble, Update

_MAX_DEPARTED = 4096


class Position(msgspec.Struct, frozen=True, gc=False):
    """The last batch of a stream that was taken.

    Attributes:
        seq: its sequence number.
        ts: its time by the engine's clock. For a snapshot, that is when the snapshot was made.
        publisher_id: the process that sent it, if that names itself.
    """

    seq: int
    ts: float
    publisher_id: bytes | None

    def covers(self, update: Batch) -> bool:
        """Whether the batch was sent by the same process, and no later than this one."""
        batch = update.batch
        if batch.publisher_id != self.publisher_id or update.seq > self.seq:
            return False
        return self.publisher_id is not None or batch.ts <= self.ts


def position_after(update: Update, before: Position | None) -> Position | None:
    """A stream's position after its next update. None stands for its very start."""
    if isinstance(update, Batch):
        return Position(update.seq, update.batch.ts, update.batch.publisher_id)
    if isinstance(update, Snapshot):
        if update.seq < 0:
            return None
        if update.batches:
            return Position(update.seq, update.batches[-1].ts, update.batches[-1].publisher_id)
        return before and msgspec.structs.replace(before, seq=update.seq)
    return None if isinstance(update, Restarted) else before


class Repeats:
    """Spots the batches that a server replays when it comes back after leaving the fleet.

    A mirror needs them to know the cache again, but they must not be counted a second time.
    """

    def __init__(self) -> None:
        self._present: dict[StreamId, Position | None] = {}
        self._departed: dict[StreamId, Position] = {}  # the oldest first

    def is_repeat(self, update: Update) -> bool:
        """Take the next update, and say whether it is such a batch."""
        if isinstance(update, Trouble):
            return False
        stream = update.stream
        if isinstance(update, Gap) and update.left:
            self._note_departure(stream)
            return False
        self._present[stream] = position_after(update, self._present.get(stream))
        if isinstance(update, Batch) and stream in self._departed:
            if self._departed[stream].covers(update):
                return True
            del self._departed[stream]
        return False

    def _note_departure(self, stream: StreamId) -> None:
        position = self._present.pop(stream, None)
        if position is not None:
            self._departed.setdefault(stream, position)  # if it is there, it had got further
        if len(self._departed) > _MAX_DEPARTED:
            del self._departed[next(iter(self._departed))]


class Backlog:
    """Spots the batches of live streams that only tell what the caches hold, and are no new work.

    Args:
        started: when counting began, in Unix seconds.
    """

    def __init__(self, started: float) -> None:
        self._started = started
        self._repeats = Repeats()
        self._caught_up: set[StreamId] = set()

    def has(self, update: Update) -> bool:
        """Take the next update, and say whether it is such a batch."""
        if self._repeats.is_repeat(update):
            return True
        if isinstance(update, Batch):
            return update.stream not in self._caught_up and update.batch.ts < self._started
        if isinstance(update, Synced):
            self._caught_up.add(update.stream)
        elif isinstance(update, Gap) and update.left:
            self._caught_up.discard(update.stream)
        return False
