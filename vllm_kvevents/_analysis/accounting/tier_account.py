"""The figures of one medium and group of an engine."""

from dataclasses import dataclass, field

import msgspec

from ...schema import BlockHash, BlockStored
from .bounded import RequestNotes
from .entries import Tally
from .evictions import Evictions

# Groups of these kinds store only some of a request's blocks.
_SPARSE_KINDS = frozenset(
    ("sliding_window", "sliding_window_mla", "chunked_local_attention", "mamba", "cross_attention")
)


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
    evictions: Evictions
    tally: Tally = field(default_factory=Tally)
    removed: int = 0
    kind_is_known: bool = False  # whether a store has set the next three
    labelled: bool = False  # its stores have an origin
    sparse: bool = False  # it stores only some of a request's blocks
    any_group: bool = False  # its events name no group, as some connectors' do
    block_size: int = 0  # the largest so far. Partial entries are smaller
    # For an offload tier: whether it has named a block of the engine's, and its stores until then.
    shares_hashes: bool = False
    foreign_stores: int = 0
    _last_entries: RequestNotes[str, _LastEntry] = field(default_factory=RequestNotes)

    def learn_kind(self, event: BlockStored) -> bool:
        """Learn from a store what kind of tier this is. Returns whether that was news."""
        if self.kind_is_known and (self.labelled or event.origin is None):
            return False
        self.kind_is_known = True
        self.labelled = event.origin is not None
        self.sparse = event.kv_cache_spec_kind in _SPARSE_KINDS
        self.any_group = event.group_idx is None
        return True

    def forget_requests(self) -> None:
        """No request that was running will store anything more."""
        self._last_entries.clear()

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
