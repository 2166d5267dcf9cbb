"""The prefixes that cost the most to recompute."""

import heapq
from dataclasses import dataclass, field

from ...schema import BlockHash
from ...updates import StreamId
from .bounded import RequestNotes
from .entries import CAUSES, Entry

KEPT = 20_000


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
        return CAUSES[self.tokens_by_cause.index(max(self.tokens_by_cause))]


class Prefixes:
    def __init__(self) -> None:
        self.pruned = False  # once true, a prefix may have been recomputed more than it shows
        self._prefixes: dict[BlockHash, Prefix] = {}
        # A run goes on over causes and prefill chunks: (its last block, its first).
        self._runs: RequestNotes[tuple[StreamId, str | None], tuple[BlockHash, BlockHash]]
        self._runs = RequestNotes()

    def add(self, entry: Entry) -> None:
        if entry.cause is None or not (entry.counted and entry.recomputed):
            return
        request = entry.stream, entry.request_id
        last, first = self._runs.get(request, (None, entry.hashes[0]))
        if last is None or last != entry.parent or first not in self._prefixes:
            first = entry.hashes[0]
            if first not in self._prefixes:
                self._make_room()
                self._prefixes[first] = Prefix(first)
            self._prefixes[first].times += 1
        self._runs.put(request, (entry.hashes[-1], first))
        prefix = self._prefixes[first]
        prefix.blocks += len(entry.hashes)
        prefix.tokens += entry.tokens
        prefix.tokens_by_cause[CAUSES.index(entry.cause)] += entry.tokens
        prefix.request_id = entry.request_id

    def top(self, count: int) -> list[Prefix]:
        return heapq.nlargest(count, self._prefixes.values(), key=lambda prefix: prefix.tokens)

    def _make_room(self) -> None:
        if len(self._prefixes) >= 2 * KEPT:
            self._prefixes = {prefix.first_block: prefix for prefix in self.top(KEPT)}
            self.pruned = True
