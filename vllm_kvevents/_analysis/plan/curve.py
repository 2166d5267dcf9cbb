"""Hits against cache size."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cached_property

from .lru_stack import Run
from .setups import UNLIMITED

KNEE_SHARE = 0.9


class Curve:
    """The blocks that a workload hits, exactly, at every size of one tier.

    Call `add` for every request before anything is read.
    """

    def __init__(self) -> None:
        self._always = 0
        # For some sizes, by how much more each block of cache gains from that size on.
        self._slope_changes: defaultdict[int, int] = defaultdict(int)

    def add(self, runs: list[Run], held_elsewhere: int) -> None:
        """Count a prompt, of which the other tier has the first `held_elsewhere` blocks."""
        self._always += held_elsewhere
        to_skip = held_elsewhere
        for least_size, blocks in runs:
            if to_skip < blocks:
                self._slope_changes[least_size + to_skip] += 1
                self._slope_changes[least_size + blocks] -= 1
                to_skip = 0
            else:
                to_skip -= blocks

    def hit_blocks(self, size: int) -> int:
        """The hits with a tier of `size` blocks."""
        sizes, slopes, hits = self._corners
        corner = bisect_right(sizes, size) - 1
        return hits[corner] + slopes[corner] * (size - sizes[corner] + 1)

    def least_size_for(self, hit_blocks: float) -> int:
        """The smallest tier that gives this many hits, or else the most that any size gives."""
        sizes, _, _ = self._corners
        return bisect_left(range(max(0, sizes[-1] - 1)), hit_blocks, key=self.hit_blocks)

    def knee(self, smallest: int) -> int | None:
        """The least size with 90% of the gain from `smallest` to no limit, if there is a gain."""
        low = self.hit_blocks(smallest)
        gain = self.hit_blocks(UNLIMITED) - low
        return self.least_size_for(low + KNEE_SHARE * gain) if gain else None

    @cached_property
    def _corners(self) -> tuple[list[int], list[int], list[int]]:
        """Where the slope changes, the slope from there on, and the hits just before."""
        sizes = [0]
        slopes = [0]
        hits = [self._always]
        for size in sorted(self._slope_changes):
            hits.append(hits[-1] + slopes[-1] * (size - sizes[-1]))
            slopes.append(slopes[-1] + self._slope_changes[size])
            sizes.append(size)
        return sizes, slopes, hits
