"""vLLM's requests for a workload. Their tokens are all 0, and their hashes are made up.

The scheduler compares prompts only by their hashes. So a hash is just a name for a place in the
workload's tree: the number of its branch, and how many hashes lead up to it.
"""

import math
from typing import Any

import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from ..._requests.workload import Workload

_DEPTH_BITS = 32
_EARLIER_TURNS = 16  # a request can hit the partial last blocks of this many earlier turns
_FIRST_OWN_BRANCH = 1 << 30  # each request gets a branch for the tokens that it alone has


def make_request(workload: Workload, number: int, scheduler: Any) -> Any:
    """The workload's request `number`, for any scheduler that hashes as `scheduler` does."""
    recorded = workload.requests[number]
    unit = scheduler.hash_block_size
    lookahead = scheduler.num_hash_lookahead_tokens
    hashes = _names(workload, number, unit).view("V8").tolist()

    def new_hashes(request: Any) -> list[bytes]:
        count = max(0, request.num_tokens - lookahead) // unit
        return hashes[len(request.block_hashes) : count]

    params = SamplingParams(
        max_tokens=recorded.sampled_tokens,
        ignore_eos=True,
        skip_reading_prefix_cache=not recorded.reads_cache,
    )
    tokens = np.zeros(max(1, recorded.prompt_tokens), np.int32)
    return Request(str(number), tokens, params, None, block_hasher=new_hashes)


def _names(workload: Workload, number: int, unit: int) -> "np.ndarray[Any, Any]":
    recorded = workload.requests[number]
    count = (recorded.prompt_tokens + recorded.sampled_tokens) // unit
    branches = np.full(count, _FIRST_OWN_BRANCH + number, np.int64)
    size = workload.block_size
    for branch, start, end in workload.tree.path(recorded.end):
        branches[start * size // unit : end * size // unit] = branch
    for _ in range(_EARLIER_TURNS):
        if not recorded.shared_tail:
            break
        tail, owner = recorded.shared_tail, recorded.tail_of
        recorded = workload.requests[owner]
        branch, depth = workload.tree.cut(recorded.end, math.ceil(tail / size))
        branches[tail // unit - 1] = branch if depth * size >= tail else _FIRST_OWN_BRANCH + owner
    return branches << _DEPTH_BITS | np.arange(count)
