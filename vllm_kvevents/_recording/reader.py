"""Reads a recording's records as updates. Damage becomes a gap in each stream."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import msgspec

from .._errors import UserError
from .._files import open_input
from ..schema import KVEventBatch, decode
from ..updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced, Trouble, Update
from .ordering import MAX_REPLAY_BYTES, Placed, ReplayMerger, batch_time
from .records import (
    DAMAGE,
    HEADER,
    MAGIC,
    MAX_SNAPSHOT_BATCHES,
    MAX_SNAPSHOT_BYTES,
    MAX_SNAPSHOT_ITEMS,
    VERSION,
    Capacity,
    Damage,
    FileRecord,
    FrameReader,
    num_items,
    without_prompt,
)

_MAX_START_BYTES = 1024
_MAX_DAMAGE_LISTED = 10
_PROGRESS_STEPS = 200
_MAX_CAPACITIES = 65_536
# Recorders before 0.2 took a healthy, idle engine for stale, and gave this reason.
_MERELY_QUIET = "it is quiet, and with no replay endpoint"
_MAX_STREAMS = 1 << 16
# The types of record that belong to a stream.
_OF_A_STREAM = frozenset(("batch", "snapshot", "gap", "restarted", "stale", "synced"))


class Recorded(msgspec.Struct, gc=False):
    """An update from a recording.

    Attributes:
        update: the update.
        time: the time by which the update is ordered among others.
        replayed: the update is a batch that the engine sent before the recording's start.
    """

    update: Update
    time: float
    replayed: bool


def is_recording(path: Path) -> bool:
    """Whether the file starts as a recording does. A folder is taken to hold recordings."""
    if os.path.isdir(path):
        return True
    with open_input(path) as file:
        return file.read(len(MAGIC)) == MAGIC or _states_our_format(file)


class _SnapshotParts:
    """The batches of one snapshot. All are in memory at once, so their total is bounded."""

    def __init__(self, keep_tokens: bool) -> None:
        self.batches: list[KVEventBatch] = []
        self._keep_tokens = keep_tokens
        self._bytes = 0
        self._items = 0

    def add(self, payload: bytes) -> None:
        batch = decode(payload)
        if not self._keep_tokens:
            batch.events = list(map(without_prompt, batch.events))
        self.batches.append(batch)
        self._bytes += len(payload)
        self._items += num_items(batch)
        if (
            self._bytes > MAX_SNAPSHOT_BYTES
            or self._items > MAX_SNAPSHOT_ITEMS
            or len(self.batches) > MAX_SNAPSHOT_BATCHES
        ):
            raise ValueError("a snapshot is over the size limit")


class RecordingFile:
    """One file. Each iteration reads from the start, and skips any damage.

    Replayed batches are merged by time. Afterwards `flaws` says what could not be read.

    Args:
        path: the file.
        progress: is given the fraction read.
        snapshot_tokens: keep the tokens of snapshots, which can take gigabytes once decoded.
    """

    def __init__(
        self,
        path: Path,
        progress: Callable[[float], None] = lambda done: None,
        *,
        snapshot_tokens: bool = False,
    ) -> None:
        self.path = path
        self.capacities: dict[tuple[str, int], Capacity] = {}  # by source and rank
        self.bytes_read = 0
        self._progress = progress
        self._snapshot_tokens = snapshot_tokens
        self._start_reading()
        with self._opened() as file:
            self.size = os.fstat(file.fileno()).st_size  # the file may still be growing
            self._has_damaged_header = self._check_header(file)
            self.head = _head_of(file, self.size)
        self.has_tokens = self.head.tokens
        self.started = self.head.time  # by the recorder's clock, or 0 if that is unknown

    def __iter__(self) -> Iterator[Update]:
        return (recorded.update for recorded in self.read())

    @property
    def is_damaged(self) -> bool:
        """Whether the last reading had to leave records out."""
        return bool(self._damage)

    @property
    def flaws(self) -> list[str]:
        """Why the last reading gave less than the recorder got, or in a worse order."""
        flaws = self.flaws_but_for_its_end
        if self._lacks_end:
            flaw = (
                "the recording has no end mark: its recorder is still running, was killed or ran "
                "out of space"
            )
            flaws.append(flaw if self._damage else f"{flaw}. Every whole record was read")
        return flaws

    @property
    def unread_bytes(self) -> int:
        """How many bytes of the file the last reading passed over as damaged."""
        return sum((damage.end or self.size) - damage.start for damage in self._damage)

    @property
    def flaws_but_for_its_end(self) -> list[str]:
        """`flaws` without the flaw of a missing end mark."""
        flaws = list(map(self._describe, self._damage))
        if self._further_damage:
            flaws.append(f"the recording is damaged in {self._further_damage:,} more places")
        if self._has_damaged_header:
            flaws.append("the recording's header is damaged, which cost no record")
        if self._overflowed:
            flaws.append(
                f"over {MAX_REPLAY_BYTES >> 20} MiB of replayed batches could not all be merged by "
                "time, so `other_server` may be wrong for them"
            )
        return flaws

    def read(
        self, present: set[StreamId] | None = None, *, with_carry: bool = True
    ) -> Iterator[Recorded]:
        """Yield each update with what the recording knows of its time.

        Args:
            present: the streams that earlier files have shown. Reading keeps the set up to date.
            with_carry: False leaves out the records that repeat the end of the previous file.
        """
        merger = ReplayMerger()
        heard: set[tuple[str, int, str]] = set()
        parts = _SnapshotParts(self._snapshot_tokens)
        for placed in merger.merge(self._whole_records(present)):
            record = placed.record
            if record.joined is None and record.type in ("gap", "snapshot"):
                record.joined = _is_a_join(record, heard)
            if record.source and record.type not in ("capacity", "trouble"):
                heard.add((record.source, record.rank, record.topic))
            if record.carried and not with_carry:
                continue
            try:
                update = self._update(record, parts)
            except DAMAGE as error:
                self._damage.append(Damage(placed.offset, None, str(error)))
                self._lacks_end = False
                return
            # At a mark, drop the parts of a snapshot whose last record was lost to damage.
            if record.type in ("snapshot", "mark"):
                parts = _SnapshotParts(self._snapshot_tokens)
            if update is not None:
                yield Recorded(update, placed.time, record.replayed)
        self._overflowed = merger.overflowed

    @cached_property
    def batch_times(self) -> tuple[float, float]:
        """When the earliest and the latest batch were sent. This reads the whole file."""
        earliest = math.inf
        latest = -math.inf
        for placed in self._whole_records():
            if placed.record.type != "batch":
                continue
            sent_at = batch_time(placed.record)
            if math.isfinite(sent_at):
                earliest = min(earliest, sent_at)
                latest = max(latest, sent_at)
        return earliest, latest

    @contextlib.contextmanager
    def _opened(self) -> Iterator[BinaryIO]:
        try:
            with open_input(self.path) as file:
                yield file
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None

    def _check_header(self, file: BinaryIO) -> bool:
        """Refuse any other kind of file. Returns whether the header is damaged."""
        header = file.read(len(HEADER))
        if header == HEADER:
            return False
        if _states_our_format(file):
            return True
        if header[:-1] != MAGIC:
            what = "not a recording" if header else "empty"
            raise UserError(f"{self.path} is {what}. `vllm-kvevents record` makes a recording")
        raise UserError(
            f"{self.path} is a recording of format {header[-1]}, and this release reads "
            f"format {VERSION}. Upgrade vllm-kvevents"
        )

    def _update(self, record: FileRecord, parts: _SnapshotParts) -> Update | None:
        """The update that a record stands for. None for a record that is not an update."""
        stream = StreamId(record.source, record.rank, record.topic)
        match record.type:
            case "batch":
                return Batch(stream, record.seq, decode(record.payload), self.head.key_id)
            case "snapshot_part":
                parts.add(record.payload)
            case "snapshot":
                return Snapshot(
                    stream,
                    record.seq,
                    parts.batches,
                    carried=record.carried,
                    joined=bool(record.joined),
                    key_id=self.head.key_id,
                )
            case "gap":
                return Gap(stream, record.missed, record.reason, record.left, bool(record.joined))
            case "restarted":
                return Restarted(stream)
            case "stale" if not record.reason.startswith(_MERELY_QUIET):
                return Stale(stream, record.reason)
            case "synced":
                return Synced(stream, record.cache_unknown)
            case "trouble":
                return Trouble(record.source, record.reason, record.settled)
            case "capacity" if record.capacity and len(self.capacities) < _MAX_CAPACITIES:
                self.capacities[record.source, record.rank] = record.capacity
        return None

    def _start_reading(self) -> None:
        self._damage: list[Damage] = []
        self._further_damage = 0
        self._lacks_end = False
        self._overflowed = False

    def _whole_records(self, present: set[StreamId] | None = None) -> Iterator[Placed]:
        """The records in the file's order, with a gap for each stream after any damage."""
        self._start_reading()
        gaps = _DamageGaps(set() if present is None else present)
        has_ended = False
        self.bytes_read = 0
        step = self.size // _PROGRESS_STEPS
        with self._opened() as file:
            frames = FrameReader(file, self.size)
            for found in frames:
                if isinstance(found, Damage):
                    self._note_damage(found)
                    gaps.note_damage()
                    has_ended = found.end is None
                    continue
                if frames.offset - self.bytes_read >= step:
                    self.bytes_read = frames.offset
                    self._progress(frames.offset / self.size)
                has_ended = found.type == "end"
                for record in gaps.with_gaps_before(found):
                    yield Placed(record, frames.offset)
        self.bytes_read = self.size
        self._lacks_end = not has_ended

    def _note_damage(self, damage: Damage) -> None:
        if len(self._damage) < _MAX_DAMAGE_LISTED or damage.end is None:
            self._damage.append(damage)
        else:
            self._further_damage += 1

    def _describe(self, damage: Damage) -> str:
        cost = "the rest was" if damage.end is None else f"{damage.end - damage.start:,} bytes were"
        return (
            f"the recording is damaged at byte {damage.start:,} of {self.size:,} "
            f"({damage.cause}), and {cost} not read"
        )


