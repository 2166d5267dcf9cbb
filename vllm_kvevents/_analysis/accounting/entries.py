"""The rows that an accountant makes of stores, and their sums."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

import msgspec

from ...schema import Admission, BlockHash, BlockStored
from ...updates import StreamId

ORIGINS = ("new", "reused", "loaded", "in_place", "unlabelled")
# In order of precedence. A NEW block with any cause but the last is "recomputed".
CAUSES = ("duplicate", "other_tier", "other_server", "evicted", "cold")
AGE_BOUNDS = (1, 10, 60, 300, 1800, 3600, 21600)
LAST_TIME = 253_402_300_799  # the end of the year 9999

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
    """Consecutive blocks of one store that share an origin and a cause."""

    time: float
    stream: StreamId
    medium: str
    group: int
    counted: bool  # whether this group stands for its engine in the totals
    origin: str
    hashes: list[BlockHash]
    parent: BlockHash | None
    block_size: int
    tokens: int  # without those that an earlier entry of the request had
    request_id: str | None
    lora_name: str | None
    load_seconds: float | None
    cause: str | None = None
    held_by: str | None = None  # the other tier or server
    evicted_seconds: float | None = None  # how long before `time`
    unseen: bool = False  # a hit on blocks whose stores the stream did not show
    # Its store, and how many of that one's blocks come before it. Drop the store before keeping
    # an entry for long: it may hold a prompt's tokens.
    store: BlockStored | None = None
    offset: int = 0
    admission: Admission | None = None  # on every entry of an admission's first store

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
        blocks = len(entry.hashes)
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
