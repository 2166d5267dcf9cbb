"""One or more recordings as one sequence of updates, between two moments."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .._cache.position import Repeats
from .._errors import UserError
from ..updates import Batch, StreamId, Synced, Trouble, Update
from .merging import Merger
from .moments import ALL, DAY_SECONDS, START, Moment
from .reader import Recorded, RecordingFile
from .records import Capacity
from .series import Inputs, different_keys


class Window(NamedTuple):
    """The part of a recording that counts. None leaves that side open."""

    since: Moment | None = None
    until: Moment | None = None

    def or_from_start(self) -> "Window":
        """This window, but beginning at the recording's start unless the user chose otherwise."""
        if self.since is None and self.until != START:
            return Window(START, self.until)
        return self


WHOLE = Window()
FROM_START = Window(START)  # batches that were replayed from before the start only warm the caches


class Item(NamedTuple):
    """An update, and what to do with it.

    Attributes:
        update: the update.
        counts: False before the window, where the update only shows what the caches held.
        predates: the update is a batch that the engine sent before the recording began.
    """

    update: Update
    counts: bool = True
    predates: bool = False


class Excerpt:
    """Each iteration yields all updates up to the window's end. Afterwards `flaws` is set.

    The files of several recorders are merged by time, and a batch that several of them hold is
    given once. Of a recorder's series, only the files that reach into the window are read, and
    the earlier files that `Series.files_within` adds for `history`.

    Args:
        paths: the recordings, or folders of recordings.
        window: the part that counts.
        progress: is called with the fraction read.
        history: about how many blocks from before the window the caller will remember. With 0, no
            earlier file is read.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        window: Window = WHOLE,
        progress: Callable[[float], None] = lambda done: None,
        history: int = 0,
    ) -> None:
        self.name = ", ".join(map(str, paths))
        self._paths = paths
        self._window = window
        self._progress = progress
        self._recordings: list[RecordingFile] = []  # the files that the window needs
        self._inputs = Inputs(paths, partial(RecordingFile, progress=self._note_progress))
        self._series = self._inputs.series
        self._started = min(series.files[0].started for series in self._series)
        self._since, self._until = self._resolve(window)
        self._files = [
            series.files_within(self._since, self._until, history) for series in self._series
        ]
        for files in self._files:
            self._recordings += files
        self._size = sum(recording.size for recording in self._recordings)
        self._missed_all = False
        self._merger = Merger()

    @property
    def has_tokens(self) -> bool:
        """Whether every file was recorded with token ids."""
        return all(recording.has_tokens for recording in self._recordings)

    @property
    def capacities(self) -> dict[tuple[str, int], Capacity]:
        """The last known size of each (source, rank), as far as the files have been read."""
        capacities = {}
        for recording in sorted(self._recordings, key=lambda recording: recording.started):
            capacities.update(recording.capacities)
        for (_, stream), name in self._merger.names.items():
            capacity = capacities.get((stream.source, stream.rank))
            if capacity is not None:
                capacities[name.source, name.rank] = capacity
        return capacities

    @property
    def has_one_key(self) -> bool:
        """Whether a block has the same hash in every file."""
        return not different_keys(self._recordings)

    @property
    def flaws(self) -> list[str]:
        """Why the last iteration may have given less than was wanted."""
        flaws = list(self._inputs.flaws)
        for series in self._series:
            for path, flaw in series.flaws:
                flaws.append(self._with_path(path, flaw))
        flaws += different_keys(self._recordings)
        if self._missed_all and self._window == FROM_START:
            flaws.append("all of its batches are from before its start. `--since all` counts those")
        elif self._missed_all:
            flaws.append("all of the recording's batches are outside the chosen time")
        return flaws

    @property
    def harmless_flaws(self) -> list[str]:
        """The flaws of a folder's undamaged files, such as that the last file is still growing."""
        in_folders = (file for file in self._recordings if file.path not in self._paths)
        undamaged = (file for file in in_folders if not file.is_damaged)
        return [self._with_path(file.path, flaw) for file in undamaged for flaw in file.flaws]

    @property
    def unread_share(self) -> float:
        """The share of the files' bytes that the last iteration passed over as damaged."""
        return sum(file.unread_bytes for file in self._recordings) / max(1, self._size)

    def _with_path(self, path: Path, flaw: str) -> str:
        return flaw if str(path) == self.name else f"{path}: {flaw}"

    def __iter__(self) -> Iterator[Item]:
        has_begun = self._window.since in (None, START, ALL)
        # A file that was skipped is taken to have batches.
        has_batches = len(self._recordings) < sum(len(series.files) for series in self._series)
        has_counted = False
        ended: set[StreamId] = set()  # the streams that have passed the window's end
        # A notice has no time of its own. So once any stream has ended, another stream's notices
        # wait, and count only if a batch of that stream inside the window follows them.
        waiting: defaultdict[StreamId, list[Update]] = defaultdict(list)
        repeats = Repeats()
        # The recorder flags each batch that predates its start. For `START`, that flag decides and
        # not the time, so the result does not depend on how well the clocks agree.
        is_since_start, is_until_start = (moment == START for moment in self._window)
        for recorded in self._merged():
            update = recorded.update
            is_repeat = repeats.is_repeat(update)
            if isinstance(update, Batch):
                has_batches = True
                time = update.batch.ts
                predates = recorded.replayed and time < self._started
                is_before = predates if is_since_start else time < self._since
                is_after = not predates if is_until_start else time > self._until
                if is_after or update.stream in ended:
                    ended.add(update.stream)
                    continue
                if waiting:
                    yield from map(Item, waiting.pop(update.stream, ()))
                counts = not (is_repeat or is_before)
                if counts:
                    has_counted = True
                yield Item(update, counts, predates)
            elif not ended:
                yield Item(update, has_begun or has_counted)
            elif isinstance(update, Synced) and not update.cache_unknown:
                yield Item(update)
                if update.stream in waiting:
                    waiting[update.stream].append(update)
            elif not isinstance(update, Trouble) and update.stream not in ended:
                waiting[update.stream].append(update)
        self._missed_all = has_batches and not has_counted

    def _resolve(self, window: Window) -> tuple[float, float]:
        """The window's two ends, as Unix times."""
        end = self._started
        anchors = {moment.anchor for moment in window if moment is not None}
        if "end" in anchors or "midnight" in anchors:
            end = max(series.last_batch_time() for series in self._series)
        if end - self._started > DAY_SECONDS and "midnight" in anchors:
            raise UserError(
                "the recording is longer than a day, so a time needs its date: 2026-01-31T14:30"
            )
        since = window.since.resolve(self._started, end) if window.since else -math.inf
        until = window.until.resolve(self._started, end) if window.until else math.inf
        if window.since == START:
            since = -math.inf  # so that no file is skipped, however the clocks differ
        if since > until:
            raise UserError(
                f"--since is {since - until:,.1f} s later than --until. A duration such as 10m "
                "counts back from the recording's end, and +10m counts from its start"
            )
        return since, until

    def _merged(self) -> Iterator[Recorded]:
        for recording in self._recordings:
            recording.bytes_read = 0
        readings = [
            series.read(files) for series, files in zip(self._series, self._files, strict=True)
        ]
        if len(readings) == 1:
            return readings[0]
        self._merger = Merger()
        return self._merger.merge(readings)

    def _note_progress(self, fraction: float) -> None:
        if self._recordings:
            bytes_read = sum(recording.bytes_read for recording in self._recordings)
            self._progress(bytes_read / self._size)
