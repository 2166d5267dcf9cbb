"""The JSON objects in a trace or a log, however the file is laid out."""

import codecs
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO, cast

import msgspec

from ..._errors import UserError
from ..._files import open_input
from .console import Line, as_written
from .gzip_members import MAGIC, GzipMembers
from .unreadable import Unreadable

MAX_LINE_CHARS = 16 << 20
MAX_DOCUMENT_CHARS = 256 << 20  # an array or a session, which has to be held whole
WHAT_IS_NEEDED = (
    "These forms are read: JSON of calls to the Chat Completions, Completions, Responses or "
    "Anthropic Messages API; LiteLLM's logging payloads; OpenTelemetry's GenAI spans; the log of "
    "`vllm serve --enable-log-requests` with VLLM_REQUEST_BODY_LOG_LEVEL=INFO; JSON Lines with "
    "each request's `prompt_token_ids` or `hash_ids`; and recordings"
)
ONLY_LENGTHS = (
    "lengths alone do not show which prompts start alike, so no hit can be known. " + WHAT_IS_NEEDED
)
_ROWS_BETWEEN_PROGRESS = 256
_MAX_LEADING_LINES = 1000  # a program's output shows what it is within this many lines
_SESSION_HEAD_LINES = 64  # a Weka session names its requests within this many lines
_NOT_TEXT = "it has bytes that are not text. Save the file as UTF-8"
_NO_OBJECT = "it is no JSON object"

_decode_quickly = msgspec.json.Decoder().decode
_decode_at = json.JSONDecoder().raw_decode
_STRAY_BYTE = re.compile("[\0\ud800-\udfff]")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_TABLE_ROW = re.compile(r"(?![#/])[^{,;\t]*[,;\t][^}]*")
_ARRAY_START = re.compile(r"\[\s*(\{|\]|$)")
_OBJECT_START = re.compile(r'\{\s*"')
_ROW_START = re.compile(r'\{\s*("|$)|\[\s*(\{|$)')
_BETWEEN_ITEMS = re.compile(r"[\s,\[\]]*")
# In reversed JSON, the backslash follows the quote that it escapes.
_REVERSED_STRING_OR_BRACE = re.compile(r'"(?:[^"]+|"(?=\\))*+"|[{}]')


class JsonRow(NamedTuple):
    """A JSON object, and its place in the file, such as "line 3"."""

    place: str
    values: dict[str, Any]


def json_rows(
    path: Path, progress: Callable[[float], None] = lambda done: None
) -> Iterator[JsonRow | Line | Unreadable]:
    """Yield the file's objects, and each part that cannot be read. An array gives its items.

    If the file is a program's output, a line of text is no flaw, and is yielded as a `Line`.

    Raises:
        UserError: the file is a table, or is so damaged that the rows cannot be counted.
    """
    with open_input(path) as file:
        size = max(1, os.fstat(file.fileno()).st_size)
        is_gzipped = file.read(len(MAGIC)) == MAGIC
        file.seek(0)
        members = GzipMembers(file) if is_gzipped else None
        data = io.BufferedReader(members) if members else cast(io.BufferedReader, file)
        try:
            with _as_text(data) as text:
                yield from _rows(path, text, progress, lambda: file.tell() / size)
        except (OSError, zlib.error) as error:
            raise UserError(f"cannot read {path}: {error}") from None
        if members and members.is_cut:
            yield Unreadable(None, "its gzip data is cut short")


def _as_text(data: "io.BufferedReader[Any]") -> TextIO:
    if data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(data, "utf-16", "replace")
    # A strict decoder reads ahead, and so would blame an earlier line for a stray byte.
    return io.TextIOWrapper(data, "utf-8", "surrogateescape")


