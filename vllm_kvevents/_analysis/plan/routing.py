"""The cache-aware routing policy."""

import math
from collections import deque
from collections.abc import Callable

from .prefix_tree import Stretch

LOAD_BOUND = 1.25
WINDOW_REQUESTS_PER_SERVER = 32


class CacheAwareRouter:
    """Sends each request to the server with the longest hit, among those that have room.

    A server has room while its load, with this request, stays within 1.25 times the mean, rounded
    up. Load is its number of the latest requests, 32 for each server of the fleet. Ties go to the
    server with the least load, and then to the one with the lowest number.
    """

    def __init__(self, servers: int) -> None:
        self._loads = [0] * servers
        self._latest: deque[int] = deque()
        self._visitors: dict[int, set[int]] = {}  # the servers that have had each branch

    def route(self, path: list[Stretch], hit_blocks_on: Callable[[int], int]) -> int:
        """Choose a server for a prompt, given a way to ask for its hit on each."""
        loads = self._loads
        if len(self._latest) == WINDOW_REQUESTS_PER_SERVER * len(loads):
            loads[self._latest.popleft()] -= 1
        most_load = math.ceil(LOAD_BOUND * (len(self._latest) + 1) / len(loads))
        server = self._longest_hit(path, hit_blocks_on, most_load)
        if server is None:
            server = loads.index(min(loads))
        loads[server] += 1
        self._latest.append(server)
        return server

    def note(self, path: list[Stretch], server: int) -> None:
        """Learn that a server has had these blocks."""
        for branch, _, _ in path:
            self._visitors.setdefault(branch, set()).add(server)

    def _longest_hit(
        self, path: list[Stretch], hit_blocks_on: Callable[[int], int], most_load: int
    ) -> int | None:
        """Works from the prompt's end, where few servers have to be asked."""
        loads = self._loads
        hits: dict[int, int] = {}
        for branch, start, end in reversed(path):
            best = None
            best_hit = start
            for server in sorted(sorted(self._visitors.get(branch, ())), key=loads.__getitem__):
                if loads[server] >= most_load or best_hit == end:
                    break
                if server not in hits:
                    hits[server] = hit_blocks_on(server)
                if hits[server] > best_hit:
                    best = server
                    best_hit = hits[server]
            if best is not None:
                return best
        return None
