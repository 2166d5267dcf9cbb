"""What `plan` shows."""

from collections.abc import Iterator

from .._analysis.advice.curves import KNEE_SHARE, SizeCurve
from .._analysis.advice.ranking import LEAST_GAIN_POINTS
from .._analysis.replay.replayer import Scenario
from .._analysis.replay.routing import LOAD_BOUND
from .._analysis.replay.schedulers import as_flags
from .._requests.workload import CACHE_AWARE
from .curve_chart import curve_chart
from .document import Chart, Document, Headline, Paragraph, Part, RankedItem, Ranking, Remark, Table
from .numbers import count_of, duration, short
from .plan import Plan, PlanChange

_CHART_TITLES = {
    "blocks": "Hit rate by each server's GPU cache",
    "offload_blocks": "Hit rate by each server's CPU tier",
}
_OPTIONS_FOR_A_TRACE = (
    "A trace names no setup. For a fleet or a CPU tier, give --servers, --blocks, "
    "--offload-blocks and --routing. For a hybrid model, give --layout."
)


def plan_document(plan: Plan, *, was_asked: bool = False) -> Document:
    """Each model's plan. `was_asked` says that the user chose the scenarios."""
    parts: list[Part] = []
    for of_one_model in (plan, *plan.other_models):
        if plan.other_models:
            parts.append(Paragraph([_heading(of_one_model)]))
        parts += _parts(of_one_model, was_asked)
    return parts


def charts(plan: Plan, varies: str) -> list[Chart]:
    """The chart of the plan's curves that vary this size, if the plan has any."""
    title = _CHART_TITLES[varies]
    curves = [curve for curve in plan.curves if curve.varies == varies]
    return [Chart(title, curve_chart(plan, curves, title))] if curves else []


def _parts(plan: Plan, was_asked: bool) -> Iterator[Part]:
    verdict = "Not to be relied on, so nothing is ranked" if plan.scenarios else "Nothing is ranked"
    yield Paragraph([_scope(plan)])
    yield Paragraph([*_standing(plan), *(Remark(f"{verdict}: {why}.") for why in plan.doubts)])
    if plan.changes:
        items = [
            RankedItem(_gain(plan, change), f"Cost: {change.cost}.") for change in plan.changes
        ]
        yield Ranking(items, "What would gain most")
    elif plan.today and not (was_asked or plan.doubts):
        yield Paragraph([_why_nothing_is_ranked(plan)])
    for varies in _CHART_TITLES:
        yield from charts(plan, varies)
    if was_asked or not plan.doubts:
        yield scenario_table(plan)
    if not was_asked:  # a trace has no setup of today, and its scenarios are its curve
        for curve in plan.curves:
            rises = curve.points[0].hit_tokens < curve.points[-1].hit_tokens
            if curve.base == plan.today and rises:
                yield _curve_table(plan, curve)
    notes = [*_settling_note(plan), *_knees(plan), *_routing_note(plan)]
    if plan.observed_hit_tokens is None and not was_asked:
        notes.append(_OPTIONS_FOR_A_TRACE)
    yield Paragraph(notes)
    yield Paragraph([Remark(f"Warning: {text.removesuffix('.')}.") for text in plan.warnings])


def _heading(plan: Plan) -> str:
    """What tells one model's plan from the others'."""
    return f"Model {plan.model}" if plan.model else "Servers that name no model"


def _scope(plan: Plan) -> str:
    """What was read, and how it was understood."""
    over = f" over {duration(plan.seconds)}" if plan.seconds else ""
    line = f"{plan.requests:,} requests with {short(plan.prompt_tokens)} prompt tokens{over}"
    if plan.warm_up_requests:
        line += f", after {plan.warm_up_requests:,} that only warm the caches"
    return f"{line}. Read as {'; '.join(plan.read_as)}."


def _standing(plan: Plan) -> Iterator[str | Headline]:
    """Today's setup, its hit rate as observed and as replayed, and the ceiling."""
    today = plan.today
    if today is not None and plan.observed_hit_tokens is not None:
        yield f"Today: {_fleet(plan, today, no_limit='unknown size')}."
        yield Headline(
            f"Hit rate: {plan.rate(plan.observed_hit_tokens)} observed, "
            f"{plan.rate(today.hit_tokens)} predicted by replaying this setup."
        )
    elif plan.observed_hit_tokens is not None:
        yield Headline(f"Hit rate: {plan.rate(plan.observed_hit_tokens)} observed.")
    kept = "" if plan.shows_tokens else " that keeps every window and state"
    most = plan.rate(plan.ceiling_hit_tokens, plan.began_warm)
    ceiling = f"Ceiling: {most}, with one unlimited cache{kept}."
    yield Headline(ceiling) if plan.observed_hit_tokens is None else ceiling


def _why_nothing_is_ranked(plan: Plan) -> str:
    if any(scenario.at_least for scenario in plan.scenarios):
        return f"No change has gained {LEAST_GAIN_POINTS} points of hit rate so far."
    return f"No change that was tried gains {LEAST_GAIN_POINTS} points of hit rate."


def _settling_note(plan: Plan) -> Iterator[str]:
    """What "at least" means, and how far sampling may have put the gains off."""
    times = [scenario.watch_seconds for scenario in plan.scenarios if scenario.at_least]
    if times:
        words = (
            f'"At least" marks a cache that these {duration(plan.seconds)} of warm servers are too '
            "short to judge."
        )
        seconds = None if None in times else max(filter(None, times), default=None)
        yield f"{words} At this pace, {duration(seconds)} would do." if seconds else words
    if error := max((scenario.error_tokens for scenario in plan.scenarios), default=0):
        points = 100 * error / plan.prompt_tokens
        yield f"The gains have sampling errors of up to {points:.1f} points."


