"""Puts replayed batches back where they belong in time.

A recorder takes each server's replay as it comes, so one server's past can follow another's
present in the file. All other records keep their order, and so do the records of each stream.
"""

from collections import deque
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import msgpack

from .records import FileRecord

# How long after a replay, by the recorder's clock, another replay is still expected.
_HOLD_SECONDS = 30.0
_LIVE_DELAY_SECONDS = 1.0
_MAX_HELD_BYTES = 4 << 20
MAX_REPLAY_BYTES = 256 << 20
_RECORD_OVERHEAD_BYTES = 400

_StreamKey = tuple[str, int, str]


class _BatchHead(msgspec.Struct, array_like=True):
    ts: float


_decode_head = msgpack.Decoder(_BatchHead).decode


def batch_time(record: FileRecord) -> float:
    """When the engine sent a record's batch, or the record's time if the batch is unreadable."""
    try:
        return _decode_head(record.payload).ts
    except (msgspec.DecodeError, RecursionError):
        return record.time


class Placed(msgspec.Struct, gc=False):
    """A record, with its place in the file and in time."""

    record: FileRecord
    offset: int
    time: float = 0.0
    size: int = 0  # about how many bytes of memory the record takes


class ReplayMerger:
    """Holds records back for a while, so that a later replay can be put before them."""

    def __init__(self) -> None:
        self.overflowed = False  # the replays at the recording's start were too large to hold
        self._held: deque[Placed] = deque()
        self._held_bytes = 0
        self._has_replay = False  # whether `_held` needs sorting
        self._started = float("-inf")
        self._now = float("-inf")
        self._last_replay_at = float("-inf")
        self._in_step: set[_StreamKey] = set()
        self._snapshot_at: dict[_StreamKey, float] = {}

    def merge(self, records: Iterable[Placed]) -> Iterator[Placed]:
        """Yield the same records in the order of their `time`, which this sets."""
        for placed in records:
            self._hold(placed)
            if placed.record.carried:  # a carry comes before any replay, so it never waits
                self._snapshot_at.clear()
                self._held_bytes = 0
                while self._held:
                    yield self._held.popleft()
                continue
            if self._has_replay:
                if self._held_bytes > MAX_REPLAY_BYTES:
                    if any(held.record.replayed for held in self._held):
                        self.overflowed = True
                elif self._now - self._last_replay_at <= _HOLD_SECONDS:
                    continue
                self._sort()
            while self._held and (
                self._held_bytes > _MAX_HELD_BYTES or self._now - self._held[0].time > _HOLD_SECONDS
            ):
                self._held_bytes -= self._held[0].size
                yield self._held.popleft()
        if self._has_replay:
            self._sort()
        yield from self._held

    def _hold(self, placed: Placed) -> None:
        record = placed.record
        stream = _stream(record)
        self._now = max(self._now, record.time)
        placed.time = self._now
        if record.type == "batch":
            if stream not in self._in_step:
                self._place_replayed(placed, stream)
        elif record.type == "synced":
            self._in_step.add(stream)
        elif record.type == "stale":
            self._in_step.discard(stream)
        elif record.type == "snapshot":
            self._snapshot_at[stream] = self._now
        elif record.type == "start":
            self._started = record.time
        placed.size = _size(record)
        self._held.append(placed)
        self._held_bytes += placed.size

    def _place_replayed(self, placed: Placed, stream: _StreamKey) -> None:
        sent_at = batch_time(placed.record)
        if sent_at < self._started:
            placed.record.replayed = True  # early recorders did not set this flag
        # The first live batch after a quiet spell also comes while its stream is not in step. So a
        # batch that is not flagged counts as replayed only if it is too old to be live.
        allowed_delay = 0 if placed.record.replayed else _LIVE_DELAY_SECONDS
        if sent_at < self._now - allowed_delay:
            # `_sort` moves a stream's earlier records along with this batch. A snapshot must stay
            # behind its parts, so the batch goes no further back than the stream's last snapshot.
            placed.time = max(sent_at, self._snapshot_at.get(stream, sent_at))
            self._has_replay = True
            self._last_replay_at = self._now

    def _sort(self) -> None:
        next_time: dict[_StreamKey, float] = {}
        # A batch that moves back takes the earlier records of its stream along.
        for placed in reversed(self._held):
            stream = _stream(placed.record)
            placed.time = min(placed.time, next_time.get(stream, placed.time))
            next_time[stream] = placed.time
        self._held = deque(sorted(self._held, key=lambda placed: placed.time))
        self._has_replay = False


def _stream(record: FileRecord) -> _StreamKey:
    return record.source, record.rank, record.topic


def _size(record: FileRecord) -> int:
    text = len(record.source) + len(record.topic) + len(record.reason) + len(record.type)
    return len(record.payload) + text + _RECORD_OVERHEAD_BYTES
