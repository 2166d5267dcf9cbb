"""The other requests of an input that bear on one request."""

import heapq
from collections.abc import Sequence
from itertools import compress
from operator import eq
from typing import NamedTuple

from ..._requests.request import Request, common_length
from ...schema import BlockHash

# How a `parent_chat_id` reads as text when the chat has no parent.
_NO_PARENT = ("None", "-1", "")


class Shared(NamedTuple):
    """Another request and the prefix that it shares. The longest, and then the latest, is most."""

    blocks: int
    number: int
    request: Request


class Relatives:
    """Is shown every request of the input, and keeps only what an explanation lists.

    Args:
        request: the one to explain.
        top_k: how many of the earlier requests with the longest common prefix to keep.
        window: how many neighbours in the input to keep on each side.

    Attributes:
        parent: in a trace, its parent chat's last row before it, or else the first one after it.
        namesakes: how many other requests have its id.
    """

    def __init__(self, request: Request, top_k: int, window: int) -> None:
        self.request = request
        self.hashes = _hashes(request)
        self.neighbors: list[Shared] = []
        parent_id = str(request.row and request.row.parent_chat_id)
        self.parent_id = None if parent_id in _NO_PARENT else parent_id
        self.parent: Shared | None = None
        self.namesakes = 0
        self._top_k = top_k
        self._window = window
        self._best: list[Shared] = []  # a heap, whose first item is the worst of them

    @property
    def overlaps(self) -> list[Shared]:
        """The earlier requests with the longest common prefix, longest first."""
        return sorted(self._best, reverse=True)

    def add(self, other: Request) -> None:
        """Take the input's next request."""
        distance = other.number - self.request.number
        if not distance:
            return
        self.namesakes += other.request_id == self.request.request_id
        shared = Shared(self._common_blocks(other), other.number, other)
        if distance < 0 and shared.blocks:
            push = heapq.heappush if len(self._best) < self._top_k else heapq.heappushpop
            push(self._best, shared)
        if abs(distance) <= self._window:
            self.neighbors.append(shared)
        is_of_parent = other.row is not None and str(other.row.chat_id) == self.parent_id
        if is_of_parent and (distance < 0 or self.parent is None):
            self.parent = shared

    def _common_blocks(self, other: Request) -> int:
        request = self.request
        if other.scope != request.scope or not other.could_share_with(request):
            return 0
        if other.row is not None:  # its ids need not stand for all that comes before them
            return common_length(self.hashes, _hashes(other))
        if not self.hashes or other.chain.at(1) != self.hashes[0]:
            return 0
        # The last equal hash tells, since others may stand in for those before it.
        depths = range(1, len(self.hashes) + 1)
        return max(compress(depths, map(eq, self.hashes, _hashes(other))))


def _hashes(request: Request) -> Sequence[BlockHash]:
    """A trace may also give an id to a prompt's partial block."""
    return request.chain.hashes() if request.row is None else request.row.hash_ids
