"""The latest requests of a long input: enough to fill the largest scenario, in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator

from .._cache.layout import EngineDescription
from .connectors import cpu_tier
from .request import Request

MAX_REQUESTS = 100_000
MAX_BLOCKS = 7_000_000
NEW_TIER_FACTOR = 4  # the largest cache that is tried, over the GPU's
_FILLS = 2.5  # once to fill the largest scenario, and the rest to count its gain
_LEAST_REQUESTS_IN_A_CACHE = 16  # a cache with room for fewer is not scaled down any further


class RequestWindow:
    """Finished requests, the oldest first.

    Attributes:
        blocks: the blocks that the requests computed or loaded.
    """

    def __init__(self) -> None:
        self.blocks = 0
        self._requests: deque[Request] = deque()

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    @property
    def is_full(self) -> bool:
        """Whether the window has to lose some requests."""
        return len(self._requests) > MAX_REQUESTS or self.blocks > MAX_BLOCKS

    def add(self, request: Request) -> None:
        """Keep a request."""
        self._requests.append(request)
        self.blocks += new_blocks(request)

    def drop_oldest(self) -> Request:
        """Let the oldest request go."""
        request = self._requests.popleft()
        self.blocks -= new_blocks(request)
        return request

    def keep_sample(self, sample: int) -> None:
        """Keep only one conversation in `sample`."""
        self._requests = deque(filter(lambda request: request.is_in(sample), self._requests))
        self.blocks = sum(map(new_blocks, self._requests))


def new_blocks(request: Request) -> int:
    """How many blocks the request added to its engine's cache."""
    return max(0, len(request.chain) - request.reused_tokens // max(1, request.block_size))


def blocks_to_settle(engines: Iterable[EngineDescription]) -> float:
    """How many new blocks a fleet's requests need to have for all likely changes to settle."""
    largest = 0
    for engine in engines:
        tier = cpu_tier(engine)
        largest += max(NEW_TIER_FACTOR * engine.blocks, 2 * (tier.blocks or 0) if tier else 0)
    return _FILLS * largest


def can_scale_down(engines: Iterable[EngineDescription], sample: int, tokens: float) -> bool:
    """Whether caches that are `sample` times smaller have room for requests of this mean length."""
    for engine in engines:
        blocks = sum(tokens / manager.block_size + 1 for manager in engine.managers)
        if not blocks or engine.blocks / sample < _LEAST_REQUESTS_IN_A_CACHE * blocks:
            return False
    return True
