"""Every distinct block of a workload, in a tree whose paths are prompts.

Blocks that follow each other without a fork share a branch. A replay handles whole stretches of
a branch at once, so its cost follows the number of requests and not that of blocks.
"""

from array import array
from collections.abc import Sequence

from ..._errors import UserError
from ..._requests.request import common_length
from ...schema import BlockHash

MAX_BLOCKS = 100_000_000
_HASH_VALUES = 1 << 64

# A branch, and a number of blocks from the prompt's start. Negative branches are roots.
Position = tuple[int, int]
# A branch, and the depths at which a path enters and leaves it.
Stretch = tuple[int, int, int]


def root(scope: int = 0) -> Position:
    """The start of every prompt. Prompts of different scopes share no block."""
    return -1 - scope, 0


class PrefixTree:
    """It takes 8 bytes for each block."""

    def __init__(self) -> None:
        self._hashes: list[array[int]] = []  # by branch
        self._forks: list[Position] = []  # where each branch leaves its parent
        self._children: dict[tuple[int, int, int], int] = {}  # by fork and first hash
        self._num_blocks = 0

    def extend(self, position: Position, block_hashes: Sequence[BlockHash]) -> Position:
        """Follow the blocks on from `position`, add those that are new, and return the end."""
        hashes = _as_array(block_hashes)
        branch, depth = position
        done = 0
        while done < len(hashes):
            is_at_tip = False
            if branch >= 0:
                known = self._hashes[branch]
                offset = depth - self._forks[branch][1]
                size = min(len(known) - offset, len(hashes) - done)
                ours = known[offset : offset + size]
                theirs = hashes[done : done + size]
                common = size if ours == theirs else common_length(ours, theirs)
                done += common
                depth += common
                if done == len(hashes):
                    break
                is_at_tip = common == size
            child = self._children.get((branch, depth, hashes[done]))
            if child is None:
                if not is_at_tip:
                    branch = self._fork(branch, depth, hashes[done])
                self._append(branch, hashes[done:])
                return branch, depth + len(hashes) - done
            branch = child
        return branch, depth

    def path(self, position: Position) -> list[Stretch]:
        """The stretches that lead from the root to `position`."""
        branch, end = position
        stretches = []
        while branch >= 0:
            parent, start = self._forks[branch]
            stretches.append((branch, start, end))
            branch = parent
            end = start
        stretches.reverse()
        return stretches

    def cut(self, position: Position, blocks: int) -> Position:
        """The end of the first `blocks` on the path to `position`."""
        branch, depth = position
        while branch >= 0 and self._forks[branch][1] >= blocks:
            branch, depth = self._forks[branch]
        return branch, min(depth, blocks)

    def _fork(self, parent: int, depth: int, first_hash: int) -> int:
        branch = len(self._hashes)
        self._hashes.append(array("Q"))
        self._forks.append((parent, depth))
        self._children[parent, depth, first_hash] = branch
        return branch

    def _append(self, branch: int, hashes: "array[int]") -> None:
        self._num_blocks += len(hashes)
        if self._num_blocks > MAX_BLOCKS:
            raise UserError(
                f"the input has over {MAX_BLOCKS:,} distinct blocks. Plan on a part of it"
            )
        self._hashes[branch] += hashes


def _as_array(hashes: Sequence[BlockHash]) -> "array[int]":
    """A hash in bytes becomes its last eight, as vLLM makes its integer hashes."""
    try:
        return array("Q", hashes)  # type: ignore[arg-type]
    except (TypeError, OverflowError):
        numbers = (
            int.from_bytes(each[-8:]) if isinstance(each, bytes) else each for each in hashes
        )
        return array("Q", [number % _HASH_VALUES for number in numbers])
