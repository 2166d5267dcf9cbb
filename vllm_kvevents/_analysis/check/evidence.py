"""Reads an input once, for the accounting, the diagnosis and the replays together."""

from collections import OrderedDict
from collections.abc import Iterable

from ..._errors import UserError
from ..._recording.excerpt import Excerpt
from ..._requests.coverage import Coverage
from ..._requests.live import Watch
from ..._requests.unlimited import UnlimitedEngine
from ..accounting.accounts import Accounts
from ..accounting.entries import Timeline
from ..diagnosis.diagnoser import Diagnoser
from ..diagnosis.findings import Finding
from ..diagnosis.places import Detokenize
from ..explain.results import Diff, divergence_of
from ..plan.from_recording import WorkloadBuilder
from ..plan.workload import MAX_REQUESTS, Workload
from .mending import Link, link_of
from .stock import StockLabels

Source = Excerpt | UnlimitedEngine | Watch

LIVE_SHARE_OF_LIMITS = 0.1  # of a plan's. A watch ends there, at about 1 GB
_KEPT_EXAMPLES = 128


class Evidence:
    """All that one pass over an input shows. It keeps no tokens but those of a few examples.

    Args:
        source: the input.
        history: as for `Accounts`.
        detokenize: for the text at a break.
        for_replays: False to leave out the workloads.

    Attributes:
        links: the diagnosis's findings, by their requests' numbers.
        requests: how many it has, or about how many if its engines do not say.
        is_stock: some engine sends no labels, so its requests are not known.
        no_workloads: why there are none, if so.
        was_cut_short: a watch ended early, at its limit.
        coverage: how much of the engines' work is missing.
        missing_work: why some of that work may be missing.
    """

    def __init__(
        self, source: Source, history: int, detokenize: Detokenize | None, *, for_replays: bool
    ) -> None:
        self.source = source
        self.links: dict[int, Link] = {}
        self.timeline = Timeline()
        self.workloads: list[Workload] = []
        self.no_workloads: str | None = None
        self.was_cut_short = False
        self.coverage = Coverage()
        self._detokenize = detokenize
        self._examples: OrderedDict[int, Finding] = OrderedDict()
        diagnoser = None
        if source.has_tokens or not isinstance(source, UnlimitedEngine):
            diagnoser = Diagnoser(
                history, has_tokens=source.has_tokens, detokenize=detokenize, on_finding=self._note
            )
        accounts = Accounts(history, diagnoser=diagnoser, timeline=self.timeline)
        builder = WorkloadBuilder() if for_replays and diagnoser else None
        stock = StockLabels()
        for update, counts, predates in source:
            accounts.apply(stock.labelled(update), counts, predates)
            self.coverage.add(update, counts)
            if builder is not None:
                builder.add(update, counts)
                self._stop_if_full(max(builder.fullness(), stock.requests / MAX_REQUESTS))
        self.summary = accounts.finish(source.flaws)
        harmless = source.harmless_flaws if isinstance(source, Excerpt) else []
        losses = (flaw for flaw in source.flaws if flaw not in harmless)
        self.missing_work = [*losses, *accounts.missing_work()]
        self.is_stock = bool(stock.streams)
        if builder is not None and not self.is_stock:
            self._take_workloads(builder)
        guessed = stock.requests + sum(len(each.requests) for each in self.workloads)
        counted = self.summary.prompts.requests
        self.requests = guessed if counted is None else counted

    def diffs_at(self, break_ids: Iterable[int]) -> list[Diff]:
        """The text at these breaks, if there is a tokenizer."""
        diffs = []
        for break_id in filter(self._examples.__contains__, break_ids):
            finding = self._examples[break_id]
            first = divergence_of(finding, self._detokenize)
            faults = zip(finding.causes, [first, *first.further], strict=True)
            diffs.append(next(fault.diff for cause, fault in faults if cause.break_id == break_id))
        return [diff for diff in diffs if diff]

    def _note(self, finding: Finding) -> None:
        self.links[finding.request.number] = link_of(finding)
        for cause in finding.causes if self._detokenize else ():
            self._examples[cause.break_id] = finding
            self._examples.move_to_end(cause.break_id)
        while len(self._examples) > _KEPT_EXAMPLES:
            self._examples.popitem(last=False)

    def _stop_if_full(self, fullness: float) -> None:
        if isinstance(self.source, Watch) and fullness > LIVE_SHARE_OF_LIMITS:
            self.was_cut_short = True
            self.source.stop()

    def _take_workloads(self, builder: WorkloadBuilder) -> None:
        source = self.source
        if isinstance(source, Excerpt) and not source.has_one_key:
            self.no_workloads = "its files store their hashes under different keys"
            return
        try:
            capacities = {} if isinstance(source, UnlimitedEngine) else source.capacities
            self.workloads = builder.finish(capacities)
        except UserError as error:
            self.no_workloads = str(error)
