"""Physical copies of each hash, by medium and group: the residency law as a data structure."""

from collections.abc import Sequence
from typing import Any

GPU = "GPU"

Hash = bytes | int
Tier = tuple[str, int]  # (medium, group)


def tier_of(event: Any) -> Tier:
    """Where a store or a removal applies. Some engines name neither medium nor group."""
    return event.medium or GPU, event.group_idx or 0


class Copies:
    """A multiset of hashes. Nearly all have one copy, so whole events are set operations."""

    __slots__ = ("extra", "hashes")

    def __init__(self) -> None:
        self.hashes: set[Hash] = set()
        self.extra: dict[Hash, int] = {}  # copies beyond the first

    def count(self, block_hash: Hash) -> int:
        return 1 + self.extra.get(block_hash, 0) if block_hash in self.hashes else 0

    def add_if_all_new(self, hashes: Sequence[Hash]) -> bool:
        """Add the hashes if this is the first copy of each. Otherwise change nothing."""
        known = self.hashes
        if known.isdisjoint(hashes):
            size = len(known)
            known.update(hashes)
            if len(known) - size == len(hashes):
                return True
            known.difference_update(hashes)  # the event names a hash twice
        return False

    def add(self, hashes: Sequence[Hash]) -> None:
        if self.add_if_all_new(hashes):
            return
        known = self.hashes
        for block_hash in hashes:
            if block_hash in known:
                self.extra[block_hash] = self.extra.get(block_hash, 0) + 1
            else:
                known.add(block_hash)

    def remove(self, hashes: Sequence[Hash]) -> bool:
        """Take one copy of each away. False if any had none."""
        known, extra = self.hashes, self.extra
        if not extra or extra.keys().isdisjoint(hashes):
            size = len(known)
            known.difference_update(hashes)
            return size - len(known) == len(hashes)
        all_known = True
        for block_hash in hashes:
            if (more := extra.pop(block_hash, 0)) > 1:
                extra[block_hash] = more - 1
            elif not more:
                all_known &= block_hash in known
                known.discard(block_hash)
        return all_known

    def covers(self, other: "Copies") -> bool:
        return self.hashes >= other.hashes and all(
            self.extra.get(block_hash, 0) >= more for block_hash, more in other.extra.items()
        )

    def copy(self) -> "Copies":
        other = Copies()
        other.hashes, other.extra = self.hashes.copy(), self.extra.copy()
        return other


class Tiers(dict[Tier, Copies]):
    """One engine's copies. A tier appears when it is first indexed."""

    def __missing__(self, tier: Tier) -> Copies:
        copies = self[tier] = Copies()
        return copies

    def clear_gpu(self) -> None:
        for tier in [tier for tier in self if tier[0] == GPU]:
            del self[tier]

    def num_blocks(self) -> int:
        return sum(len(copies.hashes) for copies in self.values())
