"""Keeps one stream in order and whole, or says that it is not. No I/O.

A live message is trusted only if it is the very next one. Any other message is held back while
the tracker asks the engine for a replay or a snapshot. Those always come from the running process.
"""

import math
from collections.abc import Callable
from enum import Enum, auto

from .._cache.position import Position
from ..schema import KVEventBatch
from ..updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced, Update
from .tracker_state import HeldMessages, Message, ProcessIdentity, RepairRequest

# A probe is a routine replay, which shows whether the last batch was lost or the engine restarted.
_PROBES_PER_TIMEOUT = 5
# These two are multiples of the subscriber's timeout.
_SNAPSHOT_TIMEOUTS = 6  # a snapshot is one large message, with no sign of progress
_GONE_TIMEOUTS = 2


class _ReplayStatus(Enum):
    """Whether the replay endpoint works, as far as is known."""

    UNTRIED = auto()
    WORKS = auto()
    NEVER_WORKED = auto()  # the endpoint does not answer, or the engine keeps no batches
    STOPPED_WORKING = auto()

    @property
    def has_worked(self) -> bool:
        return self in (_ReplayStatus.WORKS, _ReplayStatus.STOPPED_WORKING)

    @property
    def is_down(self) -> bool:
        return self in (_ReplayStatus.NEVER_WORKED, _ReplayStatus.STOPPED_WORKING)

    def given_up(self) -> "_ReplayStatus":
        return _ReplayStatus.STOPPED_WORKING if self.has_worked else _ReplayStatus.NEVER_WORKED

    def given_another_chance(self) -> "_ReplayStatus":
        return _ReplayStatus.WORKS if self.has_worked else _ReplayStatus.UNTRIED


