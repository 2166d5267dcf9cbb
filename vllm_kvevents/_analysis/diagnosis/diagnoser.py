"""Diagnoses each request once its prompt is whole, and adds up what the cold tokens were."""

from collections import defaultdict
from collections.abc import Sequence

from ..._requests.assembler import Assembler, News
from ..._requests.request import Request
from ..accounting.entries import Entry
from ..accounting.summary import HASHING_BLINDS
from .breaks import Breaks, Diagnosis
from .history import History
from .reasons import REASONS, Finding, diagnose

USE_TOKENS = "Record with --tokens to learn where prompts diverge, and from which request."
_LEAST_HISTORY = 8192


class Diagnoser:
    """Not thread-safe.

    Args:
        history: how many blocks to remember.
        has_tokens: whether the stores have their tokens.

    Attributes:
        assembler: gives the requests what a diagnosis needs. The news must come from it.
        findings: those of the last update. None where nothing is wrong with the prompt.
    """

    def __init__(self, history: int, *, has_tokens: bool) -> None:
        history = max(history, _LEAST_HISTORY)
        self.assembler = Assembler(history, has_tokens=has_tokens)
        self.findings: dict[Request, Finding | None] = {}
        self._has_tokens = has_tokens
        self._history = History(history)
        self._breaks = Breaks()
        self._cold: defaultdict[str, int] = defaultdict(int)
        # Of each prompt that is not yet whole.
        self._unseen_tokens: defaultdict[Request, int] = defaultdict(int)
        self._unrooted = 0

    def add(self, entries: Sequence[Entry], news: News, counts: bool = True) -> None:
        """Take what one update gave. Unless it `counts`, it is only remembered."""
        self.findings = {}
        for entry in entries:
            request = entry.request
            if request is None or entry.start is None or not request.is_rooted:
                continue
            end = entry.start + entry.blocks * entry.block_size
            if entry.cause == "cold" and counts:
                self._count_cold(request, end - entry.tokens, end)
            elif entry.start <= request.known < end and entry.recomputed:
                request.known = end  # a cache had them, if no request did
        for request in news.prefilled:
            unseen_tokens = self._unseen_tokens.pop(request, 0)
            if request.is_rooted and not request.decodes:
                self._diagnose(request, unseen_tokens)
        for request in news.ended:
            self._unseen_tokens.pop(request, 0)
        for request in news.started:
            self._unrooted += request.counts and not request.is_rooted

    def conclude(self, cold_tokens: int, *, has_prompt_lengths: bool) -> Diagnosis:
        """The diagnosis so far. `cold_tokens` are all that the accountant has counted as cold."""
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
        return Diagnosis(cold, self._breaks.top() if has_breaks else None, notes)

    def _diagnose(self, request: Request, unseen_tokens: int) -> None:
        if request.counts:
            can_tell = self._has_tokens or not request.reads_cache
            finding = diagnose(request, self._history) if can_tell else None
            self.findings[request] = finding
            if finding is not None:
                self._cold[finding.reason] += min(finding.lost_tokens, unseen_tokens)
                self._breaks.add(request, finding)
        if request.text:
            self._history.add(request)

    def _count_cold(self, request: Request, start: int, end: int) -> None:
        generated = request.generated_within(start, end) if request.admission else 0
        seen = max(0, min(request.known, request.prompt_tokens, end) - start)
        self._cold["generated"] += generated
        self._cold["evicted_elsewhere"] += seen
        if start < request.prompt_tokens:
            self._unseen_tokens[request] += end - start - generated - seen
