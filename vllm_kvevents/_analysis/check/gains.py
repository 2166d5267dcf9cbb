"""What each mend and each change of setup gains, by replays on the recorded caches."""

from collections.abc import Callable, Iterator, Sequence

from ..._requests.unlimited import UnlimitedEngine
from ..diagnosis.breaks import Break
from ..plan.choices import Question
from ..plan.on_scheduler import ReplayError, Schedulers
from ..plan.planner import LEAST_GAIN_POINTS, plan_from
from ..plan.results import Change, Plan, Scenario
from ..plan.scenarios import FailedSchedulers, Scenarios
from ..plan.workload import Workload
from . import actions
from .evidence import Evidence
from .mending import mended
from .results import Action

LEAST_REQUESTS = 10  # to rank anything from a server's traffic
_MOST_MENDS = 5
# A replay of these is no more than a bound, since the advice is not to send all the old text again.
_BOUNDED = ("trimmed_history",)
# No change gains the first two. What a window or Mamba group keeps is left to the plan's flags.
_NO_MENDS = ("adapter", "speculation", "not_retained")
# These break no hashes, so there is nothing to replay.
_NOT_REPLAYED = ("below_one_block", "skipped_cache")
_LEAST_SHARE_ALONE = 0.1  # a mend that gains less of what it does with another change needs that


class Gains:
    """The actions for one input, in no order, and without the figures that follow from a gain.

    Attributes:
        plans: one for each model, if all could be replayed.
        doubt: why the gains are only bounds, if they are.
        untried: the changes and the requests that the replays left out.
    """

    def __init__(
        self,
        evidence: Evidence,
        schedulers: Schedulers | None,
        progress: Callable[[float], None],
        *,
        with_curves: bool,
    ) -> None:
        self.actions: list[Action] = []
        self._evidence = evidence
        self._has_setup = not isinstance(evidence.source, UnlimitedEngine)
        diagnosis = evidence.summary.diagnosis
        breaks = (diagnosis and diagnosis.breaks) or []
        if evidence.requests >= LEAST_REQUESTS:
            # Every new release of a prompt misses once, and so does the mend of a break.
            breaks = [each for each in breaks if each.requests > 1]
        self._mends = _mends(breaks)
        self.plans: list[Plan] = []
        self.untried: list[str] = []
        self.doubt = evidence.no_workloads
        try:
            self._replay_or_retry(schedulers, progress, with_curves)
        except KeyboardInterrupt:
            self.doubt = "the replays were interrupted"
            self.untried.append("no change was replayed, since the replays were interrupted")
        if self.plans:
            self.actions += map(self._bound, filter(_has_only_a_bound, self._mends))
        else:
            self.actions += actions.bounds(evidence.summary)
            self.actions += map(self._bound, self._mends)

    def _replay_or_retry(
        self, schedulers: Schedulers | None, progress: Callable[[float], None], with_curves: bool
    ) -> None:
        """If vLLM's scheduler fails, replay what the quick model can."""
        try:
            self._replay(schedulers, progress, with_curves)
        except ReplayError as error:
            self.untried.append(f"the replays on vLLM's scheduler failed: {error}")
            self._replay(FailedSchedulers(), progress, with_curves)

    def _replay(
        self, schedulers: Schedulers | None, progress: Callable[[float], None], with_curves: bool
    ) -> None:
        """Set the plans and their actions once all replays are done, or else the doubt."""
        evidence = self._evidence
        replays = [
            Scenarios(workload, schedulers, progress, wants_curves=with_curves)
            for workload in evidence.workloads
        ]
        plans = [plan_from(each, Question(), all_curves=with_curves) for each in replays]
        self.doubt = next((doubt for plan in plans for doubt in plan.doubts), self.doubt)
        if self.doubt:
            return
        all_actions = []
        for whole, scenarios, plan in zip(evidence.workloads, replays, plans, strict=True):
            found = _Model(evidence, whole, scenarios, plan).actions(self._mends, self._has_setup)
            for action in found if len(replays) > 1 else ():
                action.model = plan.model
                action.whose = action.whose if action.breaks else f"the model {plan.model}"
            all_actions += found
        self.actions = all_actions
        self.plans = plans
        self.untried += (clause for scenarios in replays for clause in scenarios.untried())

    def _bound(self, mend: Sequence[Break]) -> Action:
        lost_tokens = sum(each.lost_tokens for each in mend)
        computed = self._evidence.summary.origins["new"]
        if self._evidence.is_stock:  # each prompt is taken to end with its last full block
            lost_tokens += mend[-1].requests * computed.tokens // max(1, computed.blocks)
        action = actions.of_breaks(mend, lost_tokens, self._evidence)
        action.at_most = True
        return action


