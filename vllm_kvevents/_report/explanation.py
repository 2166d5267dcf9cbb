"""What is known of one request, in words. `explain --json` prints these structs."""

import msgspec

from .._analysis.diagnosis.findings import Cause, Finding
from .._analysis.diagnosis.places import Detokenize, Diff, diff_at, place_of
from .._analysis.explain import (
    MAX_MATCHES,
    MAX_REQUEST_BLOCKS,
    CallTime,
    Explained,
    Explanation,
    Hit,
    Shared,
    TimelineRow,
    call_time,
    hit_of,
    timeline_of,
)
from .._requests.request import Request, RequestFacts
from .._requests.run import Run
from ..schema import Admission
from .breaks import fix_of, where_of
from .summary import incomplete, unknown_past

_MAX_ID_CHARS = 200


class Fault(msgspec.Struct, kw_only=True):
    """One thing that kept a request from a longer hit.

    Attributes:
        token: the position of the first token that differs, or 0 if none does.
        reason: such as `edited` or `salt`.
        kind: the kind of break.
        matched_tokens: how many tokens match again afterwards.
        lost_tokens: how many fewer tokens would have been computed without the fault.
        fix: what usually helps.
        edit: for `edited`, what the request did to the earlier request: `replaced`, `inserted` or
            `removed`.
        group: for `not_retained`, the index of the KV cache group.
        where: with a tokenizer, the message or the tool that the fault is in.
        diff: with a tokenizer, the text around a token that differs.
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
    """A request's first fault. `matched_tokens` and `lost_tokens` include the further faults.

    Attributes:
        request_id: the earlier request that this request follows or is most like, on any server.
        source: the earlier request's server.
        rank: the earlier request's data-parallel rank.
        further: the faults behind the first. Each gains only once the faults before it are fixed.
    """

    request_id: str
    source: str
    rank: int
    further: list[Fault]


class Overlap(msgspec.Struct):
    """An earlier request, and the length of the prefix that it shares."""

    request_id: str
    blocks: int
    tokens: int
    source: str
    rank: int
    time: float


class EngineRequest(msgspec.Struct):
    """One request on one engine. A client's call can make several.

    Attributes:
        hit: what the request reused or loaded at its start.
        timeline: what the request reused, loaded and computed, in order.
        overlaps: earlier requests on any server that share a prefix, the longest prefix first.
        facts: the request's lengths, times, session and tag.
        divergence: None if the miss was new content, or if an eviction or the routing explains it.
        undiagnosed: why the divergence is not known, if it is not.
        admission: the first admission, without its hashes.
    """

    request_id: str
    source: str
    rank: int
    topic: str
    hit: Hit
    timeline: list[TimelineRow]
    overlaps: list[Overlap]
    divergence: Divergence | None
    undiagnosed: str | None
    admission: Admission | None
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

    `blocks` and `tokens` measure the prefix that the other request shares with the explained
    request, and the fractions are shares of the explained request. The other fields are its own.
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
    read_as: list[str]  # the form and the block size that the files were taken to have


def not_found(run: Run, request_id: str, explanation: Explanation) -> str:
    """The error for an id that names no request of the run."""
    if run.has_caches:
        reasons = flaws_of(run)
        return (
            f"no admission in {run.name} names the request {request_id!r}. Was it served while "
            "this was recorded, by an engine with the plugin?"
            + (f" The recording is incomplete: {reasons[0]!r}" if reasons else "")
        )
    last = explanation.last_request
    if run.has_tokens:
        hint = "A row with no id is named by its position, from 0"
    elif last is None:
        return f"{run.name} holds no requests"
    elif last.row is not None and last.row.request_id is None:
        hint = f"With no request_id field, ids are positions: 0 to {last.number}"
    else:
        hint = f"The last id is {last.request_id[:_MAX_ID_CHARS]!r}"
    return f"{run.name} has no request {request_id!r}. {hint}"


def flaws_of(run: Run) -> list[str]:
    """What qualifies any explanation from a run. Call this after the first reading."""
    return [*incomplete(run), *unknown_past(run)]


def explanation_of(
    run: Run,
    request_id: str,
    explanation: Explanation,
    flaws: list[str],
    detokenize: Detokenize | None,
) -> RecordedRequest | TracedRequest:
    """The explanation in words. It has text from prompts only if `detokenize` is given."""
    if not run.has_prompts:
        return _traced_request(explanation.requests[0], run)
    requests = [explained.request for explained in explanation.requests]
    flaws = list(flaws)
    if explanation.is_cut:
        flaws.append(
            f"only the first {MAX_MATCHES} matching requests and {MAX_REQUEST_BLOCKS:,} blocks "
            "are shown. Give the engine's own id"
        )
    if explanation.has_cut_id:
        flaws.append("the engine cut the id short, so others that start alike match too")
    for request in requests:
        if not request.is_rooted:
            flaws.append(f"{request.request_id}: the start of its prefix is not known")
    return RecordedRequest(
        request_id,
        [_engine_request(explained, run, detokenize) for explained in explanation.requests],
        flaws,
        call_time(requests) if run.has_caches else None,
        run.read_as,
    )


def divergence_of(finding: Finding, detokenize: Detokenize | None) -> Divergence:
    """What `explain` says of a finding."""
    first, *further = (_fault(finding, cause, detokenize) for cause in finding.causes)
    if first.reason not in ("edited", "reordered"):
        first.token = finding.token or 0
    first.matched_tokens += sum(fault.matched_tokens for fault in further)
    first.lost_tokens = finding.lost_tokens
    source, rank, _ = finding.earlier.stream
    return Divergence(
        **msgspec.structs.asdict(first),
        request_id=finding.earlier.request_id,
        source=source,
        rank=rank,
        further=further,
    )


def _fault(finding: Finding, cause: Cause, detokenize: Detokenize | None) -> Fault:
    fault = Fault(
        token=cause.edit.start if cause.edit else 0,
        reason=cause.reason,
        kind=cause.kind,
        matched_tokens=cause.matched_tokens,
        lost_tokens=cause.lost_tokens,
        fix=fix_of(cause),
        edit=cause.change,
        group=cause.unretained.group if cause.unretained else None,
    )
    if detokenize is not None:
        fault.diff = diff_at(finding, cause, detokenize)
    if detokenize is not None and cause.edit is not None:
        fault.where = where_of(place_of(finding.request, cause.edit.start, detokenize))
    return fault


def _engine_request(explained: Explained, run: Run, detokenize: Detokenize | None) -> EngineRequest:
    request, finding = explained.request, explained.finding
    admission = request.admission
    return EngineRequest(
        request.request_id,
        *request.stream,
        hit=hit_of(explained),
        timeline=timeline_of(explained),
        overlaps=list(map(_overlap, explained.overlaps)),
        divergence=divergence_of(finding, detokenize) if finding else None,
        undiagnosed=None if finding else _why_undiagnosed(request, run),
        admission=admission
        and msgspec.structs.replace(admission, landmarks=(), hit_hash=None, unit_hashes=()),
        facts=request.facts(),
    )


def _overlap(shared: Shared) -> Overlap:
    other = shared.request
    source, rank, _ = other.stream
    tokens = other.tokens_in(shared.blocks)
    return Overlap(other.request_id, shared.blocks, tokens, source, rank, other.seen_at)


def _why_undiagnosed(request: Request, run: Run) -> str | None:
    if request.decodes:
        return "its prompt was computed by the call's prefill server"
    if not request.is_rooted:
        return "the recording does not show how its prompt starts"
    if not request.prompt_blocks:
        return "its prompt fills no block, so nothing of it is cached"
    if request.prefilled_step is None:
        return "the recording does not show its whole prompt"
    if not run.has_tokens and request.known_tokens < request.tokens_in(request.prompt_blocks):
        return (
            "the recording has no tokens. With `record --tokens`, this would name the earlier "
            "request that it is most like, the first token that differs, and why"
        )
    return None


def _traced_request(explained: Explained, run: Run) -> TracedRequest:
    request = explained.request
    row = request.row
    assert row is not None
    notes = list(run.flaws)
    if explained.namesakes:
        notes.append(f"{explained.namesakes:,} later rows have the same id. This is the first.")
    if explained.parent_id is not None and explained.parent is None:
        notes.append(f"Its parent chat, {explained.parent_id}, is not in the file.")
    return TracedRequest(
        request_id=request.request_id,
        position=request.number,
        timestamp=row.timestamp,
        blocks=len(request.block_ids()),
        input_length=request.prompt_tokens,
        output_length=request.output_tokens,
        chat_id=_text(row.chat_id),
        parent_chat_id=explained.parent_id,
        turn=row.turn,
        type=row.type,
        overlaps=[_related(request, shared) for shared in explained.overlaps],
        neighbors=[_related(request, shared) for shared in explained.neighbors],
        parent=explained.parent and _related(request, explained.parent),
        notes=notes,
        read_as=run.read_as,
    )


def _related(request: Request, shared: Shared) -> Related:
    other = shared.request
    assert other.row is not None
    tokens = min(request.tokens_in(shared.blocks), other.tokens_in(shared.blocks))
    return Related(
        request_id=other.request_id,
        blocks=shared.blocks,
        tokens=tokens,
        block_fraction=shared.blocks / (len(request.block_ids()) or 1),
        token_fraction=tokens / (request.prompt_tokens or 1),
        position=other.number,
        timestamp=other.row.timestamp,
        input_length=other.prompt_tokens,
        chat_id=_text(other.row.chat_id),
        turn=other.row.turn,
    )


def _text(value: int | str | None) -> str | None:
    return None if value is None else str(value)
