"""A fix of the prompts, as a change: the workload as it would be without some breaks.

For each broken prompt, the diagnosis names the earlier request that the prompt could have hit, and
how far. Once fixed, the prompt starts with those blocks of the earlier request. Every other request
keeps what it shared.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import msgspec

from ..._requests.blocks import PrefixTree, Stretch, TreePosition
from ..._requests.request import Request
from ..._requests.workload import Setup, Workload
from ..diagnosis.alignment import Edit
from ..diagnosis.apps import Owner, PromptApp
from ..diagnosis.breaks import FoundBreak
from ..diagnosis.comparison import FIELD
from ..diagnosis.findings import Cause, Finding
from .changes import Change

MOST_FIXES = 5
AUDIENCES = ("tag", "session", "model")
_LISTED_TRAFFIC = 8
_LONGEST_FIELD = 64
_LONGEST_CLOCK = 8
_LEAST_SHARE = 1 / 3  # of a retrieval app's conversations, for a fault
_MOST_SHARE_OF_A_USER = 1 / 8  # of all requests
_MOST_LIFETIME_OF_A_USER = 1 / 3  # as a share of all requests
_LEAST_USERS = 3

# No change gains the first two kinds. What a window or Mamba group keeps is left to the flags.
_WITHOUT_A_FIX = ("adapter", "speculation", "not_retained")
# The fix of these kinds is a setting of the engine.
_ENGINE_KINDS = ("below_one_block", "hashing")
# These kinds break no hashes, so there is nothing to replay.
_NOT_REPLAYED = ("below_one_block", "skipped_cache")
# A replay of these kinds is only a bound, since the advice is not to send all old text again.
_BOUNDED = ("trimmed_history",)
# These kinds are not fixed by moving text, so each gets a line of its own.
_APART = (*_ENGINE_KINDS, *_NOT_REPLAYED, *_BOUNDED, "salt")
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


_Line = tuple[Owner | None, str | None]  # an app, and a kind of break that has a line of its own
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


class Traffic(msgspec.Struct):
    """Some of the requests that a fix concerns. `by` is "tag", "session" or "model"."""

    by: str
    key: str
    requests: int
    lost_tokens: int


class Audience(NamedTuple):
    """Whose requests a fix concerns.

    Attributes:
        requests: how many requests have one of the breaks.
        keys: for each of `AUDIENCES`, how many different keys those requests have.
        traffic: for each of `AUDIENCES`, the keys that lose most.
    """

    requests: int
    keys: dict[str, int]
    traffic: list[Traffic]


@dataclass(frozen=True)
class PromptFix(Change):
    """Fix the breaks of one app."""

    breaks: tuple[FoundBreak, ...]  # in the order of the prompt
    prompts: BrokenPrompts = field(compare=False)
    apps: Mapping[int, Owner] = field(compare=False)  # by the requests' numbers
    owners: frozenset[Owner | None] = frozenset()  # the apps whose lesser breaks are fixed too

    @classmethod
    def for_breaks(
        cls, breaks: list[FoundBreak], prompts: BrokenPrompts, apps: Mapping[int, Owner]
    ) -> "list[PromptFix]":
        """One fix for each app, of all its breaks. The costliest fix comes first.

        A break that takes another kind of fix has its own, with any breaks that it needs. A break
        joins only the costliest such fix.

        Args:
            breaks: the costliest first.
            prompts: the prompts that have any break.
            apps: the app of each request.
        """
        by_id = {found.id: found for found in breaks if found.kind not in _WITHOUT_A_FIX}
        by_line: defaultdict[_Line, list[FoundBreak]] = defaultdict(list)
        for found in by_id.values():
            by_line[found.owner, found.kind if found.kind in _APART else None].append(found)
        lines = list(_joined_lines(by_line, _possible_users(apps)))
        lines.sort(key=lambda line: -sum(found.most_tokens for found in line[0]))
        fixes = []
        taken: set[int] = set()
        for own_breaks, owners in lines:
            ids = [found.id for found in own_breaks]
            for break_id in ids:  # the list grows during the loop
                needs = by_id[break_id].needs
                ids += [needed for needed in needs if needed in by_id and needed not in ids]
            in_order = sorted(map(by_id.__getitem__, ids), key=lambda one: (one.token or 0, one.id))
            if taken.isdisjoint(ids):
                taken.update(ids)
                fixes.append(cls(tuple(in_order), prompts, apps, owners))
        return fixes[:MOST_FIXES]

    @property
    def kind(self) -> str:
        return "engine" if all(found.kind in _ENGINE_KINDS for found in self.breaks) else "prompt"

    @property
    def can_be_replayed(self) -> bool:
        """False if only the diagnosis can give a bound for the gain."""
        return not any(found.kind in _NOT_REPLAYED for found in self.breaks)

    @property
    def replay_is_a_bound(self) -> bool:
        """Whether the replay gains more than a user could."""
        return any(found.kind in _BOUNDED for found in self.breaks)

    def concerns(self, workload: Workload) -> bool:
        """Whether any request of the workload has one of the breaks."""
        numbers = (request.number for request in workload.requests if request.counts)
        prompts = filter(None, map(self.prompts.get, numbers))
        return any(map(self._own_effects, prompts))

    def lost_tokens(self, requests: Iterable[Request]) -> int:
        """What the breaks cost these requests, by the diagnosis."""
        prompts = filter(None, (self.prompts.get(request.number) for request in requests))
        return sum(map(self._lost_by, prompts))

    def all_lost_tokens(self, model: str | None) -> float:
        """What the breaks cost one model's requests in the whole input, by the diagnosis."""
        by_model: Counter[str | None] = Counter()  # of the latest prompts, which are kept
        for prompt in self.prompts.values():
            by_model[prompt.model] += self._lost_by(prompt)
        share = by_model[model] / max(1, by_model.total())
        return share * sum(found.lost_tokens for found in self.breaks)

    def audience(self) -> Audience:
        """Whose requests have one of the breaks."""
        prompts = [
            prompt
            for prompt in self.prompts.values()
            if prompt.weight and self._own_effects(prompt)
        ]
        kept_requests = sum(prompt.weight for prompt in prompts)
        audience = Audience(max(kept_requests, *(found.requests for found in self.breaks)), {}, [])
        for by in AUDIENCES:
            requests: Counter[str] = Counter()
            lost_tokens: Counter[str] = Counter()
            for prompt in prompts:
                if (key := getattr(prompt, by)) is not None:
                    requests[key] += prompt.weight
                    lost_tokens[key] += prompt.weight * self._lost_by(prompt)
            audience.keys[by] = len(requests)
            for key, tokens in lost_tokens.most_common(_LISTED_TRAFFIC):
                audience.traffic.append(Traffic(by, key, requests[key], tokens))
        return audience

    def changed_requests(self, workload: Workload) -> Workload:
        effects = {}
        for request in workload.requests:
            if prompt := self.prompts.get(request.number):
                # Fixing a cause gains nothing while an earlier cause stands.
                is_of_owner = self.apps.get(request.number) in self.owners
                for effect in prompt.effects:
                    is_included = is_of_owner and effect.kind not in (*_APART, *_WITHOUT_A_FIX)
                    if not (is_included or effect.break_id in self._ids):
                        break
                    effects[request.number] = effect
        builder = _FixedWorkload(workload, self._common_tokens(effects))
        for request in workload.requests:
            app = self.apps.get(request.number)
            if effect_of_fix := effects.get(request.number):
                builder.add(request, app, self.prompts[request.number].earlier, effect_of_fix)
            else:
                builder.add(request, app)
        return builder.finish()

    def _common_tokens(self, effects: Mapping[int, FixEffect]) -> dict[Owner | None, int]:
        """For each app, how many tokens its conversations start with alike once they are fixed."""
        shared_tokens = defaultdict(list)
        for number, effect in effects.items():
            if number in self.apps and not self.prompts[number].is_next_turn:
                shared_tokens[self.apps[number]].append(effect.shared_tokens)
        return {app: min(tokens) for app, tokens in shared_tokens.items()}

    def _lost_by(self, prompt: BrokenPrompt) -> int:
        effects = self._own_effects(prompt) if prompt.weight else ()
        return sum(effect.lost_tokens for effect in effects)

    def _own_effects(self, prompt: BrokenPrompt) -> list[FixEffect]:
        return [effect for effect in prompt.effects if effect.break_id in self._ids]

    @cached_property
    def _ids(self) -> set[int]:
        return {found.id for found in self.breaks}


