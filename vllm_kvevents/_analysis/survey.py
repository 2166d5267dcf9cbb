"""One pass over a run for `check`: today's hit rate, and all that the advice will need."""

from collections import OrderedDict
from dataclasses import dataclass
from enum import Enum, auto

from .._errors import UserError
from .._requests.run import Needs, Run
from .._requests.workload import Workload
from .accounting import Accounts, Timeline
from .advice.prompt_fixes import BrokenPrompt, broken_prompt_of
from .diagnosis.breaks import FoundBreak
from .diagnosis.diagnoser import Diagnosed, Diagnoser
from .diagnosis.findings import Finding
from .diagnosis.places import Detokenize, Diff, diff_at

LEAST_REQUESTS = 10  # to judge anything by a server's traffic
_LEAST_ROWS = 2  # a log is the same whenever it is read
_KEPT_EXAMPLES = 128


class RateSource(Enum):
    """Where today's hit rate comes from."""

    RECORDS = auto()
    UNLIMITED_CACHE = auto()
    REPORTED_HITS = auto()  # a trace gives the hit of every request
    METRICS = auto()
    METRICS_SINCE_START = auto()


@dataclass
class Standing:
    """Today's figures. None stands for "unknown".

    Attributes:
        source: where the figures come from.
        requests: the requests that the figures are about.
        seconds: the time over which the requests came.
        prompt_tokens: the tokens of their prompts, each prompt once.
        hit_tokens: the part of those tokens that hit.
        missing_share: the share of the traffic that the figures leave out.
    """

    source: RateSource
    requests: int | None
    seconds: float
    prompt_tokens: int | None
    hit_tokens: int | None
    missing_share: float


class Survey:
    """Reads a run once, for the accounting, the diagnosis and the replays together.

    The survey keeps no tokens, apart from those of a few examples if it has a tokenizer.

    Args:
        run: the input.
        detokenize: for the text at a break.
        for_advice: False leaves out the workloads, as for a gate's baseline.

    Attributes:
        accounts: the sums.
        timeline: the computed tokens over time.
        diagnosed: the breaks, unless the input cannot show why prompts missed.
        broken_prompts: the diagnosis's findings, by their requests' numbers.
        workloads: the requests of each model.
        no_workloads: the run's reason, if it has no workloads.
        requests: how many requests the run had, or about how many if its engines do not say.
        standing: today's figures.
    """

    def __init__(self, run: Run, detokenize: Detokenize | None, *, for_advice: bool) -> None:
        self.run = run
        self.timeline = Timeline()
        self.accounts = Accounts(by=["model"], timeline=self.timeline)
        self.diagnosed: Diagnosed | None = None
        self.broken_prompts: dict[int, BrokenPrompt] = {}
        self.workloads: list[Workload] = []
        self.no_workloads: str | None = None
        self._detokenize = detokenize
        self._examples: OrderedDict[int, Finding] = OrderedDict()  # by the id of a break

        needs_workloads = for_advice and run.has_prompts
        self._read(needs_workloads)
        if needs_workloads and not run.stock_requests:
            try:
                self.workloads = run.workloads()
            except UserError as error:
                self.no_workloads = str(error)
        self.tally = self.accounts.total_tally()
        self.prompts = self.accounts.total_prompts(run.streams.values())
        guessed = run.stock_requests + sum(len(workload.requests) for workload in self.workloads)
        self.requests = guessed if self.prompts.requests is None else self.prompts.requests
        self.standing = self._standing()

    @property
    def breaks(self) -> list[FoundBreak]:
        """The costliest breaks, if the input can show any."""
        return (self.diagnosed and self.diagnosed.breaks) or []

    @property
    def has_enough_traffic(self) -> bool:
        """Whether today's hit rate is over enough requests to be judged."""
        requests = self.requests if self.standing.requests is None else self.standing.requests
        return requests >= (LEAST_REQUESTS if self.run.has_caches else _LEAST_ROWS)

    def diff_at(self, found: FoundBreak) -> Diff | None:
        """The text at a recent example of a break, if there is a tokenizer."""
        finding = self._examples.get(found.id)
        if finding is None or self._detokenize is None:
            return None
        cause = next(cause for cause in finding.causes if cause.break_id == found.id)
        return diff_at(finding, cause, self._detokenize)

    def _read(self, needs_workloads: bool) -> None:
        run = self.run
        diagnoser = None
        if run.has_prompts:
            diagnoser = Diagnoser(run, self._detokenize, self._note_finding, self.timeline)
        needs = Needs(
            spans=True,
            chains=run.has_prompts,
            tokens=True,
            workloads=needs_workloads,
            stock_origins=True,
            coverage=True,
        )
        for step in run.read(needs):
            self.accounts.add(step)
            if diagnoser is not None:
                diagnoser.add(step)
        if diagnoser is not None:
            self.diagnosed = diagnoser.conclude(self.accounts)

    def _note_finding(self, finding: Finding) -> None:
        self.broken_prompts[finding.request.number] = broken_prompt_of(finding)
        if self._detokenize is None:
            return
        for cause in finding.causes:
            self._examples[cause.break_id] = finding
            self._examples.move_to_end(cause.break_id)
        while len(self._examples) > _KEPT_EXAMPLES:
            self._examples.popitem(last=False)

    def _standing(self) -> Standing:
        run = self.run
        start, end = self.accounts.period(run.streams.values())
        seconds = run.watched.seconds if run.watched else (end or 0) - (start or 0)
        if run.metrics is not None:
            (requests, tokens, hits), since_start, missing_share = run.metrics
            if since_start:
                source, seconds = RateSource.METRICS_SINCE_START, 0.0
            else:
                source = RateSource.METRICS
            return Standing(source, requests, seconds, tokens, hits, missing_share)
        hit_tokens, prompt_tokens = self.prompts.hit_rate_terms() or (None, None)
        source = RateSource.RECORDS if run.has_caches else RateSource.UNLIMITED_CACHE
        if not run.has_prompts and run.reported and run.reported.requests == self.requests:
            source, hit_tokens = RateSource.REPORTED_HITS, run.reported.hit_tokens
        counted = self.prompts.requests if self.requests else 0
        return Standing(
            source, counted, seconds, prompt_tokens, hit_tokens, run.losses.missing_share
        )