def _rows(
    path: Path, file: TextIO, progress: Callable[[float], None], fraction_read: Callable[[], float]
) -> Iterator[JsonRow | Line | Unreadable]:
    lines = _lines(file)
    head = list(islice(lines, 2))
    if head and head[0].text == "{\n":
        head += islice(lines, _SESSION_HEAD_LINES)
    texts = [line.text or "" for line in head]
    if _starts_a_document(texts):
        document = "".join(texts) + file.read(MAX_DOCUMENT_CHARS + 1)
        try:
            yield from _items(document, progress)
        except ValueError as error:
            raise UserError(f"{path}, line {head[0].number}: {error}") from None
        return
    lines = _with_objects_joined(as_written(chain(head, lines)))
    head = _leading_lines(lines)
    is_output = bool(head) and head[-1].source is not None
    first = texts[0].strip() if texts else ""
    if not is_output and _TABLE_ROW.fullmatch(first) and not _STRAY_BYTE.search(first):
        raise UserError(f"{path} is {_describe_table(first)}")
    for line in chain(head, lines):
        number, text, source = line
        place = f"line {number}"
        if text is None:
            yield Unreadable(place, f"it is over {MAX_LINE_CHARS:,} characters long")
            continue
        is_output |= source is not None
        if is_output and not _ROW_START.match(text):
            yield line
        else:
            yield from _rows_of_line(place, text.strip().removesuffix(","))
        if number % _ROWS_BETWEEN_PROGRESS == 0 or len(text) > 1 << 20:
            progress(fraction_read())


def _leading_lines(lines: Iterator[Line]) -> list[Line]:
    """Take the lines up to the first that shows whether the file is a program's output."""
    leading = []
    for line in islice(lines, _MAX_LEADING_LINES):
        leading.append(line)
        if line.source is not None or line.text is None or line.text.startswith("{"):
            break
    return leading


def _with_objects_joined(lines: Iterable[Line]) -> Iterator[Line]:
    """Make one line of each indented object, such as a console exporter prints."""
    opening: Line | None = None  # the first line of the object that is open
    parts: list[str] = []
    size = 0
    for line in lines:
        text = line.text or ""
        if opening is not None:
            if text.startswith((" ", "\t")) and size <= MAX_DOCUMENT_CHARS:
                parts.append(text)
                size += len(text)
                continue
            if text.startswith("}"):
                yield Line(opening.number, "".join(["{", *parts, "}"]), opening.source or "")
                opening = None
                text = text[1:].lstrip(", \n")  # the next object may start on this line
                line = line._replace(text=text)
                if not text:
                    continue
            elif text.startswith("{"):  # the open object was cut short
                yield opening
                opening = None
        if len(text) <= len("{\r\n") and text.rstrip() == "{":
            opening, parts, size = line, [], 0
        else:
            yield line
    if opening is not None:
        yield opening


def _lines(file: TextIO) -> Iterator[Line]:
    """The lines that are not blank."""
    for number in count(1):
        text = file.readline(MAX_LINE_CHARS + 1)
        if not text:
            return
        is_too_long = len(text) > MAX_LINE_CHARS
        if is_too_long and _may_be_long(text):
            if not text.endswith("\n"):
                text += file.readline(MAX_DOCUMENT_CHARS + 1 - len(text))
            is_too_long = len(text) > MAX_DOCUMENT_CHARS and not _ARRAY_START.match(text)
        if is_too_long:
            while text and not text.endswith("\n"):
                text = file.readline(MAX_LINE_CHARS)
            yield Line(number, None)
        elif (text := text.lstrip("\ufeff")) and not text.isspace():
            yield Line(number, text)


def _may_be_long(line: str) -> bool:
    """Only an array of rows, a session or an export of spans may be longer than a row."""
    start = line[:4096].lstrip("\ufeff \t")
    return start.startswith("[") or any(
        key in start for key in ('"requests"', '"resourceSpans"', '"spans"')
    )


def _starts_a_document(head: list[str]) -> bool:
    """Whether a file with these first lines is parsed as a whole, and not line by line."""
    first_line, second_line, *_ = [*head, "", ""]
    if first_line == "{\n" and second_line.startswith((" ", "\t")):
        # Other lines may stand between indented objects. A session has none, and is quicker whole.
        return any('"requests"' in line for line in head)
    first_line = first_line.strip()
    # A first row that was cut at either end can look alike, but another row then follows.
    row_follows = second_line.startswith("{") and not second_line.rstrip().endswith(",")
    if _ARRAY_START.match(first_line):
        return not (row_follows and first_line.endswith("}"))
    is_open = first_line.startswith("{") and first_line.endswith(("{", "[", ","))
    return is_open and bool(second_line) and not row_follows


