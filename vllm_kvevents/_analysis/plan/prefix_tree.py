"""The blocks of all requests in one tree.

Blocks that follow each other without a fork share a branch. A replay handles whole stretches of
a branch at once, so its cost follows the number of requests and not that of blocks.
"""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise

from ..._errors import UserError
from ..._requests.request import common_length
from ...schema import BlockHash

MAX_BLOCKS = 100_000_000
_HASH_VALUES = 1 << 64
_DEEP = 12  # branches on one path

# A branch, and a number of blocks from the prompt's start. Negative branches are roots.
Position = tuple[int, int]
# A branch, and the depths at which a path enters and leaves it.
Stretch = tuple[int, int, int]


def root(scope: int = 0) -> Position:
    """The start of every prompt. Prompts of different scopes share no block."""
    return -1 - scope, 0


class PrefixTree:
    """It takes 8 bytes for each block.

    Attributes:
        is_crooked: some path has many branches. A session forks at every turn if each one rewrites
            the last blocks of the one before.
    """

    def __init__(self) -> None:
        self._hashes: list[array[int]] = []  # by branch
        self._forks: list[Position] = []  # where each branch leaves its parent
        self._children: dict[tuple[int, int, int], int] = {}  # by fork and first hash
        self._num_blocks = 0
        # For the latest deep branch with each first hash: it, and a digest of all up to there.
        self._short_cuts: dict[int, tuple[int, int]] = {}
        self.is_crooked = False

    def __len__(self) -> int:
        return self._num_blocks

    def add(self, block_hashes: Sequence[BlockHash], scope: int = 0) -> Position:
        """Follow a request's blocks from the start, add those that are new, and return the end."""
        hashes = _as_array(block_hashes)
        branch, depth = root(scope)
        passed = 0
        while depth < len(hashes):
            is_at_tip = False
            if branch >= 0:
                start = self._forks[branch][1]
                ours = self._hashes[branch][: len(hashes) - start]
                theirs = hashes[start : start + len(ours)]
                is_at_tip = ours == theirs
                depth = start + (len(ours) if is_at_tip else common_length(ours, theirs))
                if depth == len(hashes):
                    break
            child = self._children.get((branch, depth, hashes[depth]))
            if child is None:
                if not is_at_tip:
                    branch = self._fork(branch, depth, hashes[depth])
                if not is_at_tip and passed >= _DEEP:
                    self.is_crooked = True
                    self._short_cuts[hashes[depth]] = (branch, _digest(hashes, depth, scope))
                self._append(branch, hashes[depth:])
                return branch, len(hashes)
            passed += 1
            branch = self._short_cut(hashes, scope) or child if passed == _DEEP else child
        return branch, depth

    def grow(self, position: Position, blocks: int) -> Position:
        """Add blocks that are like no others after `position`, and return their end."""
        if not blocks:
            return position
        branch, depth = position
        hashes = array("Q", range(self._num_blocks, self._num_blocks + blocks))
        if branch < 0 or depth < self._forks[branch][1] + len(self._hashes[branch]):
            branch = self._fork(branch, depth, hashes[0])
        self._append(branch, hashes)
        self.is_crooked = True  # it may be
        return branch, depth + blocks

    def straightened(self) -> "tuple[PrefixTree, Callable[[Position], Position]]":
        """The same blocks with few branches on any path, and where each position is there.

        At each fork, the way that leads to most of the tree carries the branch on.
        """
        weights = [1] * len(self._forks)
        children = defaultdict(list)
        for branch, (parent, depth) in reversed(list(enumerate(self._forks))):
            children[parent].append((depth, branch))
            if parent >= 0:
                weights[parent] += weights[branch]
        tree = PrefixTree()
        pieces: list[list[tuple[int, int]]] = []  # of each old branch: an end, and its new branch
        carry_on = set()

        def moved(position: Position) -> Position:
            branch, depth = position
            if branch < 0:
                return position
            return pieces[branch][bisect_left(pieces[branch], (depth,))][1], depth

        for branch, hashes in enumerate(self._hashes):
            new_branch, first = moved(self._forks[branch])
            ends = [first]
            ahead = weights[branch]
            for depth, child in sorted(children[branch]):
                ahead -= weights[child]
                if weights[child] > ahead and depth > ends[-1]:
                    carry_on.add(child)
                    ends.append(depth)
            pieces.append([])
            for start, end in pairwise([*ends, first + len(hashes)]):
                if start > first or branch not in carry_on:
                    new_branch = tree._fork(new_branch, start, hashes[start - first])
                tree._append(new_branch, hashes[start - first : end - first])
                pieces[branch].append((end, new_branch))
        return tree, moved

    def without_hashes(self) -> "PrefixTree":
        """A copy that has the same paths, and can take no further blocks."""
        tree = PrefixTree()
        tree._forks = self._forks
        return tree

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

    def _short_cut(self, hashes: "array[int]", scope: int) -> int | None:
        """A deep branch on the way of these blocks, if one is known."""
        last = next(filter(self._short_cuts.__contains__, reversed(hashes)), None)
        if last is None:
            return None
        branch, digest = self._short_cuts[last]
        return branch if digest == _digest(hashes, self._forks[branch][1], scope) else None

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


def _digest(hashes: "array[int]", last: int, scope: int) -> int:
    return hash((hashes[: last + 1].tobytes(), scope))


def _as_array(hashes: Sequence[BlockHash]) -> "array[int]":
    """A hash in bytes becomes its last eight, as vLLM makes its integer hashes."""
    try:
        return array("Q", hashes)  # type: ignore[arg-type]
    except (TypeError, OverflowError):
        numbers = (
            int.from_bytes(each[-8:]) if isinstance(each, bytes) else each for each in hashes
        )
        return array("Q", [number % _HASH_VALUES for number in numbers])
