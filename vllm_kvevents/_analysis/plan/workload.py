"""What is replayed: requests, their blocks in one tree, and the order of their starts and ends.

Blocks that follow each other without a fork share a branch. A replay handles whole stretches of
a branch at once, so its cost follows the number of requests and not that of blocks.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import msgspec

from ..._cache.hit_rules import hit_on_prefix
from ..._cache.layout import plain_layout
from ..._errors import UserError
from ..._requests.request import Request, common_length
from ...schema import BlockHash
from .setups import Setup

MAX_BLOCKS = 100_000_000
_HASH_VALUES = 1 << 64

# A branch, and a number of blocks from the prompt's start. Negative branches are roots.
Position = tuple[int, int]
# A branch, and the depths at which a path enters and leaves it.
Stretch = tuple[int, int, int]
MAX_REQUESTS = 2_000_000


def root(scope: int = 0) -> Position:
    """The start of every prompt. Prompts of different scopes share no block."""
    return -1 - scope, 0


class PrefixTree:
    """It takes 8 bytes for each block."""

    def __init__(self) -> None:
        self._hashes: list[array[int]] = []  # by branch
        self._forks: list[Position] = []  # where each branch leaves its parent
        self._children: dict[tuple[int, int, int], int] = {}  # by fork and first hash
        self._num_blocks = 0

    def extend(self, position: Position, block_hashes: Sequence[BlockHash]) -> Position:
        """Follow the blocks on from `position`, add those that are new, and return the end."""
        hashes = _as_array(block_hashes)
        branch, depth = position
        done = 0
        while done < len(hashes):
            is_at_tip = False
            if branch >= 0:
                known = self._hashes[branch]
                offset = depth - self._forks[branch][1]
                size = min(len(known) - offset, len(hashes) - done)
                ours = known[offset : offset + size]
                theirs = hashes[done : done + size]
                common = size if ours == theirs else common_length(ours, theirs)
                done += common
                depth += common
                if done == len(hashes):
                    break
                is_at_tip = common == size
            child = self._children.get((branch, depth, hashes[done]))
            if child is None:
                if not is_at_tip:
                    branch = self._fork(branch, depth, hashes[done])
                self._append(branch, hashes[done:])
                return branch, depth + len(hashes) - done
            branch = child
        return branch, depth

    def path(self, position: Position) -> list[Stretch]:
        """The stretches that lead from the root to `position`."""
        branch, end = position
        stretches = []
        while branch >= 0:
            parent, start = self._forks[branch]
            stretches.append((branch, start, end))
            branch = parent
            end = start
        stretches.reverse()
        return stretches

    def cut(self, position: Position, blocks: int) -> Position:
        """The end of the first `blocks` on the path to `position`."""
        branch, depth = position
        while branch >= 0 and self._forks[branch][1] >= blocks:
            branch, depth = self._forks[branch]
        return branch, min(depth, blocks)

    def _fork(self, parent: int, depth: int, first_hash: int) -> int:
        branch = len(self._hashes)
        self._hashes.append(array("Q"))
        self._forks.append((parent, depth))
        self._children[parent, depth, first_hash] = branch
        return branch

    def _append(self, branch: int, hashes: "array[int]") -> None:
        self._num_blocks += len(hashes)
        if self._num_blocks > MAX_BLOCKS:
            raise UserError(
                f"the input has over {MAX_BLOCKS:,} distinct blocks. Plan on a part of it"
            )
        self._hashes[branch] += hashes


def _as_array(hashes: Sequence[BlockHash]) -> "array[int]":
    """A hash in bytes becomes its last eight, as vLLM makes its integer hashes."""
    try:
        return array("Q", hashes)  # type: ignore[arg-type]
    except (TypeError, OverflowError):
        numbers = (
            int.from_bytes(each[-8:]) if isinstance(each, bytes) else each for each in hashes
        )
        return array("Q", [number % _HASH_VALUES for number in numbers])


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
