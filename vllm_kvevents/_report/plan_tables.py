"""A plan as sentences and tables. The terminal and the page both show these."""

from collections.abc import Iterator

from .._analysis.advice.curves import SizeCurve
from .._analysis.advice.ranking import LEAST_GAIN_POINTS
from .._analysis.replay.lru_stack import KNEE_SHARE
from .._analysis.replay.replayer import Scenario
from .._analysis.replay.routing import LOAD_BOUND
from .._analysis.replay.schedulers import as_text
from .._requests.workload import CACHE_AWARE
from .._text import printable
from .plan import Plan, PlanChange
from .tables import Table, duration, share, short

_LEAST_BYTES_OF_A_REAL_TOKEN = 64


def heading(plan: Plan) -> str:
    """What tells one model's plan from the others'."""
    return f"Model {printable(plan.model)}" if plan.model else "Servers that name no model"


def scope(plan: Plan) -> str:
    """What was read, and how it was understood."""
    over = f" over {duration(plan.seconds)}" if plan.seconds else ""
    line = f"{plan.requests:,} requests with {short(plan.prompt_tokens)} prompt tokens{over}"
    if plan.warm_up_requests:
        line += f", after {plan.warm_up_requests:,} that only warm the caches"
    return f"{line}. Read as {'; '.join(plan.read_as)}."


def standing(plan: Plan) -> Iterator[str]:
    """Today's setup, its hit rate as observed and as replayed, and the ceiling."""
    today = plan.today
    if today is not None and plan.observed_hit_tokens is not None:
        yield f"Today: {fleet(plan, today, no_limit='unknown size')}."
        yield (
            f"Hit rate: {rate(plan, plan.observed_hit_tokens)} observed, "
            f"{rate(plan, today.hit_tokens)} predicted by replaying this setup."
        )
    elif plan.observed_hit_tokens is not None:
        yield f"Hit rate: {rate(plan, plan.observed_hit_tokens)} observed."
    kept = "" if shows_tokens(plan) else " that keeps every window and state"
    yield f"Ceiling: {rate(plan, plan.ceiling_hit_tokens)}, with one unlimited cache{kept}."


def doubts(plan: Plan) -> list[str]:
    """Why nothing is ranked, if that is so."""
    verdict = "Not to be relied on, so nothing is ranked" if plan.scenarios else "Nothing is ranked"
    return [printable(f"{verdict}: {why}.") for why in plan.doubts]


def warnings(plan: Plan) -> list[str]:
    """What qualifies the figures."""
    return [printable(f"Warning: {warning.removesuffix('.')}.") for warning in plan.warnings]


def ranking(plan: Plan) -> list[tuple[str, str]]:
    """What each change gains and what it costs, best first."""
    return [(_gain(plan, change), f"Cost: {change.cost}.") for change in plan.changes]


def no_gain(plan: Plan) -> str:
    """What to say when changes were tried and none is worth ranking."""
    return f"No change that was tried gains {LEAST_GAIN_POINTS} points of hit rate."


def knees(plan: Plan) -> Iterator[str]:
    """Where each curve flattens."""
    for curve in plan.curves:
        if curve.knee is not None:
            what = "GPU cache" if curve.varies == "blocks" else "CPU tier"
            yield (
                f"Knee of the {what}: {rate(plan, curve.knee.hit_tokens)} at "
                f"{size(plan, curve.knee.blocks)} a server, where the curve has made "
                f"{KNEE_SHARE:.0%} of its rise."
            )


def routing_note(plan: Plan) -> Iterator[str]:
    """What the cache-aware figures assume, if there are any."""
    shown = [*plan.scenarios, *(curve.base for curve in plan.curves)]
    if any(each.routing == CACHE_AWARE and each.servers > 1 for each in shown):
        yield (
            "Cache-aware routing sends each request to its longest cached prefix, and no server "
            f"more than {LOAD_BOUND} times the mean of recent requests. Real routers can fall "
            "short of it."
        )


def scenarios(plan: Plan) -> Table:
    """One row for each scenario. The gain over today is left out if it cannot be believed."""
    columns: dict[str, list[str]] = {}
    for scenario in plan.scenarios:
        for header, cell in _cells(plan, scenario):
            columns.setdefault(header, []).append(cell)
    rows = list(zip(*columns.values(), strict=True))
    return Table("Scenarios, with each server's sizes", list(columns), rows)


