"""Finds the earlier request that a prompt follows, and how the two differ."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ..._requests.request import Request
from ..._requests.token_text import common_run
from .alignment import SEED, SOLID, Edit, edits_after
from .history import History

# Between conversations, an edit counts only if this much matches after it. Less than that may be
# a chat template's boilerplate.
_MIN_MATCH = 32
# It must also be a quarter of what was not known, or be this long.
_LONG_MATCH = 128
# About as many tokens as a chat template puts between two messages.
TEMPLATE = 8
_EDIT_PENALTY = 8  # of two requests that match as much, the one with fewer edits is nearer
_SESSION_BONUS = 64
_MAX_CANDIDATES = 8
_MAX_REPLIES = 256


@dataclass(slots=True)
class Comparison:
    """A prompt, held against an earlier request's prompt and reply.

    Attributes:
        earlier: that request.
        shared: the length of their common prefix.
        differs: whether both have a token after that.
        edits: those that are followed by a match.
        matched: how many of the prompt's tokens the earlier request has in all.
        continues: the prompt has the earlier one's end and goes on, as a conversation's next turn.
        is_sure: more shows that than the end of the earlier prompt's last full block.
        is_copy: apart from one edit, it is the earlier prompt to its end.
    """

    earlier: Request
    shared: int
    differs: bool
    edits: list[Edit]
    matched: int = 0
    continues: bool = False
    is_sure: bool = False
    is_copy: bool = False

    @property
    def ends(self) -> tuple[int, int]:
        """Where the last match ends, in the prompt and in the earlier request."""
        if not self.edits:
            return self.shared, self.shared
        last = self.edits[-1]
        return last.end + last.matched, last.earlier_end + last.matched

    def replies(self) -> tuple[tuple[int, int], ...]:
        """Where the prompt has the replies of the conversation's earlier turns."""
        replies = self.earlier.all_replies()[-_MAX_REPLIES:]
        if not self.edits:
            return replies
        moved = []
        edits = self.edits[::-1]
        shift = 0
        for start, end in replies:
            while edits and edits[-1].earlier_end <= start + TEMPLATE:
                edit = edits.pop()
                shift = edit.end - edit.earlier_end
            if not edits or end <= edits[-1].earlier_start + TEMPLATE:
                moved.append((start + shift, end + shift))
        return tuple(moved)


def nearest(prompt: Request, text: str, history: History) -> Comparison | None:
    """The last turn of the prompt's conversation, or else the request that has most of it."""
    compared: dict[Request, Comparison | None] = {prompt: None}

    def held_against(earlier: Request) -> Comparison | None:
        if earlier not in compared:
            compared[earlier] = _compare(prompt, text, earlier)
        return compared[earlier]

    holder = prompt.holder if prompt.holder and prompt.holder.could_share_with(prompt) else None
    of_session = history.last_of_session(prompt)
    for likely in filter(None, [of_session, holder and history.last_turn(holder)]):
        found = held_against(likely)
        if found and found.is_sure and (likely is of_session or not found.edits):
            return found

    most = 0  # that a turn of its conversation has matched
    like = dict.fromkeys(filter(None, [holder, *history.like(prompt, text)]))
    for request in list(like)[:_MAX_CANDIDATES]:
        for earlier in (history.last_turn(request), request):
            if len(earlier.chain) * earlier.block_size >= most or earlier in compared:
                found = held_against(earlier)
                most = max(most, found.matched) if found and found.continues else most
    return _best(prompt, list(filter(None, compared.values())))


def _best(prompt: Request, comparisons: list[Comparison]) -> Comparison | None:
    if len(comparisons) < 2:
        return comparisons[0] if comparisons else None

    def nearness(each: Comparison) -> tuple[int, ...]:
        earlier = each.earlier
        has_other_keys = (earlier.salt, earlier.adapter) != (prompt.salt, prompt.adapter)
        score = each.matched - _EDIT_PENALTY * (len(each.edits) + 4 * has_other_keys)
        end, earlier_end = each.ends
        if earlier_end == len(earlier.text):  # its last tokens filled no block, but may match
            score += min(earlier.prompt_tokens - earlier_end, len(prompt.text) - end)
        if prompt.session is not None and prompt.session == earlier.session:
            score += _SESSION_BONUS
        length_gap = 0 if each.continues else abs(earlier.prompt_tokens - prompt.prompt_tokens)
        return score, -length_gap, each.shared, earlier.number

    turn = max((each for each in comparisons if each.continues), key=nearness, default=None)
    if turn is not None:
        # Another conversation may have had the same tool result. But it differs before that.
        end = turn.ends[0]
        comparisons = [
            each
            for each in comparisons
            if each is turn or sum(edit.start < end for edit in each.edits) <= len(turn.edits)
        ]
    return max(comparisons, key=nearness)


