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
    """The tier that an event applies to, as a plain tuple. It equals the slower `TierId`.

    Some engines name neither medium nor group. Their events apply to group 0 of the GPU.
    """
    return event.medium or GPU, event.group_idx or 0, event.ownership


class Copies:
    """A multiset of hashes.

    Nearly every hash has one copy, so a whole event can usually be applied as one set operation.
    """

    __slots__ = ("extra", "hashes", "num_extra")

    def __init__(self) -> None:
        self.hashes: set[BlockHash] = set()
        self.extra: dict[BlockHash, int] = {}  # each hash's copies beyond the first
        self.num_extra = 0  # the sum of the counts in `extra`

    def count(self, block_hash: BlockHash) -> int:
        """How many copies the hash has."""
        if block_hash not in self.hashes:
            return 0
        return 1 + self.extra.get(block_hash, 0)

    def add(self, hashes: list[BlockHash]) -> list[BlockHash]:
        """Add one copy of each hash. Returns the hashes that had no copy before."""
        held = self.hashes
        if held.isdisjoint(hashes):
            size = len(held)
            held.update(hashes)
            if len(held) - size == len(hashes):
                return hashes
            held.difference_update(hashes)  # a hash is named twice: undo, and go one by one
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
        """Add one copy of each hash that has no copy. Returns the hashes that were added."""
        held = self.hashes
        if held.issuperset(hashes):
            return []
        gained = [block_hash for block_hash in dict.fromkeys(hashes) if block_hash not in held]
        held.update(gained)
        return gained

    def remove(self, hashes: Sequence[BlockHash]) -> bool:
        """Take one copy of each hash away. Returns whether every hash had a copy."""
        held = self.hashes
        extra = self.extra
        if not extra or extra.keys().isdisjoint(hashes):
            size = len(held)
            held.difference_update(hashes)
            return size - len(held) == len(hashes)
        all_held = True
        for block_hash in hashes:
            num_extra = extra.pop(block_hash, 0)
            if num_extra:
                self.num_extra -= 1
                if num_extra > 1:
                    extra[block_hash] = num_extra - 1
            elif block_hash in held:
                held.remove(block_hash)
            else:
                all_held = False
        return all_held

    def remove_and_list(self, hashes: list[BlockHash]) -> tuple[bool, list[BlockHash]]:
        """Like `remove`, but also returns the hashes that lost their last copy."""
        held = self.hashes
        were_held = hashes if held.issuperset(hashes) else list(filter(held.__contains__, hashes))
        size = len(held)
        all_held = self.remove(hashes)
        if size - len(held) == len(were_held):
            return all_held, were_held
        lost = [block_hash for block_hash in dict.fromkeys(were_held) if block_hash not in held]
        return all_held, lost

    def covers(self, other: "Copies") -> bool:
        """Whether every hash has at least as many copies here as in `other`."""
        return self.hashes >= other.hashes and all(
            self.extra.get(block_hash, 0) >= count for block_hash, count in other.extra.items()
        )

    def beyond(self, other: "Copies") -> list[BlockHash]:
        """The copies that are here and not in `other`. A hash is listed once for each copy."""
        surplus = list(self.hashes - other.hashes)
        for block_hash, count in self.extra.items():
            surplus += [block_hash] * (count - other.extra.get(block_hash, 0))
        return surplus

    def copy(self) -> "Copies":
        """An independent multiset with the same contents."""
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
