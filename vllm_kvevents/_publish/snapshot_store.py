"""Keeps the stores that describe a cache's blocks, and makes snapshots from them.

A snapshot repeats the stores in their original order, which puts parents first. It then removes
the blocks that the cache no longer holds.

Decoding and offloading store one block at a time, and such an event is several times larger than
its block's tokens. To save memory, consecutive one-block stores are joined into one `StoreRun`.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import DecodeError, Raw, Struct, msgpack

from .._cache.copies import Copies, TierId
from .._cache.health import Health, health_report
from .._cache.stream_cache import StreamCache
from ..schema import BlockHash, BlockStored
from .events import PER_BLOCK_FIELDS, encode, in_batches, removals, slice_store, token_list

IsNeeded = Callable[[BlockHash], bool]

# A clean-up is due when the kept blocks have grown by this factor, plus the slack.
_GROWTH = 3
_COMPACT_GROWTH = 2
_SLACK_BLOCKS = 4096
_SNAPSHOT_BATCH_BYTES = 1 << 20  # an engine holds the GIL while it copies a batch
_MAX_RUN_BLOCKS = 1024
_MAX_OPEN_RUNS = 1 << 14

_BLOCK_FIELDS = {"parent_block_hash", "token_ids", *PER_BLOCK_FIELDS}
_shared_fields = attrgetter(*(f for f in BlockStored.__struct_fields__ if f not in _BLOCK_FIELDS))
_encode = msgpack.Encoder().encode
_decode_fields = msgpack.Decoder(dict[str, Any]).decode
_ARRAY_32 = b"\xdd"  # msgpack's marker for an array with a four-byte length


class StoreRun(Struct, gc=False):
    """Consecutive blocks of one prompt, with their tokens.

    Attributes:
        encoded: the run's first store.
        appended: for each block added since, an encoded array of the block's tokens, extra keys
            and lookahead tokens.
    """

    tier: TierId
    hashes: list[BlockHash]
    parent: BlockHash | None
    encoded: Raw
    appended: bytearray | None = None

    def append(self, event: BlockStored) -> None:
        """Add a one-block store whose other fields equal those of the run's first store."""
        if self.appended is None:
            self.appended = bytearray()
        self.appended += _encode((event.token_ids, event.extra_keys, event.lookahead_token_ids))
        self.hashes += event.block_hashes

    def trimmed(self, is_needed: IsNeeded) -> "StoreRun | None":
        """The run up to its last needed block, or None if no block is needed."""
        length = len(self.hashes)
        while length and not is_needed(self.hashes[length - 1]):
            length -= 1
        if length == 0:
            return None
        if length == len(self.hashes):
            return self
        try:
            fields = slice_store(self._fields(), 0, length)
        except (ValueError, DecodeError, RecursionError):  # nothing has checked the tokens
            fields = None
        if fields is None:
            return self
        return StoreRun(self.tier, self.hashes[:length], self.parent, Raw(_encode(fields)))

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


class TokenlessRun(StoreRun):
    """Unrelated blocks that a connector stored one by one, with neither tokens nor a parent."""

    def append(self, event: BlockStored) -> None:
        self.hashes += event.block_hashes

    def trimmed(self, is_needed: IsNeeded) -> "StoreRun | None":
        needed = list(filter(is_needed, self.hashes))
        return TokenlessRun(self.tier, needed, None, self.encoded) if needed else None

    def stores(self) -> list[Raw]:
        # A router may take the hashes of one event for a chain, so send one event for each.
        fields = _decode_fields(self.encoded)
        events = []
        for block_hash in self.hashes:
            fields["block_hashes"] = (block_hash,)
            events.append(Raw(_encode(fields)))
        return events


class Selection(NamedTuple):
    """The runs to keep, oldest first, and the copies that those runs would store."""

    runs: list[StoreRun]
    stored: dict[TierId, Copies]


@dataclass(frozen=True)
class CacheState:
    """A cache at one moment, with the stores of its blocks. `select_runs` explains the fields."""

    runs: list[StoreRun]
    resident: dict[TierId, Copies]
    tokenless: set[TierId]
    without_ancestors: set[TierId]
    health: Health

    def select(self) -> Selection:
        """The runs that a snapshot of this state needs."""
        return select_runs(
            self.runs,
            self.resident,
            tokenless=self.tokenless,
            without_ancestors=self.without_ancestors,
        )

    def events(self) -> Iterator[Raw]:
        """Encoded events that take a counting consumer from empty to this state."""
        runs, stored = self.select()
        for run in runs:
            yield from run.stores()
        for tier, copies in stored.items():
            yield from removals(tier, copies.beyond(self.resident.get(tier, Copies())))

    def snapshot(self) -> Iterator[Raw]:
        """The `events` as one encoded array for each batch, after a health report if not exact."""
        if self.health is not Health.EXACT:
            yield encode([health_report(self.health)])
        for events in in_batches(self.events(), _SNAPSHOT_BATCH_BYTES):
            yield encode(events)


