"""What a snapshot is made from: a cache, and the stores that describe its blocks.

A snapshot replays the stores in their first order, which puts parents first, and then removes
what is gone.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from msgspec import Raw

from .._cache.copies import Copies, TierId
from .._cache.health import Health, health_report
from .._cache.stream_cache import StreamCache
from ..schema import BlockHash, BlockStored
from .runs import Placeholders, Run, Selection, select_runs
from .stock_events import encode
from .stores import PER_BLOCK_FIELDS, in_batches, removals, token_list

# A clean-up is due when the kept blocks have grown by this factor, plus the slack.
_GROWTH = 3
_COMPACT_GROWTH = 2
_SLACK_BLOCKS = 4096
_SNAPSHOT_BATCH_BYTES = 1 << 20  # an engine copies each while it holds the GIL
_MAX_RUN_BLOCKS = 1024
_MAX_OPEN_RUNS = 1 << 14

_BLOCK_FIELDS = {"parent_block_hash", "token_ids", *PER_BLOCK_FIELDS}
_shared_fields = attrgetter(*(f for f in BlockStored.__struct_fields__ if f not in _BLOCK_FIELDS))


@dataclass(frozen=True)
class CacheState:
    """A cache at one moment, with the stores of its blocks."""

    runs: list[Run]
    resident: dict[TierId, Copies]
    tokenless: set[TierId]
    forgetful: set[TierId]
    health: Health

    def select(self) -> Selection:
        """The stores that are needed."""
        return select_runs(
            self.runs, self.resident, tokenless=self.tokenless, without_ancestors=self.forgetful
        )

    def events(self) -> Iterator[Raw]:
        """Encoded events that take a counting consumer from empty to this state."""
        runs, stored = self.select()
        for run in runs:
            yield from run.stores()
        for tier, copies in stored.items():
            yield from removals(tier, copies.beyond(self.resident.get(tier, Copies())))

    def snapshot(self) -> Iterator[Raw]:
        """The `events` as encoded arrays, one for each batch. They say so if not exact."""
        if self.health is not Health.EXACT:
            yield encode([health_report(self.health)])
        for events in in_batches(self.events(), _SNAPSHOT_BATCH_BYTES):
            yield encode(events)


class SnapshotStore:
    """Keeps the stores of a cache's blocks. Not thread-safe.

    Args:
        cache: says which blocks are resident.
        one_copy: show each resident hash once, however many copies it has.
        compact: spend time to save memory, by joining one-block stores and cleaning up sooner.
    """

    def __init__(self, cache: StreamCache, *, one_copy: bool = False, compact: bool = True) -> None:
        self._compact = compact
        self._cache = cache
        self._one_copy = one_copy
        self.clear()

    def clear(self) -> None:
        """Drop every store, because the cache has started over."""
        self._runs: list[Run] = []
        # The runs that can grow, by the parent and the shared fields of the store that fits.
        self._open_runs: dict[tuple[BlockHash | None, object], Run] = {}
        self._tokenless: set[TierId] = set()
        self._num_blocks = 0
        self._prune_at = _SLACK_BLOCKS

    def retain_store(self, tier: TierId, event: BlockStored, encoded: Raw) -> None:
        """Keep a store that the cache has applied. `encoded` is how a snapshot should send it."""
        hashes = event.block_hashes
        if not event.block_size:
            self._tokenless.add(tier)
        if self._compact and len(hashes) == 1 and _is_well_formed_block(event):
            self._retain_block(tier, event, encoded)
        elif hashes:
            self._runs.append(Run(tier, hashes, event.parent_block_hash, encoded))
        self._num_blocks += len(hashes)

    def clean_up_if_due(self) -> None:
        """Drop the stores that no snapshot needs, if they may have become many."""
        if self._num_blocks > self._prune_at:
            self._runs = self.state().select().runs
            self._num_blocks = sum(len(run.hashes) for run in self._runs)
            growth = _COMPACT_GROWTH if self._compact else _GROWTH
            self._prune_at = growth * self._num_blocks + _SLACK_BLOCKS

    def state(self, *, detached: bool = False) -> CacheState:
        """The present state. Unless it is `detached`, use it before the cache changes."""
        self._open_runs.clear()  # so no run changes any more
        resident: dict[TierId, Copies] = {}
        for tier, copies in self._cache.tiers.items():
            shown = copies.one_of_each() if self._one_copy else copies
            resident[tier] = shown.copy() if detached else shown
        self._tokenless &= resident.keys()
        forgetful = {tier for tier, copies in self._cache.tiers.items() if copies.has_forgotten}
        return CacheState(
            self._runs.copy(), resident, self._tokenless.copy(), forgetful, self._cache.health
        )

    def _retain_block(self, tier: TierId, event: BlockStored, encoded: Raw) -> None:
        shared = (
            _shared_fields(event),
            event.extra_keys is None,
            event.lookahead_token_ids is None,
        )
        parent = event.parent_block_hash
        run = self._open_runs.pop((parent, shared), None)
        if run is not None:
            run.append(event)
        else:
            kind = Run if event.block_size else Placeholders
            run = kind(tier, event.block_hashes.copy(), parent, encoded)
            self._runs.append(run)
        if len(self._open_runs) >= _MAX_OPEN_RUNS:  # most are of requests that have ended
            self._open_runs.clear()
        if len(run.hashes) < _MAX_RUN_BLOCKS:
            next_parent = event.block_hashes[0] if event.block_size else None
            self._open_runs[next_parent, shared] = run


def _is_well_formed_block(event: BlockStored) -> bool:
    """Whether a one-block store can be joined to its like, and cut off again."""
    tokens = token_list(event.token_ids)
    if tokens is None or len(tokens) != event.block_size:
        return False
    if not event.block_size:
        return (
            event.parent_block_hash is None
            and event.extra_keys is None
            and event.lookahead_token_ids is None
        )
    return (event.extra_keys is None or len(event.extra_keys) == 1) and (
        event.lookahead_token_ids is None or len(event.lookahead_token_ids) == 1
    )
