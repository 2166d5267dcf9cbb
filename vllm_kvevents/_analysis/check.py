"""`check`: what each prompt fix and each change of setup gains, in one list."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NoReturn

from .._errors import UserError
from .advice.changes import (
    KINDS,
    CacheAwareRouting,
    IdealServing,
    KeepMoreStates,
    MoreRoom,
    RoutingWith,
)
from .advice.prompt_fixes import FixWith, PromptFix
from .advice.ranking import Doubt, Gain, Study, least_gain, ranked, try_likely_changes
from .plan import add_curves, with_engines
from .replay.replayer import Replayer, Scenario
from .replay.schedulers import ReplayError, Schedulers
from .survey import LEAST_REQUESTS, Survey

_LEAST_SHARE_ALONE = 0.1  # a fix that gains less of its gain with another change needs that change


@dataclass
class Advice:
    """What to change.

    Attributes:
        gains: best first. Each is counted on all requests of the input.
        computed_tokens: the prompt tokens that are computed today.
        studies: the replays of each model. Empty if the gains are only bounds.
        doubt: why the replays cannot be believed, if they cannot.
        failure: what the processes of vLLM's scheduler failed with, if they did.
        was_interrupted: Ctrl-C ended the replays.
    """

    gains: list[Gain] = field(default_factory=list)
    computed_tokens: int = 0
    studies: list[Study] = field(default_factory=list)
    doubt: Doubt | None = None
    failure: str | None = None
    was_interrupted: bool = False


class _FailedSchedulers:
    """Stands in for schedulers whose processes have failed, as if vLLM were not installed."""

    def release(self, *_: object) -> NoReturn:
        raise UserError("that has failed")

    read_flags = replay = release


def advise(
    survey: Survey,
    schedulers: Schedulers,
    progress: Callable[[float], None],
    *,
    with_curves: bool = False,
) -> Advice | None:
    """Replay the likely changes and rank them. None if the survey saw too few requests for that.

    Where nothing can be replayed, the gains are bounds from the accounting and the diagnosis.
    """
    run = survey.run
    saw_requests = survey.requests >= LEAST_REQUESTS or run.stock_requests or not run.has_caches
    if not (survey.has_enough_traffic and saw_requests):
        return None
    advice = Advice()
    fixes = _fixes(survey)

    def replay_all(schedulers: Schedulers) -> list[Gain]:
        replayers = [
            Replayer(with_engines(workload), schedulers, progress, wants_curves=with_curves)
            for workload in survey.workloads
        ]
        studies = [_study(replayer, with_curves) for replayer in replayers]
        advice.doubt = next((doubt for study in studies for doubt in study.doubts), None)
        if advice.doubt is not None:
            return []
        replayed = [gain for study in studies for gain in _gains_of(study, fixes)]
        advice.studies = studies
        return replayed

    gains = []
    try:
        try:
            gains = replay_all(schedulers)
        except ReplayError as error:
            advice.failure = str(error)
            gains = replay_all(_FailedSchedulers())  # the quick model may still have answers
    except KeyboardInterrupt:
        advice.was_interrupted = True
    if advice.studies:
        gains += [_bound_of_fix(fix, survey) for fix in fixes if not fix.can_be_replayed]
    else:
        gains = [*_bounds_of_setup(survey), *(_bound_of_fix(fix, survey) for fix in fixes)]
    _rank(advice, gains, survey)
    return advice


def _fixes(survey: Survey) -> list[PromptFix]:
    breaks = survey.breaks
    if survey.requests >= LEAST_REQUESTS:
        # Every new release of a prompt misses once, and so does the fix of a break.
        breaks = [found for found in breaks if found.requests > 1]
    return PromptFix.for_breaks(breaks, survey.broken_prompts)


def _study(replayer: Replayer, with_curves: bool = False) -> Study:
    study = Study(replayer)
    if replayer.obstacle:
        return study
    if replayer.whole.today is None:  # an unlimited cache has no setup to change
        study.take_today(replayer.replay([replayer.base])[replayer.base])
        return study
    try_likely_changes(study)
    if with_curves and not study.doubts:
        add_curves(study, replayer.base, with_routing=True)
    return study


def _gains_of(study: Study, fixes: list[PromptFix]) -> list[Gain]:
    """The gains of the prompt fixes and of the changes of setup, for one model."""
    setup_gains = _setup_gains(study, study)
    fix_gains: list[Gain] = []
    for fix in fixes:
        if not (fix.can_be_replayed and fix.concerns(study.workload)):
            continue
        replayer = study.replayer.for_workload(fix.changed_requests(study.workload))
        setup = fix.changed_setup(replayer.base)
        scenario = replayer.replay([setup])[setup]
        if not isinstance(scenario, Scenario):  # such as a cache too small for the longer prompts
            continue
        saved_tokens = _saved_tokens(scenario, replayer, study)
        gain = Gain(fix, saved_tokens, at_most=fix.replay_is_a_bound, study=study)
        if not fix_gains and study.workload.today:  # further replays, only for the costliest fix
            gain = _with_further_change(fix, gain, _study(replayer), study, setup_gains)
        fix_gains.append(gain)
    return [*fix_gains, *setup_gains]


def _setup_gains(study: Study, today: Study) -> list[Gain]:
    """A study's gains over today. Routing with hardware is listed only if routing alone is not."""
    has_routing = any(gain.change.kind == "routing" for gain in study.gains)
    return [
        replace(gain, saved_tokens=_saved_tokens(gain.scenario, study.replayer, today), study=today)
        for gain in study.gains
        if gain.scenario and not (has_routing and isinstance(gain.change, RoutingWith))
    ]


