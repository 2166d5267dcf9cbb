"""What kept one prompt from a longer hit, and what fixing each cause would gain."""

from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

from msgspec.structs import replace

from ..._cache.hit_rules import hit_on_prefix
from ..._cache.layout import Layout, plain_layout
from ..._requests.request import Request
from ..._requests.token_text import common_run
from .alignment import SOLID, Edit
from .comparison import FIELD, LEAD, Comparison, Lineage
from .edit_kinds import LONG_FIELD, change_of, kind_of
from .kinds import REASON_OF_KIND
from .overlap import TextOverlap
from .retention import Unretained, forgets_replies

_MIN_SHARED = 16


@dataclass(slots=True)
class Cause:
    """One thing that stands between a prompt and a longer hit.

    Attributes:
        kind: a key of `REASON_OF_KIND`.
        lost_tokens: how many fewer tokens would be computed, once the earlier causes in the
            prompt are fixed too.
        shared_tokens: how many of the prompt's first tokens the earlier request stands for, once
            this cause is fixed.
        earlier_tokens: how many tokens of the earlier request, reply included, those are.
        edit: the first place where the tokens differ for this cause, if they do.
        change: `replaced`, `inserted` or `removed`, if the reason is `edited`.
        matched_tokens: how many tokens match again, up to the next cause.
        unretained: for `not_retained`, the group and the advice.
        shares_all: the fix puts all shared text first, which takes this cause and all before it.
        moved_tokens: for a dropped tail, what that fix saves beyond `lost_tokens`.
        unshown_tokens: how many more tokens likely match, after the prompt's last full block.
        break_id: the break that the cause belongs to.
    """

    kind: str
    lost_tokens: int
    shared_tokens: int
    earlier_tokens: int
    edit: Edit | None = None
    change: str | None = None
    matched_tokens: int = 0
    unretained: Unretained | None = None
    shares_all: bool = False
    moved_tokens: int = 0
    unshown_tokens: int = 0
    break_id: int = -1

    @property
    def reason(self) -> str:
        """The coarser kind that `explain` and `report` give."""
        return REASON_OF_KIND[self.kind]


@dataclass(slots=True)
class Finding:
    """Why one request missed.

    Attributes:
        request: the request that missed.
        earlier: the request whose blocks it could have hit.
        causes: in the order of the prompt. A fix gains nothing while an earlier cause stands.
        token: the index of the first token that differs, or None if none does.
        seen_tokens: how many of the first lost tokens are not cold, since a cache had them.
        cold_tokens: how many of the prompt's tokens no cache has had.
        lineage: the request's conversation and app.
        is_next_turn: the request is in the same conversation as the earlier request.
        is_between_apps: what stands before the shared text may be an app's own system prompt.
    """

    request: Request
    earlier: Request
    causes: list[Cause]
    token: int | None
    seen_tokens: int = 0
    cold_tokens: int = 0
    lineage: Lineage = field(default_factory=Lineage)
    is_next_turn: bool = False
    is_between_apps: bool = False

    @property
    def lost_tokens(self) -> int:
        """What fixing all of its causes would gain."""
        return sum(cause.lost_tokens for cause in self.causes)

    def drop_idle_causes(self) -> None:
        """Drop the last causes, for as long as they gain nothing."""
        while self.causes and self.causes[-1].lost_tokens <= 0:
            self.causes.pop()


def diagnose(prompt: Request, found: Comparison, unretained: Unretained | None) -> Finding | None:
    """What one pair of requests shows for certain.

    None if the miss was new content, or is explained by an eviction or by the routing.
    """
    layout = _layout_of(prompt)
    known = prompt.known_tokens
    if not prompt.reads_cache and known:
        return _finding(prompt, found, [Cause("skipped_cache", known, known, known)])

    hit = prompt.hit_tokens or 0
    # A group that lacks its state at an edit has that state at the earlier prompt's end.
    is_to_the_end = found.is_copy or (found.continues and found.edits)
    start = hit if unretained and is_to_the_end else known
    causes = _other_keys(prompt, found, layout)
    reached = start + sum(cause.lost_tokens for cause in causes)
    causes += _edit_causes(prompt, found, layout, reached)
    findings = [_finding(prompt, found, causes, known - start)]
    if unretained is not None:
        end = unretained.tokens
        cause = Cause("not_retained", end - hit, end, end, unretained=unretained)
        findings.append(_finding(prompt, found, [cause], end - hit))
    if cause_of_rule := _short_of_a_block(prompt, found.shared, layout):
        findings.append(_finding(prompt, found, [cause_of_rule]))
    best = max(filter(None, findings), key=lambda finding: finding.lost_tokens, default=None)
    if best and best.causes[0].kind == "not_retained" and start >= best.causes[0].shared_tokens:
        best.causes += causes  # the edits lie behind the state that was not kept
        best.drop_idle_causes()
    return best


