"""Replays the recorded setup as a check, and then the others."""

from collections.abc import Callable, Iterator

from ..._errors import UserError
from .choices import (
    ONE_UNLIMITED_SERVER,
    Option,
    Question,
    asked_setups,
    described_engines,
    likely_changes,
    likely_pairs,
    question_warnings,
    tier_bytes_per_token,
)
from .curves import curves_through, ladder
from .engines import SANDBOX_LAYOUTS, sandbox_engine
from .flags import as_text, likely_flags
from .on_scheduler import ReplayError, Schedulers
from .replay import ceiling_hit_tokens
from .results import Change, Plan, Point, Scenario
from .scenarios import Scenarios, doubt_about
from .setups import CACHE_AWARE, Setup
from .workload import Workload

LEAST_GAIN_POINTS = 0.5
_LEAST_PAIR_GAIN_POINTS = 3


def make_plan(
    workload: Workload,
    question: Question,
    *,
    schedulers: Schedulers | None = None,
    layout: str | None = None,
    all_curves: bool = False,
    progress: Callable[[float], None] = lambda done: None,
) -> Plan:
    """Answer the question, or if it is empty, say what is worth doing.

    Args:
        workload: the requests.
        question: the setups to replay.
        schedulers: for all that the quick model does not know.
        layout: for a trace, one of `SANDBOX_LAYOUTS`.
        all_curves: give every curve that a page shows, though that takes further replays.
        progress: is given the fraction of each replay that is done.

    Raises:
        UserError: the question does not fit the workload.
    """
    workload.straighten()
    _choose_engine(workload, layout)
    wants_curves = all_curves or not any(question)
    scenarios = Scenarios(workload, schedulers, progress, wants_curves=wants_curves)
    if scenarios.obstacle and layout:
        raise UserError(scenarios.obstacle)
    return plan_from(scenarios, question, all_curves=all_curves, whole_curves=wants_curves)


def plan_from(
    scenarios: Scenarios,
    question: Question,
    *,
    all_curves: bool = False,
    whole_curves: bool = False,
) -> Plan:
    """As `make_plan`. `whole_curves` asks for those that the quick model gives at no cost."""
    workload = scenarios.workload
    tried = [scenarios.read_flags(text) for text in question.flags]
    asked = asked_setups(question, workload, tried) if any(question) else []
    plan = _without_replays(workload)
    plan.warnings += question_warnings(question, workload)
    if scenarios.obstacle:
        plan.doubts.append(scenarios.obstacle)
        return plan
    today = workload.today
    if asked:
        _answer(plan, scenarios, asked)
    elif today:
        _rank_likely_changes(plan, scenarios, today)
    base = today or (asked[0] if asked else ONE_UNLIMITED_SERVER)
    # On vLLM, each point of a curve takes a replay.
    if (all_curves or (whole_curves and scenarios.model)) and not plan.doubts:
        plan.curves = curves_through(base, scenarios, with_routing=all_curves)
        if not scenarios.model and base.servers > 1 and base.routing != CACHE_AWARE:
            routed = base.changed(routing=CACHE_AWARE)
            plan.curves += curves_through(routed, scenarios, with_routing=False)
        flagged = (each.scenario.engine_flags for each in plan.changes)
        if not scenarios.model and (flags := next(filter(None, flagged), None)):
            best = base._replace(flags=tuple(flags.items()))
            plan.curves += curves_through(best, scenarios, with_routing=False)
    if not (asked or today):
        _answer(plan, scenarios, ladder(scenarios, plan.curves[0] if scenarios.model else None))
    plan.read_as += scenarios.how_replayed()
    plan.warnings += [*scenarios.left_out, *scenarios.warnings(plan.scenarios)]
    _raise_ceiling(plan, workload)
    return plan


def _choose_engine(workload: Workload, layout: str | None) -> None:
    if layout is not None and layout not in SANDBOX_LAYOUTS:
        raise UserError(f"{layout!r} is not one of {', '.join(SANDBOX_LAYOUTS)}")
    if layout and workload.today:
        raise UserError("--layout is for a trace. A recording's engines have described their own")
    if workload.today is None:
        block_bytes = round((workload.bytes_per_token or 0) * workload.block_size)
        workload.engines = [sandbox_engine(layout or "full", workload.block_size, block_bytes)]
        workload.read_as += [f"served one at a time by the {layout} layout"] if layout else []
    workload.engines = described_engines(workload)


def _without_replays(workload: Workload) -> Plan:
    routed = [request for request in workload.requests if request.is_routed]
    counted = sum(request.counts for request in routed)
    return Plan(
        read_as=list(workload.read_as),
        requests=counted,
        warm_up_requests=len(routed) - counted,
        seconds=workload.seconds,
        block_size=workload.block_size,
        bytes_per_token=workload.bytes_per_token,
        prompt_tokens=workload.prompt_tokens,
        ceiling_hit_tokens=ceiling_hit_tokens(workload),
        observed_hit_tokens=workload.observed_hit_tokens,
        today=None,
        doubts=list(workload.obstacles),
        changes=[],
        scenarios=[],
        curves=[],
        warnings=list(workload.warnings),
        model=workload.model,
        cache_groups=len(workload.engines[-1].managers) if workload.engines else 1,
        tier_bytes_per_token=tier_bytes_per_token(workload),
    )


