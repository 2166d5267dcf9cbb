"""What each request shares with earlier requests, which is cheap evidence for a change."""

from bisect import bisect_left
from collections import Counter, defaultdict
from operator import itemgetter
from typing import NamedTuple

from ..._requests.request import Request
from ..._requests.workload import Workload

_LEAST_SHARE_OF_TURNS = 0.7  # up to half of a batch looks like next turns by chance


class Reuse(NamedTuple):
    """One real request, in caches that never lose a block.

    Attributes:
        number: the request's index in the workload.
        request: the request.
        earlier: the index of a request that shares most with this one, on any server.
        shared_tokens: the tokens that the two share.
        server_tokens: the tokens in the full blocks that the request's own server has had.
    """

    number: int
    request: Request
    earlier: int | None
    shared_tokens: int
    server_tokens: int

    @property
    def lost_tokens(self) -> int:
        """The tokens that the request's server has had, and that the request did not hit."""
        return missed_tokens(self.request, self.server_tokens)


def missed_tokens(request: Request, cached_tokens: int) -> int:
    """How much more a request that counts would have hit, had its first tokens been cached."""
    hittable_tokens = min(cached_tokens, request.hittable_blocks * request.block_size)
    return max(0, hittable_tokens - (request.hit_tokens or 0)) if request.counts else 0


def reuse_of(workload: Workload) -> list[Reuse]:
    """The reuse of each real request, in order."""
    size = workload.block_size
    # By branch: the depths that requests have ended at or left at, each with the latest request.
    visitors: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
    server_depths: dict[tuple[int, int], int] = {}  # by server and branch
    reuses = []
    for number, request in enumerate(workload.requests):
        if not request.is_routed:
            continue
        earlier, shared_blocks, server_blocks = None, 0, 0
        for branch, start, end in workload.tree.path(request.prompt_end):
            if visits := visitors.get(branch):
                shared_blocks = min(end, visits[-1][0])
                earlier = visits[bisect_left(visits, shared_blocks, key=itemgetter(0))][1]
            depth = server_depths.get((request.server_index, branch), start)
            server_blocks += min(depth, end) - start
        shared_tokens = shared_blocks * size
        if request.shared_tail > shared_tokens:
            earlier, shared_tokens = request.tail_of, request.shared_tail
        reuses.append(Reuse(number, request, earlier, shared_tokens, server_blocks * size))
        for branch, _, end in workload.tree.path(request.end):
            visits = visitors[branch]
            if visits and visits[-1][0] == end:
                visits.pop()
            if not visits or visits[-1][0] < end:
                visits.append((end, number))
            key = (request.server_index, branch)
            server_depths[key] = max(end, server_depths.get(key, 0))
    return reuses


def possible_next_turns(reuses: list[Reuse], workload: Workload) -> list[Reuse]:
    """The requests that could be the next turn of the request that they share most with.

    A next turn is longer. If it parts from the last turn's blocks, no other prompt parts there.
    """
    forks = Counter((reuse.earlier, reuse.shared_tokens) for reuse in reuses)
    turns = []
    for reuse in reuses:
        if reuse.earlier is None:
            continue
        earlier = workload.requests[reuse.earlier]
        has_all_blocks = reuse.shared_tokens >= earlier.prompt_end[1] * workload.block_size
        is_alone = forks[reuse.earlier, reuse.shared_tokens] == 1
        if reuse.request.prompt_tokens > earlier.prompt_tokens and (has_all_blocks or is_alone):
            turns.append(reuse)
    return turns


def are_sessions(reuses: list[Reuse], workload: Workload) -> bool:
    """Whether the missed tokens are mostly those of next turns, and not those of a batch."""
    turns = possible_next_turns(reuses, workload)
    return _missed_tokens(turns) >= _LEAST_SHARE_OF_TURNS * _missed_tokens(reuses)


def _missed_tokens(reuses: list[Reuse]) -> int:
    return sum(max(0, reuse.shared_tokens - (reuse.request.hit_tokens or 0)) for reuse in reuses)
