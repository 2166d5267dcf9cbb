"""A program's output as Docker and Kubernetes save it, turned back into what the program wrote."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

# The start of a line from one of vLLM's loggers, after any prefix. No quote may come before, so a
# log that someone pasted into a prompt does not match.
VLLM_LINE = re.compile(
    r'(?P<prefix>[^"{]{0,400}?)(?:DEBUG|INFO|WARNING|ERROR|CRITICAL) '
    r"(?P<time>\d\d-\d\d \d\d:\d\d:\d\d)\S* \[\S+\] "
)
_LOG_RECORD_START = '{"asctime":'  # vLLM's log in its JSON format
_DOCKER_RECORD_START = '{"log":'
_RECORD_STARTS = (_LOG_RECORD_START, _DOCKER_RECORD_START)
_COLOUR = re.compile(r"\x1b\[[\d;]*[a-zA-Z]")
_TIME = r"\d{4}-\d\d-\d\dT[\d:.]+(?:Z|[+-]\d\d:\d\d) "
# `kubectl logs --prefix` or `docker compose logs`, then `--timestamps`, then a node's own format.
_CONTAINER_PREFIX = re.compile(
    r"(?P<container>\[pod/\S+\] |[\w.-]+ +\| )?"
    rf"(?:(?P<time>{_TIME})(?:(?P<stream>stdout|stderr) (?P<tag>[FP]) )?)?"
)
_DOCKER_PIECE_BYTES = 16_384
_TIME_BYTES = re.compile(_TIME.encode())


class Line(NamedTuple):
    """A line of a file.

    Attributes:
        number: the line's number, from 1.
        text: None if the line is too long to be held.
        source: the container that wrote the line, or "" for a program with no name. None unless
            the line shows that the file is a program's output.
    """

    number: int
    text: str | None
    source: str | None = None


class _DockerRecord(msgspec.Struct):
    log: str
    stream: str


def as_written(lines: Iterable[Line]) -> Iterator[Line]:
    """The lines without colours and containers' prefixes. A line that was split is joined."""
    pieces: dict[tuple[str, str], list[str]] = {}  # of unfinished lines, by container and stream
    number = 0
    for line in lines:
        number, text, _ = line
        if text is None or (text[0] == "{" and not text.startswith(_RECORD_STARTS)):
            yield line
            continue
        if text.startswith(_LOG_RECORD_START):
            yield Line(number, text, "")
            continue
        piece = _docker_piece(text) if text.startswith("{") else _prefixed_piece(text)
        if piece is None:
            yield line
            continue
        key = (piece.container, piece.stream)
        pieces.setdefault(key, []).append(piece.text)
        if piece.ends_line:
            yield Line(number, _joined(pieces.pop(key)), piece.container)
    for (container, _), unfinished in pieces.items():
        yield Line(number, _joined(unfinished), container)


class _Piece(NamedTuple):
    """A line, or up to 16 KiB of a long line."""

    text: str
    container: str = ""
    stream: str = ""
    ends_line: bool = True


def _docker_piece(line: str) -> _Piece | None:
    try:
        record = msgspec.json.decode(line, type=_DockerRecord)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
    return _Piece(record.log, stream=record.stream, ends_line=record.log.endswith("\n"))


def _prefixed_piece(line: str) -> _Piece | None:
    line = _COLOUR.sub("", line)
    prefix = _CONTAINER_PREFIX.match(line)
    if not prefix or not prefix[0]:
        return _Piece(line) if VLLM_LINE.match(line) else None
    text = line[prefix.end() :]
    container = prefix["container"] or ""
    if prefix["tag"]:
        return _Piece(text.removesuffix("\n"), container, prefix["stream"], prefix["tag"] == "F")
    return _Piece(_without_inner_times(text) if prefix["time"] else text, container)


def _without_inner_times(text: str) -> str:
    """`docker logs --timestamps` puts a time before each piece of a long line."""
    data = text.encode(errors="surrogateescape")
    pieces = []
    start = 0
    while time := _TIME_BYTES.match(data, start + _DOCKER_PIECE_BYTES):
        pieces.append(data[start : time.start()])
        start = time.end()
    return b"".join([*pieces, data[start:]]).decode(errors="surrogateescape")


def _joined(pieces: list[str]) -> str:
    """The whole line. A piece may end within a character, so the bytes are decoded again."""
    data = "".join(pieces).encode(errors="surrogateescape")
    return _COLOUR.sub("", data.decode(errors="surrogateescape"))
