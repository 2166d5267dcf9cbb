"""`check`: what each prompt fix and each change of setup gains, in one list."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NoReturn

from .._errors import UserError
from .._requests.workload import Workload
from .advice.changes import (
    KINDS,
    CacheAwareRouting,
    Change,
    IdealServing,
    KeepMoreStates,
    MoreRoom,
    RoutingWith,
    Together,
)
from .advice.flags import has_mamba
from .advice.order import gain_of_order
from .advice.prefix_calls import PrefixCalls, gain_of_prefix_calls
from .advice.prompt_fixes import FixWith, PromptFix
from .advice.ranking import Doubt, Gain, Study, least_gain, ranked, try_likely_changes
from .plan import add_curves, with_engines
from .replay.quick import ceiling_hit_tokens
from .replay.replayer import Replayer, Scenario
from .replay.schedulers import ReplayError, Schedulers
from .survey import LEAST_REQUESTS, Survey

_LEAST_SHARE_ALONE = 0.1  # a fix that gains less of its gain with another change needs that change
# On a slow machine, the replays on vLLM's scheduler that only add detail are left out after this.
_SECONDS_FOR_DETAILS = 170


@dataclass
class Advice:
    """What to change.

    Attributes:
        gains: best first. Each is scaled to all requests of the input.
        together: the gain of all listed prompt, engine and routing changes, if there are several.
        computed_tokens: the prompt tokens that are computed today.
        studies: the replays of each model. Empty if the gains are only bounds.
        tried: the scenario of each change that was tried, listed or not.
        began_warm: some server had blocks before the requests that were looked at.
        doubt: why the replays cannot be believed, if they cannot.
        failure: what the processes of vLLM's scheduler failed with, if they did.
        was_interrupted: Ctrl-C ended the replays.
    """

    gains: list[Gain] = field(default_factory=list)
    together: Gain | None = None
    computed_tokens: int = 0
    studies: list[Study] = field(default_factory=list)
    tried: list[Scenario] = field(default_factory=list)
    began_warm: bool = False
    doubt: Doubt | None = None
    failure: str | None = None
    was_interrupted: bool = False

    @property
    def is_settled(self) -> bool:
        """False if a longer input could raise the gain of some change."""
        if not self.studies:
            return not self.began_warm
        return not any(scenario.at_least for scenario in self.tried)

    @property
    def watch_seconds(self) -> float | None:
        """How long an input would settle all gains. None if they have, or if that is unknown."""
        times = [scenario.watch_seconds for scenario in self.tried if scenario.at_least]
        return None if None in times else max(filter(None, times), default=None)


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
    streams = run.streams.values()
    advice = Advice(began_warm=any(stream.was_running or stream.was_carried for stream in streams))
    fixes = _fixes(survey)
    gains = []
    try:
        try:
            gains = _Trial(survey, fixes, advice, schedulers, progress).run(with_curves)
        except ReplayError as error:
            advice.failure = str(error)  # the quick model may still have answers
            gains = _Trial(survey, fixes, advice, _FailedSchedulers(), progress).run(with_curves)
    except KeyboardInterrupt:
        advice.was_interrupted = True
    if not advice.studies:
        gains = list(_bounds_of_setup(survey))
    workloads = [study.workload for study in advice.studies]
    for fix in fixes:
        if fix.breaks[-1].kind == "below_one_block" and any(map(has_mamba, workloads)):
            continue  # vLLM sets a smaller --block-size back, and what does help has been replayed
        if not (fix.can_be_replayed and any(map(fix.concerns, workloads))):
            frees_room = fix.can_be_replayed and not workloads
            gains.append(_bound_of_fix(fix, survey, frees_room=frees_room))
    _rank(advice, gains, survey)
    return advice


def _fixes(survey: Survey) -> list[PromptFix]:
    breaks = survey.breaks + (survey.diagnosed.lesser_breaks if survey.diagnosed else [])
    if survey.requests >= LEAST_REQUESTS:
        # Every new release of a prompt misses once, and so does the fix of a break.
        breaks = [found for found in breaks if found.requests > survey.run.sample]
    return PromptFix.for_breaks(breaks, survey.broken_prompts, survey.apps)


class _Trial:
    """Replays the changes of setup and the prompt fixes on each model's requests."""

    def __init__(
        self,
        survey: Survey,
        fixes: list[PromptFix],
        advice: Advice,
        schedulers: Schedulers,
        progress: Callable[[float], None],
    ) -> None:
        self._survey = survey
        self._fixes = [fix for fix in fixes if fix.can_be_replayed]
        self._advice = advice
        self._schedulers = schedulers
        self._progress = progress
        self._started_at = time.monotonic()
        self._tried: list[Scenario] = []
        self._fixed: dict[tuple[int, PromptFix], Replayer] = {}  # by the id of a study

    def run(self, with_curves: bool) -> list[Gain]:
        """The gains. Unless the replays are in doubt, the advice is given their studies."""
        advice, workloads = self._advice, self._survey.workloads
        studies = []
        for workload in workloads:
            replayer = Replayer(
                with_engines(workload),
                self._schedulers,
                self._progress,
                wants_curves=with_curves,
                share_of_time=1 / len(workloads),
            )
            studies.append(_study(replayer))
        advice.doubt = next((doubt for study in studies for doubt in study.doubts), None)
        if advice.doubt is not None:
            return []
        gains = [gain for study in studies for gain in self._gains_of(study)]
        advice.together = self._together(gains, studies)
        for study in studies:
            if with_curves and study.workload.today and self._has_time_for_details(study):
                add_curves(study, study.replayer.base, with_routing=True)
        advice.studies, advice.tried = studies, self._tried
        return gains

    def _gains_of(self, study: Study) -> list[Gain]:
        """The gains of the prompt fixes and of the changes of setup, for one model."""
        self._tried += study.scenarios
        setup_gains = _setup_gains(study, study)
        fixes = [fix for fix in self._fixes if fix.concerns(study.workload)]
        fix_gains = list(filter(None, (self._gain_of_fix(fix, fix, study) for fix in fixes)))
        self._tried += (gain.scenario for gain in fix_gains if gain.scenario)
        if fix_gains and study.workload.today and self._has_time_for_details(study):
            costliest = fix_gains[0]
            assert isinstance(costliest.change, PromptFix)
            after_fix = _study(self._replayer_after(costliest.change, study))
            fix_gains[0] = _with_further_change(costliest, after_fix, study, setup_gains)
        of_traffic = filter(None, (gain_of_prefix_calls(study), gain_of_order(study)))
        return [*fix_gains, *setup_gains, *(_scaled_up(gain, study) for gain in of_traffic)]

    def _gain_of_fix(self, change: Change, fix: PromptFix, study: Study) -> Gain | None:
        """The gain of a change that includes a fix, unless its longer prompts fit no cache."""
        replayer = self._replayer_after(fix, study)
        for part in change.changes if isinstance(change, Together) else ():
            if isinstance(part, PrefixCalls):
                replayer = replayer.for_workload(part.changed_requests(replayer.workload))
        setup = change.changed_setup(replayer.base)
        scenario = replayer.replay([setup])[setup]
        if not isinstance(scenario, Scenario):
            return None
        saved_tokens = _saved_tokens(scenario, study)
        if change is fix:
            saved_tokens = round(saved_tokens * _share_with_breaks(fix, study.workload))
        return Gain(change, saved_tokens, scenario, at_most=fix.replay_is_a_bound, study=study)

    def _replayer_after(self, fix: PromptFix, study: Study) -> Replayer:
        key = (id(study), fix)
        if key not in self._fixed:
            changed = fix.changed_requests(study.workload) if fix.breaks else study.workload
            self._fixed[key] = study.replayer.for_workload(changed)
        return self._fixed[key]

    def _together(self, gains: list[Gain], studies: list[Study]) -> Gain | None:
        """All listed changes at once, but for those that take more hardware or another order."""
        standing = self._survey.standing
        worth_listing = ranked(gains, max(1, least_gain(standing.prompt_tokens or 0)))
        listed = [gain for gain in worth_listing if _joins_the_others(gain.change)]
        if len(listed) < 2:
            return None
        parts = []
        for study in studies:
            own = [gain for gain in listed if gain.study is study]
            changes = tuple(gain.change for gain in own)
            fixes = [change.fix if isinstance(change, FixWith) else change for change in changes]
            prompt_fixes = [fix for fix in fixes if isinstance(fix, PromptFix)]
            breaks = tuple(found for fix in prompt_fixes for found in fix.breaks)
            owners = frozenset(owner for fix in prompt_fixes for owner in fix.owners)
            all_fixed = PromptFix(breaks, self._survey.broken_prompts, self._survey.apps, owners)
            if len(own) < 2:
                parts += own
            elif part := self._gain_of_fix(Together(changes), all_fixed, study):
                parts.append(part)
            else:
                return None
        least_settled = max(parts, key=lambda part: part.at_least)
        return Gain(
            Together(tuple(gain.change for gain in listed)),
            sum(part.saved_tokens for part in parts),
            least_settled.scenario,
            at_most=any(part.at_most for part in parts),
        )

    def _has_time_for_details(self, study: Study) -> bool:
        is_early = time.monotonic() - self._started_at < _SECONDS_FOR_DETAILS
        return is_early or study.replayer.quick is not None


