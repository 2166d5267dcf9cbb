"""Tries the likely changes on a workload, and ranks their gains, for `plan` and for `check`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from ..._requests.workload import Workload
from ..replay.quick import ceiling_hit_tokens
from ..replay.replayer import Problem, Replayer, Scenario, mismatch
from .changes import LIKELY_CHANGES, Change, RoutingWith
from .curves import SizeCurve
from .flags import LIKELY_FLAGS, MatchUnit
from .reuse import missed_tokens

LEAST_GAIN_POINTS = 0.5
_LEAST_PAIR_GAIN_POINTS = 3
_MAX_UNPLACED_SHARE = 0.05


@dataclass
class Gain:
    """A change, and how many fewer tokens are computed after it.

    Attributes:
        change: the change.
        saved_tokens: the gain.
        scenario: the replay of the change, if there was one.
        at_most: the gain is a bound.
        then: the best further change that gains only after this one. Its gain includes this one.
        study: the replays of the model that the change is about.
    """

    change: Change
    saved_tokens: int
    scenario: Scenario | None = None
    at_most: bool = False
    then: "Gain | None" = None
    study: "Study | None" = None

    @property
    def at_least(self) -> bool:
        """Whether a longer input could raise the gain."""
        return self.scenario is not None and self.scenario.at_least and not self.at_most


def ranked(gains: Iterable[Gain], least_gain: float) -> list[Gain]:
    """The gains that are worth listing, best first. Equal gains keep their order."""
    worth_listing = (gain for gain in gains if gain.saved_tokens >= least_gain)
    return sorted(worth_listing, key=lambda gain: -gain.saved_tokens)


def least_gain(prompt_tokens: float) -> float:
    """The fewest saved tokens that are worth listing."""
    return LEAST_GAIN_POINTS * prompt_tokens / 100


class UnplacedRequests(NamedTuple):
    """This many requests are left out, because the input does not show the blocks that they hit."""

    requests: int


class DifferentKeys:
    """The input's files store their hashes under different keys."""


class UnknownTierSize:
    """Another size was asked for, of a tier whose rules are not known."""


class DoubtAboutVllm(NamedTuple):
    """The quick model replayed today's setup well, and vLLM's scheduler did not."""

    problem: Problem


# Why no figure of a study can be believed.
Doubt = Problem | UnplacedRequests | DifferentKeys | UnknownTierSize | DoubtAboutVllm


@dataclass
class Study:
    """All that the replays of one workload have shown.

    Attributes:
        replayer: has made the replays.
        today: the replay of today's setup, if there is a setup and it could be replayed.
        doubts: why the replays cannot be believed. With any doubt, nothing is ranked.
        gains: the changes of setup that gain, best first.
        scenarios: every setup that was replayed.
        left_out: each likely change that could not be replayed, with the reason.
        curves: the hits by size.
        refusal: why a setup that the user asked for has no figure.
    """

    replayer: Replayer
    today: Scenario | None = None
    doubts: list[Doubt] = field(default_factory=list)
    gains: list[Gain] = field(default_factory=list)
    scenarios: list[Scenario] = field(default_factory=list)
    left_out: list[tuple[Change, Problem]] = field(default_factory=list)
    curves: list[SizeCurve] = field(default_factory=list)
    refusal: Problem | None = None

    def __post_init__(self) -> None:
        whole = self.replayer.whole
        if whole.servers and not unplaced_are_few(whole):
            self.doubts.append(UnplacedRequests(whole.servers.unplaced_requests))
        if not whole.has_one_key:
            self.doubts.append(DifferentKeys())
        if self.replayer.obstacle:
            self.doubts.append(self.replayer.obstacle)

    @property
    def workload(self) -> Workload:
        """The requests that the figures are about."""
        return self.replayer.workload

    @cached_property
    def gpu_ceiling(self) -> int:
        """The hit tokens in one GPU cache that never loses a block."""
        return ceiling_hit_tokens(self.workload)

    @property
    def could_use_more_room(self) -> bool:
        """Whether the requests computed enough blocks again for a larger cache to matter."""
        requests = self.workload.requests
        lost_tokens = sum(missed_tokens(request, request.known_tokens) for request in requests)
        return lost_tokens >= least_gain(self.workload.prompt_tokens)

    def gain_over_observed(self, scenario: Scenario) -> int:
        """A scenario's gain over today's replay, as far as the observed hits leave room for it.

        If today's replay is too low, the whole gain would take the hits above the ceiling.
        """
        assert self.today is not None
        saved_tokens = scenario.hit_tokens - self.today.hit_tokens
        observed = self.workload.observed_hit_tokens
        if observed is None or observed <= self.today.hit_tokens or self.workload.warm_servers:
            return saved_tokens
        return min(saved_tokens, max(scenario.hit_tokens, self.gpu_ceiling) - observed)

    def take_today(self, replayed: Scenario | Problem) -> None:
        """Keep the replay of today's setup, and doubt all figures unless that replay is right."""
        if isinstance(replayed, Scenario):
            self.today = replayed
            self.doubts += filter(None, [mismatch(replayed.hit_tokens, self.workload)])
        else:
            self.doubts.append(replayed)


