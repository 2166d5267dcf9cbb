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
    """Sums over the streams. Each stream counts only its tier and group with the most blocks.

    Attributes:
        held: the blocks in the caches at the file's start.
        stored: the blocks that were computed or loaded during the file.
    """

    held: int
    stored: int


def count_blocks(file: RecordingFile) -> BlockCounts:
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
# How many stored blocks to look back over, besides the reader's own history. A replay of larger
# caches has to fill those before the window, so it needs a multiple of what today's caches hold.
_CACHE_TURNOVERS = 8
_MAX_TURNOVER_BLOCKS = 10_000_000
_LEAST_EARLIER_BLOCKS = 250_000  # these are read quickly, and make a small fleet's answers exact


class Series:
    """Afterwards `files_read` and `flaws` tell of the last reading.

    Args:
        files: in their order. A recording that is in no folder is a series of one.
    """

    def __init__(self, files: Sequence[RecordingFile]) -> None:
        self.files = files
        self.files_read: list[RecordingFile] = []
        self.flaws: list[tuple[Path, str]] = []

    def last_batch_time(self) -> float:
        """When the latest batch was sent, or else the start. This reads the last busy file."""
        times = (file.batch_times[1] for file in reversed(self.files))
        return next(filter(math.isfinite, times), self.files[0].started)

    def files_within(self, since: float, until: float, history: int) -> Sequence[RecordingFile]:
        """The files that may hold a batch from between these times. There is always one.

        Unless `history` is 0, earlier files that store at least that many blocks are added,
        because a carry says neither what was evicted nor what the prompts were.
        """
        first = 0
        last = len(self.files) - 1
        while first < last and self.files[first + 1].head.previous_time < since:
            first += 1
        while last > first and self.files[last].started > until < self._earliest_time(last):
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
                blocks = count_blocks(self.files[first - 1])
            except UserError:  # retention may have deleted it
                break
            first -= 1
            stored += blocks.stored
            wanted = max(wanted, min(_CACHE_TURNOVERS * blocks.held, _MAX_TURNOVER_BLOCKS))
        return first

    def _earliest_time(self, index: int) -> float:
        """A file may have batches from long before its own start, since engines replay them."""
        file = self.files[index]
        for following in self.files[index + 1 : index + 2]:
            stated = following.head.previous_earliest
            if stated is not None and following.head.number == file.head.number + 1:
                return stated
        try:
            return file.batch_times[0]
        except UserError:  # retention may have deleted it
            return math.inf

    def read(self, files: Sequence[RecordingFile] = ()) -> Iterator[Recorded]:
        """Yield the updates of some consecutive files, or else of all."""
        self.files_read = []
        self.flaws = []
        present: set[StreamId] = set()
        files = files or self.files
        goes_on = False
        for file, following in pairwise([*files, None]):
            assert file is not None
            if self.files_read and not goes_on:
                yield from _losses(present, file.started)
            has_new_key = goes_on and self.files_read[-1].head.key_id != file.head.key_id
            self.files_read.append(file)
            try:
                yield from file.read(present, with_carry=not goes_on or has_new_key)
            except UserError as error:
                if len(files) == 1:
                    raise
                self.flaws.append((file.path, str(error)))  # retention may have deleted it
                goes_on = False
                continue
            goes_on = self._note_flaws(file, following)

    def _note_flaws(self, file: RecordingFile, following: RecordingFile | None) -> bool:
        """Returns whether the following file starts from the very state that this one left."""
        is_next = following is not None and following.head.number == file.head.number + 1
        was_taken_up = (
            is_next and following is not None and following.head.previous_size == file.size
        )
        if was_taken_up and not file.is_damaged:
            # If its recorder was killed, the next one went on from its last whole record.
            self.flaws += [(file.path, flaw) for flaw in file.flaws_but_for_its_end]
            return True
        self.flaws += [(file.path, flaw) for flaw in file.flaws]
        if following is not None and not is_next:
            self.flaws.append((file.path, f"the files between it and {following.path} are missing"))
        elif following is not None and not was_taken_up:
            self.flaws.append((file.path, "it is no longer of the size that its recorder left"))
        return False


def _leads_to(file: RecordingFile, following: RecordingFile) -> bool:
    is_next = following.head.number == file.head.number + 1
    is_alike = (file.has_tokens, file.head.key_id) == (following.has_tokens, following.head.key_id)
    return is_next and is_alike and following.head.previous_size == file.size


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
            for file in (
                self._open_folder(path, open_file) if os.path.isdir(path) else [open_file(path)]
            ):
                files = by_series.setdefault(file.head.series or os.path.realpath(file.path), {})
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
