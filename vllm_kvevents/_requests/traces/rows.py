"""The rows of a trace file, however it is laid out. Weka's sessions are taken apart into rows."""

import codecs
import gzip
import io
import math
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, BinaryIO, TextIO

import msgspec

from ..._errors import UserError
from ..._files import open_input
from ..._text import printable

MAX_LINE_CHARS = 16 << 20
MAX_DOCUMENT_CHARS = 256 << 20  # an array or a session, which has to be held whole
_GZIP_MAGIC = b"\x1f\x8b"
_VALUES_BETWEEN_PROGRESS = 256

_decode_values = msgspec.json.Decoder(msgspec.Raw).decode_lines
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
MAX_BLOCK_SIZE = 1 << 20
_PROMPT_FIELDS = re.compile(
    r'"(prompt|prompts|text|texts|text_input|input|messages|conversations?|turns|question'
    r'|instruction|content|prompt_token_ids|input_ids)"\s*:'
)

_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]
_BlockSize = Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_SIZE)]


def json_values(path: Path, progress: Callable[[float], None]) -> Iterator[tuple[str, str]]:
    """Yield where each value is, such as "line 3", and its text. An array gives its items."""
    line_number = 0
    is_first = True
    with open_input(path) as file:
        size = max(1, os.fstat(file.fileno()).st_size)
        try:
            with _as_text(file) as lines:
                while line := lines.readline(MAX_LINE_CHARS + 1):
                    line_number += 1
                    if len(line) > MAX_LINE_CHARS:
                        line = _whole_long_line(line, lines)
                    text = line.lstrip("\ufeff").strip()
                    if not text:
                        continue
                    if is_first and _starts_a_document(text):
                        yield from _items(f"{text}\n{_read_rest(lines)}", progress)
                        return
                    is_first = False
                    yield f"line {line_number}", text
                    if line_number % _VALUES_BETWEEN_PROGRESS == 0 or len(text) > 1 << 20:
                        progress(file.tell() / size)
        except ValueError as error:
            raise UserError(f"{path}, line {line_number}: {error}") from None
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(f"cannot read {path} after line {line_number}: {error}") from None


def _as_text(file: BinaryIO) -> TextIO:
    """Decompress and decode `file`, as its first bytes require."""
    is_gzipped = file.read(2) == _GZIP_MAGIC
    file.seek(0)
    data = gzip.GzipFile(fileobj=file) if is_gzipped else file
    is_utf16 = data.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    data.seek(0)
    # With "replace", a stray byte fails only its own row, and only in a field that is read.
    return io.TextIOWrapper(data, "utf-16" if is_utf16 else "utf-8", "replace")


def _whole_long_line(start: str, lines: TextIO) -> str:
    """Only an array of rows, or a session with its requests, may be longer than a row."""
    head = start[:4096].lstrip("\ufeff \t")
    if not (head.startswith("[") or '"requests"' in head):
        raise ValueError(f"it is over {MAX_LINE_CHARS:,} characters long")
    rest = "" if start.endswith("\n") else lines.readline(MAX_DOCUMENT_CHARS + 1 - len(start))
    return _within_limit(start + rest)


def _read_rest(lines: TextIO) -> str:
    return _within_limit(lines.read(MAX_DOCUMENT_CHARS + 1))


def _within_limit(text: str) -> str:
    if len(text) > MAX_DOCUMENT_CHARS:
        raise ValueError(
            f"the JSON that starts here is over {MAX_DOCUMENT_CHARS:,} characters long. "
            "Save it with one request on each line"
        )
    return text


def _starts_a_document(first_line: str) -> bool:
    """Whether this is an array, or the start of an object that spans lines."""
    return first_line.startswith("[") or (first_line[0] == "{" and first_line[-1] in "{[,")


def _items(document: str, progress: Callable[[float], None]) -> Iterator[tuple[str, str]]:
    items = []
    try:
        for value in _decode_values(document):
            items += _decode_array(value) if memoryview(value)[0] == ord("[") else [value]
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(
            f"the JSON that starts here is not valid ({error}). A trace is one JSON object on "
            "each line, a JSON array of such objects, or one of Weka's sessions"
        ) from None
    for number, item in enumerate(items, 1):
        yield f"item {number}", bytes(item).decode()
        if number % _VALUES_BETWEEN_PROGRESS == 0:
            progress(number / len(items))


class Row(msgspec.Struct, gc=False):
    """One request, with the fields of every form. Other fields are ignored."""

    hash_ids: list[int]
    input_length: _Size | None = None
    output_length: _Size | None = None
    timestamp: int | float | None = None
    request_id: str | int | None = None
    block_size: _BlockSize | None = None
    block_token_counts: list[Annotated[int, msgspec.Meta(ge=1, le=1 << 53)]] | None = None
    chat_id: int | str | None = None
    parent_chat_id: int | str | None = None
    turn: int | None = None
    type: str | None = None
    session_id: int | str | None = None
    delay: float | None = None  # milliseconds after the session's last turn


