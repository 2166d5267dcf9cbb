"""A recording as a workload, with the setup that served it and the hits that it got there."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from ..._cache.copies import GPU, tier_key
from ..._errors import UserError
from ..._recording.excerpt import Item
from ..._recording.records import Capacity
from ...schema import AllBlocksCleared, BlockRemoved, BlockStored
from ...updates import Batch, Gap, Restarted, Snapshot, StreamId, Trouble
from ..accounting.accountant import Accountant
from ..accounting.bounded import clip
from ..accounting.entries import Entry
from ..accounting.hashing_check import hashing_warnings
from ..accounting.stream_account import StreamAccount
from ..accounting.summary import REPORT_HITS, missing_work
from .recorded_requests import Life, RecordedRequests
from .recorded_sizes import SizeWatch
from .setups import RECORDED, UNLIMITED, Setup
from .workload import Action, Workload

_HISTORY = 10_000  # a plan does not ask when a block was evicted
_MAX_UNPLACED_SHARE = 0.05


@dataclass
class _Server:
    number: int
    account: StreamAccount
    sizes: SizeWatch
    block_size: int = 0
    batches: int = 0
    taken_up_at: int | None = None  # its batches before the last gap or snapshot
    lost_batches: bool = False  # after its first
    reports_reuse: bool = False
    unlabelled: bool = False
    lives: list[Life] = field(default_factory=list)

    def lacks_reuse_reports(self) -> bool:
        hidden_hits = (life.is_inferred and not life.may_be_older for life in self.lives)
        return not self.reports_reuse or any(hidden_hits)


class WorkloadBuilder:
    """Takes a recording's items in order. `finish` then gives the workload."""

    def __init__(self) -> None:
        self._workload = Workload()
        self._accountant = Accountant(_HISTORY)
        self._requests = RecordedRequests(self._workload)
        self._servers: dict[StreamId, _Server] = {}
        self._batch = 0
        self._has_departures = False

    def add(self, item: Item) -> None:
        """Take the next update. A batch that does not count only warms the caches."""
        update = item.update
        if isinstance(update, Snapshot) and update.carried and update.seq >= 0:
            # It does not say which block follows which, so hits have to show that.
            update = Gap(update.stream, None, "earlier files of the recording were not read")
        entries = self._accountant.apply(update)
        server = None if isinstance(update, Trouble) else self._server(update.stream)
        if server is None:
            return
        self._batch += 1
        if isinstance(update, Batch):
            server.batches += 1
            self._note_removals(server, update)
            # An admission's first store may be in a group that is not the counted one.
            admissions = {entry.request_id: entry.admission for entry in entries if entry.admission}
            for entry in entries:
                if entry.counted:
                    entry.admission = admissions.pop(entry.request_id, None)
                    self._add_entry(server, entry, item.counts)
        elif isinstance(update, Snapshot):
            server.taken_up_at = server.batches
            self._add_snapshot(server, update)
        elif isinstance(update, Restarted):
            self._requests.add_reset(Action.RESTART, server.number, self._batch)
        elif isinstance(update, Gap):
            server.taken_up_at = server.batches
            server.lost_batches |= server.batches > 0
            self._has_departures |= update.left

    def finish(
        self, capacities: Mapping[tuple[str, int], Capacity], flaws: Iterable[str] = ()
    ) -> Workload:
        """The workload. `capacities` are by source and rank, and `flaws` are the recording's.

        Raises:
            UserError: no request counts, or the servers' block sizes differ.
        """
        workload = self._workload
        servers = list(self._servers.values())
        workload.warnings = [*flaws, *missing_work(self._accountant)]
        for life in self._requests.lives:
            if life.request.is_routed:
                servers[life.request.server].lives.append(life)
        unplaced = sum(map(_leave_out_partial_requests, servers))
        counted = [life for life in self._requests.lives if life.request.counts]
        if not counted:
            raise UserError(self._why_nothing_counts(unplaced))
        size = workload.block_size = _common_block_size(servers)
        workload.steps = self._requests.steps()
        workload.prompt_tokens = sum(life.prompt_tokens(size) for life in counted)
        if not workload.prompt_tokens:
            raise UserError("none of the recording's requests reads the cache")
        workload.observed_hit_tokens = sum(life.hit_tokens(size) for life in counted)
        times = [life.time for life in counted]
        workload.seconds = max(times) - min(times)
        stated = [capacities.get(server.account.stream[:2]) for server in servers]
        self._set_today(servers, stated)
        if not all(life.admission for life in counted):
            workload.read_as.append("prompt lengths unknown, so only their full blocks count")
        workload.warnings += self._warnings(servers)
        workload.warnings += hashing_warnings(list(self._accountant.accounts.values()))
        workload.obstacles += _obstacles(servers)
        if unplaced:
            is_minor = unplaced <= _MAX_UNPLACED_SHARE * len(counted)
            (workload.warnings if is_minor else workload.obstacles).append(
                f"{unplaced:,} requests are left out, because their hits were not reported and "
                "the recording does not show the blocks that they hit"
            )
        return workload

    def _server(self, stream: StreamId) -> _Server | None:
        if stream not in self._servers:
            stream = StreamId(clip(stream.source), stream.rank, clip(stream.topic))
            account = self._accountant.accounts.get(stream)
            if account is None:
                return None
            server = _Server(len(self._servers), account, SizeWatch(account))
            self._servers.setdefault(stream, server)
        return self._servers[stream]

    def _note_removals(self, server: _Server, update: Batch) -> None:
        media = set()
        for event in update.batch.events:
            if isinstance(event, AllBlocksCleared):
                self._requests.add_reset(Action.CLEAR, server.number, self._batch)
            elif isinstance(event, BlockRemoved) and event.block_hashes:
                media.add(event.medium or GPU)
        for medium in media:
            server.sizes.note_evictions(medium, self._batch)

    def _add_entry(self, server: _Server, entry: Entry, counts: bool) -> None:
        if entry.origin == "unlabelled" or not entry.request_id:
            server.unlabelled = True
            return
        server.block_size = max(server.block_size, entry.block_size)
        if entry.origin == "in_place" or not 0 < entry.block_size == server.block_size:
            return  # a hybrid model's entry for a part of a block
        server.reports_reuse |= entry.origin == "reused"
        server.reports_reuse |= bool(entry.admission and entry.admission.hit_tokens is not None)
        server.sizes.has_loaded |= entry.origin == "loaded"
        if entry.unseen and not server.lost_batches:
            self._requests.add_held(entry.parent, entry.hashes, server.number, None)
        life = self._requests.add(entry, entry.request_id, server.number, self._batch, counts)
        if life.admitted == self._batch and server.taken_up_at is not None and not life.admission:
            # A running request stores a block within as many steps as a block has tokens.
            life.may_be_older = server.batches - server.taken_up_at <= server.block_size

    def _add_snapshot(self, server: _Server, snapshot: Snapshot) -> None:
        counted = server.account.counted_group
        place = (counted.medium, counted.group) if counted else None
        for batch in snapshot.batches:
            for event in batch.events:
                if isinstance(event, BlockStored) and tier_key(event)[:2] == place:
                    parent = event.parent_block_hash
                    self._requests.add_held(parent, event.block_hashes, server.number, self._batch)

    def _set_today(self, servers: list[_Server], stated: list[Capacity | None]) -> None:
        workload = self._workload
        pairs = list(zip(servers, stated, strict=True))
        blocks = tuple(server.sizes.blocks(capacity, server.lives) for server, capacity in pairs)
        tiers = tuple(server.sizes.offload_blocks(capacity) for server, capacity in pairs)
        workload.today = Setup(blocks, tiers, RECORDED)
        token_bytes = {
            capacity.memory_bytes / (capacity.blocks * workload.block_size)
            for capacity in stated
            if capacity and capacity.blocks and capacity.memory_bytes
        }
        workload.bytes_per_token = min(token_bytes, default=None)
        if all(stated):
            source = "from /metrics"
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
        if len(set(blocks)) > 1 or len(set(tiers)) > 1:
            workload.read_as.append("the servers' sizes differ, and their mean is shown")

    def _warnings(self, servers: list[_Server]) -> Iterable[str]:
        for server in servers:
            stream = server.account.stream
            if server.unlabelled:
                yield f"{stream} sent stores with no origin, which were left out"
            if server.lives and server.lacks_reuse_reports():
                yield (
                    f"{stream} lacks reuse reports, or had no hit. Its hits were inferred from its "
                    f"stores, which misses any request that stored no block. {REPORT_HITS}"
                )
        if self._has_departures:
            yield (
                "servers left the fleet during the recording, and each is replayed as if it had "
                "been there throughout. Choose a steady part with --since and --until"
            )
        if any(not life.request.is_routed for life in self._requests.lives):
            yield (
                "the caches were in use before the recording shows them, so at first a larger "
                "cache would hold more than is simulated. `--since +10m` skips a warm-up"
            )

    def _why_nothing_counts(self, unplaced: int) -> str:
        if unplaced:
            return f"the recording does not show how any prompt starts. {REPORT_HITS}"
        times = [life.time for life in self._requests.lives if life.request.is_routed]
        if times:
            first = datetime.fromtimestamp(min(times), UTC)
            return (
                f"none of the recording's {len(times):,} requests began within the part that "
                "counts, which by default is from its start. To count what the engines replayed "
                f"too, give --since {first:%Y-%m-%dT%H:%M:%S}"
            )
        if any(server.unlabelled for server in self._servers.values()):
            return "the recording's stores name no requests. Is the plugin active in the engines?"
        cause = f": {self._workload.warnings[0]!r}" if self._workload.warnings else ""
        return f"the recording holds no requests{cause}"


def _leave_out_partial_requests(server: _Server) -> int:
    """Stop counting requests whose start is not shown. Returns how many of them were new."""
    is_inferring = server.lacks_reuse_reports()
    unplaced = 0
    for life in server.lives:
        if life.is_inferred and not is_inferring:  # it was admitted before the stream shows it
            life.request.counts = False
        elif not life.is_placed:
            unplaced += life.request.counts
            life.request.counts = False
    return unplaced


def _common_block_size(servers: list[_Server]) -> int:
    sizes = sorted({server.block_size for server in servers} - {0})
    if len(sizes) > 1:
        raise UserError(
            f"the servers have blocks of {sizes[0]} and {sizes[-1]} tokens, so they cannot share "
            "a cache. Record and plan for each kind apart"
        )
    return sizes[0]


def _obstacles(servers: list[_Server]) -> Iterable[str]:
    for server in servers:
        groups = [tier for tier in server.account.tiers.values() if tier.labelled]
        if len(groups) > 1 or any(group.sparse for group in groups):
            yield (
                f"{server.account.stream} serves a hybrid or sliding-window model, and the replay "
                "models only one group of full attention"
            )
            return
