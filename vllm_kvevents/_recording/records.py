"""Format 1: its records, their frames, and the marks at which reading resumes after damage.

The format has been released, so add to it only what its readers may ignore.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, BinaryIO, NamedTuple

import msgspec
from msgspec import msgpack

from ..schema import AllBlocksCleared, BlockStored, Event, KVEventBatch

MAGIC = b"\x89KVEV\r\n"
VERSION = 1
HEADER = MAGIC + bytes([VERSION])
FRAME = struct.Struct(">II")  # the compressed body's length, and its CRC-32
RAW_DEFLATE = -15

# Well below the wire's limit, because a crafted payload takes many times its size once decoded.
MAX_PAYLOAD_BYTES = 8 << 20
MAX_RECORD_BYTES = MAX_PAYLOAD_BYTES + (64 << 10)  # compressed or not
MAX_SNAPSHOT_BYTES = 256 << 20
MAX_SNAPSHOT_BATCHES = 1 << 20
MAX_SNAPSHOT_ITEMS = 1 << 24

# The fields of a store that reveal a prompt, with their empty values. Extra keys hold cache salts
# and image hashes.
PROMPT_FIELDS: dict[str, Any] = {"token_ids": [], "lookahead_token_ids": None, "extra_keys": None}

_Size = Annotated[int, msgspec.Meta(ge=0)]


class Capacity(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """The sizes of one engine's caches, as its server states them. 0 means "not stated"."""

    blocks: _Size = 0  # vLLM's num_gpu_blocks
    block_size: _Size = 0
    memory_bytes: _Size = 0  # what those blocks take on each GPU
    offload_blocks: _Size = 0


class FileRecord(msgspec.Struct, omit_defaults=True, gc=False):
    """A record of any type. A field that the record's type does not use keeps its default."""

    type: str
    time: float  # by the recorder's clock
    source: str = ""
    rank: int = 0
    topic: str = ""
    seq: int = 0
    payload: bytes = b""
    missed: int | None = None
    reason: str = ""
    tokens: bool = False
    replayed: bool = False  # a batch from before the recording's start
    capacity: Capacity | None = None
    left: bool = False
    joined: bool | None = None  # None in files from before 0.2
    cache_unknown: bool = False
    settled: bool = False
    carried: bool = False  # the record repeats the state that the previous file ended in
    format: int = 0  # the header's version again, under a checksum
    key_id: str = ""  # names the key that the file's hashes are stored under
    series: str = ""  # the id that the files of one recorder's folder share
    number: int = 0  # the file's place in its series, from 1
    previous_size: int = 0  # the size of the previous file
    previous_time: float = 0.0  # no earlier file has a batch from after this
    previous_earliest: float | None = None  # the previous file has no batch from before this


def without_prompt(event: Event) -> Event:
    """The event without its `PROMPT_FIELDS`."""
    if not isinstance(event, BlockStored):
        return event
    if not (event.token_ids or event.extra_keys or event.lookahead_token_ids):
        return event
    return msgspec.structs.replace(event, **PROMPT_FIELDS)


def num_items(batch: KVEventBatch) -> int:
    """The number of events and hashes. Unlike the payload's size, this bounds the memory used."""
    count = len(batch.events) + len(batch.unknown_events)
    for event in batch.events:
        if not isinstance(event, AllBlocksCleared):
            count += len(event.block_hashes)
    return count


# The errors that damaged bytes can cause.
DAMAGE = (ValueError, msgspec.DecodeError, zlib.error, RecursionError)

# A mark is not compressed, so a reader can search for its `type` field. Before the field come the
# frame's head, five bytes that start a stored DEFLATE block, and one byte that starts a map.
_MARK = b"\xa4type\xa4mark"
_BYTES_BEFORE_MARK = FRAME.size + 5 + 1
_MAX_MARK_BYTES = 1024
_SEARCH_BYTES = 1 << 20
_END_OF_BODY = b"\x00\x00\xff\xff"  # what a sync flush writes
_MAX_ENDS_TRIED = 16

_decode_record = msgpack.Decoder(FileRecord).decode


class Damage(NamedTuple):
    """Bytes that cannot be read. `end` is where reading resumes, or None if it cannot."""

    start: int
    end: int | None
    cause: str


