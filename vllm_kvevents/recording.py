"""A file from `vllm-kvevents record`, read as the updates that its subscriber got."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ._errors import UserError
from ._recording import reader
from ._recording.series import Inputs, different_keys
from .updates import Update

__all__ = ["Recording", "RecordingError"]


class RecordingError(ValueError):
    """The file cannot be read, is no recording, or is of a later format. The message says which."""


class Recording:
    """A recording. Each iteration reads from the start, one record at a time.

    A file that is cut short gives every update before that point. After damage, each stream gets
    a `Gap` and reading goes on. `flaws` then says what is wrong. A file that is still growing is
    read up to the size that it had when it was opened.

    Example:
        mirror = CacheMirror()
        recording = Recording("run.kvev")
        for update in recording:
            mirror.apply(update)
        print(recording.flaws)

    Args:
        path: a file, or a folder that `record` has written.

    Raises:
        RecordingError: here or while iterating, if the file cannot be read as a recording.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self._inputs = Inputs([Path(path)], partial(reader.RecordingFile, snapshot_tokens=True))
        except UserError as error:
            raise RecordingError(str(error)) from None
        self._is_folder = os.path.isdir(path)
        if len(self._inputs.series) > 1:
            raise RecordingError(f"{path} holds the files of several recorders. Open them apart")
        (self._series,) = self._inputs.series

    @property
    def has_tokens(self) -> bool:
        """Whether `record` ran with `--tokens`. If not, a key also hides the block hashes."""
        return all(file.has_tokens for file in self._series.files)

    @property
    def flaws(self) -> list[str]:
        """Why the last complete iteration gave fewer updates than the recorder got, if it did."""
        flaws = list(self._inputs.flaws)
        for path, flaw in self._series.flaws:
            flaws.append(f"{path}: {flaw}" if self._is_folder else flaw)
        flaws += different_keys(self._series.files)
        return flaws

    def __iter__(self) -> Iterator[Update]:
        """Yield each update in the order of its arrival, with replayed batches merged by time."""
        try:
            yield from (recorded.update for recorded in self._series.read())
        except UserError as error:
            raise RecordingError(str(error)) from None
