"""The one place that knows what an event does to a cache, and when a stream is exact."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from .._decoding import UNREADABLE
from ..schema import BlockHash, BlockRemoved, BlockStored, Cached, KVEventBatch
from ..updates import Batch, Gap, Restarted, Snapshot, Stale, Synced
from .copies import GPU, Copies, TierId, tier_key
from .health import EARLIER_LOSS, Health, reported_health

DEFAULT_MAX_BLOCKS = 50_000_000
# Some connectors announce stores and never a removal. Until an offload tier has sent a removal,
# only its latest stores are kept: this many tokens, with each block counted as at least 16.
DEFAULT_MAX_UNREMOVED_TOKENS = 16_000_000
_LEAST_BLOCK_TOKENS = 16
_MAX_TIERS = 1024
_MAX_TIER_NAME = 4096

StreamUpdate = Batch | Snapshot | Gap | Restarted | Stale | Synced


class CacheListener:
    """Is told of each change to a cache, just after the change and before the next event.

    The methods do nothing unless they are overridden. They must not change their arguments.
    """

    def stored(self, event: BlockStored, tier: TierId, gained: list[BlockHash]) -> None:
        """A store or a hit was applied. `gained` are the hashes that got their first copy."""

    def removed(self, event: BlockRemoved, tier: TierId, lost: list[BlockHash]) -> None:
        """A removal was applied. `lost` are the hashes that lost their last copy."""

    def forgot(self, tier: TierId, lost: list[BlockHash]) -> None:
        """A tier that never sends removals passed its bound, and dropped its oldest hashes."""

    def cleared(self, lost: Mapping[TierId, Copies]) -> None:
        """`AllBlocksCleared` emptied the GPU tiers, which held `lost`."""

    def started_over(self, lost: Mapping[TierId, Copies]) -> None:
        """Every tier was emptied: by a restart, a gap, a snapshot or a limit."""

    def lost_track(self, reason: str) -> None:
        """Something showed that the cache is no longer known in full."""


class FactCollector(Protocol):
    """Learns about an engine from the few stores that can tell something new."""

    def note_store(self, event: BlockStored, tier: TierId) -> None:
        """Take a store that has no parent, or has the largest blocks yet in its tier."""

    def note_engine(self, text: str) -> None:
        """Take the engine's description of itself."""

    def forget(self) -> None:
        """The stream starts over, perhaps with another engine."""


class TierCache(Copies):
    """The copies in one tier.

    Attributes:
        tier: the tier's id.
        arrivals: the hash of each copy, in the order of the stores. None for a GPU tier, and for
            any tier that has sent a removal.
        has_forgotten: the tier has passed its bound at least once.
        largest_block: the largest block size among the tier's stores.
    """

    __slots__ = ("arrivals", "has_forgotten", "largest_block", "tier")

    def __init__(self, tier: TierId) -> None:
        super().__init__()
        self.tier = tier
        self.arrivals: deque[BlockHash] | None = None if tier.medium == GPU else deque()
        self.has_forgotten = False
        self.largest_block = 0


