"""Which server of a setup gets each request and each reset. Both kinds of replay ask here."""

import math
from collections import Counter, deque
from collections.abc import Callable
from itertools import cycle

from .prefix_tree import Stretch
from .setups import CACHE_AWARE, RECORDED, Setup
from .workload import Action, Demand, Workload

LOAD_BOUND = 1.25
WINDOW_REQUESTS_PER_SERVER = 32


class Dispatcher:
    """Follows one replay.

    With today's number of servers, they are the recorded ones, and each is there only while it
    was. With another number, all are there throughout.

    Attributes:
        served: each server's requests that count.
    """

    def __init__(self, workload: Workload, setup: Setup) -> None:
        self.served = [0] * len(setup.blocks)
        self._setup = setup
        self._recorded = workload.today.servers if workload.today else 0
        self._is_as_recorded = setup.servers == self._recorded
        self._present = [] if self._is_as_recorded else list(range(setup.servers))
        self._seats = {} if self._is_as_recorded else _seats(workload, self._recorded)
        self._reset_seats: dict[bool, set[int]] = {False: set(), True: set()}
        is_aware = setup.routing == CACHE_AWARE and len(setup.blocks) > 1
        self._router = _CacheAwareRouter(self._present) if is_aware else None
        self._turn = 0
        self._homes: dict[int, int] = {}  # by call

    def route(self, request: Demand, path: list[Stretch], hit_on: Callable[[int], int]) -> int:
        """Choose a request's server, given its prompt and a way to ask for its hit in blocks."""
        if self._setup.routing == RECORDED or not request.is_routed:
            server = self._seats.get(request.server, request.server) % len(self.served)
        elif request.call in self._homes:
            server = self._homes[request.call]
        elif self._router:
            server = self._router.route(path, hit_on)
        else:
            server = self._present[self._turn % len(self._present)]
            self._turn += 1
        if request.call is not None:
            self._homes[request.call] = server
        self.served[server] += request.counts
        self.note(path, server)
        return server

    def note(self, path: list[Stretch], server: int) -> None:
        """Learn that a server has had these blocks."""
        if self._router:
            self._router.note(path, server)

    def emptied_by(self, action: Action, recorded: int) -> list[int]:
        """Take what happened to a recorded server. Returns the servers whose caches it empties.

        The servers that a setup adds are reset whenever all of the recorded ones have been.
        """
        if self._is_as_recorded and action in (Action.JOIN, Action.LEAVE):
            others = [server for server in self._present if server != recorded]
            self._present = sorted([*others, recorded]) if action is Action.JOIN else others
            if self._router:
                self._router.choose_among(self._present)
            return []
        if self._is_as_recorded:
            return [recorded]
        if action is Action.JOIN:
            return []
        seat = self._seats[recorded]
        emptied = [seat] if seat < self._setup.servers else []
        reset = self._reset_seats[action is Action.CLEAR]
        reset.add(seat)
        if len(reset) == self._recorded:
            reset.clear()
            emptied += range(self._recorded, self._setup.servers)
        return emptied

    def imbalance(self) -> float:
        """The busiest server's requests, over the mean."""
        return max(self.served) * len(self.served) / sum(self.served)


def _seats(workload: Workload, count: int) -> dict[int, int]:
    """A number below `count` for each recorded server. One that left shares its successor's."""
    has_left: dict[int, bool] = {}  # in the order of their last moves
    moves = (Action.JOIN, Action.LEAVE)
    for action, server in workload.steps if count else ():
        if action in moves:
            has_left.pop(server, None)
            has_left[server] = action is Action.LEAVE
    seats = dict.fromkeys(range(len(workload.today.blocks)) if workload.today else (), 0)
    for left in (False, True):
        alike = [server for server in has_left if has_left[server] == left]
        seats.update(zip(alike, cycle(range(count))))
    return seats


class _CacheAwareRouter:
    """Sends each request to the server with the longest hit, among those that have room.

    A server has room while its load, with this request, stays within 1.25 times the mean, rounded
    up. Load is its number of the latest requests, 32 for each server of the fleet. Ties go to the
    server with the least load, and then to the one with the lowest number.
    """

    def __init__(self, servers: list[int]) -> None:
        self._visitors: dict[int, set[int]] = {}  # the servers that have had each branch
        self._latest: deque[int] = deque()
        self.choose_among(servers)

    def choose_among(self, servers: list[int]) -> None:
        present = set(servers)
        latest = [server for server in self._latest if server in present]
        self._latest = deque(latest[-WINDOW_REQUESTS_PER_SERVER * len(servers) :])
        loads = Counter(self._latest)
        self._loads = {server: loads[server] for server in servers}

    def route(self, path: list[Stretch], hit_on: Callable[[int], int]) -> int:
        loads = self._loads
        if len(self._latest) == WINDOW_REQUESTS_PER_SERVER * len(loads):
            loads[self._latest.popleft()] -= 1
        most_load = math.ceil(LOAD_BOUND * (len(self._latest) + 1) / len(loads))
        server = self._longest_hit(path, hit_on, most_load)
        if server is None:
            server = min(loads, key=loads.__getitem__)
        loads[server] += 1
        self._latest.append(server)
        return server

    def note(self, path: list[Stretch], server: int) -> None:
        for branch, _, _ in path:
            self._visitors.setdefault(branch, set()).add(server)

    def _longest_hit(
        self, path: list[Stretch], hit_on: Callable[[int], int], most_load: int
    ) -> int | None:
        """Works from the prompt's end, where few servers have to be asked."""
        loads = self._loads
        hits: dict[int, int] = {}
        for branch, start, end in reversed(path):
            best = None
            best_hit = start
            visitors = sorted(filter(loads.__contains__, self._visitors.get(branch, ())))
            for server in sorted(visitors, key=loads.__getitem__):
                if loads[server] >= most_load or best_hit == end:
                    break
                if server not in hits:
                    hits[server] = hit_on(server)
                if hits[server] > best_hit:
                    best = server
                    best_hit = hits[server]
            if best is not None:
                return best
        return None
