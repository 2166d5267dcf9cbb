"""What a request trace says of one request. `explain --json` prints these structs."""

import heapq
from typing import NamedTuple

import msgspec

from ..._errors import UserError
from ..prefix import common_length
from ..traces.trace import Request, Trace

# How a `parent_chat_id` reads as text when the chat has no parent.
_NO_PARENT = ("None", "-1", "")


class Related(msgspec.Struct):
    """Another request in the trace.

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


class _Overlap(NamedTuple):
    """Sorts by the length of the common prefix, and among equals by position."""

    blocks: int
    position: int
    request: Related


def explain(trace: Trace, request_id: str, *, top_k: int, window: int) -> TracedRequest:
    """Compare one request with the others. Reads the trace twice, and keeps only what it shows.

    Args:
        trace: The requests.
        request_id: The one to explain. If several rows have this id, the first is taken.
        top_k: How many of the earlier requests with the longest common prefix to list.
        window: How many neighbours in the file to list on each side.

    Raises:
        UserError: The trace has no such request, or has a bad row.
    """
    target = _find(trace, request_id)
    row = target.row
    parent_id = None if str(row.parent_chat_id) in _NO_PARENT else str(row.parent_chat_id)
    best: list[_Overlap] = []  # a heap, whose first item is the worst of them
    neighbors = []
    parent = None
    rows_with_same_id = 0
    for other in trace:
        if other.position == target.position:
            continue
        is_earlier = other.position < target.position
        if other.request_id == request_id:
            rows_with_same_id += 1
        blocks = (
            common_length(row.hash_ids, other.row.hash_ids) if other.scope == target.scope else 0
        )
        if is_earlier and blocks and top_k:
            if len(best) < top_k:
                heapq.heappush(best, _overlap(target, other, blocks))
            elif blocks >= best[0].blocks:
                heapq.heappushpop(best, _overlap(target, other, blocks))
        if abs(other.position - target.position) <= window:
            neighbors.append(_related(target, other, blocks))
        # The parent is its chat's last row before the request, or else the first one after it.
        if str(other.row.chat_id) == parent_id and (is_earlier or parent is None):
            parent = _related(target, other, blocks)
    notes = []
    if rows_with_same_id:
        notes.append(f"{rows_with_same_id:,} later rows have the same id. This is the first.")
    if parent_id is not None and parent is None:
        notes.append(f"Its parent chat, {parent_id}, is not in the file.")
    return TracedRequest(
        request_id=target.request_id,
        position=target.position,
        timestamp=row.timestamp,
        blocks=len(row.hash_ids),
        input_length=target.tokens,
        output_length=row.output_length,
        chat_id=_text(row.chat_id),
        parent_chat_id=parent_id,
        turn=row.turn,
        type=row.type,
        overlaps=[overlap.request for overlap in sorted(best, reverse=True)],
        neighbors=neighbors,
        parent=parent,
        notes=notes,
        read_as=trace.describe(),
    )


def _find(trace: Trace, request_id: str) -> Request:
    last = None
    for last in trace:
        if last.request_id == request_id:
            return last
    if last is None:
        raise UserError(f"{trace.name} holds no requests")
    hint = f"The last id is {last.request_id[:200]!r}"
    if last.row.request_id is None:
        hint = f"With no request_id field, ids are positions: 0 to {last.position}"
    raise UserError(f"{trace.name} has no request {request_id!r}. {hint}")


def _overlap(target: Request, other: Request, blocks: int) -> _Overlap:
    return _Overlap(blocks, other.position, _related(target, other, blocks))


def _related(target: Request, other: Request, blocks: int) -> Related:
    tokens = min(target.tokens_in(blocks), other.tokens_in(blocks))
    return Related(
        request_id=other.request_id,
        blocks=blocks,
        tokens=tokens,
        block_fraction=blocks / (len(target.row.hash_ids) or 1),
        token_fraction=tokens / (target.tokens or 1),
        position=other.position,
        timestamp=other.row.timestamp,
        input_length=other.tokens,
        chat_id=_text(other.row.chat_id),
        turn=other.row.turn,
    )


def _text(value: int | str | None) -> str | None:
    return None if value is None else str(value)