def _mends(breaks: list[Break]) -> list[list[Break]]:
    """Each break with those that it needs. One behind a costlier one waits for the next check."""
    by_id = {each.id: each for each in breaks if each.kind not in _NO_MENDS}
    found: list[list[Break]] = []
    for place in by_id.values():  # the costliest first
        ids = [place.id]
        for each in ids:
            ids += [other for other in by_id[each].needs if other in by_id and other not in ids]
        taken = {each.id for mend in found for each in mend}
        if taken.isdisjoint(ids):
            found.append(sorted((by_id[each] for each in ids), key=lambda each: each.token or 0))
    return found[:_MOST_MENDS]


def _has_only_a_bound(mend: Sequence[Break]) -> bool:
    return any(each.kind in _NOT_REPLAYED for each in mend)


def _name(change: Action) -> str:
    """The same for one flag with different values."""
    return next(iter(change.engine_flags), change.what)


class _Model:
    """The replays of one model's servers."""

    def __init__(
        self, evidence: Evidence, whole: Workload, scenarios: Scenarios, plan: Plan
    ) -> None:
        assert plan.today is not None
        self._evidence = evidence
        self._scenarios = scenarios
        self._plan = plan
        self._computed_today = plan.prompt_tokens - plan.today.hit_tokens
        self._scale = whole.prompt_tokens / plan.prompt_tokens  # the replays may be of a part
        self._least_gain = LEAST_GAIN_POINTS * whole.prompt_tokens / 100
        self._engines = whole.engines

    def actions(self, mends: list[list[Break]], has_setup: bool) -> list[Action]:
        changes = self._changes(self._plan) if has_setup else []
        numbers = {each.number for each in self._scenarios.workload.requests}
        links = self._evidence.links
        own = {each.break_id for number in numbers & links.keys() for each in links[number].faults}
        found: list[Action] = []
        for mend in mends:
            if not _has_only_a_bound(mend) and not own.isdisjoint(each.id for each in mend):
                found += self._mend(mend, changes if has_setup and not found else None)
        return [*found, *changes]

    def _changes(self, plan: Plan) -> list[Action]:
        """Routing with more hardware is listed only where routing alone gains nothing."""
        found = [self._change(change, plan) for change in plan.changes]
        has_routing = any(each.kind == "routing" for each in found)
        return [
            action
            for action, change in zip(found, plan.changes, strict=True)
            if not (has_routing and action.kind == "hardware" and "routing and" in change.name)
        ]

    def _change(self, change: Change, plan: Plan) -> Action:
        saved_tokens = self._saved(change.scenario, plan.prompt_tokens)
        return actions.of_change(change, plan, saved_tokens, self._engines)

    def _saved(self, scenario: Scenario, prompt_tokens: int) -> int:
        return round(self._scale * (self._computed_today - prompt_tokens + scenario.hit_tokens))

    def _mend(self, mend: list[Break], changes: list[Action] | None) -> Iterator[Action]:
        """The mend. Given today's `changes`, also look for one that gains more once it is made."""
        workload = mended(
            self._scenarios.workload, self._evidence.links, {each.id for each in mend}
        )
        scenarios = self._scenarios.with_requests_changed(workload)
        assert workload.today is not None
        after = scenarios.replay([workload.today])[workload.today]
        if isinstance(after, str):  # such as a cache too small for the longer prompts
            return
        saved_tokens = self._saved(after, workload.prompt_tokens)
        action = actions.of_breaks(mend, saved_tokens, self._evidence)
        action.at_most = any(each.kind in _BOUNDED for each in mend)
        further = None if changes is None else self._further(scenarios, action, changes)
        if further is None:
            yield action
        elif saved_tokens >= max(self._least_gain, _LEAST_SHARE_ALONE * further.saved_tokens):
            action.then = further
            yield action
        else:
            action.what += f", and {further.what[0].lower()}{further.what[1:]}"
            action.how = f"They gain only together. {action.how} {further.how}"
            action.saved_tokens = further.saved_tokens
            action.engine_flags = further.engine_flags
            action.with_setup = True
            yield action

    def _further(self, scenarios: Scenarios, mend: Action, changes: list[Action]) -> Action | None:
        """The best change that gains more after the mend than today. Free ones come first."""
        alone = {_name(each): each.saved_tokens for each in changes}
        least = max(0, mend.saved_tokens) + self._least_gain
        better = [
            each
            for each in self._changes(plan_from(scenarios, Question()))
            if each.saved_tokens >= least + 2 * alone.get(_name(each), 0)
        ]
        return min(better, key=lambda each: each.kind == "hardware", default=None)
