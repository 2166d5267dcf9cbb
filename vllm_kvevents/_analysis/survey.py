"""One pass over a run for `check`: today's hit rate, and all that the advice will need."""

from collections import OrderedDict
from dataclasses import dataclass
from enum import Enum, auto

from .._errors import UserError
from .._requests import window
from .._requests.request import Request
from .._requests.run import Needs, Run
from .._requests.workload import Workload
from .accounting import Accounts, Prompts, Tally, Timeline
from .advice.fixed_prompts import BrokenPrompt, broken_prompt_of
from .diagnosis.apps import Owner, PromptApp
from .diagnosis.breaks import FoundBreak
from .diagnosis.comparison import Lineage
from .diagnosis.diagnoser import Diagnosed, Diagnoser
from .diagnosis.findings import Finding
from .diagnosis.places import Detokenize, Diff, diff_at

LEAST_REQUESTS = 10  # to judge anything by a server's traffic
_LEAST_ROWS = 2  # a log is the same whenever it is read
_KEPT_EXAMPLES = 128
_KEPT_PROMPTS = 2 * window.MAX_REQUESTS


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


@dataclass
class Survey:
    """What a run has shown up to some moment. Further reading changes only `run` and `accounts`.

    Attributes:
        run: the input.
        accounts: the sums.
        timeline: the computed tokens over time.
        tally: the sums of all spans.
        prompts: the sums of all requests.
        diagnosed: the breaks, unless the input cannot show why prompts missed.
        broken_prompts: the diagnosis's latest findings, by their requests' numbers.
        apps: the app of each of the latest requests, by the request's number.
        diffs: with a tokenizer, the text at a recent example of each break, by the break's id.
        workloads: the requests of each model.
        no_workloads: the run's reason, if it has no workloads.
        requests: how many requests the run had, or about how many if its engines do not say.
        standing: today's figures.
    """

    run: Run
    accounts: Accounts
    timeline: Timeline
    tally: Tally
    prompts: Prompts
    diagnosed: Diagnosed | None
    broken_prompts: dict[int, BrokenPrompt]
    apps: dict[int, Owner]
    diffs: dict[int, Diff | None]
    workloads: list[Workload]
    no_workloads: str | None
    requests: int
    standing: Standing

    @property
    def breaks(self) -> list[FoundBreak]:
        """The costliest breaks, if the input can show any."""
        return (self.diagnosed and self.diagnosed.breaks) or []

    @property
    def has_enough_traffic(self) -> bool:
        """Whether today's hit rate is over enough requests to be judged."""
        requests = self.requests if self.standing.requests is None else self.standing.requests
        return requests >= (LEAST_REQUESTS if self.run.has_caches else _LEAST_ROWS)


