"""How far a stream has got, which tells a repeated batch from a batch of a later process."""

import msgspec

from ..updates import Batch, Gap, Restarted, Snapshot, StreamId, Synced, Trouble, Update

_MAX_DEPARTED = 4096


class Position(msgspec.Struct, frozen=True, gc=False):
    """The last batch that was taken from a stream.

    Attributes:
        seq: the batch's sequence number.
        ts: the batch's time by the engine's clock. For a snapshot, when the snapshot was made.
        publisher_id: the id of the process that sent the batch, if the process sends an id.
    """

    seq: int
    ts: float
    publisher_id: bytes | None

    def covers(self, update: Batch) -> bool:
        """Whether the batch was sent by the same process, and no later than this position."""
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
        if before is None:
            return None
        return msgspec.structs.replace(before, seq=update.seq)
    return None if isinstance(update, Restarted) else before


class Repeats:
    """Spots the batches that a server replays when it comes back after leaving the fleet.

    A mirror needs these batches to know the cache again, but they must not be counted twice.
    """

    def __init__(self) -> None:
        self._present: dict[StreamId, Position | None] = {}
        self._departed: dict[StreamId, Position] = {}  # the oldest first

    def is_repeat(self, update: Update) -> bool:
        """Take the next update, and say whether it is a batch that was already seen."""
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
            # An earlier departure is still listed only if the stream had got further by then.
            self._departed.setdefault(stream, position)
        if len(self._departed) > _MAX_DEPARTED:
            oldest = next(iter(self._departed))
            del self._departed[oldest]


class Backlog:
    """Spots the batches of live streams that are not new work, and only show what is cached.

    A batch is backlog if it is a repeat, or if the engine sent it before counting began.

    Args:
        started: when counting began, in Unix seconds.
    """

    def __init__(self, started: float) -> None:
        self._started = started
        self._repeats = Repeats()
        self._caught_up: set[StreamId] = set()

    def has(self, update: Update) -> bool:
        """Take the next update, and say whether it is a batch of the backlog."""
        if self._repeats.is_repeat(update):
            return True
        if isinstance(update, Batch):
            return update.stream not in self._caught_up and update.batch.ts < self._started
        if isinstance(update, Synced):
            self._caught_up.add(update.stream)
        elif isinstance(update, Gap) and update.left:
            self._caught_up.discard(update.stream)
        return False
