"""Tells a long difference that is a fault from one that only sets two apps or two tasks apart.

One pair of prompts cannot show which it is, so such a finding waits for later requests. It counts
if most of its app's conversations have it, each with text of its own.
"""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ..._requests.bounded import Latest
from ..._requests.request import Request
from .comparison import FIELD, Comparison, Lineage
from .findings import Cause, Finding

_MIN_REQUESTS = 3
_NEW_APPS = -1  # stands for the app of the prompts that start like no other


class _WaitingFinding(NamedTuple):
    finding: Finding
    generation: int


class Doubts:
    """The findings that have a doubtful cause."""

    def __init__(self) -> None:
        self._first_turns: Latest[int, int] = Latest()  # of each app
        self._support: Latest[int, int] = Latest()  # for each break
        self._waiting: deque[_WaitingFinding] = deque()
        self._by_conversation: dict[int, Finding] = {}

    def observe(self, request: Request, lineage: Lineage, found: Comparison | None) -> None:
        """Take each request, with or without a finding."""
        if lineage.conversation == request.order:
            _count(self._first_turns, _app_of(request, lineage), 1)
        if found is not None and found.lineage.conversation in self._by_conversation:
            self._withdraw_if_shared(self._by_conversation[found.lineage.conversation], found)

    def is_lone(self, lineage: Lineage) -> bool:
        """Whether no other conversation of the app has started so far."""
        return lineage.app not in self._first_turns

    def add(self, finding: Finding, generation: int) -> None:
        """Take each finding. A doubtful one waits, as long as the history has that generation."""
        conversation = finding.lineage.conversation
        if conversation == finding.request.order:  # as all doubtful ones are
            for break_id in {cause.break_id for cause in finding.causes}:
                _count(self._support, break_id, 1)
        if finding.doubtful:
            self._waiting.append(_WaitingFinding(finding, generation))
            self._by_conversation[conversation] = finding

    def settle(self, generation: int) -> Iterator[Finding]:
        """Decide those from before that generation. Yields each that has a cause left."""
        while self._waiting and self._waiting[0].generation < generation:
            finding = self._waiting.popleft().finding
            self._by_conversation.pop(finding.lineage.conversation, None)
            causes = finding.causes
            while rejected := [each for each in finding.doubtful if self._is_rare(each, finding)]:
                index = causes.index(rejected[-1])
                # Text that two requests share by chance may lie before the text that all share.
                if any(each.is_doubtful for each in causes[index + 1 :]):
                    del causes[index]
                else:
                    finding.cut(index)
            if causes:
                yield finding

    def _is_rare(self, cause: Cause, finding: Finding) -> bool:
        support = self._support.get(cause.break_id, 0)
        first_turns = self._first_turns.get(_app_of(finding.request, finding.lineage), 0)
        return support < _MIN_REQUESTS or 2 * support < first_turns

    def _withdraw_if_shared(self, finding: Finding, found: Comparison) -> None:
        """Text that others go on to share is an app's own, and no field that changes."""
        long_edits = (each for each in found.edits if each.size + each.same > FIELD)
        alike = next((edit.earlier_start for edit in long_edits), found.ends[1])
        is_another_task = not found.continues and alike < len(finding.request.text)
        for cause in finding.doubtful:
            is_shared = cause.edit is not None and cause.edit.end <= alike
            if is_shared and (is_another_task or cause.is_system_prompt):
                _count(self._support, cause.break_id, -1)
                if cause.is_system_prompt or cause is finding.doubtful[-1]:
                    finding.cut(finding.causes.index(cause))
                else:
                    finding.causes.remove(cause)
                return


def _app_of(request: Request, lineage: Lineage) -> int:
    return _NEW_APPS if lineage.app == request.order else lineage.app


def _count(counts: Latest[int, int], key: int, more: int) -> None:
    counts.put(key, counts.get(key, 0) + more)
