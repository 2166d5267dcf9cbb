"""Token ids as a string with one character for each, which Python searches and hashes quickly."""

import codecs
import hashlib
import sys
from array import array

_decode_utf_32 = codecs.utf_32_le_decode if sys.byteorder == "little" else codecs.utf_32_be_decode
_CHARACTERS = sys.maxunicode + 1
_FIRST_STEP = 16
_GROWTH = 8
_PAST_VOCABULARIES = 0x100000


def as_text(token_ids: list[int]) -> str:
    """The tokens as characters. No vocabulary is so large that two tokens share a character."""
    packed = array("I")
    add = packed.fromlist if isinstance(token_ids, list) else packed.extend  # the first is quicker
    try:
        add(token_ids)
        return _decode_utf_32(packed, "surrogatepass", True)[0]
    except (OverflowError, UnicodeDecodeError):
        return "".join(chr(token % _CHARACTERS) for token in token_ids)


def as_token_ids(text: str) -> list[int]:
    """Undo `as_text`."""
    return list(map(ord, text))


def stand_in_text(name: str, length: int) -> str:
    """Tokens that no vocabulary has, and that differ from one name to the next."""
    digest = hashlib.sha256(name.encode(errors="replace")).digest()
    pattern = "".join(chr(_PAST_VOCABULARIES + number) for number in array("H", digest))
    return (pattern * (length // len(pattern) + 1))[:length]


def common_run(one: str, one_start: int, other: str, other_start: int) -> int:
    """How many tokens are the same from these two positions on."""
    shift = other_start - one_start
    limit = min(len(one), len(other) - shift)
    # All tokens before `start` are the same. A step copies its tokens, so the steps start short.
    start = one_start
    end = start + _FIRST_STEP
    while end <= limit and other.startswith(one[start:end], start + shift):
        start, end = end, end + _GROWTH * (end - start)
    if end > limit:
        end = limit + 1
    while end - start > 1:  # the run ends before `end`
        middle = (start + end) // 2
        if other.startswith(one[start:middle], start + shift):
            start = middle
        else:
            end = middle
    return start - one_start


def common_run_back(one: str, one_end: int, other: str, other_end: int, most: int) -> int:
    """How many tokens, up to `most`, are the same just before these two positions."""
    shift = other_end - one_end
    limit = one_end - most
    # The same search as in `common_run`. All tokens from `end` on are the same.
    end = one_end
    start = end - _FIRST_STEP
    while start >= limit and other.startswith(one[start:end], start + shift):
        start, end = start - _GROWTH * (end - start), start
    if start < limit:
        start = limit - 1
    while end - start > 1:  # the run starts after `start`
        middle = (start + end) // 2
        if other.startswith(one[middle:end], middle + shift):
            end = middle
        else:
            start = middle
    return one_end - end
