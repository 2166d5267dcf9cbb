"""The rows of a trace. Weka's sessions are taken apart into rows."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from .fields import Facts, Fields, Size, read_fields
from .unreadable import Unreadable

MAX_BLOCK_SIZE = 1 << 20
_FORM_BY_NAME = {"block_ids": "Tair", "replay.input_sequence_hashes": "Dynamo"}

_BlockSize = Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_SIZE)]


class Row(Facts, gc=False):
    """One request, with the fields of every form. Other fields are ignored."""

    hash_ids: list[int]
    form: str | None = None  # if the names of the row's fields show the form
    block_size: _BlockSize | None = None
    block_token_counts: list[Annotated[int, msgspec.Meta(ge=1, le=1 << 53)]] | None = None
    chat_id: int | str | None = None
    parent_chat_id: int | str | None = None
    turn: int | None = None
    type: str | None = None
    delay: float | None = None  # milliseconds after the session's last turn


class WekaRow(Row):
    """A request of one of Weka's sessions. Its `timestamp` is in seconds."""

    local_to: str | None = None  # the session's place in its file, if its ids are its own


class _WekaRequest(msgspec.Struct):
    """A request, or a subagent with `requests` of its own."""

    t: float = 0.0
    type: str | None = None
    input_length: Size | None = msgspec.field(name="in", default=None)
    output_length: Size | None = msgspec.field(name="out", default=None)
    hash_ids: list[int] | None = None
    requests: "list[_WekaRequest] | None" = None


class _WekaSession(msgspec.Struct):
    requests: list[_WekaRequest]
    id: int | str | None = None
    block_size: _BlockSize | None = None
    hash_id_scope: str | None = None


def read_rows(
    path: Path, progress: Callable[[float], None] = lambda done: None
) -> Iterator[Row | Unreadable]:
    """Yield the file's rows. An `Unreadable` names a bad row's place and field."""
    for fields in read_fields(path, progress):
        if isinstance(fields, Unreadable):
            yield fields
            continue
        try:
            rows = _parse(fields)
        except ValueError as error:
            yield Unreadable(fields.place, str(error))
        else:
            yield from rows


def _parse(fields: Fields) -> list[Row]:
    if "hash_ids" in fields.values or "requests" not in fields.values:
        fields.values["form"] = _FORM_BY_NAME.get(fields.names.get("hash_ids", ""))
        return [_checked(fields.as_struct(Row))]
    session = fields.as_struct(_WekaSession)
    rows = list(_weka_rows(session.requests, 0.0))
    for row in rows:
        row.block_size = session.block_size
        row.session_id = fields.place if session.id is None else session.id
        row.local_to = None if session.hash_id_scope == "global" else fields.place
    return sorted(map(_checked, rows), key=lambda row: row.timestamp or 0)


def _weka_rows(requests: list[_WekaRequest], start: float) -> Iterator[WekaRow]:
    # Some sets time a subagent's requests from the subagent's start, others from the session's.
    offset = start if requests and requests[0].t < start else 0.0
    for index, request in enumerate(requests):
        time = offset + request.t
        if request.requests is not None or request.type == "subagent":
            yield from _weka_rows(request.requests or [], time)
        elif request.hash_ids is None or request.input_length is None:
            missing = "hash_ids" if request.hash_ids is None else "in"
            raise ValueError(f"field requests[{index}].{missing}: it is missing")
        else:
            yield WekaRow(
                hash_ids=request.hash_ids,
                form="Weka",
                input_length=request.input_length,
                output_length=request.output_length,
                timestamp=time,
                type=request.type,
            )


def _checked(row: Row) -> Row:
    counts = row.block_token_counts
    if counts is None and row.input_length is None:
        raise ValueError("field input_length: it is missing")
    if counts is not None and len(counts) != len(row.hash_ids):
        raise ValueError(
            f"field block_token_counts: {len(counts)} counts for {len(row.hash_ids)} hash_ids"
        )
    if row.delay is not None and not 0 <= row.delay < math.inf:
        raise ValueError("field delay: it is no duration")
    if isinstance(row.timestamp, float) and row.timestamp.is_integer():
        row.timestamp = int(row.timestamp)
    return row