def sure_edits(found: Comparison) -> list[Edit]:
    """The first edits, up to one that may only be what sets two apps or two tasks apart."""

    def is_sure(edit: Edit) -> bool:
        if edit.size <= FIELD or found.continues or edit.is_reordering:
            return True
        if found.earlier.count_media(edit.earlier_start, edit.earlier_end):
            return True
        if found.may_be_two_tasks and found.earlier.known_tokens > edit.earlier_start + FIELD:
            return False  # other requests had that text too, so the text may belong to a task
        is_another_task = change_of(edit) == "replaced" or edit.start < LEAD
        return found.is_copy and not (edit.size > LONG_FIELD and is_another_task)

    return list(takewhile(is_sure, found.edits))


def with_shared_text_first(
    prompt: Request, overlap: TextOverlap, tokens: int, kind: str, unretained: Unretained | None
) -> Finding | None:
    """The finding for a prompt that a fix would let share `tokens` with the overlap's request.

    The edits that one pair shows for certain stay causes of their own, unless the fix of this
    `kind` is also theirs.
    """
    found = overlap.found
    finding = diagnose(prompt, found, unretained)
    causes = finding.causes if finding else []
    if found.is_copy:  # every group has kept its state at the earlier prompt's end
        causes = [cause for cause in causes if cause.kind != "not_retained"]
    if kind != "changing_text":
        causes = list(takewhile(partial(_outlasts, kind), causes))
    seen_tokens = finding.seen_tokens if finding else 0
    reached = prompt.known_tokens - seen_tokens + sum(cause.lost_tokens for cause in causes)
    lost_tokens = hit_on_prefix(_layout_of(prompt), prompt.prompt_tokens, tokens) - reached
    earlier_tokens = len(found.earlier.all_text()) if overlap.is_next_turn else tokens
    if causes and causes[-1].kind == "dropped_tail":  # which is the documented name of this move
        causes[-1].shared_tokens, causes[-1].earlier_tokens = tokens, earlier_tokens
        causes[-1].shares_all, causes[-1].moved_tokens = True, max(0, lost_tokens)
        return finding
    done = max([found.shared, *(cause.shared_tokens for cause in causes)])
    edit = _first_edit_after(done, overlap)
    cause = Cause(kind, max(0, lost_tokens), tokens, earlier_tokens, edit, change_of(edit))
    cause.matched_tokens, cause.shares_all = max(0, tokens - done), True
    return _finding(prompt, found, [*causes, cause], seen_tokens)


def _outlasts(kind: str, cause: Cause) -> bool:
    """Whether a cause needs a fix of its own, besides the fix of this kind."""
    if cause.edit is None or cause.kind == "media":
        return True
    is_a_field = cause.kind == "changing_text" and cause.edit.size <= FIELD
    return is_a_field or (kind == "moved_text" and cause.kind in ("changing_text", "dropped_tail"))


def _first_edit_after(position: int, overlap: TextOverlap) -> Edit:
    found = overlap.found
    if edit := next((edit for edit in found.edits if edit.start >= position), None):
        return edit
    start, earlier_start = found.ends
    end, last = next((run for run in overlap.moved if run[0] >= start), (start, start))
    return Edit(start, end, earlier_start, earlier_start + end - start, last - end)


def _layout_of(prompt: Request) -> Layout:
    return (prompt.engine and prompt.engine.layout) or plain_layout(prompt.block_size)


def _finding(
    prompt: Request, found: Comparison, causes: list[Cause], seen_tokens: int = 0
) -> Finding | None:
    if not any(cause.lost_tokens > 0 for cause in causes):
        return None
    token = found.shared if found.differs else None
    if causes[0].kind == "media":  # two images may have the same placeholders
        ours, theirs = prompt.text, found.earlier.text
        same = found.shared + common_run(ours, found.shared, theirs, found.shared)
        token = same if same < min(len(ours), len(theirs)) else None
    finding = Finding(prompt, found.earlier, causes, token, seen_tokens)
    finding.drop_idle_causes()
    return finding


