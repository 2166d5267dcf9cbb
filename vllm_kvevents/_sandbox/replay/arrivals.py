"""When each request of a workload arrives in a replay, which has steps and no clock.

A request arrives once as many requests have ended as had before it in the input. That keeps the
number under way, and so the queues, as they were, whatever a step took.
"""

from bisect import bisect_left
from itertools import groupby
from typing import NamedTuple

from ..._analysis.plan.workload import Action, Step, Times, Workload


class Arrival(NamedTuple):
    """A request, or something that happens to a server.

    Attributes:
        step: which it is.
        times: the request's.
        after_started: how many requests had got their first token when it came.
        after_ended: how many had ended.
    """

    step: Step
    times: Times | None = None
    after_started: int = 0
    after_ended: int = 0


def arrivals(workload: Workload, steps: list[Step]) -> list[Arrival]:
    """Those of some of the workload's steps, in order."""
    times = _times(workload, steps)
    starts = sorted(each.first_token for each in times.values())
    ends = sorted(each.ended for each in times.values())

    def is_timed(step: Step) -> bool:
        return step.action is Action.ADMIT and step.subject in times

    found: list[Arrival] = []
    for are_timed, run in groupby(
        (each for each in steps if each.action <= Action.ADMIT), is_timed
    ):
        if not are_timed:
            found += map(Arrival, run)
            continue
        for step in sorted(run, key=lambda step: times[step.subject].arrived):
            own = times[step.subject]
            after = bisect_left(starts, own.arrived), bisect_left(ends, own.arrived)
            found.append(Arrival(step, own, *after))
    return found


def _times(workload: Workload, steps: list[Step]) -> dict[int, Times]:
    """Each request's own, or if any has none, its places among the steps."""
    places: dict[int, Times] = {}
    for place, (action, subject) in enumerate(steps):
        if action is Action.ADMIT and workload.requests[subject].is_routed:
            places[subject] = Times(place, place, place, place)
        elif action is Action.FINISH and subject in places:
            places[subject].ended = place
    own = {number: times for number in places if (times := workload.requests[number].times)}
    return own if len(own) == len(places) else places