def _study(replayer: Replayer) -> Study:
    study = Study(replayer)
    if replayer.obstacle:
        return study
    if replayer.whole.today is None:  # an unlimited cache has no setup to change
        study.take_today(replayer.replay([replayer.base])[replayer.base])
    else:
        try_likely_changes(study, all_pairs=False)
    return study


def _joins_the_others(change: Change) -> bool:
    setup_change = change.setup_change if isinstance(change, FixWith) else change
    return setup_change.kind not in ("hardware", "order")


def _setup_gains(study: Study, today: Study) -> list[Gain]:
    """A study's gains over today. Routing with hardware is listed only if routing alone is not."""
    has_routing = any(gain.change.kind == "routing" for gain in study.gains)
    return [
        replace(gain, saved_tokens=_saved_tokens(gain.scenario, today), study=today)
        for gain in study.gains
        if gain.scenario and not (has_routing and isinstance(gain.change, RoutingWith))
    ]


def _scaled_up(gain: Gain, today: Study) -> Gain:
    assert gain.scenario is not None
    return replace(gain, saved_tokens=_saved_tokens(gain.scenario, today))


def _saved_tokens(scenario: Scenario, today: Study) -> int:
    """How many fewer tokens a scenario computes than today, scaled up to the whole input."""
    return round(today.workload.scale_to_input * today.gain_over_observed(scenario))