def _check(plan: Plan, workload: Workload, today: Scenario | str) -> None:
    plan.today = today if isinstance(today, Scenario) else None
    doubt = today if isinstance(today, str) else doubt_about(today.hit_tokens, workload)
    plan.doubts += [doubt] if doubt else []


def _answer(plan: Plan, scenarios: Scenarios, asked: list[Setup]) -> None:
    today = scenarios.workload.today
    replayed = scenarios.replay([today, *asked] if today else asked)
    if today:
        _check(plan, scenarios.workload, replayed[today])
        sizes = {0, *today.offload_blocks}
        if not scenarios.knows_tier and any(set(each.offload_blocks) - sizes for each in asked):
            plan.doubts.append("the offload tier's rules are not known, so neither is another size")
    if today and plan.today is None:
        return
    for setup in asked:
        scenario = replayed[setup]
        if isinstance(scenario, str):
            raise UserError(scenario)
        plan.scenarios.append(scenario)
    if scenarios.model and (doubt := scenarios.doubt_about_vllm()):
        plan.doubts.append(f"on vLLM's scheduler, {doubt}")


def _rank_likely_changes(plan: Plan, scenarios: Scenarios, today: Setup) -> None:
    point = plan.prompt_tokens / 100
    if scenarios.model:  # the check costs nothing, and may save the rest
        _check(plan, scenarios.workload, scenarios.replay([today])[today])
    has_room = (
        plan.ceiling_hit_tokens - (plan.observed_hit_tokens or 0) >= LEAST_GAIN_POINTS * point
    )
    engines = scenarios.workload.engines
    singles = [[each] for each in likely_changes(today, engines, knows_tier=scenarios.knows_tier)]
    if has_room and not plan.doubts and (plan.today is None or plan.today.filled):
        singles += _flag_options(scenarios, today)
    pairs = list(likely_pairs(today, engines))
    options = [] if plan.doubts else [*(each for ways in singles for each in ways), *pairs]
    replayed = scenarios.replay([today, *(option.setup for option in options)])
    if not scenarios.model:
        _check(plan, scenarios.workload, replayed[today])
    plan.scenarios = [plan.today] if plan.today else []
    if plan.today is None or plan.doubts:
        return
    doubt = scenarios.doubt_about_vllm()
    changes = {}
    for name, cost, setup in options:
        scenario = replayed[setup]
        if isinstance(scenario, str) or (doubt and scenario.replayed_on == "vllm"):
            scenarios.left_out.append(f"{name} is left out: {doubt or scenario}")
            continue
        saved = scenario.hit_tokens - plan.today.hit_tokens
        hourly = round(saved * 3600 / plan.seconds) if plan.seconds >= 1 else None
        changes[name] = Change(name, scenario, saved, hourly, cost)
    plan.scenarios += [change.scenario for change in changes.values()]

    def changes_of(some: list[Option]) -> list[Change]:
        return [changes[each.name] for each in some if each.name in changes]

    plan.changes = _rank(list(map(changes_of, singles)), changes_of(pairs), point)


def _flag_options(scenarios: Scenarios, today: Setup) -> Iterator[list[Option]]:
    """The likely flags that the installed vLLM takes too."""
    for cost, texts in likely_flags(scenarios.workload) if scenarios.workload.engines else ():
        if scenarios.no_vllm:
            scenarios.left_out.append(
                f"{texts[0]} could gain, but that takes vLLM's scheduler, and {scenarios.no_vllm}"
            )
            continue
        options = []
        for text in texts:
            try:
                tried = scenarios.read_flags(text)
            except ReplayError:
                raise
            except UserError:  # the installed release does not take this flag
                continue
            options.append(Option(as_text(tried.flags), cost, tried.applied_to(today)))
        yield options


def _rank(singles: list[list[Change]], pairs: list[Change], point: float) -> list[Change]:
    """The changes that gain, best first. A pair has to do clearly better than any single one.

    Of several ways to make one change, the first is listed that no other beats by much.
    """
    least_gain = LEAST_GAIN_POINTS * point
    ranked = []
    for ways in singles:
        most = max((each.saved_tokens for each in ways), default=0)
        good = [each for each in ways if each.saved_tokens >= max(least_gain, most - least_gain)]
        ranked += good[:1]
    best_single = max((change.saved_tokens for change in ranked), default=0)
    worth_a_pair = best_single + _LEAST_PAIR_GAIN_POINTS * point
    ranked += [each for each in pairs if each.saved_tokens >= worth_a_pair]
    return sorted(ranked, key=lambda change: -change.saved_tokens)


def _raise_ceiling(plan: Plan, workload: Workload) -> None:
    """A CPU tier also supplies the last block of a prompt that has no partial one."""
    points = (point for curve in plan.curves for point in curve.points)
    shown: list[Scenario | Point | None] = [plan.today, *plan.scenarios, *points]
    best = max((each.hit_tokens for each in shown if each), default=0)
    if best > plan.ceiling_hit_tokens:
        plan.ceiling_hit_tokens = max(best, ceiling_hit_tokens(workload, with_tier=True))
