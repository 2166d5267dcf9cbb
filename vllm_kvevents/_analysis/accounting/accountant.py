"""The accounting: updates in, entries out, and the sums so far."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import msgspec

from ..._cache.copies import GPU, Copies, tier_of
from ...schema import BlockHash, BlockRemoved, BlockStored, KVEventBatch
from ...updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced, Trouble, Update
from .books import StreamBook, TierBook
from .bounded import clip
from .entries import Entry, origin_of

DEFAULT_HISTORY = 2_000_000
MAX_STREAMS = 1024
MAX_TIERS = 64
MAX_RESIDENT_BLOCKS = 50_000_000
_MAX_BLOCK_SIZE = 1 << 30
_LAST_TIME = 253_402_300_799  # the end of the year 9999
_MAX_FLAWS = 16

# (cause, who holds the block, when it was evicted)
_Finding = tuple[str, str | None, float | None]
_COLD: _Finding = ("cold", None, None)
_DUPLICATE: _Finding = ("duplicate", None, None)


class Accountant:
    """Remembers up to `history` evictions, and at least the latest half of that. Not thread-safe.

    It keeps its own copies: a cause depends on the cache between two events of a batch.
    """

    def __init__(self, history: int = DEFAULT_HISTORY) -> None:
        self.books: dict[StreamId, StreamBook] = {}
        self.troubles: dict[str, str] = {}  # the latest of each source
        self.troubled: set[str] = set()  # the sources that have given nothing since
        self.start: float | None = None
        self.end: float | None = None
        self.forgotten = 0  # evictions that the history had no room for
        self.too_many_streams = False
        self.history = history
        self._room = self._generation = max(1, history // 2)
        self._stored = 0  # since the resident blocks were last counted

    def apply(self, update: Update) -> list[Entry]:
        """Take the next update, notices too. Returns the entries of its stores."""
        if isinstance(update, Trouble):
            source = clip(update.source)
            if source in self.troubles or len(self.troubles) < MAX_STREAMS:
                self.troubles[source] = clip(update.reason)
                self.troubled.add(source)
            return []
        book = self.books.get(update.stream) or self._open(update.stream)
        if book is None:
            return []
        if self.troubled and isinstance(update, Batch | Synced):
            self.troubled.discard(book.stream.source)
        if isinstance(update, Batch):
            return self._apply_batch(book, update.batch)
        if isinstance(update, Snapshot):
            self._apply_snapshot(book, update)
        elif isinstance(update, Gap):
            book.gaps += 1
            self._lose_track(book, f"batches were lost ({clip(update.reason)})")
        elif isinstance(update, Restarted):
            book.restarts += 1
            self._empty(book, book.tiers.values())
            book.exact, book.lead = True, None
            for tier in book.tiers.values():  # it may serve another model now
                tier.described = False
        elif isinstance(update, Stale):
            book.lost, book.synced = book.lost or book.synced, False
            book.stale_reason = clip(update.reason)
        else:
            book.lost, book.synced, book.stale_reason = False, True, None
        return []

    def _open(self, stream: StreamId) -> StreamBook | None:
        stream = StreamId(clip(stream.source), stream.rank, clip(stream.topic))
        if stream not in self.books:
            if len(self.books) >= MAX_STREAMS:
                self.too_many_streams = True
                return None
            self.books[stream] = StreamBook(stream)
        return self.books[stream]

    def _apply_batch(self, book: StreamBook, batch: KVEventBatch) -> list[Entry]:
        book.batches += 1
        if 0 <= batch.ts <= _LAST_TIME:
            book.time = time = batch.ts
            self.start = time if self.start is None else min(self.start, time)
            self.end = time if self.end is None else max(self.end, time)
        entries: list[Entry] = []
        for event, tier in self._placed(book, batch):
            if event is None:
                self._empty(book, [t for t in book.tiers.values() if t.medium == GPU])
            elif tier is None:
                continue
            elif isinstance(event, BlockStored):
                entries += self._account(book, tier, event)
                self._store(book, tier, event)
            else:
                tier.removed += len(event.block_hashes)
                self._remember(tier, event.block_hashes, book.time)
                # Connectors do remove blocks that they never announced. The GPU pool does not.
                known = tier.copies.remove(event.block_hashes)
                if not known and tier.medium == GPU and book.exact:
                    book.exact = False
                    _flag(book, "it removed blocks whose stores were not seen")
        self._bound_copies()
        return entries

    def _apply_snapshot(self, book: StreamBook, snapshot: Snapshot) -> None:
        self._empty(book, book.tiers.values())
        book.exact = True
        if snapshot.seq >= 0:
            book.gaps += 1
            _flag(book, "a snapshot stands in for missed batches, whose work is not counted")
        for batch in snapshot.batches:
            for event, tier in self._placed(book, batch):
                if tier is not None and isinstance(event, BlockStored):
                    self._store(book, tier, event)
                elif tier is not None and event is not None:
                    tier.copies.remove(event.block_hashes)
            self._bound_copies()

    def _placed(
        self, book: StreamBook, batch: KVEventBatch
    ) -> list[tuple[BlockStored | BlockRemoved | None, TierBook | None]]:
        """Each event with its tier, or None for a clear. Settles the lead group beforehand."""
        if batch.unknown_events:
            book.exact = False
            _flag(book, "events of an unknown type were left out")
        placed: list[tuple[BlockStored | BlockRemoved | None, TierBook | None]] = []
        news = False
        for event in batch.events:
            if not isinstance(event, BlockStored | BlockRemoved):
                placed.append((None, None))
                continue
            tier = book.tiers.get(tier_of(event)) or _open_tier(book, *tier_of(event))
            placed.append((event, tier))
            if (
                tier is not None
                and isinstance(event, BlockStored)
                and not (tier.described and (tier.labelled or event.origin is None))
            ):
                tier.describe(event)
                news = True
        if news:
            book.choose_lead()
        return placed

    def _store(self, book: StreamBook, tier: TierBook, event: BlockStored) -> None:
        self._stored += len(event.block_hashes)
        if event.origin != "REUSED":
            tier.copies.add(event.block_hashes)
        elif not book.exact:  # a hit proves that a block is there
            tier.copies.hashes.update(event.block_hashes)

    def _account(self, book: StreamBook, tier: TierBook, event: BlockStored) -> Iterator[Entry]:
        hashes = event.block_hashes
        if not hashes:
            return
        origin, counted = origin_of(event), tier is book.lead
        size = event.block_size if 0 < event.block_size <= _MAX_BLOCK_SIZE else 0
        request_id = event.request_id and clip(event.request_id)
        repeated = tier.overlap(event, request_id, origin, size)
        if counted:
            repeated += book.counted_before(tier, request_id, size * len(hashes) - repeated)
        whole = Entry(
            book.time,
            book.stream,
            tier.medium,
            tier.group,
            counted,
            origin,
            hashes,
            event.parent_block_hash,
            size,
            size * len(hashes),
            request_id,
            event.lora_name and clip(event.lora_name),
            event.load_seconds,
        )
        for entry in self._by_cause(book, tier, whole) if origin == "new" else (whole,):
            if repeated:
                less = min(repeated, entry.tokens)
                entry.tokens -= less
                repeated -= less
            tier.tally.add(entry)
            if counted:
                book.tally.add(entry)
            yield entry

    def _by_cause(self, book: StreamBook, tier: TierBook, whole: Entry) -> list[Entry]:
        hashes = whole.hashes
        holders = list(self._holders(book, tier, hashes))
        recent, older = tier.evicted, tier.evicted_before
        if not holders and recent.keys().isdisjoint(hashes) and older.keys().isdisjoint(hashes):
            whole.cause = "cold"
            return [whole]

        def find(block_hash: BlockHash) -> _Finding:
            for held, finding in holders:
                if block_hash in held:
                    return finding
            when = recent.get(block_hash, older.get(block_hash))
            return _COLD if when is None else ("evicted", None, when)

        entries, parent = [], whole.parent
        for (cause, held_by, when), same in groupby(hashes, find):
            run = list(same)
            entries.append(
                msgspec.structs.replace(
                    whole,
                    hashes=run,
                    parent=parent,
                    tokens=len(run) * whole.block_size,
                    cause=cause,
                    held_by=held_by,
                    evicted_seconds=None if when is None else max(0.0, book.time - when),
                )
            )
            parent = run[-1]
        return entries

    def _holders(
        self, book: StreamBook, tier: TierBook, hashes: list[BlockHash]
    ) -> Iterator[tuple[set[BlockHash], _Finding]]:
        """The tiers that hold any of `hashes` for the same group, in the causes' order."""
        if not tier.copies.hashes.isdisjoint(hashes):
            yield tier.copies.hashes, _DUPLICATE
        for other in book.tiers.values():
            if other.medium != tier.medium and _holds(other, tier.group, hashes):
                yield other.copies.hashes, ("other_tier", other.medium, None)
        for peer in self.books.values():
            if peer is not book and not peer.lost:
                for other in peer.tiers.values():
                    if _holds(other, tier.group, hashes):
                        yield other.copies.hashes, ("other_server", str(peer.stream), None)

    def _remember(self, tier: TierBook, hashes: Iterable[BlockHash], time: float) -> None:
        if tier.described and not tier.labelled:  # nothing will be NEW there
            return
        evicted = tier.evicted
        for block_hash in hashes:
            if not self._room:
                self._age_history()
                evicted = tier.evicted
            self._room -= block_hash not in evicted
            evicted[block_hash] = time

    def _age_history(self) -> None:
        self._room = self._generation
        for book in self.books.values():
            for tier in book.tiers.values():
                self.forgotten += len(tier.evicted_before.keys() - tier.evicted.keys())
                tier.evicted_before, tier.evicted = tier.evicted, {}

    def _empty(self, book: StreamBook, tiers: Iterable[TierBook]) -> None:
        """If one of these blocks is computed again, it was lost from here at about this time."""
        for tier in tiers:
            self._remember(tier, tier.copies.hashes, book.time)
            tier.copies = Copies()

    def _lose_track(self, book: StreamBook, flaw: str) -> None:
        self._empty(book, book.tiers.values())
        book.exact = False
        _flag(book, flaw)

    def _bound_copies(self) -> None:
        if self._stored < MAX_RESIDENT_BLOCKS // 50:
            return
        self._stored = 0
        sizes = {
            book: sum(len(tier.copies.hashes) for tier in book.tiers.values())
            for book in self.books.values()
        }
        if sum(sizes.values()) > MAX_RESIDENT_BLOCKS:
            flaw = f"its blocks were forgotten, with over {MAX_RESIDENT_BLOCKS:,} resident in all"
            self._lose_track(max(sizes, key=sizes.__getitem__), flaw)


def _holds(tier: TierBook, group: int, hashes: list[BlockHash]) -> bool:
    return (tier.group == group or tier.any_group) and not tier.copies.hashes.isdisjoint(hashes)


def _open_tier(book: StreamBook, medium: str, group: int) -> TierBook | None:
    key = clip(medium), group
    if key not in book.tiers:
        if len(book.tiers) >= MAX_TIERS or not 0 <= group < 1 << 31:
            _flag(book, f"events outside the first {MAX_TIERS} media and groups were left out")
            return None
        book.tiers[key] = TierBook(*key)
    return book.tiers[key]


def _flag(book: StreamBook, flaw: str) -> None:
    known = flaw in book.flaws or len(book.flaws) < _MAX_FLAWS
    book.flaws[flaw if known else "batches were lost for further reasons"] += 1
