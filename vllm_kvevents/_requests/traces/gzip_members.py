"""Decompresses a gzip file whose writer has not finished, or crashed and then appended to it.

`gzip.GzipFile` would read the member after a cut member as more of the cut member's data.
"""

import io
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

MAGIC = b"\x1f\x8b\x08"
_WITH_GZIP_HEADER = zlib.MAX_WBITS | 16
_PIECE_BYTES = 1 << 14


class GzipMembers(io.RawIOBase):
    """The data of all members, with a line break after each member that is cut short.

    Reading raises `zlib.error` if the file is corrupt in another way.

    Attributes:
        is_cut: whether a member that was cut short has been read.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.is_cut = False
        self._parts = filter(None, self._decompress(file))
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(next(self._parts, b""))
        size = min(len(buffer), len(self._unread))
        buffer[:size] = self._unread[:size]
        self._unread = self._unread[size:]
        return size

    def _decompress(self, file: BinaryIO) -> Iterator[bytes]:
        member = None  # the decompressor of the member that has not ended yet
        position = file.tell()
        while ahead := file.read(_PIECE_BYTES + len(MAGIC)):
            if member is not None and _starts_a_member(ahead):
                self.is_cut = True
                member = None
                yield b"\n"
            # A piece ends where another member may start.
            next_magic = ahead.find(MAGIC, 1)
            piece = ahead[: next_magic if next_magic > 0 else _PIECE_BYTES]
            position = file.seek(position + len(piece))
            while piece := (piece if member else piece.lstrip(b"\0")):  # zeros may pad a member
                member = member or zlib.decompressobj(_WITH_GZIP_HEADER)
                yield member.decompress(piece)
                piece = member.unused_data
                if member.eof:
                    member = None
        if member is not None:
            self.is_cut = True


def _starts_a_member(data: bytes) -> bool:
    """Compressed data can hold the magic bytes by chance, but what follows is then invalid."""
    if not data.startswith(MAGIC):
        return False
    up_to_next_magic = MAGIC + data[len(MAGIC) :].partition(MAGIC)[0]
    try:
        return bool(zlib.decompressobj(_WITH_GZIP_HEADER).decompress(up_to_next_magic))
    except zlib.error:
        return False
