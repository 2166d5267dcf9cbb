"""Which server of a setup gets each request and each reset. Both back ends ask here."""

import math
from collections import Counter, deque
from collections.abc import Callable
from itertools import cycle

from ..._requests.blocks import Stretch
from ..._requests.request import Request
from ..._requests.workload import CACHE_AWARE, RECORDED, Setup, Verb, Workload

LOAD_BOUND = 1.25
WINDOW_REQUESTS_PER_SERVER = 32


class Dispatcher:
    """Routes the requests of one replay.

    A setup with today's number of servers has the recorded servers, each only while it was there.
    With another number, all servers are there throughout.

    Attributes:
        served: how many requests that count each server got.
        warm_servers: the servers that would have had blocks before the workload's first request.
    """

    def __init__(self, workload: Workload, setup: Setup) -> None:
        self.served = [0] * len(setup.blocks)
        self._setup = setup
        today = workload.today
        self._servers_today = today.servers if today else 0
        self._has_recorded_servers = setup.servers == self._servers_today
        self.warm_servers = set(workload.warm_servers)
        if workload.warm_servers and not self._has_recorded_servers:
            self.warm_servers = set(range(len(setup.blocks)))
        self._present = [] if self._has_recorded_servers else list(range(setup.servers))
        self._stand_ins: dict[int, int] = {}
        if today and not self._has_recorded_servers:
            self._stand_ins = _stand_ins(workload, today)
        self._cleared: set[int] = set()  # the stand-ins since the added servers were last cleared
        self._restarted: set[int] = set()
        is_aware = setup.routing == CACHE_AWARE and len(setup.blocks) > 1
        self._router = _CacheAwareRouter(self._present) if is_aware else None
        self._turn = 0
        self._server_of_call: dict[int, int] = {}

    def route(self, request: Request, path: list[Stretch], hit_on: Callable[[int], int]) -> int:
        """Choose a request's server. `hit_on` gives the blocks of `path` that a server has."""
        call = request.first_of_call
        if self._setup.routing == RECORDED or not request.is_routed:
            recorded = request.server_index
            server = self._stand_ins.get(recorded, recorded) % len(self.served)
        elif call in self._server_of_call:
            server = self._server_of_call[call]
        elif self._router:
            server = self._router.route(path, hit_on)
        else:
            server = self._present[self._turn % len(self._present)]
            self._turn += 1
        if call is not None:
            self._server_of_call[call] = server
        if request.counts:
            self.served[server] += 1
        self.note(path, server)
        return server

    def note(self, path: list[Stretch], server: int) -> None:
        """Learn that a server has had these blocks."""
        if self._router:
            self._router.note(path, server)

    def emptied_by(self, verb: Verb, recorded: int) -> list[int]:
        """Take what happened to a recorded server. Returns the servers whose caches are emptied."""
        emptied = self._emptied_by(verb, recorded)
        for server in emptied:
            if verb is not Verb.CLEAR or not self._setup.offload_blocks[server]:
                self.warm_servers.discard(server)
        return emptied

    def _emptied_by(self, verb: Verb, recorded: int) -> list[int]:
        """The servers that a setup adds are reset whenever all of today's servers have been."""
        if self._has_recorded_servers and verb in (Verb.JOIN, Verb.LEAVE):
            others = [server for server in self._present if server != recorded]
            self._present = sorted([*others, recorded]) if verb is Verb.JOIN else others
            if self._router:
                self._router.choose_among(self._present)
            return []
        if self._has_recorded_servers:
            return [recorded]
        if verb is Verb.JOIN:
            return []
        stand_in = self._stand_ins[recorded]
        emptied = [stand_in] if stand_in < self._setup.servers else []
        reset = self._cleared if verb is Verb.CLEAR else self._restarted
        reset.add(stand_in)
        if len(reset) == self._servers_today:
            reset.clear()
            emptied += range(self._servers_today, self._setup.servers)
        return emptied

    def imbalance(self) -> float:
        """The busiest server's requests, over the mean."""
        return max(self.served) * len(self.served) / sum(self.served)


def _stand_ins(workload: Workload, today: Setup) -> dict[int, int]:
    """For each recorded server, the server that stands for it in a fleet of another size.

    A server that has left shares a stand-in with its successor.
    """
    stand_ins = dict.fromkeys(range(len(today.blocks)), 0)
    last_moves = workload.last_moves()
    for verb in (Verb.JOIN, Verb.LEAVE):
        servers = [server for server, last_move in last_moves.items() if last_move is verb]
        stand_ins.update(zip(servers, cycle(range(today.servers))))
    return stand_ins


class _CacheAwareRouter:
    """Sends each request to the server with the longest hit, among the servers that have room.

    A server's load is its number among the latest requests, 32 for each server of the fleet. A
    server has room while its load, with this request, stays within 1.25 times the mean, rounded up.
    Ties go to the server with the least load, and then to the server with the lowest number.
    """

    def __init__(self, servers: list[int]) -> None:
        self._visitors: dict[int, set[int]] = {}  # the servers that have had each branch
        self._latest: deque[int] = deque()  # the servers of the latest requests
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
        server = self._server_with_longest_hit(path, hit_on, most_load)
        if server is None:
            server = min(loads, key=loads.__getitem__)
        loads[server] += 1
        self._latest.append(server)
        return server

    def note(self, path: list[Stretch], server: int) -> None:
        for branch, _, _ in path:
            self._visitors.setdefault(branch, set()).add(server)

    def _server_with_longest_hit(
        self, path: list[Stretch], hit_on: Callable[[int], int], most_load: int
    ) -> int | None:
        """The search starts at the prompt's end, where few servers have to be asked."""
        loads = self._loads
        hits: dict[int, int] = {}
        for branch, start, end in reversed(path):
            best_server = None
            best_hit = start
            visitors = sorted(filter(loads.__contains__, self._visitors.get(branch, ())))
            for server in sorted(visitors, key=loads.__getitem__):
                if loads[server] >= most_load or best_hit == end:
                    break
                if server not in hits:
                    hits[server] = hit_on(server)
                if hits[server] > best_hit:
                    best_server = server
                    best_hit = hits[server]
            if best_server is not None:
                return best_server
        return None
