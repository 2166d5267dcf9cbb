"""vLLM's requests for a workload. Their tokens are all 0, and their hashes are made up.

The scheduler compares prompts only by their hashes. So a hash is just a name for a place in the
workload's tree: the number of its branch, and how many hashes lead up to it.
"""

from typing import Any

import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from ..._requests.workload import Workload

_DEPTH_BITS = 32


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
    branches = np.zeros(count, np.int64)
    for branch, start, end in workload.token_path(number):
        branches[start // unit : end // unit] = branch
    return branches << _DEPTH_BITS | np.arange(count)
