"""Writes recordings from docs/recording-format.md alone, with none of the product's code."""

import struct
import zlib

from msgspec import msgpack

MAGIC = b"\x89KVEV\r\n"
HEADER = MAGIC + b"\x01"
FRAME_HEAD = struct.Struct(">II")  # the body's length and its CRC-32

MAX_EVENT_BYTES = 8 << 20
MAX_BODY_BYTES = (8 << 20) + (64 << 10)
MAX_SNAPSHOT_BYTES = 256 << 20
MAX_SNAPSHOT_PARTS = 1 << 20
MAX_SNAPSHOT_ITEMS = 1 << 24  # events and hashes


def frame(content):
    """A frame that inflates to `content`. It refers to no earlier one, so it can be repeated."""
    deflate = zlib.compressobj(1, wbits=-15)
    body = deflate.compress(content) + deflate.flush(zlib.Z_SYNC_FLUSH)
    return FRAME_HEAD.pack(len(body), zlib.crc32(body)) + body


def record_frame(kind, **fields):
    return frame(msgpack.encode({"type": kind, "time": 0.0, **fields}))


def read(data):
    """Every record of a whole file, as the first release read them: as one DEFLATE stream."""
    assert data.startswith(HEADER)
    inflate = zlib.decompressobj(-15)
    records = []
    offset = len(HEADER)
    while offset < len(data):
        length, checksum = FRAME_HEAD.unpack_from(data, offset)
        offset += FRAME_HEAD.size + length
        body = data[offset - length : offset]
        assert zlib.crc32(body) == checksum
        records.append(msgpack.decode(inflate.decompress(body)))
    return records
