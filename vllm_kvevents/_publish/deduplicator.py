"""Reduces a stream to the first copy of each hash and the removal of its last.

On what is left, a consumer that keeps a set and one that counts agree.
"""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Raw, msgpack

from .._cache.copies import GPU, Copies, Hash, tier_of
from ..schema import AllBlocksCleared, BlockRemoved, BlockStored, Event, _RawTokensEvent
from .snapshot_store import Ledger, removals, slice_store

_encode = msgpack.Encoder().encode
_CLEARED = Raw(_encode(AllBlocksCleared()))


class _StockStored(msgspec.Struct, tag="BlockStored", omit_defaults=True, gc=False):
    """Only vLLM's keys, and every key that its decoder requires."""

    block_hashes: list[Hash]
    parent_block_hash: Hash | None
    token_ids: Any
    block_size: int
    lora_id: int | None
    medium: str | None
    lora_name: str | None
    extra_keys: Any = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    locality: str | None = None
    ownership: str | None = None
    session_id: str | None = None
    lookahead_token_ids: Any = None


class _StockRemoved(msgspec.Struct, tag="BlockRemoved", omit_defaults=True, gc=False):
    block_hashes: list[Hash]
    medium: str | None
    group_idx: int | None = None
    locality: str | None = None
    ownership: str | None = None


_NUM_STOCK_FIELDS = len(_StockStored.__struct_fields__)


class FirstAndLast:
    """`ledger` counts the engine's copies and keeps the stores that were passed on."""

    def __init__(self) -> None:
        self.ledger = Ledger(one_copy=True)
        self._complete = True

    def reduce(self, events: Iterable[Event]) -> list[Raw]:
        reduced: list[Raw] = []
        tiers = self.ledger.tiers
        for event in events:
            if isinstance(event, BlockStored):
                if event.origin != "REUSED" or not self._complete:
                    self._store(event, tiers[tier_of(event)], reduced)
            elif isinstance(event, BlockRemoved):
                if gone := self._remove(event):
                    removed = _StockRemoved(gone, *msgspec.structs.astuple(event)[1:])
                    reduced.append(Raw(_encode(removed)))
            else:
                tiers.clear_gpu()
                reduced.append(_CLEARED)
        return reduced

    def retraction(self) -> list[Raw]:
        """Events that take back all that was announced."""
        offloaded = [
            event
            for tier, copies in self.ledger.tiers.items()
            if tier[0] != GPU
            for event in removals(tier, list(copies.hashes))
        ]
        return [*offloaded, _CLEARED]

    def announcement(self) -> list[Raw]:
        """Events that take a router from empty to the present state."""
        # A snapshot may store a hash twice and remove it once, which a set cannot follow.
        stores = (raw for chunk in self.ledger.snapshot() for raw in chunk)
        return FirstAndLast().reduce(msgpack.decode(raw, type=_RawTokensEvent) for raw in stores)

    def forget(self, *, complete: bool) -> None:
        """Start from empty. If that is not `complete`, hits teach which blocks are there."""
        self.ledger.clear()
        self._complete = complete

    def _remove(self, event: BlockRemoved) -> list[Hash]:
        """Take one copy of each hash away, and return those that lost their last."""
        tier, hashes = tier_of(event), event.block_hashes
        copies = self.ledger.tiers[tier]
        single = not copies.extra or copies.extra.keys().isdisjoint(hashes)
        if single and self._complete and tier[0] == GPU:  # the pool removes only what it stored
            copies.hashes.difference_update(hashes)
            return hashes
        present = [
            block_hash for block_hash in dict.fromkeys(hashes) if block_hash in copies.hashes
        ]
        copies.remove(hashes)
        return [block_hash for block_hash in present if block_hash not in copies.hashes]

    def _store(self, event: BlockStored, copies: Copies, reduced: list[Raw]) -> None:
        hashes = event.block_hashes
        stock = _StockStored(*msgspec.structs.astuple(event)[:_NUM_STOCK_FIELDS])
        if copies.add_if_all_new(hashes):
            parts = [stock] if hashes else []
        else:
            is_first = []
            for block_hash in hashes:
                is_first.append(block_hash not in copies.hashes)
                if is_first[-1] or event.origin != "REUSED":
                    copies.add((block_hash,))
            parts = _split(stock, is_first) if any(is_first) else []
        for part in parts:
            reduced.append(Raw(_encode(part)))
            self.ledger.describe(part, reduced[-1])


def _split(stock: _StockStored, keep: list[bool]) -> list[_StockStored]:
    fields = msgspec.structs.asdict(stock)
    if isinstance(stock.token_ids, Raw):
        try:
            fields["token_ids"] = msgpack.decode(stock.token_ids, type=list[int])
        except msgspec.ValidationError:
            fields["token_ids"] = []
    parts, start = [], 0
    for kept, run in groupby(keep):
        end = start + len(list(run))
        if kept:
            # Stock vLLM leaves a hybrid model's skipped blocks in the tokens, and nothing says
            # which they were. Such blocks go on without tokens, as an offload connector's do.
            bare = {**fields, "token_ids": [], "block_size": 0}
            part = slice_store(fields, start, end) or slice_store(bare, start, end)
            parts.append(_StockStored(**part or {}))
        start = end
    return parts