class SnapshotStore:
    """Keeps the stores of a cache's blocks. Not thread-safe.

    Args:
        cache: says which blocks are resident.
        one_copy: show each resident hash once, however many copies it has.
        compact: spend time to save memory, by joining one-block stores and cleaning up sooner.
    """

    def __init__(self, cache: StreamCache, *, one_copy: bool = False, compact: bool = True) -> None:
        self._compact = compact
        self._cache = cache
        self._one_copy = one_copy
        self.clear()

    def clear(self) -> None:
        """Drop every store, because the cache has started over."""
        self._runs: list[StoreRun] = []
        # The runs that can grow. The key is the parent and the shared fields that the run's next
        # store must have.
        self._open_runs: dict[tuple[BlockHash | None, object], StoreRun] = {}
        self._tokenless: set[TierId] = set()
        self._num_blocks = 0
        self._clean_up_at = _SLACK_BLOCKS

    def retain_store(self, tier: TierId, event: BlockStored, encoded: Raw) -> None:
        """Keep a store that the cache has applied. A snapshot will send it as `encoded`."""
        hashes = event.block_hashes
        if not event.block_size:
            self._tokenless.add(tier)
        if self._compact and len(hashes) == 1 and _is_well_formed_block(event):
            self._retain_block(tier, event, encoded)
        elif hashes:
            self._runs.append(StoreRun(tier, hashes, event.parent_block_hash, encoded))
        self._num_blocks += len(hashes)

    def clean_up_if_due(self) -> None:
        """Drop the stores that no snapshot needs, if enough have been added since the last time."""
        if self._num_blocks > self._clean_up_at:
            self._runs = self.state().select().runs
            self._num_blocks = sum(len(run.hashes) for run in self._runs)
            growth = _COMPACT_GROWTH if self._compact else _GROWTH
            self._clean_up_at = growth * self._num_blocks + _SLACK_BLOCKS

    def state(self, *, detached: bool = False) -> CacheState:
        """The present state. Only a `detached` state stays valid when the cache changes."""
        self._open_runs.clear()  # the state's runs must not grow
        resident: dict[TierId, Copies] = {}
        for tier, copies in self._cache.tiers.items():
            shown = copies.one_of_each() if self._one_copy else copies
            resident[tier] = shown.copy() if detached else shown
        self._tokenless &= resident.keys()
        without_ancestors = {
            tier for tier, copies in self._cache.tiers.items() if copies.has_forgotten
        }
        return CacheState(
            self._runs.copy(),
            resident,
            self._tokenless.copy(),
            without_ancestors,
            self._cache.health,
        )

    def _retain_block(self, tier: TierId, event: BlockStored, encoded: Raw) -> None:
        shared = (
            _shared_fields(event),
            event.extra_keys is None,
            event.lookahead_token_ids is None,
        )
        parent = event.parent_block_hash
        run = self._open_runs.pop((parent, shared), None)
        if run is not None:
            run.append(event)
        else:
            kind = StoreRun if event.block_size else TokenlessRun
            run = kind(tier, event.block_hashes.copy(), parent, encoded)
            self._runs.append(run)
        if len(self._open_runs) >= _MAX_OPEN_RUNS:  # most belong to ended requests
            self._open_runs.clear()
        if len(run.hashes) < _MAX_RUN_BLOCKS:
            next_parent = event.block_hashes[0] if event.block_size else None
            self._open_runs[next_parent, shared] = run


def _is_well_formed_block(event: BlockStored) -> bool:
    """Whether a one-block store can be joined to a run, and later be cut off again."""
    tokens = token_list(event.token_ids)
    if tokens is None or len(tokens) != event.block_size:
        return False
    if not event.block_size:
        return (
            event.parent_block_hash is None
            and event.extra_keys is None
            and event.lookahead_token_ids is None
        )
    return (event.extra_keys is None or len(event.extra_keys) == 1) and (
        event.lookahead_token_ids is None or len(event.lookahead_token_ids) == 1
    )


def select_runs(
    runs: list[StoreRun],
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
        without_ancestors: tiers that have dropped their oldest blocks to stay within a bound. A
            snapshot does not bring those blocks back as ancestors.
    """
    resident = defaultdict(Copies, resident)
    described_elsewhere: set[BlockHash] = set()
    for tier, copies in resident.items():
        if tier in tokenless:
            described_elsewhere |= copies.hashes
    if not described_elsewhere:
        # Looking at every block is the largest cost here. vLLM evicts a chain from its end, so a
        # run that has lost its first and last blocks has nearly always lost all. Try looking at
        # only those two blocks, and check the result.
        quick = _select(runs, resident, set(), without_ancestors, thorough=False)
        if _has_every_copy(quick, resident) and _has_every_parent(quick, without_ancestors):
            return quick
    return _select(runs, resident, described_elsewhere, without_ancestors, thorough=True)


def _select(
    runs: list[StoreRun],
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
        if not needed and (thorough or isinstance(run, TokenlessRun)):
            needed = not (held.isdisjoint(run.hashes) and ancestors.isdisjoint(run.hashes))
        if needed:
            candidates.append(run)
            if run.parent is not None and run.tier not in without_ancestors:
                ancestors.add(run.parent)

    # Oldest first. If a hash was stored several times, the kept store then precedes its children.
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
    """Whether the snapshot needs a further copy of the hash, beyond those in `stored`."""
    if block_hash not in stored.hashes:
        return block_hash in resident.hashes or block_hash in ancestors
    return stored.count(block_hash) < resident.count(block_hash)


def _has_every_copy(selection: Selection, resident: Mapping[TierId, Copies]) -> bool:
    return all(selection.stored[tier].covers(copies) for tier, copies in resident.items())


def _has_every_parent(selection: Selection, without_ancestors: Container[TierId]) -> bool:
    """Whether the selection stores each run's parent before the run."""
    awaited: dict[TierId, set[BlockHash]] = defaultdict(set)
    for run in reversed(selection.runs):
        parents = awaited[run.tier]
        if parents:
            parents.difference_update(run.hashes)
        if run.parent is not None and run.tier not in without_ancestors:
            parents.add(run.parent)
    return not any(awaited.values())
