"""Explains one request. It reads the input twice: for the request, and for those like it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from ..._errors import UserError
from ..._requests.bounded import plausible_time
from ..._requests.inputs import Updates, requests_of
from ..._requests.request import Request
from ..._requests.request_ids import CUT_SHORT, IdMatcher
from ..._requests.traces.trace import Trace
from ..._requests.unlimited import UnlimitedEngine
from ..accounting.accountant import Accountant
from ..accounting.entries import Entry
from ..accounting.summary import incomplete, unknown_past
from ..diagnosis.diagnoser import Diagnoser
from ..diagnosis.findings import Finding
from ..diagnosis.places import Detokenize
from .relatives import Relatives, Shared
from .results import (
    EngineRequest,
    Hit,
    Overlap,
    RecordedRequest,
    Related,
    Step,
    TracedRequest,
    call_time,
    divergence_of,
)

MAX_MATCHES = 64
MAX_REQUEST_BLOCKS = 2_000_000


@dataclass
class _Found:
    """The requests that an id names, with the entries and the diagnosis of each."""

    entries: dict[Request, list[Entry]] = field(default_factory=dict)
    findings: dict[Request, Finding] = field(default_factory=dict)
    flaws: list[str] = field(default_factory=list)


def explain(
    source: Updates | Trace,
    request_id: str,
    *,
    top_k: int,
    window: int,
    history: int,
    detokenize: Detokenize | None = None,
) -> RecordedRequest | TracedRequest:
    """The result has text from prompts only if `detokenize` is given.

    Raises:
        UserError: the input has no such request.
    """
    if isinstance(source, Trace):
        found = _Found({_find_row(source, request_id): []})
    else:
        found = _find_recorded(source, request_id, history)
    all_relatives = [Relatives(request, top_k, window) for request in found.entries]
    for other in requests_of(source, history):
        for relatives in all_relatives:
            relatives.add(other)
    if isinstance(source, Trace):
        return _traced(all_relatives[0], source)
    requests = [_recorded(each, found, source.has_tokens, detokenize) for each in all_relatives]
    if isinstance(source, UnlimitedEngine):  # whose clock is no engine's
        return RecordedRequest(request_id, requests, found.flaws, read_as=source.read_as)
    return RecordedRequest(request_id, requests, found.flaws, call_time(list(found.entries)))


def _find_row(trace: Trace, request_id: str) -> Request:
    last = None
    for last in trace:
        if last.request_id == request_id:
            return last
    if last is None:
        raise UserError(f"{trace.name} holds no requests")
    hint = f"The last id is {last.request_id[:200]!r}"
    if last.row is not None and last.row.request_id is None:
        hint = f"With no request_id field, ids are positions: 0 to {last.number}"
    raise UserError(f"{trace.name} has no request {request_id!r}. {hint}")


def _find_recorded(recording: Updates, wanted: str, history: int) -> _Found:
    """Those of the requests whose ids are closest to `wanted`."""
    matcher = IdMatcher(wanted)
    found = _Found()

    def keep(finding: Finding) -> None:
        if finding.request in found.entries:
            found.findings[finding.request] = finding

    diagnoser = Diagnoser(history, has_tokens=recording.has_tokens, on_finding=keep)
    accountant = Accountant(history, diagnoser.assembler)
    closest = CUT_SHORT
    matches = 0
    room = MAX_REQUEST_BLOCKS
    for update, counts, _ in recording:
        entries, news = accountant.apply(update, counts)
        for request in news.started if counts else ():
            distance = matcher.distance(request.request_id)
            if distance is not None and distance < closest:
                closest, found, matches, room = distance, _Found(), 0, MAX_REQUEST_BLOCKS
            matches += distance == closest
            if distance == closest and matches <= MAX_MATCHES:
                found.entries[request] = []
        for entry in entries if found.entries else ():
            if entry.counted and entry.request in found.entries:
                room -= len(entry.hashes)
                found.entries[entry.request] += [entry] * (room >= 0)
        diagnoser.add(entries, news, counts)
    accountant.finish()
    diagnoser.finish()
    found.flaws = [*recording.flaws, *incomplete(accountant), *unknown_past(accountant)]
    if not found.entries and isinstance(recording, UnlimitedEngine):
        raise UserError(
            f"{recording.name} has no request {wanted!r}. A row with no id is named by its "
            "position, from 0"
        )
    if not found.entries:
        raise UserError(
            f"no admission in {recording.name} names the request {wanted!r}. Was it served while "
            "this was recorded, by an engine with the plugin?"
            + (f" The recording is incomplete: {found.flaws[0]!r}" if found.flaws else "")
        )
    if matches > MAX_MATCHES or room < 0:
        found.flaws.append(
            f"only the first {MAX_MATCHES} matching requests and {MAX_REQUEST_BLOCKS:,} blocks "
            "are shown. Give the engine's own id"
        )
    if closest == CUT_SHORT:
        found.flaws.append("the engine cut the id short, so others that start alike match too")
    for request in found.entries:
        if not request.is_rooted:
            found.flaws.append(f"{request.request_id}: the start of its prefix is not known")
    return found


def _recorded(
    relatives: Relatives, found: _Found, has_tokens: bool, detokenize: Detokenize | None
) -> EngineRequest:
    request = relatives.request
    entries = found.entries[request]
    finding = found.findings.get(request)
    return EngineRequest(
        request.request_id,
        *request.stream,
        _hit(request, entries),
        _timeline(request, entries),
        list(map(_overlap, relatives.overlaps)),
        divergence_of(finding, detokenize) if finding else None,
        None if finding else _why_undiagnosed(request, has_tokens=has_tokens),
        request.admission and replace(request.admission, landmarks=(), hit_hash=None),
        request.facts(),
    )


def _overlap(shared: Shared) -> Overlap:
    other = shared.request
    tokens = other.tokens_in(shared.blocks)
    source, rank, _ = other.stream
    return Overlap(other.request_id, shared.blocks, tokens, source, rank, other.seen_at)


def _why_undiagnosed(request: Request, *, has_tokens: bool) -> str | None:
    if request.decodes:
        return "its prompt was computed by the call's prefill server"
    if not request.is_rooted:
        return "the recording does not show how its prompt starts"
    if not request.prompt_blocks:
        return "its prompt fills no block, so nothing of it is cached"
    if request.prefilled_step is None:
        return "the recording does not show its whole prompt"
    if not has_tokens and request.known < request.tokens_in(request.prompt_blocks):
        return (
            "the recording has no tokens. With `record --tokens`, this would name the earlier "
            "request that it is most like, the first token that differs, and why"
        )
    return None


def _hit(request: Request, entries: list[Entry]) -> Hit:
    tokens = request.hit_tokens
    hit = Hit(tokens and -(-tokens // (request.block_size or tokens)), tokens)
    hit.handed_over_tokens = request.loaded_tokens * request.decodes
    first_own = next((each for each in entries if each.origin not in ("reused", "loaded")), None)
    if first_own is not None:
        hit.ended_by = first_own.cause
        hit.held_by = first_own.held_by
        hit.evicted_seconds = first_own.evicted_seconds
    return hit


def _timeline(request: Request, entries: Iterable[Entry]) -> list[Step]:
    steps: list[Step] = []
    reached = 0  # the tokens of the full blocks that it has had
    for entry in entries:
        if not steps and request.is_guessed and request.is_rooted and entry.start:
            reached = entry.start
            blocks = reached // request.block_size
            steps.append(Step(entry.time, "reused", blocks, reached, inferred=True))
        what = entry.origin
        if what == "new":
            what = "recomputed" if entry.recomputed else "computed"
        step = Step(entry.time, what, entry.blocks, entry.tokens, entry.cause, entry.held_by)
        step.evicted_seconds = entry.evicted_seconds
        step.load_seconds = plausible_time(entry.load_seconds)
        if entry.start is not None and what != "in_place":
            step.own_blocks = entry.start < reached and entry.tokens > 0
            is_hit = what == "reused"  # which may end inside a block
            blocks = entry.tokens // entry.block_size if is_hit else entry.blocks
            reached = max(reached, entry.start + blocks * entry.block_size)
        if steps and _kind(steps[-1]) == _kind(step):
            steps[-1].blocks += step.blocks
            steps[-1].tokens += step.tokens
        else:
            steps.append(step)
    return steps


def _kind(step: Step) -> tuple[object, ...]:
    return step.what, step.cause, step.held_by, step.load_seconds, step.own_blocks, step.inferred


def _traced(relatives: Relatives, trace: Trace) -> TracedRequest:
    request = relatives.request
    assert request.row is not None

    def related(shared: Shared) -> Related:
        other = shared.request
        assert other.row is not None
        tokens = min(request.tokens_in(shared.blocks), other.tokens_in(shared.blocks))
        return Related(
            request_id=other.request_id,
            blocks=shared.blocks,
            tokens=tokens,
            block_fraction=shared.blocks / (len(relatives.hashes) or 1),
            token_fraction=tokens / (request.prompt_tokens or 1),
            position=other.number,
            timestamp=other.row.timestamp,
            input_length=other.prompt_tokens,
            chat_id=_text(other.row.chat_id),
            turn=other.row.turn,
        )

    notes = []
    if relatives.namesakes:
        notes.append(f"{relatives.namesakes:,} later rows have the same id. This is the first.")
    if relatives.parent_id is not None and relatives.parent is None:
        notes.append(f"Its parent chat, {relatives.parent_id}, is not in the file.")
    return TracedRequest(
        request_id=request.request_id,
        position=request.number,
        timestamp=request.row.timestamp,
        blocks=len(relatives.hashes),
        input_length=request.prompt_tokens,
        output_length=request.output_tokens,
        chat_id=_text(request.row.chat_id),
        parent_chat_id=relatives.parent_id,
        turn=request.row.turn,
        type=request.row.type,
        overlaps=list(map(related, relatives.overlaps)),
        neighbors=list(map(related, relatives.neighbors)),
        parent=relatives.parent and related(relatives.parent),
        notes=notes,
        read_as=trace.describe(),
    )


def _text(value: int | str | None) -> str | None:
    return None if value is None else str(value)
