"""Reads a recording as updates."""

import math
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec
from msgspec import msgpack

from .._errors import UserError
from .._files import open_input
from ..schema import KVEventBatch, decode
from ..updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced, Trouble, Update
from .ordering import MAX_REPLAY_BYTES, Placed, ReplayMerger, batch_time
from .records import (
    FRAME,
    MAGIC,
    MAX_RECORD_BYTES,
    MAX_SNAPSHOT_BATCHES,
    MAX_SNAPSHOT_BYTES,
    MAX_SNAPSHOT_ITEMS,
    RAW_DEFLATE,
    VERSION,
    Capacity,
    Record,
    num_items,
    without_prompt,
)

_decode_record = msgpack.Decoder(Record).decode
_DAMAGE = (ValueError, msgspec.DecodeError, zlib.error, RecursionError)
_MAX_CAPACITIES = 65_536


class Recorded(NamedTuple):
    """An update, the time by which it is ordered, and whether it is from before the start."""

    update: Update
    time: float
    replayed: bool


def is_recording(path: Path) -> bool:
    """Whether the file starts as a recording does."""
    with open_input(path) as file:
        return file.read(len(MAGIC)) == MAGIC


class _SnapshotParts:
    """They are all held at once, so they are bounded together."""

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


class Recording:
    """Each iteration reads the file from its start, up to its first record that is not whole.

    Replayed batches are merged by time. Afterwards `flaws` says why it stopped early, if it did.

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
        self.has_tokens = False
        self.started = 0.0  # by the recorder's clock
        self.capacities: dict[tuple[str, int], Capacity] = {}  # by source and rank
        self.flaws: list[str] = []
        self.bytes_read = 0
        self._progress = progress
        self._snapshot_tokens = snapshot_tokens
        with open_input(path) as file:
            self._check_header(file)
            self.size = os.fstat(file.fileno()).st_size  # it may still be growing
        first = next(self._whole_records(), None)
        if first is not None and first.record.type == "start":
            self.has_tokens = first.record.tokens
            self.started = first.record.time

    def __iter__(self) -> Iterator[Update]:
        return (recorded.update for recorded in self.read())

    def read(self) -> Iterator[Recorded]:
        """Yield each update with what the recording knows of its time."""
        merger = ReplayMerger()
        parts = _SnapshotParts(self._snapshot_tokens)
        for placed in merger.merge(self._whole_records()):
            try:
                update = self._update(placed.record, parts)
            except _DAMAGE as error:
                self._note_damage(placed.offset, error)
                return
            if isinstance(update, Snapshot):
                parts = _SnapshotParts(self._snapshot_tokens)
            if update is not None:
                yield Recorded(update, placed.time, placed.record.replayed)
        if merger.overflowed:
            self.flaws.append(
                f"over {MAX_REPLAY_BYTES >> 20} MiB of replayed batches could not all be merged by "
                "time, so `other_server` may be wrong for them"
            )

    def last_batch_time(self) -> float:
        """When the latest batch was sent, or else the start. This reads the whole file."""
        records = (placed.record for placed in self._whole_records())
        times = (batch_time(record) for record in records if record.type == "batch")
        return max(filter(math.isfinite, times), default=self.started)

    def _check_header(self, file: BinaryIO) -> None:
        header = file.read(len(MAGIC) + 1)
        if header[:-1] != MAGIC:
            what = "not a recording" if header else "empty"
            raise UserError(f"{self.path} is {what}. `vllm-kvevents record` makes a recording")
        if header[-1] != VERSION:
            raise UserError(
                f"{self.path} is a recording of format {header[-1]}, and this release reads "
                f"format {VERSION}. Upgrade vllm-kvevents"
            )

    def _update(self, record: Record, parts: _SnapshotParts) -> Update | None:
        stream = StreamId(record.source, record.rank, record.topic)
        match record.type:
            case "batch":
                return Batch(stream, record.seq, decode(record.payload))
            case "snapshot_part":
                parts.add(record.payload)
            case "snapshot":
                return Snapshot(stream, record.seq, parts.batches)
            case "gap":
                return Gap(stream, record.missed, record.reason)
            case "restarted":
                return Restarted(stream)
            case "stale":
                return Stale(stream, record.reason)
            case "synced":
                return Synced(stream)
            case "trouble":
                return Trouble(record.source, record.reason)
            case "capacity" if record.capacity and len(self.capacities) < _MAX_CAPACITIES:
                self.capacities[record.source, record.rank] = record.capacity
        return None

    def _whole_records(self) -> Iterator[Placed]:
        """The records in the file's order, up to the end mark or the first damage."""
        with open_input(self.path) as file:
            self._check_header(file)
            try:
                for record in self._records(file):
                    if record.type == "end":
                        self.bytes_read = file.tell()
                        if self.bytes_read < self.size:
                            raise ValueError("data follows its end")
                        self.flaws = []
                        return
                    yield Placed(record, self.bytes_read)
            except _DAMAGE as error:
                self._note_damage(self.bytes_read, error)
                return
            except OSError as error:
                raise UserError(f"cannot read {self.path}: {error.strerror}") from None
        self.flaws = [
            "the recording has no end mark: its recorder is still running, was killed or ran "
            "out of space. Every whole record was read"
        ]

    def _note_damage(self, offset: int, error: Exception) -> None:
        self.flaws = [
            f"the recording is damaged at byte {offset:,} of {self.size:,} ({error}), "
            "and the rest was not read"
        ]

    def _records(self, file: BinaryIO) -> Iterator[Record]:
        inflate = zlib.decompressobj(RAW_DEFLATE)
        self.bytes_read = file.tell()
        while len(frame := file.read(FRAME.size)) == FRAME.size:
            length, checksum = FRAME.unpack(frame)
            if not 0 < length <= MAX_RECORD_BYTES:
                raise ValueError(f"a record claims {length:,} bytes")
            end = self.bytes_read + FRAME.size + length
            if end > self.size:
                return
            body = file.read(length)
            if zlib.crc32(body) != checksum:
                raise ValueError("wrong checksum")
            plain = inflate.decompress(body, MAX_RECORD_BYTES + 1)
            if len(plain) > MAX_RECORD_BYTES:
                raise ValueError(f"a record unpacks to over {MAX_RECORD_BYTES:,} bytes")
            if inflate.unused_data:
                raise ValueError("the compressed stream ends early")
            yield _decode_record(plain)
            self.bytes_read = end
            self._progress(end / self.size)