class StreamCache:
    """What one engine's cache holds, as far as its stream tells. Not thread-safe.

    Args:
        listeners: are told of every change.
        facts: is shown the stores that may reveal something about the engine.
        max_blocks: past this many hashes, the cache is emptied and no longer exact.
        max_unremoved_tokens: the bound on an offload tier that has never sent a removal.
    """

    def __init__(
        self,
        *listeners: CacheListener,
        facts: FactCollector | None = None,
        max_blocks: int = DEFAULT_MAX_BLOCKS,
        max_unremoved_tokens: int = DEFAULT_MAX_UNREMOVED_TOKENS,
    ) -> None:
        self.listeners = list(listeners)
        self.tiers: dict[TierId, TierCache] = {}
        self.synced = False  # whether the stream has caught up with its publisher
        self.complete = True  # whether `tiers` hold all that the publisher has announced
        self.reported = Health.EXACT  # what the publisher last said of itself
        self._facts = facts
        self._max_blocks = max_blocks
        self._max_unremoved_tokens = max_unremoved_tokens
        # The cache is unknown, but was empty if the next batch is the engine's first.
        self._may_be_empty = False
        # Events were left out, so `tiers` may hold blocks that the engine has removed.
        self._may_hold_more = False
        self._room = max_blocks  # how many more hashes certainly fit

    @property
    def health(self) -> Health:
        """The worse of what the stream shows and what its publisher says."""
        if not self.synced or self.reported is Health.STALE:
            return Health.STALE
        return self.reported if self.complete else Health.PARTIAL

    def num_blocks(self) -> int:
        """The distinct hashes of each tier, added up."""
        return sum(len(copies.hashes) for copies in self.tiers.values())

    def blocks_by_medium_and_group(self) -> dict[tuple[str, int], int]:
        """The number of distinct hashes in each (medium, group) that has any, over all owners."""
        held: dict[tuple[str, int], set[BlockHash]] = {}
        for tier, copies in self.tiers.items():
            place = (tier.medium, tier.group)
            held[place] = held[place] | copies.hashes if place in held else copies.hashes
        return {place: len(hashes) for place, hashes in held.items() if hashes}

    def apply(self, update: StreamUpdate) -> None:
        """Take the stream's next update."""
        if isinstance(update, Batch):
            if self._may_be_empty:
                self._may_be_empty = False
                self.complete = update.seq == 0
            self.apply_batch(update.batch)
        elif isinstance(update, Snapshot):
            self.start_anew()
            for batch in update.batches:
                # A carried snapshot has removals only for tiers that really send removals.
                self.apply_batch(batch, live=update.carried)
        elif isinstance(update, Restarted):
            self.start_anew()
        elif isinstance(update, Gap) and update.joined:
            self._know_nothing()
        elif isinstance(update, Gap):
            self.forget_all(f"batches were lost ({update.reason})")
        else:
            self.synced = isinstance(update, Synced)
            if isinstance(update, Synced) and update.cache_unknown:
                self._know_nothing()
                self._may_be_empty = True

    def apply_batch(self, batch: KVEventBatch, *, live: bool = True) -> None:
        """Apply a batch's events in order. `live` is False for a batch of a snapshot."""
        if batch.unknown_events:  # an unknown event may have stored or removed blocks
            self._note_left_out(batch.unknown_events)
        for event in batch.events:
            if isinstance(event, BlockStored):
                self._store(event, live)
            elif isinstance(event, BlockRemoved):
                self._remove(event, live)
            else:
                self._clear()
        if self._room < 0:
            self._check_size()

    def forget_all(self, reason: str) -> None:
        """Empty every tier because any block may be gone. The cache is then not exact."""
        self._start_over()
        self._lose_track(reason)

    def start_anew(self) -> None:
        """Empty every tier, as for an engine that has just started."""
        self._start_over()
        self.complete = True
        self.reported = Health.EXACT

    def _store(self, event: BlockStored, live: bool) -> None:
        key: Any = tier_key(event)
        copies = self.tiers.get(key) or self._open(TierId(*key))
        if copies is None:
            return
        is_copy = event.origin != "REUSED"
        if is_copy:
            gained = copies.add(event.block_hashes)
        elif self.complete:
            gained = []
        else:  # a hit proves that a block is there
            gained = copies.add_missing(event.block_hashes)
        self._room -= len(gained)
        if event.parent_block_hash is None or event.block_size > copies.largest_block:
            copies.largest_block = max(copies.largest_block, event.block_size)
            if self._facts is not None:
                self._facts.note_store(event, copies.tier)
        for listener in self.listeners:
            listener.stored(event, copies.tier, gained)
        if copies.arrivals is not None and live:
            copies.arrivals.extend(event.block_hashes if is_copy else gained)
            self._forget_oldest(copies, copies.arrivals, event.block_size)

    def _remove(self, event: BlockRemoved, live: bool) -> None:
        if len(event.block_hashes) < 2:  # may be a health report or one of the engine's records
            health = reported_health(event)
            if health is not None or not event.block_hashes:
                self._take_report(health)
                if event.cached is not None:
                    self._check_count(event.cached)
                if event.engine is not None and self._facts is not None:
                    self._facts.note_engine(event.engine)
                return
        key: Any = tier_key(event)
        copies = self.tiers.get(key) or self._open(TierId(*key))
        if copies is None:
            return
        # A snapshot makes up removals, so only a live removal shows that the tier sends them.
        if live:
            copies.arrivals = None
        if self.listeners:
            all_held, lost = copies.remove_and_list(event.block_hashes)
            for listener in self.listeners:
                listener.removed(event, copies.tier, lost)
        else:
            all_held = copies.remove(event.block_hashes)
        # Connectors do remove blocks that they never announced. The GPU pool does not.
        if not all_held and self.complete and copies.tier.medium == GPU:
            self._lose_track("it removed blocks whose stores were not seen")

    def _clear(self) -> None:
        gpu_tiers = [tier for tier in self.tiers if tier.medium == GPU]
        lost = {tier: self.tiers.pop(tier) for tier in gpu_tiers}
        for listener in self.listeners:
            listener.cleared(lost)

    def _open(self, tier: TierId) -> TierCache | None:
        """Add a tier. Returns None if there are too many tiers, or the tier's name is too long."""
        name_length = len(tier.medium) + len(tier.ownership or "")
        if len(self.tiers) >= _MAX_TIERS or name_length > _MAX_TIER_NAME:
            self._lose_track("events of too many or too long-named tiers were left out")
            return None
        self.tiers[tier] = TierCache(tier)
        return self.tiers[tier]

    def _forget_oldest(
        self, copies: TierCache, arrivals: deque[BlockHash], block_size: int
    ) -> None:
        """Keep a tier that has never sent a removal within its bound."""
        limit = self._max_unremoved_tokens // max(block_size, _LEAST_BLOCK_TOKENS)
        if len(arrivals) <= limit:
            return
        oldest = [arrivals.popleft() for _ in range(len(arrivals) - limit)]
        _, lost = copies.remove_and_list(oldest)
        for listener in self.listeners:
            listener.forgot(copies.tier, lost)
        if not copies.has_forgotten:
            copies.has_forgotten = True
            self._lose_track(
                f"its {copies.tier.medium} tier sends no removals, so it may hold stale blocks, "
                f"and only its latest {limit:,} are kept"
            )

    def _check_size(self) -> None:
        self._room = self._max_blocks - self.num_blocks()
        if self._room < 0:
            self.forget_all(f"its blocks were forgotten, with over {self._max_blocks:,} resident")

    def _check_count(self, engine: Cached) -> None:
        """Compare the GPU tiers with the engine's own count.

        A cache that holds no block too many is complete once it has as many as the engine.
        """
        blocks = 0
        copies = 0
        for tier, held in self.tiers.items():
            if tier.medium == GPU:
                blocks += len(held.hashes)
                copies += len(held.hashes) + held.num_extra
        if (blocks, copies) == (engine.blocks, engine.copies):
            if engine.is_only_tier and not self._may_hold_more:
                self.complete = True
        elif blocks > engine.blocks or copies > engine.copies:
            self.forget_all("its engine holds fewer blocks than its events add up to")
        elif self.complete:
            self._lose_track("its engine holds more blocks than its events add up to")

    def _note_left_out(self, names: Sequence[str]) -> None:
        if list(names) != [EARLIER_LOSS]:
            self._may_hold_more = True
        if any(name.startswith(UNREADABLE) for name in names):
            self._lose_track("events that could not be read were left out")
        elif EARLIER_LOSS in names:
            self._lose_track("events had been lost before this part of the recording")
        else:
            self._lose_track("events of an unknown type were left out")

    def _take_report(self, health: Health | None) -> None:
        if health is None or health is self.reported:
            return
        self.reported = health
        if health is Health.PARTIAL:
            for listener in self.listeners:
                listener.lost_track("its publisher says that it has lost track of some blocks")

    def _know_nothing(self) -> None:
        """The cache is unknown, though no batch was lost."""
        self._start_over()
        self.complete = False

    def _start_over(self) -> None:
        self._may_be_empty = False
        self._may_hold_more = False
        lost = self.tiers
        self.tiers = {}
        self._room = self._max_blocks
        if self._facts is not None:
            self._facts.forget()
        for listener in self.listeners:
            listener.started_over(lost)

    def _lose_track(self, reason: str) -> None:
        self.complete = False
        for listener in self.listeners:
            listener.lost_track(reason)
