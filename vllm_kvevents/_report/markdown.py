"""Explanations as Markdown. Text from a file is always in a code span, and so is never markup."""

import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from .._analysis.explain import CallTime, Hit, TimelineRow
from .._requests.request import RequestFacts
from .._text import printable
from ..updates import StreamId
from .breaks import KINDS
from .explanation import Divergence, EngineRequest, Fault, RecordedRequest, Related, TracedRequest
from .numbers import duration, moment

_DIFFERENCES = {
    "edited": "At {place}, text was {edit}, and then {matched} tokens match again.",
    "reordered": "From {place} on, they have {matched} tokens in another order.",
    "salt": "They have the same tokens, but different cache salts.",
    "adapter": "They have the same tokens, but different LoRA adapters.",
    "media": "They have different images or embeddings, and then {matched} tokens match again.",
    "hashing": "They start with the same tokens and keys, but their engines hash differently.",
    "below_one_block": "They start alike, but for less than the shortest possible hit.",
    "speculation": "They share more than was hit: speculative decoding holds the last block back.",
    "skipped_cache": "They start alike, but this request does not read the cache.",
    "not_retained": "Full attention keeps what they share, but group {group} does not.",
}


def render(explanation: RecordedRequest | TracedRequest) -> str:
    """What `explain` prints without `--json`, for a request of any input."""
    if isinstance(explanation, TracedRequest):
        parts = _traced(explanation)
    elif explanation.read_as:
        parts = _logged(explanation)
    else:
        parts = _recorded(explanation)
    return "\n\n".join((f"# Request {_code(explanation.request_id)}", *parts))


def _recorded(explanation: RecordedRequest) -> Iterator[str]:
    yield from (f"> Incomplete: {_code(reason)}" for reason in explanation.incomplete)
    call = explanation.time
    # All of a call's timelines count from one moment, so that they can be read together.
    start = call.start if call else min(map(_first_seen, explanation.requests))
    if call is not None:
        yield "## Where its time went"
        yield from _call_time(call)
    for request in explanation.requests:
        stream = StreamId(request.source, request.rank, request.topic)
        yield f"## {_code(request.request_id)} on {_code(str(stream))}"
        yield _facts(request.facts)
        yield _hit(request.hit)
        yield from _diagnosis(request, has_servers=True)
        yield f"### Timeline, from {moment(start):%Y-%m-%d %H:%M:%S} UTC"
        yield _timeline(request, start)
        yield "### Earlier requests that share its prefix"
        yield _overlaps(request, _first_seen(request))


def _logged(explanation: RecordedRequest) -> Iterator[str]:
    """A log has no servers and no timeline."""
    yield from (f"> Incomplete: {_code(reason)}" for reason in explanation.incomplete)
    yield f"Read as: {_code('; '.join(explanation.read_as))}"
    for request in explanation.requests:
        yield f"## {_code(request.request_id)}"
        yield _facts(request.facts)
        yield f"In an unlimited cache, it would hit {request.hit.tokens or 0:,} tokens."
        yield from _diagnosis(request, has_servers=False)
        yield "### Earlier requests that share its prefix"
        rows = ((_code(other.request_id), f"{other.tokens:,}") for other in request.overlaps)
        yield _table(("request", ">tokens"), rows)


def _first_seen(request: EngineRequest) -> float:
    return request.timeline[0].time if request.timeline else request.facts.admitted_at or 0


def _call_time(call: CallTime) -> Iterator[str]:
    rows = [
        (
            duration(phase.time - call.start),
            phase.what,
            duration(phase.seconds),
            _code(str(StreamId(phase.source, phase.rank))),
            _code(phase.request_id),
        )
        for phase in call.phases
    ]
    if call.between_seconds:
        rows.append(("", "in no engine", duration(call.between_seconds), "", ""))
    rows.append(("", "total", duration(call.total_seconds), "", ""))
    yield _table((">after", "what", ">took", "on", "request"), rows)
    note = "The total runs from its arrival to its end."
    if call.spans_servers:
        note += " Each server's times are by its own clock, so any skew shifts its rows as a whole."
    if call.skew_seconds is not None:
        note += f" The clocks disagree by at least {duration(call.skew_seconds)}."
    yield note


