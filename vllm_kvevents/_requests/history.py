"""Puts the history that live servers replay into one order of time.

Each server replays its own past at its own pace. The analysis needs the fleet's past in the order
in which it happened, because a conversation moves from server to server.
"""

import contextlib
import heapq
import math
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator

from .._recording.excerpt import Item
from ..schema import BlockStored
from ..updates import Batch, Gap, Snapshot, Stale, StreamId, Synced, Trouble, Update

MAX_HELD_BLOCKS = 3_000_000  # about 400 MB in blocks of 16 tokens
_BLOCKS_OF_A_BATCH = 8  # a batch's own objects take as much memory as this many blocks
_TOKENS_OF_A_BLOCK = 16


class HeldHistory:
    """Holds the first updates of a watch until every stream has caught up.

    If the history is too large to hold, the oldest batches are dropped.

    Args:
        started_at: when the watch began, in Unix seconds.
    """

    def __init__(self, started_at: float) -> None:
        self._started_at = started_at
        self._troubles: list[Item] = []
        self._items: defaultdict[StreamId, deque[Item]] = defaultdict(deque)
        self._behind: set[StreamId] = set()
        self._dropped: dict[StreamId, int] = {}  # the last batch that each stream has lost here
        self._blocks = 0
        self.is_full = False  # of batches from after the start, which may not be dropped

    def add(self, item: Item) -> None:
        """Hold the next update. A batch of the history `predates` the watch."""
        update = item.update
        if isinstance(update, Trouble):
            self._troubles.append(item)
            return
        if isinstance(update, Synced):
            self._behind.discard(update.stream)
        elif isinstance(update, Stale) or update.stream not in self._items:
            self._behind.add(update.stream)
        self._items[update.stream].append(item)
        if isinstance(update, Batch):
            _pack_tokens(update)
            self._blocks += _size(update)
        while self._blocks > MAX_HELD_BLOCKS and not self.is_full:
            self._drop_oldest()

    def has_caught_up(self, streams: int) -> bool:
        """Whether at least this many streams were heard, and none of those is behind."""
        return len(self._items) >= streams and not self._behind

    def covered_since(self) -> float:
        """The time since which every server's work is known. At most the start of the watch."""
        starts = [self._start_of(stream, items) for stream, items in self._items.items()]
        times = [
            _time_of(item) for items in self._items.values() for item in items if item.predates
        ]
        return min(self._started_at, max([*starts, min(times, default=math.inf)]))

    def release(self, counted_since: float) -> Iterator[Item]:
        """Yield all updates in the order of time. Earlier batches only warm the caches."""
        yield from self._troubles
        for stream, seq in self._dropped.items():
            yield Item(Gap(stream, seq + 1, "joined late", joined=True))
        for item in heapq.merge(*map(_drained, self._items.values()), key=_time_of):
            yield item._replace(counts=_time_of(item) >= counted_since) if item.predates else item

    def _start_of(self, stream: StreamId, items: deque[Item]) -> float:
        """Since when a stream's history is whole. That is always, if it has the engine's start."""
        start = -math.inf
        follows_a_hole = stream in self._dropped
        for item in items:
            update = item.update
            if isinstance(update, Batch):
                if follows_a_hole and update.seq > 0:
                    start = update.batch.ts
                follows_a_hole = False
                if not item.predates:
                    break
            elif _is_a_hole(update):
                follows_a_hole = True
        return math.inf if follows_a_hole else start

    def _drop_oldest(self) -> None:
        oldest = {}
        for stream, items in self._items.items():
            while items and isinstance(items[0].update, Gap | Snapshot) and items[0].update.joined:
                self._dropped.setdefault(stream, 0)
                items.popleft()
            if items and items[0].predates:
                oldest[stream] = _time_of(items[0])
        if not oldest:
            self.is_full = True
            return
        stream = min(oldest, key=oldest.__getitem__)
        batch = self._items[stream].popleft().update
        assert isinstance(batch, Batch)
        self._dropped[stream] = batch.seq
        self._blocks -= _size(batch)


def _is_a_hole(update: Update) -> bool:
    if isinstance(update, Snapshot):
        return update.seq >= 0
    return isinstance(update, Gap) or (isinstance(update, Synced) and update.cache_unknown)


def _drained(items: deque[Item]) -> Iterator[Item]:
    while items:
        yield items.popleft()


def _time_of(item: Item) -> float:
    """A notice has no time, so it comes as soon as it is next in its stream."""
    return item.update.batch.ts if isinstance(item.update, Batch) else -math.inf


def _size(update: Batch) -> int:
    stores = (event for event in update.batch.events if isinstance(event, BlockStored))
    tokens = sum(len(store.token_ids) for store in stores)
    return _BLOCKS_OF_A_BATCH + tokens // _TOKENS_OF_A_BLOCK


def _pack_tokens(update: Batch) -> None:
    """An array takes a ninth of the memory of a list."""
    for event in update.batch.events:
        if isinstance(event, BlockStored):
            with contextlib.suppress(OverflowError):
                event.token_ids = array("I", event.token_ids)  # type: ignore[assignment]
