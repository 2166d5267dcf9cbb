"""How a request's record names the request, its call and its blocks, in a bounded size."""

import hashlib
import re
from bisect import bisect_left

MAX_NAME_BYTES = 128
_DIGEST_CHARS = 16

# vLLM puts a sample's index before a call's id. After it come a prompt's index or a beam's step,
# and eight random digits.
_SAMPLE = re.compile(r"^\d+_(?=.)|(?:-[0-9a-f]{16,32}-beam-\d+)?(?:-[0-9a-f]{8})?$")
_PROMPT = re.compile(r"(cmpl-.+)-\d+|(chatcmpl-.+)_\d+", re.DOTALL)

# 1 to 8, and then four to each doubling: 10, 12, 14, 16, 20, 24 and so on.
_LANDMARKS = [1, 2, 3, *(step << power for power in range(40) for step in (4, 5, 6, 7))]


def bounded(name: str, limit: int = MAX_NAME_BYTES) -> str:
    """`name`, or its start and a digest if it has over `limit` bytes. Different names stay so."""
    if len(name) <= limit and name.isascii():
        return name
    # A lone surrogate would make a whole batch fail to encode.
    encoded = name.encode(errors="backslashreplace")
    if len(encoded) > limit:
        digest = hashlib.sha256(encoded).hexdigest()[:_DIGEST_CHARS]
        encoded = encoded[: limit - _DIGEST_CHARS - 1] + f"~{digest}".encode()
    return encoded.decode(errors="ignore")


def call_of(request_id: str) -> str:
    """The id that a client's call has on every server, from that of one of its requests."""
    call = _SAMPLE.sub("", request_id)
    numbered = _PROMPT.fullmatch(call)
    return numbered[1] or numbered[2] if numbered else call


def landmark_depths(blocks: int) -> list[int]:
    """The blocks of a prompt, counted from 1, whose hashes its record gives. The last is one.

    They show which prompts start alike, to a subscriber that has not seen their stores.
    """
    return [*_LANDMARKS[: bisect_left(_LANDMARKS, blocks)], blocks] if blocks else []
