"""Collects the finished requests of real servers into one workload for each model."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from .._cache.copies import GPU
from .._cache.layout import EngineDescription
from .._cache.stream_cache import StreamUpdate
from .._errors import UserError
from .._recording.records import Capacity
from ..schema import AllBlocksCleared, BlockRemoved
from ..updates import Batch, Restarted, StreamId
from .blocks import TreePosition
from .cache_sizes import CacheSizes
from .followed_stream import FollowedStream
from .request import Request, Times
from .run import Step
from .workload import (
    MAX_REQUESTS,
    RECORDED,
    UNLIMITED,
    Operation,
    RealServers,
    Setup,
    Verb,
    Workload,
    check_request_count,
)

MAX_STORED_BLOCKS = 20_000_000

Capacities = Mapping[tuple[str, int], Capacity]

_order = attrgetter("order")


class NoRequestsError(UserError):
    """The streams had no request at all. What the run has lost may say why."""


@dataclass(eq=False)
class _RecordedServer:
    """One engine's part of a workload.

    Attributes:
        stream: the engine's stream.
        sizes: what the engine's evictions show of its caches' sizes.
        first_step: the step in which the engine was first heard.
        requests: the engine's finished requests.
        changes: the engine's joins, resets and departures, each after its step's number.
        is_serving: the engine has had a request since it last joined.
        taken_up_at: the steps after which the engine may hold blocks that the run has not seen.
        unstored_tokens: the tokens of prompts that an older plugin gave only as a sum.
    """

    stream: FollowedStream
    sizes: CacheSizes
    first_step: int
    requests: list[Request] = field(default_factory=list)
    changes: list[tuple[int, Verb]] = field(default_factory=list)
    is_serving: bool = False
    taken_up_at: list[int] = field(default_factory=lambda: [0])
    unstored_tokens: int = 0

    @property
    def only_decodes(self) -> bool:
        return 2 * sum(request.decodes for request in self.requests) > len(self.requests)


# The servers of one model, each with its requests for that model.
_Pool = dict[_RecordedServer, list[Request]]


class WorkloadRecorder:
    """Takes each step of a run of real engines. `finish` then gives the workloads."""

    def __init__(self) -> None:
        self._servers: dict[StreamId, _RecordedServer] = {}
        self._requests = 0
        self._stored_blocks = 0

    @property
    def fullness(self) -> float:
        """How near the recorder is to its limits, from 0 to 1."""
        return max(self._requests / MAX_REQUESTS, self._stored_blocks / MAX_STORED_BLOCKS)

    def add(self, update: StreamUpdate, stream: FollowedStream, step: Step) -> None:
        """Take an update that the stream has applied, and the update's step."""
        if step.engine is None:  # the update only says whether the stream is in step
            return
        server = self._servers.get(stream.id)
        if server is None:
            server = _RecordedServer(stream, CacheSizes(stream), step.number)
            self._servers[stream.id] = server
        self.add_finished(step)
        if isinstance(update, Batch):
            self._add_batch(server, update, step)
        elif isinstance(update, Restarted):
            server.changes.append((step.number, Verb.RESTART))
        else:
            server.taken_up_at.append(step.number)

    def add_departure(self, stream: FollowedStream, step: Step) -> None:
        """Take the step in which a stream has left the fleet."""
        self.add_finished(step)
        if server := self._servers.get(stream.id):
            server.changes.append((step.number, Verb.LEAVE))
            server.is_serving = False

    def add_finished(self, step: Step) -> None:
        """Keep a copy of each request that the step has finished."""
        for request in step.finished:
            self._servers[request.stream].requests.append(request.without_tokens())

    def finish(self, capacities: Capacities) -> list[Workload]:
        """One workload for each model, with the model that computed most first.

        Args:
            capacities: the sizes that the servers stated, by source and rank.

        Raises:
            UserError: no request counts, or one model's servers differ in their block size.
        """
        servers = [server for server in self._servers.values() if not server.only_decodes]
        for server in servers:
            server.requests.sort(key=_order)
        workloads = []
        for model, pool in _pools(servers).items():
            workload = _workload_of(pool, capacities)
            if workload.servers and workload.prompt_tokens:
                workload.model = model
                workload.servers.decode_servers = len(self._servers) - len(servers)
                workloads.append(workload)
        if not workloads:
            raise self._why_nothing_counts(servers)
        for workload in workloads:
            for request in workload.requests:
                request.drop_content()
        return sorted(workloads, key=_computed_tokens, reverse=True)

    def _add_batch(self, server: _RecordedServer, update: Batch, step: Step) -> None:
        if step.started and not server.is_serving:  # a new pod is listed before it is ready
            server.is_serving = True
            server.changes.append((step.number, Verb.JOIN))
        self._requests += len(step.started)
        check_request_count(self._requests - 1)
        for span in step.spans:
            if span.counted and span.origin == "new":
                self._stored_blocks += span.blocks
        if self._stored_blocks > MAX_STORED_BLOCKS:
            raise UserError(f"it stores over {MAX_STORED_BLOCKS:,} blocks. Plan on a part of it")
        if step.counts:
            for admission, _ in step.admissions:
                server.unstored_tokens += admission.unstored_prompt_tokens
        evicting_media = set()
        for event in update.batch.events:
            if isinstance(event, AllBlocksCleared):
                reset = Verb.RESTART if server.sizes.has_an_empty_tier() else Verb.CLEAR
                server.changes.append((step.number, reset))
            elif isinstance(event, BlockRemoved) and event.block_hashes:
                evicting_media.add(event.medium or GPU)
        for medium in evicting_media:
            server.sizes.note_evictions(medium, step.number)

    def _why_nothing_counts(self, servers: list[_RecordedServer]) -> UserError:
        requests = [request for server in servers for request in server.requests]
        if any(request.counts and request.is_rooted for request in requests):
            return UserError("none of the recording's requests reads the cache")
        if any(request.counts for request in requests):
            return UserError(
                "the recording does not show how any prompt starts. "
                "Upgrade the plugin in its engine."
            )
        if requests:
            return UserError(
                f"none of the recording's {len(requests):,} requests began within the part that "
                "counts, which by default is from its start. To count what the engines replayed "
                "too, give --since all"
            )
        if len(servers) < len(self._servers):
            return UserError(
                "its servers only decode. Record the prefill servers, which compute the prompts"
            )
        if any("unlabelled" in server.stream.origins for server in servers):
            return UserError(
                "the recording's stores name no requests. Is the plugin active in the engines?"
            )
        return NoRequestsError("the recording holds no requests")


