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
    """A replay from `start`, or a snapshot if that is None. The tracker's caller sends it."""

    start: int | None
    blocking: bool  # live messages wait for its answer
    sent_at: float
    deadline: float
    answered: bool = False  # a reply other than the end marker has come
    same_process: bool = False  # the replies are known to continue what was delivered
    advanced: bool = False  # a reply has been delivered


class Held(NamedTuple):
    """A live message that waits, and when it came."""

    arrived_at: float
    message: Message


class HeldMessages:
    """Live messages that wait for a repair. Past a bound, the oldest are dropped.

    What is dropped shows as a gap later, and is repaired like any other.
    """

    def __init__(self) -> None:
        self._held: deque[Held] = deque()
        self._bytes = 0

    @property
    def waiting_since(self) -> float | None:
        """When the first message came, even if it has been dropped. None if none waits."""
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
        """The messages in their order. None is held any more."""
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
    """What is known of the process behind one stream."""

    def __init__(self) -> None:
        self.publisher_id: bytes | None = None
        self.connection_broke = False  # and nothing since has shown who is at the other end
        self._last_ts: float | None = None
        # Of consecutive batches. Every stream fills this within hours, so it has to be compact.
        self._checksums = array("I")
        self._first_checksum_seq = 0
        # From the batch before the first pause to the one after the last: a restart may hide here.
        self._unverified: _SeqRange | None = None
        self._resumed_from: Position | None = None  # its checksum is not known

    @property
    def has_unverified_batches(self) -> bool:
        """Whether a replay should check the batches around a pause."""
        return self._unverified is not None

    def adopt(self, publisher_id: bytes | None) -> bool:
        """Take the id. Returns whether the batches so far came from another process."""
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
        """If this has the number of the earlier subscriber's last batch, judge it by its time."""
        position = self._resumed_from
        if position is not None and message.seq == position.seq:
            self._resumed_from = None
            is_same = position.publisher_id is not None or message.batch.ts == position.ts
            self.note_checksum(message.seq, message.checksum if is_same else message.checksum ^ 1)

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
        """Whether another process may have sent this batch than the ones delivered."""
        if self.publisher_id is not None:
            return False
        return self.connection_broke or self.has_unverified_batches or self.follows_a_pause(message)

    def replay_start(self, next_seq: int) -> int:
        """Where a replay must start to show that the process is the same: a batch or more early."""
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
        """Remember what was sent under a number."""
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
        if span is not None:
            self._unverified = (
                None if seq >= span.last else _SeqRange(max(span.first, seq), span.last)
            )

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
