"""The part of a long workload that vLLM's scheduler has the time to replay."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import msgspec

from ..._requests.request import Request
from ..._requests.window import blocks_to_settle, can_scale_down
from ..._requests.workload import Operation, Verb, Workload

# All replays of a check take about three minutes on two cores for this many requests, or for this
# many blocks.
MAX_REQUESTS = 6000
_REQUESTS_IN_TIME = 15_000
_BLOCKS_IN_TIME = 3_000_000  # of all groups together
_TIER_SLOWDOWN = 2.5


class ChosenRequests(NamedTuple):
    """The indices of some requests in their order, and the sample that those requests are of."""

    indices: list[int]
    sample: int


def select(workload: Workload, share_of_time: float = 1.0) -> ChosenRequests | None:
    """As many requests as replay in time, or None if all do.

    Of real servers these are the latest requests. If those could not fill the largest scenario,
    they are of fewer conversations and reach further back. Of a trace they are the first requests,
    which start from empty caches as the trace does.
    """
    requests = workload.requests
    admitted = (index for verb, index in workload.operations if verb is Verb.ADMIT)
    indices = [index for index in admitted if requests[index].is_routed]
    if workload.today is None:
        fitting = _how_many_fit(workload, indices, share_of_time)
        return ChosenRequests(indices[:fitting], 1) if fitting < len(indices) else None
    sample = workload.sample
    mean_tokens = sum(requests[index].prompt_tokens for index in indices) / len(indices)
    while True:
        latest = indices[-_how_many_fit(workload, indices[::-1], share_of_time) :]
        if len(latest) == len(indices):
            return ChosenRequests(indices, sample) if sample > workload.sample else None
        blocks = sum(_new_blocks(requests[index], workload) for index in latest)
        is_long_enough = blocks * sample >= blocks_to_settle(workload.engines)
        fewer = [index for index in indices if requests[index].is_in(2 * sample)]
        can_halve = can_scale_down(workload.engines, 2 * sample, mean_tokens)
        if is_long_enough or not can_halve or 4 * len(fewer) < len(latest):
            return ChosenRequests(latest, sample)
        indices, sample = fewer, 2 * sample


def part_of(workload: Workload, selection: ChosenRequests | None) -> Workload:
    """A workload of the selected requests, with totals of its own.

    The part is small enough to be sent to another process.
    """
    part = replace(workload, tree=workload.tree.without_hashes(), servers=None)
    if selection is None:
        return part
    new_index = {old: new for new, old in enumerate(selection.indices)}
    part.sample = selection.sample
    part.requests = []
    for old in selection.indices:
        request = workload.requests[old]
        tail = request.shared_tail if request.tail_of in new_index else 0
        tail_of = new_index.get(request.tail_of, 0)
        part.requests.append(msgspec.structs.replace(request, shared_tail=tail, tail_of=tail_of))
    _add_up(part, workload)

    start = workload.operations.index(Operation(Verb.ADMIT, selection.indices[0]))
    earlier = workload.operations[:start]
    part.operations = [move for move in earlier if move.verb in (Verb.JOIN, Verb.LEAVE)]
    if workload.today is not None:
        dropped = (workload.requests[index] for verb, index in earlier if verb is Verb.ADMIT)
        part.warm_servers |= {request.server_index for request in dropped}
        for _, index in part.add_held_blocks():
            part.operations += part.operations_of(index)
    for verb, subject in workload.operations[start:]:
        if verb < Verb.ADMIT:
            part.operations.append(Operation(verb, subject))
        elif subject in new_index:
            part.operations.append(Operation(verb, new_index[subject]))
    return part


def _add_up(part: Workload, whole: Workload) -> None:
    counted = [request for request in part.requests if request.counts]
    part.prompt_tokens = sum(request.prompt_tokens for request in counted if request.reads_cache)
    part.requests_left_out += whole.counted_requests() - len(counted)
    part.tokens_left_out += whole.prompt_tokens - part.prompt_tokens
    times = [request.times.admitted for request in counted if request.times]
    at_even_pace = whole.seconds * len(counted) / whole.counted_requests()
    part.seconds = max(times) - min(times) if times else at_even_pace
    if whole.observed_hit_tokens is not None:
        part.observed_hit_tokens = sum(request.hit_tokens or 0 for request in counted)


def _how_many_fit(workload: Workload, indices: list[int], share_of_time: float) -> int:
    """How many of the first of these requests replay in time. At least one of them counts."""
    blocks_per_token = sum(1 / manager.block_size for manager in workload.engines[-1].managers)
    has_tier = workload.today is not None and any(workload.today.offload_blocks)
    slowdown = _TIER_SLOWDOWN if has_tier else 1
    requests = [workload.requests[index] for index in indices]
    shares = []
    for request in requests[: round(share_of_time * MAX_REQUESTS)]:
        blocks = (request.prompt_tokens + request.sampled_tokens) * blocks_per_token
        shares.append(slowdown * (1 / _REQUESTS_IN_TIME + blocks / _BLOCKS_IN_TIME))
    in_time = sum(total <= share_of_time for total in accumulate(shares))
    counted = (n for n, request in enumerate(requests) if request.counts and request.reads_cache)
    return max(in_time, next(counted, 0) + 1)


def _new_blocks(request: Request, workload: Workload) -> float:
    """In all groups, if each of them kept all of its blocks."""
    tokens = request.prompt_tokens + request.sampled_tokens - request.reused_tokens
    return sum(tokens / manager.block_size for manager in workload.engines[-1].managers)