def unplaced_are_few(workload: Workload) -> bool:
    """Whether the figures hold although some requests could not be placed in the tree."""
    unplaced = workload.servers.unplaced_requests if workload.servers else 0
    return not unplaced or unplaced <= _MAX_UNPLACED_SHARE * workload.counted_requests()


def try_likely_changes(study: Study, *, all_pairs: bool = True) -> None:
    """Replay today's setup and every change that applies to it. This fills in the study.

    Without `all_pairs`, routing is tried with more hardware only if routing alone gains nothing.
    """
    replayer = study.replayer
    today = replayer.base
    if replayer.quick:  # this check costs nothing, and may save the other replays
        study.take_today(replayer.replay([today])[today])
    singles, pairs = ([], []) if study.doubts else _candidates(study)
    # One call lets vLLM's scheduler replay all setups side by side.
    first_tried = [*chain(*singles), *(pairs if all_pairs else ())]
    replayed = replayer.replay([today, *(change.changed_setup(today) for change in first_tried)])
    if not replayer.quick:
        study.take_today(replayed[today])
    if study.today is None:
        return
    study.scenarios.append(study.today)
    if study.doubts:
        return
    prompt_tokens = study.workload.prompt_tokens
    single_gains = [_gains_of(ways, study) for ways in singles]
    routing_gains = (gain for gain in chain(*single_gains) if gain.change.kind == "routing")
    if ranked(routing_gains, least_gain(prompt_tokens)) and not all_pairs:
        pairs = []
    study.gains = _best(single_gains, _gains_of(pairs, study), prompt_tokens)


def _gains_of(changes: list[Change], study: Study) -> list[Gain]:
    """The gains of the changes that can be replayed. The study is told of the others."""
    assert study.today is not None
    replayer = study.replayer
    setups = [change.changed_setup(replayer.base) for change in changes]
    replayed = replayer.replay(setups)
    doubt_about_vllm = replayer.doubt_about_vllm()
    gains = []
    for change, setup in zip(changes, setups, strict=True):
        scenario = replayed[setup]
        if not isinstance(scenario, Scenario):
            study.left_out.append((change, doubt_about_vllm or scenario))
        elif doubt_about_vllm and scenario.replayed_on == "vllm":
            study.left_out.append((change, doubt_about_vllm))
        else:
            study.scenarios.append(scenario)
            saved_tokens = scenario.hit_tokens - study.today.hit_tokens
            gains.append(Gain(change, saved_tokens, scenario, study=study))
    return gains


def _candidates(study: Study) -> tuple[list[list[Change]], list[Change]]:
    """The ways to make each single change, and the pairs of changes."""
    replayer = study.replayer
    workload = study.workload
    kinds: Sequence[type[Change]] = (*LIKELY_CHANGES, MatchUnit)
    # Flags take vLLM's scheduler, which is slow to start, so they are tried only if they may gain.
    room = study.gpu_ceiling - (workload.observed_hit_tokens or 0)
    may_evict = study.today is None or study.today.filled
    if room >= least_gain(workload.prompt_tokens) and may_evict:
        kinds = (*kinds, *LIKELY_FLAGS)
    singles = []
    for kind in kinds:
        ways = []
        for change in kind.candidates(replayer):
            if obstacle := change.obstacle(replayer):
                study.left_out.append((change, obstacle))
            else:
                ways.append(change)
        singles.append(ways)
    return singles, RoutingWith.candidates(replayer)


def _best(singles: list[list[Gain]], pairs: list[Gain], prompt_tokens: int) -> list[Gain]:
    """One way to make each change, and the pairs that do clearly better than any single change.

    Of several ways, the first is chosen that no other way beats by much.
    """
    least = least_gain(prompt_tokens)
    chosen = []
    for ways in singles:
        most = max((way.saved_tokens for way in ways), default=0)
        chosen += [way for way in ways if way.saved_tokens >= max(least, most - least)][:1]
    best_single = max((gain.saved_tokens for gain in chosen), default=0)
    worth_a_pair = best_single + _LEAST_PAIR_GAIN_POINTS * prompt_tokens / 100
    chosen += [pair for pair in pairs if pair.saved_tokens >= worth_a_pair]
    return ranked(chosen, least)
