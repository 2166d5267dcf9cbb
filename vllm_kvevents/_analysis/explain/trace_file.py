"""Request traces in JSON Lines: Mooncake's form, Qwen Bailian's, and either with sidecar fields."""

import codecs
import gzip
import io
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
_MOONCAKE_BLOCK_SIZE = 512
_BAILIAN_BLOCK_SIZE = 16
# In the order in which they are tried on a row that does not fit its form's usual size.
_BLOCK_SIZES = (_BAILIAN_BLOCK_SIZE, _MOONCAKE_BLOCK_SIZE, *(1 << power for power in range(14)))
_GZIP_MAGIC = b"\x1f\x8b"
_LINES_BETWEEN_PROGRESS = 256

_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]


class Row(msgspec.Struct):
    """One line of a trace, with the fields of every form. Other fields are ignored."""

    hash_ids: list[int]
    input_length: _Size | None = None
    output_length: _Size | None = None
    timestamp: int | float | None = None
    request_id: str | int | None = None
    block_token_counts: list[Annotated[int, msgspec.Meta(ge=1, le=1 << 53)]] | None = None
    chat_id: int | str | None = None
    parent_chat_id: int | str | None = None
    turn: int | None = None
    type: str | None = None


class Request(msgspec.Struct):
    """A row with its position in the trace, from 0. That is its id too if the row has none."""

    request_id: str
    position: int
    row: Row

    @property
    def block_size(self) -> int:
        """The usual size for the row's form, unless only another power of two fits its length."""
        usual = _MOONCAKE_BLOCK_SIZE if self.row.chat_id is None else _BAILIAN_BLOCK_SIZE
        length = self.row.input_length or 0
        num_blocks = len(self.row.hash_ids)
        # A trace may or may not give its last, partial block a hash id.
        if num_blocks in (_blocks_needed(length, usual), length // usual):
            return usual
        for size in _BLOCK_SIZES:
            if _blocks_needed(length, size) == num_blocks:
                return size
        return usual

    @property
    def tokens(self) -> int:
        """The prompt's length. A row with no `input_length` has a count for each block."""
        length = self.row.input_length
        return self.tokens_in(len(self.row.hash_ids)) if length is None else length

    def tokens_in(self, blocks: int) -> int:
        """The tokens in the first `blocks` blocks. The request's last block may be partial."""
        if self.row.block_token_counts is not None:
            return sum(self.row.block_token_counts[:blocks])
        return min(blocks * self.block_size, self.tokens)


def _blocks_needed(tokens: int, block_size: int) -> int:
    return (tokens + block_size - 1) // block_size


_decode_row = msgspec.json.Decoder(Row, strict=False).decode


class Trace:
    """The requests in a trace file. Each iteration reads the file from its start.

    Args:
        path: The file, which may be gzipped.
        progress: Called now and then with the fraction of the file that has been read.
    """

    def __init__(self, path: Path, progress: Callable[[float], None] = lambda done: None) -> None:
        self.path = path
        self._progress = progress

    def __iter__(self) -> Iterator[Request]:
        for position, (line, text) in enumerate(self._lines()):
            try:
                row = _parse(text)
            except (ValueError, msgspec.DecodeError, RecursionError) as error:
                raise UserError(f"{self.path}, line {line}: {_describe(error, text)}") from None
            name = position if row.request_id is None else row.request_id
            yield Request(str(name), position, row)

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yield the number and the text of each line that is not blank."""
        line_number = 0
        with open_input(self.path) as file:
            size = max(1, os.fstat(file.fileno()).st_size)
            try:
                with _as_text(file) as lines:
                    while line := lines.readline(MAX_LINE_CHARS + 1):
                        line_number += 1
                        if len(line) > MAX_LINE_CHARS:
                            raise ValueError(f"it is over {MAX_LINE_CHARS:,} characters long")
                        text = line.lstrip("\ufeff").strip()
                        if text:
                            yield line_number, text
                        if line_number % _LINES_BETWEEN_PROGRESS == 0:
                            self._progress(file.tell() / size)
            except ValueError as error:
                raise UserError(f"{self.path}, line {line_number}: {error}") from None
            except (OSError, EOFError, zlib.error) as error:
                raise UserError(
                    f"cannot read {self.path} after line {line_number}: {error}"
                ) from None


def _as_text(file: BinaryIO) -> TextIO:
    """Decompress and decode `file`, as its first bytes require."""
    is_gzipped = file.read(2) == _GZIP_MAGIC
    file.seek(0)
    data = gzip.GzipFile(fileobj=file) if is_gzipped else file
    is_utf16 = data.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    data.seek(0)
    # With "replace", a stray byte fails only its own row, and only in a field that is read.
    return io.TextIOWrapper(data, "utf-16" if is_utf16 else "utf-8", "replace")


def _parse(text: str) -> Row:
    row = _decode_row(text)
    counts = row.block_token_counts
    if counts is None and row.input_length is None:
        raise ValueError("field input_length: it is missing")
    if counts is not None and len(counts) != len(row.hash_ids):
        raise ValueError(
            f"field block_token_counts: {len(counts)} counts for {len(row.hash_ids)} hash_ids"
        )
    if isinstance(row.request_id, str) and "\ufffd" in row.request_id:
        raise ValueError("field request_id: it is not UTF-8. Save the file as UTF-8")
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
