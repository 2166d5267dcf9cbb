"""The figures of one stream, kept by listening to its cache."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from copy import copy

from ..._cache.copies import GPU, Copies, Tier
from ..._cache.health import Health
from ..._cache.layout import Layout, read_layout
from ..._cache.listener import CacheListener
from ..._cache.stream_cache import StreamCache, StreamUpdate
from ...schema import BlockHash, BlockRemoved, BlockStored, KVEventBatch
from ...updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced
from .admissions import Prompts, unknown_prompts
from .bounded import RequestNotes, clip
from .entries import LAST_TIME, Entry, Tally, origin_of
from .evictions import EvictionHistory
from .tier_account import TierAccount

MAX_TIERS = 64
_MAX_GROUP = (1 << 31) - 1
_MAX_BLOCK_SIZE = 1 << 30
_MAX_FLAWS = 16

# Splits a NEW entry by cause. It is also given those of its hashes that had no copy before.
SplitByCause = Callable[["StreamAccount", TierAccount, Entry, list[BlockHash]], list[Entry]]


class StreamAccount(CacheListener):
    """Turns one stream's stores into entries, and adds them up."""

    def __init__(
        self, stream: StreamId, history: EvictionHistory, split_by_cause: SplitByCause
    ) -> None:
        self.stream = stream
        self.cache = StreamCache(self)
        self.tiers: dict[tuple[str, int], TierAccount] = {}
        self.tally = Tally()
        self.layout: Layout | None = None  # if the engine describes itself
        self._layout_text: str | None = None
        self._prompts = Prompts()
        self._sends_admissions = False
        # Every group of a hybrid model reports the same tokens, so one stands for all.
        self.counted_group: TierAccount | None = None
        self.batches = 0
        self.gaps = 0
        self.restarts = 0
        self.start: float | None = None  # the earliest and the latest time of any batch
        self.end: float | None = None
        self.stale_reason: str | None = None
        self.has_left = False
        self.was_running = False  # before it was followed, and that work is unknown
        self.was_carried = False  # what it did before its first carried snapshot is unknown
        self.flaws: Counter[str] = Counter()  # why its figures are incomplete
        self._history = history
        self._split_by_cause = split_by_cause
        self._time = 0.0  # of the last batch
        self._has_synced = False
        self._counts = True  # whether the update being applied goes into the sums
        self._entries: list[Entry] | None = None  # of the batch being applied, if it is one
        # Each request's tokens that were counted in a sparse group, before a better one showed.
        self._counted_early: RequestNotes[str, int] = RequestNotes()

    @property
    def went_stale(self) -> bool:
        """Whether it was in step and no longer is. One that is still catching up was not."""
        return self._has_synced and self.cache.health is Health.STALE

    @property
    def prompts(self) -> Prompts:
        """The sums of its admissions. They are unknown if it works without sending any."""
        if self._sends_admissions or not self.tally.blocks.total():
            return copy(self._prompts)
        return unknown_prompts()

    @property
    def reports_reuse(self) -> bool:
        """Whether its reuse is known. Without admissions, only a reported hit shows that."""
        if self._sends_admissions:
            return self._prompts.hit_tokens is not None
        return bool(self.tally.blocks["reused"]) or not self.tally.blocks.total()

    def block_size_of(self, entry: Entry) -> int:
        """That of a full block in the entry's group."""
        for group in self.layout.groups if self.layout else ():
            if group.index == entry.group:
                return group.block_size
        return self.tiers[entry.medium, entry.group].block_size

    def apply(self, update: StreamUpdate, counts: bool = True) -> list[Entry]:
        """Take the stream's next update. Returns the entries of its stores.

        Unless it `counts`, it changes what is known of the cache but none of the sums.
        """
        self._counts = counts
        if isinstance(update, Batch):
            return self._apply_batch(update)
        if isinstance(update, Snapshot):
            self._note_snapshot(update)
        self.cache.apply(update)
        if isinstance(update, Gap):
            self.gaps += counts and not update.joined
            self.was_running |= update.joined
        elif isinstance(update, Restarted):
            self.restarts += counts
            self.counted_group = None
            self.layout = None
            self._layout_text = None
            for tier in self.tiers.values():  # it may serve another model now
                tier.kind_is_known = False
                tier.block_size = 0
        elif isinstance(update, Stale):
            self.stale_reason = clip(update.reason)
        elif isinstance(update, Synced):
            self.stale_reason = None
            self._has_synced = True
        return []

    def leave(self) -> None:
        """The stream has left the fleet. Its blocks go with it, and were not evicted."""
        self.has_left = True
        self.cache.synced = False
        self._has_synced = False
        self._counted_early.clear()
        for tier in self.tiers.values():
            tier.forget_requests()

    def tier_account(self, medium: str, group: int) -> TierAccount | None:
        """The account of a medium and group, which is opened if there is room for it."""
        key = (clip(medium), group)
        tier = self.tiers.get(key)
        if tier is None:
            if len(self.tiers) >= MAX_TIERS or not 0 <= group <= _MAX_GROUP:
                return None
            tier = TierAccount(*key, self._history.new_tier())
            self.tiers[key] = tier
        return tier

    # What the cache says

    def stored(self, event: BlockStored, tier: Tier, gained: list[BlockHash]) -> None:
        if self._entries is None or not event.block_hashes:
            return
        account = self._account_or_flaw(tier)
        if account is not None:
            self._learn_of_engine(event, account)
            self._entries += self._count(event, account, gained)

    def removed(self, event: BlockRemoved, tier: Tier, lost: list[BlockHash]) -> None:
        if self._entries is None:
            return
        account = self._account_or_flaw(tier)
        if account is not None:
            if self._counts:
                account.removed += len(event.block_hashes)
            self._remember_evicted(account, event.block_hashes)

    def cleared(self, lost: Mapping[Tier, Copies]) -> None:
        if self._entries is not None:
            self.started_over(lost)

    def started_over(self, lost: Mapping[Tier, Copies]) -> None:
        if self.has_left:
            return
        # If one of these blocks is computed again, it was lost from here at about this time.
        for tier, copies in lost.items():
            account = self.tier_account(tier.medium, tier.group)
            if account is not None:
                self._remember_evicted(account, copies.hashes)

    def lost_track(self, reason: str) -> None:
        self._note_flaw(clip(reason))

    # Batches and snapshots

    def _apply_batch(self, update: Batch) -> list[Entry]:
        batch = update.batch
        self.batches += self._counts
        has_time = 0 <= batch.ts <= LAST_TIME
        if has_time:
            self._time = batch.ts
        if has_time and self._counts:
            self.start = batch.ts if self.start is None else min(self.start, batch.ts)
            self.end = batch.ts if self.end is None else max(self.end, batch.ts)
        self._learn_kinds(batch)
        entries: list[Entry] = []
        self._entries = entries
        self.cache.apply(update)
        self._entries = None
        return entries

    def _note_snapshot(self, snapshot: Snapshot) -> None:
        self.was_carried |= snapshot.carried and snapshot.seq >= 0
        self.was_running |= snapshot.joined and snapshot.seq >= 0
        if snapshot.seq >= 0 and self._counts and not (snapshot.carried or snapshot.joined):
            self.gaps += 1
            self._note_flaw("a snapshot stands in for missed batches, whose work is not counted")
        for batch in snapshot.batches:
            self._learn_kinds(batch)

    def _learn_kinds(self, batch: KVEventBatch) -> None:
        """Settle the counted group before any store of the batch is counted."""
        has_news = False
        for event in batch.events:
            if isinstance(event, BlockStored):
                tier = self.tier_account(event.medium or GPU, event.group_idx or 0)
                if tier is not None and tier.learn_kind(event):
                    has_news = True
        if has_news:
            self._choose_counted_group()

    def _choose_counted_group(self) -> None:
        """It changes only for a better kind of group, never for a lower number."""

        def quality(tier: TierAccount) -> tuple[bool, bool]:
            return tier.labelled, not tier.sparse

        candidates = [
            tier
            for tier in self.tiers.values()
            if tier.kind_is_known and (tier.labelled or tier.medium == GPU)
        ]
        if not candidates:
            return
        best = max(candidates, key=lambda tier: (quality(tier), tier.medium == GPU, -tier.group))
        if self.counted_group is None or quality(best) > quality(self.counted_group):
            self.counted_group = best

    def _learn_of_engine(self, event: BlockStored, tier: TierAccount) -> None:
        if tier.block_size < event.block_size <= _MAX_BLOCK_SIZE:
            tier.block_size = event.block_size
        if event.layout is not None and event.layout != self._layout_text:
            self._layout_text = event.layout
            self.layout = read_layout(event.layout)
        if event.admission is not None:
            self._sends_admissions = True
            if self._counts:
                self._prompts.add(event.admission)
        if event.origin is None and tier.medium != GPU and not tier.shares_hashes:
            tier.shares_hashes = self._has_had_any(event.block_hashes)
            tier.foreign_stores += self.cache.complete and not tier.shares_hashes

    def _has_had_any(self, hashes: list[BlockHash]) -> bool:
        """Whether the GPU holds any of these, or is known to have evicted one."""
        on_gpu = (copies for tier, copies in self.cache.tiers.items() if tier.medium == GPU)
        return any(not copies.hashes.isdisjoint(hashes) for copies in on_gpu) or any(
            tier.evictions.has_any(hashes) for tier in self.tiers.values() if tier.medium == GPU
        )

    # Counting

    def _count(self, event: BlockStored, tier: TierAccount, gained: list[BlockHash]) -> list[Entry]:
        origin = origin_of(event)
        counted = tier is self.counted_group
        block_size = event.block_size if 0 < event.block_size <= _MAX_BLOCK_SIZE else 0
        tokens = block_size * len(event.block_hashes)
        request_id = event.request_id and clip(event.request_id)
        repeated = tier.repeated_tokens(event, request_id, origin, block_size)
        if counted:
            repeated += self._counted_before(tier, request_id, tokens - repeated)
        whole = Entry(
            self._time,
            self.stream,
            tier.medium,
            tier.group,
            counted,
            origin,
            event.block_hashes,
            event.parent_block_hash,
            block_size,
            tokens,
            request_id,
            event.lora_name and clip(event.lora_name),
            event.load_seconds,
            unseen=origin == "reused" and bool(gained),
            store=event,
            admission=event.admission,
        )
        entries = self._split_by_cause(self, tier, whole, gained) if origin == "new" else [whole]
        for entry in entries:
            if repeated:
                left_out = min(repeated, entry.tokens)
                entry.tokens -= left_out
                repeated -= left_out
            if self._counts:
                tier.tally.add(entry)
            if self._counts and counted:
                self.tally.add(entry)
        return entries

    def _counted_before(self, tier: TierAccount, request_id: str | None, tokens: int) -> int:
        """How many of the counted group's `tokens` were counted under an earlier such group."""
        if request_id is None or not (tier.sparse or self._counted_early):
            return 0
        early = self._counted_early.pop(request_id, 0)
        still_early = early + tokens if tier.sparse else early - tokens
        if still_early > 0:
            self._counted_early.put(request_id, still_early)
        return 0 if tier.sparse else min(early, tokens)

    def _remember_evicted(self, tier: TierAccount, hashes: Iterable[BlockHash]) -> None:
        if tier.labelled or not tier.kind_is_known:  # otherwise nothing will be NEW there
            self._history.remember(tier.evictions, hashes, self._time)

    def _account_or_flaw(self, tier: Tier) -> TierAccount | None:
        account = self.tier_account(tier.medium, tier.group)
        if account is None:
            self._note_flaw(f"events outside the first {MAX_TIERS} media and groups were left out")
        return account

    def _note_flaw(self, flaw: str) -> None:
        if flaw not in self.flaws and len(self.flaws) >= _MAX_FLAWS:
            flaw = "batches were lost for further reasons"
        self.flaws[flaw] += 1
