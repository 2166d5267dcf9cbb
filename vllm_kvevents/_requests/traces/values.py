"""The JSON values in a trace file, however it is laid out, compressed and encoded."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

import msgspec

from ..._errors import UserError
from ..._files import open_input

MAX_LINE_CHARS = 16 << 20
MAX_DOCUMENT_CHARS = 256 << 20  # an array or a session, which has to be held whole
_GZIP_MAGIC = b"\x1f\x8b"
_VALUES_BETWEEN_PROGRESS = 256

_decode_values = msgspec.json.Decoder(msgspec.Raw).decode_lines
_decode_array = msgspec.json.Decoder(list[msgspec.Raw]).decode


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
