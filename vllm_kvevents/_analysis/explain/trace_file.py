"""Request traces in JSON Lines: Mooncake's form, Qwen Bailian's, and either with sidecar fields."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from ..._errors import UserError
from ..._files import open_input
from ..._text import printable

MAX_LINE_CHARS = 16 << 20
_MOONCAKE_BLOCK, _BAILIAN_BLOCK = 512, 16

_Size = Annotated[int, msgspec.Meta(ge=0, le=1 << 53)]


class Row(msgspec.Struct):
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
    request_id: str
    position: int
    row: Row

    @property
    def block_size(self) -> int:
        """That of the row's form, unless only another power of two fits its length."""
        usual = _MOONCAKE_BLOCK if self.row.chat_id is None else _BAILIAN_BLOCK
        length, count = self.row.input_length or 0, len(self.row.hash_ids)
        if count in (-(-length // usual), length // usual):
            return usual
        sizes = (_BAILIAN_BLOCK, _MOONCAKE_BLOCK, *(1 << power for power in range(14)))
        return next((size for size in sizes if -(-length // size) == count), usual)

    @property
    def tokens(self) -> int:
        length = self.row.input_length
        return self.tokens_in(len(self.row.hash_ids)) if length is None else length

    def tokens_in(self, blocks: int) -> int:
        """The tokens of the first `blocks`, of which the request's last may be partial."""
        if self.row.block_token_counts is not None:
            return sum(self.row.block_token_counts[:blocks])
        return min(blocks * self.block_size, self.tokens)


_decode_row = msgspec.json.Decoder(Row, strict=False).decode


class Trace:
    """Each iteration reads the file from its start. `progress` gets the fraction read."""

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
        line = 0
        with open_input(self.path) as file:
            size = max(1, os.fstat(file.fileno()).st_size)
            try:
                packed = file.read(2) == b"\x1f\x8b"
                file.seek(0)
                data = gzip.GzipFile(fileobj=file) if packed else file
                wide = data.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
                data.seek(0)
                # A stray byte then fails its own row, if it is in a field that is read.
                with io.TextIOWrapper(data, "utf-16" if wide else "utf-8", "replace") as lines:
                    while text := lines.readline(MAX_LINE_CHARS + 1):
                        line += 1
                        if len(text) > MAX_LINE_CHARS:
                            raise ValueError(f"it is over {MAX_LINE_CHARS:,} characters long")
                        if text := text.lstrip("\ufeff").strip():
                            yield line, text
                        if not line % 256:
                            self._progress(file.tell() / size)
            except ValueError as error:
                raise UserError(f"{self.path}, line {line}: {error}") from None
            except (OSError, EOFError, zlib.error) as error:
                raise UserError(f"cannot read {self.path} after line {line}: {error}") from None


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
    text = printable(str(error))
    if found := re.fullmatch(r"(.*) - at `\$\.(.*)`", text):
        return f"field {found[2]}: {found[1]}"
    if found := re.fullmatch(r"Object missing required field `(.*)`", text):
        return f"field {found[1]}: it is missing"
    if found := re.search(r"\(byte (\d+)\)", text):
        before = row.encode()[: int(found[1])][-4096:]
        if keys := re.findall(rb'"(\w{1,64})"\s*:', before):
            return f"at or after field {keys[-1].decode()}: {text}"
    if isinstance(error, msgspec.DecodeError | RecursionError):
        return f"{text}. A trace has one JSON object on each line"
    return text
