"""Writes updates to a new recording."""

import os
import time
import zlib
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from msgspec import msgpack

from .._errors import UserError
from ..schema import KVEventBatch
from ..updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Trouble, Update
from .records import (
    FRAME,
    MAGIC,
    MAX_PAYLOAD_BYTES,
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

_MAX_REASON = 4096
_TOO_LARGE = "too large to record"


class RecordingWriter:
    """Creates `path`. Each update is with the operating system before `write` returns."""

    def __init__(self, path: Path, *, tokens: bool = False) -> None:
        self.updates = 0
        self.size = 0
        self._path = path
        self._tokens = tokens
        self._started = time.time()
        self._in_step: set[StreamId] = set()
        self._deflate = zlib.compressobj(3, wbits=RAW_DEFLATE)
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
            self._descriptor = os.open(path, flags, 0o600 if tokens else 0o666)
        except FileExistsError:
            raise UserError(f"{path} exists. Name another file, or remove it first") from None
        except OSError as error:
            raise UserError(f"cannot create {path}: {error.strerror}") from None
        try:
            self._append(MAGIC + bytes([VERSION]))
            self._record("start", tokens=tokens)
        except BaseException:
            os.close(self._descriptor)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                self._record("end")
                os.fsync(self._descriptor)
        except OSError as failure:
            raise self._failed(failure) from None
        finally:
            os.close(self._descriptor)

    def write(self, update: Update) -> None:
        """Append the update. One that is too large to be read back is recorded as a gap."""
        if isinstance(update, Trouble):
            self._record("trouble", source=update.source, reason=update.reason[:_MAX_REASON])
        elif isinstance(update, Batch):
            self._write_batch(update)
        elif isinstance(update, Snapshot):
            self._write_snapshot(update)
        elif isinstance(update, Gap):
            reason = update.reason[:_MAX_REASON]
            self._record("gap", update.stream, missed=update.missed, reason=reason)
        elif isinstance(update, Stale):
            self._record("stale", update.stream, reason=update.reason[:_MAX_REASON])
            self._in_step.discard(update.stream)
        elif isinstance(update, Restarted):
            self._record("restarted", update.stream)
        else:
            self._record("synced", update.stream)
            self._in_step.add(update.stream)
        self.updates += 1

    def write_capacity(self, source: str, rank: int, capacity: Capacity) -> None:
        """Append the sizes of one engine's caches."""
        self._record("capacity", source=source, rank=rank, capacity=capacity)

    def _write_batch(self, update: Batch) -> None:
        payloads = self._encode(update.batch)
        if any(len(payload) > MAX_PAYLOAD_BYTES for payload in payloads):
            self._record("gap", update.stream, missed=1, reason=f"an event was {_TOO_LARGE}")
            return
        replayed = update.stream not in self._in_step and update.batch.ts < self._started
        for payload in payloads:
            self._record("batch", update.stream, seq=update.seq, payload=payload, replayed=replayed)

    def _write_snapshot(self, snapshot: Snapshot) -> None:
        payloads = [payload for batch in snapshot.batches for payload in self._encode(batch)]
        if (
            len(payloads) > MAX_SNAPSHOT_BATCHES
            or sum(map(len, payloads)) > MAX_SNAPSHOT_BYTES
            or sum(map(num_items, snapshot.batches)) > MAX_SNAPSHOT_ITEMS
            or any(len(payload) > MAX_PAYLOAD_BYTES for payload in payloads)
        ):
            self._record("gap", snapshot.stream, reason=f"a snapshot was {_TOO_LARGE}")
            return
        for payload in payloads:
            self._record("snapshot_part", payload=payload)
        self._record("snapshot", snapshot.stream, seq=snapshot.seq)

    def _encode(self, batch: KVEventBatch) -> list[bytes]:
        """The batch as one payload, or split between its events if that is too large."""

        def split(events: list[Any]) -> list[bytes]:
            whole = msgpack.encode((batch.ts, events, batch.data_parallel_rank, batch.publisher_id))
            if len(whole) <= MAX_PAYLOAD_BYTES or len(events) < 2:
                return [whole]
            return split(events[: len(events) // 2]) + split(events[len(events) // 2 :])

        known = batch.events if self._tokens else map(without_prompt, batch.events)
        return split([*known, *({"type": name} for name in batch.unknown_events)])

    def _record(self, kind: str, stream: StreamId | None = None, **fields: Any) -> None:
        plain = msgpack.encode(Record(kind, time.time(), *(stream or ()), **fields))
        body = self._deflate.compress(plain) + self._deflate.flush(zlib.Z_SYNC_FLUSH)
        self._append(FRAME.pack(len(body), zlib.crc32(body)) + body)

    def _append(self, data: bytes) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        except OSError as error:
            raise self._failed(error) from None
        self.size += len(data)

    def _failed(self, error: OSError) -> UserError:
        return UserError(
            f"cannot write {self._path}: {error.strerror}. "
            f"The {self.updates:,} updates before this can still be read"
        )