def _computed_tokens(workload: Workload) -> int:
    return workload.prompt_tokens - (workload.observed_hit_tokens or 0)


def _pools(servers: list[_RecordedServer]) -> dict[str | None, _Pool]:
    """An older plugin names no model. An idle server is in its model's pool too."""
    models = {request.model for server in servers for request in server.requests if request.model}
    only_model = min(models) if len(models) == 1 else None
    pools: defaultdict[str | None, _Pool] = defaultdict(dict)
    for server in servers:
        model = server.stream.engine.model or only_model
        pools[model].setdefault(server, [])
        for request in server.requests:
            pools[request.model or model].setdefault(server, []).append(request)
    return pools


def _workload_of(pool: _Pool, capacities: Capacities) -> Workload:
    index_of = {server.stream.id: index for index, server in enumerate(pool)}
    all_requests = sorted((request for own in pool.values() for request in own), key=_order)
    requests = [request for request in all_requests if request.is_rooted and not request.decodes]
    counted = [request for request in requests if request.counts]
    workload = Workload(block_size=_common_block_size(requests))
    if not counted:
        return workload
    for request in requests:
        request.server_index = index_of[request.stream]
        request.times = _times(request)
        workload.add(request)
    workload.straighten()  # before any path is walked
    _schedule(workload, list(pool))
    workload.prompt_tokens += sum(server.unstored_tokens for server in pool)
    workload.observed_hit_tokens = sum(request.hit_tokens or 0 for request in counted)
    times = [request.seen_at for request in counted]
    workload.seconds = max(times) - min(times)
    engines = {request.engine for request in counted if request.engine is not None}
    workload.servers = RealServers(
        [server.stream for server in pool],
        is_hybrid=any(engine.is_hybrid for engine in engines),
        began_warm=len(workload.requests) > len(requests),
        lacks_prompt_lengths=not all(request.admission for request in counted),
        unplaced_requests=sum(request.counts and not request.is_rooted for request in all_requests),
    )
    _set_today(workload, workload.servers, pool, capacities)
    hit_unit = min((engine.layout.hit_unit for engine in engines if engine.layout), default=0)
    if 0 < hit_unit < workload.block_size:
        _find_shared_tails(workload, hit_unit)
    return workload


