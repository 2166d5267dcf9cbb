"""Decides for each app whether its repeated text is a fault, and what kind of fault.

One pair of prompts cannot show that. Two apps may have the same tools, and two questions may
retrieve the same passage. So a prompt with repeated text that no simple edit explains is a
suspect, and waits until more of its app's requests have been seen. There are four outcomes:

| the repeated text | the fault |
|---|---|
| is in all of the app's prompts, or always comes with the same other text | It is not first |
| moves to the end of the prompt at each turn | It is not first |
| is a changing selection from a small set, such as the tools | Not all of the set is sent |
| recurs in ever new combinations, as retrieved passages do | None |
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..._requests.request import Request
from .apps import OPENING, Family, Owner, PromptApp
from .comparison import Comparison, Lineage
from .overlap import TextOverlap, missed_ending
from .passages import LEAST_RUN
from .retention import Unretained

_LEAST_REQUESTS = 3
_LEAST_SHARE_OF_TOKENS = 0.015  # of an app's prompts. Less is chance, or a new app's first request
_LEAST_FOREIGN_TOKENS = 2 * LEAST_RUN
_LEAST_SELECTED_TOKENS = 10 * LEAST_RUN  # less may be a few stock sentences
_LEAST_MOVED_TOKENS = 4 * LEAST_RUN  # in a short conversation that opens like no other
_SAMPLE = 200  # of an app's suspects
_COMMON_QUANTILE = 0.2  # text is common if all but this share of an app's conversations have it
_MOST_MIXED_SHARE = 0.08  # of the prompts that share more. Above it, text comes in combinations
_ENOUGH_REQUESTS = 20  # to have seen such combinations, if there are any
_MOST_CONVERSATIONS = 0.4  # in a shorter input, this share of them has to share more
_LEAST_MOVING_SHARE = 0.75  # of the turns that edit their history


class Suspect(NamedTuple):
    """A prompt with repeated text that no simple edit explains.

    Attributes:
        request: the request.
        lineage: its conversation and app.
        owner: whose other requests decide. It is the family if the request opens like no other.
        found: the earlier request that the prompt follows, or is most like in order.
        nearest: the overlap with the earlier request that has most of the prompt.
        latest: for a first turn, the overlap with the app's latest first turn.
        latest_of_kin: the same for the app's kin, if the request opens like no other but them.
        explained_tokens: the first tokens that simple fixes would let the prompt share.
        unretained: for a hybrid model, what the engine had not kept.
        unseen_tokens: the prompt's tokens that no cache has had.
    """

    request: Request
    lineage: Lineage
    owner: Owner
    found: Comparison | None
    nearest: TextOverlap
    latest: TextOverlap
    latest_of_kin: TextOverlap | None
    explained_tokens: int
    unretained: Unretained | None
    unseen_tokens: int

    @property
    def app(self) -> PromptApp:
        """The request's app."""
        assert self.lineage.app is not None
        return self.lineage.app

    def among_kin(self) -> "Suspect | None":
        """The same suspect, as its app's kin would decide it."""
        if self.latest_of_kin is None:
            return None
        return self._replace(owner=self.app.kin, latest=self.latest_of_kin)


class Outcome(Enum):
    """What a suspect's repeated text has turned out to be."""

    NOT_FIRST = auto()
    MOVING = auto()
    SELECTION = auto()
    RECURRING = auto()
    UNEXPLAINED = auto()


class Verdict(NamedTuple):
    """A suspect's outcome. After a fix, it would share `tokens` with the request of `overlap`."""

    suspect: Suspect
    outcome: Outcome
    overlap: TextOverlap
    tokens: int


class _FirstTurn(NamedTuple):
    """The tokens of a suspect that begins a conversation. See `Suspect` and `TextOverlap`."""

    prefix_tokens: int
    explained_tokens: int
    latest_tokens: int
    nearest_tokens: int
    foreign_tokens: int


