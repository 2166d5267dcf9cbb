"""How a request's record names the request, its call and its blocks, in a bounded size."""

import hashlib
import re
from bisect import bisect_left

MAX_NAME_BYTES = 128
_DIGEST_CHARS = 16

# vLLM makes a request's id from the id of the client's call. In front it puts the sample's index.
# Behind it puts the prompt's index or the beam's step, and then eight random hex digits.
_SAMPLE = re.compile(r"^\d+_(?=.)|-(?:[0-9a-f]{16,32}-beam-\d+(?:-[0-9a-f]{8})?|[0-9a-f]{8})$")
_PROMPT = re.compile(r"(cmpl-.+)-\d+|(chatcmpl-.+)_\d+", re.DOTALL)

# 1 to 8, and then four to each doubling: 10, 12, 14, 16, 20, 24 and so on.
_LANDMARKS = [1, 2, 3, *(step << power for power in range(40) for step in (4, 5, 6, 7))]


def bounded(name: str, limit: int = MAX_NAME_BYTES) -> str:
    """`name`, or its start and a digest if it has over `limit` bytes.

    The digest keeps different names different.
    """
    if len(name) <= limit and name.isascii():
        return name
    # A lone surrogate would make a whole batch fail to encode.
    encoded = name.encode(errors="backslashreplace")
    if len(encoded) > limit:
        digest = hashlib.sha256(encoded).hexdigest()[:_DIGEST_CHARS]
        encoded = encoded[: limit - _DIGEST_CHARS - 1] + f"~{digest}".encode()
    return encoded.decode(errors="ignore")


def call_of(request_id: str) -> str:
    """The id of the client's call that a request belongs to. It is the same on every server."""
    call = _SAMPLE.sub("", request_id)
    numbered = _PROMPT.fullmatch(call)
    if numbered is None:
        return call
    return numbered[1] or numbered[2]


def landmark_depths(blocks: int) -> list[int]:
    """The positions, counted from 1, of the prompt's blocks whose hashes an admission gives.

    The last block is always among these landmarks. They show which prompts start alike, even to
    a subscriber that has not seen the prompts' stores.
    """
    if not blocks:
        return []
    depths = _LANDMARKS[: bisect_left(_LANDMARKS, blocks)]
    depths.append(blocks)
    return depths
