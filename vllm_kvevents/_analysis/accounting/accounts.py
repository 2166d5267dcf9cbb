"""The accounting as `report`, `top` and `demo` use it."""

from collections.abc import Iterable
from copy import copy

from ...updates import Update
from ..diagnosis.breaks import Breaks
from ..diagnosis.diagnoser import Diagnoser
from ..diagnosis.results import conclude
from .accountant import DEFAULT_HISTORY, Accountant
from .entries import Entry
from .prefixes import Prefixes
from .summary import BeforeStart, Summary, summarize
from .timeline import Timeline


class Accounts:
    """An accountant, with all that a report derives from its entries.

    Args:
        history: how many evictions, and blocks of earlier prompts, to remember.
        keep_departed: list the streams that have left the fleet, besides counting their work.
    """

    def __init__(self, history: int = DEFAULT_HISTORY, *, keep_departed: bool = True) -> None:
        self.timeline = Timeline()
        self._accountant = Accountant(history, keep_departed=keep_departed)
        self._prefixes = Prefixes()
        self._before_start = BeforeStart()
        self._breaks = Breaks()
        self._diagnoser: Diagnoser | None = None

    def diagnose(self, *, has_tokens: bool) -> None:
        """Also find why prompts missed. Call this before the first update."""
        accountant = self._accountant
        self._diagnoser = Diagnoser(
            accountant.accounts, accountant.history, has_tokens=has_tokens, found=self._breaks.add
        )

    def apply(self, update: Update, counts: bool = True, predates: bool = False) -> list[Entry]:
        """Take the next update, notices too. Returns the entries that went into the sums.

        Args:
            update: the update.
            counts: False if it should only tell what the caches hold.
            predates: it is a batch from before the recording's start.
        """
        entries = self._accountant.apply(update, counts)
        if self._diagnoser is not None:
            self._diagnoser.add(entries, counts)
        if predates:
            self._before_start.add(entries, counts)
        if not counts:
            return []
        for entry in entries:
            entry.store = None
            self.timeline.add(entry)
            self._prefixes.add(entry)
        return entries

    def summary(self, flaws: Iterable[str] = ()) -> Summary:
        """The figures so far. `flaws` are further reasons why they are incomplete."""
        summary = summarize(self._accountant, self._prefixes, flaws)
        summary.before_start = copy(self._before_start)
        if self._diagnoser is not None:
            summary.diagnosis = conclude(
                self._diagnoser,
                self._breaks,
                summary.causes["cold"].tokens,
                has_prompt_lengths=summary.prompts.tokens is not None,
            )
        return summary
