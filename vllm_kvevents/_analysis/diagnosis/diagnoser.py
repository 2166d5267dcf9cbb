"""Diagnoses each request once its prompt is whole, and adds up what the cold tokens were."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from ..._requests.request import Request
from ..._requests.run import LEAST_PROMPT_HISTORY, Run, Span, Step
from ..accounting import Accounts, Timeline
from .breaks import Breaks, FoundBreak
from .comparison import LEAD, Comparison, Lineage
from .doubts import Doubts
from .findings import Finding, diagnose
from .grouping import Grouping
from .history import History
from .kinds import REASONS
from .nearest import nearest
from .places import Detokenize
from .retention import Residency


@dataclass
class Diagnosed:
    """Why prompts missed.

    Attributes:
        cold: the cold tokens by kind, which add up to all cold tokens. None stands for "unknown",
            and those tokens are then under `unexplained`.
        breaks: the costliest breaks, and any that they need. None without tokens to compare.
        needs_tokens: some cold tokens are unexplained, because the run has no tokens.
        unrooted_requests: the requests whose prompts' starts the run does not show.
        has_forgotten: each prompt was compared only with the latest prompts.
        hashes_differ: some engines give the same tokens different hashes.
    """

    cold: dict[str, int | None]
    breaks: list[FoundBreak] | None
    needs_tokens: bool
    unrooted_requests: int
    has_forgotten: bool
    hashes_differ: bool


class Diagnoser:
    """Takes each step of a run that was read with spans, chains and tokens. Not thread-safe.

    Args:
        run: the input.
        detokenize: to say in which message or tool each break lies.
        on_finding: is given each finding once it is final, which may be as late as `finish`.
        timeline: is told when the cold tokens of each kind were computed.

    Attributes:
        on_prompt: is given each request that is diagnosed, with its conversation and app.
    """

    def __init__(
        self,
        run: Run,
        detokenize: Detokenize | None = None,
        on_finding: Callable[[Finding], None] | None = None,
        timeline: Timeline | None = None,
    ) -> None:
        self.on_prompt: Callable[[Request, Lineage], None] = lambda request, lineage: None
        self._run = run
        self._on_finding = on_finding
        self._timeline = timeline
        self._history = History(max(run.history, LEAST_PROMPT_HISTORY))
        self._doubts = Doubts()
        self._grouping = Grouping()
        self._breaks = Breaks(detokenize)
        self._cold: defaultdict[str, int] = defaultdict(int)
        self._unrooted_requests = 0
        # Of each prompt that is not yet whole.
        self._unseen_tokens: defaultdict[Request, int] = defaultdict(int)
        self._residency: dict[Request, Residency] = {}

    def add(self, step: Step) -> None:
        """Take the run's next step. The requests of a step that does not count are only kept."""
        layout = step.engine.layout if step.engine else None
        is_hybrid = layout is not None and len(layout.groups) > 1
        for span in step.spans:
            request = span.request
            if request is None or not request.is_rooted:
                continue
            if is_hybrid and request.prefilled_step in (None, step.number):
                self._residency.setdefault(request, Residency(request)).add(span)
            if span.cause == "cold" and span.start is not None and step.counts:
                self._count_cold(request, span, span.start + span.blocks * span.block_size)
        for request in step.prefilled:
            if request.is_rooted and not request.decodes:
                self._diagnose(request)
        for request in step.finished:
            self._unseen_tokens.pop(request, 0)
            self._residency.pop(request, None)
            self._history.add_reply(request)
        for request in step.started:
            if request.counts and not request.is_rooted:
                self._unrooted_requests += 1

    def finish(self) -> None:
        """The run is over. Decide the findings that were waiting for later requests."""
        for finding in self._doubts.settle(self._history.memory.generation + 1):
            self._count(finding)

    def conclude(self, accounts: Accounts) -> Diagnosed:
        """The diagnosis of the whole run. `accounts` has had the same steps."""
        self.finish()
        run = self._run
        named = self._cold
        rest = max(0, accounts.total_tally().tokens["cold"] - sum(named.values()))
        has_prompt_lengths = accounts.total_prompts(run.streams.values()).tokens is not None
        saw_all = run.has_tokens and has_prompt_lengths and not self._unrooted_requests
        cold: dict[str, int | None] = {
            "generated": named["generated"] or (0 if has_prompt_lengths else None),
            "new_content": rest if saw_all else None,
            "evicted_elsewhere": named["evicted_elsewhere"],
            **{reason: named[reason] if run.has_tokens else None for reason in REASONS},
            "unexplained": 0 if saw_all else rest,
        }
        return Diagnosed(
            cold,
            breaks=self._breaks.top() if run.has_tokens or self._breaks.reasons else None,
            needs_tokens=rest > 0 and not run.has_tokens,
            unrooted_requests=self._unrooted_requests,
            has_forgotten=self._history.memory.generation > 1 or run.has_forgotten_prompts,
            hashes_differ="hashing" in self._breaks.reasons,
        )

    def _diagnose(self, request: Request) -> None:
        unseen_tokens = self._unseen_tokens.pop(request, 0)
        residency = self._residency.pop(request, None)
        unretained = residency.unretained() if residency else None
        if request.reads_cache and not (self._run.has_tokens or unretained):
            return
        text = request.content()[: len(request.text)] if request.media else request.text
        found = nearest(request, text, self._history)
        finding = diagnose(request, found, unretained) if found else None
        lineage = _lineage_of(request, found)
        indexed_until = found.ends[0] if found and found.continues else request.known_tokens
        self._history.add_prompt(request, lineage, text, indexed_until)
        self.on_prompt(request, lineage)
        self._doubts.observe(request, lineage, found)
        generation = self._history.memory.generation
        if found is not None and finding is not None and request.counts:
            finding.cold_tokens = unseen_tokens
            finding.lineage = lineage
            finding.is_next_turn = lineage.conversation == found.lineage.conversation
            self._grouping.name(finding, is_lone=self._doubts.is_lone(lineage))
            self._doubts.add(finding, generation)
            if not finding.doubtful:
                self._count(finding)
        for settled in self._doubts.settle(generation - 1):
            self._count(settled)

    def _count(self, finding: Finding) -> None:
        self._breaks.add(finding)
        seen_tokens, cold_tokens = finding.seen_tokens, finding.cold_tokens
        for cause in finding.causes:
            tokens = min(max(0, cause.lost_tokens - seen_tokens), cold_tokens)
            self._name_cold(finding.request.seen_at, cause.reason, tokens)
            seen_tokens = max(0, seen_tokens - cause.lost_tokens)
            cold_tokens -= tokens
        if self._on_finding is not None:
            self._on_finding(finding)

    def _count_cold(self, request: Request, span: Span, end: int) -> None:
        start = end - span.tokens
        generated = request.generated_within(start, end) if request.admission else 0
        seen = max(0, min(request.known_tokens, request.prompt_tokens, end) - start)
        self._name_cold(span.time, "generated", generated)
        self._name_cold(span.time, "evicted_elsewhere", seen)
        if start < request.prompt_tokens:
            self._unseen_tokens[request] += end - start - generated - seen

    def _name_cold(self, time: float, kind: str, tokens: int) -> None:
        self._cold[kind] += tokens
        if tokens and self._timeline is not None:
            self._timeline.name_cold(time, kind, tokens)


def _lineage_of(request: Request, found: Comparison | None) -> Lineage:
    """A request joins the conversation and the app of the request that it follows."""
    if found is None or found.lineage.conversation < 0:
        return Lineage(request.order, request.order)
    if found.continues:
        return Lineage(found.lineage.conversation, found.lineage.app, found.replies())
    starts_with_a_field = bool(found.edits) and not found.starts_with_long_edit
    is_same_app = found.shared >= LEAD or starts_with_a_field
    return Lineage(request.order, found.lineage.app if is_same_app else request.order)
