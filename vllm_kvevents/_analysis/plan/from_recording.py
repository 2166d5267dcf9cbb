"""A recording as workloads, each with the setup that served it and the hits that it got there."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from ..._cache.copies import GPU
from ..._cache.layout import EngineDescription
from ..._errors import UserError
from ..._recording.records import Capacity
from ..._requests.assembler import Assembler, News
from ..._requests.request import Request
from ...schema import AllBlocksCleared, BlockRemoved
from ...updates import Batch, Gap, Restarted, StreamId, Update
from ..accounting.accountant import Accountant
from ..accounting.stream_account import StreamAccount
from ..accounting.summary import UPGRADE, hashing_warnings, missing_work
from .engines import HYBRID
from .recorded_sizes import SizeWatch
from .setups import RECORDED, UNLIMITED, Setup
from .shared_tails import find_shared_tails
from .workload import MAX_REQUESTS, Action, Demand, Step, Times, Workload, check_count

MAX_STORED_BLOCKS = 20_000_000
_EVICTIONS = 10_000  # a plan does not ask when a block was evicted
_MAX_UNPLACED_SHARE = 0.05

Capacities = Mapping[tuple[str, int], Capacity]


@dataclass(eq=False)
class _Server:
    account: StreamAccount
    sizes: SizeWatch
    first_seen: int
    requests: list[Request] = field(default_factory=list)
    changes: list[tuple[int, Action]] = field(default_factory=list)  # each with its step
    is_serving: bool = False
    taken_up_at: list[int] = field(default_factory=lambda: [0])  # the steps after any loss
    unstored_tokens: int = 0  # of prompts that an older plugin gave only as a sum


class WorkloadBuilder:
    """Takes a recording's updates in order. `finish` then gives the workloads."""

    def __init__(self) -> None:
        self._assembler = Assembler(2 * MAX_STORED_BLOCKS)
        self._accountant = Accountant(_EVICTIONS, self._assembler, finds_causes=False)
        self._servers: dict[StreamId, _Server] = {}
        self._requests = 0
        self._stored_blocks = 0

    def add(self, update: Update, counts: bool = True) -> None:
        """Take the next update. One that does not count only warms the caches."""
        entries, news = self._accountant.apply(update, counts)
        if isinstance(update, Gap) and update.left and update.stream in self._servers:
            self._servers[update.stream].changes.append((self._assembler.step, Action.LEAVE))
            self._servers[update.stream].is_serving = False
        if news.engine is None:
            return
        server = self._servers.get(news.engine.stream)
        if server is None:
            account = self._accountant.accounts[news.engine.stream]
            server = _Server(account, SizeWatch(account), self._assembler.step)
            self._servers[account.stream] = server
        if isinstance(update, Batch):
            for entry in entries:
                if entry.counted and entry.origin == "new":
                    self._stored_blocks += entry.blocks
            self._add_batch(server, update, news, counts)
        elif isinstance(update, Restarted):
            server.changes.append((self._assembler.step, Action.RESTART))
        else:
            server.taken_up_at.append(self._assembler.step)

    def fullness(self) -> float:
        """How near it is to its limits, from 0 to 1."""
        return max(self._requests / MAX_REQUESTS, self._stored_blocks / MAX_STORED_BLOCKS)

    def finish(self, capacities: Capacities, flaws: Iterable[str] = ()) -> list[Workload]:
        """One for each model, with the one that computed most first.

        Args:
            capacities: by source and rank.
            flaws: the recording's own.

        Raises:
            UserError: no request counts, or one model's servers differ in their block size.
        """
        self._accountant.finish()
        warnings = [*flaws, *missing_work(self._accountant)]
        servers = [server for server in self._servers.values() if not _is_a_decoder(server)]
        models = {each.model for server in servers for each in server.requests if each.model}
        pools: defaultdict[str | None, dict[_Server, list[Request]]] = defaultdict(dict)
        for server in servers:
            # An older plugin names no model, and an idle server is in its model's pool too.
            model = server.account.engine.model or (min(models) if len(models) == 1 else None)
            pools[model].setdefault(server, [])
            for request in server.requests:
                pools[request.model or model].setdefault(server, []).append(request)
        workloads = []
        for model, pool in pools.items():
            workload = _workload_of(pool, capacities)
            if workload.prompt_tokens:
                workload.model = model
                workload.warnings = [*warnings, *workload.warnings, *self._warnings(pool)]
                if decoders := len(self._servers) - len(servers):
                    workload.read_as.append(f"{decoders} left out that only decode")
                workloads.append(workload)
        if not workloads:
            raise UserError(self._why_nothing_counts(servers, warnings))
        return sorted(
            workloads, key=lambda each: (each.observed_hit_tokens or 0) - each.prompt_tokens
        )

    def _add_batch(self, server: _Server, update: Batch, news: News, counts: bool) -> None:
        server.requests += news.started
        if news.started and not server.is_serving:  # a new pod is listed before it is ready
            server.is_serving = True
            server.changes.append((self._assembler.step, Action.JOIN))
        self._requests += len(news.started)
        check_count(self._requests - 1)
        if self._stored_blocks > MAX_STORED_BLOCKS:
            raise UserError(f"it stores over {MAX_STORED_BLOCKS:,} blocks. Plan on a part of it")
        for admission, _ in news.admissions if counts else ():
            server.unstored_tokens += admission.unstored_prompt_tokens
        media = set()
        for event in update.batch.events:
            if isinstance(event, AllBlocksCleared):
                reset = Action.RESTART if server.sizes.has_an_empty_tier() else Action.CLEAR
                server.changes.append((self._assembler.step, reset))
            elif isinstance(event, BlockRemoved) and event.block_hashes:
                media.add(event.medium or GPU)
        for medium in media:
            server.sizes.note_evictions(medium, self._assembler.step)

    def _warnings(self, servers: Iterable[_Server]) -> Iterator[str]:
        accounts = [server.account for server in servers]
        for account in accounts:
            if account.tally.blocks["unlabelled"] and not account.engine.sends_records:
                yield f"{account.stream} sent stores with no origin, which were left out"
            elif not account.reports_reuse:
                yield (
                    f"{account.stream} lacks reuse reports, or had no hit. Its hits were inferred "
                    f"from its stores, which misses any request that stored no block. {UPGRADE}"
                )
        yield from hashing_warnings(accounts)

    def _why_nothing_counts(self, servers: list[_Server], warnings: list[str]) -> str:
        requests = [request for server in servers for request in server.requests]
        if any(request.counts and request.is_rooted for request in requests):
            return "none of the recording's requests reads the cache"
        if any(request.counts for request in requests):
            return f"the recording does not show how any prompt starts. {UPGRADE}"
        if requests:
            return (
                f"none of the recording's {len(requests):,} requests began within the part that "
                "counts, which by default is from its start. To count what the engines replayed "
                "too, give --since all"
            )
        if len(servers) < len(self._servers):
            return "its servers only decode. Record the prefill servers, which compute the prompts"
        if any(server.account.tally.blocks["unlabelled"] for server in servers):
            return "the recording's stores name no requests. Is the plugin active in the engines?"
        return "the recording holds no requests" + (f": {warnings[0]!r}" if warnings else "")


