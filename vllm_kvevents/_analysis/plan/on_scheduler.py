"""What a plan asks of vLLM's own scheduler, and how much of a workload it gives it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple, Protocol

import msgspec

from ..._cache.layout import EngineDescription
from ..._errors import UserError
from .setups import Flags, Setup
from .workload import Action, Demand, Step, Workload

MAX_REQUESTS = 10_000
# What a default plan replays in a few minutes on two cores, if nothing else took any time.
_REQUESTS_IN_TIME = 30_000
_BLOCKS_IN_TIME = 6_000_000  # of all groups together
_TIER_SLOWDOWN = 2.5


class ReplayError(UserError):
    """The processes that run vLLM's scheduler failed. The message says how."""


class Tried(NamedTuple):
    """Flags that vLLM has accepted, and the sizes that they set."""

    flags: Flags = ()
    blocks: int | None = None
    offload_blocks: int | None = None

    def applied_to(self, setup: Setup) -> Setup:
        """That setup with these flags."""
        resized = setup.changed(blocks=self.blocks, offload_blocks=self.offload_blocks)
        return resized._replace(flags=self.flags)


class Served(NamedTuple):
    """What vLLM's schedulers did with a workload.

    Attributes:
        hit_tokens: of the requests that count.
        imbalance: the busiest server's requests, over the mean.
        filled: some GPU cache came to evict.
        refused: the requests that were too long for their cache.
        error: why the setup could not be replayed, if so.
    """

    hit_tokens: int = 0
    imbalance: float = 1.0
    filled: bool = True
    refused: int = 0
    error: str | None = None


class Schedulers(Protocol):
    """vLLM with no model. Its methods raise a `UserError` if it cannot be run."""

    def release(self) -> str:
        """The version that is installed."""

    def read_flags(self, text: str, engine: EngineDescription, block_size: int) -> Tried:
        """Parse flags for this engine, or raise a `UserError` that names one."""

    def replay(
        self, workload: Workload, setups: Sequence[Setup], progress: Callable[[float], None]
    ) -> list[Served]:
        """Serve the workload under each setup."""


def part_for_schedulers(workload: Workload) -> Workload:
    """The first requests that count, as many as replay in a few minutes, and some before them.

    The part has its own totals, and no hashes.
    """
    order = [subject for action, subject in workload.steps if action is Action.ADMIT]
    demands = [workload.requests[number] for number in order]
    shares = _shares_of_time(workload, demands)
    first = next(index for index, each in enumerate(demands) if each.counts and each.reads_cache)
    room_to_warm = max(1 / 2, 1 - _room_for(shares[first:]))
    start = first - _how_many(shares[:first][::-1], room_to_warm)
    end = max(first + 1, start + _how_many(shares[start:], 1))
    part = _with_only(workload, order[start:end])
    counted = [each for each in demands[start:end] if each.counts]
    if len(counted) < sum(each.counts for each in demands):
        part.prompt_tokens = sum(each.prompt_tokens for each in counted if each.reads_cache)
        times = [each.times.admitted for each in counted if each.times]
        even_pace = workload.seconds * len(counted) / (len(order) - first)
        part.seconds = max(times) - min(times) if times else even_pace
        if workload.today is not None:
            part.observed_hit_tokens = sum(each.hit_tokens for each in counted)
    return part


def _shares_of_time(workload: Workload, demands: list[Demand]) -> list[float]:
    blocks_of_a_token = sum(1 / each.block_size for each in workload.engines[-1].managers)
    has_tier = workload.today is not None and any(workload.today.offload_blocks)
    slowdown = _TIER_SLOWDOWN if has_tier else 1
    blocks = ((each.prompt_tokens + each.output_tokens) * blocks_of_a_token for each in demands)
    return [slowdown * (1 / _REQUESTS_IN_TIME + each / _BLOCKS_IN_TIME) for each in blocks]


def _room_for(shares: list[float]) -> float:
    return max(sum(shares), len(shares) / MAX_REQUESTS)


def _how_many(shares: list[float], room: float) -> int:
    in_time = sum(total <= room + 1e-9 for total in accumulate(shares))
    return min(in_time, round(room * MAX_REQUESTS))


def _with_only(workload: Workload, chosen: list[int]) -> Workload:
    numbers = {old: new for new, old in enumerate(chosen)}
    requests = []
    for old in chosen:
        demand = workload.requests[old]
        tail = demand.shared_tail if demand.tail_of in numbers else 0
        tail_of = numbers.get(demand.tail_of, 0)
        requests.append(msgspec.structs.replace(demand, shared_tail=tail, tail_of=tail_of))
    steps = [
        Step(action, subject if action < Action.ADMIT else numbers[subject])
        for action, subject in workload.steps
        if action < Action.ADMIT or subject in numbers
    ]
    return replace(
        workload, tree=workload.tree.without_hashes(), requests=requests, steps=steps, is_part=True
    )
