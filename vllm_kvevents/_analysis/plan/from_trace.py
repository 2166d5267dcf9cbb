"""A trace as a workload."""

from ..._errors import UserError
from ..._requests.request import Request
from ..._requests.traces.trace import Trace
from .workload import MAX_BLOCKS, Workload


def workload_of_trace(trace: Trace) -> Workload:
    """A trace has no durations, so each of its requests ends before the next arrives."""
    workload = Workload()
    arrivals = []
    for request in trace:
        _check_block_size(workload, request, trace.name)
        computed = request.prompt_tokens + max(0, (request.output_tokens or 0) - 1)
        blocks = computed // (workload.block_size or request.block_size)
        if blocks > MAX_BLOCKS:
            raise UserError(f"request {request.number} of the trace has over {MAX_BLOCKS:,} blocks")
        workload.add(request).unnamed_blocks = max(0, blocks - len(request.chain))
        arrivals.append(request.arrived_at or 0.0)
    if not workload.prompt_tokens:
        raise UserError(f"{trace.name} holds no requests")
    for number in sorted(range(len(arrivals)), key=arrivals.__getitem__):
        workload.steps += workload.steps_of(number)
    workload.block_size = workload.block_size or request.block_size
    workload.seconds = max(arrivals) - min(arrivals)
    workload.read_as = trace.describe()
    return workload


def _check_block_size(workload: Workload, request: Request, name: str) -> None:
    assert request.row is not None
    counts = request.row.block_token_counts
    if counts is not None and len(counts) < 2 and request.row.block_size is None:
        # Its one block may be partial, and says nothing of the size.
        if request.prompt_tokens < workload.block_size:
            request.chain.own.clear()
        return
    workload.block_size = workload.block_size or request.block_size
    sizes = {workload.block_size, request.block_size, *(counts or ())[:-1]}
    if len(sizes) > 1:
        raise UserError(
            f"request {request.number} of {name} mixes blocks of {min(sizes)} and {max(sizes)} "
            "tokens into the trace, and a cache has one size. Plan for each size apart"
        )
