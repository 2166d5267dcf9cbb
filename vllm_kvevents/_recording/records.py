"""Format 1. It has been released: add to it only what its readers may ignore."""

import struct

import msgspec

from ..schema import MAX_PAYLOAD_BYTES

MAGIC = b"\x89KVEV\r\n"
VERSION = 1
FRAME = struct.Struct(">II")  # the compressed body's length, and its CRC-32
RAW_DEFLATE = -15

MAX_RECORD_BYTES = MAX_PAYLOAD_BYTES + (1 << 20)  # compressed or not
MAX_SNAPSHOT_BYTES = 256 << 20
MAX_SNAPSHOT_BATCHES = 1 << 20


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    """One of every type. A field that a type does not use keeps its default."""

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