def _diagnosis(request: EngineRequest, *, has_servers: bool) -> Iterator[str]:
    divergence = request.divergence
    if request.undiagnosed is not None:
        yield f"Whether its prompt was at fault is unknown: {request.undiagnosed}."
    elif divergence is None:
        yield "Nothing in its prompt kept it from a longer hit."
    else:
        stream = StreamId(divergence.source, divergence.rank)
        earlier = _code(divergence.request_id)
        if has_servers:
            earlier += f" on {_code(str(stream))}"
        yield f"### Why it missed: {divergence.reason}"
        yield (
            f"It is most like {earlier}, and computed {divergence.lost_tokens:,} tokens that it "
            "could have had from that one."
        )
        yield from _faults(divergence)


def _faults(divergence: Divergence) -> Iterator[str]:
    further = divergence.further
    first = replace(
        divergence,
        lost_tokens=divergence.lost_tokens - sum(fault.lost_tokens for fault in further),
        matched_tokens=divergence.matched_tokens - sum(fault.matched_tokens for fault in further),
    )
    for fault in (first, *further):
        gain = "Fixing it gains" if fault is first else "Fixing that too gains another"
        yield _difference(fault) + (f" {gain} {fault.lost_tokens:,} tokens." if further else "")
        if diff := fault.diff:
            yield "\n".join(
                f"- {label}: {_code(f'{diff.before}[{changed}]{diff.after}')}"
                for label, changed in (("earlier", diff.earlier), ("this one", diff.this))
            )
        yield fault.fix


def _difference(fault: Fault) -> str:
    place = f"token {fault.token:,}" + (f", in {_code(fault.where)}" if fault.where else "")
    how = _DIFFERENCES[fault.reason].format(
        place=place, edit=fault.edit, matched=f"{fault.matched_tokens:,}", group=fault.group
    )
    return f"**{KINDS[fault.kind].what}.** {how}"


def _timeline(request: EngineRequest, start: float) -> str:
    rows = (
        (
            f"{step.time - start:.3f} s",
            step.what,
            f"{step.blocks:,}",
            f"{step.tokens:,}",
            _detail(step),
        )
        for step in request.timeline
    )
    return _table((">after", "what", ">blocks", ">tokens", "detail"), rows)


def _overlaps(request: EngineRequest, start: float) -> str:
    return _table(
        ("request", ">blocks", ">tokens", ">earlier by", "on"),
        (
            (
                _code(other.request_id),
                f"{other.blocks:,}",
                f"{other.tokens:,}",
                duration(max(0.0, start - other.time)),
                _code(str(StreamId(other.source, other.rank))),
            )
            for other in request.overlaps
        ),
    )


def _facts(facts: RequestFacts) -> str:
    names = {key: getattr(facts, key) for key in ("model", "session", "tag", "adapter")}
    lines = [f"- {key.title()}: {_code(name)}" for key, name in names.items() if name is not None]
    lines.append(f"- Prompt: {facts.prompt_tokens:,} tokens")
    if facts.output_tokens is not None:
        reason = f", {_code(facts.finish_reason)}" if facts.finish_reason else ""
        lines.append(f"- Reply: {facts.output_tokens:,} tokens{reason}")
    return "\n".join(lines)


def _hit(hit: Hit) -> str:
    if hit.tokens is None:
        where = "Where its hit ended is not known."
    elif hit.handed_over_tokens:
        where = f"Its prefill server handed {hit.handed_over_tokens:,} tokens over to it."
    elif hit.tokens:
        where = f"Its hit ended with block {hit.blocks:,}, after {hit.tokens:,} tokens."
    else:
        where = "It had no hit."
    if hit.ended_by is None:
        return f"{where} No block after it was stored as computed."
    why = _why(hit.ended_by, hit.held_by, hit.evicted_seconds)
    return f"{where} The first block that it computed {why}."