def _common_block_size(requests: list[Request]) -> int:
    sizes = sorted({request.block_size for request in requests} - {0}) or [1]
    if len(sizes) > 1:
        raise UserError(
            f"the servers have blocks of {sizes[0]} and {sizes[-1]} tokens, so they cannot share "
            "a cache. Record and plan for each kind apart"
        )
    return sizes[0]


def _times(request: Request) -> Times | None:
    """A request whose end the input lacks is taken to end at once, and holds no other up."""
    if request.arrived_at is None or request.admitted_at is None or request.is_guessed:
        return None
    first_token_at = request.first_token_at or request.ended_at or request.admitted_at
    ended_at = request.ended_at or first_token_at
    return Times(request.arrived_at, request.admitted_at, first_token_at, ended_at)


def _schedule(workload: Workload, servers: list[_RecordedServer]) -> None:
    """Put the workload's operations in the order of the steps in which they happened."""
    last_admission = workload.requests[-1].admitted_step
    by_step = [
        (step, Operation(verb, index))
        for index, server in enumerate(servers)
        for step, verb in _changes(server)
        if step <= last_admission
    ]
    for index, request in enumerate(workload.requests):
        # A reply grows steadily, so on average it takes its room half-way through.
        half_way = ((request.prefilled_step or request.admitted_step) + request.last_step + 1) // 2
        steps = {Verb.ADMIT: request.admitted_step, Verb.REPLY: half_way}
        for operation in workload.operations_of(index):
            by_step.append((steps.get(operation.verb, request.last_step), operation))
    by_step.sort()
    held = sorted(_add_held_blocks(workload, servers), reverse=True)
    for step, operation in by_step:
        while held and held[-1][0] < step:  # no request runs on held blocks, so they are free
            _, index = held.pop()
            workload.operations += workload.operations_of(index)
        workload.operations.append(operation)


def _changes(server: _RecordedServer) -> list[tuple[int, Verb]]:
    """A server is there from its first request. A server with no request is there all along."""
    changes = [] if server.requests else [(server.first_step, Verb.JOIN)]
    has_tier = bool(server.sizes.offload_blocks(None, server.requests))
    for step, verb in server.changes:
        # What made the GPU cache stale, such as new weights, would make a new tier stale too.
        changes.append((step, Verb.RESTART if verb is Verb.CLEAR and not has_tier else verb))
    return changes


