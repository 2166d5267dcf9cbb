"""What a replay takes: one model's requests, the order of their starts and ends, and a setup."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from .._cache.hit_rules import hit_on_prefix
from .._cache.layout import EngineDescription, plain_layout
from .._errors import UserError
from .blocks import PrefixTree, TreePosition
from .bounded import Latest
from .request import Request

if TYPE_CHECKING:
    from .run import Stream

MAX_REQUESTS = 2_000_000
UNLIMITED = 1 << 60  # blocks

RECORDED = "recorded"
ROUND_ROBIN = "round-robin"
CACHE_AWARE = "cache-aware"
ROUTINGS = (RECORDED, ROUND_ROBIN, CACHE_AWARE)

_FIRST_OWN_BRANCH = 1 << 30  # each request gets a branch for the tokens that it alone has
_RANDOM_ENDING = re.compile(r"-[0-9a-f]{8}$")

# Flags of `vllm serve`. Each is a name without the leading dashes, and a value as text.
Flags = tuple[tuple[str, str], ...]


class Setup(NamedTuple):
    """A fleet. The sizes have an item for each server, also for a server that was replaced.

    Attributes:
        servers: how many servers the fleet has at a time.
        blocks: vLLM's `num_gpu_blocks`.
        offload_blocks: the size of the CPU tier, or 0 for no tier.
        routing: one of `ROUTINGS`.
        flags: the flags that differ from today's.
    """

    servers: int
    blocks: tuple[int, ...]
    offload_blocks: tuple[int, ...]
    routing: str
    flags: Flags = ()

    def changed(
        self,
        *,
        servers: int | None = None,
        blocks: int | None = None,
        offload_blocks: int | None = None,
        routing: str | None = None,
    ) -> "Setup":
        """This setup with the given values. Another number of servers all get the mean size."""
        count = servers or self.servers

        def sizes(given: int | None, present: tuple[int, ...]) -> tuple[int, ...]:
            if count == self.servers:
                return present if given is None else (given,) * len(present)
            return (mean_size(present) if given is None else given,) * count

        if routing is None:
            loses_its_servers = self.routing == RECORDED and count != self.servers
            routing = ROUND_ROBIN if loses_its_servers else self.routing
        tiers = sizes(offload_blocks, self.offload_blocks)
        return Setup(count, sizes(blocks, self.blocks), tiers, routing, self.flags)


# Stands for today's setup where no real caches served the requests.
ONE_UNLIMITED_SERVER = Setup(1, (UNLIMITED,), (0,), ROUND_ROBIN)


def mean_size(sizes: tuple[int, ...]) -> int:
    """One size that stands for the sizes of all servers."""
    return UNLIMITED if UNLIMITED in sizes else round(sum(sizes) / len(sizes))


class Verb(IntEnum):
    """What happens to a server or to a request. Within one engine step, this is the order."""

    LEAVE = 0
    RESTART = 1
    CLEAR = 2
    JOIN = 3
    ADMIT = 4
    REPLY = 5
    FINISH = 6


_WITH_REPLY = (Verb.ADMIT, Verb.REPLY, Verb.FINISH)
_WITHOUT_REPLY = (Verb.ADMIT, Verb.FINISH)  # the reply fills no block


class Operation(NamedTuple):
    """A verb, and the index of its request. A verb before `ADMIT` has the index of a server."""

    verb: Verb
    subject: int


@dataclass
class RealServers:
    """What is known of the servers that a workload was recorded on.

    Attributes:
        streams: the servers' streams, in the order of `Request.server_index`.
        size_source: whether the servers stated their sizes, or their evictions imply the sizes.
        decode_servers: how many further servers only decode, and are left out.
        is_hybrid: some engine has a group of another kind than full attention.
        lacks_prompt_lengths: some prompts count only with their full blocks.
        unplaced_requests: the requests that are left out, because their hits' blocks are unknown.
    """

    streams: "list[Stream]"
    size_source: Literal["stated", "inferred", "unknown"] = "stated"
    decode_servers: int = 0
    is_hybrid: bool = False
    lacks_prompt_lengths: bool = False
    unplaced_requests: int = 0


class Tails(NamedTuple):
    """What is known of the prompts' tails, which `--prefix-match-unit` caches.

    Attributes:
        unit: each request's `shared_tail` holds for hits in multiples of this many tokens.
        unknown_tokens: the most tokens that could be hit in tails which the input does not show.
    """

    unit: int
    unknown_tokens: int = 0


# A branch of the tree, and the tokens at which a prompt enters and leaves the branch.
TokenStretch = tuple[int, int, int]


@dataclass
class Workload:
    """One model's finished requests, placed in one tree of blocks.

    Attributes:
        tree: the blocks of all requests.
        requests: the requests, without their hashes and tokens. Made-up requests come last.
        operations: all that happened to the requests and the servers, in order.
        model: the name under which the model is served.
        block_size: the tokens in a block of the tree.
        hit_unit: today's hits are multiples of this many tokens. 0 if no real caches served them.
        tails: None unless the engines cache the prompts' tails, or could do so.
        bytes_per_token: the KV cache that a token takes on one GPU, if that is known.
        prompt_tokens: the sum over the requests that count.
        seconds: the time over which those requests arrived.
        today: the setup that served the requests, if real caches did.
        servers: further facts of that setup.
        engines: how each server was set up, if all of them said.
        observed_hit_tokens: what the requests hit under that setup. None for changed requests.
        has_one_key: False if the same block has different hashes in different files.
        warm_servers: the servers that may have had blocks before the first request.
        has_evicted: False if no server has ever been full.
        is_reordered: a changed copy, whose operations have the requests in another order.
        call_tokens: in a changed copy, what made-up calls compute for a request, by its index.
        sample: the requests are of one conversation in this many. A replay scales the caches down.
        requests_left_out: the input's other requests that count, which are older or not sampled.
        tokens_left_out: the prompt tokens of those requests.
    """

    tree: PrefixTree = field(default_factory=PrefixTree)
    requests: list[Request] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    model: str | None = None
    block_size: int = 0
    hit_unit: int = 0
    tails: Tails | None = None
    bytes_per_token: float | None = None
    prompt_tokens: int = 0
    seconds: float = 0.0
    today: Setup | None = None
    servers: RealServers | None = None
    engines: list[EngineDescription] = field(default_factory=list)
    observed_hit_tokens: int | None = None
    has_one_key: bool = True
    warm_servers: frozenset[int] = frozenset()
    has_evicted: bool = True
    is_reordered: bool = False
    call_tokens: dict[int, int] = field(default_factory=dict)
    sample: int = 1
    requests_left_out: int = 0
    tokens_left_out: int = 0
    _first_of_calls: Latest[object, tuple[int, str]] = field(default_factory=Latest, init=False)

    @property
    def scale_to_input(self) -> float:
        """All of the model's prompt tokens in the input, over those of this workload."""
        return 1 + self.tokens_left_out / self.prompt_tokens

    def add(self, request: Request) -> None:
        """Place a finished request in the tree. The request belongs to the workload afterwards."""
        if len(self.requests) >= MAX_REQUESTS:
            raise UserError(f"the input has over {MAX_REQUESTS:,} requests. Plan on a part of it")
        size = request.block_size = self.block_size
        tokens = request.prompt_tokens
        request.end = self.tree.add(request.chain.hashes(), request.scope)
        request.prompt_end = self.tree.cut(request.end, request.prompt_blocks)
        least_reply = request.end[1] * size + 1 - tokens  # that fills the request's blocks
        request.sampled_tokens = max(1, request.output_tokens or 0, least_reply)
        if request.reads_cache:
            layout = (request.engine and request.engine.layout) or plain_layout(size)
            length = tokens if request.may_end_on_a_block else tokens + 1
            request.hittable_blocks = hit_on_prefix(layout, length, tokens) // size
            if request.counts:
                self.prompt_tokens += tokens
        if request.call != request.request_id:
            self._join_call(request)
        self.requests.append(request)

    def operations_of(self, index: int) -> list[Operation]:
        """What happens to a request, in order."""
        request = self.requests[index]
        verbs = _WITHOUT_REPLY if request.end == request.prompt_end else _WITH_REPLY
        return [Operation(verb, index) for verb in verbs]

    def straighten(self) -> None:
        """Make every path of the tree short, once all requests are there."""
        if self.tree.is_crooked:
            self.tree, moved = self.tree.straightened()
            for request in self.requests:
                request.prompt_end = moved(request.prompt_end)
                request.end = moved(request.end)

    def add_held_blocks(self) -> Iterator[tuple[Request, int]]:
        """Add a made-up request for each hit on blocks that no earlier request left on its server.

        Yields:
            The request that had the hit, and the index of the made-up request.
        """
        size = self.block_size
        seen_depth: Counter[tuple[int, int]] = Counter()  # by server and branch
        for request in self.requests.copy():
            server = request.server_index
            branch, depth = hit_end = self.tree.cut(request.end, request.reused_tokens // size)
            if seen_depth[server, branch] < depth:
                self.requests.append(_holder_of(hit_end, server, size))
                self.warm_servers |= {server}
                yield request, len(self.requests) - 1
            for branch, _, end in self.tree.path(request.end):
                seen_depth[server, branch] = max(end, seen_depth[server, branch])

    def token_path(self, index: int) -> list[TokenStretch]:
        """A request's path by tokens, with its reply. A later stretch overrides an earlier one.

        After its full blocks, a request has a branch of its own. A shared tail takes the branch of
        the first request that had the tail.
        """
        stretches = self._own_stretches(index)
        shared_tails = [
            tail
            for branch, _, end in stretches
            for tail in self._shared_tails.get(branch, ())
            if tail[2] <= end
        ]
        return stretches + shared_tails

    def _own_stretches(self, index: int) -> list[TokenStretch]:
        request, size = self.requests[index], self.block_size
        path = self.tree.path(request.end)
        stretches = [(branch, start * size, end * size) for branch, start, end in path]
        all_tokens = request.prompt_tokens + request.sampled_tokens
        return [*stretches, (_FIRST_OWN_BRANCH + index, request.end[1] * size, all_tokens)]

    @cached_property
    def _shared_tails(self) -> dict[int, list[TokenStretch]]:
        """By branch, the stretches inside the branch's blocks that an earlier branch has too."""
        tails: dict[int, list[TokenStretch]] = {}
        for index, request in enumerate(self.requests):
            end = request.shared_tail
            start = end - end % self.block_size
            if start == end:
                continue
            ours, theirs = self._branch_at(index, end), self._branch_at(request.tail_of, end)
            if ours == theirs or any(tail[1] == start for tail in tails.get(ours, ())):
                continue
            # The earlier request may itself share a part of the block with a still earlier one.
            branch_by_end = {end: theirs}
            for branch, older_start, older_end in tails.get(theirs, ()):
                if older_start == start:
                    branch_by_end[min(end, older_end)] = branch
            shared = [(branch, start, tail_end) for tail_end, branch in branch_by_end.items()]
            tails.setdefault(ours, []).extend(shared)
        return tails

    def _branch_at(self, index: int, token: int) -> int:
        *in_tree, own = self._own_stretches(index)
        return next((branch for branch, _, end in in_tree if token <= end), own[0])

    def scaled_down(self, setup: Setup) -> Setup:
        """The setup with caches for the sample."""
        if self.sample == 1:
            return setup

        def scaled(sizes: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(size if size == UNLIMITED else -(-size // self.sample) for size in sizes)

        return setup._replace(
            blocks=scaled(setup.blocks), offload_blocks=scaled(setup.offload_blocks)
        )

    def counted_requests(self) -> int:
        """How many requests count. The others only warm the caches."""
        return sum(request.counts for request in self.requests)

    def last_moves(self) -> dict[int, Verb]:
        """Whether each server last joined or left, in the order of those last moves."""
        moves: dict[int, Verb] = {}
        moving = (Verb.JOIN, Verb.LEAVE)
        for verb, server in self.operations:
            if verb in moving:
                moves.pop(server, None)
                moves[server] = verb
        return moves

    def _join_call(self, request: Request) -> None:
        """A client may use an id again. The first request of that call then comes again."""
        key = (request.call, request.server)
        name = _RANDOM_ENDING.sub("", request.request_id)
        first, first_name = self._first_of_calls.get(key, (0, name))
        if name == first_name:
            self._first_of_calls.put(key, (len(self.requests), name))
        else:
            self.requests[first].first_of_call = request.first_of_call = first


def _holder_of(end: TreePosition, server: int, block_size: int) -> Request:
    return Request(
        request_id="",
        number=-1,
        call="",
        prompt_tokens=end[1] * block_size + 1,
        counts=False,
        block_size=block_size,
        prompt_end=end,
        end=end,
        server_index=server,
        is_routed=False,
    )