@dataclass
class _Evidence:
    """What one app's suspects have shown.

    Attributes:
        suspects: how many suspects the app has had.
        first_turns: the latest suspects that begin a conversation.
        all_first_turns: how many requests of the input such suspects stand for.
        simple_faults: the first turns that have a fault, and are no suspects.
        edited_turns: the next turns that changed something before their end.
        moving_turns: the edited turns in which some text moved.
        moved_tokens: the length of that text, over all those turns.
        selections: the suspects that have some text of one request and some of another.
        new_tokens: the new tokens among the varying text of the first suspects.
    """

    suspects: int = 0
    first_turns: deque[_FirstTurn] = field(default_factory=lambda: deque(maxlen=_SAMPLE))
    all_first_turns: int = 0
    simple_faults: int = 0
    edited_turns: int = 0
    moving_turns: int = 0
    moved_tokens: int = 0
    selections: int = 0
    new_tokens: int = 0

    def add(self, suspect: Suspect) -> None:
        nearest = suspect.nearest
        self.suspects += 1
        if self.suspects <= _SAMPLE:
            self.new_tokens += nearest.new_tokens
        if nearest.foreign_tokens >= _LEAST_SELECTED_TOKENS:
            self.selections += 1
        if not nearest.found.continues:
            self.all_first_turns += suspect.request.weight
            turn = _FirstTurn(
                prefix_tokens=suspect.latest.found.shared,
                explained_tokens=suspect.explained_tokens,
                latest_tokens=suspect.latest.tokens,
                nearest_tokens=nearest.tokens,
                foreign_tokens=nearest.foreign_tokens,
            )
            self.first_turns.append(turn)
        elif nearest.moved_tokens >= LEAST_RUN:
            self.moving_turns += 1
            self.moved_tokens += nearest.moved_tokens


class _Rule(NamedTuple):
    """What holds for one app."""

    is_selection: bool
    is_moving: bool
    prefix_tokens: int  # that its conversations all start with today
    common_tokens: int  # that its conversations could all start with, if that is worth a fix
    shares_more: bool  # some of its conversations could start with more, and that is worth a fix
    is_mixed: bool  # what they share besides comes in ever new combinations


class SharedText:
    """Keeps the suspects, and gives each a verdict."""

    def __init__(self) -> None:
        self._evidence: WeakKeyDictionary[Owner, _Evidence] = WeakKeyDictionary()
        self._of_all_members: WeakKeyDictionary[Family, _Evidence] = WeakKeyDictionary()
        self._waiting: deque[tuple[int, Suspect]] = deque()  # after the history's generation

    def note_edited_turn(self, app: PromptApp) -> None:
        """Count a next turn that changed something before its end, suspect or not."""
        self._evidence.setdefault(app, _Evidence()).edited_turns += 1
        self._of_all_members.setdefault(app.family, _Evidence()).edited_turns += 1

    def note_simple_fault(self, app: PromptApp, weight: int) -> None:
        """Count a first turn whose repeated text is all explained by simple edits."""
        self._evidence.setdefault(app, _Evidence()).simple_faults += weight

    def add(self, suspect: Suspect, generation: int) -> None:
        """Take a suspect. It waits for as long as the history has that generation."""
        self._waiting.append((generation, suspect))
        if not suspect.request.counts:
            return
        self._evidence.setdefault(suspect.owner, _Evidence()).add(suspect)
        self._of_all_members.setdefault(suspect.app.family, _Evidence()).add(suspect)
        if among_kin := suspect.among_kin():
            self._evidence.setdefault(among_kin.owner, _Evidence()).add(among_kin)

    def verdicts(self, generation: int) -> Iterator[Verdict]:
        """Decide the suspects from before that generation."""
        suspects = []
        while self._waiting and self._waiting[0][0] < generation:
            suspects.append(self._waiting.popleft()[1])
        if not suspects:
            return
        judge = _Judge(self._evidence, self._of_all_members)
        for suspect in suspects:
            if suspect.request.counts:
                judge.join_family_if_faulty(suspect)
        yield from map(judge.verdict_on, suspects)