def _share_with_breaks(fix: PromptFix, workload: Workload) -> float:
    """How much of the fix's breaks the whole input has, over what the workload would suggest.

    A gain is scaled up by prompt tokens. But a break may have begun, or ended, during the input.
    """
    lost_tokens = fix.lost_tokens(workload.requests)
    if not (workload.tokens_left_out and lost_tokens):
        return 1.0
    return fix.all_lost_tokens(workload.model) / (lost_tokens * workload.scale_to_input)


def _with_further_change(
    gain: Gain, after_fix: Study, today: Study, setup_gains: list[Gain]
) -> Gain:
    """Add the best change of setup that gains more after a fix than today. Hardware is last."""
    assert isinstance(gain.change, PromptFix)
    workload = today.workload
    least = least_gain(workload.prompt_tokens * workload.scale_to_input)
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
    return replace(further, change=FixWith(gain.change, further.change), at_most=gain.at_most)


def _bound_of_fix(fix: PromptFix, survey: Survey, *, frees_room: bool) -> Gain:
    lost_tokens = sum(found.most_tokens for found in fix.breaks)
    if frees_room:  # what is no longer computed evicts nothing
        lost_tokens += survey.tally.tokens["evicted"]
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
    if not survey.run.has_spans:
        yield from _bounds_without_causes(survey.workloads)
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


def _bounds_without_causes(workloads: list[Workload]) -> Iterator[Gain]:
    """No setup hits more than one cache that never loses a block."""
    missed_tokens = 0
    for workload in workloads:
        missed = ceiling_hit_tokens(workload) - (workload.observed_hit_tokens or 0)
        missed_tokens += round(workload.scale_to_input * missed)
    if any(workload.today and workload.today.servers > 1 for workload in workloads):
        yield Gain(CacheAwareRouting(), missed_tokens, at_most=True)
    if any(workload.has_evicted for workload in workloads):
        yield Gain(MoreRoom(), missed_tokens, at_most=True)


def _rank(advice: Advice, gains: list[Gain], survey: Survey) -> None:
    """No change saves more than is computed today. Of equal gains, the cheapest comes first."""
    standing = survey.standing
    computed_tokens = survey.tally.tokens["new"]
    if standing.prompt_tokens is not None and standing.hit_tokens is not None:
        computed_tokens = standing.prompt_tokens - standing.hit_tokens
    for gain in filter(None, (*gains, *(gain.then for gain in gains), advice.together)):
        gain.saved_tokens = min(gain.saved_tokens, computed_tokens)
    cheapest_first = sorted(gains, key=lambda gain: KINDS.index(gain.change.kind))
    advice.computed_tokens = computed_tokens
    least = max(1, least_gain(standing.prompt_tokens or computed_tokens))
    best_first = ranked(cheapest_first, least)
    advice.gains = sorted(best_first, key=lambda gain: gain.change.kind == "order")
