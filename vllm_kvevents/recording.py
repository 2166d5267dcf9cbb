"""A file from `vllm-kvevents record`, read as the updates that its subscriber got."""

import os
from collections.abc import Iterator
from pathlib import Path

from ._errors import UserError
from ._recording import reader
from .updates import Update

__all__ = ["Recording", "RecordingError"]


class RecordingError(ValueError):
    """The file cannot be read, is no recording, or is of a later format. The message says which."""


class Recording:
    """A recording. Each iteration reads it from its start, one record at a time.

    A file that is cut short or damaged gives every update before that point, and `flaws` then
    says what is wrong. A file that is still growing is read as far as it went when it was opened.

    Example:
        mirror = CacheMirror()
        recording = Recording("run.kvev")
        for update in recording:
            mirror.apply(update)
        print(recording.flaws)

    Args:
        path: the file.

    Raises:
        RecordingError: here or while iterating, if the file cannot be read as a recording.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self._reader = reader.Recording(Path(path), snapshot_tokens=True)
        except UserError as error:
            raise RecordingError(str(error)) from None

    @property
    def has_tokens(self) -> bool:
        """Whether it was recorded with `--tokens`. Otherwise each `token_ids` is empty."""
        return self._reader.has_tokens

    @property
    def flaws(self) -> list[str]:
        """Why the last whole iteration ended before the recorder's end mark, if it did."""
        return list(self._reader.flaws)

    def __iter__(self) -> Iterator[Update]:
        """Yield each update in the order of its arrival, with replayed batches merged by time."""
        try:
            yield from self._reader
        except UserError as error:
            raise RecordingError(str(error)) from None