def _is_a_join(record: FileRecord, heard: set[tuple[str, int, str]]) -> bool:
    """Whether a gap or a snapshot only stands for the batches from before the recorder started.

    Recorders before 0.2 did not say so. It is taken to be so for the first record of a stream.
    """
    lacks_batches = bool(record.missed) or (record.type == "snapshot" and not record.carried)
    return lacks_batches and (record.source, record.rank, record.topic) not in heard


def _head_of(file: BinaryIO, size: int) -> FileRecord:
    """The start record. If that is damaged, the first mark, which repeats its fields."""
    records = (found for found in FrameReader(file, size) if isinstance(found, FileRecord))
    first = next(records, None)
    if first is not None and first.type in ("start", "mark"):
        return first
    return FileRecord("start", 0.0)


def _states_our_format(file: BinaryIO) -> bool:
    """Whether the first record names this format. That tells a recording with a damaged header."""
    first = next(iter(FrameReader(file, _MAX_START_BYTES)), None)
    return isinstance(first, FileRecord) and first.format == VERSION


class _DamageGaps:
    """Adds a gap for each stream that damage to a file may have cost records.

    Args:
        present: the streams so far. The set is kept up to date as records pass.
    """

    def __init__(self, present: set[StreamId]) -> None:
        self._present = present
        self._has_damage = False
        self._owes_gaps = False  # damage came just before the next record

    def note_damage(self) -> None:
        """Records were lost just before the next one."""
        self._has_damage = True
        self._owes_gaps = True

    def with_gaps_before(self, record: FileRecord) -> list[FileRecord]:
        """The record, after any gaps that have to come before it."""
        is_known = (record.source, record.rank, record.topic) in self._present
        if is_known and not (self._owes_gaps or record.left):
            return [record]
        lost: list[StreamId] = []
        if self._owes_gaps:
            self._owes_gaps = False
            lost = sorted(self._present)
        if record.type in _OF_A_STREAM:
            stream = StreamId(record.source, record.rank, record.topic)
            if record.left:
                self._present.discard(stream)
            elif stream not in self._present:
                if len(self._present) < _MAX_STREAMS:
                    self._present.add(stream)
                if self._has_damage and not _starts_a_stream(record):
                    lost.append(stream)
        reason = "the recording is damaged"
        gaps = [FileRecord("gap", record.time, *stream, reason=reason) for stream in lost]
        return [*gaps, record]


def _starts_a_stream(record: FileRecord) -> bool:
    return record.type == "snapshot" or (record.type == "batch" and record.seq == 0)
