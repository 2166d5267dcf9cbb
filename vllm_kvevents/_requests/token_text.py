"""Token ids as a string with one character for each, which Python searches and hashes quickly."""

import codecs
import hashlib
import sys
from array import array

_decode_utf_32 = codecs.utf_32_le_decode if sys.byteorder == "little" else codecs.utf_32_be_decode
_CHARACTERS = sys.maxunicode + 1
_FIRST_STEP = 16
_GROWTH = 16
_PAST_VOCABULARIES = 0x100000


def as_text(token_ids: list[int]) -> str:
    """The tokens as characters. No vocabulary is so large that two tokens share a character."""
    try:
        return _decode_utf_32(array("I", token_ids), "surrogatepass", True)[0]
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
    same = 0
    unsure = min(len(one) - one_start, len(other) - other_start)  # the tokens after `same`
    while unsure > 0:
        # A step copies its tokens, so no step is much longer than the run so far.
        step = min((unsure + 1) // 2, _FIRST_STEP + _GROWTH * same)
        start = one_start + same
        if other.startswith(one[start : start + step], other_start + same):
            same += step
            unsure -= step
        else:
            unsure = step - 1
    return same


def common_run_back(one: str, one_end: int, other: str, other_end: int, most: int) -> int:
    """How many tokens, up to `most`, are the same just before these two positions."""
    if most <= 0:
        return 0
    ours = one[one_end - most : one_end][::-1]
    return common_run(ours, 0, other[other_end - most : other_end][::-1], 0)
