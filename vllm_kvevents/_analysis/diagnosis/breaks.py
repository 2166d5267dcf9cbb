"""Where a recording's prompts break, added up. `report --json` prints these structs."""

import heapq
from dataclasses import dataclass

import msgspec

from ..._requests.request import Request
from .reasons import Finding

TOP_BREAKS = 10
_KEPT = 10_000
_HAVE_A_PLACE = ("edited", "reordered")


class Break(msgspec.Struct):
    """Requests that missed for one reason, and for a changed prompt, at one token.

    Attributes:
        reason: as in `explain`.
        token: the first that differs, for `edited` and `reordered`.
        requests: how many.
        matched_tokens: how many tokens match again after the difference, on average.
        lost_tokens: how many more tokens could have hit, in all.
        request_id: the latest of them, to give to `explain`.
    """

    reason: str
    token: int | None
    requests: int
    matched_tokens: int
    lost_tokens: int
    request_id: str


class Diagnosis(msgspec.Struct):
    """Why prompts missed.

    Attributes:
        cold: the cold tokens by kind, which add up to all of them. None stands for "unknown",
            and those tokens are then under `unexplained`.
        breaks: the places that cost most, or None without tokens to compare.
        notes: what the diagnosis could not see.
    """

    cold: dict[str, int | None]
    breaks: list[Break] | None
    notes: list[str]


@dataclass(slots=True)
class _Sum:
    requests: int = 0
    matched_tokens: int = 0
    lost_tokens: int = 0
    request_id: str = ""


class Breaks:
    """Keeps at least the costliest `_KEPT` places."""

    def __init__(self) -> None:
        self.reasons: set[str] = set()
        self._sums: dict[tuple[str, int | None], _Sum] = {}

    def add(self, request: Request, finding: Finding) -> None:
        """Count a diagnosis."""
        self.reasons.add(finding.reason)
        if len(self._sums) >= 2 * _KEPT:
            self._sums = dict(self._costliest(_KEPT))
        token = finding.token if finding.reason in _HAVE_A_PLACE else None
        total = self._sums.setdefault((finding.reason, token), _Sum())
        total.requests += 1
        total.matched_tokens += sum(run.length for run in finding.runs)
        total.lost_tokens += finding.lost_tokens
        total.request_id = request.request_id

    def top(self) -> list[Break]:
        """The costliest first."""
        return [
            Break(
                reason,
                token,
                total.requests,
                total.matched_tokens // total.requests,
                total.lost_tokens,
                total.request_id,
            )
            for (reason, token), total in self._costliest(TOP_BREAKS)
        ]

    def _costliest(self, count: int) -> list[tuple[tuple[str, int | None], _Sum]]:
        return heapq.nlargest(count, self._sums.items(), key=lambda item: item[1].lost_tokens)
