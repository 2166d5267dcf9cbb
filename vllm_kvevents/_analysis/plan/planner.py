"""Replays the recorded setup as a check, and then the others."""

from collections.abc import Callable, Iterator

from .choices import ONE_UNLIMITED_SERVER, Question, asked_setups, likely_changes, likely_pairs
from .lru_stack import Curve
from .replay import Outcome, Replayer, ceiling_hit_blocks
from .results import Change, Plan, Point, Scenario, SizeCurve
from .setups import CACHE_AWARE, UNLIMITED, Setup, mean_size
from .workload import Workload

MAX_MISMATCH_POINTS = 3
LEAST_GAIN_POINTS = 0.5
_LEAST_PAIR_GAIN_POINTS = 3
_CURVE_POINTS = 64
_ROUTED_CURVE_POINTS = 9  # cache-aware routing depends on the size, so each takes a replay
_LADDER_RUNGS = 10


def make_plan(
    workload: Workload,
    question: Question,
    *,
    layout: str | None = None,
    all_curves: bool = False,
    progress: Callable[[float], None] = lambda done: None,
) -> Plan:
    """Answer the question, or if it is empty, say what is worth doing.

    Args:
        workload: the requests.
        question: the setups to replay.
        all_curves: give every curve that a page shows, though that takes further replays.
        progress: is given the fraction of each replay that is done.

    Raises:
        UserError: the question does not fit the workload.
    """
    asked = asked_setups(question, workload) if any(question) else []
    planner = _Planner(workload, progress)
    wants_curves = all_curves or not asked
    plan = planner.check(follow_tier=wants_curves)
    base = workload.today or (asked[0] if asked else ONE_UNLIMITED_SERVER)
    if wants_curves and not plan.doubts:
        plan.curves = list(planner.curves(base, with_routing=all_curves))
    if asked:
        plan.scenarios = [planner.scenario(setup) for setup in asked]
    elif plan.today is None:
        plan.scenarios = [planner.scenario(setup) for setup in _ladder(plan.curves[0])]
    elif plan.doubts:
        plan.scenarios = [plan.today]
    else:
        singles = [planner.change(name, setup, plan.today) for name, setup in likely_changes(base)]
        pairs = [planner.change(name, setup, plan.today) for name, setup in likely_pairs(base)]
        plan.scenarios = [plan.today, *(change.scenario for change in (*singles, *pairs))]
        plan.changes = _rank(singles, pairs, tokens_per_point=plan.prompt_tokens / 100)
    plan.warnings += planner.warnings()
    shown: list[Scenario | Point] = [
        *plan.scenarios,
        *(point for curve in plan.curves for point in curve.points),
    ]
    if any(each and each.hit_tokens > plan.ceiling_hit_tokens for each in (plan.today, *shown)):
        plan.ceiling_hit_tokens = ceiling_hit_blocks(workload, with_tier=True) * plan.block_size
    return plan


def _rank(singles: list[Change], pairs: list[Change], tokens_per_point: float) -> list[Change]:
    """The changes that gain, best first. A pair has to do clearly better than any single one."""
    best_single = max(0, *(change.saved_tokens for change in singles))
    worth_a_pair = best_single + _LEAST_PAIR_GAIN_POINTS * tokens_per_point
    ranked = [each for each in singles if each.saved_tokens >= LEAST_GAIN_POINTS * tokens_per_point]
    ranked += [each for each in pairs if each.saved_tokens >= worth_a_pair]
    return sorted(ranked, key=lambda change: -change.saved_tokens)


def _ladder(curve: SizeCurve) -> list[Setup]:
    """Round sizes, each twice the last, up to one that is as good as no limit."""
    sizes = [*(1 << power for power in range(1, 7)), *(125 << power for power in range(40))]
    sizes = [size for size in sizes if curve.points[0].blocks <= size < 2 * curve.points[-1].blocks]
    sizes = sizes[-_LADDER_RUNGS:]
    return [ONE_UNLIMITED_SERVER.changed(blocks=each) for each in sizes]


