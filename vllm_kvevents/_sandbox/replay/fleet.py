"""Serves a workload on the schedulers of one setup. All schedulers step together."""

from bisect import insort
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

from ..._analysis.replay.routing import Dispatcher
from ..._requests.blocks import Stretch
from ..._requests.workload import Operation, Setup, Verb, Workload
from .arrivals import Arrival, arrivals
from .prompts import make_request
from .stepping import NEVER, SteppedScheduler


class Fleet:
    """Call `serve` once, and then read the attributes.

    Args:
        workload: the requests.
        setup: the servers.
        start: makes the scheduler of the server with this number.

    Attributes:
        hit_tokens: the hit of each request that counts, by the request's index.
        fills: by index, how full a request's server was, if that server began warm.
        served: how many counted requests each server got.
        refused: the requests that were too long for their cache.
        filled: whether some GPU cache came to evict.
    """

    def __init__(
        self, workload: Workload, setup: Setup, start: Callable[[int], SteppedScheduler]
    ) -> None:
        self._workload = workload
        self._setup = setup
        self._start = start
        self._dispatcher = Dispatcher(workload, setup)
        self._servers: dict[int, SteppedScheduler] = {}
        self._now = 0
        self._started = 0
        self._ended = 0
        self._under_way: list[tuple[float, int]] = []  # (end in the input, request), sorted
        self._ends: dict[int, float] = {}
        self._next_turns: defaultdict[int, list[int]] = defaultdict(list)
        self._hits: dict[int, Any] = {}
        # For each server, how deep its requests so far have reached into each branch of the tree.
        self._depths_sent: defaultdict[int, dict[int, int]] = defaultdict(dict)
        # For each server: the distinct blocks that it has had, and those until its GPU was full.
        self._new_blocks: Counter[int] = Counter()
        self._blocks_to_fill: dict[int, int] = {}
        # For each request that waits on a server that began warm: the server, and the new blocks.
        self._queued_on_warm: dict[int, tuple[int, int]] = {}
        self.hit_tokens: dict[int, int] = {}
        self.fills: dict[int, float] = {}
        self.served = self._dispatcher.served
        self.refused = 0
        self.filled = False

    def serve(self, steps: list[Operation], count_one: Callable[[], None]) -> None:
        """Serve the requests of these steps. `count_one` is called at each arrival."""
        coming = deque(arrivals(self._workload, steps))
        servers = self._servers.values()
        while True:
            next_step = min((server.next_step for server in servers), default=NEVER)
            if coming and (next_step == NEVER or self._is_due(coming[0])):
                self._take(coming.popleft(), count_one)
            elif next_step == NEVER:
                break
            else:
                self._now = max(self._now, next_step)
                due = [server for server in servers if server.next_step == next_step]
                for server in due:
                    self._step(server)
        for server in self._servers.values():
            self._retire(server)

    def _is_due(self, arrival: Arrival) -> bool:
        if self._ended < arrival.after_ended:
            return False
        # A request that waits longer than it did in the input must not hold up later arrivals.
        return self._started >= arrival.after_started or not any(
            server.is_prefilling for server in self._servers.values()
        )

    def _take(self, arrival: Arrival, count_one: Callable[[], None]) -> None:
        verb, subject = arrival.operation
        if verb is not Verb.ADMIT:
            for number in self._dispatcher.emptied_by(verb, subject):
                self._reset(number, with_tier=verb is not Verb.CLEAR)
            return
        count_one()
        if arrival.times is None:  # a made-up request, for blocks that a server began with
            self._drain(self._send(subject))
            return
        last_turn = self._unfinished_turn_before(subject, arrival.times.arrived)
        self._ends[subject] = arrival.times.ended
        insort(self._under_way, (arrival.times.ended, subject))
        if last_turn is None:
            self._send(subject)
        else:
            self._next_turns[last_turn].append(subject)

    def _unfinished_turn_before(self, number: int, arrived: float) -> int | None:
        """A running request that had ended by `arrived` in the input, and that `number` extends."""
        requests = self._workload.requests
        for ended, other in self._under_way:
            if ended >= arrived:
                break
            before = requests[other]
            if requests[number].prompt_tokens >= before.prompt_tokens + before.sampled_tokens:
                start = self._workload.tree.cut(requests[number].prompt_end, before.prompt_end[1])
                if start == before.prompt_end:
                    return other
        return None

    def _send(self, number: int) -> SteppedScheduler:
        workload = self._workload
        recorded = workload.requests[number]
        path = workload.tree.path(recorded.end)
        made: dict[tuple[int, int], Any] = {}

        def request_for(server: int) -> Any:
            scheduler = self._server(server).scheduler
            hashing = (scheduler.hash_block_size, scheduler.num_hash_lookahead_tokens)
            if hashing not in made:
                made[hashing] = make_request(workload, number, scheduler)
            return made[hashing]

        def hit_on(server: int) -> int:
            if self._setup.offload_blocks[server]:  # asking a tier would change what it keeps
                return _known_depth(
                    workload.tree.path(recorded.prompt_end), self._depths_sent[server]
                )
            cache = self._server(server).scheduler.kv_cache_manager
            return _cached_prefix(cache, request_for(server)) // workload.block_size

        chosen = self._dispatcher.route(recorded, workload.tree.path(recorded.prompt_end), hit_on)
        self._dispatcher.note(path, chosen)
        had = self._depths_sent[chosen]
        if chosen in self._dispatcher.warm_servers:
            self._queued_on_warm[number] = chosen, recorded.end[1] - _known_depth(path, had)
        had.update((branch, max(end, had.get(branch, 0))) for branch, _, end in path)
        request = request_for(chosen)
        if recorded.counts:
            self._hits[number] = request.prefill_stats
        self._server(chosen).add(request, self._now)
        return self._server(chosen)

    def _fill_of(self, number: int) -> float:
        """How full a server's emptiest cache is. A tier is taken to fill at the GPU's pace."""
        fill = self._server(number).fill
        new_blocks = self._new_blocks[number]
        if fill >= 1:
            fill = max(1, new_blocks / self._blocks_to_fill.setdefault(number, max(1, new_blocks)))
        tier_blocks = self._setup.offload_blocks[number]
        pool_blocks = self._server(number).scheduler.kv_cache_manager.block_pool.num_gpu_blocks
        return float(fill * pool_blocks / max(self._setup.blocks[number], tier_blocks))

    def _server(self, number: int) -> SteppedScheduler:
        if number not in self._servers:
            self._servers[number] = self._start(number)
        return self._servers[number]

    def _step(self, server: SteppedScheduler) -> None:
        server.step()
        while server.started:
            self._begin(int(server.started.pop(0).request_id))
        while server.ended:
            self._end(int(server.ended.pop(0).request_id))

    def _begin(self, number: int) -> None:
        """A request has got its first token. It met the cache now, and not when it arrived."""
        if number in self._ends:
            self._started += 1
        if number in self._queued_on_warm:
            server, new_blocks = self._queued_on_warm.pop(number)
            self.fills[number] = self._fill_of(server)
            self._new_blocks[server] += new_blocks

    def _end(self, number: int) -> None:
        if number in self._hits:
            self.hit_tokens[number] = self._hits.pop(number).num_cached_tokens
        if number in self._ends:
            self._ended += 1
            self._under_way.remove((self._ends.pop(number), number))
        for next_turn in self._next_turns.pop(number, ()):
            self._send(next_turn)

    def _drain(self, server: SteppedScheduler) -> None:
        while server.next_step != NEVER:
            self._step(server)

    def _reset(self, number: int, *, with_tier: bool) -> None:
        if number in self._servers:
            server = self._servers[number]
            self._drain(server)
            self.filled |= server.fill >= 1
            server.scheduler.reset_prefix_cache()
            if with_tier:
                self._retire(self._servers.pop(number))
                self._depths_sent.pop(number)

    def _retire(self, server: SteppedScheduler) -> None:
        self.filled |= server.fill >= 1
        self.refused += server.refused
        server.scheduler.shutdown()


def _cached_prefix(cache: Any, request: Any) -> int:
    """The request's cached tokens. As routers do, go by the full-attention group if there is one.

    A window or Mamba group may miss on that prefix, but then keeps the state for the next request.
    """
    group = getattr(cache.coordinator, "full_attention_group_id", None)
    if group is None:
        return int(cache.get_num_cached_tokens(request))
    limit = request.num_tokens - 1
    _, tokens = cache.coordinator.find_longest_cache_hit_per_group(request.block_hashes, limit)
    return int(tokens[group])


def _known_depth(path: list[Stretch], known_to: dict[int, int]) -> int:
    return sum(min(known_to.get(branch, start), end) - start for branch, start, end in path)
