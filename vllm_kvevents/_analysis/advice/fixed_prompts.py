"""The requests as they would be without some breaks.

For each broken prompt, the diagnosis names the earlier request that the prompt could have hit, and
how far. Once fixed, the prompt starts with those blocks of the earlier request. Every other request
keeps what it shared.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

import msgspec

from ..._requests.blocks import PrefixTree, Stretch, TreePosition
from ..._requests.request import Request
from ..._requests.workload import Workload
from ..diagnosis.alignment import Edit
from ..diagnosis.apps import Owner
from ..diagnosis.comparison import FIELD
from ..diagnosis.findings import Cause, Finding

_LONGEST_FIELD = 64
_LONGEST_CLOCK = 8
# The fix of these kinds is to send the earlier text again, as it is for a field that changes.
_RESENT = ("changed_reply", "dropped_tail", "rewritten_history")


class FixEffect(NamedTuple):
    """What fixing one cause of a finding, and the causes before it, does to the prompt.

    Attributes:
        break_id: the break that the cause belongs to.
        kind: the kind of that break.
        lost_tokens: the tokens that the cause costs.
        shared_tokens: how many of the earlier request's tokens the fixed prompt starts with.
        inserted_tokens: by how many tokens the fix makes the prompt longer.
        inserted_at: the position in the prompt at which the fix inserts those tokens.
    """

    break_id: int
    kind: str
    lost_tokens: int
    shared_tokens: int
    inserted_tokens: int
    inserted_at: int


class BrokenPrompt(msgspec.Struct, gc=False):
    """What a fix needs of a finding. This holds no tokens, so one is kept for every finding.

    Attributes:
        earlier: the number of the request that the prompt could have hit.
        effects: one for each cause, in the order of the prompt.
        tag: the request's tag.
        session: the request's session.
        model: the request's model.
        is_next_turn: the earlier request is of the same conversation.
        weight: how many requests the request stands for. 0 if the request does not count.
    """

    earlier: int
    effects: list[FixEffect]
    tag: str | None
    session: str | None
    model: str | None
    is_next_turn: bool
    weight: int


BrokenPrompts = Mapping[int, BrokenPrompt]  # by the requests' numbers


def broken_prompt_of(finding: Finding) -> BrokenPrompt:
    """The part of a finding that a fix needs."""
    request = finding.request
    effects: list[FixEffect] = []
    shift = 0  # by how much the earlier request is ahead of the prompt
    unshared_tokens = inserted_tokens = inserted_at = 0
    moved_field_tokens = 0  # which the diagnosis has taken to be held constant
    for cause in finding.causes:
        edit = cause.edit
        if cause.shares_all:
            # A next turn keeps all of the last one, and computes only what is new.
            grown_tokens = cause.earlier_tokens - cause.shared_tokens
            shared_tokens = cause.earlier_tokens - moved_field_tokens
            effect = (cause.lost_tokens, shared_tokens, grown_tokens, cause.earlier_tokens)
            effects.append(FixEffect(cause.break_id, cause.kind, *effect))
            continue
        further_shift = cause.earlier_tokens - cause.shared_tokens - shift
        shift += further_shift
        if edit is not None:
            if _is_resent(cause, edit, finding):
                inserted_tokens += further_shift
            elif finding.is_next_turn and cause.kind != "trimmed_history":
                inserted_tokens += max(0, edit.dropped)  # the old text stays, and the new follows
            else:  # each prompt has its own text after the shared text
                unshared_tokens += max(0, edit.dropped, further_shift)
                moved_field_tokens += min(edit.added, edit.dropped) if edit.size <= FIELD else 0
            if inserted_tokens:
                inserted_at = edit.end
        if cause.kind != "not_retained":  # the replay decides what is kept
            shared_tokens = cause.earlier_tokens - unshared_tokens
            if unshared_tokens:  # moving the text brings the prompt's last tokens into full blocks
                shared_tokens += cause.unshown_tokens
            effects.append(
                FixEffect(
                    cause.break_id,
                    cause.kind,
                    cause.lost_tokens,
                    shared_tokens,
                    inserted_tokens,
                    inserted_at,
                )
            )
    earlier = finding.earlier.number
    return BrokenPrompt(
        earlier,
        effects,
        request.tag,
        request.session,
        request.model,
        finding.is_next_turn,
        request.weight if request.counts else 0,
    )


def _is_resent(cause: Cause, edit: Edit, finding: Finding) -> bool:
    """Between conversations, all but a clock is each user's own, and can only be moved."""
    longest = _LONGEST_FIELD if finding.is_next_turn else _LONGEST_CLOCK
    keeps_its_length = edit.size <= longest and edit.added == edit.dropped
    is_a_field = keeps_its_length or (edit.size <= FIELD and finding.is_next_turn)
    return cause.kind in _RESENT or (cause.kind == "changing_text" and is_a_field)


class _Fixed(NamedTuple):
    """Where a request's blocks lie once the fix is made.

    Attributes:
        end: the end of the blocks in the new tree.
        inserted_tokens: by how many tokens the prompt has grown.
        inserted_at: the position in the old prompt from which on that holds.
        shown_tokens: the tokens of the request's full blocks before the fix. No event has the rest.
    """

    end: TreePosition
    inserted_tokens: int = 0
    inserted_at: int = 0
    shown_tokens: int = 0