class _Judge:
    """Decides suspects by the evidence so far: of their own app, or of their whole family."""

    def __init__(
        self, of_owners: Mapping[Owner, _Evidence], of_all_members: Mapping[Family, _Evidence]
    ) -> None:
        self._of_owners = of_owners
        self._own_rule = cache(lambda owner: _rule_for(owner, of_owners.get(owner, _Evidence())))
        self._joint_rule = cache(
            lambda family: _rule_for(family, of_all_members.get(family, _Evidence()))
        )

    def join_family_if_faulty(self, suspect: Suspect) -> None:
        """If a fault makes prompts open like no other, their family is really one app."""
        family = suspect.app.family
        if self._is_selection(suspect):
            family.is_one_app = True
        elif suspect.owner is family:
            verdict = _verdict_on(suspect, self._own_rule(family))
            family.is_one_app |= verdict.outcome not in (Outcome.RECURRING, Outcome.UNEXPLAINED)
        if family.is_one_app and not family.opening:
            start = suspect.nearest.first_shared_token
            family.opening = suspect.request.text[start : start + OPENING]

    def verdict_on(self, suspect: Suspect) -> Verdict:
        """Call this once the families are joined."""
        app, family = suspect.app, suspect.app.family
        visible_app = app.as_users_see_it()
        has_history = visible_app.totals.conversations >= _LEAST_REQUESTS
        if self._is_selection(suspect) or (visible_app is family and family.is_one_app):
            rule = self._joint_rule(family)
            visible_app.retrieves = rule.is_mixed and has_history
            return _verdict_on(suspect._replace(owner=family), rule)
        rule = self._own_rule(suspect.owner)
        visible_app.retrieves = rule.is_mixed and has_history
        if app in self._of_owners and self._own_rule(app).shares_more:
            # The app's later requests prove the fault of its first request.
            return _verdict_on(suspect._replace(owner=app), self._own_rule(app))
        among_kin = suspect.among_kin()
        if among_kin and self._own_rule(app.kin).common_tokens and not rule.common_tokens:
            return _verdict_on(among_kin, self._own_rule(app.kin))
        verdict = _verdict_on(suspect, rule)
        if verdict.outcome is Outcome.UNEXPLAINED:
            # One user has too few requests to show anything.
            return _verdict_on(suspect, self._joint_rule(family))
        return verdict

    def _is_selection(self, suspect: Suspect) -> bool:
        """Each selection opens like another app, so the family decides for the small apps."""
        app = suspect.app
        has_enough = app in self._of_owners and self._of_owners[app].suspects >= _ENOUGH_REQUESTS
        if has_enough and not self._own_rule(app).is_selection:
            return False
        return self._joint_rule(app.family).is_selection


