"""Finds the earlier request that a prompt follows, and how the two differ."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from ..._requests.request import Request
from ..._requests.token_text import common_run
from .alignment import SEED, SOLID, Edit, edits_after
from .history import LONG, SHORT, History, probes

# Between conversations, an edit counts only if enough matches after it. Less may be boilerplate.
_SHORT_MATCH = 32  # if that is a quarter of the prompt
_MEDIUM_MATCH = 64  # if that is a quarter of what was not known
_LONG_MATCH = 128
# About as many tokens as a chat template puts between two messages.
TEMPLATE = 8
FIELD = 24  # a change of up to so many tokens, such as a time or a name, makes no other app
LEAD = 32  # prompts that share less have no system prompt in common, and are of two apps
MANY_EDITS = 8  # so many are spread over a history, and are not fields of a system prompt
_EDIT_PENALTY = 8  # of two requests that match as much, the one with fewer edits is nearer
_SESSION_BONUS = 64
_MAX_CANDIDATES = 16
_MAX_REPLIES = 256

_number = attrgetter("number")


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

    @property
    def added(self) -> int:
        """How many tokens before its last match only the prompt has."""
        return sum(edit.added for edit in self.edits)

    @property
    def has_long_edit(self) -> bool:
        """Whether more than a field has changed anywhere."""
        return any(edit.size > FIELD for edit in self.edits)

    @property
    def starts_with_long_edit(self) -> bool:
        """Whether more than a field has changed at the first edit."""
        return bool(self.edits) and self.edits[0].size > FIELD

    def covers(self, start: int, end: int) -> bool:
        """Whether the earlier request has those tokens of the prompt, but for short fields."""
        for edit in self.edits:
            if edit.start < end and start < edit.end and edit.end - edit.start > FIELD:
                return False
        return end <= self.ends[0]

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
    search = _Search(prompt, text, history)
    holder = prompt.holder if prompt.holder and prompt.holder.could_share_with(prompt) else None
    for likely in (history.last_of_session(prompt), holder and history.last_turn(holder)):
        found = likely and search.compare(likely)
        if found and found.is_sure and not found.edits:
            return found
    for likely in filter(None, (holder, history.last_with_keys(prompt))):
        search.compare(likely)

    with_short_pieces = []
    for end in probes(prompt.known, len(text)):
        if search.lacks(end - LONG, end):
            long, short = history.with_pieces(prompt, text, end)
            search.compare_owners(long, end)
            with_short_pieces += [(short, end)] if short and not long else []
    best = search.best
    if not (best and best.is_sure and best.added <= FIELD):
        for short, end in with_short_pieces:
            if search.lacks(end - SHORT, end):
                search.compare_owners(short, end)
        best = search.best
    if best and best.has_long_edit and not (best.continues or best.is_copy):
        # Among many requests, one has the same documents by chance. The latest shows what is fixed.
        latest = search.compare(history.last_first_turn(best.earlier))
        if latest and latest.has_long_edit and not latest.continues:
            return latest
    return best


class _Search:
    """The comparisons of one prompt, and the best of them."""

    def __init__(self, prompt: Request, text: str, history: History) -> None:
        self.best: Comparison | None = None
        self._prompt = prompt
        self._text = text
        self._history = history
        self._compared: dict[Request, Comparison | None] = {prompt: None}

    def compare(self, earlier: Request) -> Comparison | None:
        if earlier not in self._compared:
            self._compared[earlier] = _compare(self._prompt, self._text, earlier)
            self.best = _best(self._prompt, list(filter(None, self._compared.values())))
        return self._compared[earlier]

    def lacks(self, start: int, end: int) -> bool:
        """Whether it is worth looking for another request that has those tokens."""
        best = self.best
        is_covered = best and best.covers(start, end) and not _has_other_keys(self._prompt, best)
        return not is_covered and len(self._compared) <= _MAX_CANDIDATES

    def compare_owners(self, owners: list[Request], end: int) -> None:
        """Compare the latest of the requests that have a piece at `end`, or its last turn."""
        if not owners:
            return
        # A short question at the end may be all that tells one request from the others.
        last = owners[-1:] if end == len(self._text) else []
        for owner in (max(owners, key=_number), *last):
            found = self.compare(self._history.last_turn(owner))
            if not (found and found.continues):
                self.compare(owner)


def _best(prompt: Request, comparisons: list[Comparison]) -> Comparison | None:
    if len(comparisons) < 2:
        return comparisons[0] if comparisons else None

    def nearness(each: Comparison) -> tuple[int, ...]:
        earlier = each.earlier
        score = each.matched - _EDIT_PENALTY * (len(each.edits) + 4 * _has_other_keys(prompt, each))
        end, earlier_end = each.ends
        if earlier_end == len(earlier.text):  # its last tokens filled no block, but may match
            score += min(earlier.prompt_tokens - earlier_end, len(prompt.text) - end)
        if prompt.session is not None and prompt.session == earlier.session:
            score += _SESSION_BONUS
        length_gap = 0 if each.continues else abs(earlier.prompt_tokens - prompt.prompt_tokens)
        return score, -length_gap, each.shared, earlier.number

    turns = [each for each in comparisons if each.continues]
    if turns:
        turn = max(turns, key=lambda each: (-len(each.edits), nearness(each)))
        comparisons = [each for each in comparisons if not _is_elsewhere(each, turn)]
    return max(comparisons, key=nearness)


def _has_other_keys(prompt: Request, found: Comparison) -> bool:
    return found.earlier.salt != prompt.salt or found.earlier.adapter != prompt.adapter


def _is_elsewhere(other: Comparison, turn: Comparison) -> bool:
    """Another conversation may have had the same tool result. But it differs before that."""
    if other.earlier.conversation == turn.earlier.conversation:
        return False
    edits = [edit for edit in other.edits if edit.start < turn.ends[0]]
    more = sum(edit.added for edit in edits) - turn.added
    return more > FIELD or (not other.continues and len(edits) > len(turn.edits))


def _compare(prompt: Request, text: str, earlier: Request) -> Comparison | None:
    """None if the two are of two models, or may differ in tokens that are not known."""
    if earlier.model != prompt.model and None not in (earlier.model, prompt.model):
        return None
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
    if _goes_on(found, prompt, len(theirs)):
        is_same_session = prompt.session is not None and prompt.session == earlier.session
        found.is_sure = is_same_session or len(theirs) >= earlier.prompt_tokens
        # Otherwise it may be another app's, whose short question filled no block.
        found.continues = found.is_sure or shared >= LEAD or not found.starts_with_long_edit
    if found.edits and not found.continues:
        while found.edits and not _is_worth_it(found.edits[-1], prompt, found):
            found.edits.pop()
        found.matched = shared + _matched(found.edits)
        end, earlier_end = found.ends
        reaches_an_end = end == len(text) or earlier_end >= min(earlier.prompt_tokens, len(theirs))
        is_as_long = prompt.prompt_tokens - end == earlier.prompt_tokens - earlier_end
        found.is_copy = len(found.edits) == 1 and reaches_an_end and is_as_long
    return found


def _matched(edits: Iterable[Edit]) -> int:
    return sum(edit.same + edit.matched for edit in edits)


def _is_worth_it(edit: Edit, prompt: Request, found: Comparison) -> bool:
    if edit.earlier_end >= found.earlier.prompt_tokens:
        return False  # it quotes the other's reply, as a subagent's task does
    gain = min(edit.same + edit.matched, edit.end + edit.matched - prompt.known)
    length = len(prompt.text)
    unknown = length - max(prompt.known, found.shared)
    return (
        gain >= _LONG_MATCH
        or (gain >= _MEDIUM_MATCH and 4 * gain >= unknown)
        or (gain >= _SHORT_MATCH and 4 * gain >= length)
    )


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
    if not rest or len(theirs) < reply_start + SEED:
        return edits
    if earlier_start >= reply_start - TEMPLATE and start + rest <= len(text):
        same, end = _same_tokens(text, start, theirs[earlier_start:])
        if earlier_start >= reply_start + SEED:  # it has begun as that reply did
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
    same = (Counter(window) & Counter(rest)).total()
    last = window.rfind(rest[-2:])
    return same, start + (last + 2 if last >= 0 else len(rest))


def _goes_on(found: Comparison, prompt: Request, seen_tokens: int) -> bool:
    """Whether the prompt has the earlier one's end, and more. `seen_tokens` of that fill blocks."""
    earlier = found.earlier
    end, earlier_end = found.ends
    is_other_session = prompt.session != earlier.session and prompt.session and earlier.session
    if is_other_session or not found.matched or 2 * found.matched < end:
        return False
    slack = 2 * SOLID * (len(found.edits) >= MANY_EDITS)  # one more may hide the last run
    if earlier_end + slack < min(earlier.prompt_tokens - TEMPLATE // 2, seen_tokens):
        return False
    more = prompt.prompt_tokens - end
    if earlier_end <= earlier.prompt_tokens + TEMPLATE:
        return more >= earlier.prompt_tokens - earlier_end + TEMPLATE
    into_reply = [
        edit for edit in found.edits if edit.earlier_end > earlier.prompt_tokens - TEMPLATE
    ]
    if not into_reply:
        return True
    # It has some of the reply, and no more than the last message has changed before that.
    last_message = earlier.replies[-1][1] if earlier.replies else 0
    if into_reply[0].earlier_start < last_message - 2 * TEMPLATE:
        return False
    # A subagent's task is a part of its parent's reply, and nothing follows it.
    unmatched = earlier.all_replies()[-1][1] - earlier_end
    return more >= min(unmatched, SOLID) + TEMPLATE // 2
