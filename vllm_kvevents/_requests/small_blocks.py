"""Finds where prompts part inside a block, from the hashes of a group with smaller blocks.

DeepSeek V4 has full attention in blocks of 256 tokens, and windows in blocks of 4 to 64. If a
system prompt ends inside a large block, all chats still share the small blocks up to that end. Any
chat's copy of those serves a hit, so a replay must not take them for each chat's own.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterator
from typing import NamedTuple

from .._cache.copies import GPU
from .._cache.layout import CacheGroup
from ..schema import BlockHash, BlockStored, KVEventBatch
from .bounded import Latest, clip
from .engine import Engine
from .request import Request
from .run import Step
from .workload import Workload

_MAX_HASHES = 4_000_000  # of the latest requests

# Consecutive blocks that a request stored, after the hash of their parent.
_Run = list[BlockHash | None]


class _Stored(NamedTuple):
    """The small blocks that one request stored: where each block ends, and a digest of its hash."""

    ends: "array[int]"
    digests: "array[int]"


class SmallBlocks:
    """Takes each batch of a run, and then marks the shared tails of the run's workloads."""

    def __init__(self) -> None:
        self._running: Latest[tuple[Engine, str], list[_Run]] = Latest()
        self._finished: OrderedDict[int, _Stored] = OrderedDict()  # by the request's number
        self._hashes = 0

    def add(self, batch: KVEventBatch, step: Step) -> None:
        """Take a batch, and the step that the batch made."""
        engine = step.engine
        group = _small_group(engine) if engine else None
        if engine is None or group is None:
            return
        for event in batch.events:
            if not isinstance(event, BlockStored) or event.request_id is None:
                continue
            if ((event.medium or GPU), (event.group_idx or 0)) == (GPU, group.index):
                self._add_store((engine, clip(event.request_id)), event)
        for request in step.finished:
            if runs := self._running.pop((engine, request.request_id), None):
                self._finish(request, runs, group.block_size)

    def mark_shared_tails(self, workload: Workload) -> None:
        """Give each request the deepest small block that it shares without the large block."""
        size, requests = workload.block_size, workload.requests

        def share_large_block(one: Request, other: Request, token: int) -> bool:
            depth = token // size + 1
            ours = workload.tree.cut(one.end, depth)
            return ours[1] == depth and ours == workload.tree.cut(other.end, depth)

        first_with: dict[int, int] = {}
        for index, request in enumerate(requests):
            for end, digest in zip(*self._finished.get(request.number, ((), ())), strict=True):
                first = first_with.setdefault(digest, index)
                is_deeper = first != index and end > request.shared_tail
                if is_deeper and not share_large_block(request, requests[first], end):
                    request.shared_tail, request.tail_of = end, first

    def _add_store(self, key: tuple[Engine, str], store: BlockStored) -> None:
        runs = self._running.get(key, [])
        self._running.put(key, runs)
        if not runs or runs[-1][-1] != store.parent_block_hash:
            runs.append([store.parent_block_hash])
        runs[-1] += store.block_hashes

    def _finish(self, request: Request, runs: list[_Run], small_size: int) -> None:
        stored = _Stored(array("q"), array("q"))
        for end, block_hash in _placed(request, runs, small_size):
            if end % request.block_size:
                stored.ends.append(end)
                stored.digests.append(hash(block_hash))
        if stored.ends:
            self._finished[request.number] = stored
            self._hashes += len(stored.ends)
        while self._hashes > _MAX_HASHES:
            self._hashes -= len(self._finished.popitem(last=False)[1].ends)


def _small_group(engine: Engine) -> CacheGroup | None:
    """Of the groups with smaller blocks, the finest of those with the longest window."""
    groups = engine.layout.groups if engine.layout else ()
    if len(groups) < 2:
        return None
    small = [group for group in groups if group.window and group.block_size < engine.block_size]
    return max(small, key=lambda group: (group.window, -group.block_size), default=None)


def _placed(
    request: Request, runs: list[_Run], small_size: int
) -> Iterator[tuple[int, BlockHash | None]]:
    """Each hash after its position. A run's place is known from a large block's hash in the run."""
    large_hashes = [None, *request.chain.hashes()] if request.is_rooted else []
    position_of = {large: depth * request.block_size for depth, large in enumerate(large_hashes)}
    for run in runs:
        anchor = next((at for at, small in enumerate(run) if small in position_of), None)
        if anchor is not None:
            start = position_of[run[anchor]] - anchor * small_size
            yield from ((start + at * small_size, small) for at, small in enumerate(run))
