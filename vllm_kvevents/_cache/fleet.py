"""The caches of many streams, and an index of which of them hold each hash."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import count, filterfalse
from operator import or_
from typing import Any

from ..schema import BlockHash, BlockRemoved, BlockStored
from ..updates import StreamId
from .copies import Copies, TierId
from .stream_cache import CacheListener, StreamCache

# Up to this many streams, asking each costs less than keeping an index.
_MAX_UNINDEXED_STREAMS = 4

# For each tier and hash, a bit for each stream that holds it.
_Index = dict[TierId, dict[BlockHash, int]]


class FleetCaches:
    """Streams' caches. Updates go to each cache itself, and the index follows them."""

    def __init__(self) -> None:
        self.caches: dict[StreamId, StreamCache] = {}
        self.bits: dict[StreamId, int] = {}  # a set of streams is the sum of their bits
        self._streams: dict[int, StreamId] = {}  # stream n has bit n
        self._all_bits = 0
        self._index: _Index | None = None

    def add(self, stream: StreamId, cache: StreamCache) -> None:
        """Take in the cache of a stream that is new to the fleet."""
        self.caches[stream] = cache
        # The number of a stream that left is used again, so that the index's integers stay short.
        number = next(filterfalse(self._streams.__contains__, count()))
        self._streams[number] = stream
        self.bits[stream] = 1 << number
        self._all_bits |= 1 << number
        if self._index is not None:
            cache.listeners.append(_Indexer(self._index, number, cache))
        elif len(self._streams) > _MAX_UNINDEXED_STREAMS:
            self._index = {}
            for number, each in self._streams.items():
                self.caches[each].listeners.append(_Indexer(self._index, number, self.caches[each]))

    def remove(self, stream: StreamId) -> None:
        """Let a stream go. Its cache is emptied, and the index no longer follows it."""
        cache = self.caches.pop(stream)
        self._all_bits ^= self.bits.pop(stream)
        cache.start_anew()
        cache.listeners = [each for each in cache.listeners if not isinstance(each, _Indexer)]
        self._streams = {number: each for number, each in self._streams.items() if each != stream}

    def candidates(self, hashes: Sequence[BlockHash]) -> Iterable[StreamId]:
        """The streams worth asking for `hashes`.

        No other stream holds any of them. In a large fleet, each of these does.
        """
        if self._index is None:
            return self._streams.values()
        return self._streams_of(self._holders(self._index, hashes))

    def candidates_while_wanted(self, wanted: set[BlockHash], but: StreamId) -> Iterator[StreamId]:
        """`candidates` other than `but`, for a caller that takes hashes out of `wanted` meanwhile.

        A prefix that a whole fleet holds then costs no more than one that a single stream does.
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
        holders = 0
        for bits in index.values():
            holders = reduce(or_, set(filter(None, map(bits.get, hashes))), holders)
        return holders

    def cache_of(self, bit: int) -> StreamCache:
        """The cache of the stream with this bit."""
        return self.caches[self._streams[bit.bit_length() - 1]]

    def holders_in(self, tiers: Sequence[TierId]) -> Callable[[Any], int | None]:
        """A function that gives the bits of the streams that hold a hash in any of `tiers`.

        It is good until the next update.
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
        """For each stream, how many of `hashes` it holds in `tiers` before the first it lacks."""
        ending_at = {}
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
        # Most streams end alike, and those are filled in at once.
        commonest = max(ending_at, key=lambda each: ending_at[each].bit_count())
        lengths = dict.fromkeys(self.bits, commonest)
        del ending_at[commonest]
        for length, ending in ending_at.items():
            for stream in self._streams_of(ending):
                lengths[stream] = length
        return lengths

    def _streams_of(self, bits: int) -> Iterator[StreamId]:
        return (self._streams[bit.bit_length() - 1] for bit in each_engine(bits))


def each_engine(engines: int) -> Iterator[int]:
    """Each bit of a set of engines."""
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
    """Keeps one stream's bit in the index, starting with what its cache holds now."""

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
            # Most hashes have one holder, and all of those share the object `bit`.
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
