"""Tells a long difference that is a fault from one that only sets two apps or two tasks apart.

One pair of prompts cannot show which it is, so such a finding waits for later requests.
"""

from collections import Counter, deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from ..._requests.bounded import Notes
from ..._requests.request import Request
from .findings import Cause, Finding

_MIN_REQUESTS = 3


@dataclass(slots=True)
class _Fork:
    """A prefix after which conversations go their own ways."""

    requests: int
    support: Counter[int]  # for each break, those of them that have it


@dataclass(slots=True)
class _Doubt:
    finding: Finding
    fork: _Fork
    generation: int


class Doubts:
    """A doubtful cause counts if most requests that fork there have it, each in its own way."""

    def __init__(self) -> None:
        self._forks: Notes[Hashable, _Fork] = Notes()
        self._waiting: deque[_Doubt] = deque()
        self._by_conversation: dict[int, _Doubt] = {}

    def add(self, request: Request, finding: Finding | None, generation: int) -> bool:
        """Take each diagnosed request. True if its finding now waits here."""
        self._withdraw_if_shared(request)
        doubtful = _doubtful(finding) if finding else []
        is_first_turn = request.conversation == request.number
        if not (doubtful or is_first_turn):
            return False
        place = request.model, request.chain.at(request.known // (request.block_size or 1))
        fork = self._forks.get(place) or _Fork(0, Counter())
        self._forks.put(place, fork)
        fork.requests += is_first_turn
        if finding is None or not doubtful:
            return False
        fork.support.update({cause.break_id for cause in doubtful})
        self._waiting.append(_Doubt(finding, fork, generation))
        self._by_conversation[request.conversation] = self._waiting[-1]
        return True

    def settle(self, generation: int) -> Iterator[Finding]:
        """Decide those from before that generation. Yields each with the causes that stand."""
        while self._waiting and self._waiting[0].generation < generation:
            doubt = self._waiting.popleft()
            finding = doubt.finding
            self._by_conversation.pop(finding.request.conversation, None)
            for cause in _doubtful(finding):
                support = doubt.fork.support[cause.break_id]
                if support < _MIN_REQUESTS or 2 * support < doubt.fork.requests:
                    _cut(finding, cause)
                    break
            yield finding

    def _withdraw_if_shared(self, request: Request) -> None:
        """Text that others go on to share is an app's own, and no field that changes."""
        holder = request.holder
        doubt = self._by_conversation.get(holder.conversation) if holder else None
        if holder is None or doubt is None:
            return
        is_another_task = (
            request.conversation != holder.conversation
            and request.known + request.block_size <= len(doubt.finding.request.text)
        )
        for cause in _doubtful(doubt.finding):
            is_shared = cause.edit is not None and cause.edit.end <= request.known
            if is_shared and (is_another_task or cause.is_system_prompt):
                doubt.fork.support[cause.break_id] -= 1
                _cut(doubt.finding, cause)
                return


def _doubtful(finding: Finding) -> list[Cause]:
    return [cause for cause in finding.causes if cause.is_doubtful]


def _cut(finding: Finding, first: Cause) -> None:
    """Drop that cause, those behind it, and those before it that gain nothing without it."""
    causes = finding.causes
    del causes[causes.index(first) :]
    while causes and not causes[-1].lost_tokens:
        causes.pop()