class WekaRow(Row):
    """A request of one of Weka's sessions. Its `timestamp` is in seconds."""

    local_to: str | None = None  # the session's place in its file, if its ids are its own


class _WekaRequest(msgspec.Struct):
    """A request, or a subagent with `requests` of its own."""

    t: float = 0.0
    type: str | None = None
    input_length: _Size | None = msgspec.field(name="in", default=None)
    output_length: _Size | None = msgspec.field(name="out", default=None)
    hash_ids: list[int] | None = None
    requests: "list[_WekaRequest] | None" = None


class _WekaSession(msgspec.Struct):
    requests: list[_WekaRequest]
    block_size: _BlockSize | None = None
    hash_id_scope: str | None = None


_decode_row = msgspec.json.Decoder(Row, strict=False).decode
_decode_session = msgspec.json.Decoder(_WekaSession, strict=False).decode


def read_rows(path: Path, progress: Callable[[float], None] = lambda done: None) -> Iterator[Row]:
    """Yield the file's rows.

    Raises:
        UserError: one cannot be read. The message names its place and its field.
    """
    for place, text in json_values(path, progress):
        try:
            rows = _parse(text, place)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise UserError(f"{path}, {place}: {_describe(error, text)}") from None
        yield from rows


def _parse(text: str, place: str) -> list[Row]:
    try:
        return [_checked(_decode_row(text))]
    except msgspec.ValidationError:
        if '"hash_ids"' not in text and _PROMPT_FIELDS.search(text):
            raise ValueError(
                "this holds prompts, and a trace needs `input_length` and `hash_ids`: one id for "
                "each block of tokens, the same where prompts start alike. Send the prompts to a "
                "server while `vllm-kvevents record` runs, and give the recording"
            ) from None
        if '"requests"' not in text:
            raise
    session = _decode_session(text)
    local_to = None if session.hash_id_scope == "global" else place
    rows = _weka_rows(session.requests, 0.0, session.block_size, local_to)
    return sorted(map(_checked, rows), key=lambda row: row.timestamp or 0)


def _weka_rows(
    requests: list[_WekaRequest], start: float, block_size: int | None, local_to: str | None
) -> Iterator[Row]:
    # Some sets time a subagent's requests from its own start, and others from the session's.
    offset = start if requests and requests[0].t < start else 0.0
    for index, request in enumerate(requests):
        time = offset + request.t
        if request.requests is not None or request.type == "subagent":
            yield from _weka_rows(request.requests or [], time, block_size, local_to)
        elif request.hash_ids is None or request.input_length is None:
            missing = "hash_ids" if request.hash_ids is None else "in"
            raise ValueError(f"field requests[{index}].{missing}: it is missing")
        else:
            yield WekaRow(
                request.hash_ids,
                request.input_length,
                request.output_length,
                time,
                block_size=block_size,
                type=request.type,
                local_to=local_to,
            )


def _checked(row: Row) -> Row:
    counts = row.block_token_counts
    if counts is None and row.input_length is None:
        raise ValueError("field input_length: it is missing")
    if counts is not None and len(counts) != len(row.hash_ids):
        raise ValueError(
            f"field block_token_counts: {len(counts)} counts for {len(row.hash_ids)} hash_ids"
        )
    if isinstance(row.request_id, str) and "\ufffd" in row.request_id:
        raise ValueError("field request_id: it is not UTF-8. Save the file as UTF-8")
    if row.timestamp is not None and not abs(row.timestamp) < 1 << 64:
        raise ValueError("field timestamp: it is no time")
    if row.delay is not None and not 0 <= row.delay < math.inf:
        raise ValueError("field delay: it is no duration")
    if isinstance(row.timestamp, float) and row.timestamp.is_integer():
        row.timestamp = int(row.timestamp)
    return row


def _describe(error: Exception, row: str) -> str:
    """Reword a parser's error so that it names the field, where that can be found."""
    message = printable(str(error))
    wrong_value = re.fullmatch(r"(?P<problem>.*) - at `\$\.(?P<field>.*)`", message)
    if wrong_value:
        return f"field {wrong_value['field']}: {wrong_value['problem']}"
    missing = re.fullmatch(r"Object missing required field `(?P<field>.*)`", message)
    if missing:
        return f"field {missing['field']}: it is missing"
    bad_syntax = re.search(r"\(byte (?P<offset>\d+)\)", message)
    if bad_syntax:
        before = row.encode()[: int(bad_syntax["offset"])]
        keys = re.findall(rb'"(\w{1,64})"\s*:', before[-4096:])
        if keys:
            return f"at or after field {keys[-1].decode()}: {message}"
    if isinstance(error, msgspec.DecodeError | RecursionError):
        return f"{message}. A trace has one JSON object on each line"
    return message
