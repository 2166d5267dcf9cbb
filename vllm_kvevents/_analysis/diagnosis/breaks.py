"""The causes of all requests, added up by break."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._requests.request import Request
from .apps import Owner, PromptApp
from .findings import Cause, Finding
from .places import Detokenize, Place, place_of
from .retention import Unretained

TOP_BREAKS = 10
_MOST_BREAKS = 200
_KEPT = 500
_LEAST_ONE_OFFS = 3


@dataclass(frozen=True)
class FoundBreak:
    """Requests that missed for one cause, which one change would fix.

    Attributes:
        id: the break's name within one diagnosis.
        first: the cause at the earliest position of any prompt.
        requests: how many requests have the break.
        matched_tokens: how many tokens match again after the break, on average.
        lost_tokens: how many fewer tokens would be computed, once this break and `needs` are fixed.
        most_tokens: the same with the best fix, which may put text first that is now dropped.
        alone_tokens: the part of `lost_tokens` that fixing this break alone would gain.
        needs: the ids of the breaks that stand before most of the lost tokens.
        request_id: the latest request that has the break.
        change: the most common of the causes' changes.
        place: with a tokenizer, the message or the tool that `first` is in.
        first_seen: when the first request with the break was admitted.
        owner: the app of the latest request with the break.
    """

    id: int
    first: Cause = field(compare=False)
    requests: int
    matched_tokens: int
    lost_tokens: int
    most_tokens: int
    alone_tokens: int
    needs: tuple[int, ...]
    request_id: str
    change: str | None
    place: Place | None
    first_seen: float
    owner: Owner | None = field(compare=False)

    @property
    def kind(self) -> str:
        """The kind of the break's causes."""
        return self.first.kind

    @property
    def token(self) -> int | None:
        """The earliest position at which the tokens of any request differ, if they do."""
        return self.first.edit.start if self.first.edit and self.kind != "media" else None

    @property
    def unretained(self) -> Unretained | None:
        """For a hybrid model's miss, what the engine did not keep."""
        return self.first.unretained


class OneOffs(NamedTuple):
    """Breaks of one request each: what they cost together, and the costliest of them."""

    lost_tokens: int
    cause: Cause
    request_id: str
    request: Request | None  # only with a tokenizer


@dataclass(slots=True)
class _Sum:
    first: Cause  # the cause at the earliest token
    request: Request | None  # of that cause. It is kept only to be detokenized
    first_seen: float
    app: PromptApp | None = None
    requests: int = 0
    matched_tokens: int = 0
    lost_tokens: int = 0
    moved_tokens: int = 0
    alone_tokens: int = 0
    request_id: str = ""
    last_order: int = -1
    requests_between_apps: int = 0
    changes: Counter[str | None] = field(default_factory=Counter)
    behind: Counter[int] = field(default_factory=Counter)  # the lost tokens, by each earlier break


