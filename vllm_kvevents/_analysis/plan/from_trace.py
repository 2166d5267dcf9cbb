"""A trace or a log as workloads."""

from collections import defaultdict

from ..._errors import UserError
from ..._requests.logs.log import Log
from ..._requests.request import Request
from ..._requests.traces.trace import Trace
from .prefix_tree import MAX_BLOCKS
from .workload import Workload


def workloads_of_trace(trace: Trace | Log) -> list[Workload]:
    """One for each model, the busiest first. Each request ends before the next arrives."""
    workloads: dict[str | None, Workload] = {}
    arrivals: defaultdict[str | None, list[float]] = defaultdict(list)
    for request in trace:
        if request.model not in workloads:
            workloads[request.model] = Workload(model=request.model, block_size=request.block_size)
        _add(workloads[request.model], request, trace.name)
        arrivals[request.model].append(request.arrived_at or 0.0)
    for model, workload in workloads.items():
        times = arrivals[model]
        for number in sorted(range(len(times)), key=times.__getitem__):
            workload.steps += workload.steps_of(number)
        workload.seconds = max(times) - min(times)
        workload.read_as = trace.describe()
        workload.warnings += trace.flaws
    with_prompts = [workload for workload in workloads.values() if workload.prompt_tokens]
    if not with_prompts:
        raise UserError(f"{trace.name} holds no requests")
    return sorted(with_prompts, key=lambda workload: -workload.prompt_tokens)


def _add(workload: Workload, request: Request, name: str) -> None:
    if request.block_size != workload.block_size:
        small, large = sorted((request.block_size, workload.block_size))
        raise UserError(
            f"request {request.number} of {name} mixes blocks of {small} and {large} "
            "tokens into the trace, and a cache has one size. Plan for each size apart"
        )
    computed = request.prompt_tokens + max(0, (request.output_tokens or 0) - 1)
    blocks = computed // request.block_size
    if blocks > MAX_BLOCKS:
        raise UserError(f"request {request.number} of the trace has over {MAX_BLOCKS:,} blocks")
    workload.add(request).unnamed_blocks = max(0, blocks - len(request.chain))
