"""What is replayed: requests, and the order in which they started, grew and ended."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import msgspec

from ..._cache.hit_rules import hit_on_prefix
from ..._cache.layout import plain_layout
from ..._errors import UserError
from ..._requests.request import Request
from ..._requests.traces.trace import Trace
from .prefix_tree import MAX_BLOCKS, Position, PrefixTree, root
from .setups import Setup

MAX_REQUESTS = 2_000_000


class Demand(msgspec.Struct, gc=False):
    """What a request asks of a cache. A replay goes over millions, so it holds no more.

    Attributes:
        prompt: the end of its prompt's full blocks.
        end: the end of the blocks that its reply filled, or else `prompt`.
        hittable: the most blocks that it can hit. vLLM always computes a prompt's last token.
        loadable: the most that vLLM's CPU tier can supply. It loads all but that one token.
        server: the number of the server that it was recorded on.
        counts: False if it only warms the caches.
        is_routed: False if it stands for blocks that `server` held to begin with.
        unnamed_blocks: further blocks that it left in the cache, which no request hits.
    """

    prompt: Position
    end: Position
    hittable: int = 0
    loadable: int = 0
    server: int = 0
    counts: bool = True
    is_routed: bool = True
    unnamed_blocks: int = 0


class Action(IntEnum):
    """What happens to a request or a server. Within one engine step they come in this order."""

    RESTART = 0
    CLEAR = 1
    ADMIT = 2
    REPLY = 3
    FINISH = 4


class Step(NamedTuple):
    """An action, and the number of its request or, for a restart or a clear, of its server."""

    action: Action
    subject: int


@dataclass
class Workload:
    """Requests, and all else that their source tells.

    Attributes:
        prompt_tokens: of the requests that count.
        seconds: the time over which those arrived.
        today: the setup that served them, if they were recorded.
        observed_hit_tokens: what they hit there.
        read_as: how the input was understood, in words.
        warnings: reasons to doubt any plan.
        obstacles: reasons why the model does not apply.
    """

    tree: PrefixTree = field(default_factory=PrefixTree)
    requests: list[Demand] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    model: str | None = None
    block_size: int = 0
    bytes_per_token: float | None = None
    prompt_tokens: int = 0
    seconds: float = 0.0
    today: Setup | None = None
    observed_hit_tokens: int | None = None
    read_as: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)

    def add(self, request: Request) -> Demand:
        """Take a further request, whose chain is whole."""
        check_count(len(self.requests))
        size = self.block_size or request.block_size
        end = self.tree.extend(root(request.scope), request.chain.hashes())
        demand = Demand(self.tree.cut(end, request.prompt_blocks), end, counts=request.counts)
        tokens = request.prompt_tokens
        if request.reads_cache:
            layout = (request.engine and request.engine.layout) or plain_layout(size)
            length = tokens + (not request.may_end_on_a_block)
            demand.hittable = hit_on_prefix(layout, length, tokens) // size
            demand.loadable = tokens // size
            self.prompt_tokens += tokens * request.counts
        self.requests.append(demand)
        return demand

    def steps_of(self, number: int) -> list[Step]:
        """What happens to a request, in order."""
        demand = self.requests[number]
        reply = [Step(Action.REPLY, number)] if demand.end != demand.prompt else []
        return [Step(Action.ADMIT, number), *reply, Step(Action.FINISH, number)]


def check_count(requests: int) -> None:
    """Raise a `UserError` if there is no room for a further request."""
    if requests >= MAX_REQUESTS:
        raise UserError(f"the input has over {MAX_REQUESTS:,} requests. Plan on a part of it")


def workload_of_trace(trace: Trace) -> Workload:
    """A trace has no durations, so each of its requests ends before the next arrives."""
    workload = Workload()
    arrivals = []
    for request in trace:
        _check_block_size(workload, request, trace.name)
        computed = request.prompt_tokens + max(0, (request.output_tokens or 0) - 1)
        blocks = computed // (workload.block_size or request.block_size)
        if blocks > MAX_BLOCKS:
            raise UserError(f"request {request.number} of the trace has over {MAX_BLOCKS:,} blocks")
        workload.add(request).unnamed_blocks = max(0, blocks - len(request.chain))
        arrivals.append(request.arrived_at or 0.0)
    if not workload.prompt_tokens:
        raise UserError(f"{trace.name} holds no requests")
    for number in sorted(range(len(arrivals)), key=arrivals.__getitem__):
        workload.steps += workload.steps_of(number)
    workload.block_size = workload.block_size or request.block_size
    workload.seconds = max(arrivals) - min(arrivals)
    workload.read_as = trace.describe()
    return workload


def _check_block_size(workload: Workload, request: Request, name: str) -> None:
    assert request.row is not None
    counts = request.row.block_token_counts
    if counts is not None and len(counts) < 2 and request.row.block_size is None:
        # Its one block may be partial, and says nothing of the size.
        if request.prompt_tokens < workload.block_size:
            request.chain.own.clear()
        return
    workload.block_size = workload.block_size or request.block_size
    sizes = {workload.block_size, request.block_size, *(counts or ())[:-1]}
    if len(sizes) > 1:
        raise UserError(
            f"request {request.number} of {name} mixes blocks of {min(sizes)} and {max(sizes)} "
            "tokens into the trace, and a cache has one size. Plan for each size apart"
        )
