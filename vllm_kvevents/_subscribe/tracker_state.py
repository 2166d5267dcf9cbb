"""What a tracker is given, what it asks for, and what it remembers. No I/O."""

from array import array
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from .._cache.position import Position
from ..schema import KVEventBatch

MAX_HELD_MESSAGES = 10_000
MAX_HELD_BYTES = 64 << 20


class Message(NamedTuple):
    """A decoded batch, with the checksum and the size of its payload."""

    seq: int
    batch: KVEventBatch
    checksum: int
    size: int
    topic: str = ""


@dataclass(eq=False)
class RepairRequest:
    """A request for a replay or a snapshot. The tracker makes it, and the link sends it.

    Attributes:
        start: the first batch to replay, or None for a snapshot.
        blocking: live messages wait until the request is answered.
        sent_at: when the request was made.
        deadline: when the request fails, unless a reply comes first.
        answered: a reply other than the end marker has come.
        same_process: the replies are known to come from the process of the delivered batches.
        advanced: a reply has been delivered as a new batch.
    """

    start: int | None
    blocking: bool
    sent_at: float
    deadline: float
    answered: bool = False
    same_process: bool = False
    advanced: bool = False


class Held(NamedTuple):
    """A live message that waits, and when it came."""

    arrived_at: float
    message: Message


class HeldMessages:
    """Live messages that wait for a repair. Past a bound, the oldest are dropped.

    Dropped messages show up as a gap later, which is repaired like any other gap.
    """

    def __init__(self) -> None:
        self._held: deque[Held] = deque()
        self._bytes = 0

    @property
    def waiting_since(self) -> float | None:
        """When the wait began, even if the first message was dropped. None if no message waits."""
        return self._held[0].arrived_at if self._held else None

    def add(self, message: Message, arrived_at: float) -> None:
        """Hold a message back."""
        held = self._held
        held.append(Held(arrived_at, message))
        self._bytes += message.size
        while len(held) > MAX_HELD_MESSAGES or (self._bytes > MAX_HELD_BYTES and len(held) > 1):
            dropped = held.popleft()
            self._bytes -= dropped.message.size
            held[0] = Held(dropped.arrived_at, held[0].message)

    def take_all(self) -> deque[Held]:
        """Remove and return all the messages, oldest first."""
        held = self._held
        self._held = deque()
        self._bytes = 0
        return held


_MAX_CHECKSUMS = 1 << 14
_DROPPED_AT_ONCE = 1 << 10
# No engine restarts faster than this, so batches that are closer together share a process.
_PAUSE_SECONDS = 0.1


class _SeqRange(NamedTuple):
    first: int
    last: int


class ProcessIdentity:
    """Tells whether a batch comes from the same process as the stream's earlier batches.

    An engine with snapshots names itself in each batch. A stock engine does not, and its sequence
    starts at 0 with each process. Then the only proof is a replay that repeats a delivered batch.
    """

    def __init__(self) -> None:
        self.publisher_id: bytes | None = None
        # The connection broke, and nothing since has shown which process is at the other end.
        self.connection_broke = False
        self._last_ts: float | None = None
        # The checksums of the latest consecutive batches. Every stream fills the array within
        # hours, so it has to be compact.
        self._checksums = array("I")
        self._first_checksum_seq = 0
        # The batches among which a restart may hide: from the batch before the first unverified
        # pause to the batch after the last pause.
        self._unverified: _SeqRange | None = None
        # An earlier subscriber's last batch, whose checksum is not known.
        self._resumed_from: Position | None = None

    @property
    def has_unverified_batches(self) -> bool:
        """Whether a replay should check the batches around a pause."""
        return self._unverified is not None

    def adopt(self, publisher_id: bytes | None) -> bool:
        """Take a batch's publisher id. Returns whether the earlier batches had another id."""
        knew_a_process = self._last_ts is not None or self.publisher_id is not None
        changed = knew_a_process and publisher_id != self.publisher_id
        self.publisher_id = publisher_id
        return changed

    def resume(self, position: Position) -> None:
        """Take over from an earlier subscriber, whose last batch was at `position`."""
        self.publisher_id = position.publisher_id
        self.connection_broke = True
        self._last_ts = position.ts
        self._resumed_from = position

    def recognise(self, message: Message) -> None:
        """If the message has the number of the earlier subscriber's last batch, compare the two.

        That batch's checksum is not known, so the times are compared. If they differ, a checksum
        that cannot match is noted, and the tracker then sees a restart.
        """
        position = self._resumed_from
        if position is None or message.seq != position.seq:
            return
        self._resumed_from = None
        is_same = position.publisher_id is not None or message.batch.ts == position.ts
        checksum = message.checksum if is_same else message.checksum ^ 1
        self.note_checksum(message.seq, checksum)

    def checksum_of(self, seq: int) -> int | None:
        """The checksum of a delivered batch, if it is remembered."""
        index = seq - self._first_checksum_seq
        return self._checksums[index] if 0 <= index < len(self._checksums) else None

    def is_older(self, message: Message) -> bool:
        """Whether the batch was made before the last one delivered."""
        return self._last_ts is not None and message.batch.ts < self._last_ts

    def follows_a_pause(self, message: Message) -> bool:
        """Whether the engine had the time to restart before this batch."""
        return self._last_ts is None or abs(message.batch.ts - self._last_ts) >= _PAUSE_SECONDS

    def may_have_changed(self, message: Message) -> bool:
        """Whether this batch may come from another process than the delivered batches did."""
        if self.publisher_id is not None:
            return False
        return self.connection_broke or self.has_unverified_batches or self.follows_a_pause(message)

    def replay_start(self, next_seq: int) -> int:
        """Where a replay must start. It repeats delivered batches, which prove the process."""
        if self._unverified is not None:
            return max(self._unverified.first, next_seq - _MAX_CHECKSUMS)
        return max(0, next_seq - 1)

    def note_delivered(self, message: Message, next_seq: int) -> None:
        """Remember a batch that was delivered when `next_seq` was expected."""
        if next_seq and self.publisher_id is None and self.follows_a_pause(message):
            first = self._unverified.first if self._unverified else next_seq - 1
            self._unverified = _SeqRange(first, message.seq)
        self._last_ts = message.batch.ts
        self._resumed_from = None
        self.note_checksum(message.seq, message.checksum)

    def note_checksum(self, seq: int, checksum: int) -> None:
        """Remember the checksum of batch `seq`. A jump in the numbers drops the earlier ones."""
        checksums = self._checksums
        if seq != self._first_checksum_seq + len(checksums):
            del checksums[:]
            self._first_checksum_seq = seq
        checksums.append(checksum)
        if len(checksums) >= _MAX_CHECKSUMS + _DROPPED_AT_ONCE:
            del checksums[:_DROPPED_AT_ONCE]
            self._first_checksum_seq += _DROPPED_AT_ONCE

    def note_verified(self, seq: int) -> None:
        """A replay has confirmed the batches up to `seq`."""
        span = self._unverified
        if span is None:
            return
        if seq >= span.last:
            self._unverified = None
        else:
            self._unverified = _SeqRange(max(span.first, seq), span.last)

    def forget_batches(self) -> None:
        """The batches so far no longer matter, after a gap or a snapshot."""
        del self._checksums[:]
        self._resumed_from = None
        self._unverified = None

    def note_restart(self) -> None:
        """A new process has taken over."""
        self.forget_batches()
        self._last_ts = None
        self.connection_broke = False
