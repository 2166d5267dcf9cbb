"""What each file of a folder carries over from those before it, so that it can be read alone."""

from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec import msgpack

from .._cache.copies import GPU, TierId
from .._cache.health import EARLIER_LOSS, Health, health_report
from .._cache.position import Position, position_after
from .._cache.stream_cache import StreamCache, TierCache
from ..schema import BlockRemoved, BlockStored, Event, KVEventBatch, decode
from ..updates import Batch, Gap, Snapshot, Stale, StreamId, Synced, Trouble, Update
from .records import PROMPT_FIELDS, Capacity

_HASHES_IN_A_PART = 1 << 16
# The order of blocks in their prompts is not kept, so no store may seem to start a prompt.
_NO_SUCH_BLOCK = 0


class Carry:
    """The state that the updates so far have led to."""

    def __init__(self) -> None:
        self.positions: dict[StreamId, Position | None] = {}
        self.capacities: dict[tuple[str, int], Capacity] = {}
        self._streams: dict[StreamId, _Stream] = {}
        self._troubles: dict[str, Trouble] = {}  # of the sources that have given nothing since

    def apply(self, update: Update) -> None:
        """Take the next update."""
        if isinstance(update, Trouble):
            self._troubles[update.source] = update
            if update.settled:
                del self._troubles[update.source]
            return
        stream = update.stream
        if isinstance(update, Gap) and update.left:
            if stream in self._streams:  # or its hashes would wait for the garbage collector
                self._streams.pop(stream).cache.start_anew()
            self.positions.pop(stream, None)
            self.capacities.pop((stream.source, stream.rank), None)
            return
        if self._troubles and isinstance(update, Batch | Synced):
            self._troubles.pop(stream.source, None)
        if stream not in self._streams:
            self._streams[stream] = _Stream()
        self._streams[stream].cache.apply(update)
        self.positions[stream] = position_after(update, self.positions.get(stream))

    def updates(self) -> Iterator[Update]:
        """The updates that lead from nothing to this state."""
        for stream, state in self._streams.items():
            position = self.positions[stream] or Position(-1, 0.0, None)
            yield Snapshot(stream, position.seq, list(state.batches(stream, position)), True)
            if state.cache.synced:
                yield Synced(stream)
        yield from self._troubles.values()

    def interruption(self) -> list[Update]:
        """The updates that say that the recorder was stopped, and has started again."""
        reason = "the recorder restarted"
        stale = [Stale(each, reason) for each, state in self._streams.items() if state.cache.synced]
        return [*stale, *(Trouble(source, reason, settled=True) for source in self._troubles)]


class _Stream:
    """A stream's cache, and for each tier a store that shows its kind and block size."""

    def __init__(self) -> None:
        self.cache = StreamCache(facts=self)
        self._examples: dict[TierId, BlockStored] = {}
        self._engine: str | None = None

    def note_store(self, event: BlockStored, tier: TierId) -> None:
        known = self._examples.get(tier)
        if known is None or _detail(event) > _detail(known):
            self._examples[tier] = msgspec.structs.replace(
                event,
                **PROMPT_FIELDS,
                block_hashes=[],
                parent_block_hash=_NO_SUCH_BLOCK,
                origin=event.origin and "NEW",
                promotion=None,
                request_id=None,
                session_id=None,
                lora_id=None,
                lora_name=None,
                load_seconds=None,
                admission=None,
            )

    def note_engine(self, text: str) -> None:
        self._engine = text

    def forget(self) -> None:
        self._examples = {}
        self._engine = None

    def batches(self, stream: StreamId, position: Position) -> Iterator[KVEventBatch]:
        """There is always one, since it gives the position's time and publisher id."""
        envelope = (stream.rank, position.publisher_id)
        health: list[object] = [] if self.cache.complete else [{"type": EARLIER_LOSS}]
        if self.cache.reported is not Health.EXACT:
            health.append(health_report(self.cache.reported))
        if self._engine is not None:
            health.append(BlockRemoved([], GPU, engine=self._engine))
        yield decode(msgpack.encode((position.ts, health, *envelope)))
        for copies in self.cache.tiers.values():
            for event in self._events(copies):
                yield KVEventBatch(position.ts, [event], *envelope)

    def _events(self, copies: TierCache) -> Iterator[Event]:
        tier = copies.tier
        if tier.medium != GPU and copies.arrivals is None:  # show that it does send removals
            yield BlockRemoved([_NO_SUCH_BLOCK], tier.medium, tier.group, ownership=tier.ownership)
        example = self._examples.get(tier) or BlockStored(
            [],
            _NO_SUCH_BLOCK,
            [],
            0,
            medium=tier.medium,
            group_idx=tier.group,
            ownership=tier.ownership,
        )
        repeated = [each for each, extra in copies.extra.items() for _ in range(extra)]
        for hashes in (iter(copies.hashes), iter(repeated)):
            while part := list(islice(hashes, _HASHES_IN_A_PART)):
                yield msgspec.structs.replace(example, block_hashes=part)


def _detail(store: BlockStored) -> tuple[int, bool, bool]:
    return store.block_size, store.origin is not None, store.layout is not None
