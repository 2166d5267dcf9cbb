"""Records into a folder without end: starts new files, deletes old ones, and can resume.

Each file begins with a carry: the state that the previous file ended in. So each file can be read
alone.
"""

import contextlib
import fcntl
import math
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from types import TracebackType
from typing import NamedTuple, Self

import msgspec
from msgspec import msgpack

from .._cache.copies import GPU, TierId
from .._cache.health import EARLIER_LOSS, Health, health_report
from .._cache.position import Position, position_after
from .._cache.stream_cache import StreamCache, TierCache
from .._errors import UserError
from ..schema import BlockRemoved, BlockStored, Event, KVEventBatch, decode
from ..updates import Batch, Gap, Snapshot, Stale, StreamId, Synced, Trouble, Update
from .keys import HashKey
from .reader import RecordingFile
from .records import PROMPT_FIELDS, Capacity, FileRecord
from .series import SUFFIX, Series
from .writer import RecordingWriter

_HASHES_IN_A_PART = 1 << 16
# A carry does not keep the order of blocks in their prompts, so none of its stores may seem to
# start a prompt. Each store therefore has this parent.
_NO_SUCH_BLOCK = 0


class Carry:
    """The state that the updates so far have led to, which the next file will begin with."""

    def __init__(self) -> None:
        self.positions: dict[StreamId, Position | None] = {}
        self.capacities: dict[tuple[str, int], Capacity] = {}
        self._streams: dict[StreamId, _CarriedStream] = {}
        self._troubles: dict[str, Trouble] = {}  # by source, until the source works again

    def apply(self, update: Update) -> None:
        """Take the next update."""
        if isinstance(update, Trouble):
            if update.settled:
                self._troubles.pop(update.source, None)
            else:
                self._troubles[update.source] = update
            return
        stream = update.stream
        if isinstance(update, Gap) and update.left:
            if stream in self._streams:
                # Empty the cache now. It is in a reference cycle, and would wait for a collection.
                self._streams.pop(stream).cache.start_anew()
            self.positions.pop(stream, None)
            self.capacities.pop((stream.source, stream.rank), None)
            return
        if self._troubles and isinstance(update, Batch | Synced):
            self._troubles.pop(stream.source, None)
        if stream not in self._streams:
            self._streams[stream] = _CarriedStream()
        self._streams[stream].cache.apply(update)
        self.positions[stream] = position_after(update, self.positions.get(stream))

    def updates(self) -> Iterator[Update]:
        """The updates that build this state from nothing."""
        for stream, state in self._streams.items():
            position = self.positions[stream] or Position(-1, 0.0, None)
            batches = list(state.batches(stream, position))
            yield Snapshot(stream, position.seq, batches, carried=True)
            if state.cache.synced:
                yield Synced(stream)
        yield from self._troubles.values()

    def interruption(self) -> list[Update]:
        """The updates that say that the recorder was stopped, and has started again."""
        reason = "the recorder restarted"
        updates: list[Update] = [
            Stale(stream, reason) for stream, state in self._streams.items() if state.cache.synced
        ]
        updates += [Trouble(source, reason, settled=True) for source in self._troubles]
        return updates


class _CarriedStream:
    """A stream's cache, with one example store for each tier.

    The example shows the tier's kind and block size. The class is its cache's `FactCollector`.
    """

    def __init__(self) -> None:
        self.cache = StreamCache(facts=self)
        self._examples: dict[TierId, BlockStored] = {}
        self._engine: str | None = None

    def note_store(self, event: BlockStored, tier: TierId) -> None:
        known = self._examples.get(tier)
        if known is None or _detail(event) > _detail(known):
            self._examples[tier] = msgspec.structs.replace(
                event,
                **PROMPT_FIELDS,
                block_hashes=[],
                parent_block_hash=_NO_SUCH_BLOCK,
                origin=event.origin and "NEW",  # an unlabelled store stays unlabelled
                promotion=None,
                request_id=None,
                session_id=None,
                lora_id=None,
                lora_name=None,
                load_seconds=None,
                admission=None,
            )

    def note_engine(self, text: str) -> None:
        self._engine = text

    def forget(self) -> None:
        self._examples = {}
        self._engine = None

    def batches(self, stream: StreamId, position: Position) -> Iterator[KVEventBatch]:
        """The batches of the stream's carried snapshot.

        Even an empty cache gives one batch, which holds the position's time and publisher id.
        """
        envelope = (stream.rank, position.publisher_id)
        health: list[object] = [] if self.cache.complete else [{"type": EARLIER_LOSS}]
        if self.cache.reported is not Health.EXACT:
            health.append(health_report(self.cache.reported))
        if self._engine is not None:
            health.append(BlockRemoved([], GPU, engine=self._engine))
        # Only the decoder can turn the `EARLIER_LOSS` event into an entry of `unknown_events`.
        yield decode(msgpack.encode((position.ts, health, *envelope)))
        for copies in self.cache.tiers.values():
            for event in self._events(copies):
                yield KVEventBatch(position.ts, [event], *envelope)

    def _events(self, copies: TierCache) -> Iterator[Event]:
        tier = copies.tier
        if tier.medium != GPU and copies.arrivals is None:  # show that the tier sends removals
            yield BlockRemoved([_NO_SUCH_BLOCK], tier.medium, tier.group, ownership=tier.ownership)
        example = self._examples.get(tier) or BlockStored(
            block_hashes=[],
            parent_block_hash=_NO_SUCH_BLOCK,
            token_ids=[],
            block_size=0,
            medium=tier.medium,
            group_idx=tier.group,
            ownership=tier.ownership,
        )
        repeated = [block_hash for block_hash, extra in copies.extra.items() for _ in range(extra)]
        for hashes in (iter(copies.hashes), iter(repeated)):
            while part := list(islice(hashes, _HASHES_IN_A_PART)):
                yield msgspec.structs.replace(example, block_hashes=part)


