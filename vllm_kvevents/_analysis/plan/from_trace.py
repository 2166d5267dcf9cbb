"""A trace as a workload. It has no durations, so each request ends before the next begins."""

from ..._errors import UserError
from ..traces import trace as traces
from .prefix_tree import MAX_BLOCKS, root
from .workload import Action, Request, Step, Workload


def workload_of_trace(trace: traces.Trace) -> Workload:
    """Read the trace once, and put its requests in the order of their times."""
    workload = Workload()
    arrivals = []
    for traced in trace:
        _check_block_size(workload, traced, trace.name)
        workload.add(_request(workload, traced))
        workload.prompt_tokens += traced.tokens
        arrivals.append(traced.seconds)
    if not workload.prompt_tokens:
        raise UserError(f"{trace.name} holds no requests")
    for number in sorted(range(len(arrivals)), key=arrivals.__getitem__):
        request = workload.requests[number]
        workload.steps.append(Step(Action.ADMIT, number))
        if request.end != request.prompt:
            workload.steps.append(Step(Action.REPLY, number))
        workload.steps.append(Step(Action.FINISH, number))
    workload.block_size = workload.block_size or traced.block_size
    workload.seconds = max(arrivals) - min(arrivals)
    workload.read_as = trace.describe()
    return workload


def _check_block_size(workload: Workload, traced: traces.Request, name: str) -> None:
    counts = traced.row.block_token_counts
    if counts is not None and len(counts) < 2 and traced.row.block_size is None:
        return  # its one block may be partial, and says nothing of the size
    workload.block_size = workload.block_size or traced.block_size
    sizes = {workload.block_size, traced.block_size, *(counts or ())[:-1]}
    if len(sizes) > 1:
        raise UserError(
            f"request {traced.position} of {name} mixes blocks of {min(sizes)} and {max(sizes)} "
            "tokens into the trace, and a cache has one size. Plan for each size apart"
        )


def _request(workload: Workload, traced: traces.Request) -> Request:
    size = workload.block_size or traced.block_size
    tokens = traced.tokens
    hash_ids = traced.row.hash_ids[: tokens // size]  # vLLM caches only full blocks
    prompt = workload.tree.extend(root(traced.scope), hash_ids)
    end = workload.tree.extend(prompt, traced.reply_ids) if traced.reply_ids else prompt
    computed = tokens + max(0, (traced.row.output_length or 0) - 1)
    if computed // size > MAX_BLOCKS:
        raise UserError(f"request {traced.position} of the trace has over {MAX_BLOCKS:,} blocks")
    _, named_blocks = end
    return Request(
        prompt,
        end,
        hittable=max(0, tokens - 1) // size,
        loadable=tokens // size,
        unnamed_blocks=max(0, computed // size - named_blocks),
    )
