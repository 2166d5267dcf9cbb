"""The parts of a trace or a log that are left out."""

from pathlib import Path
from typing import NamedTuple

_MAX_NAMED = 10


class Unreadable(NamedTuple):
    """A row that cannot be read, or the end of a file that was cut short.

    Attributes:
        place: where the row is in its file, such as "line 3". None if no row is concerned.
        reason: what is wrong. A reason never quotes the row, which may hold a prompt.
    """

    place: str | None
    reason: str

    def describe(self, path: Path) -> str:
        """The flaw, in words."""
        if self.place is None:
            return f"{path} is unfinished: {self.reason}"
        return f"{path}, {self.place} is left out: {self.reason}"


class LeftOut:
    """Counts the rows that are left out, and names the first few."""

    def __init__(self) -> None:
        self.rows = 0
        self._named: list[str] = []
        self._has_more = False

    def add(self, path: Path, unreadable: Unreadable) -> None:
        """Count an unreadable part of the file at `path`."""
        if unreadable.place is not None:
            self.rows += 1
        if len(self._named) < _MAX_NAMED:
            self._named.append(unreadable.describe(path))
        else:
            self._has_more = True

    def flaws(self, all_rows: int) -> list[str]:
        """A sentence for each of the first few parts, and the total if there are more."""
        if self._has_more:
            return [*self._named, f"{self.rows:,} of {all_rows:,} rows are left out"]
        return list(self._named)