def _other_keys(prompt: Request, found: Comparison, layout: Layout) -> list[Cause]:
    """The two requests have the same tokens, and yet not the same hashes."""
    earlier = found.earlier
    size = max(prompt.block_size, earlier.block_size)
    usable = found.shared - layout.lookahead
    lost = max(0, usable - usable % size - prompt.known_tokens)
    first_lost = prompt.known_tokens // prompt.block_size + 1
    if prompt.adapter != earlier.adapter:
        kind = "adapter"
    elif prompt.salt != earlier.salt and not (prompt.hidden_tokens or earlier.hidden_tokens):
        kind = "salt"
    elif lost >= size and prompt.chain.at(first_lost) != earlier.chain.at(first_lost):
        kind = "hashing"
    else:
        return []
    return [Cause(kind, lost, found.shared, found.shared)]


def _edit_causes(prompt: Request, found: Comparison, layout: Layout, reached: int) -> list[Cause]:
    """A cause for each edit, or for several in a row of one kind. `reached` is the hit so far."""
    causes: list[Cause] = []
    earlier = found.earlier
    unfixable = 0  # new tokens, which would be computed wherever they stood
    for edit in sure_edits(found):
        kind = kind_of(edit, prompt, found)
        if kind is None:
            # A sentence that two turns have in common may cut the start off that one large trim.
            if causes and causes[-1].matched_tokens < 2 * SOLID:
                causes.pop()
            break
        new = edit.added
        if kind == "changing_text":  # a field can be held constant, and longer text only moved
            new = edit.end - edit.start if edit.size > FIELD else 0
        if kind != "changed_reply":
            unfixable += max(0, min(new, edit.end - prompt.known_tokens))
        end, earlier_end = edit.end + edit.matched, edit.earlier_end + edit.matched
        length = earlier_end + prompt.prompt_tokens - end  # of the prompt once it is fixed
        hit = end - earlier_end + hit_on_prefix(layout, length, earlier_end) - unfixable
        lost = max(0, hit - reached)
        reached += lost
        cause = Cause(kind, lost, end, earlier_end, edit, None, edit.same + edit.matched)
        cause.change = change_of(edit) if cause.reason == "edited" else None
        if edit is found.edits[-1]:
            cause.unshown_tokens = found.unshown_match(prompt)
        if causes and causes[-1].kind == kind != "changing_text":
            _extend(causes[-1], cause)
        else:
            causes.append(cause)
    if causes and causes[-1].earlier_tokens > earlier.prompt_tokens:
        causes += _forgotten_reply(causes[-1], prompt, earlier, layout)
    return causes


def _forgotten_reply(last: Cause, prompt: Request, earlier: Request, layout: Layout) -> list[Cause]:
    """Move the gain on the reply to a cause of its own, if the engine would not have kept it."""
    unretained = forgets_replies(prompt.engine)
    if unretained is None:
        return []
    unit = layout.hit_unit
    of_reply = (last.earlier_tokens // unit - earlier.prompt_tokens // unit) * unit
    lost = min(of_reply, last.lost_tokens)
    last.lost_tokens -= lost
    ends = last.shared_tokens, last.earlier_tokens
    return [Cause("not_retained", lost, *ends, unretained=unretained)]


def _extend(cause: Cause, further: Cause) -> None:
    cause.lost_tokens += further.lost_tokens
    cause.matched_tokens += further.matched_tokens
    cause.shared_tokens = further.shared_tokens
    cause.earlier_tokens = further.earlier_tokens


def _short_of_a_block(prompt: Request, shared: int, layout: Layout) -> Cause | None:
    """The two requests share more than was hit, and the engine's own rule forbids the rest."""
    if not prompt.known_tokens and _MIN_SHARED <= shared < layout.hit_unit:
        return Cause("below_one_block", shared, shared, shared)
    if not layout.lookahead and not any(group.held_back for group in layout.groups):
        return None
    possible = hit_on_prefix(layout, prompt.prompt_tokens, shared)
    without_speculation = replace(plain_layout(layout.hit_unit), computed_tail=layout.computed_tail)
    held_back = hit_on_prefix(without_speculation, prompt.prompt_tokens, shared) - possible
    is_the_cause = held_back > 0 and prompt.hit_tokens == possible
    return Cause("speculation", held_back, shared, shared) if is_the_cause else None
