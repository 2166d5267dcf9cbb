"""Stores as a snapshot keeps them, and which of those it still needs.

Decoding and offloading store one block at a time, and such an event is several times larger than
its block's tokens. So a run takes in the one-block stores that follow its first, and keeps only
what differs between them.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any, NamedTuple

from msgspec import DecodeError, Raw, Struct, msgpack

from .._cache.copies import Copies, TierId
from ..schema import BlockHash, BlockStored
from .stores import slice_store

IsNeeded = Callable[[BlockHash], bool]

_encode = msgpack.Encoder().encode
_decode_fields = msgpack.Decoder(dict[str, Any]).decode
_ARRAY_32 = b"\xdd"


class Run(Struct, gc=False):
    """Consecutive blocks of one prompt, with their tokens.

    `encoded` is the first store. `appended` holds the tokens, extra keys and lookahead of each
    block that was added since, as one encoded array for each.
    """

    tier: TierId
    hashes: list[BlockHash]
    parent: BlockHash | None
    encoded: Raw
    appended: bytearray | None = None

    def append(self, event: BlockStored) -> None:
        """Add a one-block store that differs from the run's first only in its block."""
        if self.appended is None:
            self.appended = bytearray()
        self.appended += _encode((event.token_ids, event.extra_keys, event.lookahead_token_ids))
        self.hashes += event.block_hashes

    def trimmed(self, is_needed: IsNeeded) -> "Run | None":
        """The run up to its last needed block, or None if it has none."""
        length = len(self.hashes)
        while length and not is_needed(self.hashes[length - 1]):
            length -= 1
        if length == 0:
            return None
        if length == len(self.hashes):
            return self
        try:
            fields = slice_store(self._fields(), 0, length)
        except (ValueError, DecodeError, RecursionError):  # tokens are passed on unchecked
            fields = None
        if fields is None:
            return self
        return Run(self.tier, self.hashes[:length], self.parent, Raw(_encode(fields)))

    def stores(self) -> list[Raw]:
        """The encoded events that store the run's blocks."""
        return [self.encoded if self.appended is None else Raw(_encode(self._fields()))]

    def _fields(self) -> dict[str, Any]:
        fields = _decode_fields(self.encoded)
        if self.appended is None:
            return fields
        header = _ARRAY_32 + (len(self.hashes) - 1).to_bytes(4)
        for tokens, extra_keys, lookahead in msgpack.decode(header + self.appended):
            fields["token_ids"] += tokens
            if extra_keys is not None:
                fields["extra_keys"] += extra_keys
            if lookahead is not None:
                fields["lookahead_token_ids"] += lookahead
        fields["block_hashes"] = self.hashes
        return fields


class Placeholders(Run):
    """Unrelated blocks that a connector stored one by one, with neither tokens nor a parent."""

    def append(self, event: BlockStored) -> None:
        self.hashes += event.block_hashes

    def trimmed(self, is_needed: IsNeeded) -> "Run | None":
        needed = list(filter(is_needed, self.hashes))
        return Placeholders(self.tier, needed, None, self.encoded) if needed else None

    def stores(self) -> list[Raw]:
        # A router may take the hashes of one event for a chain, so each goes out as it came.
        fields = _decode_fields(self.encoded)
        events = []
        for block_hash in self.hashes:
            fields["block_hashes"] = (block_hash,)
            events.append(Raw(_encode(fields)))
        return events


class Selection(NamedTuple):
    """The runs to keep, oldest first, and the copies that they would store."""

    runs: list[Run]
    stored: dict[TierId, Copies]


def select_runs(
    runs: list[Run],
    resident: Mapping[TierId, Copies],
    *,
    tokenless: Container[TierId],
    without_ancestors: Container[TierId],
) -> Selection:
    """Drop the runs, and the ends of runs, that no snapshot needs.

    Args:
        runs: every store that is kept so far, oldest first.
        resident: the copies that the snapshot must end at.
        tokenless: tiers whose stores have no tokens. Routers learn such a block's tokens from
            its store in another tier, so that store is needed too.
        without_ancestors: tiers whose old blocks are forgotten for good, ancestors or not.
    """
    resident = defaultdict(Copies, resident)
    described_elsewhere: set[BlockHash] = set()
    for tier, copies in resident.items():
        if tier in tokenless:
            described_elsewhere |= copies.hashes
    if not described_elsewhere:
        # vLLM evicts a chain from its end, so a run whose first and last blocks are gone is nearly
        # always gone whole. Looking at every block is the largest cost here, so try without.
        quick = _select(runs, resident, set(), without_ancestors, thorough=False)
        if _has_every_copy(quick, resident) and _has_every_parent(quick, without_ancestors):
            return quick
    return _select(runs, resident, described_elsewhere, without_ancestors, thorough=True)


def _select(
    runs: list[Run],
    resident: Mapping[TierId, Copies],
    ancestors: set[BlockHash],
    without_ancestors: Container[TierId],
    *,
    thorough: bool,
) -> Selection:
    # Newest first, because a needed run makes its parent's older run needed too.
    candidates = []
    for run in reversed(runs):
        held = resident[run.tier].hashes
        needed = run.hashes[0] in held or run.hashes[-1] in held
        if not needed and (thorough or isinstance(run, Placeholders)):
            needed = not (held.isdisjoint(run.hashes) and ancestors.isdisjoint(run.hashes))
        if needed:
            candidates.append(run)
            if run.parent is not None and run.tier not in without_ancestors:
                ancestors.add(run.parent)

    # Oldest first, so that of several stores of a hash the ones kept come before its children.
    selection = Selection([], defaultdict(Copies))
    for run in reversed(candidates):
        stored = selection.stored[run.tier]
        kept = run.trimmed(partial(_lacks_a_copy, stored, resident[run.tier], ancestors))
        if kept is not None:
            selection.runs.append(kept)
            stored.add(kept.hashes)
    return selection


def _lacks_a_copy(
    stored: Copies, resident: Copies, ancestors: set[BlockHash], block_hash: BlockHash
) -> bool:
    if block_hash not in stored.hashes:
        return block_hash in resident.hashes or block_hash in ancestors
    return stored.count(block_hash) < resident.count(block_hash)


def _has_every_copy(selection: Selection, resident: Mapping[TierId, Copies]) -> bool:
    return all(selection.stored[tier].covers(copies) for tier, copies in resident.items())


def _has_every_parent(selection: Selection, without_ancestors: Container[TierId]) -> bool:
    """Whether each run's parent is stored before it."""
    awaited: dict[TierId, set[BlockHash]] = defaultdict(set)
    for run in reversed(selection.runs):
        parents = awaited[run.tier]
        if parents:
            parents.difference_update(run.hashes)
        if run.parent is not None and run.tier not in without_ancestors:
            parents.add(run.parent)
    return not any(awaited.values())
