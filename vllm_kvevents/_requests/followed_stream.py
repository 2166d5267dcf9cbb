"""Follows one engine's cache, and turns the engine's stores into spans with causes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import msgspec

from .._cache.copies import GPU, Copies, TierId
from .._cache.fleet import FleetCaches
from .._cache.health import Health, reported_health
from .._cache.stream_cache import CacheListener, StreamCache, StreamUpdate
from ..schema import Admission, BlockHash, BlockRemoved, BlockStored, KVEventBatch
from ..updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced
from .bounded import Latest, Memory, MemoryTable, clip, plausible_time
from .engine import MAX_TIERS, MediumGroup
from .older_streams import GuessingAssembler
from .request import Request
from .run import Span, Step, Stream, StreamTier

_MAX_GROUP = (1 << 31) - 1
_MAX_BLOCK_SIZE = 1 << 30
_MAX_FLAWS = 16
# A label that is missing, or that this release does not know, is never taken for NEW.
_ORIGIN_OF_LABELS: dict[tuple[str | None, str | None], str] = {
    ("NEW", None): "new",
    ("REUSED", None): "reused",
    ("PROMOTED", "LOADED"): "loaded",
    ("PROMOTED", "IN_PLACE"): "in_place",
}


class _LastBlock(msgspec.Struct, gc=False):
    """A request's latest one-block store. The block may be a partial entry that will grow."""

    parent: BlockHash | None
    tokens: int
    origin: str


@dataclass(slots=True, eq=False, kw_only=True)
class FollowedTier(StreamTier):
    """A tier of a real cache.

    Attributes:
        evictions: when each hash last left the tier.
        is_labelled: whether the tier's stores have an origin. None until the first store.
        names_no_group: the tier's events give no group, as those of some connectors do.
        last_blocks: by request id.
    """

    evictions: MemoryTable[BlockHash, float]
    is_labelled: bool | None = None
    names_no_group: bool = False
    last_blocks: Latest[str, _LastBlock] = field(default_factory=Latest)

    def repeated_tokens(
        self, store: BlockStored, request_id: str | None, origin: str, block_size: int
    ) -> int:
        """How many of the store's first tokens an earlier span of the same request has had."""
        is_in_place = origin == "in_place"
        blocks = len(store.block_hashes)
        if request_id is None:
            return block_size * blocks if is_in_place else 0

        last = self.last_blocks.get(request_id)
        repeated = 0
        # Every partial entry of a block starts at the block's start, so they share a parent.
        if last is not None and last.parent == store.parent_block_hash and origin != "reused":
            # The same entry with the same origin is the same work once more, after a preemption.
            if is_in_place or block_size > last.tokens or origin != last.origin:
                repeated = min(block_size, last.tokens)
        elif is_in_place:
            return block_size * blocks

        if blocks > 1:
            self.last_blocks.pop(request_id, None)
        elif not is_in_place or repeated < block_size:
            self.last_blocks.put(
                request_id, _LastBlock(store.parent_block_hash, block_size, origin)
            )
        return repeated + block_size * (blocks - 1) if is_in_place else repeated


