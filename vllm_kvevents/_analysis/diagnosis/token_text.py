"""Token ids as a string with one character for each, which Python searches and hashes quickly."""

import sys
from array import array

_UTF_32 = "utf-32-le" if sys.byteorder == "little" else "utf-32-be"
_CHARACTERS = sys.maxunicode + 1
_FIRST_STRIDE = 32


def as_text(token_ids: list[int]) -> str:
    """The tokens as characters. No vocabulary is so large that two would share one."""
    try:
        return array("I", token_ids).tobytes().decode(_UTF_32, "surrogatepass")
    except (OverflowError, UnicodeDecodeError):
        return "".join(chr(token % _CHARACTERS) for token in token_ids)


def as_token_ids(text: str) -> list[int]:
    """Undo `as_text`."""
    return list(map(ord, text))


def common_run(one: str, one_start: int, other: str, other_start: int) -> int:
    """How many tokens are the same from these two positions on."""
    most = min(len(one) - one_start, len(other) - other_start)
    same = 0
    stride = _FIRST_STRIDE
    is_growing = True  # the stride grows until the first difference, and then halves in on it
    while stride and same < most:
        step = min(stride, most - same)
        piece = one[one_start + same : one_start + same + step]
        if other.startswith(piece, other_start + same):
            same += step
        else:
            is_growing = False
        stride = 4 * stride if is_growing else (step + 1) // 2 if step > 1 else 0
    return same


def common_run_back(one: str, one_end: int, other: str, other_end: int, most: int) -> int:
    """How many tokens, up to `most`, are the same just before these two positions."""
    if most <= 0:
        return 0
    ours = one[one_end - most : one_end][::-1]
    return common_run(ours, 0, other[other_end - most : other_end][::-1], 0)
