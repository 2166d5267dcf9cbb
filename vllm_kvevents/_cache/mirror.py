"""The public view of a fleet's caches."""

from collections.abc import Iterable
from typing import NamedTuple

from ..schema import BlockHash
from ..updates import Gap, StreamId, Trouble, Update
from .fleet import Fleet
from .health import Health
from .stream_cache import DEFAULT_MAX_BLOCKS, DEFAULT_MAX_UNREMOVED_TOKENS, StreamCache


class Location(NamedTuple):
    """A place where a block is resident.

    Attributes:
        stream: the engine that holds it.
        medium: such as "GPU" or "CPU".
        group: the KV cache group.
        copies: the number of physical copies there.
    """

    stream: StreamId
    medium: str
    group: int
    copies: int


class CacheMirror:
    """The blocks that each engine holds, kept from a subscriber's updates. Not thread-safe.

    Example:
        mirror = CacheMirror()
        for update in Subscriber("http://127.0.0.1:8000", tokens=False):
            mirror.apply(update)
            print({stream: mirror.blocks(stream) for stream in mirror.streams()})

    Args:
        max_blocks: a stream that grows past this many hashes is emptied and becomes partial.
        max_unremoved_tokens: the bound on each offload tier that has never sent a removal,
            with each block counted as at least 16 tokens. Past it, the tier's oldest blocks
            are forgotten and the stream becomes partial.
    """

    def __init__(
        self,
        *,
        max_blocks: int = DEFAULT_MAX_BLOCKS,
        max_unremoved_tokens: int = DEFAULT_MAX_UNREMOVED_TOKENS,
    ) -> None:
        if max_unremoved_tokens < 0:
            raise ValueError(f"max_unremoved_tokens cannot be {max_unremoved_tokens}")
        self._max_blocks = max_blocks
        self._max_unremoved_tokens = max_unremoved_tokens
        self._fleet = Fleet()
        self._caches = self._fleet.caches

    def apply(self, update: Update) -> None:
        """Take the next update.

        Args:
            update: from a subscriber or a recording. Give every update, notices too, in order.
        """
        if isinstance(update, Trouble):
            return
        cache = self._caches.get(update.stream)
        if isinstance(update, Gap) and update.left:
            if cache is not None:
                self._fleet.remove(update.stream)
            return
        if cache is None:
            cache = StreamCache(
                max_blocks=self._max_blocks, max_unremoved_tokens=self._max_unremoved_tokens
            )
            self._fleet.add(update.stream, cache)
        cache.apply(update)

    def streams(self) -> list[StreamId]:
        """The streams that the mirror has heard of and that have not left, oldest first."""
        return list(self._caches)

    def health(self, stream: StreamId) -> Health:
        """How far the mirror of `stream` can be trusted. One that it has not heard of is stale."""
        cache = self._caches.get(stream)
        return Health.STALE if cache is None else cache.health

    def __contains__(self, block_hash: BlockHash) -> bool:
        """Whether any engine holds the block, in any medium or group."""
        return any(
            block_hash in copies.hashes
            for stream in self._fleet.candidates([block_hash])
            for copies in self._caches[stream].tiers.values()
        )

    def locate(self, block_hash: BlockHash) -> list[Location]:
        """Every place where the block with this hash is resident, on stale streams too."""
        found: dict[tuple[StreamId, str, int], int] = {}
        for stream in self._fleet.candidates([block_hash]):
            for tier, copies in self._caches[stream].tiers.items():
                if block_hash in copies.hashes:
                    place = (stream, tier.medium, tier.group)
                    found[place] = found.get(place, 0) + copies.count(block_hash)
        return [Location(*place, count) for place, count in found.items()]

    def longest_prefix(
        self, hashes: Iterable[BlockHash], *, medium: str | None = None, group: int = 0
    ) -> dict[StreamId, int]:
        """For each stream, how many blocks it holds from the start of a prompt.

        This is residency in one group. A hybrid model needs more than that for a hit.

        Args:
            hashes: the hashes of the prompt's blocks, in order.
            medium: count only the blocks on this medium. With None, any medium will do.
            group: the KV cache group to look in.
        """
        hashes = list(hashes)
        lengths = dict.fromkeys(self._caches, 0)
        for stream in self._fleet.candidates(hashes[:1]):
            held = [
                copies.hashes
                for tier, copies in self._caches[stream].tiers.items()
                if tier.group == group and medium in (None, tier.medium)
            ]
            lengths[stream] = _count_leading(hashes, held)
        return lengths

    def blocks(self, stream: StreamId) -> dict[tuple[str, int], int]:
        """How many distinct hashes `stream` holds in each (medium, group) that has any."""
        cache = self._caches.get(stream)
        return {} if cache is None else cache.blocks_by_medium_and_group()


def _count_leading(hashes: list[BlockHash], held: list[set[BlockHash]]) -> int:
    for index, block_hash in enumerate(hashes):
        for tier in held:
            if block_hash in tier:
                break
        else:
            return index
    return len(hashes)
