"""How many blocks one file of a folder has. Its size does not tell, since tokens may be in it."""

from collections import Counter, defaultdict
from typing import NamedTuple

from .._cache.copies import GPU
from ..schema import BlockStored, KVEventBatch
from ..updates import Batch, Snapshot, StreamId
from .reader import Recording

_BlocksByTier = Counter[tuple[str, int]]  # by medium and KV cache group


class BlockCounts(NamedTuple):
    """Sums over the streams. Each stream counts only its tier and group with the most blocks.

    Attributes:
        held: the blocks in the caches at the file's start.
        stored: the blocks that were computed or loaded during the file.
    """

    held: int
    stored: int


def count_blocks(file: Recording) -> BlockCounts:
    """Read the whole file, and count its blocks."""
    held: defaultdict[StreamId, _BlocksByTier] = defaultdict(Counter)
    stored: defaultdict[StreamId, _BlocksByTier] = defaultdict(Counter)
    for update in file:
        if isinstance(update, Batch):
            _add_stores(stored[update.stream], update.batch)
        elif isinstance(update, Snapshot) and update.carried:
            for batch in update.batches:
                _add_stores(held[update.stream], batch)
    return BlockCounts(_total(held), _total(stored))


def _add_stores(blocks: _BlocksByTier, batch: KVEventBatch) -> None:
    for event in batch.events:
        if isinstance(event, BlockStored) and event.origin != "REUSED":
            blocks[event.medium or GPU, event.group_idx or 0] += len(event.block_hashes)


def _total(by_stream: dict[StreamId, _BlocksByTier]) -> int:
    return sum(max(blocks.values(), default=0) for blocks in by_stream.values())
