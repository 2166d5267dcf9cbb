"""Reads a recording as updates."""

import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import msgpack

from .._errors import UserError
from .._files import open_input
from ..schema import KVEventBatch, decode
from ..updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced, Trouble, Update
from .records import (
    FRAME,
    MAGIC,
    MAX_RECORD_BYTES,
    MAX_SNAPSHOT_BATCHES,
    MAX_SNAPSHOT_BYTES,
    MAX_SNAPSHOT_ITEMS,
    RAW_DEFLATE,
    VERSION,
    Record,
    num_items,
    without_prompt,
)

_decode_record = msgpack.Decoder(Record).decode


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

    Afterwards `flaws` says why it stopped early, if it did.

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
        self.flaws: list[str] = []
        self._progress = progress
        self._snapshot_tokens = snapshot_tokens
        self._offset = 0
        with open_input(path) as file:
            self._check_header(file)
            self._size = os.fstat(file.fileno()).st_size  # it may still be growing

    def __iter__(self) -> Iterator[Update]:
        with open_input(self.path) as file:
            self._check_header(file)
            try:
                yield from self._updates(file)
            except (ValueError, msgspec.DecodeError, zlib.error, RecursionError) as error:
                self.flaws = [
                    f"the recording is damaged at byte {self._offset:,} of {self._size:,} "
                    f"({error}), and the rest was not read"
                ]
            except OSError as error:
                raise UserError(f"cannot read {self.path}: {error.strerror}") from None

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

    def _updates(self, file: BinaryIO) -> Iterator[Update]:
        parts = _SnapshotParts(self._snapshot_tokens)
        for record in self._records(file):
            stream = StreamId(record.source, record.rank, record.topic)
            match record.type:
                case "batch":
                    yield Batch(stream, record.seq, decode(record.payload))
                case "snapshot_part":
                    parts.add(record.payload)
                case "snapshot":
                    yield Snapshot(stream, record.seq, parts.batches)
                    parts = _SnapshotParts(self._snapshot_tokens)
                case "gap":
                    yield Gap(stream, record.missed, record.reason)
                case "restarted":
                    yield Restarted(stream)
                case "stale":
                    yield Stale(stream, record.reason)
                case "synced":
                    yield Synced(stream)
                case "trouble":
                    yield Trouble(record.source, record.reason)
                case "start":
                    self.has_tokens = record.tokens
                case "end":
                    self._offset = file.tell()
                    if self._offset < self._size:
                        raise ValueError("data follows its end")
                    self.flaws = []
                    return
        self.flaws = [
            "the recording has no end mark: its recorder is still running, was killed or ran "
            "out of space. Every whole record was read"
        ]

    def _records(self, file: BinaryIO) -> Iterator[Record]:
        inflate = zlib.decompressobj(RAW_DEFLATE)
        self._offset = file.tell()
        while len(frame := file.read(FRAME.size)) == FRAME.size:
            length, checksum = FRAME.unpack(frame)
            if not 0 < length <= MAX_RECORD_BYTES:
                raise ValueError(f"a record claims {length:,} bytes")
            end = self._offset + FRAME.size + length
            if end > self._size:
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
            self._offset = end
            self._progress(end / self._size)