def _describe_table(header: str) -> str:
    if re.search(r"hash|_ids|messages|prompt\b(?! )|text\b(?! )", header, re.IGNORECASE):
        return "a table, such as a CSV. Save it as JSON Lines, with one request on each line"
    if re.search("token|length", header, re.IGNORECASE):
        return f"a CSV of lengths, and {ONLY_LENGTHS}"
    return f"a CSV or other text, not JSON. {WHAT_IS_NEEDED}"


def _rows_of_line(place: str, text: str) -> list[JsonRow | Unreadable]:
    """The line's row. After a crash, a writer appends its next row to the line that was cut."""
    row = parse_row(place, text)
    if isinstance(row, Unreadable) and (start := _start_of_appended_row(text)):
        appended = parse_row(place, text[start:])
        if isinstance(appended, JsonRow):
            return [parse_row(place, text[:start]), appended]
    return [row]


def _start_of_appended_row(line: str) -> int | None:
    """Where the object that ends the line starts, unless that object is a part of the cut row."""
    if not (line.startswith(("{", "\0")) and line.endswith("}")):
        return None
    depth = 0
    for token in _REVERSED_STRING_OR_BRACE.finditer(line[::-1]):
        depth += {"}": 1, "{": -1}.get(token[0], 0)
        if depth == 0:
            start = len(line) - token.end()
            could_be_nested = line[:start].rstrip().endswith((":", ",", "["))
            has_same_first_key = line.startswith(line.partition(":")[0], start)
            return start if has_same_first_key or not could_be_nested else None
    return None


def _items(document: str, progress: Callable[[float], None]) -> Iterator[JsonRow | Unreadable]:
    """The objects of a document and of its arrays. ValueError if an object's end is unclear."""
    if len(document) > MAX_DOCUMENT_CHARS:
        raise ValueError(
            f"the JSON that starts here is over {MAX_DOCUMENT_CHARS:,} characters long. "
            "Save it with one request on each line"
        )
    end = 0
    for number in count(1):
        between = _BETWEEN_ITEMS.match(document, end)
        start = between.end() if between else end
        if start == len(document):
            break
        end = _end_of_item(document, start)
        yield parse_row(f"item {number}", document[start:end])
        if number % _ROWS_BETWEEN_PROGRESS == 0:
            progress(end / len(document))
    if document.lstrip().startswith("[") and "]" not in document[end:]:
        yield Unreadable(None, "its array is not closed")


def _end_of_item(document: str, start: int) -> int:
    """A broken item reaches to the next object that starts a line at the same indentation."""
    try:
        return _decode_at(document, start)[1]
    except json.JSONDecodeError as error:
        broken_at = error.pos
    except (ValueError, RecursionError):
        broken_at = start + 1
    indentation = document[document.rfind("\n", 0, start) + 1 : start]
    if not indentation.strip() and (following := document.find(f"\n{indentation}{{", start)) > 0:
        return following
    if _OBJECT_START.search(document, broken_at):
        raise ValueError(
            f"the JSON that starts here is not valid at character {broken_at:,}. A file has one "
            "JSON object on each line, a JSON array of such objects, or one of Weka's sessions"
        )
    return len(document)


def parse_row(place: str, text: str) -> JsonRow | Unreadable:
    """The JSON object in `text`, or the reason why there is none."""
    try:
        value = _decode_quickly(text)
    except (ValueError, msgspec.DecodeError, RecursionError):
        if _STRAY_BYTE.search(text):
            return Unreadable(place, _NOT_TEXT)
        try:
            value = _decode_leniently(text)
        except json.JSONDecodeError as error:
            return Unreadable(place, f"it is cut short or is not JSON, at character {error.pos:,}")
        except (ValueError, RecursionError):
            return Unreadable(place, "it is nested too deeply, or has too long a number")
    return JsonRow(place, value) if isinstance(value, dict) else Unreadable(place, _NO_OBJECT)


def _decode_leniently(text: str) -> Any:
    """Accept NaN, Infinity and lone surrogates, which `json.dumps` writes and JSON forbids.

    A lone surrogate becomes U+FFFD, since a surrogate can be neither tokenized nor printed.
    """
    unescaped = json.dumps(json.loads(text), ensure_ascii=False)
    return json.loads(_LONE_SURROGATE.sub("\ufffd", unescaped))