def _saved_tokens(scenario: Scenario, replayer: Replayer, today: Study) -> int:
    """How many fewer tokens a scenario computes than today. A replay of a part is scaled up."""
    assert today.today is not None
    computed_today = today.workload.prompt_tokens - today.today.hit_tokens
    computed = replayer.workload.prompt_tokens - scenario.hit_tokens
    scale = today.replayer.whole.prompt_tokens / today.workload.prompt_tokens
    return round(scale * (computed_today - computed))


def _with_further_change(
    fix: PromptFix, gain: Gain, after_fix: Study, today: Study, setup_gains: list[Gain]
) -> Gain:
    """Add the best change of setup that gains more after the fix than today. Hardware is last."""
    least = least_gain(today.replayer.whole.prompt_tokens)
    alone = {other.change.family: other.saved_tokens for other in setup_gains}
    to_beat = max(0, gain.saved_tokens) + least
    better = [
        other
        for other in _setup_gains(after_fix, today)
        if other.saved_tokens >= to_beat + 2 * alone.get(other.change.family, 0)
    ]
    further = min(better, key=lambda other: other.change.kind == "hardware", default=None)
    if further is None:
        return gain
    if gain.saved_tokens >= max(least, _LEAST_SHARE_ALONE * further.saved_tokens):
        return replace(gain, then=further)
    return replace(further, change=FixWith(fix, further.change), at_most=gain.at_most)


def _bound_of_fix(fix: PromptFix, survey: Survey) -> Gain:
    lost_tokens = sum(found.lost_tokens for found in fix.breaks)
    if survey.run.stock_requests:  # each prompt is taken to end with its last full block
        tokens, blocks = survey.tally.tokens["new"], survey.tally.blocks["new"]
        lost_tokens += fix.breaks[-1].requests * tokens // max(1, blocks)
    return Gain(fix, lost_tokens, at_most=True)


def _bounds_of_setup(survey: Survey) -> Iterator[Gain]:
    """What a change of setup gains at most: all that some cache had, or might have kept.

    Routing leaves more room in each cache, and so does keeping fewer windows. So each bound is more
    than the tokens that have the change's own cause.
    """
    if survey.diagnosed is None:  # all that is known is what the servers and one cache would hit
        missed_tokens = (survey.prompts.hit_tokens or 0) - (survey.standing.hit_tokens or 0)
        yield Gain(IdealServing(), missed_tokens, at_most=True)
        return
    tokens = survey.tally.tokens
    cold = survey.diagnosed.cold
    all_unretained = [found.unretained for found in survey.breaks if found.unretained]
    lost = tokens["evicted"] + tokens["other_tier"] + (tokens["duplicate"] if all_unretained else 0)
    if scattered := tokens["other_server"] + (cold["evicted_elsewhere"] or 0):
        yield Gain(CacheAwareRouting(), lost + scattered, at_most=True)
    if with_a_flag := [unretained for unretained in all_unretained if not unretained.needs_room]:
        never_kept = cold["not_retained"] or 0
        yield Gain(KeepMoreStates(with_a_flag[0]), lost + never_kept, at_most=True)
    if tokens["evicted"]:
        yield Gain(MoreRoom(), lost, at_most=True)


def _rank(advice: Advice, gains: list[Gain], survey: Survey) -> None:
    """No change saves more than is computed today. Of equal gains, the cheapest comes first."""
    standing = survey.standing
    computed_tokens = survey.tally.tokens["new"]
    if standing.prompt_tokens is not None and standing.hit_tokens is not None:
        computed_tokens = standing.prompt_tokens - standing.hit_tokens
    for gain in (*gains, *(gain.then for gain in gains if gain.then)):
        gain.saved_tokens = min(gain.saved_tokens, computed_tokens)
    cheapest_first = sorted(gains, key=lambda gain: KINDS.index(gain.change.kind))
    advice.computed_tokens = computed_tokens
    least = max(1, least_gain(standing.prompt_tokens or computed_tokens))
    advice.gains = ranked(cheapest_first, least)
