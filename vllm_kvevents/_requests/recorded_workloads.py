"""Collects the latest requests of real servers into one workload for each model."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from operator import attrgetter

from .._cache.copies import GPU
from .._cache.health import reported_health
from .._cache.layout import EngineDescription
from .._cache.stream_cache import StreamUpdate
from .._errors import UserError
from .._recording.records import Capacity
from ..schema import AllBlocksCleared, BlockRemoved
from ..updates import Batch, Restarted, Snapshot, StreamId, Synced
from .cache_sizes import CacheSizes
from .connectors import has_no_connector
from .followed_stream import FollowedStream
from .request import Request, Times
from .run import Step
from .shared_tails import find_shared_tails
from .tail_digests import TailDigests, TailReader, could_cache_tails, match_unit
from .window import RequestWindow, blocks_to_settle, can_scale_down
from .workload import RECORDED, UNLIMITED, Operation, RealServers, Setup, Verb, Workload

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
        first_step: the step in which the engine was first heard, or was known to be there.
        requests: the engine's requests in the window, while workloads are made.
        changes: the engine's joins, resets and departures, each after its step's number.
        is_serving: the engine has had a request since it last joined.
        taken_up_at: the steps after which the engine may hold blocks that the run has not seen.
        unstored_tokens: the tokens of prompts that an older plugin gave only as a sum.
        is_warm: the engine may have had blocks before the window's first request. None until the
            engine's first batch or snapshot.
        was_joined_late: the engine may have served requests before those that the run has seen.
        may_have_been_empty: the engine's count of its blocks may still show that it had none.
        has_evicted: the engine has removed a block from its GPU.
    """

    stream: FollowedStream
    sizes: CacheSizes
    first_step: int
    requests: list[Request] = field(default_factory=list)
    changes: list[tuple[int, Verb]] = field(default_factory=list)
    is_serving: bool = False
    taken_up_at: list[int] = field(default_factory=lambda: [0])
    unstored_tokens: int = 0
    is_warm: bool | None = None
    was_joined_late: bool = False
    may_have_been_empty: bool = False
    has_evicted: bool = False

    @property
    def has_spoken(self) -> bool:
        return bool(self.requests or self.stream.engine.description or self.has_evicted)

    @property
    def is_known_to_be_there(self) -> bool:
        """False for a silent server that has left, or that cannot be reached any more."""
        return self.is_warm is not None or bool(self.requests) or self.stream.is_in_step

    @property
    def is_warm_in_replays(self) -> bool:
        """Even an empty cache counts, if `--prefix-match-unit` would have put tails in it."""
        lacks_earlier_tails = self.was_joined_late and could_cache_tails(self.stream.engine)
        return bool(self.is_warm) or lacks_earlier_tails

    @property
    def only_decodes(self) -> bool:
        return 2 * sum(request.decodes for request in self.requests) > len(self.requests)


# The servers of one model, each with its requests for that model.
_Pool = dict[_RecordedServer, list[Request]]


