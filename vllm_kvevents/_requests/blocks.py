"""Prompts as runs of blocks that they share with other prompts.

A `Chain` holds one request's hashes while an input is read. A `PrefixTree` holds the blocks of all
requests of a workload. Blocks that follow each other without a fork share a branch of the tree. A
replay handles a whole stretch of a branch at once, so its cost follows the number of requests and
not the number of blocks.
"""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress, count, pairwise
from operator import ne

from .._errors import UserError
from ..schema import BlockHash

MAX_TREE_BLOCKS = 100_000_000
_HASH_VALUES = 1 << 64
_DEEP = 12  # a path with this many branches is slow to walk

# A branch, and a depth: the number of blocks from the prompt's start. Negative branches are roots.
TreePosition = tuple[int, int]
# A branch, and the depths at which a path enters and leaves the branch.
Stretch = tuple[int, int, int]

ROOT: TreePosition = (-1, 0)


def common_length(ours: Sequence[BlockHash], theirs: Sequence[BlockHash]) -> int:
    """How many leading blocks two prompts have in common."""
    # These iterators keep the loop in C, and the loop runs for every request.
    differing_positions = compress(count(), map(ne, ours, theirs))
    return next(differing_positions, min(len(ours), len(theirs)))


class Chain:
    """The hashes of a request's full blocks.

    The first `start` hashes are shared with the chain `parent`, and `own` has the rest.
    """

    __slots__ = ("own", "parent", "start")

    def __init__(self, own: list[BlockHash], parent: "Chain | None" = None, start: int = 0) -> None:
        self.own = own
        self.parent = parent
        self.start = start

    def __len__(self) -> int:
        return self.start + len(self.own)

    def owner_of(self, depth: int) -> "Chain":
        """The chain that has block number `depth`, counted from 1, among its `own`."""
        chain = self
        while depth <= chain.start and chain.parent is not None:
            chain = chain.parent
        return chain

    def continued(self, depth: int, own: list[BlockHash]) -> "Chain":
        """A new chain that shares this chain's first `depth` blocks, and goes on with `own`."""
        return Chain(own, self.owner_of(depth), depth) if depth else Chain(own)

    def at(self, depth: int) -> BlockHash | None:
        """The hash of block number `depth`, or None if the chain has no such block."""
        if not 0 < depth <= self.start + len(self.own):
            return None
        owner = self.owner_of(depth)
        return owner.own[depth - owner.start - 1]

    def depth_of(self, block_hash: BlockHash | None) -> int | None:
        """The number of the block with this hash, if there is one. None is a prompt's start."""
        if block_hash is None:
            return 0
        if block_hash == (self.own[-1] if self.own else self.at(self.start)):
            return self.start + len(self.own)
        hashes = self.hashes()
        return hashes.index(block_hash) + 1 if block_hash in hashes else None

    def hashes(self, skipped: int = 0) -> list[BlockHash]:
        """The hashes after the first `skipped`, in order. The caller must not change the list."""
        if skipped >= self.start:
            return self.own[skipped - self.start :] if skipped else self.own
        parts = [self.own]
        chain = self
        while chain.parent is not None and chain.start > skipped:
            parent = chain.parent
            parts.append(parent.own[max(0, skipped - parent.start) : chain.start - parent.start])
            chain = parent
        hashes = parts.pop()
        for part in reversed(parts):
            hashes += part
        return hashes


class PrefixTree:
    """The blocks of many requests, at 8 bytes for each distinct block.

    Attributes:
        is_crooked: some path may have many branches. A session forks at every turn if each turn
            rewrites the last blocks of the turn before.
    """

    def __init__(self) -> None:
        self._hashes: list[array[int]] = []  # by branch
        self._forks: list[TreePosition] = []  # where each branch leaves its parent
        self._children: dict[tuple[int, int, int], int] = {}  # by fork and first hash
        self._num_blocks = 0
        # By first hash: the latest deep branch, and a digest of the hashes that lead to the branch.
        self._short_cuts: dict[int, tuple[int, int]] = {}
        self.is_crooked = False

    def __len__(self) -> int:
        return self._num_blocks

    def add(self, block_hashes: Sequence[BlockHash], scope: int = 0) -> TreePosition:
        """Follow a request's blocks from the root, add the new ones, and return the end.

        Prompts of different scopes have different roots, and so share no block.
        """
        hashes = _as_array(block_hashes)
        branch, depth = ROOT[0] - scope, 0
        branches_passed = 0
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
                if not is_at_tip and branches_passed >= _DEEP:
                    self.is_crooked = True
                    self._short_cuts[hashes[depth]] = (branch, _digest(hashes, depth, scope))
                self._append(branch, hashes[depth:])
                return branch, len(hashes)
            branches_passed += 1
            branch = child
            if branches_passed == _DEEP:
                branch = self._short_cut(hashes, scope) or child
        return branch, depth

    def grow(self, position: TreePosition, blocks: int) -> TreePosition:
        """Add blocks that equal no others after `position`, and return their end."""
        if not blocks:
            return position
        branch, depth = position
        hashes = array("Q", range(self._num_blocks, self._num_blocks + blocks))
        if branch < 0 or depth < self._forks[branch][1] + len(self._hashes[branch]):
            branch = self._fork(branch, depth, hashes[0])
        self._append(branch, hashes)
        self.is_crooked = True
        return branch, depth + blocks

    def straightened(self) -> "tuple[PrefixTree, Callable[[TreePosition], TreePosition]]":
        """A tree of the same blocks with few branches on any path, and a map of positions to it.

        At each fork, the way that leads to the most branches carries the branch on.
        """
        weights = [1] * len(self._forks)
        children = defaultdict(list)
        for branch, (parent, depth) in reversed(list(enumerate(self._forks))):
            children[parent].append((depth, branch))
            if parent >= 0:
                weights[parent] += weights[branch]
        tree = PrefixTree()
        pieces: list[list[tuple[int, int]]] = []  # of each old branch: an end, and a new branch
        carry_on = set()  # the old branches that continue their parent's new branch

        def moved(position: TreePosition) -> TreePosition:
            branch, depth = position
            if branch < 0:
                return position
            return pieces[branch][bisect_left(pieces[branch], (depth,))][1], depth

        for branch, hashes in enumerate(self._hashes):
            new_branch, first = moved(self._forks[branch])
            cuts = [first]
            weight_ahead = weights[branch]
            for depth, child in sorted(children[branch]):
                weight_ahead -= weights[child]
                if weights[child] > weight_ahead and depth > cuts[-1]:
                    carry_on.add(child)
                    cuts.append(depth)
            pieces.append([])
            for start, end in pairwise([*cuts, first + len(hashes)]):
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

    def path(self, position: TreePosition) -> list[Stretch]:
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

    def cut(self, position: TreePosition, blocks: int) -> TreePosition:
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
        if self._num_blocks > MAX_TREE_BLOCKS:
            raise UserError(
                f"the input has over {MAX_TREE_BLOCKS:,} distinct blocks. Plan on a part of it"
            )
        self._hashes[branch] += hashes


def _digest(hashes: "array[int]", last: int, scope: int) -> int:
    return hash((hashes[: last + 1].tobytes(), scope))


def _as_array(hashes: Sequence[BlockHash]) -> "array[int]":
    """A hash in bytes becomes its last eight bytes, as vLLM makes its integer hashes."""
    try:
        return array("Q", hashes)  # type: ignore[arg-type]
    except (TypeError, OverflowError):
        numbers = (
            int.from_bytes(value[-8:]) if isinstance(value, bytes) else value for value in hashes
        )
        return array("Q", [number % _HASH_VALUES for number in numbers])
