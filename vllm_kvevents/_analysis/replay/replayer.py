"""The one replay: a workload's hits under any setup.

The quick model answers where it is right, because it gives a whole curve of sizes in one pass.
vLLM's own scheduler answers for the rest: hybrid models, flags, and caches in which requests queue.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import msgspec
import numpy as np

from ..._cache.layout import OFFLOADING, EngineDescription
from ..._engine.releases import release_of
from ..._errors import UserError
from ..._requests.connectors import cpu_tier
from ..._requests.workload import ONE_UNLIMITED_SERVER, UNLIMITED, Setup, Workload, mean_size
from .parts import ChosenRequests, part_of, select
from .quick import QuickModel
from .schedulers import FULL, ParsedFlags, Schedulers, Served, with_match_unit
from .settling import Columns, Estimate, Replayed, estimate_gain

# How many points a settled gain may be from the truth.
_SIZE_TOLERANCE = 1
_FIX_TOLERANCE = 2  # of prompts or of flags
_ROUTING_TOLERANCE = 3
_SMALLER_FACTORS = (1.5, 2, 3)  # over today's sizes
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
        at_least: the servers were warm, and the input is too short for the gain over today to
            settle. The true hits are at least `hit_tokens`.
        watch_seconds: how long an input would settle the gain. None if it has, or is unknown.
        error_tokens: if conversations were sampled, how far that may have put the gain off.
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
    at_least: bool = False
    watch_seconds: float | None = None
    error_tokens: int = 0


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


@dataclass(frozen=True)
class UnseenTails:
    """The input does not show enough of which prompts are alike after their last full blocks."""


# Why a replay gives no figure, or none that can be believed.
Problem = NeedsVllm | Mismatch | TooSmall | RefusedByVllm | UnseenTails


class Replayer:
    """Replays one workload, and remembers what it has replayed.

    A scenario's hits are today's and the scenario's gain together. See `settling.py` for the gain.

    Args:
        workload: the requests.
        schedulers: vLLM's, for all that the quick model does not know.
        progress: is given the fraction of each replay that is done.
        wants_curves: the caller will ask the quick model for today's curves.
        share_of_time: how much of the time for replays on vLLM this workload may take.
        unchanged: if the workload is a changed copy, the replayer of the original.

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
        share_of_time: float = 1.0,
        unchanged: "Replayer | None" = None,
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
        self._share_of_time = share_of_time
        self._unchanged = unchanged or self
        self._today: dict[bool, Replayed] = {}  # by whether the replay is on vLLM
        self._served: dict[Setup, Served] = {}
        self._gains_of_smaller: dict[Setup, int] = {}  # most points of a curve ask for the same
        if unchanged is None:
            self._choose_back_end(wants_curves)
        elif unchanged.quick is not None:
            keeps_replies = unchanged.quick.tier_keeps_replies
            self.quick = QuickModel(workload, progress, tier_keeps_replies=keeps_replies)
        if self.quick is None and self.obstacle is None:
            self.workload = self._part

    @property
    def base(self) -> Setup:
        """Today's setup, or one unlimited server if no real caches served the workload."""
        return self.whole.today or ONE_UNLIMITED_SERVER

    def for_workload(self, changed: Workload) -> "Replayer":
        """Replays of a changed copy of `workload`, whose gains are over today's real requests."""
        if changed is self.workload:
            return self
        return Replayer(changed, self._schedulers, self._progress, unchanged=self._unchanged)

    def replay(self, setups: Sequence[Setup]) -> dict[Setup, Scenario | Problem]:
        """The figures of each setup, or why the setup has none."""
        found: dict[Setup, Scenario | Problem] = {}
        for setup in setups:
            if self._suits_quick_model(setup):
                found[setup] = self.quick_scenario(setup)
        for_vllm = [setup for setup in setups if setup not in found]
        if for_vllm:
            has_today = self._unchanged is self and self.whole.today is not None
            self._serve([self.base, *for_vllm] if has_today else for_vllm)
        return found | {setup: self._from_vllm(setup) for setup in for_vllm}

    def quick_scenario(self, setup: Setup) -> Scenario:
        """The figures of a setup on the quick model, whether or not its requests would queue."""
        assert self.quick is not None
        return self._scenario(setup, self.quick.replay(setup), "model")

    def lacks_vllm_for(self, feature: Feature) -> NeedsVllm | None:
        """Why the feature cannot be replayed on vLLM's scheduler, if it cannot."""
        if not self.whole.engines:
            return NeedsVllm(feature, None)
        return NeedsVllm(feature, self._vllm_error) if self._vllm_error else None

    def read_flags(self, text: str) -> ParsedFlags:
        """Flags for today's engines, or a `UserError` that names a flag. This needs vLLM."""
        engine, tails = self.whole.engines[-1], self.whole.tails
        if engine.layout and tails:  # a replay can have any unit at which the tails are known
            layout = msgspec.structs.replace(engine.layout, hit_unit=tails.unit)
            engine = msgspec.structs.replace(engine, layout=layout)
        return self._schedulers.read_flags(text, engine, self.whole.block_size)

    def doubt_about_vllm(self) -> Problem | None:
        """Why the replays on vLLM cannot be believed, judged by vLLM's replay of today's setup."""
        served = self._served.get(self.whole.today) if self.whole.today else None
        if served is None:
            return None
        if served.error:
            return RefusedByVllm(served.error)
        return mismatch(sum(served.hit_tokens.values()), self._part)

    def part_on_vllm(self) -> Workload | None:
        """The requests that were replayed on vLLM's scheduler, if any were."""
        return self._part if self._served else None

    def other_releases(self) -> tuple[str, list[str]]:
        """The release of vLLM that replayed, and the other releases that the servers ran."""
        if not self._served:
            return "", []
        ours = self._schedulers.release()
        recorded = {engine.vllm for engine in self.whole.engines if engine.vllm}
        return ours, sorted(other for other in recorded if release_of(other) != release_of(ours))

    # The back ends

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
            hit_tokens = self.quick.replay(workload.today).total_hit_tokens
            if mismatch(hit_tokens, workload) and self._has_vllm:
                self.quick = None

    def _best_quick_model(self, wants_curves: bool) -> QuickModel:
        """An unknown tier may keep replies too. Then the model wins that fits today's hits."""
        workload = self.whole
        model = QuickModel(workload, self._progress)
        today, observed = workload.today, workload.observed_hit_tokens
        if today is None or observed is None:
            return model
        model.run_for(today, with_tier=True, with_queues=wants_curves)
        if self.knows_tier:
            return model
        other = QuickModel(workload, self._progress, tier_keeps_replies=True)
        return min(model, other, key=lambda one: abs(one.replay(today).total_hit_tokens - observed))

    def _suits_quick_model(self, setup: Setup) -> bool:
        """False if the model does not apply, or if requests would queue and vLLM can tell how."""
        if self.quick is None or setup.flags:
            return False
        today = self.whole.today
        smallest = min(self.whole.scaled_down(setup).blocks)
        if smallest < self.quick.run_for(setup).most_held and setup != today:
            if today and self._has_vllm:
                return False
            self.crowded_blocks = max(self.crowded_blocks, min(setup.blocks))
        return True

    @cached_property
    def _vllm_error(self) -> str | None:
        try:
            self._schedulers.release()
        except UserError as error:
            return str(error)
        return None

    @property
    def _has_vllm(self) -> bool:
        return bool(self.whole.engines) and self._vllm_error is None

    @cached_property
    def selection(self) -> ChosenRequests | None:
        """The requests of `whole` that vLLM's scheduler replays. None stands for all."""
        if self._unchanged is self:
            return select(self.whole, self._share_of_time)
        # A changed copy of a part is a part already.
        return self._unchanged.selection if self.quick else None

    @cached_property
    def _part(self) -> Workload:
        return part_of(self.whole, self.selection)

    @cached_property
    def _part_columns(self) -> Columns:
        return Columns(self._part)

    def _serve(self, setups: list[Setup]) -> None:
        missing = [setup for setup in dict.fromkeys(setups) if setup not in self._served]
        while missing:  # the setups of one call have the same engines
            engines = self._engines_under(missing[0])
            alike = [setup for setup in missing if self._engines_under(setup) == engines]
            part = self._part
            if engines != part.engines:
                part = replace(part, engines=engines)
            served = self._schedulers.replay(
                part, list(map(part.scaled_down, alike)), self._progress
            )
            self._served.update(zip(alike, served, strict=True))
            missing = [setup for setup in missing if setup not in alike]

    def _engines_under(self, setup: Setup) -> list[EngineDescription]:
        unit = dict(setup.flags).get("prefix-match-unit", "")
        engines = self.whole.engines
        return (
            [with_match_unit(engine, int(unit)) for engine in engines]
            if unit.isdigit()
            else engines
        )

    def _from_vllm(self, setup: Setup) -> Scenario | Problem:
        served = self._served[setup]
        if served.error:
            return RefusedByVllm(served.error)
        if served.refused:
            return TooSmall(min(setup.blocks))
        return self._scenario(setup, self._replayed_on_vllm(setup), "vllm")

    def _replayed_on_vllm(self, setup: Setup) -> Replayed:
        served = self._served[setup]
        indices = range(len(self._part_columns))
        hit_tokens = np.array([served.hit_tokens.get(index, 0) for index in indices])
        fills = np.array([served.fills.get(index, 1.0) for index in indices])
        filled = served.filled or UNLIMITED in setup.blocks
        return Replayed(self._part_columns, hit_tokens, fills, served.imbalance, filled)

    # From a replay to a scenario

    def replay_of_today(self, *, on_vllm: bool) -> Replayed:
        """What a gain is measured against."""
        if on_vllm not in self._today:
            if on_vllm or self.quick is None:
                self._serve([self.base])
                self._today[on_vllm] = self._replayed_on_vllm(self.base)
            else:
                self._today[on_vllm] = self.quick.replay(self.base)
        return self._today[on_vllm]

    def _scenario(self, setup: Setup, replayed: Replayed, replayed_on: str) -> Scenario:
        unchanged = self._unchanged
        all_tokens = unchanged.workload.prompt_tokens
        if unchanged is self and self.whole.today is None:
            today_hit_tokens, estimate, scale = 0, Estimate(replayed.total_hit_tokens), 1.0
        else:
            today = unchanged.replay_of_today(on_vllm=replayed_on == "vllm")
            today_hit_tokens = unchanged.replay_of_today(on_vllm=False).total_hit_tokens
            estimate = self._estimate(setup, replayed, today)
            if estimate.at_least and replayed_on == "model" and not self.whole.is_reordered:
                estimate = self._with_gains_of_smaller_caches(estimate, setup, today)
            # A part gives only the gain, which is scaled to the requests of the other figures.
            scale = all_tokens / today.columns.workload.prompt_tokens
        hit_tokens = max(0, today_hit_tokens + round(scale * estimate.saved_tokens))
        return Scenario(
            setup.servers,
            _limit(setup.blocks),
            _limit(setup.offload_blocks),
            setup.routing,
            hit_tokens,
            hit_tokens / all_tokens,
            replayed.imbalance,
            replayed.filled,
            dict(setup.flags),
            replayed_on,
            estimate.at_least,
            estimate.watch_seconds,
            round(scale * estimate.error_tokens),
        )

    def _with_gains_of_smaller_caches(
        self, estimate: Estimate, setup: Setup, today: Replayed
    ) -> Estimate:
        """A cache gains at least as much as a smaller one, which has filled sooner."""
        assert self.quick is not None
        base = self.base
        if setup._replace(blocks=base.blocks, offload_blocks=base.offload_blocks) != base:
            return estimate
        saved_tokens = estimate.saved_tokens
        for factor in _SMALLER_FACTORS:
            gpus = [round(factor * size) for size in base.blocks]
            tiers = [
                max(round(factor * tier), gpu)
                for tier, gpu in zip(base.offload_blocks, gpus, strict=True)
            ]
            smaller = setup._replace(
                blocks=tuple(map(min, setup.blocks, gpus)),
                offload_blocks=tuple(map(min, setup.offload_blocks, tiers)),
            )
            if smaller not in self._gains_of_smaller:
                gain = estimate_gain(self.quick.replay(smaller), today, _SIZE_TOLERANCE)
                self._gains_of_smaller[smaller] = gain.saved_tokens
            saved_tokens = max(saved_tokens, self._gains_of_smaller[smaller])
        return estimate._replace(saved_tokens=saved_tokens)

    def _estimate(self, setup: Setup, replayed: Replayed, today: Replayed) -> Estimate:
        base = self.base
        is_fixed = self._unchanged is not self or bool(setup.flags)
        is_rerouted = (setup.servers, setup.routing) != (base.servers, base.routing)
        if setup == base and not is_fixed:
            return Estimate(0)
        if self.whole.is_reordered:  # the gain is of these requests, and more could be sorted in
            saved_tokens = replayed.total_hit_tokens - today.total_hit_tokens
            return Estimate(saved_tokens, at_least=bool(self.whole.warm_servers))
        # Servers that have never been full have lost nothing. One such server has all there is.
        has_all_there_is = not self.whole.has_evicted and (base.servers == 1 or not is_rerouted)
        if has_all_there_is and not is_fixed and min(setup.blocks) >= min(base.blocks):
            return Estimate(replayed.total_hit_tokens - today.total_hit_tokens)
        tolerance = _FIX_TOLERANCE if is_fixed else _SIZE_TOLERANCE
        if is_rerouted:
            tolerance = _ROUTING_TOLERANCE
        return estimate_gain(replayed, today, tolerance, is_a_fix=self._unchanged is not self)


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
