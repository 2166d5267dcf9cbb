from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from ..schema import BlockHash, BlockRemoved, BlockStored, KVEventBatch
from ..updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced, Trouble, Update
from .copies import GPU, Tiers, tier_of

_MAX_TIERS = 1024


class Health(StrEnum):
    """How far a mirror of one stream can be trusted."""

    EXACT = "exact"
    """It equals the engine's cache as of the last batch."""
    PARTIAL = "partial"
    """Batches were lost. What it holds is resident, but more may be."""
    STALE = "stale"
    """The stream is silent or being repaired. What it holds may be out of date."""


class Location(NamedTuple):
    stream: StreamId
    medium: str
    group: int
    copies: int


@dataclass(slots=True)
class _Cache:
    tiers: Tiers = field(default_factory=Tiers)
    complete: bool = True
    synced: bool = False

    def start_over(self, *, complete: bool) -> None:
        self.tiers.clear()
        self.complete = complete

    def apply(self, batch: KVEventBatch) -> None:
        tiers = self.tiers
        if batch.unknown_events:  # they may have moved blocks
            self.complete = False
        for event in batch.events:
            if isinstance(event, BlockStored):
                copies = tiers[tier_of(event)]
                if event.origin != "REUSED":
                    copies.add(event.block_hashes)
                elif not self.complete:  # a hit proves that a block is there
                    copies.hashes.update(event.block_hashes)
            elif isinstance(event, BlockRemoved):
                tier = tier_of(event)
                # Connectors do remove blocks that they never announced. The GPU pool does not.
                if not tiers[tier].remove(event.block_hashes) and tier[0] == GPU:
                    self.complete = False
            else:
                tiers.clear_gpu()


class CacheMirror:
    """The blocks that each engine holds, kept from a subscriber's updates. Not thread-safe.

    A stream that grows past `max_blocks` is emptied and marked partial.
    """

    def __init__(self, *, max_blocks: int = 50_000_000) -> None:
        self._max_blocks = max_blocks
        self._caches: dict[StreamId, _Cache] = {}

    def apply(self, update: Update) -> None:
        """Take the next update. Give it every update, notices too, in order."""
        if isinstance(update, Trouble):
            return
        if (cache := self._caches.get(update.stream)) is None:
            cache = self._caches[update.stream] = _Cache()
        if isinstance(update, Batch):
            cache.apply(update.batch)
        elif isinstance(update, Snapshot):
            cache.start_over(complete=True)
            for batch in update.batches:
                cache.apply(batch)
        elif isinstance(update, Gap | Restarted):
            cache.start_over(complete=isinstance(update, Restarted))
        elif isinstance(update, Stale | Synced):
            cache.synced = isinstance(update, Synced)
        if len(cache.tiers) > _MAX_TIERS or cache.tiers.num_blocks() > self._max_blocks:
            cache.start_over(complete=False)

    def streams(self) -> list[StreamId]:
        return list(self._caches)

    def health(self, stream: StreamId) -> Health:
        """A stream that the mirror has not heard of is stale."""
        cache = self._caches.get(stream)
        if cache is None or not cache.synced:
            return Health.STALE
        return Health.EXACT if cache.complete else Health.PARTIAL

    def __contains__(self, block_hash: BlockHash) -> bool:
        """Whether any engine holds the block, in any medium or group."""
        return any(
            block_hash in copies.hashes
            for cache in self._caches.values()
            for copies in cache.tiers.values()
        )

    def locate(self, block_hash: BlockHash) -> list[Location]:
        return [
            Location(stream, *tier, count)
            for stream, cache in self._caches.items()
            for tier, copies in cache.tiers.items()
            if (count := copies.count(block_hash))
        ]

    def longest_prefix(
        self, hashes: Iterable[BlockHash], *, medium: str | None = None, group: int = 0
    ) -> dict[StreamId, int]:
        """For each stream, how many of the first `hashes` it holds in `medium`, or in any."""
        hashes = list(hashes)
        lengths = {}
        for stream, cache in self._caches.items():
            held = [
                copies.hashes
                for tier, copies in cache.tiers.items()
                if tier[1] == group and medium in (None, tier[0])
            ]
            lengths[stream] = _count_leading(hashes, held)
        return lengths

    def blocks(self, stream: StreamId) -> dict[tuple[str, int], int]:
        """How many distinct hashes the stream holds in each (medium, group)."""
        tiers = self._caches[stream].tiers if stream in self._caches else {}
        return {tier: len(copies.hashes) for tier, copies in tiers.items() if copies.hashes}


def _count_leading(hashes: list[BlockHash], held: list[set[BlockHash]]) -> int:
    for index, block_hash in enumerate(hashes):
        for tier in held:
            if block_hash in tier:
                break
        else:
            return index
    return len(hashes)
