"""What a snapshot is made from: the exact copies, and the stores that describe them.

Stores are kept as they were encoded for the live stream, so a snapshot mostly copies bytes. It
replays them in their first order, which puts parents first, and then removes what is gone.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Raw, Struct, msgpack

from .._cache.copies import Copies, Hash, Tier, Tiers, tier_of

CHUNK_BYTES = 4 << 20
_CHUNK_EVENTS = 1000
_HASHES_PER_REMOVAL = 50_000
# A clean-up is due when the stores have grown by this factor, plus the slack.
_GROWTH = 3
_SLACK_BLOCKS = 4096


class _Run(Struct, gc=False):
    tier: Tier
    hashes: list[Hash]
    parent: Hash | None
    encoded: Raw


class Ledger:
    """Follows events of any class with vLLM's fields. Not thread-safe: snapshot a `copy`.

    With `one_copy`, snapshots show each resident hash once, however many copies it has.
    """

    def __init__(self, *, one_copy: bool = False) -> None:
        self._one_copy = one_copy
        self.clear()

    def clear(self) -> None:
        self.tiers = Tiers()
        self._runs: list[_Run] = []
        self._tokenless: set[Tier] = set()
        self._num_blocks = 0
        self._prune_at = _SLACK_BLOCKS

    def record(self, events: Sequence[Any], encoded: Sequence[Raw]) -> None:
        for event, raw in zip(events, encoded, strict=True):
            kind = event.__struct_config__.tag
            if kind == "BlockStored":
                if event.block_hashes and getattr(event, "origin", None) != "REUSED":
                    self.tiers[tier_of(event)].add(event.block_hashes)
                    self.describe(event, raw)
            elif kind == "BlockRemoved":
                self.tiers[tier_of(event)].remove(event.block_hashes)
            elif kind == "AllBlocksCleared":
                self.tiers.clear_gpu()

    def describe(self, event: Any, encoded: Raw) -> None:
        """Keep a store whose copies are already in `tiers`."""
        tier, hashes = tier_of(event), event.block_hashes
        self._runs.append(_Run(tier, hashes, event.parent_block_hash, encoded))
        if not event.block_size:
            self._tokenless.add(tier)
        self._num_blocks += len(hashes)
        if self._num_blocks > self._prune_at:
            self._prune()

    def copy(self) -> "Ledger":
        other = Ledger(one_copy=self._one_copy)
        other.tiers.update((tier, copies.copy()) for tier, copies in self.tiers.items())
        other._runs, other._tokenless = self._runs.copy(), self._tokenless.copy()
        return other

    def snapshot(self) -> Iterator[list[Raw]]:
        """Chunks of encoded events that take a counting consumer from empty to this state."""
        stored = self._prune()
        events = [run.encoded for run in self._runs]
        for tier, copies in stored.items():
            events += removals(tier, _surplus(copies, self._shown(tier)))
        return chunks(events)

    def _shown(self, tier: Tier) -> Copies:
        shown = Copies()
        shown.hashes = self.tiers[tier].hashes
        shown.extra = {} if self._one_copy else self.tiers[tier].extra
        return shown

    def _prune(self) -> Tiers:
        """Drop the stores, and the ends of stores, that no snapshot needs. Counts what is left."""
        # vLLM evicts a chain from its end, so a store whose first block is gone is nearly always
        # gone whole. Looking at every block is the largest cost here, and so the second resort.
        runs, stored = self._select(thorough=False) or self._select(thorough=True) or ([], Tiers())
        self._runs, self._num_blocks = runs, sum(len(run.hashes) for run in runs)
        self._prune_at = _GROWTH * self._num_blocks + _SLACK_BLOCKS
        return stored

    def _select(self, *, thorough: bool) -> tuple[list[_Run], Tiers] | None:
        """The stores to keep and their copies. None if a quick look has missed something."""
        tiers = self.tiers
        # Routers learn the tokens of an offloaded block from its store in another tier.
        ancestors: set[Hash] = set().union(*(tiers[tier].hashes for tier in self._tokenless))
        thorough |= bool(ancestors)
        candidates = []
        for run in reversed(self._runs):
            resident, hashes = tiers[run.tier].hashes, run.hashes
            if (
                hashes[0] in resident
                or hashes[-1] in resident
                or (thorough and not (resident.isdisjoint(hashes) and ancestors.isdisjoint(hashes)))
            ):
                candidates.append(run)
                if run.parent is not None:
                    ancestors.add(run.parent)

        kept, stored = [], Tiers()
        shown = {tier: self._shown(tier) for tier in tiers}
        for run in reversed(candidates):
            have, want, hashes = stored[run.tier], shown[run.tier], run.hashes
            length = len(hashes)
            while length and have.count(last := hashes[length - 1]) >= (
                want.count(last) or last in ancestors
            ):
                length -= 1
            if length:
                orphan = run.parent is not None and run.parent not in have.hashes
                if orphan and not thorough:
                    return None
                kept.append(run if length == len(hashes) else _shorten(run, length))
                have.add(kept[-1].hashes)
        if thorough or all(stored[tier].covers(copies) for tier, copies in shown.items()):
            return kept, stored
        return None


def slice_store(fields: dict[str, Any], start: int, end: int) -> dict[str, Any] | None:
    """Blocks `start` to `end` of a store, or None if its tokens do not line up with its hashes."""
    hashes, size, tokens = fields["block_hashes"], fields["block_size"], fields["token_ids"]
    if not isinstance(tokens, list) or len(tokens) != len(hashes) * size:
        return None
    part = {**fields, "token_ids": tokens[start * size : end * size]}
    for name in ("block_hashes", "extra_keys", "lookahead_token_ids"):
        if fields.get(name) is not None:
            part[name] = fields[name][start:end]
    if start and size:  # a store without tokens is a set of blocks, not a chain
        part["parent_block_hash"] = hashes[start - 1]
    return part


def removals(tier: Tier, hashes: list[Hash]) -> list[Raw]:
    medium, group = tier
    parts = (
        hashes[i : i + _HASHES_PER_REMOVAL] for i in range(0, len(hashes), _HASHES_PER_REMOVAL)
    )
    head = {"type": "BlockRemoved"}
    return [
        Raw(msgpack.encode({**head, "block_hashes": part, "medium": medium, "group_idx": group}))
        for part in parts
    ]


def chunks(events: list[Raw], max_bytes: int = CHUNK_BYTES) -> Iterator[list[Raw]]:
    """Split events into batches that routers' limits let through."""
    start = size = 0
    for index, event_size in enumerate(map(len, events)):
        if size and (size + event_size > max_bytes or index - start == _CHUNK_EVENTS):
            yield events[start:index]
            start, size = index, 0
        size += event_size
    if size:
        yield events[start:]


def _shorten(run: _Run, length: int) -> _Run:
    fields = slice_store(msgpack.decode(run.encoded), 0, length)
    if fields is None:
        return run
    return _Run(run.tier, run.hashes[:length], run.parent, Raw(msgpack.encode(fields)))


def _surplus(stored: Copies, resident: Copies) -> list[Hash]:
    surplus = list(stored.hashes - resident.hashes)
    for block_hash, more in stored.extra.items():
        surplus += [block_hash] * (more - resident.extra.get(block_hash, 0))
    return surplus