class WorkloadRecorder:
    """Takes each step of a run of real engines, and keeps the latest requests for `workloads`."""

    def __init__(self) -> None:
        self.window = RequestWindow()
        self._sample = 1
        self._servers: dict[StreamId, _RecordedServer] = {}
        self._first_kept_step = 0
        self._tail_reader = TailReader()
        self._digests: dict[int, TailDigests] = {}  # by the numbers of the window's requests
        # Of all requests that count, by model.
        self._requests: Counter[str | None] = Counter()
        self._prompt_tokens: Counter[str | None] = Counter()

    def add(self, update: StreamUpdate, stream: FollowedStream, step: Step) -> None:
        """Take an update that the stream has applied, and the update's step."""
        # A server that gets no request sends nothing, so all that shows is that it is in step.
        if step.engine is None and not isinstance(update, Synced):
            return
        server = self._servers.get(stream.id)
        if server is None:
            server = _RecordedServer(stream, CacheSizes(stream), step.number)
            self._servers[stream.id] = server
        if step.engine is None:
            return
        if isinstance(update, Batch):
            self._tail_reader.add(step.engine, update.batch)
        if step.finished:
            self.add_finished(step)
        if isinstance(update, Batch):
            self._add_batch(server, update, step)
        elif isinstance(update, Restarted):
            server.changes.append((step.number, Verb.RESTART))
        else:
            server.taken_up_at.append(step.number)
            if isinstance(update, Snapshot) and server.is_warm is None:
                server.was_joined_late = True
                server.is_warm = stream.cache.num_blocks() > 0 or not stream.follows_cache

    def add_departure(self, stream: FollowedStream, step: Step) -> None:
        """Take the step in which a stream has left the fleet."""
        self.add_finished(step)
        if server := self._servers.get(stream.id):
            server.changes.append((step.number, Verb.LEAVE))
            server.is_serving = False

    def add_finished(self, step: Step) -> None:
        """Keep a copy of each sampled request that the step has finished."""
        for request in step.finished:
            if request.counts and request.reads_cache and not request.decodes:
                self._requests[request.model] += 1
                self._prompt_tokens[request.model] += request.prompt_tokens
            digests = self._tail_reader.take(request)
            if request.is_in(self._sample):
                self.window.add(request.without_tokens())
                if digests is not None:
                    self._digests[request.number] = digests

    def needs_no_caches(self) -> bool:
        """Whether the engines' descriptions tell all that copies of their caches would."""
        engines = self._descriptions()
        is_hybrid = any(server.stream.engine.is_hybrid for server in self._servers.values())
        return bool(engines) and has_no_connector(engines) and not is_hybrid

    def needs_longer_window(self) -> bool:
        """Whether the window is too short for the largest scenario to settle."""
        return self.window.blocks * self._sample < blocks_to_settle(self._descriptions())

    def can_halve_sample(self) -> bool:
        """Whether a replay could make the caches half as large as they are for the sample."""
        engines = self._descriptions()
        mean_tokens = self._prompt_tokens.total() / max(1, self._requests.total())
        return bool(engines) and can_scale_down(engines, 2 * self._sample, mean_tokens)

    def halve_sample(self) -> int:
        """Keep half of the conversations. Returns of how many conversations one is now kept."""
        self._sample *= 2
        self.window.keep_sample(self._sample)
        numbers = self._digests.keys() & (request.number for request in self.window)
        self._digests = {number: self._digests[number] for number in numbers}
        return self._sample

    def drop_oldest_requests(self) -> None:
        """Make the window fit. What the dropped requests left in the caches is then unknown."""
        while self.window.is_full:
            request = self.window.drop_oldest()
            self._digests.pop(request.number, None)
            self._first_kept_step = max(self._first_kept_step, request.admitted_step)
            server = self._servers[request.stream]
            server.is_warm, server.may_have_been_empty = True, False

    def workloads(self, capacities: Capacities) -> list[Workload]:
        """One workload for each model, with the model that computed most first.

        Args:
            capacities: the sizes that the servers stated, by source and rank.

        Raises:
            UserError: no request counts, or one model's servers differ in their block size.
        """
        for server in self._servers.values():
            server.requests = []
            server.changes = [
                (step, verb)
                for step, verb in server.changes
                if step > self._first_kept_step or verb in (Verb.JOIN, Verb.LEAVE)
            ]
        for request in sorted(self.window, key=_order):
            self._servers[request.stream].requests.append(copy(request))
        known = [server for server in self._servers.values() if server.is_known_to_be_there]
        servers = [server for server in known if not server.only_decodes]
        workloads = []
        for model, pool in _pools(servers).items():
            workload = _workload_of(pool, capacities, self._digests)
            if workload.servers and workload.prompt_tokens:
                workload.model = model
                workload.servers.decode_servers = len(known) - len(servers)
                self._note_left_out(workload)
                workloads.append(workload)
        if not workloads:
            raise self._why_nothing_counts(servers)
        for workload in workloads:
            for request in workload.requests:
                request.drop_content()
        return sorted(workloads, key=_computed_tokens, reverse=True)

    def _note_left_out(self, workload: Workload) -> None:
        workload.sample = self._sample
        if self._sample > 1 or self._first_kept_step:
            model = workload.model
            workload.requests_left_out = max(0, self._requests[model] - workload.counted_requests())
            workload.tokens_left_out = max(0, self._prompt_tokens[model] - workload.prompt_tokens)

    def _descriptions(self) -> list[EngineDescription]:
        """Those of the engines that are serving. Empty unless all of them have sent one."""
        serving = (server for server in self._servers.values() if server.is_serving)
        descriptions = [server.stream.engine.description for server in serving]
        return list(filter(None, descriptions)) if all(descriptions) else []

    def _add_batch(self, server: _RecordedServer, update: Batch, step: Step) -> None:
        if server.is_warm is None:
            server.is_warm = server.was_joined_late = update.seq > 0
            server.may_have_been_empty = server.is_warm
        if step.started and not server.is_serving:  # a new pod is listed before it is ready
            server.is_serving = True
            server.changes.append((step.number, Verb.JOIN))
        if step.counts:
            for admission, _ in step.admissions:
                server.unstored_tokens += admission.unstored_prompt_tokens
        evicting_media = set()
        has_count = False
        for event in update.batch.events:
            if isinstance(event, BlockRemoved):
                if event.block_hashes and reported_health(event) is None:
                    evicting_media.add(event.medium or GPU)
                has_count |= event.cached is not None
            elif isinstance(event, AllBlocksCleared):
                reset = Verb.RESTART if server.sizes.has_an_empty_tier() else Verb.CLEAR
                server.changes.append((step.number, reset))
        server.has_evicted |= GPU in evicting_media
        if server.may_have_been_empty and has_count:
            stream = server.stream
            server.is_warm = server.has_evicted or not (
                stream.follows_cache and stream.cache.complete
            )
            server.may_have_been_empty = False
        for medium in evicting_media if server.stream.follows_cache else ():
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
        if any(server.only_decodes for server in self._servers.values()):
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


