"""The figures of one stream and of its tiers, kept by listening to its cache."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field

import msgspec

from ..._cache.copies import GPU, Copies, TierId
from ..._cache.health import Health
from ..._cache.stream_cache import CacheListener, StreamCache, StreamUpdate
from ..._requests.assembler import News
from ..._requests.bounded import Memory, Notes, Table, clip, plausible_time
from ..._requests.engine import MAX_PLACES, Engine
from ..._requests.request import Request
from ...schema import Admission, BlockHash, BlockRemoved, BlockStored
from ...updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced
from .entries import Entry, Tally, origin_of
from .prompts import Prompts, unknown_prompts


class _LastEntry(msgspec.Struct, gc=False):
    """A request's latest one-block store. It may be a partial entry that will grow."""

    parent: BlockHash | None
    tokens: int
    origin: str


@dataclass(slots=True, eq=False)
class TierAccount:
    """What was stored in and removed from one medium and group."""

    medium: str
    group: int
    evictions: Table[BlockHash, float]  # when each hash last left it
    tally: Tally = field(default_factory=Tally)
    removed: int = 0
    labelled: bool | None = None  # whether its stores have an origin, once it has had one
    any_group: bool = False  # its events name no group, as some connectors' do
    # For an offload tier: whether it has named a block of the engine's, and its stores until then.
    shares_hashes: bool = False
    foreign_stores: int = 0
    _last_entries: Notes[str, _LastEntry] = field(default_factory=Notes)

    def note_hit(self, request_id: str, last_full: BlockHash | None, partial_tokens: int) -> None:
        """A request's hit ends this many tokens into a block, which it will go on to fill."""
        self._last_entries.put(request_id, _LastEntry(last_full, partial_tokens, "reused"))

    def forget_request(self, request_id: str) -> None:
        """It will store nothing more."""
        self._last_entries.pop(request_id, None)

    def repeated_tokens(
        self, event: BlockStored, request_id: str | None, origin: str, block_size: int
    ) -> int:
        """How many of the store's first tokens an earlier entry of its request has had."""
        in_place = origin == "in_place"
        num_blocks = len(event.block_hashes)
        if request_id is None:
            return block_size * num_blocks if in_place else 0

        last = self._last_entries.get(request_id)
        repeated = 0
        # Every entry of a block starts at the block's start, so they share a parent.
        if last is not None and last.parent == event.parent_block_hash and origin != "reused":
            # The same entry again, with the same origin, is the same work again: a preemption.
            if in_place or block_size > last.tokens or origin != last.origin:
                repeated = min(block_size, last.tokens)
        elif in_place:
            return block_size * num_blocks

        if num_blocks > 1:
            self._last_entries.pop(request_id, None)
        elif not in_place or repeated < block_size:
            entry = _LastEntry(event.parent_block_hash, block_size, origin)
            self._last_entries.put(request_id, entry)
        return repeated + block_size * (num_blocks - 1) if in_place else repeated


_MAX_GROUP = (1 << 31) - 1
_MAX_BLOCK_SIZE = 1 << 30
_MAX_FLAWS = 16

# Splits a NEW entry by cause. It is also given those of its hashes that had no copy before.
SplitByCause = Callable[["StreamAccount", TierAccount, Entry, list[BlockHash]], list[Entry]]


