"""The prefixes that cost the most to recompute."""

import heapq
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._requests.bounded import Notes
from ...schema import BlockHash
from ...updates import StreamId
from .entries import CAUSES, Entry

_KEPT = 20_000


class _Run(NamedTuple):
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
        if entry.cause is None or not (entry.counted and entry.recomputed):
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
