"""The JSON values in a trace or a log, however the file is laid out."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

import msgspec

from ..._errors import UserError
from ..._files import open_input

MAX_LINE_CHARS = 16 << 20
MAX_DOCUMENT_CHARS = 256 << 20  # an array or a session, which has to be held whole
WHAT_IS_NEEDED = (
    "Give JSON Lines with each request's `hash_ids`, `prompt_token_ids`, `messages` or `prompt`, "
    "or a recording"
)
ONLY_LENGTHS = (
    "lengths alone do not show which prompts start alike, so no hit can be known. " + WHAT_IS_NEEDED
)
_GZIP_MAGIC = b"\x1f\x8b"
_VALUES_BETWEEN_PROGRESS = 256
_NOT_TEXT = "it has bytes that are not text. Save the file as UTF-8"

_decode_values = msgspec.json.Decoder(msgspec.Raw).decode_lines
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_find_stray_byte = re.compile("[\0\ud800-\udfff]").search
_is_table_row = re.compile(r"(?![#/])[^{,;\t]*[,;\t][^}]*").fullmatch


def json_values(
    path: Path, progress: Callable[[float], None] = lambda done: None
) -> Iterator[tuple[str, str]]:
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
                    is_document = is_first and _starts_a_document(text)
                    if is_document:
                        text += "\n" + _read_rest(lines)
                    is_plain = text.isascii() and "\0" not in text  # far quicker than a search
                    if not is_plain and (stray := _find_stray_byte(text)):
                        line_number += text.count("\n", 0, stray.start())
                        raise ValueError(_NOT_TEXT)
                    if is_document:
                        yield from _items(text, progress)
                        return
                    if is_first and _is_table_row(text):
                        raise UserError(f"{path} is {_describe_table(text)}")
                    is_first = False
                    yield f"line {line_number}", text
                    if line_number % _VALUES_BETWEEN_PROGRESS == 0 or len(text) > 1 << 20:
                        progress(file.tell() / size)
        except UnicodeError:  # UTF-16 that ends within a character
            raise UserError(f"{path}, line {line_number + 1}: {_NOT_TEXT}") from None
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
    # A strict decoder reads ahead, and so would blame an earlier line for a stray byte.
    encoding = ("utf-16", "surrogatepass") if is_utf16 else ("utf-8", "surrogateescape")
    return io.TextIOWrapper(data, *encoding)


def _describe_table(header: str) -> str:
    if re.search(r"hash|_ids|messages|prompt\b(?! )|text\b(?! )", header, re.IGNORECASE):
        return "a table, such as a CSV. Save it as JSON Lines, with one request on each line"
    if re.search("token|length", header, re.IGNORECASE):
        return f"a CSV of lengths, and {ONLY_LENGTHS}"
    return f"a CSV or other text, not JSON. {WHAT_IS_NEEDED}"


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
            f"the JSON that starts here is not valid ({error}). A file has one JSON object on "
            "each line, a JSON array of such objects, or one of Weka's sessions"
        ) from None
    for number, item in enumerate(items, 1):
        yield f"item {number}", bytes(item).decode()
        if number % _VALUES_BETWEEN_PROGRESS == 0:
            progress(number / len(items))
