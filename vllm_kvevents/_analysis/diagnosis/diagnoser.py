"""Diagnoses each request once its prompt is whole, and adds up what the cold tokens were."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from ..._requests.assembler import Assembler, News
from ..._requests.request import Request
from ..accounting.entries import Entry, Timeline
from ..accounting.summary import HASHING_BLINDS
from .breaks import Breaks, Diagnosis
from .comparison import LEAD, Comparison
from .doubts import Doubts
from .findings import Finding, diagnose
from .grouping import Grouping
from .history import History
from .kinds import REASONS
from .nearest import nearest
from .places import Detokenize
from .retention import Residency

USE_TOKENS = "Record with --tokens to learn where prompts diverge, and from which request."
_LEAST_HISTORY = 8192


class Diagnoser:
    """Not thread-safe.

    Args:
        history: how many blocks to remember.
        has_tokens: whether the stores have their tokens.
        detokenize: to say in which message or tool each break lies.
        on_finding: is given each finding, once it is final. That may be as late as `finish`.

    Attributes:
        assembler: gives the requests what a diagnosis needs. The news must come from it.
        timeline: is told when the cold tokens of each kind were computed.
    """

    def __init__(
        self,
        history: int,
        *,
        has_tokens: bool,
        detokenize: Detokenize | None = None,
        on_finding: Callable[[Finding], None] | None = None,
    ) -> None:
        history = max(history, _LEAST_HISTORY)
        self.assembler = Assembler(history, has_tokens=has_tokens)
        self.timeline: Timeline | None = None
        self._has_tokens = has_tokens
        self._on_finding = on_finding
        self._history = History(history)
        self._doubts = Doubts()
        self._grouping = Grouping()
        self._breaks = Breaks(detokenize)
        self._cold: defaultdict[str, int] = defaultdict(int)
        # Of each prompt that is not yet whole.
        self._unseen_tokens: defaultdict[Request, int] = defaultdict(int)
        self._residency: dict[Request, Residency] = {}
        self._unrooted = 0

    def add(self, entries: Sequence[Entry], news: News, counts: bool = True) -> None:
        """Take what one update gave. Unless it `counts`, it is only remembered."""
        layout = news.engine.layout if news.engine else None
        is_hybrid = layout is not None and len(layout.groups) > 1
        for entry in entries:
            request = entry.request
            if request is None or not request.is_rooted:
                continue
            if is_hybrid and request.prefilled_step in (None, self.assembler.step):
                self._residency.setdefault(request, Residency(request)).add(entry)
            if entry.start is None:
                continue
            end = entry.start + entry.blocks * entry.block_size
            if entry.cause == "cold" and counts:
                self._count_cold(request, entry.time, end - entry.tokens, end)
            elif entry.start <= request.known < end and entry.recomputed:
                request.known = end  # a cache had them, if no request did
        for request in news.prefilled:
            if request.is_rooted and not request.decodes:
                self._diagnose(request)
        for request in news.ended:
            self._unseen_tokens.pop(request, 0)
            self._residency.pop(request, None)
            if request.conversation >= 0:
                self._history.add_reply(request)
        for request in news.started:
            self._unrooted += request.counts and not request.is_rooted

    def finish(self) -> None:
        """The input is over. Decide the findings that were waiting for later requests."""
        for finding in self._doubts.settle(self._history.memory.generation + 1):
            self._count(finding)

    def conclude(self, cold_tokens: int, *, has_prompt_lengths: bool) -> Diagnosis:
        """The diagnosis at the end. `cold_tokens` are all that the accountant counted as cold."""
        self.finish()
        counted = self._cold
        rest = max(0, cold_tokens - sum(counted.values()))
        is_whole = self._has_tokens and has_prompt_lengths and not self._unrooted
        cold: dict[str, int | None] = {
            "generated": counted["generated"] or (0 if has_prompt_lengths else None),
            "new_content": rest if is_whole else None,
            "evicted_elsewhere": counted["evicted_elsewhere"],
            **{reason: counted[reason] if self._has_tokens else None for reason in REASONS},
            "unexplained": 0 if is_whole else rest,
        }
        notes = []
        if not self._has_tokens and rest:
            notes.append(USE_TOKENS)
        if self._unrooted:
            notes.append(
                f"{self._unrooted:,} requests were not diagnosed, because the recording does "
                "not show how their prompts start."
            )
        if max(self._history.memory.generation, self.assembler.known.memory.generation) > 1:
            notes.append(
                "Each prompt was compared only with the latest ones. Raise --history for more."
            )
        if "hashing" in self._breaks.reasons:
            notes.append(f"Some engines give the same tokens different hashes. {HASHING_BLINDS}")
        has_breaks = self._has_tokens or bool(self._breaks.reasons)
        breaks = self._breaks.top() if has_breaks else None
        return Diagnosis(cold, breaks, notes)

    def _diagnose(self, request: Request) -> None:
        unseen_tokens = self._unseen_tokens.pop(request, 0)
        residency = self._residency.pop(request, None)
        unretained = residency.unretained() if residency else None
        if not (self._has_tokens or unretained or not request.reads_cache):
            return
        text = request.content()[: len(request.text)]
        found = nearest(request, text, self._history)
        finding = diagnose(request, found, unretained) if found else None
        _inherit(request, found)
        if text:
            start = found.ends[0] if found and found.continues else request.known
            self._history.add_prompt(request, text, start)
        self._doubts.observe(request, found)
        generation = self._history.memory.generation
        if finding is not None and request.counts:
            finding.cold_tokens = unseen_tokens
            self._grouping.name(finding, is_lone=self._doubts.is_lone(request))
            self._doubts.add(finding, generation)
            if not finding.doubtful:
                self._count(finding)
        for finding in self._doubts.settle(generation - 1):
            self._count(finding)

    def _count(self, finding: Finding) -> None:
        self._breaks.add(finding)
        seen, cold = finding.seen_tokens, finding.cold_tokens
        for cause in finding.causes:
            tokens = min(max(0, cause.lost_tokens - seen), cold)
            self._name_cold(finding.request.seen_at, cause.reason, tokens)
            seen = max(0, seen - cause.lost_tokens)
            cold -= tokens
        if self._on_finding is not None:
            self._on_finding(finding)

    def _count_cold(self, request: Request, time: float, start: int, end: int) -> None:
        generated = request.generated_within(start, end) if request.admission else 0
        seen = max(0, min(request.known, request.prompt_tokens, end) - start)
        self._name_cold(time, "generated", generated)
        self._name_cold(time, "evicted_elsewhere", seen)
        if start < request.prompt_tokens:
            self._unseen_tokens[request] += end - start - generated - seen

    def _name_cold(self, time: float, kind: str, tokens: int) -> None:
        self._cold[kind] += tokens
        if tokens and self.timeline is not None:
            self.timeline.name_cold(time, kind, tokens)


def _inherit(request: Request, found: Comparison | None) -> None:
    """Put the request into the conversation and the app of the one that it follows."""
    request.conversation = request.app = request.number
    if found is None or found.earlier.conversation < 0:
        return
    if found.continues:
        request.conversation = found.earlier.conversation
        request.replies = found.replies()
    has_a_field_first = bool(found.edits) and not found.starts_with_long_edit
    if found.continues or found.shared >= LEAD or has_a_field_first:
        request.app = found.earlier.app
