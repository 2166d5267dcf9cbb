"""`explain`: all that a run shows of one request.

The run is read twice: once for the request, and once for the requests that are like it.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from operator import eq
from typing import NamedTuple

import msgspec

from .._requests.blocks import common_length
from .._requests.bounded import plausible_time
from .._requests.request import Request
from .._requests.request_ids import CUT_SHORT, IdMatcher
from .._requests.run import Needs, Run, Span, Step
from ..schema import BlockHash
from .diagnosis.diagnoser import Diagnoser
from .diagnosis.findings import Finding

MAX_MATCHES = 64
MAX_REQUEST_BLOCKS = 2_000_000
_NO_PARENT = ("None", "-1", "")  # how a `parent_chat_id` reads as text if the chat has no parent


class Shared(NamedTuple):
    """Another request, and the prefix that it shares. The longest and latest sorts last."""

    blocks: int
    order: int
    request: Request


class Explained:
    """One request, with its blocks, its diagnosis and the other requests that bear on it.

    Args:
        request: the request.
        top_k: how many of the earlier requests with the longest common prefix to keep.
        window: how many neighbours in the input to keep on each side.

    Attributes:
        spans: how the request came by its blocks.
        finding: what in the prompt kept the request from a longer hit, if anything did.
        neighbors: the requests before and after it in the input.
        parent_id: in a trace, the id of the request's parent chat.
        parent: the parent chat's last row before the request, or else its first row afterwards.
        namesakes: how many other requests have the same id.
    """

    def __init__(self, request: Request, top_k: int, window: int) -> None:
        self.request = request
        self.spans: list[Span] = []
        self.finding: Finding | None = None
        self.neighbors: list[Shared] = []
        parent_id = str(request.row and request.row.parent_chat_id)
        self.parent_id = None if parent_id in _NO_PARENT else parent_id
        self.parent: Shared | None = None
        self.namesakes = 0
        self._top_k = top_k
        self._window = window
        self._best: list[Shared] = []  # a heap, with the shortest prefix first

    @property
    def overlaps(self) -> list[Shared]:
        """The earlier requests with the longest common prefix, longest first."""
        return sorted(self._best, reverse=True)

    @cached_property
    def _block_ids(self) -> list[BlockHash]:
        return self.request.block_ids()

    def compare_with(self, other: Request) -> None:
        """Take the run's next request, in the second reading."""
        distance = other.order - self.request.order
        if not distance:
            return
        if other.request_id == self.request.request_id:
            self.namesakes += 1
        shared = Shared(self._common_blocks(other), other.order, other)
        if distance < 0 and shared.blocks:
            push = heapq.heappush if len(self._best) < self._top_k else heapq.heappushpop
            push(self._best, shared)
        if abs(distance) <= self._window:
            self.neighbors.append(shared)
        is_parent = other.row is not None and str(other.row.chat_id) == self.parent_id
        if is_parent and (distance < 0 or self.parent is None):
            self.parent = shared

    def _common_blocks(self, other: Request) -> int:
        ours = self._block_ids
        if other.scope != self.request.scope or not other.could_share_with(self.request):
            return 0
        if other.row is not None:  # a row's id need not stand for all blocks before it
            return common_length(ours, other.block_ids())
        if not ours or other.chain.at(1) != ours[0]:
            return 0
        # The last equal hash tells, since made-up hashes may stand in for earlier ones.
        depths = range(1, len(ours) + 1)
        return max(compress(depths, map(eq, ours, other.block_ids())))


@dataclass
class Explanation:
    """The requests that an id names.

    Attributes:
        requests: those requests. Empty if the run has none.
        last_request: if there is none, the last row of a trace.
        is_cut: more requests or blocks match than are kept.
        has_cut_id: the engine cut the id short, so other ids that start alike match too.
    """

    requests: list[Explained] = field(default_factory=list)
    last_request: Request | None = None
    is_cut: bool = False
    has_cut_id: bool = False


