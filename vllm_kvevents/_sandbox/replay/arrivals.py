"""When each request of a workload arrives in a replay, which has steps and no clock.

If n requests had ended when a request arrived in the input, the request arrives in the replay once
n requests have ended. The queues then stay as long as they were, however long a real step took.
"""

from bisect import bisect_left
from itertools import groupby
from typing import NamedTuple

from ..._requests.request import Times
from ..._requests.workload import Operation, Verb, Workload


class Arrival(NamedTuple):
    """A request that arrives, or something that happens to a server.

    Attributes:
        operation: the request's admission, or the change of the server.
        times: the request's times.
        after_started: how many requests had got their first token when the request came.
        after_ended: how many requests had ended by then.
    """

    operation: Operation
    times: Times | None = None
    after_started: int = 0
    after_ended: int = 0


def arrivals(workload: Workload, operations: list[Operation]) -> list[Arrival]:
    """The arrivals among some of the workload's operations, in order."""
    times = _times(workload, operations)
    starts = sorted(own.first_token for own in times.values())
    ends = sorted(own.ended for own in times.values())

    def is_timed(operation: Operation) -> bool:
        return operation.verb is Verb.ADMIT and operation.subject in times

    found: list[Arrival] = []
    arriving = (operation for operation in operations if operation.verb <= Verb.ADMIT)
    for are_timed, in_a_row in groupby(arriving, is_timed):
        if not are_timed:
            found += map(Arrival, in_a_row)
            continue
        for operation in sorted(in_a_row, key=lambda admission: times[admission.subject].arrived):
            own = times[operation.subject]
            started, ended = bisect_left(starts, own.arrived), bisect_left(ends, own.arrived)
            found.append(Arrival(operation, own, started, ended))
    return found


def _times(workload: Workload, operations: list[Operation]) -> dict[int, Times]:
    """Each request's own times. If any request has none, all get their places in the list."""
    places: dict[int, Times] = {}
    for place, (verb, index) in enumerate(operations):
        if verb is Verb.ADMIT and workload.requests[index].is_routed:
            places[index] = Times(place, place, place, place)
        elif verb is Verb.FINISH and index in places:
            places[index] = places[index]._replace(ended=place)
    own = {index: times for index in places if (times := workload.requests[index].times)}
    return own if len(own) == len(places) else places
