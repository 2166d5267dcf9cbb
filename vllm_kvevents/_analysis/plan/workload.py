"""What is replayed: requests, and the order in which they started, grew and ended."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

import msgspec

from ..._errors import UserError
from .prefix_tree import Position, PrefixTree
from .setups import Setup

MAX_REQUESTS = 2_000_000


class Request(msgspec.Struct, gc=False):
    """One request, as far as a cache can tell.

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
    requests: list[Request] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    block_size: int = 0
    bytes_per_token: float | None = None
    prompt_tokens: int = 0
    seconds: float = 0.0
    today: Setup | None = None
    observed_hit_tokens: int | None = None
    read_as: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)

    def add(self, request: Request) -> int:
        """Take a further request, and return its number."""
        if len(self.requests) >= MAX_REQUESTS:
            raise UserError(f"the input has over {MAX_REQUESTS:,} requests. Plan on a part of it")
        self.requests.append(request)
        return len(self.requests) - 1