def find_request(run: Run, request_id: str, *, top_k: int, window: int) -> Explanation:
    """The first reading: find the requests whose ids are closest to `request_id`."""
    if not run.has_prompts:  # a row with only hash ids has nothing to show but its relatives
        request = None
        for request in run.requests(Needs(hits=False)):
            if request.request_id == request_id:
                return Explanation([Explained(request, top_k, window)])
        return Explanation(last_request=request)
    search = _RequestSearch(request_id, top_k, window)
    diagnoser = Diagnoser(run, on_finding=search.add_finding)
    for step in run.read(Needs(spans=True, chains=True, tokens=True)):
        search.add(step)
        diagnoser.add(step)
    diagnoser.finish()
    return search.explanation()


def find_relatives(run: Run, explanation: Explanation) -> None:
    """The second reading: show every request of the run to the explained requests."""
    for other in run.requests(Needs(hits=run.has_prompts, chains=True)):
        for explained in explanation.requests:
            explained.compare_with(other)


class _RequestSearch:
    """Keeps the requests whose ids match best so far, with their spans and findings."""

    def __init__(self, request_id: str, top_k: int, window: int) -> None:
        self._matcher = IdMatcher(request_id)
        self._top_k = top_k
        self._window = window
        self._start_over(CUT_SHORT)

    def add(self, step: Step) -> None:
        for request in step.started:
            distance = self._matcher.distance(request.request_id) if step.counts else None
            if distance is None or distance > self._distance:
                continue
            if distance < self._distance:
                self._start_over(distance)
            self._matches += 1
            if self._matches <= MAX_MATCHES:
                self._found[request] = Explained(request, self._top_k, self._window)
        if not self._found:
            return
        for span in step.spans:
            if span.counted and span.request in self._found:
                self._blocks += len(span.hashes)
                if self._blocks <= MAX_REQUEST_BLOCKS:
                    self._found[span.request].spans.append(span)

    def add_finding(self, finding: Finding) -> None:
        if finding.request in self._found:
            self._found[finding.request].finding = finding

    def explanation(self) -> Explanation:
        return Explanation(
            list(self._found.values()),
            is_cut=self._matches > MAX_MATCHES or self._blocks > MAX_REQUEST_BLOCKS,
            has_cut_id=self._distance == CUT_SHORT,
        )

    def _start_over(self, distance: int) -> None:
        self._distance = distance
        self._found: dict[Request, Explained] = {}
        self._matches = 0
        self._blocks = 0


class Hit(msgspec.Struct):
    """What a request did not have to compute when it was first admitted.

    Attributes:
        blocks: the blocks of the hit.
        tokens: the tokens of the hit.
        ended_by: the cause of the first block that the request computed.
        held_by: the other tier or server that had that block.
        evicted_seconds: how long before that block had been evicted.
        handed_over_tokens: the part of the hit that the call's prefill server supplied.
    """

    blocks: int | None
    tokens: int | None
    ended_by: str | None = None
    held_by: str | None = None
    evicted_seconds: float | None = None
    handed_over_tokens: int = 0


def hit_of(explained: Explained) -> Hit:
    """The request's hit, and why the hit was no longer."""
    request = explained.request
    tokens = request.hit_tokens
    hit = Hit(tokens and math.ceil(tokens / (request.block_size or tokens)), tokens)
    if request.decodes:
        hit.handed_over_tokens = request.loaded_tokens
    own_spans = (span for span in explained.spans if span.origin not in ("reused", "loaded"))
    if first := next(own_spans, None):
        hit.ended_by = first.cause
        hit.held_by = first.held_by
        hit.evicted_seconds = first.evicted_seconds
    return hit


class TimelineRow(msgspec.Struct):
    """Consecutive blocks that a request came by in the same way.

    Attributes:
        time: when the request came by the first block.
        what: reused, loaded, computed, recomputed, in_place or unlabelled.
        blocks: the number of blocks.
        tokens: the number of tokens.
        cause: why the blocks were computed.
        held_by: the other tier or server that had the blocks.
        evicted_seconds: how long before the blocks had been evicted.
        load_seconds: how long the load took.
        own_blocks: the request had these blocks before, and lost them.
        inferred: the hit was not reported, and is known from the first store's parent.
    """

    time: float
    what: str
    blocks: int
    tokens: int
    cause: str | None = None
    held_by: str | None = None
    evicted_seconds: float | None = None
    load_seconds: float | None = None
    own_blocks: bool = False
    inferred: bool = False