def _is_a_decoder(server: _Server) -> bool:
    return 2 * sum(request.decodes for request in server.requests) > len(server.requests)


def _workload_of(pool: Mapping[_Server, list[Request]], capacities: Capacities) -> Workload:
    numbers = {server.account.stream: number for number, server in enumerate(pool)}
    every = sorted((each for some in pool.values() for each in some), key=lambda each: each.number)
    requests = [each for each in every if each.is_rooted and not each.decodes]
    counted = [request for request in requests if request.counts]
    workload = Workload(block_size=_common_block_size(requests))
    if not counted:
        return workload
    for request in requests:
        demand = workload.add(request)
        demand.server = numbers[request.stream]
        demand.times = _times(request)
    workload.straighten()  # before any path is walked
    workload.steps = _steps(workload, requests, list(pool))
    workload.prompt_tokens += sum(server.unstored_tokens for server in pool)
    workload.observed_hit_tokens = sum(request.hit_tokens or 0 for request in counted)
    times = [request.seen_at for request in counted]
    workload.seconds = max(times) - min(times)
    _set_today(workload, pool, capacities)
    if not all(request.admission for request in counted):
        workload.read_as.append("prompt lengths unknown, so only their full blocks count")
    engines = {request.engine for request in counted if request.engine is not None}
    workload.beyond_model = HYBRID if any(engine.is_hybrid for engine in engines) else None
    hit_unit = min((engine.layout.hit_unit for engine in engines if engine.layout), default=0)
    if 0 < hit_unit < workload.block_size:
        find_shared_tails(workload, hit_unit)
    if unplaced := sum(request.counts and not request.is_rooted for request in every):
        is_minor = unplaced <= _MAX_UNPLACED_SHARE * len(counted)
        (workload.warnings if is_minor else workload.obstacles).append(
            f"{unplaced:,} requests are left out, because their hits were not reported and "
            "the recording does not show the blocks that they hit"
        )
    return workload


def _times(request: Request) -> Times | None:
    """One whose end the recording lacks holds no later request up."""
    if request.arrived_at is None or request.admitted_at is None or request.is_guessed:
        return None
    first_token_at = request.first_token_at or request.ended_at or request.admitted_at
    ended_at = request.ended_at or first_token_at
    return Times(request.arrived_at, request.admitted_at, first_token_at, ended_at)