class Surveyor:
    """Reads a run once, for the accounting, the diagnosis and the replays together.

    It keeps no tokens, apart from those of a few examples if it has a tokenizer.

    Args:
        run: the input.
        detokenize: for the text at a break.
        for_advice: False leaves out the workloads, as for a gate's baseline.
        with_reasons: find why each token was computed, even in a large input.

    Attributes:
        started_requests: how many requests have come so far.
    """

    def __init__(
        self,
        run: Run,
        detokenize: Detokenize | None,
        *,
        for_advice: bool = True,
        with_reasons: bool = False,
    ) -> None:
        self.started_requests = 0
        self._run = run
        self._detokenize = detokenize
        self._needs = Needs(
            spans=True,
            all_spans=with_reasons,
            chains=run.has_prompts,
            tokens=True,
            workloads=for_advice and run.has_prompts,
            stock_origins=True,
            coverage=True,
        )
        self._timeline = Timeline()
        self._accounts = Accounts(by=["model"], timeline=self._timeline)
        self._diagnoser = None
        if run.has_prompts:
            self._diagnoser = Diagnoser(run, detokenize, self._note_finding, self._timeline)
            self._diagnoser.on_prompt = self._note_prompt
        self._apps: OrderedDict[int, PromptApp] = OrderedDict()
        self._broken_prompts: OrderedDict[int, BrokenPrompt] = OrderedDict()
        self._examples: OrderedDict[int, Finding] = OrderedDict()  # by the id of a break

    def read(self) -> Survey:
        """Read the whole run, and survey it."""
        self.follow()
        return self.survey()

    def follow(self) -> None:
        """Read the whole run."""
        for step in self._run.read(self._needs):
            self.started_requests += len(step.started)
            self._accounts.add(step)
            if self._diagnoser is not None:
                self._diagnoser.add(step)

    def survey(self) -> Survey:
        """What the run has shown so far. This may be called between two steps of the run."""
        run, accounts = self._run, self._accounts
        diagnosed = self._diagnoser.conclude(accounts) if self._diagnoser else None
        workloads, no_workloads = [], None
        if self._needs.workloads and not run.stock_requests:
            try:
                workloads = run.workloads()
            except UserError as error:
                no_workloads = str(error)
        prompts = accounts.total_prompts(run.streams.values())
        guessed = run.stock_requests + sum(len(workload.requests) for workload in workloads)
        requests = guessed if prompts.requests is None else prompts.requests
        breaks = [*(diagnosed.breaks or ()), *diagnosed.lesser_breaks[:1]] if diagnosed else []
        return Survey(
            run,
            accounts,
            self._timeline,
            accounts.total_tally(),
            prompts,
            diagnosed,
            dict(self._broken_prompts),
            {number: app.as_users_see_it() for number, app in self._apps.items()},
            {found.id: self._diff_at(found) for found in breaks},
            workloads,
            no_workloads,
            requests,
            self._standing(prompts, requests),
        )

    def _diff_at(self, found: FoundBreak) -> Diff | None:
        finding = self._examples.get(found.id)
        if finding is None or self._detokenize is None:
            return None
        cause = next(cause for cause in finding.causes if cause.break_id == found.id)
        return diff_at(finding, cause, self._detokenize)

    def _note_prompt(self, request: Request, lineage: Lineage) -> None:
        assert lineage.app is not None
        self._apps[request.number] = lineage.app
        if self._run.has_caches and len(self._apps) > _KEPT_PROMPTS:
            self._apps.popitem(last=False)

    def _note_finding(self, finding: Finding) -> None:
        self._broken_prompts[finding.request.number] = broken_prompt_of(finding)
        if self._run.has_caches and len(self._broken_prompts) > _KEPT_PROMPTS:
            self._broken_prompts.popitem(last=False)
        if self._detokenize is None or not finding.request.counts:
            return
        for cause in finding.causes:
            self._examples[cause.break_id] = finding
            self._examples.move_to_end(cause.break_id)
        while len(self._examples) > _KEPT_EXAMPLES:
            self._examples.popitem(last=False)

    def _standing(self, prompts: Prompts, requests: int) -> Standing:
        run = self._run
        start, end = self._accounts.period(run.streams.values())
        seconds = (end or 0) - (start or 0)
        if run.metrics is not None and run.watched is not None:
            counters, since_start, missing_share = run.metrics
            source, seconds = RateSource.METRICS, run.watched.seconds
            if since_start:
                source, seconds = RateSource.METRICS_SINCE_START, 0.0
            return Standing(source, counters.requests, seconds, *counters[1:], missing_share)
        if run.watched is not None:
            seconds = run.watched.history_seconds + run.watched.seconds
        hit_tokens, prompt_tokens = prompts.hit_rate_terms() or (None, None)
        source = RateSource.RECORDS if run.has_caches else RateSource.UNLIMITED_CACHE
        if not run.has_prompts and run.reported and run.reported.requests == requests:
            source, hit_tokens = RateSource.REPORTED_HITS, run.reported.hit_tokens
        counted = prompts.requests if requests else 0
        missing_share = run.losses.missing_share
        return Standing(source, counted, seconds, prompt_tokens, hit_tokens, missing_share)