def _why(cause: str, held_by: str | None, evicted_seconds: float | None) -> str:
    if cause == "duplicate":
        return (
            "was resident but unusable: vLLM always computes a prompt's last token, and a hit "
            "has to be in every group of a hybrid model"
        )
    if cause == "other_tier":
        return f"was in {_code(held_by or '')}, but was not loaded"
    if cause == "other_server":
        return f"was resident on {_code(held_by or '')}"
    if cause == "evicted":
        return f"had been evicted {duration(evicted_seconds or 0)} before"
    return "was cold: no cache held it, and this one is not known to have evicted it"


def _detail(step: TimelineRow) -> str:
    parts = [step.cause] if step.cause else []
    if step.held_by is not None:
        parts.append(f"held by {_code(step.held_by)}")
    if step.evicted_seconds is not None:
        parts = [f"evicted {duration(step.evicted_seconds)} before"]
    if step.load_seconds is not None:
        parts.append(f"took {duration(step.load_seconds)}")
    if step.own_blocks:
        parts.append("its own blocks, after a preemption or a failed load")
    if step.inferred:
        parts.append("not reported: inferred from its first store")
    return ", ".join(parts)


def _traced(explanation: TracedRequest) -> Iterator[str]:
    facts = {
        "Read as": "; ".join(explanation.read_as),
        "Position": explanation.position,
        "Timestamp": explanation.timestamp,
        "Input": f"{explanation.input_length:,} tokens in {explanation.blocks:,} blocks",
        "Output": None
        if explanation.output_length is None
        else f"{explanation.output_length:,} tokens",
        "Chat": explanation.chat_id and _code(explanation.chat_id),
        "Turn": explanation.turn,
        "Type": explanation.type and _code(explanation.type),
    }
    yield "\n".join(f"- {name}: {value}" for name, value in facts.items() if value is not None)
    yield from (f"> {_code(note)}" for note in explanation.notes)
    yield "## Earlier requests with the longest common prefix"
    yield _related(explanation.overlaps)
    yield "## Neighbours in the file"
    yield _related(explanation.neighbors)
    if explanation.chat_id is not None or explanation.parent_chat_id is not None:
        parent_id = explanation.parent_chat_id
        yield f"## Parent chat {_code(parent_id)}" if parent_id else "## Parent chat"
        yield _related([explanation.parent] if explanation.parent else [])


def _related(others: list[Related]) -> str:
    shared = (">common blocks", ">of blocks", ">common tokens", ">of tokens")
    return _table(
        ("request", *shared, ">position", ">timestamp", ">its tokens"),
        (
            (
                _code(other.request_id),
                f"{other.blocks:,}",
                f"{other.block_fraction:.1%}",
                f"{other.tokens:,}",
                f"{other.token_fraction:.1%}",
                str(other.position),
                "" if other.timestamp is None else str(other.timestamp),
                f"{other.input_length:,}",
            )
            for other in others
        ),
    )


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A table, padded for a terminal. A column whose header starts with ">" is aligned right."""
    body = [[_escape_pipes(cell) for cell in row] for row in rows]
    if not body:
        return "None."
    titles = [header.lstrip(">") for header in headers]
    columns = []
    for header, (title, *cells) in zip(headers, zip(titles, *body, strict=True), strict=True):
        width = max(3, len(title), *map(len, cells))
        if header.startswith(">"):
            rule = "-" * (width - 1) + ":"
            columns.append([cell.rjust(width) for cell in (title, rule, *cells)])
        else:
            rule = "-" * width
            columns.append([cell.ljust(width) for cell in (title, rule, *cells)])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))


def _escape_pipes(cell: str) -> str:
    """Backslashes before a pipe are doubled, or they would undo the pipe's escape."""
    return re.sub(r"(\\*)\|", r"\1\1\\|", cell)


def _code(text: str) -> str:
    """`text` as a code span, fenced with more backticks than any run inside the text."""
    text = printable(text) or " "
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * (longest_run + 1)
    padding = " " if longest_run else ""
    return f"{fence}{padding}{text}{padding}{fence}"