def _workload_of(
    pool: _Pool, capacities: Capacities, digests: Mapping[int, TailDigests]
) -> Workload:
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
    workload.warm_servers = frozenset(
        index for index, server in enumerate(pool) if server.is_warm_in_replays
    )
    workload.has_evicted = any(server.has_evicted for server in pool)
    _schedule(workload, list(pool))
    workload.prompt_tokens += sum(server.unstored_tokens for server in pool)
    workload.observed_hit_tokens = sum(request.hit_tokens or 0 for request in counted)
    times = [request.seen_at for request in counted]
    workload.seconds = max(times) - min(times)
    engines = {request.engine for request in counted if request.engine is not None}
    workload.servers = RealServers(
        [server.stream for server in pool],
        is_hybrid=any(engine.is_hybrid for engine in engines),
        lacks_prompt_lengths=not all(request.admission for request in counted),
        unplaced_requests=sum(request.counts and not request.is_rooted for request in all_requests),
    )
    _set_today(workload, workload.servers, pool, capacities)
    hit_units = [engine.layout.hit_unit for engine in engines if engine.layout]
    workload.hit_unit = min([workload.block_size, *hit_units])
    if unit := min(map(match_unit, engines), default=0):
        find_shared_tails(workload, unit, digests)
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
    held = []  # each made-up request, after the step since which its server has held the blocks
    for request, index in workload.add_held_blocks():
        starts = servers[request.server_index].taken_up_at
        held.append((starts[bisect_right(starts, request.admitted_step) - 1], index))
    held.sort(reverse=True)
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


def _set_today(workload: Workload, facts: RealServers, pool: _Pool, capacities: Capacities) -> None:
    stated = {server: capacities.get(server.stream.id[:2]) for server in pool}
    # A server that has said nothing of itself is taken to be like the busiest.
    busiest = max(pool, key=lambda server: len(pool[server]))
    sized = [server if stated[server] or server.has_spoken else busiest for server in pool]
    blocks = tuple(server.sizes.blocks(stated[server], pool[server]) for server in sized)
    tiers = tuple(server.sizes.offload_blocks(stated[server], pool[server]) for server in sized)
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
    if not all(stated[server] or server.stream.engine.description for server in sized):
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
