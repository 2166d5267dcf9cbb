"""The accounting as `report`, `top` and `demo` use it."""

from collections.abc import Iterable

from ...updates import Update
from .accountant import DEFAULT_HISTORY, Accountant
from .entries import Entry
from .prefixes import Prefixes
from .summary import Summary, summarize
from .timeline import Timeline


class Accounts:
    """An accountant, with all that a report derives from its entries."""

    def __init__(self, history: int = DEFAULT_HISTORY) -> None:
        self.timeline = Timeline()
        self._accountant = Accountant(history)
        self._prefixes = Prefixes()

    def apply(self, update: Update) -> list[Entry]:
        """Take the next update, notices too. Returns the entries of its stores."""
        entries = self._accountant.apply(update)
        for entry in entries:
            self.timeline.add(entry)
            self._prefixes.add(entry)
        return entries

    def summary(self, flaws: Iterable[str] = ()) -> Summary:
        """The figures so far. `flaws` are further reasons why they are incomplete."""
        return summarize(self._accountant, self._prefixes, flaws)
