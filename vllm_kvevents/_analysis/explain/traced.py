"""What a request trace says of one request. `explain --json` prints these structs."""

import heapq
from itertools import compress, count
from operator import ne

import msgspec

from ..._errors import UserError
from .trace_file import Request, Trace

_NO_PARENT = ("None", "-1", "")


class Related(msgspec.Struct):
    """Another request. The first fields are its prefix in common with the one explained."""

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


def explain(trace: Trace, request_id: str, *, top_k: int, window: int) -> TracedRequest:
    """Reads the trace twice, and keeps only the rows that it shows."""
    target = _find(trace, request_id)
    row = target.row
    parent_id = None if str(row.parent_chat_id) in _NO_PARENT else str(row.parent_chat_id)
    best: list[tuple[int, int, Related]] = []
    neighbors, parent, namesakes = [], None, 0
    for other in trace:
        if other.position == target.position:
            continue
        earlier = other.position < target.position
        namesakes += other.request_id == request_id
        blocks = _common_blocks(row.hash_ids, other.row.hash_ids)
        if earlier and blocks and top_k and (len(best) < top_k or blocks >= best[0][0]):
            keep = heapq.heappush if len(best) < top_k else heapq.heappushpop
            keep(best, (blocks, other.position, _related(target, other, blocks)))
        if abs(other.position - target.position) <= window:
            neighbors.append(_related(target, other, blocks))
        if str(other.row.chat_id) == parent_id and (earlier or parent is None):
            parent = _related(target, other, blocks)
    notes = []
    if namesakes:
        notes.append(f"{namesakes:,} later rows have the same id. This is the first.")
    if parent_id is not None and parent is None:
        notes.append(f"Its parent chat, {parent_id}, is not in the file.")
    return TracedRequest(
        target.request_id,
        target.position,
        row.timestamp,
        len(row.hash_ids),
        target.tokens,
        row.output_length,
        _text(row.chat_id),
        parent_id,
        row.turn,
        row.type,
        [related for _, _, related in sorted(best, reverse=True)],
        neighbors,
        parent,
        notes,
    )


def _find(trace: Trace, request_id: str) -> Request:
    last = None
    for last in trace:
        if last.request_id == request_id:
            return last
    if last is None:
        raise UserError(f"{trace.path} holds no requests")
    hint = f"The last id is {last.request_id[:200]!r}"
    if last.row.request_id is None:
        hint = f"With no request_id field, ids are positions: 0 to {last.position}"
    raise UserError(f"{trace.path} has no request {request_id!r}. {hint}")


def _common_blocks(ours: list[int], theirs: list[int]) -> int:
    """Compared from the start, because an unchained id says nothing of the blocks before it."""
    return next(compress(count(), map(ne, ours, theirs)), min(len(ours), len(theirs)))


def _related(target: Request, other: Request, blocks: int) -> Related:
    tokens = min(target.tokens_in(blocks), other.tokens_in(blocks))
    return Related(
        other.request_id,
        blocks,
        tokens,
        blocks / (len(target.row.hash_ids) or 1),
        tokens / (target.tokens or 1),
        other.position,
        other.row.timestamp,
        other.tokens,
        _text(other.row.chat_id),
        other.row.turn,
    )


def _text(value: int | str | None) -> str | None:
    return None if value is None else str(value)
