"""Gives each setup's figures: from the quick model where that is right, and else from vLLM."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NoReturn

from ..._engine.releases import release_of
from ..._errors import UserError
from .engines import beyond_the_model, cpu_tier
from .on_scheduler import Schedulers, Served, Tried, part_for_schedulers
from .replay import Outcome, Replayer
from .results import Scenario
from .setups import UNLIMITED, Setup, mean_size
from .workload import Workload

MAX_MISMATCH_POINTS = 3


class FailedSchedulers:
    """Stands in for schedulers whose processes have failed."""

    def release(self, *_: object) -> NoReturn:
        """Raise a `UserError`, as where vLLM is not installed."""
        raise UserError("that has failed")

    read_flags = replay = release


class Scenarios:
    """The replays of one workload.

    Attributes:
        workload: what the figures are about. If all come from vLLM, it may be a part of the input.
        model: the quick model, unless it does not apply.
        obstacle: why nothing can be replayed, if that is so.
        left_out: a clause for each likely change that could not be replayed.
        knows_tier: False if today's tier is replayed by rules that may not be its own.
    """

    def __init__(
        self,
        workload: Workload,
        schedulers: Schedulers | None,
        progress: Callable[[float], None],
        *,
        wants_curves: bool,
    ) -> None:
        self.workload = workload
        self.model: Replayer | None = None
        self.obstacle: str | None = None
        self.left_out: list[str] = []
        today = workload.today
        has_tier = today is not None and any(today.offload_blocks)
        has_own_tiers = bool(workload.engines) and all(map(cpu_tier, workload.engines))
        self.knows_tier = has_own_tiers or not has_tier
        self._schedulers = schedulers
        self._progress = progress
        self._requests = _counted(workload)
        self._part: Workload | None = None
        self._served: dict[Setup, Served] = {}
        self._crowded: list[int] = []  # sizes below what the running requests held

        beyond = next(filter(None, map(beyond_the_model, workload.engines)), None)
        beyond = beyond or workload.beyond_model
        if beyond and self.no_vllm:
            self.obstacle = f"{beyond} is replayed on vLLM's own scheduler, and {self.no_vllm}"
        elif not beyond:
            self.model = self._best_model(wants_curves)
        if self.model and today and self._model_is_off(self.model, today) and not self.no_vllm:
            self.model = None
        if self.model is None and not self.obstacle:
            self.workload = self._on_part()

    @cached_property
    def no_vllm(self) -> str | None:
        """Why nothing can be replayed on vLLM, if that is so."""
        if not self.workload.engines:
            return "the engines did not describe themselves. Upgrade their plugin, and record again"
        if self._schedulers is None:
            return "none was given"
        try:
            self._schedulers.release()
        except UserError as error:
            return str(error)
        return None

    def with_requests_changed(self, changed: Workload) -> "Scenarios":
        """Replays of the same kind, of a changed copy of `workload`."""
        changed.observed_hit_tokens = None
        changed.beyond_model = None if self.model else "as the workload that it is a copy of"
        other = Scenarios(changed, self._schedulers, self._progress, wants_curves=False)
        if self.model and self.model.tier_keeps_replies:
            other.model = Replayer(changed, self._progress, tier_keeps_replies=True)
        return other

    def read_flags(self, text: str) -> Tried:
        """Flags for today's engines, or a `UserError` that names one."""
        if self.no_vllm or self._schedulers is None:
            raise UserError(f"flags are replayed on vLLM's own scheduler, and {self.no_vllm}")
        engine = self.workload.engines[-1]
        return self._schedulers.read_flags(text, engine, self.workload.block_size)

    def replay(self, setups: Sequence[Setup]) -> dict[Setup, Scenario | str]:
        """Each setup's figures, or why it has none. What qualifies them goes into `warnings`."""
        found: dict[Setup, Scenario | str] = {}
        today = self.workload.today
        for setup in setups:
            if scenario := self._from_model(setup):
                found[setup] = scenario
        rest = [setup for setup in setups if setup not in found]
        missing = [each for each in (today, *rest) if each and each not in self._served]
        if rest and missing and self._schedulers:
            missing = list(dict.fromkeys(missing))
            served = self._schedulers.replay(self._on_part(), missing, self._progress)
            self._served.update(zip(missing, served, strict=True))
        found |= {setup: self._served[setup].error or self._from_vllm(setup) for setup in rest}
        return found

    def from_outcome(self, setup: Setup, outcome: Outcome) -> Scenario:
        """The figures of one of the quick model's outcomes."""
        sizes = (min(setup.blocks), outcome.fills), (min(setup.offload_blocks), outcome.fills_tier)
        filled = not any(fills < size < UNLIMITED for size, fills in sizes)
        hit_tokens = outcome.hit_blocks * self.workload.block_size
        return self._scenario(setup, hit_tokens, outcome.imbalance, filled, "model")

    def doubt_about_vllm(self) -> str | None:
        """The check of the replays on vLLM, if there were any: its replay of today's setup."""
        served = self._served.get(self.workload.today) if self.workload.today else None
        if served is None:
            return None
        return served.error or doubt_about(served.hit_tokens, self._on_part())

    def warnings(self, shown: Sequence[Scenario]) -> Iterator[str]:
        """What qualifies these scenarios."""
        if not all(scenario.filled for scenario in shown):
            yield (
                "the input is too short to fill every cache that was tried, so a longer one may "
                "give the larger caches another hit rate"
            )
        if self._crowded:
            yield (
                f"a cache of {max(self._crowded):,} blocks cannot always hold the requests that "
                "run on it. vLLM would queue, preempt or refuse some, so its figure is less certain"
            )
        if self._served and self._schedulers:
            ours = self._schedulers.release()
            recorded = {each.vllm for each in self.workload.engines if each.vllm}
            for other in sorted(each for each in recorded if release_of(each) != release_of(ours)):
                yield f"the servers ran vLLM {other}, and the replay is on {ours}, which may differ"

    def untried(self) -> Iterator[str]:
        """A clause for each change, and for any requests, that the replays left out."""
        yield from self.left_out
        if self._served and self._part is not None and _counted(self._part) < self._requests:
            yield (
                f"only the first {_counted(self._part):,} of {self._requests:,} requests were "
                "replayed on vLLM's scheduler"
            )
        if not self.knows_tier:
            yield "the offload tier's rules are not known, so other sizes of it were not tried"

    def how_replayed(self) -> Iterator[str]:
        """What to add to how the input was read."""
        if self._served and self._part is not None:
            part = _counted(self._part)
            whole = self._requests
            what = "flags and crowded caches " if self.model else ""
            some = f", on the first {part:,} of its {whole:,} requests" if part < whole else ""
            yield f"{what}replayed on vLLM's scheduler{some}"
        if not self.knows_tier:
            yield "an offload tier whose rules are not known, so other sizes of it are not ranked"

    def _on_part(self) -> Workload:
        if self._part is None:
            workload = self.workload
            self._part = workload if workload.is_part else part_for_schedulers(workload)
        return self._part

    def _best_model(self, wants_curves: bool) -> Replayer:
        """If today's tier is unknown, it may keep replies too. The model that fits better wins."""
        model = Replayer(self.workload, self._progress)
        today = self.workload.today
        if today is None:
            return model
        model.with_curves(today, tier=wants_curves)
        if self.knows_tier or self.workload.observed_hit_tokens is None:
            return model
        other = Replayer(self.workload, self._progress, tier_keeps_replies=True)
        observed = self.workload.observed_hit_tokens / self.workload.block_size
        return min(model, other, key=lambda each: abs(each.outcome(today).hit_blocks - observed))

    def _model_is_off(self, model: Replayer, today: Setup) -> bool:
        hit_tokens = model.outcome(today).hit_blocks * self.workload.block_size
        return doubt_about(hit_tokens, self.workload) is not None

    def _from_model(self, setup: Setup) -> Scenario | None:
        """None if the model does not apply, or if requests would queue and vLLM can tell how."""
        if self.model is None or setup.flags:
            return None
        outcome = self.model.outcome(setup)
        if min(setup.blocks) < outcome.most_held and setup != self.workload.today:
            if self.workload.today and not self.no_vllm:
                return None
            self._crowded.append(min(setup.blocks))
        return self.from_outcome(setup, outcome)

    def _from_vllm(self, setup: Setup) -> Scenario | str:
        served = self._served[setup]
        part = self._on_part()
        today = self.workload.today
        if served.refused:
            return (
                f"a cache of {min(setup.blocks):,} blocks cannot hold the longest requests even "
                "one at a time, so vLLM would not start with it"
            )
        whole = self.workload.prompt_tokens
        hit_tokens = served.hit_tokens * whole // part.prompt_tokens
        if self.model and today and part.prompt_tokens < whole:  # the part gives only the gain
            gain = hit_tokens - self._served[today].hit_tokens * whole // part.prompt_tokens
            hit_tokens = max(0, self.model.outcome(today).hit_blocks * part.block_size + gain)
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


def doubt_about(predicted_tokens: int, workload: Workload) -> str | None:
    """Why a replay of the recorded setup with these hits cannot be believed, if it cannot."""
    if workload.observed_hit_tokens is None:
        return None
    missed_by = abs(predicted_tokens - workload.observed_hit_tokens)
    points = 100 * missed_by / workload.prompt_tokens
    if points <= MAX_MISMATCH_POINTS:
        return None
    return (
        f"the replay of the recorded setup is {points:.1f} points from what was observed, and "
        f"it has to be within {MAX_MISMATCH_POINTS}"
    )


def _counted(workload: Workload) -> int:
    return sum(request.counts for request in workload.requests)


def _limit(sizes: tuple[int, ...]) -> int | None:
    return None if UNLIMITED in sizes else mean_size(sizes)
