"""The causes of all requests, added up by break. `report --json` prints these structs."""

import heapq
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from ..._requests.request import Request
from .findings import Cause, Finding
from .places import Detokenize, place_of

TOP_BREAKS = 10
_KEPT = 500


class Break(msgspec.Struct):
    """Requests that missed for one cause, which one change would mend.

    Attributes:
        reason: as in `explain`.
        token: the earliest at which any of them has it, for `edited` and `reordered`.
        requests: how many.
        matched_tokens: how many tokens match again after it, on average.
        lost_tokens: how many fewer tokens would be computed, once it and `needs` are mended.
        request_id: the latest of them, to give to `explain`.
        id: its name within this diagnosis.
        kind: which fault it is.
        fix: what usually mends it.
        alone_tokens: the part of `lost_tokens` that mending it alone would gain.
        needs: the ids of the breaks that stand before most of that. They gain only together.
        edit: for `edited`, most often `replaced`, `inserted` or `removed`.
        group: for `not_retained`, the index of the KV cache group.
        where: with a tokenizer, the message or the tool that `token` is in.
    """

    reason: str
    token: int | None
    requests: int
    matched_tokens: int
    lost_tokens: int
    request_id: str
    id: int
    kind: str
    fix: str
    alone_tokens: int
    needs: list[int]
    edit: str | None
    group: int | None
    where: str | None


class Diagnosis(msgspec.Struct):
    """Why prompts missed.

    Attributes:
        cold: the cold tokens by kind, which add up to all of them. None stands for "unknown",
            and those tokens are then under `unexplained`.
        breaks: those that cost most, and any that they need. None without tokens to compare.
        notes: what the diagnosis could not see.
    """

    cold: dict[str, int | None]
    breaks: list[Break] | None
    notes: list[str]


@dataclass(slots=True)
class _Sum:
    first: Cause  # the one at the earliest token
    request: Request | None  # which had that. It is kept only to be detokenized
    requests: int = 0
    matched_tokens: int = 0
    lost_tokens: int = 0
    alone_tokens: int = 0
    request_id: str = ""
    changes: Counter[str | None] = field(default_factory=Counter)
    behind: Counter[int] = field(default_factory=Counter)  # its lost tokens behind each other break


class Breaks:
    """Keeps at least the costliest `_KEPT` breaks."""

    def __init__(self, detokenize: Detokenize | None) -> None:
        self._detokenize = detokenize
        self.reasons: set[str] = set()
        self._sums: dict[int, _Sum] = {}

    def add(self, finding: Finding) -> None:
        """Count a finding whose causes are named."""
        if len(self._sums) >= 2 * _KEPT:
            self._sums = {each: self._sums[each] for each in self._costliest(_KEPT)}
        request = finding.request
        example = request if self._detokenize else None
        ahead: set[int] = set()
        for cause in finding.causes:
            self.reasons.add(cause.reason)
            total = self._sums.get(cause.break_id)
            if total is None:
                total = self._sums[cause.break_id] = _Sum(cause, example)
            elif cause.edit and total.first.edit and cause.edit.start < total.first.edit.start:
                total.first, total.request = cause, example
            total.requests += cause.break_id not in ahead
            ahead.add(cause.break_id)
            total.matched_tokens += cause.matched_tokens
            total.lost_tokens += cause.lost_tokens
            total.request_id = request.request_id
            total.changes[cause.change] += 1
            if len(ahead) == 1:
                total.alone_tokens += cause.lost_tokens
            for other in ahead - {cause.break_id} if len(ahead) <= TOP_BREAKS else ():
                total.behind[other] += cause.lost_tokens

    def top(self) -> list[Break]:
        """The costliest first."""
        ids = self._costliest(TOP_BREAKS)
        needed = {other for each in ids for other in self._needs(each)}.difference(ids)
        ids += sorted(needed, key=lambda each: -self._sums[each].lost_tokens)
        return [self._break(each, ids) for each in ids]

    def _costliest(self, most: int) -> list[int]:
        return heapq.nlargest(most, self._sums, key=lambda each: self._sums[each].lost_tokens)

    def _needs(self, break_id: int) -> list[int]:
        total = self._sums[break_id]
        least = max(1, total.lost_tokens / 2)
        return [each for each, lost in total.behind.items() if lost >= least and each in self._sums]

    def _break(self, break_id: int, listed: list[int]) -> Break:
        total = self._sums[break_id]
        cause = total.first
        edit = cause.edit
        where = None
        if edit and total.request and self._detokenize:
            where = place_of(total.request, edit.start, self._detokenize)
        return Break(
            reason=cause.reason,
            token=edit.start if edit and cause.kind != "media" else None,
            requests=total.requests,
            matched_tokens=total.matched_tokens // total.requests,
            lost_tokens=total.lost_tokens,
            request_id=total.request_id,
            id=break_id,
            kind=cause.kind,
            fix=cause.fix,
            alone_tokens=total.alone_tokens,
            needs=[each for each in self._needs(break_id) if each in listed],
            edit=total.changes.most_common(1)[0][0],
            group=cause.unretained.group if cause.unretained else None,
            where=where,
        )
