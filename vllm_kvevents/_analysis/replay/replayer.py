"""The one replay: a workload's hits under any setup.

The quick model answers where it is right, because it gives a whole curve of sizes in one pass.
vLLM's own scheduler answers for the rest: hybrid models, flags, and caches in which requests queue.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import msgspec

from ..._cache.layout import OFFLOADING, EngineDescription
from ..._engine.releases import release_of
from ..._errors import UserError
from ..._requests.connectors import cpu_tier
from ..._requests.workload import ONE_UNLIMITED_SERVER, UNLIMITED, Setup, Workload, mean_size
from .quick import QuickModel, QuickOutcome
from .schedulers import FULL, ParsedFlags, Schedulers, Served, part_for_schedulers

MAX_MISMATCH_POINTS = 3
ADMISSION_WINDOW = "cache_aware_admission_window"


class Scenario(msgspec.Struct):
    """A setup and its hits. The sizes are each server's, and None is no limit.

    Attributes:
        servers: the number of servers.
        blocks: the size of the GPU cache.
        offload_blocks: the size of the CPU tier.
        routing: how requests are sent to the servers.
        hit_tokens: the hits of the requests that count.
        hit_rate: the share of the prompt tokens that hit.
        imbalance: the busiest server's requests, over the mean.
        filled: whether the input is long enough to fill each cache that has a limit.
        engine_flags: the flags that differ from today's, without their dashes.
        replayed_on: "model" or "vllm".
    """

    servers: int
    blocks: int | None
    offload_blocks: int | None
    routing: str
    hit_tokens: int
    hit_rate: float
    imbalance: float
    filled: bool
    engine_flags: dict[str, str] = {}
    replayed_on: str = "model"


@dataclass(frozen=True)
class Feature:
    """Something that the quick model does not know. `name` is a connector's or an option's."""

    kind: Literal["hybrid", "speculation", "admission", "connector", "tier_option", "flags"]
    name: str = ""


@dataclass(frozen=True)
class NeedsVllm:
    """A feature can be replayed only on vLLM's scheduler, which cannot be had.

    Attributes:
        feature: what needs the scheduler.
        error: why vLLM cannot be run. None if the engines did not describe themselves.
    """

    feature: Feature
    error: str | None


@dataclass(frozen=True)
class Mismatch:
    """The replay of today's setup is this many points from the observed hit rate."""

    points: float


@dataclass(frozen=True)
class TooSmall:
    """A cache of this many blocks cannot hold the longest request."""

    blocks: int


@dataclass(frozen=True)
class RefusedByVllm:
    """vLLM could not run a setup, and said why."""

    message: str


# Why a replay gives no figure, or none that can be believed.
Problem = NeedsVllm | Mismatch | TooSmall | RefusedByVllm


