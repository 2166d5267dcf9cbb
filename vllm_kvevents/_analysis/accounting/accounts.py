"""The accounting as `report`, `explain`, `top` and `demo` use it."""

from collections.abc import Iterable
from copy import copy

from ..._requests.assembler import DEFAULT_HISTORY, Assembler, News
from ...updates import Update
from ..diagnosis.diagnoser import Diagnoser
from .accountant import Accountant
from .entries import Entry, Prefixes, Timeline
from .prompts import MAX_GROUPS, Groups
from .summary import BeforeStart, Summary, missing_work, summarize


class Accounts:
    """An accountant, with all that a report derives from its entries and requests.

    Args:
        history: how many evictions, and blocks of earlier prompts, to remember.
        keep_departed: list the streams that have left the fleet, besides counting their work.
        by: one of `GROUPINGS`, to add the requests up by.
        diagnoser: finds why prompts missed.
        timeline: is given the tokens that count, and what the diagnoser finds them to be.
    """

    def __init__(
        self,
        history: int = DEFAULT_HISTORY,
        *,
        keep_departed: bool = True,
        by: str | None = None,
        diagnoser: Diagnoser | None = None,
        timeline: Timeline | None = None,
    ) -> None:
        assembler = diagnoser.assembler if diagnoser else Assembler()
        self._accountant = Accountant(history, assembler, keep_departed=keep_departed)
        self._prefixes = Prefixes()
        self._before_start = BeforeStart()
        self._by = by
        self._groups = {key: Groups(key) for key in ("model", by) if key}
        self._diagnoser = diagnoser
        self._timeline = timeline
        if diagnoser is not None:
            diagnoser.timeline = timeline

    def apply(self, update: Update, counts: bool = True, predates: bool = False) -> list[Entry]:
        """Take the next update, notices too. Returns the entries that went into the sums.

        Args:
            update: the update.
            counts: False if it should only tell what the caches hold.
            predates: it is a batch from before the recording's start.
        """
        entries, news = self._accountant.apply(update, counts)
        if self._diagnoser is not None:
            self._diagnoser.add(entries, news, counts)
        if news.settled or news.admissions:
            self._add_to_groups(news, counts)
        if predates:
            self._before_start.add(entries, counts)
        if not counts:
            return []
        for entry in entries:
            self._prefixes.add(entry)
            if self._timeline is not None:
                self._timeline.add(entry)
        return entries

    def finish(self, flaws: Iterable[str] = ()) -> Summary:
        """The figures at the input's end. `flaws` are further reasons why they are incomplete."""
        self._add_to_groups(self._accountant.finish(), counts=True)
        return self.summary(flaws)

    def missing_work(self) -> list[str]:
        """Every reason why the streams may not show all that their engines did."""
        return missing_work(self._accountant)

    def summary(self, flaws: Iterable[str] = ()) -> Summary:
        """The figures so far. A request with a load is in them once it has ended."""
        summary = summarize(self._accountant, self._prefixes, flaws)
        summary.before_start = copy(self._before_start)
        summary.models = self._groups["model"].ranked()
        if self._by is not None:
            summary.by = self._by
            summary.groups = self._groups[self._by].ranked()
            if left_out := self._groups[self._by].left_out:
                summary.incomplete.append(
                    f"{left_out:,} requests are in no group, since there are {MAX_GROUPS:,} already"
                )
        if self._diagnoser is not None:
            summary.diagnosis = self._diagnoser.conclude(
                summary.causes["cold"].tokens, has_prompt_lengths=summary.prompts.tokens is not None
            )
        return summary

    def _add_to_groups(self, news: News, counts: bool) -> None:
        for groups in self._groups.values():
            for admission, request in news.admissions if counts else ():
                if admission.readmitted and request is not None and request.counts:
                    groups.add(admission, request)
            for request in news.settled:
                if request.counts:
                    groups.add(None, request)