def timeline_of(explained: Explained) -> list[TimelineRow]:
    """The request's spans, with neighbours of the same kind joined."""
    request = explained.request
    rows: list[TimelineRow] = []
    reached = 0  # the tokens of the full blocks that the request has had
    for span in explained.spans:
        if not rows and request.is_guessed and request.is_rooted and span.start:
            reached = span.start
            blocks = reached // request.block_size
            rows.append(TimelineRow(span.time, "reused", blocks, reached, inferred=True))
        what = span.origin
        if what == "new":
            what = "recomputed" if span.recomputed else "computed"
        row = TimelineRow(span.time, what, span.blocks, span.tokens, span.cause, span.held_by)
        row.evicted_seconds = span.evicted_seconds
        row.load_seconds = plausible_time(span.load_seconds)
        if span.start is not None and what != "in_place":
            row.own_blocks = span.start < reached and span.tokens > 0
            # A hit may end inside a block.
            blocks = span.tokens // span.block_size if what == "reused" else span.blocks
            reached = max(reached, span.start + blocks * span.block_size)
        if rows and _kind_of(rows[-1]) == _kind_of(row):
            rows[-1].blocks += row.blocks
            rows[-1].tokens += row.tokens
        else:
            rows.append(row)
    return rows


def _kind_of(row: TimelineRow) -> tuple[object, ...]:
    return row.what, row.cause, row.held_by, row.load_seconds, row.own_blocks, row.inferred


class Phase(msgspec.Struct):
    """A stretch of one request's time, by its engine's clock."""

    what: str  # queue, transfer, prefill or decode
    request_id: str
    source: str
    rank: int
    time: float
    seconds: float


class CallTime(msgspec.Struct):
    """A call's time, from its first arrival at any server until its last end.

    Attributes:
        start: the first arrival.
        total_seconds: until the last request of the call ended.
        between_seconds: the time in which no engine had the call, such as a proxy's.
        phases: in the order of their start.
        spans_servers: the times come from more than one machine's clock.
        skew_seconds: by how much at least those clocks disagree, if a transfer seems to end before
            its blocks were computed.
    """

    start: float
    total_seconds: float
    between_seconds: float
    phases: list[Phase]
    spans_servers: bool
    skew_seconds: float | None


def call_time(requests: Sequence[Request]) -> CallTime | None:
    """None unless every engine has said when its request arrived, and all belong to one call."""
    by_request = [list(_phases(request)) for request in requests]
    distinct_requests = {(request.server, request.request_id) for request in requests}
    if not all(by_request) or len(distinct_requests) < len(requests):
        return None
    phases = sorted((phase for own in by_request for phase in own), key=lambda phase: phase.time)
    start = covered_until = phases[0].time
    between_seconds = 0.0
    for phase in phases:
        between_seconds += max(0.0, phase.time - covered_until)
        covered_until = max(covered_until, phase.time + phase.seconds)
    spans_servers = len({phase.source for phase in phases}) > 1
    total_seconds = covered_until - start
    return CallTime(start, total_seconds, between_seconds, phases, spans_servers, _skew(phases))


def _phases(request: Request) -> Iterator[Phase]:
    time = request.arrived_at
    if time is None or request.admitted_at is None:
        return
    ends = {"queue": request.admitted_at}
    if request.load_seconds is not None:
        ends["transfer"] = request.admitted_at + request.load_seconds
    ends["prefill"] = request.first_token_at or request.ended_at or request.admitted_at
    if request.output_tokens != 1 and (request.ended_at or 0) > ends["prefill"]:
        ends["decode"] = request.ended_at or 0
    for what, end in ends.items():
        seconds = max(0.0, end - time)
        yield Phase(what, request.request_id, *request.stream[:2], time, seconds)
        time += seconds


def _skew(phases: Sequence[Phase]) -> float | None:
    transfers = [phase for phase in phases if phase.what == "transfer"]
    if not transfers:
        return None
    transfer = transfers[-1]
    prefill_ends = [
        phase.time + phase.seconds
        for phase in phases
        if phase.what == "prefill" and phase.source != transfer.source
    ]
    too_early = min(prefill_ends, default=-math.inf) - (transfer.time + transfer.seconds)
    return too_early if too_early > 0 else None
