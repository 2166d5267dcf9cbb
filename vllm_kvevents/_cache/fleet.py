"""The caches of many streams, and an index of which streams hold each hash.

Each stream has a bit, and a set of streams is the integer in which their bits are set.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from operator import or_
from typing import Any

from ..schema import BlockHash, BlockRemoved, BlockStored
from ..updates import StreamId
from .copies import Copies, TierId
from .stream_cache import CacheListener, StreamCache

# Up to this many streams, asking each stream costs less than keeping an index.
_MAX_UNINDEXED_STREAMS = 4

# For each tier and hash, the set of streams that hold the hash.
_Index = dict[TierId, dict[BlockHash, int]]


class FleetCaches:
    """The cache of each stream. Apply updates to the caches: the index listens to them."""

    def __init__(self) -> None:
        self.caches: dict[StreamId, StreamCache] = {}
        self.bits: dict[StreamId, int] = {}
        self._streams: dict[int, StreamId] = {}  # stream n has bit n
        self._all_bits = 0
        self._index: _Index | None = None

    def add(self, stream: StreamId, cache: StreamCache) -> None:
        """Take in the cache of a stream that is new to the fleet."""
        self.caches[stream] = cache
        # The number of a stream that left is used again, so that the index's integers stay short.
        number = 0
        while number in self._streams:
            number += 1
        self._streams[number] = stream
        self.bits[stream] = 1 << number
        self._all_bits |= 1 << number
        if self._index is not None:
            cache.listeners.append(_Indexer(self._index, number, cache))
        elif len(self._streams) > _MAX_UNINDEXED_STREAMS:
            self._index = {}
            for member_number, member in self._streams.items():
                member_cache = self.caches[member]
                member_cache.listeners.append(_Indexer(self._index, member_number, member_cache))

    def remove(self, stream: StreamId) -> None:
        """Remove a stream from the fleet and the index, and empty its cache."""
        cache = self.caches.pop(stream)
        self._all_bits ^= self.bits.pop(stream)
        cache.start_anew()
        cache.listeners = [
            listener for listener in cache.listeners if not isinstance(listener, _Indexer)
        ]
        self._streams = {
            number: member for number, member in self._streams.items() if member != stream
        }

    def candidates(self, hashes: Sequence[BlockHash]) -> Iterable[StreamId]:
        """The streams that may hold one of `hashes`. No other stream does.

        In a fleet that is large enough for an index, every candidate does hold one of the hashes.
        """
        if self._index is None:
            return self._streams.values()
        return self._streams_of(self._holders(self._index, hashes))

    def candidates_while_wanted(self, wanted: set[BlockHash], but: StreamId) -> Iterator[StreamId]:
        """The candidates other than `but`, for a caller that removes found hashes from `wanted`.

        A stream is skipped once it holds none of the hashes that are still wanted. So a prefix
        that the whole fleet holds costs no more than a prefix that a single stream holds.
        """
        if self._index is None:
            yield from (stream for stream in self._streams.values() if stream != but)
            return
        untried = ~self.bits[but]
        size = None
        while wanted:
            if len(wanted) != size:
                size = len(wanted)
                untried &= self._holders(self._index, wanted)
            if not untried:
                return
            lowest = untried & -untried
            untried ^= lowest
            yield self._streams[lowest.bit_length() - 1]

    @staticmethod
    def _holders(index: _Index, hashes: Iterable[BlockHash]) -> int:
        """The set of streams that hold any of `hashes`, in any tier."""
        holders = 0
        for bits in index.values():
            distinct_sets = set(filter(None, map(bits.get, hashes)))
            holders = reduce(or_, distinct_sets, holders)
        return holders

    def cache_of(self, bit: int) -> StreamCache:
        """The cache of the stream with this bit."""
        return self.caches[self._streams[bit.bit_length() - 1]]

    def holders_in(self, tiers: Sequence[TierId]) -> Callable[[Any], int | None]:
        """A function from a hash to the set of streams that hold the hash in any of `tiers`.

        The function is valid until the next update.
        """
        if self._index is None:
            held = [
                (self.bits[stream], cache.tiers[tier].hashes)
                for stream, cache in self.caches.items()
                for tier in tiers
                if tier in cache.tiers
            ]
            return partial(_ask_each_stream, held)
        indexes = [self._index[tier] for tier in tiers if tier in self._index]
        return indexes[0].get if len(indexes) == 1 else partial(_ask_each_index, indexes)

    def tiers(self) -> Iterable[TierId]:
        """Each tier in which any stream may hold a block."""
        if self._index is not None:
            return self._index
        return {tier for cache in self.caches.values() for tier in cache.tiers}

    def leading_blocks(
        self, hashes: Iterable[BlockHash], tiers: Sequence[TierId]
    ) -> dict[StreamId, int]:
        """For each stream, the number of leading `hashes` that it holds in `tiers`."""
        ending_at = {}  # for each length, the set of streams whose prefix ends there
        streams = self._all_bits
        length = 0
        for holding in map(self.holders_in(tiers), hashes):
            if holding != streams:
                staying = streams & (holding or 0)
                if staying != streams:
                    ending_at[length] = streams ^ staying
                    streams = staying
                if not streams:
                    break
            length += 1
        ending_at[length] = ending_at.get(length, 0) | streams
        # Most streams have the same length, so give every stream that length and fix the rest.
        commonest = max(ending_at, key=lambda length: ending_at[length].bit_count())
        lengths = dict.fromkeys(self.bits, commonest)
        del ending_at[commonest]
        for length, ending in ending_at.items():
            for stream in self._streams_of(ending):
                lengths[stream] = length
        return lengths

    def _streams_of(self, bits: int) -> Iterator[StreamId]:
        return (self._streams[bit.bit_length() - 1] for bit in each_engine(bits))


def each_engine(engines: int) -> Iterator[int]:
    """Yield the bit of each engine in a set of engines."""
    while engines:
        lowest = engines & -engines
        yield lowest
        engines ^= lowest


def _ask_each_stream(held: list[tuple[int, set[BlockHash]]], block_hash: BlockHash) -> int:
    holders = 0
    for bit, hashes in held:
        if block_hash in hashes:
            holders |= bit
    return holders


def _ask_each_index(indexes: list[dict[BlockHash, int]], block_hash: BlockHash) -> int:
    holders = 0
    for index in indexes:
        holders |= index.get(block_hash, 0)
    return holders


class _Indexer(CacheListener):
    """Keeps one stream's bit up to date in the index, starting from the cache's contents."""

    def __init__(self, index: _Index, number: int, cache: StreamCache) -> None:
        self._index = index
        self._bit = 1 << number
        for tier, copies in cache.tiers.items():
            self._set_bits(tier, list(copies.hashes))

    def stored(self, event: BlockStored, tier: TierId, gained: list[BlockHash]) -> None:
        self._set_bits(tier, gained)

    def removed(self, event: BlockRemoved, tier: TierId, lost: list[BlockHash]) -> None:
        self._clear_bits(tier, lost)

    def forgot(self, tier: TierId, lost: list[BlockHash]) -> None:
        self._clear_bits(tier, lost)

    def cleared(self, lost: Mapping[TierId, Copies]) -> None:
        for tier, copies in lost.items():
            self._clear_bits(tier, copies.hashes)

    def started_over(self, lost: Mapping[TierId, Copies]) -> None:
        self.cleared(lost)

    def _set_bits(self, tier: TierId, hashes: list[BlockHash]) -> None:
        if not hashes:
            return
        bits = self._index.setdefault(tier, {})
        bit = self._bit
        for block_hash in hashes:
            # Most hashes have one holder. Their entries share one `int` object, to save memory.
            holders = bits.setdefault(block_hash, bit)
            if holders is not bit:
                bits[block_hash] = holders | bit

    def _clear_bits(self, tier: TierId, hashes: Iterable[BlockHash]) -> None:
        bits = self._index.get(tier)
        if bits is None:
            return
        bit = self._bit
        for block_hash in hashes:
            holders = bits.pop(block_hash)
            if holders != bit:
                bits[block_hash] = holders ^ bit
        if not bits:
            del self._index[tier]
