"""The physical copies of each hash in one tier of a cache."""

from collections.abc import Sequence
from typing import NamedTuple

from ..schema import BlockHash, BlockRemoved, BlockStored

GPU = "GPU"
CPU = "CPU"


class TierId(NamedTuple):
    """A part of an engine's cache that holds and evicts blocks on its own."""

    medium: str
    group: int
    ownership: str | None = None  # tells apart two offload tiers on one medium


def tier_key(event: BlockStored | BlockRemoved) -> tuple[str, int, str | None]:
    """Where an event applies, as a tuple that equals its `TierId` and is quicker to make.

    Some engines name neither medium nor group.
    """
    return event.medium or GPU, event.group_idx or 0, event.ownership


class Copies:
    """A multiset of hashes. Nearly all have one copy, so whole events are set operations."""

    __slots__ = ("extra", "hashes", "num_extra")

    def __init__(self) -> None:
        self.hashes: set[BlockHash] = set()
        self.extra: dict[BlockHash, int] = {}  # copies beyond the first
        self.num_extra = 0  # their sum

    def count(self, block_hash: BlockHash) -> int:
        """How many copies the hash has."""
        return 1 + self.extra.get(block_hash, 0) if block_hash in self.hashes else 0

    def add(self, hashes: list[BlockHash]) -> list[BlockHash]:
        """Add one copy of each hash. Returns those that had none."""
        held = self.hashes
        if held.isdisjoint(hashes):
            size = len(held)
            held.update(hashes)
            if len(held) - size == len(hashes):
                return hashes
            held.difference_update(hashes)  # a hash is named twice, so go one by one
        gained = []
        for block_hash in hashes:
            if block_hash in held:
                self.extra[block_hash] = self.extra.get(block_hash, 0) + 1
                self.num_extra += 1
            else:
                held.add(block_hash)
                gained.append(block_hash)
        return gained

    def add_missing(self, hashes: Sequence[BlockHash]) -> list[BlockHash]:
        """Add one copy of each hash that has none, and return those."""
        held = self.hashes
        if held.issuperset(hashes):
            return []
        gained = [block_hash for block_hash in dict.fromkeys(hashes) if block_hash not in held]
        held.update(gained)
        return gained

    def remove(self, hashes: Sequence[BlockHash]) -> bool:
        """Take one copy of each hash away. Returns whether each had one."""
        held = self.hashes
        extra = self.extra
        if not extra or extra.keys().isdisjoint(hashes):
            size = len(held)
            held.difference_update(hashes)
            return size - len(held) == len(hashes)
        all_held = True
        for block_hash in hashes:
            num_extra = extra.pop(block_hash, 0)
            self.num_extra -= num_extra > 0
            if num_extra > 1:
                extra[block_hash] = num_extra - 1
            elif num_extra == 0:
                all_held &= block_hash in held
                held.discard(block_hash)
        return all_held

    def remove_and_list(self, hashes: list[BlockHash]) -> tuple[bool, list[BlockHash]]:
        """`remove`, which also returns the hashes that lost their last copy."""
        held = self.hashes
        were_held = hashes if held.issuperset(hashes) else list(filter(held.__contains__, hashes))
        size = len(held)
        all_held = self.remove(hashes)
        if size - len(held) == len(were_held):
            return all_held, were_held
        return all_held, [each for each in dict.fromkeys(were_held) if each not in held]

    def covers(self, other: "Copies") -> bool:
        """Whether every hash has at least as many copies here as in `other`."""
        return self.hashes >= other.hashes and all(
            self.extra.get(block_hash, 0) >= count for block_hash, count in other.extra.items()
        )

    def beyond(self, other: "Copies") -> list[BlockHash]:
        """The copies that are here and not in `other`, one item for each."""
        surplus = list(self.hashes - other.hashes)
        for block_hash, count in self.extra.items():
            surplus += [block_hash] * (count - other.extra.get(block_hash, 0))
        return surplus

    def copy(self) -> "Copies":
        """The same copies, unaffected by later changes to these."""
        other = Copies()
        other.hashes = self.hashes.copy()
        other.extra = self.extra.copy()
        other.num_extra = self.num_extra
        return other

    def one_of_each(self) -> "Copies":
        """A view of these hashes in which each has one copy."""
        view = Copies()
        view.hashes = self.hashes
        return view