class FollowedStream(Stream, CacheListener):
    """One real engine, with the run's only copy of the engine's cache.

    Args:
        stream_id: where the engine's events come from.
        assembler: knows the request of each store.
        evictions: the memory that all tiers of the run share for their evictions.
        causes: finds why blocks were computed. None leaves the spans without a cause.
    """

    tiers: dict[MediumGroup, FollowedTier]  # type: ignore[assignment]

    def __init__(
        self,
        stream_id: StreamId,
        assembler: GuessingAssembler,
        evictions: Memory[BlockHash, float],
        causes: "CauseFinder | None",
    ) -> None:
        super().__init__(stream_id)
        self.cache = StreamCache(self)
        self.follows_cache = True
        self._assembler = assembler
        self._evictions = evictions
        self._causes = causes
        self._time = 0.0  # of the last batch
        self._was_in_step = False
        self._step: Step | None = None  # set only while a batch is applied

    @property
    def health(self) -> Health:
        """How far the copy of the engine's cache can be trusted."""
        return self.cache.health

    @property
    def is_in_step(self) -> bool:
        """Whether the stream has caught up with its publisher."""
        return self.cache.synced

    @property
    def went_stale(self) -> bool:
        """Whether the stream was in step and no longer is. A new stream has not gone stale."""
        return self._was_in_step and self.cache.health is Health.STALE

    def resident_blocks(self) -> dict[MediumGroup, int]:
        """How many blocks each tier holds now."""
        held = self.cache.blocks_by_medium_and_group()
        return {(clip(medium), group): blocks for (medium, group), blocks in held.items()}

    def apply(self, update: StreamUpdate, step: Step) -> None:
        """Take the stream's next update, which the assembler has seen. Add the spans to `step`."""
        self.engine = step.engine or self.engine
        self.sends_admissions |= self.engine.sends_admissions
        if isinstance(update, Batch):
            self._apply_batch(update, step)
            return
        if isinstance(update, Snapshot):
            self._note_snapshot(update, step.counts)
            update = update if self.follows_cache else msgspec.structs.replace(update, batches=[])
        self.cache.apply(update)
        if isinstance(update, Gap):
            self.was_running |= update.joined
            if step.counts and not update.joined:
                self.gaps += 1
        elif isinstance(update, Restarted):
            if step.counts:
                self.restarts += 1
            for tier in self.tiers.values():  # the new process may have the plugin
                tier.is_labelled = None
        elif isinstance(update, Stale):
            self.stale_reason = clip(update.reason)
        elif isinstance(update, Synced):
            self.stale_reason = None
            self._was_in_step = True

    def stop_following_cache(self) -> None:
        """Let go of the copy of the cache. The stream then has no spans, but still has flaws."""
        followed, self.cache = self.cache, StreamCache(self)
        self.cache.synced, self.cache.complete = followed.synced, followed.complete
        self.cache.reported = followed.reported
        followed.listeners.clear()
        self.follows_cache = False

    def leave(self) -> None:
        """The engine has left the fleet. Its blocks go with it, and were not evicted."""
        self.has_left = True
        self.cache.synced = False
        self._was_in_step = False

    def close(self) -> None:
        """Give back the memory of a stream that the run no longer lists."""
        for tier in self.tiers.values():
            self._evictions.tables.remove(tier.evictions)
        self.cache.listeners.clear()  # a cycle, which would wait for the garbage collector

    # What the cache says. `CacheListener` describes these methods.

    def stored(self, event: BlockStored, tier: TierId, gained: list[BlockHash]) -> None:
        followed = self._tier_or_flaw(tier) if event.block_hashes else None
        if followed is not None and self._step is not None:
            self._learn_of_tier(event, followed)
            self._step.spans += self._spans_of_store(event, followed, gained)

    def removed(self, event: BlockRemoved, tier: TierId, lost: list[BlockHash]) -> None:
        if self._step is None:
            return
        followed = self._tier_or_flaw(tier)
        if followed is not None:
            if self._step.counts:
                followed.removed_blocks += len(event.block_hashes)
            self._remember_evicted(followed, event.block_hashes)

    def cleared(self, lost: Mapping[TierId, Copies]) -> None:
        if self._step is not None:
            self.started_over(lost)

    def started_over(self, lost: Mapping[TierId, Copies]) -> None:
        if self.has_left:
            return
        # If one of these blocks is computed again, the engine lost the block at about this time.
        for tier, copies in lost.items():
            if followed := self._tier(tier.medium, tier.group):
                self._remember_evicted(followed, copies.hashes)

    def lost_track(self, reason: str) -> None:
        self._note_flaw(clip(reason))

    # Batches and snapshots

    def _apply_batch(self, update: Batch, step: Step) -> None:
        time = plausible_time(update.batch.ts)
        if time is not None:
            self._time = time
        if step.counts:
            self.count_batch(time)
        if not self.follows_cache:
            self.cache.apply_batch(_only_about_health(update.batch))
            return
        for admission, request in step.admissions:
            step.spans += self._spans_of_hit(admission, request)
        self._step = step
        self.cache.apply(update)
        self._step = None
        for request in step.finished:
            for tier in self.tiers.values():
                tier.last_blocks.pop(request.request_id, None)
        for span in step.spans:
            if span.counted and step.counts:
                self.origins.add(span.origin)
            if span.cause is not None and span.cause != "cold":
                _extend_known_tokens(span)

    def _note_snapshot(self, snapshot: Snapshot, counts: bool) -> None:
        if snapshot.seq < 0:  # the engine had sent nothing
            return
        self.was_carried |= snapshot.carried
        self.was_running |= snapshot.joined
        if counts and not (snapshot.carried or snapshot.joined):
            self.gaps += 1
            self._note_flaw("a snapshot stands in for missed batches, whose work is not counted")

    def _learn_of_tier(self, store: BlockStored, tier: FollowedTier) -> None:
        if not tier.is_labelled:
            tier.is_labelled = store.origin is not None
            tier.names_no_group = store.group_idx is None
        if store.origin is None and tier.medium != GPU and not tier.shares_hashes:
            tier.shares_hashes = self._has_had_any(store.block_hashes)
            if self.cache.complete and not tier.shares_hashes:
                tier.foreign_stores += 1

    def _has_had_any(self, hashes: list[BlockHash]) -> bool:
        """Whether the GPU holds any of these blocks, or is known to have evicted one."""
        held = (copies.hashes for tier, copies in self.cache.tiers.items() if tier.medium == GPU)
        evicted = (tier.evictions for tier in self.tiers.values() if tier.medium == GPU)
        if any(not held_hashes.isdisjoint(hashes) for held_hashes in held):
            return True
        return any(evictions.has_any(hashes) for evictions in evicted)

    # Spans

    def _spans_of_hit(self, admission: Admission, request: Request | None) -> list[Span]:
        """An admission gives the hit, whether or not any store reports the hit."""
        size = admission.block_size
        tokens = (admission.hit_tokens or 0) - admission.loaded_tokens
        tier = self._tier(*self.engine.counted) if self.engine.counted else None
        if not (size and tokens and tier):
            return []
        first_hash = request.admission.landmarks[:1] if request and request.admission else ()
        if request is not None and tokens % size:  # the request will go on to fill this block
            partial_block = _LastBlock(admission.hit_hash, tokens % size, "reused")
            tier.last_blocks.put(request.request_id, partial_block)
        span = Span(
            self._time,
            self.id,
            tier.medium,
            tier.group,
            counted=True,
            origin="reused",
            blocks=-(-tokens // size),
            hashes=list(first_hash),
            parent=None,
            block_size=size,
            tokens=tokens,
            request_id=request.request_id if request else None,
            lora_name=request.adapter if request else None,
            request=request,
            start=0,
        )
        return [span]

    def _spans_of_store(
        self, store: BlockStored, tier: FollowedTier, gained: list[BlockHash]
    ) -> list[Span]:
        origin = _ORIGIN_OF_LABELS.get((store.origin, store.promotion), "unlabelled")
        counted = (tier.medium, tier.group) == self.engine.counted
        if counted and origin == "reused" and self.engine.sends_records:
            return []  # the admission has given this hit
        block_size = store.block_size if 0 < store.block_size <= _MAX_BLOCK_SIZE else 0
        request_id = store.request_id and clip(store.request_id)
        request, start = self._assembler.owners.get(id(store), (None, None))
        whole = Span(
            self._time,
            self.id,
            tier.medium,
            tier.group,
            counted,
            origin,
            len(store.block_hashes),
            store.block_hashes,
            store.parent_block_hash,
            block_size,
            block_size * len(store.block_hashes),
            request_id,
            store.lora_name and clip(store.lora_name),
            store.load_seconds,
            request=request,
            start=start,
        )
        repeated = tier.repeated_tokens(store, request_id, origin, block_size)
        if counted and request is not None and request.is_guessed:
            repeated += self._assembler.take_counted_tokens(request, whole.tokens - repeated)
        spans = [whole]
        if origin == "new" and self._causes:
            spans = self._causes.split(whole, self, tier, gained)
        if repeated:
            for span in spans:
                left_out = min(repeated, span.tokens)
                span.tokens -= left_out
                repeated -= left_out
        return spans

    def _remember_evicted(self, tier: FollowedTier, hashes: Iterable[BlockHash]) -> None:
        # In a tier whose stores have no origin, no block is ever new.
        if tier.is_labelled is not False:
            self._evictions.add(tier.evictions, hashes, self._time)

    def _tier(self, medium: str, group: int) -> FollowedTier | None:
        """The tier of a medium and group, which is opened if there is room for it."""
        if tier := self.tiers.get((medium, group)):
            return tier
        key = (clip(medium), group)
        if key not in self.tiers and len(self.tiers) < MAX_TIERS and 0 <= group <= _MAX_GROUP:
            self.tiers[key] = FollowedTier(*key, evictions=self._evictions.new_table())
        return self.tiers.get(key)

    def _tier_or_flaw(self, tier: TierId) -> FollowedTier | None:
        followed = self._tier(tier.medium, tier.group)
        if followed is None:
            self._note_flaw(f"events outside the first {MAX_TIERS} media and groups were left out")
        return followed

    def _note_flaw(self, flaw: str) -> None:
        if flaw not in self.flaws and len(self.flaws) >= _MAX_FLAWS:
            flaw = "batches were lost for further reasons"
        self.flaws[flaw] += 1


def _only_about_health(batch: KVEventBatch) -> KVEventBatch:
    removals = [event for event in batch.events if isinstance(event, BlockRemoved)]
    reports = KVEventBatch(batch.ts, [event for event in removals if reported_health(event)])
    reports.unknown_events = batch.unknown_events  # type: ignore[misc]
    return reports


def _extend_known_tokens(span: Span) -> None:
    """Recomputed blocks are known, because a cache had them, even if no request of the run did."""
    request = span.request
    if request is not None and request.is_rooted and span.start is not None:
        end = span.start + span.blocks * span.block_size
        if span.start <= request.known_tokens < end:
            request.known_tokens = end


class _Holder(NamedTuple):
    """The cause that a copy elsewhere gives to a computed block, and the place of that copy."""

    cause: str
    held_by: str | None = None


class CauseFinder:
    """Looks each computed block up in the fleet's caches, and in its own tier's evictions."""

    def __init__(self, fleet: FleetCaches, streams: Mapping[StreamId, FollowedStream]) -> None:
        self._fleet = fleet
        self._streams = streams

    def split(
        self, whole: Span, stream: FollowedStream, tier: FollowedTier, gained: list[BlockHash]
    ) -> list[Span]:
        """Split a span of new blocks into spans of one cause.

        Args:
            whole: the blocks of one store.
            stream: the stream that sent the store.
            tier: the tier of the store.
            gained: the store's hashes of which the tier had no copy before.
        """
        holders = self._holders(whole.hashes, stream, tier, gained)
        if not holders and not tier.evictions.has_any(whole.hashes):
            whole.cause = "cold"
            return [whole]

        evicted_at = tier.evictions.get

        def holder_or_eviction(block_hash: BlockHash) -> _Holder | float | None:
            for held_hashes, holder in holders:
                if block_hash in held_hashes:
                    return holder
            return evicted_at(block_hash)

        spans = []
        parent = whole.parent
        start = whole.start
        for found, alike in groupby(whole.hashes, holder_or_eviction if holders else evicted_at):
            hashes = list(alike)
            tokens = len(hashes) * whole.block_size
            span = msgspec.structs.replace(
                whole, blocks=len(hashes), hashes=hashes, parent=parent, tokens=tokens, start=start
            )
            if isinstance(found, _Holder):
                span.cause, span.held_by = found
            elif found is None:
                span.cause = "cold"
            else:
                span.cause = "evicted"
                span.evicted_seconds = max(0.0, whole.time - found)
            spans.append(span)
            parent = hashes[-1]
            start = None if start is None else start + tokens
        return spans

    def _holders(
        self,
        hashes: list[BlockHash],
        stream: FollowedStream,
        tier: FollowedTier,
        gained: list[BlockHash],
    ) -> list[tuple[set[BlockHash], _Holder]]:
        """The places that hold any of the blocks for the same group, in the order of `CAUSES`."""
        holders = []
        if len(gained) < len(hashes):
            holders.append((set(hashes).difference(gained), _Holder("duplicate")))
        for other, copies in stream.cache.tiers.items():
            medium = clip(other.medium)
            if medium != tier.medium and _holds_any(stream, other, tier.group, hashes):
                holders.append((copies.hashes, _Holder("other_tier", medium)))
        if len(self._streams) == 1:
            return holders
        unexplained = set(gained)
        for peer_id in self._fleet.candidates_while_wanted(unexplained, but=stream.id):
            peer = self._streams[peer_id]
            for other, copies in peer.cache.tiers.items():
                if _holds_any(peer, other, tier.group, hashes) and _could_serve(peer, stream):
                    holders.append((copies.hashes, _Holder("other_server", str(peer_id))))
                    unexplained -= unexplained & copies.hashes
        return holders


def _could_serve(peer: FollowedStream, stream: FollowedStream) -> bool:
    return not peer.went_stale and peer.engine.could_serve_for(stream.engine)


def _holds_any(stream: FollowedStream, tier: TierId, group: int, hashes: list[BlockHash]) -> bool:
    if tier.group != group:
        followed = stream.tiers.get((clip(tier.medium), tier.group))
        if followed is None or not followed.names_no_group:
            return False
    return not stream.cache.tiers[tier].hashes.isdisjoint(hashes)
