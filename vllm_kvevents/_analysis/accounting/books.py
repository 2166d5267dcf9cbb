"""What an accountant knows of one stream, and of each medium and group in it."""

from collections import Counter
from dataclasses import dataclass, field

from ..._cache.copies import GPU, Copies, Tier
from ..._cache.mirror import Health
from ...schema import BlockHash, BlockStored
from ...updates import StreamId
from .bounded import RequestNotes
from .entries import Tally

# Groups of these kinds store only some of a request's blocks.
_SPARSE_KINDS = frozenset(
    ("sliding_window", "sliding_window_mla", "chunked_local_attention", "mamba", "cross_attention")
)


@dataclass(slots=True, eq=False)
class TierBook:
    medium: str
    group: int
    copies: Copies = field(default_factory=Copies)
    tally: Tally = field(default_factory=Tally)
    removed: int = 0
    described: bool = False  # whether a store has set the next three
    labelled: bool = False
    sparse: bool = False
    any_group: bool = False  # its events name no group, as some connectors' do
    # When each hash was last removed, in two generations, so that forgetting costs nothing.
    evicted: dict[BlockHash, float] = field(default_factory=dict)
    evicted_before: dict[BlockHash, float] = field(default_factory=dict)
    # Each request's last entry, which may be partial: (parent, tokens, origin).
    _last: RequestNotes[str, tuple[BlockHash | None, int, str]] = field(
        default_factory=RequestNotes
    )

    def describe(self, event: BlockStored) -> None:
        self.described = True
        self.labelled = event.origin is not None
        self.sparse = event.kv_cache_spec_kind in _SPARSE_KINDS
        self.any_group = event.group_idx is None

    def overlap(self, event: BlockStored, request_id: str | None, origin: str, size: int) -> int:
        """How many of the store's first tokens an earlier entry of its request has had.

        Every entry of a block starts at the block's start, so they share a parent.
        """
        in_place = origin == "in_place"
        if request_id is None:
            return size * len(event.block_hashes) if in_place else 0
        parent, count = event.parent_block_hash, len(event.block_hashes)
        last = self._last.get(request_id)
        had = 0
        if last is not None and last[0] == parent and origin != "reused":
            # The same entry again, with the same origin, is the same work again: a preemption.
            if in_place or size > last[1] or origin != last[2]:
                had = min(size, last[1])
        elif in_place:
            return size * count
        if count > 1:
            self._last.pop(request_id, None)
        elif not in_place or had < size:
            self._last.put(request_id, (parent, size, origin))
        return had + size * (count - 1) if in_place else had


@dataclass(slots=True, eq=False)
class StreamBook:
    stream: StreamId
    tiers: dict[Tier, TierBook] = field(default_factory=dict)
    tally: Tally = field(default_factory=Tally)
    lead: TierBook | None = None  # the group whose tokens stand for the engine's
    batches: int = 0
    time: float = 0.0  # of the last batch
    synced: bool = False
    lost: bool = False  # it was in sync, and has gone stale since
    stale_reason: str | None = None
    exact: bool = True  # whether `copies` are all that the engine holds
    gaps: int = 0
    restarts: int = 0
    flaws: Counter[str] = field(default_factory=Counter)  # why its figures are incomplete
    # Tokens of each request that were counted in a sparse group, before a better one showed up.
    _advanced: RequestNotes[str, int] = field(default_factory=RequestNotes)

    @property
    def health(self) -> Health:
        if not self.synced:
            return Health.STALE
        return Health.EXACT if self.exact else Health.PARTIAL

    def choose_lead(self) -> None:
        """Every group of a hybrid model reports the same tokens, so one of them has to stand for
        all. It changes only for a better kind of group, never for a lower number."""

        def quality(tier: TierBook) -> tuple[bool, bool]:
            return tier.labelled, not tier.sparse

        own = [t for t in self.tiers.values() if t.described and (t.labelled or t.medium == GPU)]
        best = max(own, key=lambda t: (quality(t), t.medium == GPU, -t.group), default=None)
        if best is not None and (self.lead is None or quality(best) > quality(self.lead)):
            self.lead = best

    def counted_before(self, tier: TierBook, request_id: str | None, tokens: int) -> int:
        """How many of the lead group's `tokens` were counted under an earlier lead."""
        if request_id is None or not (tier.sparse or self._advanced):
            return 0
        advanced = self._advanced.pop(request_id, 0)
        left = advanced + tokens if tier.sparse else advanced - tokens
        if left > 0:
            self._advanced.put(request_id, left)
        return 0 if tier.sparse else min(advanced, tokens)