class Breaks:
    """Keeps at least the costliest `_KEPT` breaks."""

    def __init__(self, detokenize: Detokenize | None) -> None:
        self._detokenize = detokenize
        self.reasons: set[str] = set()
        self._sums: dict[int, _Sum] = {}
        self._forgotten_tokens = 0  # of the breaks that there was no room for

    def add(self, finding: Finding) -> None:
        """Count a finding whose causes are named."""
        if len(self._sums) >= 2 * _KEPT:
            kept = {break_id: self._sums.pop(break_id) for break_id in self._costliest(_KEPT)}
            self._forgotten_tokens += sum(total.lost_tokens for total in self._sums.values())
            self._sums = kept
        request = finding.request
        example = request if self._detokenize else None
        ahead: set[int] = set()
        for cause in finding.causes:
            self.reasons.add(cause.reason)
            total = self._sums.get(cause.break_id)
            if total is None:
                total = self._sums[cause.break_id] = _Sum(cause, example, request.seen_at)
            elif cause.edit and total.first.edit and cause.edit.start < total.first.edit.start:
                total.first, total.request = cause, example
            if cause.break_id not in ahead:
                total.requests += request.weight
                if cause.shares_all and finding.is_between_apps:
                    total.requests_between_apps += request.weight
            lost_tokens = request.weight * cause.lost_tokens
            ahead.add(cause.break_id)
            total.matched_tokens += request.weight * cause.matched_tokens
            total.lost_tokens += lost_tokens
            total.first_seen = min(total.first_seen, request.seen_at)
            if request.order > total.last_order:  # some findings are decided late
                total.last_order, total.request_id = request.order, request.request_id
                total.app = finding.lineage.app
            total.moved_tokens += request.weight * cause.moved_tokens
            total.changes[cause.change] += 1
            if len(ahead) == 1:
                total.alone_tokens += lost_tokens
            for other in ahead - {cause.break_id} if len(ahead) <= TOP_BREAKS else ():
                total.behind[other] += lost_tokens

    def top(self) -> list[FoundBreak]:
        """The costliest breaks, and those that they need. The costliest comes first.

        If several apps have the same tools after their own system prompts, that is no app's fault.
        """
        ids = [key for key in self._costliest(_MOST_BREAKS) if not self._is_between_apps(key)]
        del ids[TOP_BREAKS:]
        needed = {other for break_id in ids for other in self._needs(break_id)}.difference(ids)
        ids += sorted(needed, key=self._most_tokens, reverse=True)
        return [self._break(break_id, ids, with_place=True) for break_id in ids]

    def lesser(self, top: list[FoundBreak]) -> list[FoundBreak]:
        """The costliest breaks that `top` lacks, without their places. `check` tries them too."""
        ids = self._costliest(_MOST_BREAKS)
        listed = {found.id for found in top}
        return [self._break(other, ids, with_place=False) for other in ids if other not in listed]

    def one_offs(self, sample: int) -> OneOffs | None:
        """The edits that no other request has. A few are normal, as each release misses once."""
        edits = (total for total in self._sums.values() if total.first.edit)
        sums = [total for total in edits if total.requests <= sample and not _retrieves(total.app)]
        if len(sums) < _LEAST_ONE_OFFS:
            return None
        costliest = max(sums, key=lambda total: total.lost_tokens)
        lost_tokens = self._forgotten_tokens + sum(total.lost_tokens for total in sums)
        return OneOffs(lost_tokens, costliest.first, costliest.request_id, costliest.request)

    def _costliest(self, most: int) -> list[int]:
        return heapq.nlargest(most, self._sums, key=self._most_tokens)

    def _is_between_apps(self, break_id: int) -> bool:
        total = self._sums[break_id]
        return 2 * total.requests_between_apps > total.requests

    def _most_tokens(self, break_id: int) -> int:
        total = self._sums[break_id]
        return total.lost_tokens + total.moved_tokens

    def _needs(self, break_id: int) -> list[int]:
        total = self._sums[break_id]
        least = max(1, total.lost_tokens / 2)
        return [key for key, lost in total.behind.items() if lost >= least and key in self._sums]

    def _break(self, break_id: int, listed: list[int], *, with_place: bool) -> FoundBreak:
        total = self._sums[break_id]
        edit = total.first.edit
        place = None
        if with_place and edit and total.request and self._detokenize:
            place = place_of(total.request, edit.start, self._detokenize)
        return FoundBreak(
            id=break_id,
            first=total.first,
            requests=total.requests,
            matched_tokens=total.matched_tokens // total.requests,
            lost_tokens=total.lost_tokens,
            most_tokens=total.lost_tokens + total.moved_tokens,
            alone_tokens=total.alone_tokens,
            needs=tuple(needed for needed in self._needs(break_id) if needed in listed),
            request_id=total.request_id,
            change=total.changes.most_common(1)[0][0],
            place=place,
            first_seen=total.first_seen,
            owner=total.app and total.app.as_users_see_it(),
        )


def _retrieves(app: PromptApp | None) -> bool:
    """Two prompts of a retrieval app have the same passage by chance."""
    return app is not None and app.as_users_see_it().retrieves
