"""Hits against the size of a cache."""

from collections.abc import Iterator

from .choices import ONE_UNLIMITED_SERVER
from .lru_stack import Curve
from .replay import Replayer
from .results import Point, Scenario, SizeCurve
from .scenarios import Scenarios
from .setups import CACHE_AWARE, UNLIMITED, Setup, mean_size

_CURVE_POINTS = 64
_ROUTED_CURVE_POINTS = 9  # cache-aware routing depends on the size, so each takes a replay
_FACTORS_ON_VLLM = (0.5, 1, 2, 4, 8)
_LADDER_RUNGS = 10
_RUNGS_ON_VLLM = 6


def curves_through(base: Setup, scenarios: Scenarios, *, with_routing: bool) -> list[SizeCurve]:
    """Those that keep the other settings of `base`. `with_routing` adds cache-aware routing's."""
    if scenarios.model is not None and not base.flags:
        return list(_whole_curves(base, scenarios, scenarios.model, with_routing))
    if UNLIMITED in base.blocks:
        sizes = [each.blocks[0] for each in ladder(scenarios, None)]
    else:
        sizes = [round(factor * mean_size(base.blocks)) for factor in _FACTORS_ON_VLLM]
    setups = [
        base if size == mean_size(base.blocks) else base.changed(blocks=size) for size in sizes
    ]
    replayed = scenarios.replay([base, *setups])
    own = replayed[base]
    found = [each for each in map(replayed.get, setups) if isinstance(each, Scenario)]
    points = [Point(each.blocks or 0, each.hit_tokens) for each in found]
    filled = max((each.blocks or 0 for each in found if each.filled), default=0)
    if isinstance(own, str) or len(points) < 2:
        return []
    return [SizeCurve("blocks", own, points, None, filled)]


def ladder(scenarios: Scenarios, curve: SizeCurve | None) -> list[Setup]:
    """One server in round sizes, up to one that is as good as no limit."""
    sizes = [*(1 << power for power in range(1, 7)), *(125 << power for power in range(40))]
    if curve is not None:
        smallest, largest = curve.points[0].blocks, curve.points[-1].blocks
        sizes = [size for size in sizes if smallest <= size < 2 * largest][-_LADDER_RUNGS:]
    else:
        workload = scenarios.workload
        groups = len(workload.engines[-1].managers)
        smallest = groups * (_longest(scenarios) + 2)
        lengths: dict[int, int] = {}  # of the branches
        for request in workload.requests:
            for branch, start, end in workload.tree.path(request.end):
                lengths[branch] = max(lengths.get(branch, 0), end - start)
        largest = max(2 * smallest, groups * sum(lengths.values()))
        sizes = [size for size in sizes if smallest <= size < 2 * largest]
        sizes = sizes[:: -(1 + (len(sizes) - 1) // _RUNGS_ON_VLLM)][::-1]
    return [ONE_UNLIMITED_SERVER.changed(blocks=each) for each in sizes]


def _longest(scenarios: Scenarios) -> int:
    return max(request.end[1] + request.unnamed_blocks for request in scenarios.workload.requests)


def _whole_curves(
    base: Setup, scenarios: Scenarios, model: Replayer, with_routing: bool
) -> Iterator[SizeCurve]:
    block_size = scenarios.workload.block_size
    is_sized = UNLIMITED not in base.blocks
    if base.routing == CACHE_AWARE and base.servers > 1:
        base = base._replace(routing=ONE_UNLIMITED_SERVER.routing)
    outcome = model.with_curves(base, tier=is_sized)
    figures = scenarios.from_outcome(base, outcome)
    smallest = min(_longest(scenarios) + 2, *base.blocks)  # vLLM does not start with less
    size_curve = _curve("blocks", figures, outcome.size_curve, smallest, outcome.fills, block_size)
    yield size_curve
    if outcome.tier_curve is not None and scenarios.knows_tier:
        # A tier has the GPU's blocks too, so it gains nothing until it is larger.
        least = (min(base.blocks) + 1) // 2 if is_sized else smallest
        least = min([least, *filter(None, base.offload_blocks)])
        curve = outcome.tier_curve
        yield _curve("offload_blocks", figures, curve, least, outcome.fills_tier, block_size)
    if with_routing and base.servers > 1:
        routed = base._replace(routing=CACHE_AWARE)
        sizes = _spread(smallest, size_curve.points[-1].blocks, _ROUTED_CURVE_POINTS)
        points = []
        for size in sorted({*sizes, mean_size(base.blocks)} - {UNLIMITED}):
            outcome = model.outcome(routed.changed(blocks=size))
            points.append(Point(size, outcome.hit_blocks * block_size))
        figures = scenarios.from_outcome(routed, model.outcome(routed))
        yield SizeCurve("blocks", figures, points, None, outcome.fills)


def _curve(
    varies: str, base: Scenario, curve: Curve, smallest: int, fills: int, block_size: int
) -> SizeCurve:
    def point(size: int) -> Point:
        return Point(size, curve.hit_blocks(size) * block_size)

    own_size = base.blocks if varies == "blocks" else base.offload_blocks
    enough = curve.least_size_for(curve.hit_blocks(UNLIMITED))
    largest = max(round(1.25 * enough), 4 * smallest, 4 * (own_size or 0))
    points = list(map(point, _spread(smallest, largest, _CURVE_POINTS)))
    knee = curve.knee(smallest)
    return SizeCurve(varies, base, points, None if knee is None else point(knee), fills)


def _spread(smallest: int, largest: int, count: int) -> list[int]:
    """Sizes that are evenly spaced on a logarithmic axis."""
    ratio = largest / smallest
    return sorted({round(smallest * ratio ** (index / (count - 1))) for index in range(count)})