def frame(body: bytes) -> bytes:
    """A compressed body, with its length and checksum before it."""
    return FRAME.pack(len(body), zlib.crc32(body)) + body


def mark_frame(mark: FileRecord) -> bytes:
    """The frame of a mark. Later frames must not refer to data from before the mark."""
    stored = zlib.compressobj(0, wbits=RAW_DEFLATE)
    plain = msgpack.encode(msgspec.to_builtins(mark))  # a dict gets the shortest kind of map
    return frame(stored.compress(plain) + stored.flush(zlib.Z_SYNC_FLUSH))


class FrameReader:
    """Reads the first `size` bytes of a recording. `offset` is where the current frame starts."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self.offset = len(HEADER)
        self._file = file
        self._size = size

    def __iter__(self) -> Iterator[FileRecord | Damage]:
        """Yield each record and each damaged part. A last frame that is cut short is neither."""
        while True:
            try:
                yield from self._records()
                return
            except DAMAGE as error:
                mark = self._next_mark()
                yield Damage(self.offset, mark, str(error))
                if mark is None:
                    return
                self.offset = mark

    def _records(self) -> Iterator[FileRecord]:
        file = self._file
        file.seek(self.offset)
        inflate = zlib.decompressobj(RAW_DEFLATE)
        while self.offset + FRAME.size <= self._size:
            head = file.read(FRAME.size)
            if len(head) < FRAME.size:
                return  # the file has shrunk
            length, checksum = FRAME.unpack(head)
            if not 0 < length <= MAX_RECORD_BYTES:
                raise ValueError(f"a record claims {length:,} bytes")
            end = self.offset + FRAME.size + length
            if end > self._size:
                rest = file.read(self._size - self.offset - FRAME.size)
                if _holds_a_whole_body(rest, checksum):
                    raise ValueError(f"a record claims {length:,} bytes")
                return
            body = file.read(length)
            if zlib.crc32(body) != checksum:
                raise ValueError("wrong checksum")
            plain = inflate.decompress(body, MAX_RECORD_BYTES + 1)
            if len(plain) > MAX_RECORD_BYTES:
                raise ValueError(f"a record unpacks to over {MAX_RECORD_BYTES:,} bytes")
            if inflate.unused_data:
                raise ValueError("the compressed stream ends early")
            record = _decode_record(plain)
            yield record
            self.offset = end
            if record.type == "end":
                if end < self._size:
                    raise ValueError("data follows its end")
                return

    def _next_mark(self) -> int | None:
        """The offset of the first whole mark after the current frame's start."""
        descriptor = self._file.fileno()
        start = self.offset + 1
        piece = _MAX_MARK_BYTES  # starts small and doubles, so that a near mark costs little
        while start < self._size:
            data = os.pread(descriptor, min(piece + _MAX_MARK_BYTES, self._size - start), start)
            for found in _find_all(data, _MARK):
                at = found - _BYTES_BEFORE_MARK
                if at >= 0 and _starts_with_a_frame(data[at : at + _MAX_MARK_BYTES]):
                    return start + at
            start += piece
            piece = min(2 * piece, _SEARCH_BYTES)
        return None


def _holds_a_whole_body(rest: bytes, checksum: int) -> bool:
    """Whether `rest`, the bytes after a frame's head, start with a whole body.

    If so, a frame that runs past the end of the file has a wrong length, and was not cut short.
    """
    for found in islice(_find_all(rest, _END_OF_BODY), _MAX_ENDS_TRIED):
        end = found + len(_END_OF_BODY)
        if zlib.crc32(rest[:end]) == checksum or _starts_with_a_frame(rest[end:]):
            return True
    return False


def _starts_with_a_frame(data: bytes) -> bool:
    if len(data) < FRAME.size:
        return False
    length, checksum = FRAME.unpack_from(data)
    body = data[FRAME.size : FRAME.size + length]
    return bool(0 < length == len(body) and zlib.crc32(body) == checksum)


def _find_all(data: bytes, wanted: bytes) -> Iterator[int]:
    found = data.find(wanted)
    while found >= 0:
        yield found
        found = data.find(wanted, found + 1)