def _knees(plan: Plan) -> Iterator[str]:
    """Where each curve flattens."""
    for curve in plan.curves:
        if curve.knee is not None:
            what = "GPU cache" if curve.varies == "blocks" else "CPU tier"
            size = _size(plan, curve.knee.blocks, in_tier=curve.varies != "blocks")
            yield (
                f"Knee of the {what}: {plan.rate(curve.knee.hit_tokens)} at "
                f"{size} a server, where the curve has made "
                f"{KNEE_SHARE:.0%} of its rise."
            )


def _routing_note(plan: Plan) -> Iterator[str]:
    """What the cache-aware figures assume, if there are any."""
    shown = [*plan.scenarios, *(curve.base for curve in plan.curves)]
    if any(scenario.routing == CACHE_AWARE and scenario.servers > 1 for scenario in shown):
        yield (
            "Cache-aware routing sends each request to its longest cached prefix, and no server "
            f"more than {LOAD_BOUND} times the mean of recent requests. Real routers can fall "
            "short of it."
        )


def scenario_table(plan: Plan) -> Table:
    """One row for each scenario. The gain over today is left out if it cannot be believed."""
    columns: dict[str, list[str]] = {}
    for scenario in plan.scenarios:
        for header, cell in _cells(plan, scenario):
            columns.setdefault(header, []).append(cell)
    rows = list(zip(*columns.values(), strict=True))
    return Table("Scenarios, with each server's sizes", list(columns), rows)


def _curve_table(plan: Plan, curve: SizeCurve, rows: int = 8) -> Table:
    """A few points of a curve."""
    what = "GPU cache" if curve.varies == "blocks" else "CPU tier"
    step = max(1, (len(curve.points) - 1) // (rows - 1))
    points = curve.points[::step]
    headers = ["blocks", *(f">{point.blocks:,}" for point in points)]
    rates = ["hit rate", *(plan.rate(point.hit_tokens, point.at_least) for point in points)]
    return Table(f"Hit rate by each server's {what}", headers, [rates])


def _fleet(plan: Plan, scenario: Scenario, *, no_limit: str = "unlimited size") -> str:
    """A setup's servers and sizes in words."""

    def sized(blocks: int | None, *, in_tier: bool = False) -> str:
        return no_limit if blocks is None else _size(plan, blocks, in_tier=in_tier)

    words = f"{count_of(scenario.servers, 'server')} of {sized(scenario.blocks)}"
    if scenario.offload_blocks != 0:
        words += f", with an offload tier of {sized(scenario.offload_blocks, in_tier=True)}"
    return words


def _size(plan: Plan, blocks: int, *, in_tier: bool = False) -> str:
    """A cache's size in blocks, tokens and, if a token's bytes are known, GiB."""
    others = [f"{short(blocks * plan.block_size)} tokens"] if plan.shows_tokens else []
    others += [f"{plan.gibibytes(blocks, in_tier=in_tier)} GiB"] if plan.shows_memory else []
    return f"{blocks:,} blocks" + (f" ({', '.join(others)})" if others else "")


def _gain(plan: Plan, change: PlanChange) -> str:
    before = plan.rate(change.scenario.hit_tokens - change.saved_tokens)
    saving = f"{short(change.saved_tokens)} fewer tokens computed"
    if change.saved_tokens_per_hour is not None:
        saving = f"{short(change.saved_tokens_per_hour)} fewer tokens computed an hour"
    after = plan.rate(change.scenario.hit_tokens, change.scenario.at_least)
    return f"{change.name}: {before} to {after}, {saving}"


def _cells(plan: Plan, scenario: Scenario) -> Iterator[tuple[str, str]]:
    blocks = scenario.blocks
    tier = scenario.offload_blocks
    yield ">servers", str(scenario.servers)
    yield ">blocks", "no limit" if blocks is None else f"{blocks:,}"
    if plan.shows_tokens:
        yield ">tokens", "-" if blocks is None else short(blocks * plan.block_size)
    if plan.shows_memory:
        yield ">GiB", "-" if blocks is None else plan.gibibytes(blocks)
    if any(other.offload_blocks != 0 for other in plan.scenarios):
        yield ">tier blocks", "no limit" if tier is None else f"{tier:,}"
        if plan.shows_memory:
            yield ">tier GiB", "-" if tier is None else plan.gibibytes(tier, in_tier=True)
    has_fleets = any(other.servers > 1 for other in plan.scenarios)
    if has_fleets:
        yield "routing", scenario.routing
    yield ">hit rate", plan.rate(scenario.hit_tokens, scenario.at_least)
    if plan.today is not None and not plan.doubts:
        yield ">points", f"{100 * (scenario.hit_rate - plan.today.hit_rate):+.1f}"
    if has_fleets:
        yield ">imbalance", f"{scenario.imbalance:.2f}"
    flags = as_flags(tuple(scenario.engine_flags.items()))
    remarks = {"today": scenario == plan.today, "never full": not scenario.filled}
    remarks[flags] = bool(flags)
    yield "", ", ".join(remark for remark, applies in remarks.items() if applies)