def _rule_for(owner: Owner, evidence: _Evidence) -> _Rule:
    totals = owner.totals
    first_turns = evidence.first_turns
    scale = evidence.all_first_turns / max(1, len(first_turns))

    def is_worth_a_fix(gains: list[int]) -> bool:
        gains = [gain for gain in gains if gain >= LEAST_RUN]
        is_much = scale * sum(gains) >= _LEAST_SHARE_OF_TOKENS * totals.prompt_tokens
        is_in_all = 2 <= len(gains) == totals.conversations - 1  # the first has nothing to share
        return (len(gains) >= _LEAST_REQUESTS or is_in_all) and is_much

    with_latest = sorted(turn.latest_tokens for turn in first_turns)
    common_tokens = with_latest[int(_COMMON_QUANTILE * len(with_latest))] if first_turns else 0
    sharing_more = [
        turn
        for turn in first_turns
        if turn.nearest_tokens >= max(common_tokens, turn.explained_tokens) + LEAST_RUN
    ]
    mixed = [
        turn
        for turn in first_turns
        if turn.foreign_tokens
        >= max(_LEAST_FOREIGN_TOKENS, (turn.nearest_tokens - common_tokens) / 4)
    ]
    is_mixed = len(mixed) > _MOST_MIXED_SHARE * len(sharing_more)
    if is_mixed and len(first_turns) < _ENOUGH_REQUESTS:
        common_tokens = with_latest[0]  # so few may nearly all have one passage by chance
    common_gains = [common_tokens - turn.explained_tokens for turn in first_turns]
    is_usual = (
        scale * len(sharing_more) + evidence.simple_faults
        >= _MOST_CONVERSATIONS * totals.conversations
    )
    is_proven = not is_mixed and (is_usual or len(sharing_more) >= _ENOUGH_REQUESTS)
    all_gains = [turn.nearest_tokens - turn.explained_tokens for turn in first_turns]

    mean_prompt = totals.prompt_tokens / max(1, totals.requests)
    selects_often = evidence.selections >= max(_LEAST_REQUESTS, evidence.suspects / 3)
    is_in_the_way = evidence.edited_turns >= _LEAST_REQUESTS or is_worth_a_fix(common_gains)
    moves_usually = evidence.moving_turns >= _LEAST_MOVING_SHARE * evidence.edited_turns
    moves_enough = (
        evidence.moving_turns >= _LEAST_REQUESTS or evidence.moved_tokens >= _LEAST_MOVED_TOKENS
    )
    return _Rule(
        is_selection=selects_often and is_in_the_way and evidence.new_tokens <= mean_prompt,
        is_moving=moves_usually and moves_enough,
        prefix_tokens=min((turn.prefix_tokens for turn in first_turns), default=0),
        common_tokens=common_tokens if is_worth_a_fix(common_gains) else 0,
        shares_more=is_proven and is_worth_a_fix(all_gains),
        is_mixed=is_mixed,
    )


def _verdict_on(suspect: Suspect, rule: _Rule) -> Verdict:
    nearest, latest = suspect.nearest, suspect.latest
    if rule.is_selection:
        tokens = max(nearest.tokens + nearest.foreign_tokens, nearest.end - nearest.new_tokens)
        tokens = min(tokens, suspect.request.prompt_tokens)
        return Verdict(suspect, Outcome.SELECTION, nearest, tokens)
    if nearest.found.continues:
        is_moving = rule.is_moving and nearest.moved_tokens >= LEAST_RUN
        outcome = Outcome.MOVING if is_moving else Outcome.RECURRING
        return Verdict(suspect, outcome, nearest, nearest.tokens)
    if nearest.is_next_chunk:
        return Verdict(suspect, Outcome.RECURRING, nearest, nearest.tokens)
    if rule.shares_more:
        tokens = nearest.tokens + missed_ending(suspect.request, nearest)
        return Verdict(suspect, Outcome.NOT_FIRST, nearest, tokens)
    if rule.common_tokens >= suspect.explained_tokens + LEAST_RUN:
        has_all = latest.tokens + LEAST_RUN >= rule.common_tokens or rule.is_mixed
        overlap = latest if has_all else nearest
        if rule.is_mixed:  # today's hit on the first passages would go on hitting
            hit_on_passages = max(0, suspect.request.known_tokens - rule.prefix_tokens)
            tokens = min(overlap.tokens, rule.common_tokens) + hit_on_passages
        else:
            tokens = min(overlap.tokens, rule.common_tokens + LEAST_RUN)
        return Verdict(suspect, Outcome.NOT_FIRST, overlap, tokens)
    # An app's first request misses once, whatever the app shares with others.
    is_opener = isinstance(suspect.owner, Family)
    has_started_app = is_opener and suspect.app.totals.requests >= _LEAST_REQUESTS
    outcome = Outcome.RECURRING if rule.is_mixed or has_started_app else Outcome.UNEXPLAINED
    return Verdict(suspect, outcome, nearest, nearest.tokens)
