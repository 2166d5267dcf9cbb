"""What is known of one request. `explain --json` prints these structs."""

import math
from collections.abc import Iterator, Sequence

import msgspec

from ..._requests.request import Request, RequestFacts
from ..._requests.token_text import as_token_ids
from ...schema import Admission
from ..diagnosis.alignment import Edit
from ..diagnosis.findings import Cause, Finding
from ..diagnosis.places import Detokenize, place_of

_CONTEXT_TOKENS = 24
_MAX_CHANGED_TOKENS = 48


class Diff(msgspec.Struct):
    """The text around the first difference. Each part is cut to a few dozen tokens."""

    before: str
    earlier: str
    this: str
    after: str


class Fault(msgspec.Struct, kw_only=True):
    """One thing that kept a request from a longer hit.

    Attributes:
        token: the index of the first token that differs, or 0 if none does.
        reason: such as `edited` or `salt`.
        kind: which fault it is.
        matched_tokens: how many tokens match again after it.
        lost_tokens: how many fewer tokens would have been computed without it.
        fix: what usually mends it.
        edit: for `edited`, what the request did to the earlier one: `replaced`, `inserted` or
            `removed`.
        group: for `not_retained`, the index of the KV cache group.
        where: with a tokenizer, the message or the tool that it is in.
        diff: only with a tokenizer, and only if a token differs.
    """

    token: int
    reason: str
    kind: str
    matched_tokens: int
    lost_tokens: int
    fix: str
    edit: str | None = None
    group: int | None = None
    where: str | None = None
    diff: Diff | None = None


class Divergence(Fault, kw_only=True):
    """A request's first fault. Its `matched_tokens` and `lost_tokens` include the further ones'.

    Attributes:
        request_id: the earlier request that it follows or is most like, on any server.
        source: that one's server.
        rank: its data-parallel rank.
        further: the faults behind the first. Each gains only once those before it are mended.
    """

    request_id: str
    source: str
    rank: int
    further: list[Fault]


def divergence_of(finding: Finding, detokenize: Detokenize | None) -> Divergence:
    """What `explain` says of a finding. It has no text of a prompt without `detokenize`."""
    earlier = finding.earlier
    first, *further = (_fault(finding, cause, detokenize) for cause in finding.causes)
    if first.reason not in ("edited", "reordered"):
        first.token = finding.token or 0
    first.matched_tokens += sum(each.matched_tokens for each in further)
    first.lost_tokens = finding.lost_tokens
    source, rank, _ = earlier.stream
    fields = msgspec.structs.asdict(first)
    return Divergence(
        **fields, request_id=earlier.request_id, source=source, rank=rank, further=further
    )


def _fault(finding: Finding, cause: Cause, detokenize: Detokenize | None) -> Fault:
    edit = cause.edit
    fault = Fault(
        token=edit.start if edit else 0,
        reason=cause.reason,
        kind=cause.kind,
        matched_tokens=cause.matched_tokens,
        lost_tokens=cause.lost_tokens,
        fix=cause.fix,
        edit=cause.change,
        group=cause.unretained.group if cause.unretained else None,
    )
    if detokenize is None:
        return fault
    if edit is not None:
        fault.where = place_of(finding.request, edit.start, detokenize)
    if cause.kind == "media" or edit is None:
        token = finding.token if cause is finding.causes[0] else None
        end = (token or 0) + _MAX_CHANGED_TOKENS
        edit = None if token is None else Edit(token, end, token, end, 0)
    if edit is not None:
        parts = _around(edit, finding)
        fault.diff = Diff(*(detokenize(as_token_ids(part)) if part else "" for part in parts))
    return fault


def _around(edit: Edit, finding: Finding) -> tuple[str, str, str, str]:
    prompt, earlier = finding.request, finding.earlier
    this = prompt.text[edit.start : edit.end]
    that = "".join([earlier.text, *earlier.later_text])[edit.earlier_start : edit.earlier_end]
    before = prompt.text[max(prompt.hidden, edit.start - _CONTEXT_TOKENS) : edit.start]
    is_whole = max(len(this), len(that)) <= _MAX_CHANGED_TOKENS
    after = prompt.text[edit.end : edit.end + min(edit.matched, _CONTEXT_TOKENS)] * is_whole
    return before, that[:_MAX_CHANGED_TOKENS], this[:_MAX_CHANGED_TOKENS], after