def _steps(workload: Workload, requests: list[Request], servers: list[_Server]) -> list[Step]:
    """All that happened, in order. `requests` are those of the workload."""
    timed = [
        (step, Step(action, number))
        for number, server in enumerate(servers)
        for step, action in _changes(server)
        if step <= requests[-1].admitted_step
    ]
    for number, request in enumerate(requests):
        # A reply grows steadily, so on average it takes its room half-way through.
        half_way = ((request.prefilled_step or request.admitted_step) + request.last_step + 1) // 2
        times = {Action.ADMIT: request.admitted_step, Action.REPLY: half_way}
        for step in workload.steps_of(number):
            timed.append((times.get(step.action, request.last_step), step))
    timed.sort()
    held = sorted(_held_before(workload, requests, servers), reverse=True)
    if held:
        workload.warnings.append(
            "the caches were in use before the recording shows them, so at first a larger "
            "cache would hold more than is simulated. Watch longer, or skip a recording's warm-up "
            "with `--since +10m`"
        )
    steps = []
    for time, step in timed:
        while held and held[-1][0] < time:  # they are no running requests, so each is freed at once
            steps += workload.steps_of(held.pop()[1])
        steps.append(step)
    return steps


def _changes(server: _Server) -> list[tuple[int, Action]]:
    """A server is there from its first request, or if it never has one, from the start."""
    idle = [] if server.requests else [(server.first_seen, Action.JOIN)]
    if server.sizes.offload_blocks(None, server.requests):
        return [*idle, *server.changes]
    # What made its cache stale, such as new weights, would have made a tier's so too.
    as_restart = {Action.CLEAR: Action.RESTART}
    return idle + [(step, as_restart.get(action, action)) for step, action in server.changes]


def _held_before(
    workload: Workload, requests: list[Request], servers: list[_Server]
) -> Iterator[tuple[int, int]]:
    """Add a demand for each hit on blocks from before the input. Yields its step and number."""
    seen_to: Counter[tuple[int, int]] = Counter()  # by server and branch
    for request, demand in zip(requests, workload.requests.copy(), strict=True):
        hit = workload.tree.cut(demand.end, request.reused_tokens // workload.block_size)
        if seen_to[demand.server, hit[0]] < hit[1]:
            tokens = hit[1] * workload.block_size + 1
            held = Demand(hit, hit, tokens, server=demand.server, counts=False, is_routed=False)
            workload.requests.append(held)
            times = servers[demand.server].taken_up_at
            yield times[bisect_right(times, request.admitted_step) - 1], len(workload.requests) - 1
        for branch, _, end in workload.tree.path(demand.end):
            seen_to[demand.server, branch] = max(end, seen_to[demand.server, branch])


def _set_today(
    workload: Workload, pool: Mapping[_Server, list[Request]], capacities: Capacities
) -> None:
    stated = {server: capacities.get(server.account.stream[:2]) for server in pool}
    blocks = tuple(server.sizes.blocks(stated[server], pool[server]) for server in pool)
    tiers = tuple(server.sizes.offload_blocks(stated[server], pool[server]) for server in pool)
    moves = (Action.JOIN, Action.LEAVE)
    last_moves = {server: action for action, server in workload.steps if action in moves}
    workload.today = Setup(list(last_moves.values()).count(Action.JOIN), blocks, tiers, RECORDED)
    workload.engines = _descriptions(pool)
    token_bytes = {
        capacity.memory_bytes / (capacity.blocks * workload.block_size)
        for capacity in stated.values()
        if capacity and capacity.blocks and capacity.memory_bytes
    }
    described = {each.block_bytes / workload.block_size for each in workload.engines} - {0}
    workload.bytes_per_token = min(token_bytes or described, default=None)
    if all(stated[server] or server.account.engine.description for server in pool):
        source = "as the servers give it"
    elif UNLIMITED in blocks:
        source = "unknown"
        workload.warnings.append(
            "the recording has no size from /metrics and is too short to fill every cache, "
            "so today's size is unknown, and is replayed as no limit"
        )
    else:
        source = "inferred from evictions"
    workload.read_as = [f"a recording in blocks of {workload.block_size} tokens"]
    workload.read_as.append(f"cache size {source}")
    if len(pool) > workload.today.servers:
        workload.read_as.append(f"{len(pool)} servers in all, each only while it was there")
    if len(set(blocks)) > 1 or len(set(tiers)) > 1:
        workload.read_as.append("the servers' sizes differ, and their mean is shown")


def _descriptions(pool: Mapping[_Server, list[Request]]) -> list[EngineDescription]:
    """Each server's, as of its last request. An idle one is taken to be like the others."""
    said = {
        server: requests[-1].engine and requests[-1].engine.description
        for server, requests in pool.items()
        if requests
    }
    whole = {server: each for server, each in said.items() if each and each.managers}
    if len(whole) < len(said):
        return []
    return [whole.get(server) or next(iter(whole.values())) for server in pool]


def _common_block_size(requests: list[Request]) -> int:
    sizes = sorted({request.block_size for request in requests} - {0}) or [1]
    if len(sizes) > 1:
        raise UserError(
            f"the servers have blocks of {sizes[0]} and {sizes[-1]} tokens, so they cannot share "
            "a cache. Record and plan for each kind apart"
        )
    return sizes[0]
