"""What is replayed: requests, their blocks, and the order of their starts and ends."""

import re
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import msgspec

from ..._cache.hit_rules import hit_on_prefix
from ..._cache.layout import EngineDescription, plain_layout
from ..._errors import UserError
from ..._requests.bounded import Notes
from ..._requests.request import Request
from .prefix_tree import Position, PrefixTree
from .setups import Setup

MAX_REQUESTS = 2_000_000
_RANDOM_ENDING = re.compile(r"-[0-9a-f]{8}$")


class Times(msgspec.Struct, array_like=True, gc=False):
    """When a request arrived, was admitted, got its first token and ended."""

    arrived: float
    admitted: float
    first_token: float
    ended: float


class Demand(msgspec.Struct, array_like=True, gc=False):
    """What a request asks of a cache. A replay goes over millions, so it holds no more.

    Attributes:
        prompt: the end of its prompt's full blocks.
        end: the end of the blocks that its reply filled, or else `prompt`.
        prompt_tokens: its prompt's length.
        output_tokens: that of its reply, as far as is known.
        number: that of its `Request`.
        hit_tokens: what it hit where it was recorded.
        hittable: the most blocks that it can hit. vLLM always computes a prompt's last token.
        loadable: the most that vLLM's CPU tier can supply. It loads all but that one token.
        reads_cache: False if it never hits.
        server: the number of the server that it was recorded on.
        call: the same number for all requests of one call, if it has several.
        counts: False if it only warms the caches.
        is_routed: False if it stands for blocks that `server` held to begin with.
        unnamed_blocks: further blocks that it left in the cache, which no request hits.
        times: if its engine gave them.
        shared_tail: if hits can end inside a block, the token up to which it is like `tail_of`.
        tail_of: the number of an earlier request, whose prompt ends there.
    """

    prompt: Position
    end: Position
    prompt_tokens: int
    output_tokens: int = 1
    number: int = -1
    hit_tokens: int = 0
    hittable: int = 0
    loadable: int = 0
    reads_cache: bool = True
    server: int = 0
    call: int | None = None
    counts: bool = True
    is_routed: bool = True
    unnamed_blocks: int = 0
    times: Times | None = None
    shared_tail: int = 0
    tail_of: int = 0


class Action(IntEnum):
    """What happens to a server or a request. Within one engine step they come in this order."""

    LEAVE = 0
    RESTART = 1
    CLEAR = 2
    JOIN = 3
    ADMIT = 4
    REPLY = 5
    FINISH = 6


class Step(NamedTuple):
    """An action, and the number of its request or, before `ADMIT`, of its server."""

    action: Action
    subject: int


@dataclass
class Workload:
    """Requests, and all else that their source tells.

    Attributes:
        prompt_tokens: of the requests that count.
        seconds: the time over which those arrived.
        today: the setup that served them, if they were recorded.
        engines: how each of its servers was set up, if all of them said.
        observed_hit_tokens: what they hit there. None if they have been changed since.
        read_as: how the input was understood, in words.
        warnings: reasons to doubt any plan.
        obstacles: reasons to believe none.
        beyond_model: what it has that the quick model does not know, if its stores show that.
        is_part: it has been cut to what vLLM's scheduler replays in time.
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
    engines: list[EngineDescription] = field(default_factory=list)
    observed_hit_tokens: int | None = None
    read_as: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    beyond_model: str | None = None
    is_part: bool = False
    _first_of_calls: Notes[object, tuple[int, str]] = field(default_factory=Notes, init=False)

    def add(self, request: Request) -> Demand:
        """Take a further request, whose chain is whole."""
        check_count(len(self.requests))
        size = self.block_size or request.block_size
        end = self.tree.add(request.chain.hashes(), request.scope)
        tokens = request.prompt_tokens
        demand = Demand(
            self.tree.cut(end, request.prompt_blocks),
            end,
            tokens,
            max(1, request.output_tokens or 0, end[1] * size + 1 - tokens),
            request.number,
            request.hit_tokens or 0,
            reads_cache=request.reads_cache,
            counts=request.counts,
        )
        if request.reads_cache:
            layout = (request.engine and request.engine.layout) or plain_layout(size)
            length = tokens + (not request.may_end_on_a_block)
            demand.hittable = hit_on_prefix(layout, length, tokens) // size
            demand.loadable = tokens // size
            self.prompt_tokens += tokens * request.counts
        if request.call != request.request_id:
            self._join_call(request, demand)
        self.requests.append(demand)
        return demand

    def steps_of(self, number: int) -> list[Step]:
        """What happens to a request, in order."""
        demand = self.requests[number]
        reply = [Step(Action.REPLY, number)] if demand.end != demand.prompt else []
        return [Step(Action.ADMIT, number), *reply, Step(Action.FINISH, number)]

    def straighten(self) -> None:
        """Make every path short, once all requests are there."""
        if self.tree.is_crooked:
            self.tree, moved = self.tree.straightened()
            for demand in self.requests:
                demand.prompt = moved(demand.prompt)
                demand.end = moved(demand.end)

    def _join_call(self, request: Request, demand: Demand) -> None:
        """A client may use an id again, and then the first request of its call comes again."""
        key = (request.call, request.server)
        name = _RANDOM_ENDING.sub("", request.request_id)
        first, first_name = self._first_of_calls.get(key, (0, name))
        if name == first_name:
            self._first_of_calls.put(key, (len(self.requests), name))
        else:
            self.requests[first].call = demand.call = first


def check_count(requests: int) -> None:
    """Raise a `UserError` if there is no room for a further request."""
    if requests >= MAX_REQUESTS:
        raise UserError(f"the input has over {MAX_REQUESTS:,} requests. Plan on a part of it")
