"""What a replay asks of vLLM's own scheduler, and how much of a workload the scheduler is given."""

import json
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import msgspec

from ..._cache.layout import EngineDescription, GroupManager
from ..._errors import UserError
from ..._requests.request import Request
from ..._requests.workload import Flags, Operation, Setup, Verb, Workload

FULL = "FullAttentionManager"
WINDOW = "SlidingWindowManager"
MAMBA = "MambaManager"
SANDBOX_LAYOUTS = {
    "full": (FULL,),
    "sliding": (FULL, WINDOW),
    "mamba": (FULL, MAMBA),
    "sliding-first": (WINDOW, FULL),  # as in gpt-oss and Gemma 3
}
SANDBOX_WINDOW_BLOCKS = 4

MAX_REQUESTS = 10_000
# A default plan takes a few minutes on two cores for this many requests, or for this many blocks.
_REQUESTS_IN_TIME = 30_000
_BLOCKS_IN_TIME = 6_000_000  # of all groups together
_TIER_SLOWDOWN = 2.5


class ReplayError(UserError):
    """The processes that run vLLM's scheduler failed. The message says how."""


class ParsedFlags(NamedTuple):
    """Flags that vLLM has accepted, and the sizes that the flags set."""

    flags: Flags = ()
    blocks: int | None = None
    offload_blocks: int | None = None

    def applied_to(self, setup: Setup) -> Setup:
        """The setup with these flags."""
        resized = setup.changed(blocks=self.blocks, offload_blocks=self.offload_blocks)
        return resized._replace(flags=self.flags)


class Served(NamedTuple):
    """What vLLM's schedulers did with a workload.

    Attributes:
        hit_tokens: the hits of the requests that count.
        imbalance: the busiest server's requests, over the mean.
        filled: some GPU cache came to evict.
        refused: how many requests were too long for their cache.
        error: why the setup could not be replayed, if it could not.
    """

    hit_tokens: int = 0
    imbalance: float = 1.0
    filled: bool = True
    refused: int = 0
    error: str | None = None


class Schedulers(Protocol):
    """vLLM with no model. The methods raise a `UserError` if vLLM cannot be run."""

    def release(self) -> str:
        """The version that is installed."""

    def read_flags(self, text: str, engine: EngineDescription, block_size: int) -> ParsedFlags:
        """Parse flags for this engine, or raise a `UserError` that names a flag."""

    def replay(
        self, workload: Workload, setups: Sequence[Setup], progress: Callable[[float], None]
    ) -> list[Served]:
        """Serve the workload under each setup."""


def as_words(flags: Flags) -> list[str]:
    """The flags as they go on the command line of `vllm serve`."""
    switches = {"true": "--", "false": "--no-"}
    words = []
    for name, value in flags:
        words += [switches[value] + name] if value in switches else [f"--{name}", value]
    return words


def as_flags(flags: Flags) -> str:
    """The flags to paste into a shell."""
    return shlex.join(as_words(flags))


def as_json(config: dict[str, Any]) -> str:
    """A flag's JSON value, as one word."""
    return json.dumps(config, separators=(",", ":"))


def sandbox_engine(layout: str, block_size: int, block_bytes: int) -> EngineDescription:
    """An engine with one of `SANDBOX_LAYOUTS`, and vLLM's defaults for a large GPU."""
    window = {"sliding_window": SANDBOX_WINDOW_BLOCKS * block_size}
    managers = tuple(
        GroupManager(name, block_size, window if name == WINDOW else {})
        for name in SANDBOX_LAYOUTS[layout]
    )
    settings = {"max_num_batched_tokens": 8192, "max_num_seqs": 1024, "async_scheduling": True}
    return EngineDescription("", "", 0, None, settings, managers, block_bytes, block_bytes)


def part_for_schedulers(workload: Workload) -> Workload:
    """The first requests that count, as many as replay in a few minutes, and some before them.

    The part has totals of its own. It is small enough to be sent to another process.
    """
    order = [index for verb, index in workload.operations if verb is Verb.ADMIT]
    requests = [workload.requests[index] for index in order]
    shares = _shares_of_time(workload, requests)
    first = next(n for n, request in enumerate(requests) if request.counts and request.reads_cache)
    room_to_warm = max(1 / 2, 1 - _room_for(shares[first:]))
    start = first - _how_many_fit(shares[:first][::-1], room_to_warm)
    end = max(first + 1, start + _how_many_fit(shares[start:], 1))
    part = _with_only(workload, order[start:end])
    counted = [request for request in requests[start:end] if request.counts]
    if len(counted) < workload.counted_requests():
        part.prompt_tokens = sum(
            request.prompt_tokens for request in counted if request.reads_cache
        )
        times = [request.times.admitted for request in counted if request.times]
        at_even_pace = workload.seconds * len(counted) / (len(order) - first)
        part.seconds = max(times) - min(times) if times else at_even_pace
        if workload.today is not None:
            part.observed_hit_tokens = sum(request.hit_tokens or 0 for request in counted)
    return part


def _shares_of_time(workload: Workload, requests: list[Request]) -> list[float]:
    """For each request, the share of the allowed time that its replays take."""
    blocks_per_token = sum(1 / manager.block_size for manager in workload.engines[-1].managers)
    has_tier = workload.today is not None and any(workload.today.offload_blocks)
    slowdown = _TIER_SLOWDOWN if has_tier else 1
    shares = []
    for request in requests:
        blocks = (request.prompt_tokens + request.sampled_tokens) * blocks_per_token
        shares.append(slowdown * (1 / _REQUESTS_IN_TIME + blocks / _BLOCKS_IN_TIME))
    return shares


def _room_for(shares: list[float]) -> float:
    return max(sum(shares), len(shares) / MAX_REQUESTS)


def _how_many_fit(shares: list[float], room: float) -> int:
    in_time = sum(total <= room + 1e-9 for total in accumulate(shares))
    return min(in_time, round(room * MAX_REQUESTS))


def _with_only(workload: Workload, chosen: list[int]) -> Workload:
    new_index = {old: new for new, old in enumerate(chosen)}
    requests = []
    for old in chosen:
        request = workload.requests[old]
        tail = request.shared_tail if request.tail_of in new_index else 0
        tail_of = new_index.get(request.tail_of, 0)
        requests.append(msgspec.structs.replace(request, shared_tail=tail, tail_of=tail_of))
    operations = [
        Operation(verb, subject if verb < Verb.ADMIT else new_index[subject])
        for verb, subject in workload.operations
        if verb < Verb.ADMIT or subject in new_index
    ]
    tree = workload.tree.without_hashes()
    return replace(
        workload, tree=tree, requests=requests, operations=operations, servers=None, is_part=True
    )
