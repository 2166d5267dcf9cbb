"""Where a call's time went, over all of its engine requests. `explain --json` prints these."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from ...schema import Admission
from ...updates import StreamId
from ..accounting.entries import LAST_TIME, Entry


class Phase(msgspec.Struct):
    """A stretch of one engine request's time, by that engine's clock."""

    what: str  # queue, transfer, prefill or decode
    request_id: str
    source: str
    rank: int
    time: float
    seconds: float


class CallTime(msgspec.Struct):
    """From the first arrival at any server until the last store.

    Attributes:
        start: that arrival.
        total_seconds: until the last block was stored. Later tokens filled no block.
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


class Leg(NamedTuple):
    """One engine request of a call."""

    request_id: str
    stream: StreamId
    admission: Admission | None
    prompt_done_at: float  # the time of the last store that has a part of its prompt
    entries: Sequence[Entry]


def call_time(legs: Sequence[Leg]) -> CallTime | None:
    """None unless every engine has said when its request arrived."""
    by_leg = [list(_phases(leg)) for leg in legs]
    if not all(by_leg):
        return None
    phases = sorted((phase for each in by_leg for phase in each), key=lambda phase: phase.time)
    start = phases[0].time
    covered_until = start
    between = 0.0
    for phase in phases:
        between += max(0.0, phase.time - covered_until)
        covered_until = max(covered_until, phase.time + phase.seconds)
    spans_servers = len({leg.stream.source for leg in legs}) > 1
    return CallTime(start, covered_until - start, between, phases, spans_servers, _skew(phases))


def _phases(leg: Leg) -> Iterator[Phase]:
    admission = leg.admission
    if admission is None or admission.arrived_at is None or admission.queue_seconds is None:
        return
    if not (0 <= admission.arrived_at <= LAST_TIME and 0 <= admission.queue_seconds <= LAST_TIME):
        return
    admitted_at = admission.arrived_at + admission.queue_seconds
    ends = {"queue": admitted_at}
    for entry in leg.entries:
        if entry.load_seconds is not None and 0 <= entry.load_seconds < math.inf:
            ends.setdefault("transfer", admitted_at + entry.load_seconds)
    ends["prefill"] = leg.prompt_done_at
    if leg.entries[-1].time > leg.prompt_done_at:
        ends["decode"] = leg.entries[-1].time
    time = admission.arrived_at
    for what, end in ends.items():
        seconds = max(0.0, end - time)
        yield Phase(what, leg.request_id, leg.stream.source, leg.stream.rank, time, seconds)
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