class Replayer:
    """Replays one workload, and remembers what it has replayed.

    Args:
        workload: the requests.
        schedulers: vLLM's, for all that the quick model does not know.
        progress: is given the fraction of each replay that is done.
        wants_curves: the caller will ask the quick model for today's curves.

    Attributes:
        whole: the workload as it was given.
        workload: what the figures are about. If all come from vLLM, this may be a part of `whole`.
        quick: the quick model, unless the model does not apply.
        obstacle: why nothing can be replayed, if nothing can.
        knows_tier: False if today's tier is replayed by rules that may not be the tier's own.
        crowded_blocks: the largest cache that the quick model replayed although the cache cannot
            always hold its running requests, or 0.
    """

    def __init__(
        self,
        workload: Workload,
        schedulers: Schedulers,
        progress: Callable[[float], None],
        *,
        wants_curves: bool = False,
        like: "Replayer | None" = None,
    ) -> None:
        self.whole = self.workload = workload
        self.quick: QuickModel | None = None
        self.obstacle: NeedsVllm | None = None
        self.crowded_blocks = 0
        has_tier = any(self.base.offload_blocks)
        has_vllms_tiers = bool(workload.engines) and all(map(cpu_tier, workload.engines))
        self.knows_tier = has_vllms_tiers or not has_tier
        self._schedulers = schedulers
        self._progress = progress
        self._served: dict[Setup, Served] = {}
        if like is None:
            self._choose_back_end(wants_curves)
        elif like.quick is not None:
            keeps_replies = like.quick.tier_keeps_replies
            self.quick = QuickModel(workload, progress, tier_keeps_replies=keeps_replies)
        if self.quick is None and self.obstacle is None:
            self.workload = self._part

    @property
    def base(self) -> Setup:
        """Today's setup, or one unlimited server if no real caches served the workload."""
        return self.whole.today or ONE_UNLIMITED_SERVER

    def for_workload(self, changed: Workload) -> "Replayer":
        """Replays on the same back end, of `workload` itself or of a changed copy."""
        if changed is self.workload:
            return self
        return Replayer(changed, self._schedulers, self._progress, like=self)

    def replay(self, setups: Sequence[Setup]) -> dict[Setup, Scenario | Problem]:
        """The figures of each setup, or why the setup has none."""
        found: dict[Setup, Scenario | Problem] = {}
        for setup in setups:
            if scenario := self._from_quick_model(setup):
                found[setup] = scenario
        for_vllm = [setup for setup in setups if setup not in found]
        if for_vllm:
            self._serve([self.whole.today, *for_vllm] if self.whole.today else for_vllm)
        return found | {setup: self._from_vllm(setup) for setup in for_vllm}

    def lacks_vllm_for(self, feature: Feature) -> NeedsVllm | None:
        """Why the feature cannot be replayed on vLLM's scheduler, if it cannot."""
        if not self.whole.engines:
            return NeedsVllm(feature, None)
        return NeedsVllm(feature, self._vllm_error) if self._vllm_error else None

    def read_flags(self, text: str) -> ParsedFlags:
        """Flags for today's engines, or a `UserError` that names a flag. This needs vLLM."""
        return self._schedulers.read_flags(text, self.whole.engines[-1], self.whole.block_size)

    def scenario_of(self, setup: Setup, outcome: QuickOutcome) -> Scenario:
        """The figures of one of the quick model's outcomes."""
        gpu_has_room = outcome.fills < min(setup.blocks) < UNLIMITED
        tier_has_room = outcome.fills_tier < min(setup.offload_blocks) < UNLIMITED
        filled = not (gpu_has_room or tier_has_room)
        hit_tokens = outcome.hit_blocks * self.workload.block_size
        return self._scenario(setup, hit_tokens, outcome.imbalance, filled, "model")

    def doubt_about_vllm(self) -> Problem | None:
        """Why the replays on vLLM cannot be believed, judged by vLLM's replay of today's setup."""
        served = self._served.get(self.whole.today) if self.whole.today else None
        if served is None:
            return None
        return (
            RefusedByVllm(served.error) if served.error else mismatch(served.hit_tokens, self._part)
        )

    def requests_on_vllm(self) -> int:
        """How many requests that count were replayed on vLLM's scheduler."""
        return self._part.counted_requests() if self._served else 0

    def other_releases(self) -> tuple[str, list[str]]:
        """The release of vLLM that replayed, and the other releases that the servers ran."""
        if not self._served:
            return "", []
        ours = self._schedulers.release()
        recorded = {engine.vllm for engine in self.whole.engines if engine.vllm}
        return ours, sorted(other for other in recorded if release_of(other) != release_of(ours))

    @cached_property
    def _vllm_error(self) -> str | None:
        try:
            self._schedulers.release()
        except UserError as error:
            return str(error)
        return None

    @cached_property
    def _part(self) -> Workload:
        return self.whole if self.whole.is_part else part_for_schedulers(self.whole)

    @property
    def _has_vllm(self) -> bool:
        return bool(self.whole.engines) and self._vllm_error is None

    def _choose_back_end(self, wants_curves: bool) -> None:
        workload = self.whole
        feature = next(filter(None, map(_beyond_the_quick_model, workload.engines)), None)
        if feature is None and workload.servers and workload.servers.is_hybrid:
            feature = Feature("hybrid")
        if feature is not None:
            self.obstacle = self.lacks_vllm_for(feature)
            return
        self.quick = self._best_quick_model(wants_curves)
        if workload.today is not None:
            hit_tokens = self.quick.outcome(workload.today).hit_blocks * workload.block_size
            if mismatch(hit_tokens, workload) and self._has_vllm:
                self.quick = None

    def _best_quick_model(self, wants_curves: bool) -> QuickModel:
        """An unknown tier may keep replies too. Then the model wins that fits today's hits."""
        workload = self.whole
        model = QuickModel(workload, self._progress)
        today = workload.today
        if today is None:
            return model
        model.outcome_with_curves(today, with_tier_curve=wants_curves)
        if self.knows_tier or workload.observed_hit_tokens is None:
            return model
        other = QuickModel(workload, self._progress, tier_keeps_replies=True)
        observed_blocks = workload.observed_hit_tokens / workload.block_size
        return min(
            model, other, key=lambda one: abs(one.outcome(today).hit_blocks - observed_blocks)
        )

    def _from_quick_model(self, setup: Setup) -> Scenario | None:
        """None if the model does not apply, or if requests would queue and vLLM can tell how."""
        if self.quick is None or setup.flags:
            return None
        outcome = self.quick.outcome(setup)
        today = self.whole.today
        if min(setup.blocks) < outcome.most_held and setup != today:
            if today and self._has_vllm:
                return None
            self.crowded_blocks = max(self.crowded_blocks, min(setup.blocks))
        return self.scenario_of(setup, outcome)

    def _serve(self, setups: list[Setup]) -> None:
        missing = [setup for setup in dict.fromkeys(setups) if setup not in self._served]
        if missing:
            served = self._schedulers.replay(self._part, missing, self._progress)
            self._served.update(zip(missing, served, strict=True))

    def _from_vllm(self, setup: Setup) -> Scenario | Problem:
        served = self._served[setup]
        if served.error:
            return RefusedByVllm(served.error)
        if served.refused:
            return TooSmall(min(setup.blocks))
        today = self.whole.today
        all_tokens, part_tokens = self.workload.prompt_tokens, self._part.prompt_tokens
        hit_tokens = served.hit_tokens * all_tokens // part_tokens
        if self.quick and today and part_tokens < all_tokens:  # the part gives only the gain
            gain = hit_tokens - self._served[today].hit_tokens * all_tokens // part_tokens
            hits_today = self.quick.outcome(today).hit_blocks * self.workload.block_size
            hit_tokens = max(0, hits_today + gain)
        filled = served.filled or UNLIMITED in setup.blocks
        return self._scenario(setup, hit_tokens, served.imbalance, filled, "vllm")

    def _scenario(
        self, setup: Setup, hit_tokens: int, imbalance: float, filled: bool, replayed_on: str
    ) -> Scenario:
        return Scenario(
            setup.servers,
            _limit(setup.blocks),
            _limit(setup.offload_blocks),
            setup.routing,
            hit_tokens,
            hit_tokens / self.workload.prompt_tokens,
            imbalance,
            filled,
            dict(setup.flags),
            replayed_on,
        )


def mismatch(predicted_tokens: int, workload: Workload) -> Mismatch | None:
    """How far a replay of today's setup with these hits is off, if it cannot be believed."""
    if workload.observed_hit_tokens is None:
        return None
    points = 100 * abs(predicted_tokens - workload.observed_hit_tokens) / workload.prompt_tokens
    return Mismatch(points) if points > MAX_MISMATCH_POINTS else None


def _beyond_the_quick_model(engine: EngineDescription) -> Feature | None:
    if len(engine.managers) > 1 or any(manager.name != FULL for manager in engine.managers):
        return Feature("hybrid")
    if engine.settings.get("speculative_method"):
        return Feature("speculation")
    if engine.settings.get(ADMISSION_WINDOW):
        return Feature("admission")
    tier = cpu_tier(engine)
    if tier and tier.name != OFFLOADING:
        return Feature("connector", tier.name)
    if tier and tier.unusual_options():
        return Feature("tier_option", tier.unusual_options()[0])
    return None


def _limit(sizes: tuple[int, ...]) -> int | None:
    return None if UNLIMITED in sizes else mean_size(sizes)
