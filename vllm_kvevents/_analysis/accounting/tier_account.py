"""The figures of one medium and group of an engine."""

from dataclasses import dataclass, field

import msgspec

from ..._requests.bounded import Notes, Table
from ...schema import BlockHash, BlockStored
from .entries import Tally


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
        if partial_tokens:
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