def _detail(store: BlockStored) -> tuple[int, bool, bool]:
    """How much a store shows of its tier. The store that shows most becomes the example."""
    return store.block_size, store.origin is not None, store.layout is not None


# This file is locked while a recorder runs, and holds the id that marks the recorder's own files.
_LOCK = ".kvevents-recorder"
_DRAFT = ".kvevents-next.part"
_SERIES_ID = re.compile("[0-9a-f]{8}")
_DEFAULT_FILE_SECONDS = 15 * 60
_DEFAULT_FILE_BYTES = 256 << 20
_LEAST_FILES_KEPT = 8  # default files are small enough for the limits to keep this many


class FolderLimits(NamedTuple):
    """When a file is full, and which old files are deleted. None leaves a default."""

    file_seconds: float | None = None
    file_bytes: float | None = None
    keep_seconds: float | None = None
    keep_bytes: float | None = None


class _File(NamedTuple):
    number: int
    path: Path
    size: int
    written_at: float


class FolderWriter:
    """Like `RecordingWriter`, but for a series of files. It continues the folder's own series.

    Args:
        folder: the folder, which is created if it does not exist.
        limits: the limits on each file, and on all files together.
        tokens: keep token ids.
        key: hides the hashes.
        log: is told of each new file, and of each file that cannot be deleted.
    """

    def __init__(
        self,
        folder: Path,
        limits: FolderLimits,
        *,
        tokens: bool = False,
        key: HashKey | None = None,
        log: Callable[[str], None] = lambda text: None,
    ) -> None:
        self.updates = 0
        self._folder = folder
        self._tokens = tokens
        self._key = key
        self._previous_earliest: float | None = None
        self._log = log
        self._keep_seconds = limits.keep_seconds or math.inf
        self._keep_bytes = limits.keep_bytes or math.inf
        self._file_seconds = limits.file_seconds or min(
            _DEFAULT_FILE_SECONDS, self._keep_seconds / _LEAST_FILES_KEPT
        )
        self._file_bytes = limits.file_bytes or min(
            _DEFAULT_FILE_BYTES, self._keep_bytes / _LEAST_FILES_KEPT
        )
        self._closed_bytes = 0  # the size of the files that this run has finished
        self._carry = Carry()
        self._writer: RecordingWriter | None = None
        self._lock = self._take_lock()
        try:
            self._series, own_files = self._find_own_files()
            self._old = deque(own_files)
            self._old_bytes = sum(file.size for file in own_files)
            self._number = own_files[-1].number if own_files else 0
            self._previous_size = own_files[-1].size if own_files else 0
            self._previous_time = self._resume(own_files)
        except BaseException:
            os.close(self._lock)
            raise
        self.positions = dict(self._carry.positions)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        try:
            if self._writer is not None:
                self._writer.close(is_whole=kind is None)
        finally:
            os.close(self._lock)

    @property
    def size(self) -> int:
        """The bytes that this run has written."""
        return self._closed_bytes + (self._writer.size if self._writer else 0)

    def write(self, update: Update) -> None:
        """Append the update to the current file, or to a new file if the current one is full."""
        writer = self.tick()
        written = writer.write(update)
        self._carry.apply(written)
        self.updates += 1

    def write_capacity(self, source: str, rank: int, capacity: Capacity) -> None:
        """Append the sizes of one engine's caches."""
        self.tick().write_capacity(source, rank, capacity)
        self._carry.capacities[source, rank] = capacity

    def tick(self) -> RecordingWriter:
        """Start a new file and delete old ones, if that is due. Returns the file to write to."""
        writer = self._writer
        if writer is None:
            self._delete_old_files(0, spare=1)  # a full disk may be what ended the last run
            writer = self._start_file()
            for update in self._carry.interruption():
                self._carry.apply(writer.write(update))
        elif time.monotonic() >= self._full_at or writer.size >= self._full_size:
            writer = self.rotate()
        self._delete_old_files(writer.size)
        return writer

    def rotate(self) -> RecordingWriter:
        """End the current file, and start the next."""
        writer = self._writer or self.tick()
        self._writer = None
        writer.close()
        self._old.append(_File(self._number, writer.path, writer.size, time.time()))
        self._old_bytes += writer.size
        self._closed_bytes += writer.size
        self._previous_size = writer.size
        self._previous_time = max(self._previous_time, writer.latest_time)
        self._previous_earliest = writer.earliest_time
        return self._start_file()

    def _start_file(self) -> RecordingWriter:
        """Start the next file, as a draft that is renamed once its carry is written.

        After a restart, a file with a final name can therefore be trusted to have a whole carry.
        """
        self._number += 1
        head = FileRecord(
            "start",
            0.0,
            series=self._series,
            number=self._number,
            previous_size=self._previous_size,
            previous_time=self._previous_time,
            previous_earliest=self._previous_earliest,
        )
        with contextlib.suppress(OSError):
            (self._folder / _DRAFT).unlink()
        writer = RecordingWriter(
            self._folder / _DRAFT, tokens=self._tokens, key=self._key, head=head
        )
        self._writer = writer
        writer.write_carry(self._carry.updates())
        for (source, rank), capacity in self._carry.capacities.items():
            writer.write_capacity(source, rank, capacity)
        when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time()))
        writer.rename(self._folder / f"{when}-{self._series}-{self._number:06}{SUFFIX}")
        self._full_at = time.monotonic() + self._file_seconds
        # The carry does not count towards the limit, or a large carry would fill every file.
        self._full_size = writer.size + self._file_bytes
        self._log(f"writing {writer.path}")
        return writer

    def _delete_old_files(self, current_size: int, spare: int = 0) -> None:
        """Delete the oldest files that are beyond the limits, but keep at least `spare` files."""
        old = self._old
        while len(old) > spare:
            is_too_much = self._old_bytes + current_size > self._keep_bytes
            is_too_old = time.time() - old[0].written_at > self._keep_seconds
            if not (is_too_much or is_too_old):
                return
            file = old.popleft()
            self._old_bytes -= file.size
            try:
                file.path.unlink(missing_ok=True)
            except OSError as error:
                self._log(f"cannot delete {file.path}: {error.strerror}")

    def _take_lock(self) -> int:
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(self._folder / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        except FileExistsError:
            raise UserError(f"{self._folder} is a file, and rotation needs a folder") from None
        except OSError as error:
            raise UserError(f"cannot record into {self._folder}: {error.strerror}") from None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(lock)
            cause = "another recorder uses it" if isinstance(error, BlockingIOError) else error
            raise UserError(f"cannot record into {self._folder}: {cause}") from None
        return lock

    def _find_own_files(self) -> tuple[str, list[_File]]:
        """The id of the folder's series, and its files in order. With no files, the id is new."""
        files = []
        try:
            series = os.pread(self._lock, 8, 0).decode(errors="replace")
            if _SERIES_ID.fullmatch(series):
                own_name = re.compile(rf"\d{{8}}T\d{{6}}Z-{series}-(\d+){re.escape(SUFFIX)}")
                for entry in os.scandir(self._folder):
                    found = own_name.fullmatch(entry.name)
                    if found and entry.is_file(follow_symlinks=False):
                        stat = entry.stat()
                        path = Path(entry.path)
                        files.append(_File(int(found[1]), path, stat.st_size, stat.st_mtime))
            if not files:
                series = os.urandom(4).hex()
                os.pwrite(self._lock, series.encode(), 0)
                os.fsync(self._lock)
        except OSError as error:
            raise UserError(f"cannot record into {self._folder}: {error.strerror}") from None
        return series, sorted(files)

    def _under_our_key(self, update: Update) -> Update:
        """Hide the hashes of an update from a file that had no key, before they enter a carry."""
        if self._key is not None and isinstance(update, Batch | Snapshot) and not update.key_id:
            batches = [update.batch] if isinstance(update, Batch) else update.batches
            for batch in batches:
                self._key.hide(batch)
        return update

    def _resume(self, own_files: list[_File]) -> float:
        """Learn the state that the files end in, and return the latest time that they cover."""
        recordings: list[RecordingFile] = []
        # Read the last file. If it is damaged, it may lack streams that the file before it still
        # has, so read both.
        for file in reversed(own_files[-2:]):
            try:
                recordings.insert(0, RecordingFile(file.path))
            except UserError as error:
                self._log(str(error))
                continue
            self._carry = Carry()
            for recorded in Series(recordings).read():
                self._carry.apply(self._under_our_key(recorded.update))
            for recording in recordings:
                self._carry.capacities.update(recording.capacities)
            if not recordings[-1].is_damaged:
                break
            self._log(f"{recordings[-1].path}: {recordings[-1].flaws[0]}")
        our_key_id = self._key.id if self._key else ""
        if recordings and recordings[-1].head.key_id not in ("", our_key_id):
            self._log("the earlier files have another key, so what the caches hold is not known")
            for stream in list(self._carry.positions):
                self._carry.apply(Gap(stream, None, "its hashes go on under another key"))
        engines = {(stream.source, stream.rank) for stream in self._carry.positions}
        for engine in self._carry.capacities.keys() - engines:
            del self._carry.capacities[engine]
        latest = own_files[-1].written_at if own_files else 0.0
        for position in self._carry.positions.values():
            if position is not None:
                sent_at = min(position.ts, time.time())  # an engine's clock may be ahead
                latest = max(latest, sent_at)
        return latest
