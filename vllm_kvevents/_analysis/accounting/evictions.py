"""When blocks were evicted, within a bound on memory."""

from collections.abc import Iterable

from ...schema import BlockHash


class Evictions:
    """When each hash last left one tier. There are two generations, so forgetting is free."""

    def __init__(self) -> None:
        self.recent: dict[BlockHash, float] = {}
        self.older: dict[BlockHash, float] = {}

    def has_any(self, hashes: list[BlockHash]) -> bool:
        """Whether any of the hashes is known to have been evicted."""
        return not (self.recent.keys().isdisjoint(hashes) and self.older.keys().isdisjoint(hashes))

    def time_of(self, block_hash: BlockHash) -> float | None:
        """The time of the hash's last eviction, if one is remembered."""
        return self.recent.get(block_hash, self.older.get(block_hash))


class EvictionHistory:
    """All tiers' evictions. It remembers up to `size`, and at least the latest half of that."""

    def __init__(self, size: int) -> None:
        self.forgotten = 0  # evictions that there was no room for
        self._tiers: list[Evictions] = []
        self._generation_size = max(1, size // 2)
        self._room = self._generation_size

    def new_tier(self) -> Evictions:
        """The evictions of a further tier, which share this history's bound."""
        self._tiers.append(Evictions())
        return self._tiers[-1]

    def drop_tier(self, tier: Evictions) -> None:
        """Let go of the evictions of a tier that is gone for good."""
        self._tiers.remove(tier)

    def remember(self, tier: Evictions, hashes: Iterable[BlockHash], time: float) -> None:
        """Note that the hashes left the tier at this time."""
        recent = tier.recent
        for block_hash in hashes:
            if not self._room:
                self._start_generation()
                recent = tier.recent
            if block_hash not in recent:
                self._room -= 1
            recent[block_hash] = time

    def _start_generation(self) -> None:
        self._room = self._generation_size
        for tier in self._tiers:
            self.forgotten += len(tier.older.keys() - tier.recent.keys())
            tier.older = tier.recent
            tier.recent = {}
