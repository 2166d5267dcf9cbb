"""How far a stream has got, so that its batches can be told from those of a later process."""

from typing import NamedTuple

from ..updates import Batch, Restarted, Snapshot, Update


class Position(NamedTuple):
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
        if update.batches:
            return Position(update.seq, update.batches[-1].ts, update.batches[-1].publisher_id)
        return before and before._replace(seq=update.seq)
    return None if isinstance(update, Restarted) else before