def _compare(prompt: Request, text: str, earlier: Request) -> Comparison | None:
    """None if the two may differ within tokens that the recording lacks."""
    hidden = max(prompt.hidden, earlier.hidden) if text else prompt.known
    if hidden:
        last = prompt.chain.at(hidden // prompt.block_size)
        if last is None or last != earlier.chain.at(hidden // prompt.block_size):
            return None
    theirs = earlier.content()
    shared = hidden + common_run(text, hidden, theirs, hidden)
    found = Comparison(earlier, shared, shared < min(len(text), len(theirs)), [])
    if found.differs:
        edits = edits_after(text, theirs, shared, earlier.prompt_tokens)
        found.edits = _with_reply(edits, shared, text, theirs, earlier.prompt_tokens)
    found.matched = shared + _matched(found.edits)
    _judge_continuation(found, prompt, len(theirs))
    if not found.continues and found.edits:
        unknown = len(text) - max(prompt.known, shared)
        while found.edits and not _is_worth_it(found.edits[-1], prompt.known, unknown):
            found.edits.pop()
        found.matched = shared + _matched(found.edits)
        end, earlier_end = found.ends
        reaches_an_end = end == len(text) or earlier_end >= len(earlier.text)
        found.is_copy = len(found.edits) == 1 and reaches_an_end
    return found


def _matched(edits: Iterable[Edit]) -> int:
    return sum(edit.same + edit.matched for edit in edits)


def _is_worth_it(edit: Edit, known: int, unknown: int) -> bool:
    gain = min(edit.same + edit.matched, edit.end + edit.matched - known)
    return gain >= _MIN_MATCH and (gain >= _LONG_MATCH or 4 * gain >= unknown)


def _with_reply(
    edits: list[Edit], shared: int, text: str, theirs: str, reply_start: int
) -> list[Edit]:
    """The edits up to the last solid match, and one more if what follows is the reply, changed.

    A reply may be short. One that was serialised anew has the same tokens, but in no long run.
    """
    weak = []
    while edits and edits[-1].matched < SOLID and not edits[-1].is_reordering:
        weak.append(edits.pop())
    start = edits[-1].end + edits[-1].matched if edits else shared
    earlier_start = edits[-1].earlier_end + edits[-1].matched if edits else shared
    rest = len(theirs) - earlier_start
    if rest < SEED or len(theirs) < reply_start + SEED:
        return edits
    if earlier_start >= reply_start - TEMPLATE and start + rest <= len(text):
        window = Counter(text[start : start + rest + rest // 4])
        same = (window & Counter(theirs[earlier_start:])).total()
        if 3 * same >= 2 * rest:
            return [*edits, Edit(start, start + rest, earlier_start, len(theirs), 0, same)]
    of_reply = [edit for edit in weak if edit.earlier_end >= reply_start - TEMPLATE]
    if of_reply:
        last = of_reply[0]
        edit = Edit(start, last.end, earlier_start, last.earlier_end, last.matched)
        edit.same = _matched(weak[weak.index(last) + 1 :])
        is_at_end = last.earlier_end + last.matched + TEMPLATE >= len(theirs)
        if is_at_end and edit.added <= edit.same + edit.matched:
            return [*edits, edit]
    return edits


def _judge_continuation(found: Comparison, prompt: Request, seen_tokens: int) -> None:
    """`seen_tokens` of the earlier request are in full blocks."""
    earlier = found.earlier
    end, earlier_end = found.ends
    is_other_session = prompt.session != earlier.session and prompt.session and earlier.session
    if is_other_session or 2 * found.matched < end or not found.matched:
        return
    goes_on = prompt.prompt_tokens - end
    has_prompt_end = earlier_end >= earlier.prompt_tokens - TEMPLATE // 2
    if has_prompt_end and earlier_end > earlier.prompt_tokens + TEMPLATE:
        unmatched = earlier.all_replies()[-1][1] - earlier_end
        last = found.edits[-1] if found.edits else None
        # A subagent's task is a part of its parent's reply, and nothing follows it.
        is_whole_prompt = last is None or last.earlier_end <= earlier.prompt_tokens
        found.continues = is_whole_prompt or goes_on >= min(unmatched, SOLID) + TEMPLATE // 2
    elif has_prompt_end or earlier_end >= seen_tokens:
        found.continues = goes_on >= earlier.prompt_tokens - earlier_end + TEMPLATE
    is_same_session = prompt.session is not None and prompt.session == earlier.session
    is_seen = has_prompt_end and seen_tokens >= earlier.prompt_tokens
    found.is_sure = found.continues and (is_seen or is_same_session)