class Tracker:
    """The state of one stream. Each method takes the time, from any monotonic clock.

    `request` is the one request that should be under way. When `request` changes, the caller sends
    the new request, and drops any replies to the old one that are still to come.

    Args:
        source: the name of the stream's source.
        emit: is given each update, in order.
        now: the time.
        timeout: seconds until a silent stream is stale, or a replay has failed.
        has_replay: whether there is an endpoint to ask for replays.
        has_snapshot: whether there is an endpoint to ask for snapshots.
        stream: the stream's id. If it is not given, the first batch names the stream.
        positions: where an earlier subscriber stopped. The tracker removes its stream's entry.
        is_joining: the engine ran before the subscriber did, so its earlier batches are no loss.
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
        positions: dict[StreamId, Position | None] | None = None,
        is_joining: bool = False,
    ) -> None:
        self.stream = stream
        self.is_joining = is_joining
        self.request: RepairRequest | None = None
        self.has_replay = has_replay
        self.has_snapshot = has_snapshot
        self._source = source
        self._emit = emit
        self._timeout = timeout
        self._next_seq = 0
        self._process = ProcessIdentity()
        self._held = HeldMessages()
        self._replay = _ReplayStatus.UNTRIED
        self._synced = False  # whether a `Synced` was emitted, and no `Stale` since
        self._has_gap = False  # a gap was reported, and no snapshot or restart has closed it
        self._heard_at = now  # the last message or reply
        self._answered_at = -math.inf  # the last answer to a ping
        self._connected_at = math.inf  # since when pings have been answered
        self._disconnected_at = -math.inf
        # The connection broke when every batch had been read, so a restart has lost no batch.
        self._saw_process_end = False
        self._next_probe_at = now
        self._next_snapshot_at = now
        self._positions = {} if positions is None else positions
        self._resume(now)

    def live(self, message: Message, now: float) -> None:
        """Take a message from the live socket."""
        self._heard_at = now
        self._take(message, now, now)

    def unreadable(
        self, seq: int, checksum: int, cause: str, now: float, *, replayed: bool
    ) -> None:
        """Take a well-framed message whose payload cannot be decoded."""
        reason = f"batch {seq} cannot be decoded: {cause}"
        if replayed:
            request = self._note_reply(now)
            if request is not None and seq >= self._next_seq:
                self._report_gap(seq + 1 - self._next_seq, reason)
                self._next_seq = seq + 1
                self._process.note_checksum(seq, checksum)
                request.same_process = True
        elif seq >= self._next_seq and not self._blocked:
            if self._can_replay:
                self._ask_replay(now, "a batch could not be decoded")
            else:
                self._report_gap(None, reason)

    def answered(self, now: float) -> None:
        """The live connection is up, and its other end answers pings."""
        if self.stream is None or self._process.publisher_id is not None:
            return  # an engine with a publisher id sends heartbeats, which say more than pings
        self._answered_at = now
        self._connected_at = min(self._connected_at, now)
        if self._synced or now < self._idle_at():
            return
        if self._process.connection_broke and not self._saw_process_end and not self._has_gap:
            self._report_gap(None, "the engine may have worked meanwhile, and no replay can tell")
        self._heard_at = now
        self._synced = True
        cache_unknown = self._process.connection_broke or self._next_seq == 0
        self._emit(Synced(self.stream, cache_unknown))

    def disconnected(self, now: float, *, has_unread: bool = False) -> None:
        """The live connection broke. Call this before any message of the next connection.

        Args:
            now: the time.
            has_unread: messages are waiting, and some may have come before the break.
        """
        if self._synced and not has_unread and not self._process.connection_broke:
            self._saw_process_end = True
        self._connected_at = math.inf
        self._disconnected_at = now
        self._process.connection_broke = self._next_seq > 0
        self._replay = self._replay.given_another_chance()
        self._next_snapshot_at = now
        self._mark_stale("the connection broke")
        # A request that was under way was probably lost with the connection.
        if self.has_replay and (self._process.publisher_id is None or self._blocked):
            self._ask_replay(now, "the connection broke")
        elif self._blocked:
            self._ask_snapshot(now)

    def replayed(self, message: Message, now: float) -> None:
        """Take a reply to the replay request."""
        request = self._note_reply(now)
        if request is None:
            return
        self._name_stream(message, now)
        if self.request is not request:
            return  # naming the stream resumed it from an earlier position, with a new request
        self._process.recognise(message)
        known_checksum = self._process.checksum_of(message.seq)
        contradicts = known_checksum is not None and known_checksum != message.checksum
        if self._process.adopt(message.batch.publisher_id) or contradicts:
            self._restart()
            self._ask_replay(now, "the engine restarted")
        elif message.seq >= self._next_seq:
            self._take_missed(message, request, now)
        elif known_checksum is not None:
            request.same_process = True
            self._process.note_verified(message.seq)

    def replay_ended(self, now: float) -> None:
        """Take the end marker of a replay."""
        request = self.request
        if request is None:
            return
        self.request = None
        self._next_probe_at = now + self._timeout / _PROBES_PER_TIMEOUT
        waiting_since = self._held.waiting_since
        held_before_asking = waiting_since is not None and waiting_since <= request.sent_at
        if not request.answered and (self._next_seq or held_before_asking):
            # The replay was empty, though the engine has sent a batch. Either the engine keeps
            # no batches, or a new process answered.
            if not (self._replay.has_worked or self._process.connection_broke):
                self._replay = self._replay.given_up()
                self._release_held(now)
                return
            if self._next_seq:
                self._process.publisher_id = None
                self._restart()
                self._ask_replay(now, "the engine restarted")
                return
        self._heard_at = now
        self.is_joining = False
        self._replay = self._replay.given_another_chance()
        self._process.connection_broke = False
        self._caught_up(request, now)

    def snapshot(
        self, seq: int, publisher_id: bytes, batches: list[KVEventBatch], now: float
    ) -> None:
        """Take the answer to the snapshot request: the cache as of batch `seq`."""
        request = self.request
        if request is None or self.stream is None:
            return
        if self._process.adopt(publisher_id):
            self._restart()
        if seq + 1 < self._next_seq:
            self.snapshot_refused(now)
            return
        self.request = None
        self._process.forget_batches()
        self._next_seq = seq + 1
        self._has_gap = False
        self._heard_at = now
        self._emit(Snapshot(self.stream, seq, batches, joined=self.is_joining))
        self.is_joining = False
        self._caught_up(request, now)

    def snapshot_refused(self, now: float) -> None:
        """The snapshot request got no usable answer."""
        waited = now - self.request.sent_at if self.request else 0
        self.request = None
        # Live batches wait for each try, so a socket that never answers is tried rarely.
        self._next_snapshot_at = now + max(self._timeout / _PROBES_PER_TIMEOUT, 2 * waited)
        if self._can_replay:
            self._ask_replay(now, "no snapshot could be had")
        else:
            self._release_held(now)

    def tick(self, now: float) -> None:
        """Call by `next_tick_at`, and only after passing on the messages that have arrived."""
        if now > self._stale_at():
            self._mark_stale("the engine does not answer")
        if now >= self._idle_at() and now > self._answered_at:
            self._connected_at = math.inf
        if self.request is not None:
            if now > self.request.deadline:
                self._time_out(self.request, now)
        elif self._has_gap and self._can_snapshot(now):
            self._ask_snapshot(now)
        elif self.has_replay and now >= self._probe_due_at():
            self._ask_replay(now)

    def next_tick_at(self) -> float:
        """The time before which `tick` has nothing to do, unless another method is called."""
        stale_at = self._stale_at() if self._synced else self._idle_at()
        if self.request is not None:
            return min(stale_at, self.request.deadline)
        due_at = min(stale_at, self._probe_due_at()) if self.has_replay else stale_at
        if self._has_gap and self._can_snapshot(math.inf):
            return min(due_at, self._next_snapshot_at)
        return due_at

    def leave(self, reason: str) -> None:
        """Say that the stream has left the fleet."""
        missed = 0 if self._synced else None
        self._mark_stale(reason)
        if self.stream is not None:
            self._emit(Gap(self.stream, missed, reason, left=True))

    def engine_is_gone(self, now: float) -> bool:
        """Whether the engine has long been silent in a way that an idle one would not be."""
        if self._disconnected_at > self._heard_at:
            return now - self._disconnected_at > self._timeout
        would_be_heard = (
            self._process.publisher_id is not None or self._replay is _ReplayStatus.WORKS
        )
        return would_be_heard and now - self._heard_at > _GONE_TIMEOUTS * self._timeout

    def _stale_at(self) -> float:
        return max(self._heard_at, self._answered_at) + self._timeout

    def _idle_at(self) -> float:
        """When an engine that answers pings, and sends nothing, is taken to be idle."""
        return self._connected_at + self._timeout / _PROBES_PER_TIMEOUT

    # Messages

    def _take(self, message: Message, arrived_at: float, now: float) -> None:
        """Deliver a live message, hold it back for a repair, or drop it as a duplicate."""
        self._name_stream(message, now)
        if self._blocked:
            self._held.add(message, arrived_at)
            return
        process = self._process
        if process.adopt(message.batch.publisher_id):
            self._restart()
        has_id = process.publisher_id is not None
        if message.seq < self._next_seq:
            is_duplicate = has_id or process.checksum_of(message.seq) == message.checksum
            if is_duplicate:
                return
        doubtful = not has_id and (process.connection_broke or process.is_older(message))
        if message.seq != self._next_seq or doubtful:
            if self._ask_for_repair(now):
                self._held.add(message, arrived_at)
                return
            if not self._go_on_without_repair(message):
                return
        self._deliver(message)
        self._mark_synced()

    def _take_missed(self, message: Message, request: RepairRequest, now: float) -> None:
        """Take a replayed batch that has not been delivered."""
        doubtful = (
            not request.same_process
            and self._next_seq > 0
            and self._process.may_have_changed(message)
        )
        if message.seq > self._next_seq or doubtful:
            if request.advanced:  # an engine drops replies that it cannot send fast enough
                self._ask_replay(now, "batches are missing")
                return
            if self._can_snapshot(now):
                self._ask_snapshot(now)
                return
            missed = message.seq - self._next_seq
            self._report_gap(missed or None, "the engine's replay buffer lacks them")
        request.same_process = True
        request.advanced = True
        self._deliver(message)
        self._process.note_verified(message.seq)

    def _go_on_without_repair(self, message: Message) -> bool:
        """Report the gap or restart that an unexpected message implies.

        Returns False if the message should be dropped.
        """
        process = self._process
        is_older = process.is_older(message)
        if message.seq < self._next_seq:
            never_seen = process.checksum_of(message.seq) is None
            if is_older and never_seen and not process.connection_broke:
                return False  # a late batch from a gap that was already reported
            self._restart()
        if message.seq > self._next_seq:
            why = "the replay endpoint fails" if self.has_replay else "there is no replay endpoint"
            self._report_gap(message.seq - self._next_seq, why)
        elif is_older or (process.connection_broke and process.follows_a_pause(message)):
            self._report_gap(None, "the engine may have restarted, and no replay can tell")
            process.connection_broke = False
        return True

    def _deliver(self, message: Message) -> None:
        batch = message.batch
        self._process.note_delivered(message, self._next_seq)
        self._next_seq = message.seq + 1
        self.is_joining = False
        self._saw_process_end = False
        if self.stream is not None and (batch.events or batch.unknown_events):
            self._emit(Batch(self.stream, message.seq, batch))

    def _release_held(self, now: float, arrived_after: float = float("-inf")) -> None:
        for arrived_at, message in self._held.take_all():
            if arrived_at > arrived_after:
                self._take(message, arrived_at, now)

    def _name_stream(self, message: Message, now: float) -> None:
        if self.stream is None:
            rank = message.batch.data_parallel_rank or 0
            self.stream = StreamId(self._source, rank, message.topic)
            if self._has_gap:
                self._report_gap(None, "its first batches could not be decoded")
            self._resume(now)

    def _resume(self, now: float) -> None:
        """Continue from an earlier subscriber's position, as after a broken connection."""
        if self.stream not in self._positions:
            return
        position = self._positions.pop(self.stream)
        self.is_joining = False
        if position is None:
            return
        self._next_seq = position.seq + 1
        self._process.resume(position)
        if self.has_replay:
            self._ask_replay(now, "the subscriber restarted")

    # Requests

    @property
    def _blocked(self) -> bool:
        return self.request is not None and self.request.blocking

    @property
    def _can_replay(self) -> bool:
        return self.has_replay and not self._replay.is_down

    def _probe_due_at(self) -> float:
        if self._process.has_unverified_batches or not self._synced:
            return self._next_probe_at
        # The next heartbeat shows that the last batch was lost. Without heartbeats, only a probe
        # does, so probes are more frequent.
        has_heartbeats = self._process.publisher_id is not None
        interval = self._timeout if has_heartbeats else self._timeout / _PROBES_PER_TIMEOUT
        return max(self._next_probe_at, self._heard_at + interval)

    def _can_snapshot(self, now: float) -> bool:
        has_id = self._process.publisher_id is not None
        return self.has_snapshot and has_id and now >= self._next_snapshot_at

    def _ask_for_repair(self, now: float) -> bool:
        """Ask for a replay or else a snapshot. Returns False if neither is available."""
        if self._can_replay:
            self._ask_replay(now, "batches are missing")
        elif self._can_snapshot(now):
            self._ask_snapshot(now)
        return self._blocked

    def _ask_replay(self, now: float, trouble: str | None = None) -> None:
        """Ask for a replay. With no `trouble` this is a probe, and live messages do not wait."""
        start = self._process.replay_start(self._next_seq)
        self.request = RepairRequest(
            start, blocking=trouble is not None, sent_at=now, deadline=now + self._timeout
        )
        if trouble is not None:
            self._mark_stale(trouble)

    def _ask_snapshot(self, now: float) -> None:
        deadline = now + self._timeout * _SNAPSHOT_TIMEOUTS
        self.request = RepairRequest(start=None, blocking=True, sent_at=now, deadline=deadline)
        self._mark_stale("waiting for a snapshot")

    def _note_reply(self, now: float) -> RepairRequest | None:
        request = self.request
        if request is not None:
            request.answered = True
            request.deadline = now + self._timeout
            self._replay = _ReplayStatus.WORKS
            self._heard_at = now
        return request

    def _caught_up(self, request: RepairRequest, now: float) -> None:
        # The answer covers every batch that the process had sent when it was asked. A message
        # that arrived before the request is therefore already delivered, or from an older process.
        self._release_held(now, arrived_after=request.sent_at)
        if not self._blocked:
            self._mark_synced()

    def _time_out(self, request: RepairRequest, now: float) -> None:
        if request.start is None:
            self.snapshot_refused(now)
            return
        self.request = None
        waiting_since = self._held.waiting_since
        if waiting_since is None:
            return
        # An engine that is down sends nothing at all, and may come back. Give up on replays only
        # if the engine has been sending live messages for a whole timeout.
        if request.advanced or now - waiting_since < self._timeout:
            self._ask_replay(now, "the replay endpoint does not answer")
        else:
            self._replay = self._replay.given_up()
            self._release_held(now)

    # Notices

    def _restart(self) -> None:
        self._mark_stale("the engine restarted")
        if self._next_seq and not self._saw_process_end:
            self._report_gap(None, "the engine restarted unseen, so its last work may be missing")
        self._process.note_restart()
        self._next_seq = 0
        self._has_gap = False
        self.request = None
        if self.stream is not None:
            self._emit(Restarted(self.stream))

    def _report_gap(self, missed: int | None, reason: str) -> None:
        self._process.forget_batches()
        self._has_gap = True
        if self.stream is not None:
            joined = self.is_joining and bool(missed)
            self._emit(Gap(self.stream, missed, reason, joined=joined))
        self.is_joining = False

    def _mark_stale(self, reason: str) -> None:
        if self._synced and self.stream is not None:
            self._connected_at = math.inf
            self._synced = False
            self._emit(Stale(self.stream, reason))

    def _mark_synced(self) -> None:
        self._saw_process_end = False
        if not self._synced and self.stream is not None:
            self._synced = True
            self._emit(Synced(self.stream))
