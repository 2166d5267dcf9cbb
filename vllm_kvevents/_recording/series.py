"""The files that one recorder wrote one after another, read as one recording."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from .._cache.copies import GPU
from .._errors import UserError
from ..schema import BlockStored, KVEventBatch
from ..updates import Batch, Gap, Snapshot, Stale, StreamId
from .reader import Recorded, RecordingFile

_BlocksByTier = Counter[tuple[str, int]]  # by medium and KV cache group


class BlockCounts(NamedTuple):
    """The blocks of one file. The file's size does not show these, since it may hold tokens.

    Both are sums over the streams. Each stream counts only its tier and group with the most blocks.

    Attributes:
        held: the blocks in the caches at the file's start.
        stored: the blocks that were computed or loaded during the file.
    """

    held: int
    stored: int


def _count_blocks(file: RecordingFile) -> BlockCounts:
    """Read the whole file, and count its blocks."""
    held: defaultdict[StreamId, _BlocksByTier] = defaultdict(Counter)
    stored: defaultdict[StreamId, _BlocksByTier] = defaultdict(Counter)
    for update in file:
        if isinstance(update, Batch):
            _add_stores(stored[update.stream], update.batch)
        elif isinstance(update, Snapshot) and update.carried:
            for batch in update.batches:
                _add_stores(held[update.stream], batch)
    return BlockCounts(_total(held), _total(stored))


def _add_stores(blocks: _BlocksByTier, batch: KVEventBatch) -> None:
    for event in batch.events:
        if isinstance(event, BlockStored) and event.origin != "REUSED":
            blocks[event.medium or GPU, event.group_idx or 0] += len(event.block_hashes)


def _total(by_stream: dict[StreamId, _BlocksByTier]) -> int:
    return sum(max(blocks.values(), default=0) for blocks in by_stream.values())


SUFFIX = ".kvev"
# How many stored blocks to look back over, besides the caller's own history. A replay with larger
# caches has to fill them before the window, so it needs a multiple of what the real caches hold.
_CACHE_TURNOVERS = 8
_MAX_TURNOVER_BLOCKS = 10_000_000
_LEAST_EARLIER_BLOCKS = 250_000  # these are read quickly, and make a small fleet's answers exact


class Series:
    """One recorder's consecutive files. `files_read` and `flaws` describe the last reading.

    Args:
        files: the files in their order. A recording that is in no folder is a series of one.
    """

    def __init__(self, files: Sequence[RecordingFile]) -> None:
        self.files = files
        self.files_read: list[RecordingFile] = []
        self.flaws: list[tuple[Path, str]] = []

    def last_batch_time(self) -> float:
        """When the latest batch was sent, or the start of the series if there is no batch.

        This reads files from the last one back, until one has a batch.
        """
        for file in reversed(self.files):
            _, latest = file.batch_times
            if math.isfinite(latest):
                return latest
        return self.files[0].started

    def files_within(self, since: float, until: float, history: int) -> Sequence[RecordingFile]:
        """The files that may hold a batch from between these times. There is at least one.

        Unless `history` is 0, earlier files that store at least that many blocks are added,
        because a carry says neither what was evicted nor what the prompts were.
        """
        first = 0
        last = len(self.files) - 1
        while first < last and self.files[first + 1].head.previous_time < since:
            first += 1
        while last > first and self._is_all_after(last, until):
            last -= 1
        if history:
            first = self._look_back(first, history)
        return self.files[first : last + 1]

    def _look_back(self, first: int, history: int) -> int:
        """The index of the file to start from, so that enough blocks come before file `first`."""
        wanted = max(history, _LEAST_EARLIER_BLOCKS)
        stored = 0
        while first and stored < wanted and _leads_to(self.files[first - 1], self.files[first]):
            try:
                blocks = _count_blocks(self.files[first - 1])
            except UserError:  # retention may have deleted it
                break
            first -= 1
            stored += blocks.stored
            wanted = max(wanted, min(_CACHE_TURNOVERS * blocks.held, _MAX_TURNOVER_BLOCKS))
        return first

    def _is_all_after(self, index: int, time: float) -> bool:
        return self.files[index].started > time and self._earliest_time(index) > time

    def _earliest_time(self, index: int) -> float:
        """The time of a file's earliest batch. Replays can put that long before the file's start.

        The following file states this time, which saves reading the whole file.
        """
        file = self.files[index]
        if index + 1 < len(self.files):
            following = self.files[index + 1]
            stated = following.head.previous_earliest
            if stated is not None and _is_next(file, following):
                return stated
        try:
            return file.batch_times[0]
        except UserError:  # retention may have deleted it
            return math.inf

    def read(self, files: Sequence[RecordingFile] = ()) -> Iterator[Recorded]:
        """Yield the updates of these consecutive files, or by default of all the files."""
        self.files_read = []
        self.flaws = []
        present: set[StreamId] = set()
        files = files or self.files
        continues_previous = False
        for file, following in pairwise([*files, None]):
            assert file is not None
            if self.files_read and not continues_previous:
                yield from _losses(present, file.started)
            # A carry only repeats the previous file, unless records are missing or the key changed.
            has_new_key = continues_previous and self.files_read[-1].head.key_id != file.head.key_id
            self.files_read.append(file)
            try:
                yield from file.read(present, with_carry=not continues_previous or has_new_key)
            except UserError as error:
                if len(files) == 1:
                    raise
                self.flaws.append((file.path, str(error)))  # retention may have deleted it
                continues_previous = False
                continue
            continues_previous = self._note_flaws(file, following)

    def _note_flaws(self, file: RecordingFile, following: RecordingFile | None) -> bool:
        """Note the flaws of a file that has been read.

        Returns whether the following file starts from the very state that `file` ended in.
        """
        is_next = following is not None and _is_next(file, following)
        has_its_size = following is not None and following.head.previous_size == file.size
        if is_next and has_its_size and not file.is_damaged:
            # A missing end mark is no flaw here. If the recorder was killed, the next recorder
            # continued from the last whole record.
            self.flaws += [(file.path, flaw) for flaw in file.flaws_but_for_its_end]
            return True
        self.flaws += [(file.path, flaw) for flaw in file.flaws]
        if following is None:
            return False
        if not is_next:
            self.flaws.append((file.path, f"the files between it and {following.path} are missing"))
        elif not has_its_size:
            self.flaws.append((file.path, "it is no longer of the size that its recorder left"))
        return False


def _is_next(file: RecordingFile, following: RecordingFile) -> bool:
    return following.head.number == file.head.number + 1


def _leads_to(file: RecordingFile, following: RecordingFile) -> bool:
    """Whether `following` continues `file` with nothing missing, and was recorded alike."""
    return (
        _is_next(file, following)
        and following.head.previous_size == file.size
        and following.has_tokens == file.has_tokens
        and following.head.key_id == file.head.key_id
    )


def different_keys(files: Sequence[RecordingFile]) -> list[str]:
    """A flaw, if the files do not all store their hashes under one key."""
    by_key = {file.head.key_id: file for file in reversed(files)}
    if len(by_key) < 2:
        return []
    one, other, *_ = (file.path for file in by_key.values())
    return [
        f"{other} and {one} store their hashes under different keys, or only one has a key, so a "
        "block of one is not recognised in the other. Give all recorders one key"
    ]


def _losses(present: set[StreamId], time: float) -> Iterator[Recorded]:
    """Yield a gap for each present stream, and empty `present`."""
    reason = "a part of the recording is missing"
    for stream in sorted(present):
        yield Recorded(Stale(stream, reason), time, False)
        yield Recorded(Gap(stream, None, reason), time, False)
    present.clear()


class Inputs:
    """Files and folders, sorted into series. `flaws` name the files that had to be left out.

    Args:
        paths: recordings, and folders whose `*.kvev` files are recordings.
        open_file: opens one file.
    """

    def __init__(self, paths: Sequence[Path], open_file: Callable[[Path], RecordingFile]) -> None:
        self.flaws: list[str] = []
        by_series: dict[str, dict[int, RecordingFile]] = {}
        for path in paths:
            opened = (
                self._open_folder(path, open_file) if os.path.isdir(path) else [open_file(path)]
            )
            for file in opened:
                series_id = file.head.series or os.path.realpath(file.path)
                files = by_series.setdefault(series_id, {})
                # Of two copies of one file, the larger was copied later.
                copy = files.get(file.head.number)
                if copy is None or copy.size < file.size:
                    files[file.head.number] = file
        self.series = [
            Series([files[number] for number in sorted(files)]) for files in by_series.values()
        ]

    def _open_folder(
        self, folder: Path, open_file: Callable[[Path], RecordingFile]
    ) -> list[RecordingFile]:
        try:
            names = sorted(name for name in os.listdir(folder) if name.endswith(SUFFIX))
        except OSError as error:
            raise UserError(f"cannot read {folder}: {error.strerror}") from None
        files = []
        for name in names:
            if name.startswith("."):
                continue  # such as the ._NAME that macOS puts beside a copy
            try:
                file = open_file(folder / name)
            except UserError as error:
                self.flaws.append(f"a file was left out: {error}")
                continue
            if file.started:
                files.append(file)
            else:
                self.flaws.append(f"a file was left out: the start of {file.path} is unreadable")
        if not files:
            cause = f": {self.flaws[-1]}" if self.flaws else f". Their names end in {SUFFIX}"
            raise UserError(f"{folder} holds no recording{cause}")
        return files
