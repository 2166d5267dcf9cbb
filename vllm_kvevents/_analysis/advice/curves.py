"""Hits against the size of a cache."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import msgspec

from ..._requests.workload import (
    CACHE_AWARE,
    ONE_UNLIMITED_SERVER,
    ROUND_ROBIN,
    UNLIMITED,
    Setup,
    Workload,
    mean_size,
)
from ..replay.quick import QuickModel
from ..replay.replayer import Replayer, Scenario

KNEE_SHARE = 0.9
_CURVE_POINTS = 64
_ROUTED_CURVE_POINTS = 9  # cache-aware routing depends on the size, so each point takes a replay
_FACTORS_ON_VLLM = (0.5, 1, 2, 4, 8)
_ROUND_SIZES = (*(1 << power for power in range(1, 7)), *(125 << power for power in range(40)))
_ROUND_SIZES_SHOWN = 10
_ROUND_SIZES_ON_VLLM = 6


class Point(msgspec.Struct):
    """The hits at one size. `at_least` is as for a scenario."""

    blocks: int
    hit_tokens: int
    at_least: bool = False


class SizeCurve(msgspec.Struct):
    """Hits against one size of a setup, which keeps its other settings.

    Attributes:
        varies: "blocks" or "offload_blocks".
        base: the setup.
        points: the hits at some sizes.
        knee: the least size that gives 90% of the gain from the first point to no limit. None
            if there is no gain, or if the hits with no limit have not settled.
        filled_blocks: the largest cache that the input is long enough to fill.
    """

    varies: str
    base: Scenario
    points: list[Point]
    knee: Point | None
    filled_blocks: int


def curves_through(base: Setup, replayer: Replayer, *, with_routing: bool) -> list[SizeCurve]:
    """The curves that keep the other settings of `base`.

    With `with_routing`, the quick model adds the curve of cache-aware routing.
    """
    if replayer.quick is not None and not base.flags:
        return list(_quick_curves(base, replayer, replayer.quick, with_routing))
    size_today = mean_size(base.blocks)
    if size_today == UNLIMITED:
        sizes = [setup.blocks[0] for setup in round_sizes(replayer.workload, None)]
    else:
        sizes = [round(factor * size_today) for factor in _FACTORS_ON_VLLM]
    setups = [base if size == size_today else base.changed(blocks=size) for size in sizes]
    replayed = replayer.replay([base, *setups])
    base_scenario = replayed[base]
    scenarios = [found for found in map(replayed.get, setups) if isinstance(found, Scenario)]
    if not isinstance(base_scenario, Scenario) or len(scenarios) < 2:
        return []
    points = [_point(scenario.blocks or 0, scenario) for scenario in scenarios]
    filled = max((scenario.blocks or 0 for scenario in scenarios if scenario.filled), default=0)
    return [SizeCurve("blocks", base_scenario, points, None, filled)]


def round_sizes(workload: Workload, curve: SizeCurve | None) -> list[Setup]:
    """One server in round sizes, up to a size that is as good as no limit.

    Args:
        workload: the requests.
        curve: the quick model's curve. Without one, each size takes a replay, so there are fewer.
    """
    if curve is not None:
        smallest, largest = curve.points[0].blocks, curve.points[-1].blocks
        sizes = [size for size in _ROUND_SIZES if smallest <= size < 2 * largest]
        sizes = sizes[-_ROUND_SIZES_SHOWN:]
    else:
        groups = len(workload.engines[-1].managers)
        smallest = groups * _least_cache(workload)
        largest = max(2 * smallest, groups * _distinct_blocks(workload))
        sizes = [size for size in _ROUND_SIZES if smallest <= size < 2 * largest]
        stride = 1 + (len(sizes) - 1) // _ROUND_SIZES_ON_VLLM
        sizes = sorted(sizes[::-stride])
    return [ONE_UNLIMITED_SERVER.changed(blocks=size) for size in sizes]


def _least_cache(workload: Workload) -> int:
    """vLLM does not start with fewer blocks than the longest request takes, and its null block."""
    return max(request.end[1] + request.unnamed_blocks for request in workload.requests) + 2


def _distinct_blocks(workload: Workload) -> int:
    lengths: dict[int, int] = {}  # of the branches
    for request in workload.requests:
        for branch, start, end in workload.tree.path(request.end):
            lengths[branch] = max(lengths.get(branch, 0), end - start)
    return sum(lengths.values())


def _quick_curves(
    base: Setup, replayer: Replayer, model: QuickModel, with_routing: bool
) -> Iterator[SizeCurve]:
    is_sized = UNLIMITED not in base.blocks
    sample = replayer.workload.sample
    if base.routing == CACHE_AWARE and base.servers > 1:
        base = base._replace(routing=ROUND_ROBIN)
    run = model.run_for(base, with_tier=is_sized, with_queues=True)
    smallest = min(sample * _least_cache(replayer.workload), *base.blocks)
    gpu_curve = _quick_curve("blocks", base, replayer, smallest, sample * run.filled_blocks)
    yield gpu_curve
    if (is_sized or any(base.offload_blocks)) and replayer.knows_tier:
        # A tier has the GPU's blocks too, so a tier gains nothing until it is the larger one.
        smallest_tier = (min(base.blocks) + 1) // 2 if is_sized else smallest
        smallest_tier = min([smallest_tier, *filter(None, base.offload_blocks)])
        filled_blocks = sample * run.filled_tier_blocks
        yield _quick_curve("offload_blocks", base, replayer, smallest_tier, filled_blocks)
    if with_routing and base.servers > 1:
        routed = base._replace(routing=CACHE_AWARE)
        sizes = _spread(smallest, gpu_curve.points[-1].blocks, _ROUTED_CURVE_POINTS)
        sizes = sorted({*sizes, mean_size(base.blocks)} - {UNLIMITED})
        points = [
            _point(size, replayer.quick_scenario(routed.changed(blocks=size))) for size in sizes
        ]
        filled_blocks = sample * model.run_for(routed.changed(blocks=sizes[-1])).filled_blocks
        yield SizeCurve("blocks", replayer.quick_scenario(routed), points, None, filled_blocks)


def _quick_curve(
    varies: str, base: Setup, replayer: Replayer, smallest: int, filled_blocks: int
) -> SizeCurve:
    @cache
    def point(size: int) -> Point:
        setup = (
            base.changed(blocks=size) if varies == "blocks" else base.changed(offload_blocks=size)
        )
        return _point(size, replayer.quick_scenario(setup))

    scenario = replayer.quick_scenario(base)
    own_size = scenario.blocks if varies == "blocks" else scenario.offload_blocks
    unlimited = point(UNLIMITED)
    enough = filled_blocks
    if not unlimited.at_least:
        enough = _least_size_for(unlimited.hit_tokens, point, filled_blocks)
    largest = max(round(1.25 * enough), 4 * smallest, 4 * (own_size or 0))
    points = list(_rising(map(point, _spread(smallest, largest, _CURVE_POINTS))))
    gain = unlimited.hit_tokens - points[0].hit_tokens
    knee = None
    if gain > 0 and not unlimited.at_least:
        knee = point(_least_size_for(points[0].hit_tokens + KNEE_SHARE * gain, point, enough))
    return SizeCurve(varies, scenario, points, knee, filled_blocks)


def _point(size: int, scenario: Scenario) -> Point:
    return Point(size, scenario.hit_tokens, scenario.at_least)


def _least_size_for(hit_tokens: float, point: Callable[[int], Point], most: int) -> int:
    return bisect_left(range(2 * most), hit_tokens, key=lambda size: point(size).hit_tokens)


def _rising(points: Iterable[Point]) -> Iterator[Point]:
    """A larger cache hits at least as much as a smaller one, though it was counted on less."""
    most = 0
    for point in points:
        most = max(most, point.hit_tokens)
        yield msgspec.structs.replace(point, hit_tokens=most)


def _spread(smallest: int, largest: int, count: int) -> list[int]:
    """Sizes that are evenly spaced on a logarithmic axis."""
    ratio = largest / smallest
    return sorted({round(smallest * ratio ** (index / (count - 1))) for index in range(count)})