class FixedWorkload:
    """Builds a new tree, in which each request starts with a part of one earlier request.

    Args:
        workload: the requests as they are today.
        common_tokens: by app, how many tokens all conversations will start with alike.
    """

    def __init__(self, workload: Workload, common_tokens: Mapping[Owner | None, int]) -> None:
        self._common_tokens = common_tokens
        self._latest_of_app: dict[Owner | None, _Fixed] = {}
        self._old = workload
        self._tree = PrefixTree()
        self._requests: list[Request] = []
        self._by_number: dict[int, _Fixed] = {}
        # For each branch of the old tree: each depth that a request reached first, and the request.
        self._pioneers: defaultdict[int, list[tuple[int, _Fixed]]] = defaultdict(list)

    def add(
        self,
        request: Request,
        app: Owner | None,
        earlier_number: int = -1,
        effect: FixEffect | None = None,
    ) -> None:
        """Add the next request. With an effect, the request can hit the one with that number."""
        size = self._old.block_size
        path = self._old.tree.path(request.end)
        earlier, shared_tokens = self._shared_today(request, path)
        inserted_tokens = inserted_at = 0
        slack = size // 2  # a fork lies anywhere in its block, which matters once the block moves
        shares_more = effect and effect.shared_tokens - effect.inserted_tokens >= shared_tokens
        if effect and shares_more and earlier_number in self._by_number:
            earlier = self._by_number[earlier_number]
            shared_tokens = effect.shared_tokens
            inserted_tokens, inserted_at = effect.inserted_tokens, effect.inserted_at
            slack = 0
        # The request that this one shares most with may be older than the workload.
        common_tokens = self._common_tokens.get(app, 0)
        has_common_text = effect is not None or request.known_tokens + size > common_tokens
        if has_common_text and shared_tokens + size <= common_tokens and app in self._latest_of_app:
            earlier, shared_tokens, slack = self._latest_of_app[app], common_tokens, 0
        is_next_turn = shared_tokens >= earlier.shown_tokens
        if earlier.inserted_tokens and (is_next_turn or shared_tokens >= earlier.inserted_at):
            inserted_tokens += earlier.inserted_tokens
            inserted_at = max(inserted_at, earlier.inserted_at)
            if is_next_turn:
                shared_tokens = earlier.end[1] * size
            else:
                shared_tokens += earlier.inserted_tokens + slack
        changed = self._placed(request, inserted_tokens, earlier.end, max(0, shared_tokens) // size)
        self._requests.append(changed)
        fixed = _Fixed(changed.end, inserted_tokens, inserted_at, request.end[1] * size)
        self._by_number[request.number] = fixed
        if has_common_text:
            self._latest_of_app[app] = fixed
        for branch, _, end in path:
            pioneers = self._pioneers[branch]
            if not pioneers or pioneers[-1][0] < end:
                pioneers.append((end, fixed))

    def finish(self) -> Workload:
        """The workload of all requests that were added."""
        old = self._old
        inserted_tokens = sum(
            new.prompt_tokens - request.prompt_tokens
            for new, request in zip(self._requests, old.requests, strict=True)
            if request.counts and request.reads_cache
        )
        workload = replace(
            old,
            tree=self._tree,
            requests=self._requests,
            prompt_tokens=old.prompt_tokens + inserted_tokens,
            observed_hit_tokens=None,
        )
        workload.straighten()
        return workload

    def _shared_today(self, request: Request, path: list[Stretch]) -> tuple[_Fixed, int]:
        """The earlier request that shares the most blocks without a fix, and the shared tokens."""
        earlier = _Fixed(self._old.tree.cut(request.end, 0))
        depth = 0
        for branch, _, end in path:
            if pioneers := self._pioneers.get(branch):
                depth = min(end, pioneers[-1][0])
                _, earlier = pioneers[bisect_left(pioneers, depth, key=itemgetter(0))]
        return earlier, depth * self._old.block_size

    def _placed(
        self, request: Request, inserted_tokens: int, earlier_end: TreePosition, shared_blocks: int
    ) -> Request:
        """A copy that is longer by the inserted tokens, and starts with the shared blocks."""
        size = self._old.block_size
        tokens = max(1, request.prompt_tokens + inserted_tokens)
        more_blocks = max(-request.prompt_end[1], tokens // size - request.prompt_tokens // size)
        prompt_blocks = request.prompt_end[1] + more_blocks
        reply_blocks = request.end[1] - request.prompt_end[1]
        if inserted_tokens and reply_blocks:
            # The request keeps its operations, so a reply that filled a block must still fill one.
            reply_blocks = max(1, (tokens + request.sampled_tokens - 1) // size - prompt_blocks)
        blocks = prompt_blocks + reply_blocks
        shared_end = self._tree.cut(earlier_end, min(blocks, shared_blocks))
        end = self._tree.grow(shared_end, blocks - shared_end[1])
        hittable_blocks = max(0, request.hittable_blocks + more_blocks)
        return msgspec.structs.replace(
            request,
            prompt_end=self._tree.cut(end, prompt_blocks),
            end=end,
            prompt_tokens=tokens,
            hittable_blocks=hittable_blocks if request.reads_cache else 0,
            shared_tail=0 if inserted_tokens else request.shared_tail,
        )
