"""Writes updates to a new recording."""

import os
import time
import zlib
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from msgspec import msgpack
from msgspec.structs import replace

from .._errors import UserError
from ..schema import KVEventBatch
from ..updates import Batch, Gap, Notice, Restarted, Snapshot, StreamId, Synced, Trouble, Update
from .keys import HashKey
from .records import (
    HEADER,
    MAX_PAYLOAD_BYTES,
    MAX_SNAPSHOT_BATCHES,
    MAX_SNAPSHOT_BYTES,
    MAX_SNAPSHOT_ITEMS,
    RAW_DEFLATE,
    VERSION,
    Capacity,
    FileRecord,
    frame,
    mark_frame,
    num_items,
    without_prompt,
)

_LEVEL = 3
_MARK_BYTES = 256 << 10  # between two marks. One damaged byte costs at most about this much
_MAX_REASON = 4096
# A batch's time counts as at most this far ahead. A clock that is further ahead would keep readers
# from skipping files.
_MAX_SKEW_SECONDS = 2 * 86_400
_TOO_LARGE = "too large to record"


class RecordingWriter:
    """Creates `path`. Each update is handed to the operating system before `write` returns.

    Args:
        path: the file, which must not exist.
        tokens: keep token ids.
        key: hides the hashes. Writing an update then replaces the hashes in the update itself.
        head: gives the file's place in a series.
    """

    def __init__(
        self,
        path: Path,
        *,
        tokens: bool = False,
        key: HashKey | None = None,
        head: FileRecord | None = None,
    ) -> None:
        self.path = path
        self.updates = 0
        self.size = 0
        self._tokens = tokens
        self._key = key
        self._started = time.time()
        # The span of the records' times and of their batches' times, which are by engines' clocks.
        self.latest_time = self._started
        self.earliest_time = self._started
        self._head = replace(
            head or FileRecord("start", 0.0),
            time=self._started,
            tokens=tokens,
            format=VERSION,
            key_id=key.id if key else "",
        )
        self._in_step: set[StreamId] = set()
        self._is_carrying = False
        self._deflate = zlib.compressobj(_LEVEL, wbits=RAW_DEFLATE)
        self._marked_at = 0
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
            self._descriptor = os.open(path, flags, 0o600)
        except FileExistsError:
            raise UserError(f"{path} exists. Name another file, or remove it first") from None
        except OSError as error:
            raise UserError(f"cannot create {path}: {error.strerror}") from None
        try:
            self._append(HEADER)
            self._append_record(self._head)
        except BaseException:
            os.close(self._descriptor)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close(is_whole=kind is None)

    def close(self, *, is_whole: bool = True) -> None:
        """Close the file. With `is_whole`, first write the end mark and sync the file to disk."""
        try:
            if is_whole:
                self._record("end")
                os.fsync(self._descriptor)
        except OSError as failure:
            raise self._failed(failure) from None
        finally:
            os.close(self._descriptor)

    def rename(self, path: Path) -> None:
        """Sync what has been written to disk, and then give the file another name."""
        try:
            os.fsync(self._descriptor)
            self.path = self.path.rename(path)
        except OSError as failure:
            raise self._failed(failure) from None

    def write(self, update: Update) -> Update:
        """Append the update, or a gap if the update is too large. Returns what was appended."""
        if self.size - self._marked_at >= _MARK_BYTES:
            self._mark()
        if isinstance(update, Batch):
            update = self._write_batch(update)
        elif isinstance(update, Snapshot):
            update = self._write_snapshot(update)
        if not isinstance(update, Batch | Snapshot):
            self._write_notice(update)
        self.updates += 1
        return update

    def write_carry(self, updates: Iterable[Update]) -> None:
        """Append the state that the previous file ended in. It must come before all else."""
        self._is_carrying = True
        self._mark()
        for update in updates:
            self.write(update)
        self._is_carrying = False
        self._mark()

    def write_capacity(self, source: str, rank: int, capacity: Capacity) -> None:
        """Append the sizes of one engine's caches."""
        self._record("capacity", source=source, rank=rank, capacity=capacity)

    def _write_notice(self, notice: Notice) -> None:
        if isinstance(notice, Restarted):
            self._record("restarted", notice.stream)
            return
        if isinstance(notice, Synced):
            self._record("synced", notice.stream, cache_unknown=notice.cache_unknown)
            self._in_step.add(notice.stream)
            return
        reason = notice.reason[:_MAX_REASON]
        if isinstance(notice, Trouble):
            self._record("trouble", source=notice.source, reason=reason, settled=notice.settled)
        elif isinstance(notice, Gap):
            self._record(
                "gap",
                notice.stream,
                reason=reason,
                missed=notice.missed,
                left=notice.left,
                joined=notice.joined,
            )
        else:
            self._record("stale", notice.stream, reason=reason)
            self._in_step.discard(notice.stream)

    def _write_batch(self, update: Batch) -> Batch | Gap:
        payloads = self._encode(update.batch)
        if any(len(payload) > MAX_PAYLOAD_BYTES for payload in payloads):
            return Gap(update.stream, 1, f"an event was {_TOO_LARGE}")
        replayed = update.stream not in self._in_step and update.batch.ts < self._started
        for payload in payloads:
            self._record("batch", update.stream, seq=update.seq, payload=payload, replayed=replayed)
        if update.batch.ts > self.latest_time:
            self.latest_time = min(update.batch.ts, time.time() + _MAX_SKEW_SECONDS)
        elif update.batch.ts < self.earliest_time:
            self.earliest_time = update.batch.ts
        return update

    def _write_snapshot(self, snapshot: Snapshot) -> Snapshot | Gap:
        payloads = [payload for batch in snapshot.batches for payload in self._encode(batch)]
        if (
            len(payloads) > MAX_SNAPSHOT_BATCHES
            or sum(map(len, payloads)) > MAX_SNAPSHOT_BYTES
            or sum(map(num_items, snapshot.batches)) > MAX_SNAPSHOT_ITEMS
            or any(len(payload) > MAX_PAYLOAD_BYTES for payload in payloads)
        ):
            return Gap(snapshot.stream, None, f"a snapshot was {_TOO_LARGE}")
        for payload in payloads:
            self._record("snapshot_part", payload=payload)
        self._record("snapshot", snapshot.stream, seq=snapshot.seq, joined=snapshot.joined)
        return snapshot

    def _encode(self, batch: KVEventBatch) -> list[bytes]:
        """The batch as one payload, or split between its events if that is too large."""

        def split(events: list[Any]) -> list[bytes]:
            whole = msgpack.encode((batch.ts, events, batch.data_parallel_rank, batch.publisher_id))
            if len(whole) <= MAX_PAYLOAD_BYTES or len(events) < 2:
                return [whole]
            middle = len(events) // 2
            return split(events[:middle]) + split(events[middle:])

        if self._key is not None and not self._is_carrying:  # a carry's hashes are already hidden
            self._key.hide(batch)
        known = batch.events if self._tokens else map(without_prompt, batch.events)
        unknown = [{"type": name} for name in batch.unknown_events]
        return split([*known, *unknown])

    def _mark(self) -> None:
        """Write a mark, from which a reader can start. Never call this inside a snapshot."""
        self._marked_at = self.size
        self._append(mark_frame(replace(self._head, type="mark")))
        # A carry is nearly all hashes, which do not compress, and the recorder waits for it.
        level = 0 if self._is_carrying else _LEVEL
        self._deflate = zlib.compressobj(level, wbits=RAW_DEFLATE)

    def _record(self, kind: str, stream: StreamId | None = None, **fields: Any) -> None:
        record = FileRecord(kind, time.time(), *(stream or ()), **fields)
        if self._is_carrying:
            record.carried = True
        self.latest_time = max(self.latest_time, record.time)
        self._append_record(record)

    def _append_record(self, record: FileRecord) -> None:
        plain = msgpack.encode(record)
        body = self._deflate.compress(plain) + self._deflate.flush(zlib.Z_SYNC_FLUSH)
        self._append(frame(body))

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
            f"cannot write {self.path}: {error.strerror}. "
            f"The {self.updates:,} updates before this can still be read"
        )
