"""Names an edit's kind, by where the edit lies in the conversation and by what the edit does."""

from collections.abc import Sequence
from itertools import pairwise

from ..._requests.request import Request
from .alignment import SOLID, Edit
from .comparison import FIELD, MANY_EDITS, TEMPLATE, Comparison

LONG_FIELD = 64  # a change of up to so many tokens may still be an id
_PIECE = 16  # an edit adds or removes text if it changes the length by this much, and by half
_LARGE_STEP = 3  # replies that a trim has to drop at once


def kind_of(edit: Edit, prompt: Request, found: Comparison) -> str | None:
    """A kind of break. None for a trim in one large step, which is as good as trimming gets."""
    earlier = found.earlier
    start, end = edit.earlier_start, edit.earlier_end
    replies = found.earlier_replies()
    slack = 2 * TEMPLATE  # boilerplate at an edit's ends lets the edit slide
    if found.continues and _is_of_replies(edit, replies):
        return "changed_reply"
    if edit.is_reordering:
        return "reordered"
    if _is_of_media(edit, prompt, earlier):
        return "media"
    if found.continues and start < earlier.prompt_tokens <= end + slack and _is_removal(edit):
        is_last_message = len(replies) < 2 or start >= replies[-2][1]
        if is_last_message:
            return "dropped_tail"
    if not found.continues or _is_in_changing_text(edit, found):
        return "changing_text"
    is_history = len(replies) > 1 and start >= replies[0][0] - TEMPLATE
    is_history |= len(found.edits) >= MANY_EDITS and edit is not found.edits[0]
    turns = sum(start <= first < end for first, _ in replies)
    is_a_stub = edit.added <= FIELD and edit.dropped > LONG_FIELD
    if not (is_history or turns or is_a_stub) and min(edit.added, edit.dropped) >= TEMPLATE:
        return "changing_text"  # of any length
    if _is_removal(edit) or (is_history and edit.dropped >= edit.added + TEMPLATE // 2):
        kept_tokens = found.matched - found.shared
        is_large_step = turns >= _LARGE_STEP and edit.dropped >= kept_tokens
        # Overlapping chunks of a text keep a little of the last prompt, and none of its reply.
        is_next_chunk = edit.dropped >= 2 * kept_tokens and found.ends[1] <= earlier.prompt_tokens
        return None if is_large_step or (is_next_chunk and not edit.added) else "trimmed_history"
    if change_of(edit) == "inserted" and edit.added >= TEMPLATE // 2:
        return "added_text"
    return "rewritten_history" if is_history else "changing_text"


def _is_of_replies(edit: Edit, replies: Sequence[tuple[int, int]]) -> bool:
    """Whether the edit starts in a reply, and drops no more than the replies that it touches."""
    start, end = edit.earlier_start, edit.earlier_end
    for (first, last), (next_first, _) in pairwise(replies):
        # Of a reply that the input lacks, only the start is known. A message follows it.
        if first == last and abs(start - first) <= TEMPLATE and end <= next_first - 2 * TEMPLATE:
            return True
    touched = [(first, last) for first, last in replies if start < last and first <= end + TEMPLATE]
    if not edit.same:  # otherwise the edit may join the edits of several replies
        del touched[1:]
    if not touched or start < touched[0][0] - TEMPLATE or end > touched[-1][1] + 2 * TEMPLATE:
        return False
    generated = sum(last - first for first, last in touched)
    return generated >= max(TEMPLATE, edit.dropped - TEMPLATE // 2)


def _is_in_changing_text(edit: Edit, found: Comparison) -> bool:
    """Text before the history that keeps a passage by chance looks added to, and also trimmed."""
    if not found.is_before_replies(edit):
        return False
    long_edits = (other for other in found.edits if other.size > LONG_FIELD)
    changes = {change_of(other) for other in long_edits if found.is_before_replies(other)}
    return len(changes) > 1


def _is_removal(edit: Edit) -> bool:
    return edit.dropped >= max(2 * edit.added, edit.added + _PIECE)


def change_of(edit: Edit) -> str:
    """`removed`, `inserted` or `replaced`. A long text that gives way to a stub is removed."""
    if not edit.added or _is_removal(edit):
        return "removed"
    if not edit.dropped or edit.added >= max(2 * edit.dropped, edit.dropped + _PIECE):
        return "inserted"
    return "replaced"


def _is_of_media(edit: Edit, prompt: Request, earlier: Request) -> bool:
    """Whether one image stands in another's place, and little else has changed."""
    if not (prompt.media and earlier.media):
        return False
    ours = prompt.count_media(edit.start, edit.end)
    theirs = earlier.count_media(edit.earlier_start, edit.earlier_end)
    return ours > 0 and theirs > 0 and edit.added - ours <= LONG_FIELD + SOLID
