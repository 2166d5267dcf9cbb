"""The rows that an accountant makes of stores, and their sums by cause, time and prefix."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field

import msgspec

from ..._requests.bounded import Notes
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
_MAX_INTERVALS = 120
_KEPT = 20_000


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


Sums = defaultdict[str, int]  # a `Counter` takes three times as long to add to


def _no_sums() -> Sums:
    return defaultdict(int)


def _add_up(sums: Sums, more: Sums) -> None:
    for name, amount in more.items():
        sums[name] += amount


@dataclass(slots=True)
class Tally:
    """Blocks and tokens, each under its origin and, if it is NEW, also under its cause."""

    blocks: Sums = field(default_factory=_no_sums)
    tokens: Sums = field(default_factory=_no_sums)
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
        _add_up(self.blocks, other.blocks)
        _add_up(self.tokens, other.tokens)
        self.ages = [ours + theirs for ours, theirs in zip(self.ages, other.ages, strict=True)]
        self.age_sum += other.age_sum


class Timeline:
    """Tokens in intervals of `seconds`, which doubles whenever they get too many."""

    def __init__(self) -> None:
        self.seconds = 0.125
        self._tokens: defaultdict[int, Sums] = defaultdict(_no_sums)
        self._cold_kinds: dict[str, None] = {}

    def add(self, entry: Entry) -> None:
        """Count an entry in the interval of its time."""
        if entry.counted:
            sums = self._sums_at(entry.time)
            sums[entry.origin] += entry.tokens
            if entry.cause is not None:
                sums[entry.cause] += entry.tokens

    def name_cold(self, time: float, kind: str, tokens: int) -> None:
        """This many of the cold tokens from `time` on are of one of the diagnosis's kinds."""
        self._cold_kinds[kind] = None
        self._sums_at(time)[kind] += tokens

    def intervals(self, rest: str = "unexplained") -> list[tuple[float, Sums]]:
        """The start and the tokens of every interval, the idle ones too.

        The tokens are by origin, by cause and by kind. Cold ones of no kind are under `rest`.
        """
        intervals = []
        waiting = _no_sums()  # named at a prompt's admission, and computed in a later interval
        for index in range(min(self._tokens, default=0), max(self._tokens, default=-1) + 1):
            sums = self._tokens.get(index, _no_sums()).copy()
            unnamed = sums["cold"]
            for kind in self._cold_kinds:
                waiting[kind] += sums[kind]
                sums[kind] = min(waiting[kind], unnamed)
                waiting[kind] -= sums[kind]
                unnamed -= sums[kind]
            sums[rest] = unnamed
            intervals.append((index * self.seconds, sums))
        return intervals

    def _sums_at(self, time: float) -> Sums:
        index = int(time // self.seconds)
        if index in self._tokens:
            return self._tokens[index]
        self._tokens[index] = _no_sums()
        while max(self._tokens) - min(self._tokens) >= _MAX_INTERVALS:
            self.seconds *= 2
            fine, self._tokens = self._tokens, defaultdict(_no_sums)
            for index, tokens in fine.items():
                _add_up(self._tokens[index // 2], tokens)
        return self._tokens[int(time // self.seconds)]


class _Run(msgspec.Struct, gc=False):
    """A request's recomputed blocks so far. A run goes on over causes and prefill chunks."""

    first: BlockHash
    last: BlockHash


@dataclass(slots=True)
class Prefix:
    """Every run of recomputed blocks that starts at `first_block`."""

    first_block: BlockHash
    times: int = 0
    blocks: int = 0
    tokens: int = 0
    request_id: str | None = None  # the latest
    tokens_by_cause: list[int] = field(default_factory=lambda: [0] * len(CAUSES))

    @property
    def main_cause(self) -> str:
        """The cause with the most tokens."""
        return CAUSES[self.tokens_by_cause.index(max(self.tokens_by_cause))]


class Prefixes:
    """Adds up recomputation by prefix, for at least the `kept` costliest."""

    def __init__(self, kept: int = _KEPT) -> None:
        self.kept = kept
        self.pruned = False  # once true, a prefix may have been recomputed more than it shows
        self._prefixes: dict[BlockHash, Prefix] = {}
        self._runs: Notes[tuple[StreamId, str | None], _Run] = Notes()

    def add(self, entry: Entry) -> None:
        """Count an entry, if it is of recomputed blocks."""
        if entry.cause is None or entry.cause == "cold" or not entry.counted:
            return
        request = entry.stream, entry.request_id
        run = self._runs.get(request)
        if run is not None and run.last == entry.parent and run.first in self._prefixes:
            first = run.first
        else:
            first = entry.hashes[0]
            if first not in self._prefixes:
                self._make_room()
                self._prefixes[first] = Prefix(first)
            self._prefixes[first].times += 1
        self._runs.put(request, _Run(first, entry.hashes[-1]))
        prefix = self._prefixes[first]
        prefix.blocks += entry.blocks
        prefix.tokens += entry.tokens
        prefix.tokens_by_cause[CAUSES.index(entry.cause)] += entry.tokens
        prefix.request_id = entry.request_id

    def top(self, count: int) -> list[Prefix]:
        """The prefixes with the most recomputed tokens, costliest first."""
        return heapq.nlargest(count, self._prefixes.values(), key=lambda prefix: prefix.tokens)

    def _make_room(self) -> None:
        if len(self._prefixes) >= 2 * self.kept:
            self._prefixes = {prefix.first_block: prefix for prefix in self.top(self.kept)}
            self.pruned = True
