"""One cache under vLLM's eviction order at every size at once.

vLLM evicts the block that has been free the longest, and frees a request's blocks from the last
to the first. A smaller cache therefore holds the top of a larger one's stack of blocks, and a
block is a hit in every cache that is at least as large as its distance from the top.
"""

from bisect import insort

from ..._requests.blocks import Stretch

# Consecutive blocks of a prompt: the least cache size that holds the first, and their number.
# Each further block needs a cache that is one block larger.
StackRun = tuple[int, int]

_GROUP_BITS = 6
_GROUP_SIZE = 1 << _GROUP_BITS


def hit_blocks(runs: list[StackRun], size: int) -> int:
    """How many blocks of a prompt a cache of `size` blocks has."""
    total = 0
    for least_size, blocks in runs:
        if size < least_size + blocks - 1:
            return total + max(0, size - least_size + 1)
        total += blocks
    return total


class _Layers:
    """The free blocks, as layers in the order in which they were freed."""

    def __init__(self) -> None:
        self.total = 0
        self._sizes: list[int] = []
        self._groups: list[int] = []  # sums of 64 layers
        self._supergroups: list[int] = []  # sums of 64 groups

    def push(self, blocks: int) -> int:
        layer = len(self._sizes)
        if not layer % _GROUP_SIZE:
            self._groups.append(0)
            if not layer % _GROUP_SIZE**2:
                self._supergroups.append(0)
        self.total += blocks
        self._sizes.append(blocks)
        self._groups[-1] += blocks
        self._supergroups[-1] += blocks
        return layer

    def resize(self, layer: int, change: int) -> None:
        self.total += change
        self._sizes[layer] += change
        self._groups[layer >> _GROUP_BITS] += change
        self._supergroups[layer >> 2 * _GROUP_BITS] += change

    def blocks_above(self, layer: int) -> int:
        next_group = (layer >> _GROUP_BITS) + 1
        next_supergroup = (layer >> 2 * _GROUP_BITS) + 1
        return (
            sum(self._sizes[layer + 1 : next_group << _GROUP_BITS])
            + sum(self._groups[next_group : next_supergroup << _GROUP_BITS])
            + sum(self._supergroups[next_supergroup:])
        )


class LruStack:
    """The blocks that running requests hold, on top of the free ones.

    Args:
        is_gpu: leave room for vLLM's null block, and for each request's last, partial block.
        may_queue: requests overlap, so in a small cache some would have to wait.
    """

    def __init__(self, *, is_gpu: bool, may_queue: bool = False) -> None:
        self.running = 0  # requests. The caller keeps this up to date
        self.most_held = 0  # the most blocks that running requests have needed at once
        self._is_gpu = is_gpu
        self._by_admission = LruStack(is_gpu=False) if may_queue else None
        self._most_cached = 0
        self._held_blocks = 0
        self._holds: dict[int, list[int]] = {}  # for each branch, where its holds end, in order
        self._layers = _Layers()
        # For each branch, its free blocks as (end, layer). The last is nearest to the root.
        self._free: dict[int, list[tuple[int, int]]] = {}

    @property
    def fills(self) -> int:
        """The largest cache that has been full so far."""
        blocks = self._layers.total + self._held_blocks + self._reserved()
        return blocks if blocks > self._most_cached else self._most_cached

    def look_up(self, path: list[Stretch], limit: int) -> list[StackRun]:
        """The prompt's first blocks, `limit` at most, as far as a cache of any size has them."""
        runs = self._held_runs(path, limit) if self._holds else []
        for branch, start, end in path:
            if end > limit:
                end = limit
            holds = self._holds.get(branch)
            depth = holds[-1] if holds else start
            if depth < end:
                first_free = self._held_blocks + self._reserved() + 1
                for free_end, layer in reversed(self._free.get(branch, ())):
                    reached = free_end if free_end < end else end
                    runs.append((first_free + self._layers.blocks_above(layer), reached - depth))
                    depth = reached
                    if depth == end:
                        break
            if depth < end or end == limit:
                break
        return runs

    def hold(self, path: list[Stretch], *, as_copies: bool = False) -> None:
        """Keep the path's blocks from eviction until `release`.

        With `as_copies` they are computed without a look-up, as a reply's blocks are. Any older
        copy of them then takes up room until it is evicted.
        """
        for branch, start, end in path:
            if holds := self._holds.get(branch):
                depth = holds[-1]
                insort(holds, end)
            else:
                depth = start
                self._holds[branch] = [end]
            if end <= depth:
                continue
            self._held_blocks += end - depth
            free = self._free.get(branch)
            while free and depth < end:
                free_end, layer = free[-1]
                if free_end <= end:
                    free.pop()
                else:
                    free_end = end
                if not as_copies:
                    self._layers.resize(layer, depth - free_end)
                depth = free_end
        if self._by_admission is not None:
            self._by_admission.hold(path)
            self._by_admission.release(path)
        if self._held_blocks + self.running >= self.most_held:
            self.most_held = self._held_blocks + self.running + 1

    def release(self, path: list[Stretch]) -> None:
        """End a hold. Blocks that no other request holds go on top of the free ones."""
        for branch, start, end in reversed(path):
            holds = self._holds[branch]
            holds.remove(end)
            if holds:
                depth = holds[-1]
            else:
                depth = start
                del self._holds[branch]
            if end > depth:
                self._held_blocks -= end - depth
                layer = self._layers.push(end - depth)
                self._free.setdefault(branch, []).append((end, layer))

    def add_unnamed(self, blocks: int) -> None:
        """Put blocks on top of the free ones that nothing will look up."""
        self._layers.push(blocks)

    def clear(self) -> None:
        """Drop every free block."""
        self._most_cached = self.fills
        self._layers = _Layers()
        self._free = {}

    def _held_runs(self, path: list[Stretch], limit: int) -> list[StackRun]:
        """The prompt's first blocks that running requests hold.

        Any cache with room for all of those requests has them. A smaller one makes requests wait,
        so it has only the blocks of those that were admitted last.
        """
        held = 0
        for branch, _, end in path:
            holds = self._holds.get(branch)
            if not holds:
                break
            if holds[-1] < end:
                held = holds[-1]
                break
            held = end
        if held > limit:
            held = limit
        if not held or self._by_admission is None:
            return [(1, held)] if held else []
        runs = []
        depth = 0
        for least_size, blocks in self._by_admission.look_up(path, held):
            least_size = min(least_size, self._held_blocks - held + depth + 1)
            runs.append((least_size + self._reserved() * least_size // self._held_blocks, blocks))
            depth += blocks
        return runs

    def _reserved(self) -> int:
        # The null block, and a partial block for each running request and the last to finish.
        return self.running + 2 if self._is_gpu else 0
