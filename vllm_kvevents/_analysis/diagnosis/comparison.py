"""How a prompt differs from an earlier request, and whether it is that request's next turn."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from ..._requests.request import Request
from ..._requests.token_text import common_run
from .alignment import SEED, SOLID, Edit, count_common, edits_after
from .apps import PromptApp

# Between conversations, an edit counts only if enough matches after it. Less may be boilerplate.
_SHORT_MATCH = 32  # if the match is a quarter of the prompt
_MEDIUM_MATCH = 64  # if the match is a quarter of what was not known
_LONG_MATCH = 128
# About as many tokens as a chat template puts between two messages.
TEMPLATE = 8
FIELD = 24  # a change of up to so many tokens, such as a time or a name, makes no other app
LEAD = 32  # prompts that share less have no system prompt in common, and are of two apps
MANY_EDITS = 8  # this many edits are spread over a history, and are not fields of a system prompt
_MAX_REPLIES = 256

_earlier_start = attrgetter("earlier_start")


class Lineage(NamedTuple):
    """Where the diagnosis has placed a request.

    Attributes:
        conversation: the `order` of the first request of the request's conversation.
        app: the request's app.
        replies: the start and the end of each earlier turn's reply in the request's prompt.
        is_suspect: the request has repeated text that no simple edit explains.
    """

    conversation: int = -1
    app: PromptApp | None = None
    replies: tuple[tuple[int, int], ...] = ()
    is_suspect: bool = False


@dataclass(slots=True)
class Comparison:
    """A prompt, held against an earlier request's prompt and reply.

    Attributes:
        earlier: the earlier request.
        lineage: the earlier request's conversation and app.
        shared: the length of their common prefix.
        differs: whether both have a token after that prefix.
        edits: the edits that are followed by a match.
        matched: how many of the prompt's tokens the earlier request has in all.
        continues: the prompt has the earlier request's end and goes on, as a next turn does.
        is_sure: more shows a next turn than the earlier prompt's last full block does.
        is_copy: apart from one edit, the prompt is the earlier prompt to its end.
        may_be_two_tasks: False once the app's other requests have shown no tasks that put their
            own instructions before shared text.
    """

    earlier: Request
    lineage: Lineage
    shared: int
    differs: bool
    edits: list[Edit]
    matched: int = 0
    continues: bool = False
    is_sure: bool = False
    is_copy: bool = False
    may_be_two_tasks: bool = True

    @property
    def ends(self) -> tuple[int, int]:
        """Where the last match ends, in the prompt and in the earlier request."""
        if not self.edits:
            return self.shared, self.shared
        last = self.edits[-1]
        return last.end + last.matched, last.earlier_end + last.matched

    @property
    def added(self) -> int:
        """How many tokens before the last match are only in the prompt."""
        return sum(edit.added for edit in self.edits)

    @property
    def has_long_edit(self) -> bool:
        """Whether more than a field has changed anywhere."""
        return any(edit.size > FIELD for edit in self.edits)

    @property
    def starts_with_long_edit(self) -> bool:
        """Whether more than a field has changed at the first edit."""
        return bool(self.edits) and self.edits[0].size > FIELD

    def unshown_match(self, prompt: Request) -> int:
        """The prompt's last tokens, if they very likely match although no event has shown them.

        An event shows only full blocks. The match runs to the end of what is shown, and both
        prompts have as many tokens left.
        """
        end, earlier_end = self.ends
        tokens_left = prompt.prompt_tokens - end
        is_cut_off = end == len(prompt.text) or earlier_end == len(self.earlier.all_text())
        is_as_long = tokens_left == self.earlier.prompt_tokens - earlier_end
        return tokens_left if is_cut_off and is_as_long and not self.continues else 0

    def covers(self, start: int, end: int) -> bool:
        """Whether the earlier request has this range of the prompt, apart from short fields."""
        for edit in self.edits:
            if edit.start < end and start < edit.end and edit.end - edit.start > FIELD:
                return False
        return end <= self.ends[0]

    def earlier_replies(self) -> tuple[tuple[int, int], ...]:
        """Where the earlier request has replies: in its prompt, and then its own."""
        return (*self.lineage.replies, self.earlier.reply_range())

    def is_before_replies(self, edit: Edit) -> bool:
        """Whether the edit ends before the conversation's first reply."""
        return edit.earlier_end + TEMPLATE < self.earlier_replies()[0][0]

    def replies(self) -> tuple[tuple[int, int], ...]:
        """Where the prompt has the replies of the conversation's earlier turns."""
        replies = self.earlier_replies()[-_MAX_REPLIES:]
        if not self.edits:
            return replies
        first = self.edits[0].earlier_start
        moved = []
        for start, end in replies:
            if end > first:
                was_empty = start == end
                start, end = self._moved(start), self._moved(end)
                if start == end and not was_empty:
                    continue  # the reply was dropped
            moved.append((start, end))
        return tuple(moved)

    def _moved(self, position: int) -> int:
        """Where a position of the earlier request is in the prompt."""
        index = bisect_left(self.edits, position, key=_earlier_start)
        if not index:
            return position
        edit = self.edits[index - 1]
        return edit.end + max(0, position - edit.earlier_end)