def curve_table(plan: Plan, curve: SizeCurve, rows: int = 8) -> Table:
    """A few points of a curve."""
    what = "GPU cache" if curve.varies == "blocks" else "CPU tier"
    step = max(1, (len(curve.points) - 1) // (rows - 1))
    points = curve.points[::step]
    headers = ["blocks", *(f">{point.blocks:,}" for point in points)]
    rates = ["hit rate", *(rate(plan, point.hit_tokens) for point in points)]
    return Table(f"Hit rate by each server's {what}", headers, [rates])


def fleet(plan: Plan, scenario: Scenario, *, no_limit: str = "unlimited size") -> str:
    """A setup's servers and sizes in words."""

    def sized(blocks: int | None) -> str:
        return no_limit if blocks is None else size(plan, blocks)

    words = f"{scenario.servers} server{'s' * (scenario.servers > 1)} of {sized(scenario.blocks)}"
    if scenario.offload_blocks != 0:
        words += f", with an offload tier of {sized(scenario.offload_blocks)}"
    return words


def size(plan: Plan, blocks: int) -> str:
    """A cache's size in blocks, tokens and, if a token's bytes are known, GiB."""
    others = [f"{short(blocks * plan.block_size)} tokens"] if shows_tokens(plan) else []
    others += [f"{gibibytes(plan, blocks)} GiB"] if shows_memory(plan) else []
    return f"{blocks:,} blocks" + (f" ({', '.join(others)})" if others else "")


def flags_of(scenario: Scenario) -> str:
    """Its flags, to paste."""
    return printable(as_text(tuple(scenario.engine_flags.items())))


def shows_memory(plan: Plan) -> bool:
    """A sandbox's blocks take next to none."""
    return (plan.bytes_per_token or 0) >= _LEAST_BYTES_OF_A_REAL_TOKEN


def shows_tokens(plan: Plan) -> bool:
    """The tokens that a hybrid's cache holds depend on what its groups keep."""
    return plan.cache_groups == 1


def gibibytes(plan: Plan, blocks: int) -> str:
    """The GiB of this many blocks, as a number of a few digits."""
    amount = blocks * plan.block_size * (plan.bytes_per_token or 0) / (1 << 30)
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def rate(plan: Plan, hit_tokens: int) -> str:
    """Hits as a share of the prompt tokens."""
    return share(hit_tokens, plan.prompt_tokens)


def _gain(plan: Plan, change: PlanChange) -> str:
    before = rate(plan, change.scenario.hit_tokens - change.saved_tokens)
    saving = f"{short(change.saved_tokens)} fewer tokens computed"
    if change.saved_tokens_per_hour is not None:
        saving = f"{short(change.saved_tokens_per_hour)} fewer tokens computed an hour"
    after = rate(plan, change.scenario.hit_tokens)
    return printable(f"{change.name}: {before} to {after}, {saving}")


def _cells(plan: Plan, scenario: Scenario) -> Iterator[tuple[str, str]]:
    blocks = scenario.blocks
    tier = scenario.offload_blocks
    yield ">servers", str(scenario.servers)
    yield ">blocks", "no limit" if blocks is None else f"{blocks:,}"
    if shows_tokens(plan):
        yield ">tokens", "-" if blocks is None else short(blocks * plan.block_size)
    if shows_memory(plan):
        yield ">GiB", "-" if blocks is None else gibibytes(plan, blocks)
    if any(each.offload_blocks != 0 for each in plan.scenarios):
        yield ">tier blocks", "no limit" if tier is None else f"{tier:,}"
        if shows_memory(plan):
            yield ">tier GiB", "-" if tier is None else gibibytes(plan, tier)
    has_fleets = any(each.servers > 1 for each in plan.scenarios)
    if has_fleets:
        yield "routing", scenario.routing
    yield ">hit rate", rate(plan, scenario.hit_tokens)
    if plan.today is not None and not plan.doubts:
        yield ">points", f"{100 * (scenario.hit_rate - plan.today.hit_rate):+.1f}"
    if has_fleets:
        yield ">imbalance", f"{scenario.imbalance:.2f}"
    flags = flags_of(scenario)
    remarks = {"today": scenario == plan.today, "never full": not scenario.filled}
    remarks[flags] = bool(flags)
    yield "", ", ".join(remark for remark, applies in remarks.items() if applies)
