"""What the labelling remembers about a request.

It is kept on the request itself, so it cannot outlive it, and is still there when a pool
caches a finished request's blocks late.
"""

import hashlib
import time
from dataclasses import dataclass

from vllm.v1.request import Request

MAX_REQUEST_ID_BYTES = 128
_DIGEST_CHARS = 16


@dataclass(slots=True)
class Load:
    """The tokens, `start` to `end`, that a connector supplies for one admission."""

    start: int
    end: int
    num_preemptions: int
    admitted_at: float
    seconds: float | None = None


def note_load(request: Request, start: int, end: int) -> None:
    """A connector will supply tokens `start` to `end` of this admission."""
    request._kvevents_load = Load(start, end, request.num_preemptions, time.monotonic())


def current_load(request: Request) -> Load | None:
    """The request's load, unless a preemption has since taken its blocks away."""
    load: Load | None = getattr(request, "_kvevents_load", None)
    return load if load is not None and load.num_preemptions == request.num_preemptions else None


def note_load_ready(request: Request) -> None:
    """The scheduler has learnt that an asynchronous load is over."""
    load = current_load(request)
    if load is not None:
        load.seconds = time.monotonic() - load.admitted_at


def note_load_result(request: Request) -> None:
    """Cut the load back to what arrived. The engine computes the rest."""
    load = current_load(request)
    if load is not None:
        load.end = min(load.end, request.num_computed_tokens)


def wire_id(request: Request) -> str:
    """The request's id within the limit. Clients choose most of it, and every store repeats it."""
    request_id = request.request_id
    if len(request_id) <= MAX_REQUEST_ID_BYTES and request_id.isascii():
        return request_id
    if not hasattr(request, "_kvevents_id"):
        # A lone surrogate would make the whole batch fail to encode.
        encoded = request_id.encode(errors="backslashreplace")
        if len(encoded) > MAX_REQUEST_ID_BYTES:
            digest = hashlib.sha256(encoded).hexdigest()[:_DIGEST_CHARS]
            encoded = encoded[: MAX_REQUEST_ID_BYTES - _DIGEST_CHARS - 1] + f"~{digest}".encode()
        request._kvevents_id = encoded.decode(errors="ignore")
    return request._kvevents_id