class Phase(msgspec.Struct):
    """A stretch of one engine request's time, by that engine's clock."""

    what: str  # queue, transfer, prefill or decode
    request_id: str
    source: str
    rank: int
    time: float
    seconds: float


class CallTime(msgspec.Struct):
    """From the first arrival at any server until the last end.

    Attributes:
        start: that arrival.
        total_seconds: until the last of its requests ended.
        between_seconds: the part in which no engine had the request, such as a proxy's.
        phases: in the order of their start.
        spans_servers: the times come from more than one machine's clock.
        skew_seconds: by how much at least those clocks disagree, if a transfer seems to end
            before the blocks were computed.
    """

    start: float
    total_seconds: float
    between_seconds: float
    phases: list[Phase]
    spans_servers: bool
    skew_seconds: float | None


def call_time(requests: Sequence[Request]) -> CallTime | None:
    """None unless every engine has said when its request arrived, and they are of one call."""
    by_leg = [list(_phases(request)) for request in requests]
    if not all(by_leg) or len({(each.server, each.request_id) for each in requests}) < len(
        requests
    ):
        return None
    phases = sorted((phase for each in by_leg for phase in each), key=lambda phase: phase.time)
    start = phases[0].time
    covered_until = start
    between = 0.0
    for phase in phases:
        between += max(0.0, phase.time - covered_until)
        covered_until = max(covered_until, phase.time + phase.seconds)
    spans_servers = len({phase.source for phase in phases}) > 1
    return CallTime(start, covered_until - start, between, phases, spans_servers, _skew(phases))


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
    computed_at = [
        phase.time + phase.seconds
        for phase in phases
        if phase.what == "prefill" and phase.source != transfer.source
    ]
    early = min(computed_at, default=-math.inf) - (transfer.time + transfer.seconds)
    return early if early > 0 else None


class Step(msgspec.Struct):
    """Consecutive blocks that a request came by in the same way."""

    time: float
    what: str  # reused, loaded, computed, recomputed, in_place or unlabelled
    blocks: int
    tokens: int
    cause: str | None = None
    held_by: str | None = None
    evicted_seconds: float | None = None
    load_seconds: float | None = None
    own_blocks: bool = False  # the request had these blocks before, and lost them
    inferred: bool = False  # a hit that was not reported, known from the first store's parent


class Hit(msgspec.Struct):
    """What the request did not have to compute when it was first admitted."""

    blocks: int | None
    tokens: int | None
    ended_by: str | None = None  # the cause of its first NEW block
    held_by: str | None = None
    evicted_seconds: float | None = None
    handed_over_tokens: int = 0  # the part that its call's prefill server supplied


class Overlap(msgspec.Struct):
    """An earlier request, and the length of the prefix that it shares."""

    request_id: str
    blocks: int
    tokens: int
    source: str
    rank: int
    time: float


class EngineRequest(msgspec.Struct):
    """One request on one engine. A client's call can make several."""

    request_id: str
    source: str
    rank: int
    topic: str
    hit: Hit
    timeline: list[Step]
    overlaps: list[Overlap]
    # None if its miss was new content, or an eviction or the routing explains it. But if
    # `undiagnosed` gives a reason, it is not known.
    divergence: Divergence | None
    undiagnosed: str | None
    admission: Admission | None  # its first, without the hashes
    facts: RequestFacts


class RecordedRequest(msgspec.Struct, tag_field="kind", tag="recording"):
    """All that a recording or a log says of the id that the user gave."""

    request_id: str
    requests: list[EngineRequest]
    incomplete: list[str]
    time: CallTime | None = None
    read_as: list[str] = []  # for a log, whose hits are those of an unlimited cache


class Related(msgspec.Struct):
    """Another request in a trace.

    `blocks` and `tokens` measure the prefix that it shares with the explained request, and the
    fractions are shares of the explained request. The other fields are its own.
    """

    request_id: str
    blocks: int
    tokens: int
    block_fraction: float
    token_fraction: float
    position: int
    timestamp: float | None
    input_length: int
    chat_id: str | None
    turn: int | None


class TracedRequest(msgspec.Struct, tag_field="kind", tag="trace"):
    """The explained request's own row, and the requests that are related to it."""

    request_id: str
    position: int
    timestamp: float | None
    blocks: int
    input_length: int
    output_length: int | None
    chat_id: str | None
    parent_chat_id: str | None
    turn: int | None
    type: str | None
    overlaps: list[Related]
    neighbors: list[Related]
    parent: Related | None
    notes: list[str]
    read_as: list[str]  # the form and block size that the files were taken to have