class StreamAccount(CacheListener):
    """Turns one stream's stores into entries, and adds them up."""

    def __init__(
        self,
        stream: StreamId,
        history: Memory[BlockHash, float],
        split_by_cause: SplitByCause | None,
    ) -> None:
        self.stream = stream
        self.cache = StreamCache(self)
        self.tiers: dict[tuple[str, int], TierAccount] = {}
        self.tally = Tally()
        self.engine = Engine(stream)
        self._prompts = Prompts()
        self._sends_admissions = False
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
        self._news = News()  # of that batch

    @property
    def went_stale(self) -> bool:
        """Whether it was in step and no longer is. One that is still catching up was not."""
        return self._has_synced and self.cache.health is Health.STALE

    @property
    def prompts(self) -> Prompts:
        """The sums of its admissions. They are unknown if it works without sending any."""
        if self._sends_admissions or not any(self.tally.blocks.values()):
            return copy(self._prompts)
        return unknown_prompts()

    @property
    def reports_reuse(self) -> bool:
        """Whether its reuse is known. Without admissions, only a reported hit shows that."""
        if self._sends_admissions:
            return self._prompts.hit_tokens is not None
        return bool(self.tally.blocks["reused"]) or not any(self.tally.blocks.values())

    def apply(self, update: StreamUpdate, news: News, counts: bool = True) -> list[Entry]:
        """Take the stream's next update and its news of requests. Returns its entries.

        Unless it `counts`, it changes what is known of the cache but none of the sums.
        """
        self._counts = counts
        self.engine = news.engine or self.engine
        self._sends_admissions |= self.engine.sends_admissions
        if isinstance(update, Batch):
            return self._apply_batch(update, news)
        if isinstance(update, Snapshot):
            self._note_snapshot(update)
        self.cache.apply(update)
        if isinstance(update, Gap):
            self.gaps += counts and not update.joined
            self.was_running |= update.joined
        elif isinstance(update, Restarted):
            self.restarts += counts
            for tier in self.tiers.values():  # it may have the plugin now
                tier.labelled = None
        elif isinstance(update, Stale):
            self.stale_reason = clip(update.reason)
        elif isinstance(update, Synced):
            self.stale_reason = None
            self._has_synced = True
        return []

    def settle(self, request: Request) -> None:
        """Count one of its requests, whose hit is final."""
        if request.counts and request.admission is not None:
            self._prompts.add(request)

    def leave(self) -> None:
        """The stream has left the fleet. Its blocks go with it, and were not evicted."""
        self.has_left = True
        self.cache.synced = False
        self._has_synced = False

    def tier_account(self, medium: str, group: int) -> TierAccount | None:
        """The account of a medium and group, which is opened if there is room for it."""
        if tier := self.tiers.get((medium, group)):
            return tier
        key = (clip(medium), group)
        if key not in self.tiers and len(self.tiers) < MAX_PLACES and 0 <= group <= _MAX_GROUP:
            self.tiers[key] = TierAccount(*key, self._history.new_table())
        return self.tiers.get(key)

    # What the cache says

    def stored(self, event: BlockStored, tier: TierId, gained: list[BlockHash]) -> None:
        account = self._account_or_flaw(tier) if event.block_hashes else None
        if account is not None and self._entries is not None:
            self._learn_of_tier(event, account)
            self._entries += self._count(event, account, gained)

    def removed(self, event: BlockRemoved, tier: TierId, lost: list[BlockHash]) -> None:
        if self._entries is None:
            return
        account = self._account_or_flaw(tier)
        if account is not None:
            if self._counts:
                account.removed += len(event.block_hashes)
            self._remember_evicted(account, event.block_hashes)

    def cleared(self, lost: Mapping[TierId, Copies]) -> None:
        if self._entries is not None:
            self.started_over(lost)

    def started_over(self, lost: Mapping[TierId, Copies]) -> None:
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

    def _apply_batch(self, update: Batch, news: News) -> list[Entry]:
        self.batches += self._counts
        time = plausible_time(update.batch.ts)
        if time is not None:
            self._time = time
        if time is not None and self._counts:
            if self.start is None or time < self.start:
                self.start = time
            if self.end is None or time > self.end:
                self.end = time
        entries: list[Entry] = []
        for admission, request in news.admissions:
            if self._counts and (admission.readmitted or admission.unstored_prompt_tokens):
                self._prompts.add_admission(admission)
            entries += self._count_hit(admission, request)
        self._entries = entries
        self._news = news
        self.cache.apply(update)
        self._entries = None
        for request in news.ended:
            for tier in self.tiers.values():
                tier.forget_request(request.request_id)
        return entries

    def _note_snapshot(self, snapshot: Snapshot) -> None:
        self.was_carried |= snapshot.carried and snapshot.seq >= 0
        self.was_running |= snapshot.joined and snapshot.seq >= 0
        if snapshot.seq >= 0 and self._counts and not (snapshot.carried or snapshot.joined):
            self.gaps += 1
            self._note_flaw("a snapshot stands in for missed batches, whose work is not counted")

    def _learn_of_tier(self, event: BlockStored, tier: TierAccount) -> None:
        if not tier.labelled:
            tier.labelled = event.origin is not None
            tier.any_group = event.group_idx is None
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

    def _count_hit(self, admission: Admission, request: Request | None) -> list[Entry]:
        """A record gives the hit whether or not any store reports it."""
        size = admission.block_size
        tokens = (admission.hit_tokens or 0) - admission.loaded_tokens
        tier = self.tier_account(*self.engine.counted) if self.engine.counted else None
        if not (size and tokens and tier):
            return []
        first = request.admission.landmarks[:1] if request and request.admission else ()
        entry = Entry(
            self._time,
            self.stream,
            tier.medium,
            tier.group,
            counted=True,
            origin="reused",
            blocks=-(-tokens // size),
            hashes=list(first),
            parent=None,
            block_size=size,
            tokens=tokens,
            request_id=request.request_id if request else None,
            lora_name=request.adapter if request else None,
            load_seconds=None,
            request=request,
            start=0,
        )
        if request is not None and tokens % size:
            tier.note_hit(request.request_id, admission.hit_hash, tokens % size)
        self._add(tier, entry)
        return [entry]

    def _count(self, event: BlockStored, tier: TierAccount, gained: list[BlockHash]) -> list[Entry]:
        origin = origin_of(event)
        counted = (tier.medium, tier.group) == self.engine.counted
        if counted and origin == "reused" and self.engine.sends_records:
            return []
        block_size = event.block_size if 0 < event.block_size <= _MAX_BLOCK_SIZE else 0
        request_id = event.request_id and clip(event.request_id)
        repeated = tier.repeated_tokens(event, request_id, origin, block_size)
        whole = Entry(
            self._time,
            self.stream,
            tier.medium,
            tier.group,
            counted,
            origin,
            len(event.block_hashes),
            event.block_hashes,
            event.parent_block_hash,
            block_size,
            block_size * len(event.block_hashes),
            request_id,
            event.lora_name and clip(event.lora_name),
            event.load_seconds,
        )
        whole.request, whole.start = self._news.stores.get(id(event), (None, None))
        if counted and whole.request and whole.request.counted_early:
            early = min(whole.request.counted_early, whole.tokens - repeated)
            whole.request.counted_early -= early
            repeated += early
        entries = [whole]
        if origin == "new" and self._split_by_cause:
            entries = self._split_by_cause(self, tier, whole, gained)
        for entry in entries:
            if repeated:
                left_out = min(repeated, entry.tokens)
                entry.tokens -= left_out
                repeated -= left_out
            self._add(tier, entry)
        return entries

    def _add(self, tier: TierAccount, entry: Entry) -> None:
        if self._counts:
            tier.tally.add(entry)
            if entry.counted:
                self.tally.add(entry)

    def _remember_evicted(self, tier: TierAccount, hashes: Iterable[BlockHash]) -> None:
        if tier.labelled is not False:  # otherwise nothing will be NEW there
            self._history.add(tier.evictions, hashes, self._time)

    def _account_or_flaw(self, tier: TierId) -> TierAccount | None:
        account = self.tier_account(tier.medium, tier.group)
        if account is None:
            self._note_flaw(f"events outside the first {MAX_PLACES} media and groups were left out")
        return account

    def _note_flaw(self, flaw: str) -> None:
        if flaw not in self.flaws and len(self.flaws) >= _MAX_FLAWS:
            flaw = "batches were lost for further reasons"
        self.flaws[flaw] += 1