def _possible_users(apps: Mapping[int, Owner]) -> set[Owner]:
    """The apps that are too small, too short-lived or too little seen to be real apps for sure."""
    positions: defaultdict[Owner, list[int]] = defaultdict(list)
    for position, app in enumerate(apps.values()):
        positions[app].append(position)
    users = set()
    for app, own in positions.items():
        is_small = len(own) < _MOST_SHARE_OF_A_USER * len(apps)
        is_short_lived = own[-1] - own[0] < _MOST_LIFETIME_OF_A_USER * len(apps)
        is_unseen = isinstance(app, PromptApp) and not app.opening
        if is_small or is_short_lived or is_unseen:
            users.add(app)
    return users


def _joined_lines(
    by_line: Mapping[_Line, list[FoundBreak]], possible_users: set[Owner]
) -> Iterator[tuple[list[FoundBreak], frozenset[Owner | None]]]:
    """Each line's breaks and apps. What look like untagged apps may be the users of one app.

    After a late join, the text that those users share may never have been seen. So all users of
    one model share a line.
    """
    lines = [line for line in by_line if not _is_by_chance(line[0], by_line[line])]

    def place_of(line: _Line) -> Hashable:
        costliest = by_line[line][0]
        return _family_of(line[0]), costliest.kind, (costliest.token or 0) // FIELD

    lines_at = Counter(map(place_of, lines))
    kinds_of = {line: {found.kind for found in by_line[line]} for line in lines}
    of_users = {line for line in lines if line[0] in possible_users}
    users_with = Counter(kind for line in of_users for kind in kinds_of[line])
    joined: defaultdict[Hashable, list[_Line]] = defaultdict(list)
    for line in lines:
        owner, kind = line
        has_relatives = (_family_of(owner), kind) in by_line or lines_at[place_of(line)] > 1
        users_alike = max(users_with[own_kind] for own_kind in kinds_of[line])
        is_one_of_many = line in of_users and users_alike >= _LEAST_USERS
        if owner is not None and owner.tag is None and (has_relatives or is_one_of_many):
            joined[owner.model, kind, "users"].append(line)
        else:
            joined[line].append(line)
    for group in joined.values():
        owners = frozenset(owner for owner, kind in group if kind is None)
        yield [found for line in group for found in by_line[line]], owners


def _family_of(owner: Owner | None) -> Owner | None:
    return owner.family if isinstance(owner, PromptApp) else owner


def _is_by_chance(owner: Owner | None, breaks: list[FoundBreak]) -> bool:
    """Whether only a few prompts of a retrieval app have had the same passage."""
    if owner is None or not owner.retrieves:
        return False
    return sum(found.requests for found in breaks) < _LEAST_SHARE * owner.totals.conversations


@dataclass(frozen=True)
class FixWith(Change):
    """A prompt fix and a change of setup that gain only together."""

    fix: PromptFix
    setup_change: Change

    @property
    def kind(self) -> str:
        return self.fix.kind

    def changed_setup(self, setup: Setup) -> Setup:
        return self.setup_change.changed_setup(setup)

    def changed_requests(self, workload: Workload) -> Workload:
        return self.fix.changed_requests(workload)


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


class _FixedWorkload:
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