def compare(prompt: Request, text: str, earlier: Request, lineage: Lineage) -> Comparison | None:
    """None if the requests are of two models, or may differ in tokens that are not known."""
    if earlier.model != prompt.model and None not in (earlier.model, prompt.model):
        return None
    hidden = max(prompt.hidden_tokens, earlier.hidden_tokens) if text else prompt.known_tokens
    if hidden:
        last = prompt.chain.at(hidden // prompt.block_size)
        if last is None or last != earlier.chain.at(hidden // prompt.block_size):
            return None
    theirs = earlier.content()
    shared = hidden + common_run(text, hidden, theirs, hidden)
    found = Comparison(earlier, lineage, shared, shared < min(len(text), len(theirs)), [])
    if found.differs:
        edits = edits_after(text, theirs, shared, earlier.prompt_tokens)
        found.edits = _with_reply(edits, shared, text, theirs, earlier.prompt_tokens)
    found.matched = shared + _matched(found.edits)
    if _goes_on(found, prompt, len(theirs)):
        is_same_session = prompt.session is not None and prompt.session == earlier.session
        found.is_sure = is_same_session or len(theirs) >= earlier.prompt_tokens
        # Otherwise the earlier request may be another app's, whose short question filled no block.
        found.continues = found.is_sure or shared >= LEAD or not found.starts_with_long_edit
    if found.edits and not found.continues:
        while found.edits and not _is_last_edit_worth_it(prompt, found):
            found.edits.pop()
        found.matched = shared + _matched(found.edits)
        end, earlier_end = found.ends
        reaches_an_end = end == len(text) or earlier_end >= min(earlier.prompt_tokens, len(theirs))
        is_as_long = prompt.prompt_tokens - end == earlier.prompt_tokens - earlier_end
        found.is_copy = len(found.edits) == 1 and reaches_an_end and is_as_long
    return found


def _matched(edits: Iterable[Edit]) -> int:
    return sum(edit.same + edit.matched for edit in edits)


def _is_last_edit_worth_it(prompt: Request, found: Comparison) -> bool:
    edit = found.edits[-1]
    if edit.earlier_end >= found.earlier.prompt_tokens:
        return False  # the prompt quotes the other's reply, as a subagent's task does
    # One fix sorts all the reorderings in a row.
    reorderings = list(takewhile(attrgetter("is_reordering"), reversed(found.edits)))
    matched = _matched(reorderings or [edit])
    gain = min(matched, edit.end + edit.matched - prompt.known_tokens)
    length = len(prompt.text)
    unknown = length - max(prompt.known_tokens, found.shared)
    return (
        gain >= _LONG_MATCH
        or (gain >= _MEDIUM_MATCH and 4 * gain >= unknown)
        or (gain >= _SHORT_MATCH and 4 * gain >= length)
    )


def _with_reply(
    edits: list[Edit], shared: int, text: str, theirs: str, reply_start: int
) -> list[Edit]:
    """The edits up to the last solid match, and one more if what follows is the reply, changed.

    A reply may be short. A reply that was serialised anew has the same tokens, but in no long run.
    """
    weak = []
    while edits and edits[-1].matched < SOLID and not edits[-1].is_reordering:
        weak.append(edits.pop())
    start = edits[-1].end + edits[-1].matched if edits else shared
    earlier_start = edits[-1].earlier_end + edits[-1].matched if edits else shared
    rest = len(theirs) - earlier_start
    if not rest or len(theirs) < reply_start + SEED:
        return edits
    if earlier_start >= reply_start - TEMPLATE and start + rest <= len(text):
        same, end = _same_tokens(text, start, theirs[earlier_start:])
        if earlier_start >= reply_start + SEED:  # the text has begun as the reply did
            is_alike = rest < SEED or 2 * same >= rest
        else:
            is_alike = rest >= SEED and 3 * same >= 2 * rest
        if is_alike:
            return [
                *edits,
                Edit(start, max(end, start + rest), earlier_start, len(theirs), 0, same),
            ]
    of_reply = [edit for edit in weak if edit.earlier_end >= reply_start - TEMPLATE]
    if of_reply:
        last = of_reply[0]
        edit = Edit(start, last.end, earlier_start, last.earlier_end, last.matched)
        edit.same = _matched(weak[weak.index(last) + 1 :])
        is_at_end = last.earlier_end + last.matched + TEMPLATE >= len(theirs)
        if is_at_end and edit.added <= edit.same + edit.matched:
            return [*edits, edit]
    return edits


def _same_tokens(text: str, start: int, rest: str) -> tuple[int, int]:
    """How many tokens of `rest` come about as soon after `start`, and where the last one ends."""
    window = text[start : start + len(rest) + len(rest) // 3]
    same = count_common(Counter(window), Counter(rest))
    last = window.rfind(rest[-2:])
    return same, start + (last + 2 if last >= 0 else len(rest))


def _goes_on(found: Comparison, prompt: Request, seen_tokens: int) -> bool:
    """Whether the prompt has the earlier request's end, and more. Only `seen_tokens` are known."""
    earlier = found.earlier
    end, earlier_end = found.ends
    is_other_session = prompt.session != earlier.session and prompt.session and earlier.session
    if is_other_session or not found.matched or 2 * found.matched < end:
        return False
    # Among many edits, one more may hide the last run.
    slack = 2 * SOLID if len(found.edits) >= MANY_EDITS else 0
    is_cut_off = end == len(prompt.text) and bool(found.edits)  # by the prompt's last full block
    has_end = earlier_end + slack >= min(earlier.prompt_tokens - TEMPLATE // 2, seen_tokens)
    if not (has_end or is_cut_off):
        return False
    more = prompt.prompt_tokens - end
    if earlier_end <= earlier.prompt_tokens + TEMPLATE:
        return more >= earlier.prompt_tokens - earlier_end + TEMPLATE
    into_reply = [
        edit for edit in found.edits if edit.earlier_end > earlier.prompt_tokens - TEMPLATE
    ]
    if not into_reply:
        return True
    # The prompt has some of the reply. Before the reply, only the last message may have changed.
    replies = found.lineage.replies
    last_message = replies[-1][1] if replies else 0
    if into_reply[0].earlier_start < last_message - 2 * TEMPLATE:
        return False
    # A subagent's task is a part of its parent's reply, and nothing follows it.
    unmatched = earlier.reply_range()[1] - earlier_end
    return more >= min(unmatched, SOLID) + TEMPLATE // 2