class _Planner:
    def __init__(self, workload: Workload, progress: Callable[[float], None]) -> None:
        self._workload = workload
        self._progress = progress
        self._replayer = Replayer(workload, progress)
        self._has_unfilled = False
        self._crowded: list[int] = []  # sizes below what the running requests held

    def check(self, *, follow_tier: bool) -> Plan:
        """A plan that has only the ceiling, and the recorded setup as observed and replayed."""
        workload = self._workload
        doubts = list(workload.obstacles)
        today = None
        if workload.today is not None:
            self._replayer.with_curves(workload.today, tier=follow_tier)
            if any(workload.today.offload_blocks):
                self._choose_tier_model(workload.today)
            today = self.scenario(workload.today)
            mismatch = self._mismatch_points(self._replayer, workload.today)
            if mismatch > MAX_MISMATCH_POINTS:
                doubts.append(
                    f"the replay of the recorded setup is {mismatch:.1f} points from what was "
                    f"observed, which is more than {MAX_MISMATCH_POINTS}"
                )
        routed = [request for request in workload.requests if request.is_routed]
        counted = sum(request.counts for request in routed)
        return Plan(
            read_as=workload.read_as,
            requests=counted,
            warm_up_requests=len(routed) - counted,
            seconds=workload.seconds,
            block_size=workload.block_size,
            bytes_per_token=workload.bytes_per_token,
            prompt_tokens=workload.prompt_tokens,
            ceiling_hit_tokens=self._tokens(ceiling_hit_blocks(workload)),
            observed_hit_tokens=workload.observed_hit_tokens,
            today=today,
            doubts=doubts,
            changes=[],
            scenarios=[],
            curves=[],
            warnings=list(workload.warnings),
            model=workload.model,
        )

    def scenario(self, setup: Setup) -> Scenario:
        """The setup's figures. What qualifies them goes into `warnings`."""
        outcome = self._replayer.outcome(setup)
        self._has_unfilled |= not _is_filled(setup, outcome)
        if min(setup.blocks) < outcome.most_held and setup != self._workload.today:
            self._crowded.append(min(setup.blocks))
        return self._figures(setup, outcome)

    def change(self, name: str, setup: Setup, today: Scenario) -> Change:
        """What going from today's setup to `setup` saves."""
        scenario = self.scenario(setup)
        saved = scenario.hit_tokens - today.hit_tokens
        seconds = self._workload.seconds
        return Change(
            name, scenario, saved, round(saved * 3600 / seconds) if seconds >= 1 else None
        )

    def curves(self, base: Setup, *, with_routing: bool) -> Iterator[SizeCurve]:
        """The curves through `base`. With `with_routing`, also that of cache-aware routing."""
        is_sized = UNLIMITED not in base.blocks
        if base.routing == CACHE_AWARE and base.servers > 1:
            base = base._replace(routing=ONE_UNLIMITED_SERVER.routing)
        outcome = self._replayer.with_curves(base, tier=is_sized)
        figures = self._figures(base, outcome)
        longest = max(
            request.end[1] + request.unnamed_blocks for request in self._workload.requests
        )
        smallest = min(longest + 2, *base.blocks)  # vLLM does not start with less
        size_curve = self._curve("blocks", figures, outcome.size_curve, smallest, outcome.fills)
        yield size_curve
        if outcome.tier_curve is not None:
            # A tier has the GPU's blocks too, so it gains nothing until it is larger.
            least = (min(base.blocks) + 1) // 2 if is_sized else smallest
            least = min([least, *filter(None, base.offload_blocks)])
            curve = outcome.tier_curve
            yield self._curve("offload_blocks", figures, curve, least, outcome.fills_tier)
        if with_routing and base.servers > 1:
            yield self._routed_curve(base._replace(routing=CACHE_AWARE), size_curve)

    def warnings(self) -> Iterator[str]:
        """What qualifies the scenarios so far."""
        if self._has_unfilled:
            yield (
                "the input is too short to fill the caches that are marked as never full, so a "
                "longer one may give them another hit rate"
            )
        if self._crowded:
            yield (
                f"a cache of {max(self._crowded):,} blocks cannot always hold the requests that "
                "run on it. vLLM would queue, preempt or refuse some, so its figure is less certain"
            )

    def _choose_tier_model(self, today: Setup) -> None:
        """No event says whether a tier keeps replies, so take the model that fits better."""
        other = Replayer(self._workload, self._progress, tier_keeps_replies=True)
        if self._mismatch_points(other, today) < self._mismatch_points(self._replayer, today):
            self._replayer = other

    def _mismatch_points(self, replayer: Replayer, today: Setup) -> float:
        predicted = self._tokens(replayer.outcome(today).hit_blocks)
        observed = self._workload.observed_hit_tokens or 0
        return 100 * abs(predicted - observed) / self._workload.prompt_tokens

    def _figures(self, setup: Setup, outcome: Outcome) -> Scenario:
        hit_tokens = self._tokens(outcome.hit_blocks)
        return Scenario(
            setup.servers,
            _limit(setup.blocks),
            _limit(setup.offload_blocks),
            setup.routing,
            hit_tokens,
            hit_tokens / self._workload.prompt_tokens,
            outcome.imbalance,
            filled=_is_filled(setup, outcome),
        )

    def _curve(
        self, varies: str, base: Scenario, curve: Curve, smallest: int, fills: int
    ) -> SizeCurve:
        def point(size: int) -> Point:
            return Point(size, self._tokens(curve.hit_blocks(size)))

        own_size = base.blocks if varies == "blocks" else base.offload_blocks
        enough = curve.least_size_for(curve.hit_blocks(UNLIMITED))
        largest = max(round(1.25 * enough), 4 * smallest, 4 * (own_size or 0))
        points = list(map(point, _spread(smallest, largest, _CURVE_POINTS)))
        knee = curve.knee(smallest)
        return SizeCurve(varies, base, points, None if knee is None else point(knee), fills)

    def _routed_curve(self, base: Setup, like: SizeCurve) -> SizeCurve:
        sizes = _spread(like.points[0].blocks, like.points[-1].blocks, _ROUTED_CURVE_POINTS)
        points = []
        for size in sorted({*sizes, mean_size(base.blocks)} - {UNLIMITED}):
            outcome = self._replayer.outcome(base.changed(blocks=size))
            points.append(Point(size, self._tokens(outcome.hit_blocks)))
        figures = self._figures(base, self._replayer.outcome(base))
        return SizeCurve("blocks", figures, points, None, outcome.fills)

    def _tokens(self, blocks: int) -> int:
        return blocks * self._workload.block_size


def _is_filled(setup: Setup, outcome: Outcome) -> bool:
    pairs = ((min(setup.blocks), outcome.fills), (min(setup.offload_blocks), outcome.fills_tier))
    return not any(fills < size < UNLIMITED for size, fills in pairs)


def _limit(sizes: tuple[int, ...]) -> int | None:
    return None if UNLIMITED in sizes else mean_size(sizes)


def _spread(smallest: int, largest: int, count: int) -> list[int]:
    """Sizes that are evenly spaced on a logarithmic axis."""
    ratio = largest / smallest
    return sorted({round(smallest * ratio ** (index / (count - 1))) for index in range(count)})
