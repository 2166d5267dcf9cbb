"""What the first bytes of a MessagePack value say, read without decoding the value."""

from typing import NamedTuple

from msgspec import Raw

Encoded = bytes | bytearray | memoryview | Raw

_SHORT_MAPS = range(0x80, 0x90)
_SHORT_ARRAYS = range(0x90, 0xA0)
_BINARY = range(0xC4, 0xC7)
_ARRAY_16 = 0xDC
_ARRAY_32 = 0xDD
_CONTAINER_MARKERS = bytes([*_SHORT_MAPS, *_SHORT_ARRAYS, *range(0xDC, 0xE0)])


class ArrayHeader(NamedTuple):
    """The number of items in an array, and the offset of the first."""

    length: int
    start: int


def array_header(value: Encoded) -> ArrayHeader | None:
    """The header of an array, or None if the value is something else."""
    data = memoryview(value)
    if not data:
        return None
    if data[0] in _SHORT_ARRAYS:
        return ArrayHeader(data[0] & 0x0F, 1)
    if data[0] == _ARRAY_16:
        return ArrayHeader(int.from_bytes(data[1:3]), 3)
    if data[0] == _ARRAY_32:
        return ArrayHeader(int.from_bytes(data[1:5]), 5)
    return None


def is_flat_array(value: Encoded) -> bool:
    """Whether the value is an array that does not start with another array or a map."""
    data = memoryview(value)
    marker = data[0]
    if marker in _SHORT_ARRAYS:
        start = 1
    elif marker == _ARRAY_16:
        start = 3
    elif marker == _ARRAY_32:
        start = 5
    else:
        return False
    return len(data) == start or data[start] not in _CONTAINER_MARKERS


def is_short_map(value: Encoded) -> bool:
    """Whether the value is a map of at most 15 entries."""
    return len(value) > 0 and memoryview(value)[0] in _SHORT_MAPS


def is_binary(value: Encoded) -> bool:
    """Whether the value is a string of bytes."""
    return memoryview(value)[0] in _BINARY


def most_containers(value: Encoded) -> int:
    """At least as many as the arrays and maps in it: other values may hold their marker bytes."""
    return len(value) - len(bytes(value).translate(None, _CONTAINER_MARKERS))
