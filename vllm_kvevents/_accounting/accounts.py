from collections.abc import Iterable

from ..updates import Update
from .entries import Entry
from .ledger import DEFAULT_HISTORY, Ledger
from .prefixes import Prefixes
from .summary import Summary, summarize
from .timeline import Timeline


class Accounts:
    """A ledger, with all that a report derives from its entries."""

    def __init__(self, history: int = DEFAULT_HISTORY) -> None:
        self.timeline = Timeline()
        self._ledger = Ledger(history)
        self._prefixes = Prefixes()

    def apply(self, update: Update) -> list[Entry]:
        entries = self._ledger.apply(update)
        for entry in entries:
            self.timeline.add(entry)
            self._prefixes.add(entry)
        return entries

    def summary(self, flaws: Iterable[str] = ()) -> Summary:
        return summarize(self._ledger, self._prefixes, flaws)
