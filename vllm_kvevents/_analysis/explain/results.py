"""What is known of one request. `explain --json` prints these structs."""

import msgspec

from ..._requests.request import RequestFacts
from ...schema import Admission
from .divergence import Divergence
from .phases import CallTime


class Step(msgspec.Struct):
    """Consecutive blocks that a request came by in the same way."""

    time: float
    what: str  # reused, loaded, computed, recomputed, in_place or unlabelled
    blocks: int
    tokens: int
    cause: str | None = None
    held_by: str | None = None
    evicted_seconds: float | None = None
    load_seconds: float | None = None
    own_blocks: bool = False  # the request had these blocks before, and lost them
    inferred: bool = False  # a hit that was not reported, known from the first store's parent


class Hit(msgspec.Struct):
    """What the request did not have to compute when it was first admitted."""

    blocks: int | None
    tokens: int | None
    ended_by: str | None = None  # the cause of its first NEW block
    held_by: str | None = None
    evicted_seconds: float | None = None
    handed_over_tokens: int = 0  # the part that its call's prefill server supplied


class Overlap(msgspec.Struct):
    """An earlier request, and the length of the prefix that it shares."""

    request_id: str
    blocks: int
    tokens: int
    source: str
    rank: int
    time: float


class EngineRequest(msgspec.Struct):
    """One request on one engine. A client's call can make several."""

    request_id: str
    source: str
    rank: int
    topic: str
    hit: Hit
    timeline: list[Step]
    overlaps: list[Overlap]
    # None if its miss was new content, or an eviction or the routing explains it. But if
    # `undiagnosed` gives a reason, it is not known.
    divergence: Divergence | None
    undiagnosed: str | None
    admission: Admission | None  # its first, without the hashes
    facts: RequestFacts


class RecordedRequest(msgspec.Struct, tag_field="kind", tag="recording"):
    """All that a recording says of the id that the user gave."""

    request_id: str
    requests: list[EngineRequest]
    incomplete: list[str]
    time: CallTime | None = None


class Related(msgspec.Struct):
    """Another request in a trace.

    `blocks` and `tokens` measure the prefix that it shares with the explained request, and the
    fractions are shares of the explained request. The other fields are its own.
    """

    request_id: str
    blocks: int
    tokens: int
    block_fraction: float
    token_fraction: float
    position: int
    timestamp: float | None
    input_length: int
    chat_id: str | None
    turn: int | None


class TracedRequest(msgspec.Struct, tag_field="kind", tag="trace"):
    """The explained request's own row, and the requests that are related to it."""

    request_id: str
    position: int
    timestamp: float | None
    blocks: int
    input_length: int
    output_length: int | None
    chat_id: str | None
    parent_chat_id: str | None
    turn: int | None
    type: str | None
    overlaps: list[Related]
    neighbors: list[Related]
    parent: Related | None
    notes: list[str]
    read_as: list[str]  # the form and block size that the files were taken to have
