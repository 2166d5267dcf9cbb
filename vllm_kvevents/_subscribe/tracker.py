"""Keeps one stream in order and whole, or says that it is not. It does no I/O.

A live message is trusted only if it is the very next one. Anything else is held back while the
engine's replay or snapshot socket, which always speaks for the running process, settles it.

A stock engine has no publisher id, and its sequence starts at 0 with each process. So a replay
always starts one batch early: if that batch is not the one that was delivered, the engine is a
new one.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from ..schema import KVEventBatch
from ..updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced, Update

MAX_HELD_MESSAGES = 10_000
MAX_HELD_BYTES = 64 << 20
_MAX_CHECKSUMS = 1 << 14
# No engine restarts faster than this, so batches that are closer together share a process.
_PAUSE_SECONDS = 0.1
_PROBES_PER_TIMEOUT = 5
_SNAPSHOT_TIMEOUTS = 6  # a snapshot is one large message, with no sign of progress


class Message(NamedTuple):
    seq: int
    batch: KVEventBatch
    checksum: int
    size: int
    topic: str = ""


@dataclass(eq=False)
class Request:
    """A replay from `start`, or a snapshot if that is None. The caller sends it."""

    start: int | None
    blocking: bool  # live messages wait for its answer
    sent_at: float
    deadline: float
    answered: bool = False
    same_process: bool = False
    advanced: bool = False


class Tracker:
    """The state of one stream. Each method takes the time, from any monotonic clock.

    `request` is the one request that should be under way. When it changes, the caller drops
    whatever is still to come of the last one.
    """

    def __init__(
        self,
        source: str,
        emit: Callable[[Update], None],
        now: float,
        *,
        timeout: float,
        has_replay: bool,
        has_snapshot: bool,
        stream: StreamId | None = None,
    ) -> None:
        self.stream = stream  # if not given, the first batch names it
        self.request: Request | None = None
        self.has_replay, self.has_snapshot = has_replay, has_snapshot
        self._source, self._emit, self._timeout = source, emit, timeout
        self._next = 0
        self._last_ts: float | None = None
        self._publisher_id: bytes | None = None
        self._checksums: OrderedDict[int, int] = OrderedDict()
        # The batches from the first to the last of these pauses may hide a restart.
        self._unverified: tuple[int, int] | None = None
        self._held: deque[tuple[float, Message]] = deque()
        self._held_bytes = 0
        self._synced = False
        self._lost = False
        self._reconnecting = False
        self._replay_works = False
        self._replay_down = False
        self._heard_at = now
        self._probe_at = self._snapshot_at = now

    def live(self, message: Message, now: float) -> None:
        self._heard_at = now
        self._take(message, now, now)

    def unreadable(
        self, seq: int, checksum: int, cause: str, now: float, *, replayed: bool
    ) -> None:
        """A well-framed message whose payload cannot be decoded."""
        if replayed and (request := self._note_reply(now)) and seq >= self._next:
            self._lose(seq + 1 - self._next, f"batch {seq} cannot be decoded: {cause}")
            self._next, self._checksums[seq] = seq + 1, checksum
            request.same_process = True
        elif not replayed and seq >= self._next and not self._blocked:
            if self._can_replay:
                self._ask_replay(now, "a batch could not be decoded")
            else:
                self._lose(None, f"batch {seq} cannot be decoded: {cause}")

    def disconnected(self, now: float) -> None:
        """The live connection broke. Call this before any message of the next connection."""
        self._reconnecting = self._next > 0
        self._replay_down, self._snapshot_at = False, now
        self._mark_stale("the connection broke")
        # A request that was under way has probably gone with it.
        if self.has_replay and (self._publisher_id is None or self._blocked):
            self._ask_replay(now, "the connection broke")
        elif self._blocked:
            self._ask_snapshot(now)

    def replayed(self, message: Message, now: float) -> None:
        if not (request := self._note_reply(now)):
            return
        self._name_stream(message)
        known = self._checksums.get(message.seq)
        if self._check_publisher(message.batch.publisher_id) or known not in (
            None,
            message.checksum,
        ):
            self._restart()
            return self._ask_replay(now, "the engine restarted")
        if message.seq < self._next:
            if known is not None:
                request.same_process = True
                self._verified(message.seq)
            return
        certain = request.same_process or not self._may_be_another_process(message)
        if message.seq > self._next or not certain:
            if request.advanced:  # an engine drops replies that it cannot send fast enough
                return self._ask_replay(now, "batches are missing")
            if self._can_snapshot(now):
                return self._ask_snapshot(now)
            self._lose(message.seq - self._next or None, "the engine's replay buffer lacks them")
        request.same_process = request.advanced = True
        self._deliver(message)
        self._verified(message.seq)

    def replay_ended(self, now: float) -> None:
        request, self.request = self.request, None
        if request is None:
            return
        self._probe_at = now + self._timeout / _PROBES_PER_TIMEOUT
        older = bool(self._held) and self._held[0][0] <= request.sent_at
        if not request.answered and (self._next or older):
            if not (self._replay_works or self._reconnecting):  # it may keep no batches at all
                self._replay_down = True
                return self._release(now)
            if self._next:
                self._publisher_id = None
                self._restart()
                return self._ask_replay(now, "the engine restarted")
        self._heard_at = now
        self._replay_down = self._reconnecting = False
        self._caught_up(request, now)

    def snapshot(
        self, seq: int, publisher_id: bytes, batches: list[KVEventBatch], now: float
    ) -> None:
        request = self.request
        if request is None or self.stream is None:
            return
        if self._check_publisher(publisher_id):
            self._restart()
        if seq + 1 < self._next:
            return self.snapshot_refused(now)
        self.request = None
        self._forget_history()
        self._next, self._lost, self._heard_at = seq + 1, False, now
        self._emit(Snapshot(self.stream, seq, batches))
        self._caught_up(request, now)

    def snapshot_refused(self, now: float) -> None:
        waited = now - self.request.sent_at if self.request else 0
        self.request = None
        # Live batches wait for each try, so a socket that never answers is tried rarely.
        self._snapshot_at = now + max(self._timeout / _PROBES_PER_TIMEOUT, 2 * waited)
        if self._can_replay:
            return self._ask_replay(now, "no snapshot could be had")
        self._release(now)

    def tick(self, now: float) -> None:
        """Call often, and only after passing on the messages that have arrived."""
        silent = now - self._heard_at
        if silent > self._timeout:
            checkable = self.has_replay or self._publisher_id is not None
            self._mark_stale(
                "the engine does not answer"
                if checkable
                else "it is quiet, and with no replay endpoint a lost last batch would not show"
            )
        if (request := self.request) is not None:
            if now > request.deadline:
                self._time_out(request, now)
        elif self._lost and self._can_snapshot(now):
            self._ask_snapshot(now)
        elif self.has_replay and now >= self._probe_at:
            # Heartbeats show a lost last batch. Without them, only asking does.
            interval = self._timeout / (1 if self._publisher_id else _PROBES_PER_TIMEOUT)
            if silent >= interval or self._unverified or not self._synced:
                self._ask_replay(now)

    # Live messages

    def _take(self, message: Message, arrived_at: float, now: float) -> None:
        self._name_stream(message)
        if self._blocked:
            return self._hold(message, arrived_at)
        if self._check_publisher(message.batch.publisher_id):
            self._restart()
        if message.seq < self._next and (
            self._publisher_id or self._checksums.get(message.seq) == message.checksum
        ):
            return  # a duplicate
        out_of_place = self._publisher_id is None and (self._reconnecting or self._older(message))
        if message.seq != self._next or out_of_place:
            if self._can_replay:
                self._hold(message, arrived_at)
                return self._ask_replay(now, "batches are missing")
            if self._can_snapshot(now):
                self._hold(message, arrived_at)
                return self._ask_snapshot(now)
            if not self._go_on_without_repair(message):
                return
        self._deliver(message)
        self._mark_synced()

    def _go_on_without_repair(self, message: Message) -> bool:
        """Report what an unexpected message implies. False if it should be dropped."""
        older = self._older(message)
        if message.seq < self._next:
            if older and message.seq not in self._checksums and not self._reconnecting:
                return False  # late for a gap that was reported
            self._restart()
        if message.seq > self._next:
            why = "the replay endpoint fails" if self.has_replay else "there is no replay endpoint"
            self._lose(message.seq - self._next, why)
        elif older or (self._reconnecting and self._after_pause(message)):
            self._lose(None, "the engine may have restarted, and no replay can tell")
            self._reconnecting = False
        return True

    def _deliver(self, message: Message) -> None:
        batch = message.batch
        if self._next and self._publisher_id is None and self._after_pause(message):
            first = self._unverified[0] if self._unverified else self._next - 1
            self._unverified = first, message.seq
        self._next, self._last_ts = message.seq + 1, batch.ts
        self._checksums[message.seq] = message.checksum
        if len(self._checksums) > _MAX_CHECKSUMS:
            self._checksums.popitem(last=False)
        if self.stream is not None and (batch.events or batch.unknown_events):
            self._emit(Batch(self.stream, message.seq, batch))

    def _hold(self, message: Message, arrived_at: float) -> None:
        self._held.append((arrived_at, message))
        self._held_bytes += message.size
        # What is dropped here shows as a gap later, and is repaired like any other.
        while len(self._held) > MAX_HELD_MESSAGES or (
            self._held_bytes > MAX_HELD_BYTES and len(self._held) > 1
        ):
            first_arrival, dropped = self._held.popleft()
            self._held_bytes -= dropped.size
            self._held[0] = first_arrival, self._held[0][1]

    def _release(self, now: float, since: float = float("-inf")) -> None:
        held, self._held, self._held_bytes = self._held, deque(), 0
        for arrived_at, message in held:
            if arrived_at > since:
                self._take(message, arrived_at, now)

    # Which process is speaking

    def _name_stream(self, message: Message) -> None:
        if self.stream is None:
            rank = message.batch.data_parallel_rank or 0
            self.stream = StreamId(self._source, rank, message.topic)
            if self._lost:
                self._lose(None, "its first batches could not be decoded")

    def _check_publisher(self, publisher_id: bytes | None) -> bool:
        """Adopt the id. True if it shows that the batches so far came from another process."""
        changed = publisher_id != self._publisher_id and self._last_ts is not None
        changed |= self._publisher_id not in (None, publisher_id)
        self._publisher_id = publisher_id
        return changed

    def _older(self, message: Message) -> bool:
        return self._last_ts is not None and message.batch.ts < self._last_ts

    def _after_pause(self, message: Message) -> bool:
        return self._last_ts is None or abs(message.batch.ts - self._last_ts) >= _PAUSE_SECONDS

    def _may_be_another_process(self, message: Message) -> bool:
        if self._publisher_id is not None or self._next == 0:
            return False
        return self._reconnecting or self._unverified is not None or self._after_pause(message)

    def _verified(self, seq: int) -> None:
        if self._unverified is not None:
            first, last = self._unverified
            self._unverified = None if seq >= last else (max(first, seq), last)

    def _forget_history(self) -> None:
        self._checksums.clear()
        self._unverified = None

    def _restart(self) -> None:
        self._forget_history()
        self._next, self._last_ts = 0, None
        self._lost = self._reconnecting = False
        self.request = None
        self._mark_stale("the engine restarted")
        if self.stream is not None:
            self._emit(Restarted(self.stream))

    def _lose(self, missed: int | None, reason: str) -> None:
        self._forget_history()
        self._lost = True
        if self.stream is not None:
            self._emit(Gap(self.stream, missed, reason))

    # Requests

    @property
    def _blocked(self) -> bool:
        return self.request is not None and self.request.blocking

    @property
    def _can_replay(self) -> bool:
        return self.has_replay and not self._replay_down

    def _can_snapshot(self, now: float) -> bool:
        return self.has_snapshot and self._publisher_id is not None and now >= self._snapshot_at

    def _ask_replay(self, now: float, trouble: str | None = None) -> None:
        """With no `trouble` this is a routine check, and live messages do not wait for it."""
        start = max(0, self._next - 1)
        if self._unverified is not None:
            start = max(self._unverified[0], self._next - _MAX_CHECKSUMS)
        self.request = Request(start, trouble is not None, now, now + self._timeout)
        if trouble is not None:
            self._mark_stale(trouble)

    def _ask_snapshot(self, now: float) -> None:
        self.request = Request(None, True, now, now + self._timeout * _SNAPSHOT_TIMEOUTS)
        self._mark_stale("waiting for a snapshot")

    def _note_reply(self, now: float) -> Request | None:
        if (request := self.request) is not None:
            request.answered = self._replay_works = True
            request.deadline, self._heard_at = now + self._timeout, now
        return request

    def _caught_up(self, request: Request, now: float) -> None:
        # The answer covers all that this process had sent when it was asked. What arrived
        # before then is therefore either delivered by now or from an earlier process.
        self._release(now, since=request.sent_at)
        if not self._blocked:
            self._mark_synced()

    def _time_out(self, request: Request, now: float) -> None:
        if request.start is None:
            return self.snapshot_refused(now)
        self.request = None
        if not self._held:
            return
        # An engine that is down says nothing at all. Give up only on one that is talking.
        if request.advanced or now - self._held[0][0] < self._timeout:
            return self._ask_replay(now, "the replay endpoint does not answer")
        self._replay_down = True
        self._release(now)

    def _mark_stale(self, reason: str) -> None:
        if self._synced and self.stream is not None:
            self._synced = False
            self._emit(Stale(self.stream, reason))

    def _mark_synced(self) -> None:
        if not self._synced and self.stream is not None:
            self._synced = True
            self._emit(Synced(self.stream))
