"""Reduces a stream to one store for a hash's first copy, and one removal for its last copy.

Some routers keep a set of hashes, and others count references. Both kinds read the reduced stream
correctly.
"""

from collections.abc import Mapping
from itertools import groupby

import msgspec
from msgspec import Raw

from .._cache.copies import GPU, Copies, TierId
from .._cache.stream_cache import CacheListener, StreamCache, StreamUpdate
from .._fast_decoders import decode_event_with_raw_tokens
from ..schema import BlockHash, BlockRemoved, BlockStored, KVEventBatch
from .events import (
    CLEARED,
    StockStored,
    encode,
    in_batches,
    removals,
    slice_store,
    stock_removal,
    stock_store,
    token_list,
)
from .routers import ANY_ROUTER, IndexedGroup, RouterNeeds
from .snapshot_store import SnapshotStore

MAX_BLOCKS = 20_000_000


class Deduplicator(CacheListener):
    """Follows one stream, and says what routers should be sent for each update.

    Args:
        needs: what the routers need.
    """

    def __init__(self, needs: RouterNeeds = ANY_ROUTER) -> None:
        self.cache = StreamCache(self, max_blocks=MAX_BLOCKS)
        # Keeps the reduced stores, for announcements and snapshots.
        self.store = SnapshotStore(self.cache, one_copy=True, compact=False)
        self._needs = needs
        self._indexed_group = IndexedGroup()
        self._output: list[Raw] = []

    def reduce(self, update: StreamUpdate) -> list[Raw]:
        """Take the stream's next update. Returns the encoded events to send for the update."""
        self.cache.apply(update)
        self.store.clean_up_if_due()
        return self.take_output()

    def withdrawal(self) -> list[Raw]:
        """Events that withdraw every announced block."""
        return self._withdrawal(self.cache.tiers)

    def announcement(self) -> list[Raw]:
        """Events that take a router from empty to the present state."""
        # A snapshot may store a hash twice and remove it once. A router that keeps a set would
        # lose that hash, so reduce the snapshot like any other stream.
        announcer = _Announcer(self._needs, self._indexed_group)
        for encoded in in_batches(self.store.state().events()):
            events = list(map(decode_event_with_raw_tokens, encoded))
            announcer.cache.apply_batch(KVEventBatch(0, events), live=False)
        return announcer.take_output()

    def stored(self, event: BlockStored, tier: TierId, gained: list[BlockHash]) -> None:
        if not gained:
            return
        if self._needs.reads_only_group_0:
            self._choose_indexed_group(event, tier)
        stock = stock_store(event)
        if not self._needs.accepts_lookahead:
            stock.lookahead_token_ids = None
        parts = [stock] if len(gained) == len(event.block_hashes) else _split(stock, gained)
        for part in parts:
            self._pass_on(tier, part)

    def removed(self, event: BlockRemoved, tier: TierId, lost: list[BlockHash]) -> None:
        if lost:
            self._send(tier, stock_removal(event, lost))

    def forgot(self, tier: TierId, lost: list[BlockHash]) -> None:
        self._output += self._removals(tier, lost)

    def cleared(self, lost: Mapping[TierId, Copies]) -> None:
        if any(copies.hashes for copies in self.cache.tiers.values()):
            # Dynamo and llm-d would take a clear to mean the offload tiers as well.
            for tier, copies in lost.items():
                self._output += self._removals(tier, list(copies.hashes))
        else:
            self._output.append(CLEARED)

    def started_over(self, lost: Mapping[TierId, Copies]) -> None:
        self._output += self._withdrawal(lost)
        self.store.clear()
        self._indexed_group = IndexedGroup()  # the engine may now serve another model

    def _choose_indexed_group(self, store: BlockStored, tier: TierId) -> None:
        """If the store shows a better group for the router, remove the previous group's blocks."""
        for dropped in self._indexed_group.note_store(store, tier):
            if dropped in self.cache.tiers:
                hashes = list(self.cache.tiers[dropped].hashes)
                self._output += removals(dropped._replace(group=0), hashes)

    def _pass_on(self, tier: TierId, store: BlockStored) -> None:
        encoded = encode(store)
        self._send(tier, store, encoded)
        self.store.retain_store(tier, store, encoded)

    def _send(
        self, tier: TierId, event: BlockStored | BlockRemoved, encoded: Raw | None = None
    ) -> None:
        """Add an event to the output. `encoded` saves encoding the event a second time."""
        if not self._indexed_group.includes(tier):
            return
        if self._needs.reads_only_group_0 and tier.group != 0:
            encoded = encode(msgspec.structs.replace(event, group_idx=0))
        self._output.append(encoded or encode(event))

    def _removals(self, tier: TierId, hashes: list[BlockHash]) -> list[Raw]:
        if not self._indexed_group.includes(tier):
            return []
        if self._needs.reads_only_group_0:
            tier = tier._replace(group=0)
        return removals(tier, hashes)

    def _withdrawal(self, tiers: Mapping[TierId, Copies]) -> list[Raw]:
        """Some routers keep their offload tiers through a clear, so name the offloaded blocks."""
        events = []
        for tier, copies in tiers.items():
            if tier.medium != GPU:
                events += self._removals(tier, list(copies.hashes))
        return [*events, CLEARED]

    def take_output(self) -> list[Raw]:
        """The events to send for everything that the cache has applied since the last call."""
        output = self._output
        self._output = []
        return output


class _Announcer(Deduplicator):
    """Reduces one announcement. Unlike its base class, it keeps no stores."""

    def __init__(self, needs: RouterNeeds, indexed_group: IndexedGroup) -> None:
        super().__init__(needs)
        self._indexed_group = indexed_group

    def _pass_on(self, tier: TierId, store: BlockStored) -> None:
        self._send(tier, store)


def _split(store: StockStored, gained: list[BlockHash]) -> list[StockStored]:
    """Split a store into its runs of `gained` hashes, which have just got their first copy."""
    waiting = set(gained)
    is_first = []
    for block_hash in store.block_hashes:
        is_first.append(block_hash in waiting)
        waiting.discard(block_hash)

    fields = msgspec.structs.asdict(store)
    fields["token_ids"] = token_list(store.token_ids) or []
    # For a hybrid model, stock vLLM also sends the tokens of blocks that it skipped, and does not
    # say which blocks those were. Parts of such a store are sent without tokens.
    without_tokens = {**fields, "token_ids": [], "block_size": 0}
    parts = []
    start = 0
    for keep, run in groupby(is_first):
        end = start + len(list(run))
        if keep:
            part = slice_store(fields, start, end) or slice_store(without_tokens, start, end)
            assert part is not None
            parts.append(StockStored(**part))
        start = end
    return parts
