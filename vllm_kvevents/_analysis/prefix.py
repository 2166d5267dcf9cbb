"""How far two chains of blocks agree."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne


def common_length(ours: Sequence[int], theirs: Sequence[int]) -> int:
    """Compared from the start, because an unchained id says nothing of the blocks before it."""
    # These iterators keep the loop in C, and it runs for every request.
    differing_positions = compress(count(), map(ne, ours, theirs))
    return next(differing_positions, min(len(ours), len(theirs)))