def _add_held_blocks(
    workload: Workload, servers: list[_RecordedServer]
) -> Iterator[tuple[int, int]]:
    """Add a made-up request for each hit on blocks from before the input.

    Yields:
        The step since which the server has held the blocks, and the made-up request's index.
    """
    size = workload.block_size
    seen_depth: Counter[tuple[int, int]] = Counter()  # by server and branch
    for request in workload.requests.copy():
        server = request.server_index
        branch, depth = hit_end = workload.tree.cut(request.end, request.reused_tokens // size)
        if seen_depth[server, branch] < depth:
            workload.requests.append(_holder_of(hit_end, server, size))
            steps = servers[server].taken_up_at
            yield steps[bisect_right(steps, request.admitted_step) - 1], len(workload.requests) - 1
        for branch, _, end in workload.tree.path(request.end):
            seen_depth[server, branch] = max(end, seen_depth[server, branch])


def _holder_of(end: TreePosition, server: int, block_size: int) -> Request:
    return Request(
        request_id="",
        number=-1,
        call="",
        prompt_tokens=end[1] * block_size + 1,
        counts=False,
        block_size=block_size,
        prompt_end=end,
        end=end,
        server_index=server,
        is_routed=False,
    )


def _set_today(workload: Workload, facts: RealServers, pool: _Pool, capacities: Capacities) -> None:
    stated = {server: capacities.get(server.stream.id[:2]) for server in pool}
    blocks = tuple(server.sizes.blocks(stated[server], pool[server]) for server in pool)
    tiers = tuple(server.sizes.offload_blocks(stated[server], pool[server]) for server in pool)
    present_servers = list(workload.last_moves().values()).count(Verb.JOIN)
    workload.today = Setup(present_servers, blocks, tiers, RECORDED)
    workload.engines = _descriptions(pool)
    stated_bytes = {
        capacity.memory_bytes / (capacity.blocks * workload.block_size)
        for capacity in stated.values()
        if capacity and capacity.blocks and capacity.memory_bytes
    }
    described_bytes = {engine.block_bytes / workload.block_size for engine in workload.engines}
    workload.bytes_per_token = min(stated_bytes or described_bytes - {0}, default=None)
    if not all(stated[server] or server.stream.engine.description for server in pool):
        facts.size_source = "unknown" if UNLIMITED in blocks else "inferred"


def _descriptions(pool: _Pool) -> list[EngineDescription]:
    """Each server's description, as of its last request. An idle server is like the others."""
    descriptions = {}
    for server, requests in pool.items():
        if not requests:
            continue
        engine = requests[-1].engine
        if engine is None or engine.description is None or not engine.description.managers:
            return []
        descriptions[server] = engine.description
    first = next(iter(descriptions.values()))
    return [descriptions.get(server, first) for server in pool]


def _find_shared_tails(workload: Workload, hit_unit: int) -> None:
    """Set each request's `shared_tail`, for an engine with `--prefix-match-unit`.

    Such an engine also caches the end of each prompt. Events name only a request's full blocks, so
    only a later prompt's hit shows whether the later prompt has that end too. Where the hit did not
    reach so far, the guess is that a prompt which goes on from another prompt's last block has all
    of that prompt. The guess is made if it was right for most requests whose hits could tell.
    """
    size = workload.block_size
    tree = workload.tree
    # The request whose prompt ends somewhere, by its server, its last full block and that end.
    owner_of_entry: dict[tuple[int, TreePosition, int], int] = {}
    # By a request's last block: the end of the request's prompt, and the request's index.
    open_ends: dict[TreePosition, tuple[int, int]] = {}
    known_depth: dict[int, int] = {}  # by branch
    guesses = []
    score = 0  # the guesses that a hit confirmed, less those that a hit refuted
    for index, request in enumerate(workload.requests):
        if not request.is_routed:
            continue
        prompt, server = request.prompt_end, request.server_index
        known_blocks = sum(
            min(known_depth.get(branch, start), end) - start
            for branch, start, end in tree.path(prompt)
        )
        hit_tokens = request.hit_tokens or 0
        owner = owner_of_entry.get((server, tree.cut(prompt, hit_tokens // size), hit_tokens))
        if owner is not None:
            request.shared_tail, request.tail_of = hit_tokens, owner
        earlier_end, earlier = open_ends.pop(tree.cut(prompt, known_blocks), (0, None))
        follows_earlier = earlier is not None and earlier_end < request.prompt_tokens
        if earlier is not None and follows_earlier:
            is_same_server = server == workload.requests[earlier].server_index
            if is_same_server and hit_tokens >= known_blocks * size:
                score += 1 if hit_tokens >= earlier_end else -1
            if earlier_end > request.shared_tail:
                guesses.append((request, earlier_end, earlier))
        cached_end = (request.prompt_tokens - 1) // hit_unit * hit_unit
        owner_of_entry[server, tree.cut(prompt, cached_end // size), cached_end] = index
        if follows_earlier or known_blocks < request.end[1]:  # the last block is the session's own
            open_ends[request.end] = (cached_end, index)
        for branch, _, end in tree.path(request.end):
            known_depth[branch] = max(end, known_depth.get(branch, 0))
    if score >= 0:
        for request, earlier_end, earlier in guesses:
            request.shared_tail, request.tail_of = earlier_end, earlier
