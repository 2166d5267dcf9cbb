"""The rows that an accountant makes of stores, and their sums."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from ..._requests.request import Request
from ...schema import BlockHash, BlockStored
from ...updates import StreamId

ORIGINS = ("new", "reused", "loaded", "in_place", "unlabelled")
# In order of precedence. A NEW block with any cause but the last is "recomputed".
CAUSES = ("duplicate", "other_tier", "other_server", "evicted", "cold")
AGE_BOUNDS = (1, 10, 60, 300, 1800, 3600, 21600)

_ORIGINS = {
    ("NEW", None): "new",
    ("REUSED", None): "reused",
    ("PROMOTED", "LOADED"): "loaded",
    ("PROMOTED", "IN_PLACE"): "in_place",
}


def origin_of(event: BlockStored) -> str:
    """A label that is missing, or unknown to this release, is never taken for NEW."""
    if event.origin is None:
        return "unlabelled"
    return _ORIGINS.get((event.origin, event.promotion), "unlabelled")


class Entry(msgspec.Struct, gc=False):
    """Consecutive blocks of one store, or of one hit, that share an origin and a cause."""

    time: float
    stream: StreamId
    medium: str
    group: int
    counted: bool  # whether this group stands for its engine in the totals
    origin: str
    blocks: int
    hashes: list[BlockHash]  # of a hit, at most its first
    parent: BlockHash | None
    block_size: int
    tokens: int  # without those that an earlier entry of the request had
    request_id: str | None
    lora_name: str | None
    load_seconds: float | None
    cause: str | None = None
    held_by: str | None = None  # the other tier or server
    evicted_seconds: float | None = None  # how long before `time`
    request: Request | None = None
    start: int | None = None  # the token of its request that it starts at, if that is known

    @property
    def recomputed(self) -> bool:
        """Whether these blocks were computed although some cache had, or once had, them."""
        return self.cause is not None and self.cause != "cold"


@dataclass(slots=True)
class Tally:
    """Blocks and tokens, each under its origin and, if it is NEW, also under its cause."""

    blocks: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    # Evicted blocks by the first of AGE_BOUNDS that covers their age. The last is for the rest.
    ages: list[int] = field(default_factory=lambda: [0] * (len(AGE_BOUNDS) + 1))
    age_sum: float = 0.0

    def add(self, entry: Entry) -> None:
        """Count an entry."""
        blocks = entry.blocks
        self.blocks[entry.origin] += blocks
        self.tokens[entry.origin] += entry.tokens
        if entry.cause is not None:
            self.blocks[entry.cause] += blocks
            self.tokens[entry.cause] += entry.tokens
        if entry.evicted_seconds is not None:
            self.ages[bisect_left(AGE_BOUNDS, entry.evicted_seconds)] += blocks
            self.age_sum += entry.evicted_seconds * blocks

    def merge(self, other: "Tally") -> None:
        """Add another tally's figures to these."""
        self.blocks.update(other.blocks)
        self.tokens.update(other.tokens)
        self.ages = [ours + theirs for ours, theirs in zip(self.ages, other.ages, strict=True)]
        self.age_sum += other.age_sum
