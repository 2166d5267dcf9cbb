"""Where a call's time went, over all of its engine requests. `explain --json` prints these."""

import math
from collections.abc import Iterator, Sequence

import msgspec

from ..._requests.request import Request


class Phase(msgspec.Struct):
    """A stretch of one engine request's time, by that engine's clock."""

    what: str  # queue, transfer, prefill or decode
    request_id: str
    source: str
    rank: int
    time: float
    seconds: float


class CallTime(msgspec.Struct):
    """From the first arrival at any server until the last end.

    Attributes:
        start: that arrival.
        total_seconds: until the last of its requests ended.
        between_seconds: the part in which no engine had the request, such as a proxy's.
        phases: in the order of their start.
        spans_servers: the times come from more than one machine's clock.
        skew_seconds: by how much at least those clocks disagree, if a transfer seems to end
            before the blocks were computed.
    """

    start: float
    total_seconds: float
    between_seconds: float
    phases: list[Phase]
    spans_servers: bool
    skew_seconds: float | None


def call_time(requests: Sequence[Request]) -> CallTime | None:
    """None unless every engine has said when its request arrived, and they are of one call."""
    by_leg = [list(_phases(request)) for request in requests]
    if not all(by_leg) or len({(each.server, each.request_id) for each in requests}) < len(
        requests
    ):
        return None
    phases = sorted((phase for each in by_leg for phase in each), key=lambda phase: phase.time)
    start = phases[0].time
    covered_until = start
    between = 0.0
    for phase in phases:
        between += max(0.0, phase.time - covered_until)
        covered_until = max(covered_until, phase.time + phase.seconds)
    spans_servers = len({phase.source for phase in phases}) > 1
    return CallTime(start, covered_until - start, between, phases, spans_servers, _skew(phases))


def _phases(request: Request) -> Iterator[Phase]:
    time = request.arrived_at
    if time is None or request.admitted_at is None:
        return
    ends = {"queue": request.admitted_at}
    if request.load_seconds is not None:
        ends["transfer"] = request.admitted_at + request.load_seconds
    ends["prefill"] = request.first_token_at or request.ended_at or request.admitted_at
    if request.output_tokens != 1 and (request.ended_at or 0) > ends["prefill"]:
        ends["decode"] = request.ended_at or 0
    for what, end in ends.items():
        seconds = max(0.0, end - time)
        yield Phase(what, request.request_id, *request.stream[:2], time, seconds)
        time += seconds


def _skew(phases: Sequence[Phase]) -> float | None:
    transfers = [phase for phase in phases if phase.what == "transfer"]
    if not transfers:
        return None
    transfer = transfers[-1]
    computed_at = [
        phase.time + phase.seconds
        for phase in phases
        if phase.what == "prefill" and phase.source != transfer.source
    ]
    early = min(computed_at, default=-math.inf) - (transfer.time + transfer.seconds)
    return early if early > 0 else None
