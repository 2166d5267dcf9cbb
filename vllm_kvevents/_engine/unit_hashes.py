"""Hashes of a prompt in the units of `--prefix-match-unit`, for an engine without that flag.

The flag lets a Mamba hybrid cache a prompt's tail, the tokens after its last full block. Without
the flag, no store shows a tail, so a subscriber could not tell what the flag would gain.

The next turn of a chat may fill the block in which the last turn's tail lay. So the hashes cover
the full blocks that a request computes as well as its tail.
"""

from vllm.v1.request import Request

from . import vllm_internals

# Of a longer prompt, only the end is hashed. This bounds the time that an admission takes.
MAX_HASHED_TOKENS = 1 << 16
_HASH_BYTES = 8


def unit_hashes(
    request: Request, hit_tokens: int, unit: int, block_size: int, hashes_per_block: int
) -> list[int]:
    """A hash for each whole unit of the prompt, from the block in which the hit ends.

    Each block's chain starts from the hash of the block before it, or from vLLM's root hash. So a
    hash covers the prompt from its start, and does not depend on the request's hit.
    """
    end = request.num_tokens // unit * unit
    start = max(hit_tokens, end - MAX_HASHED_TOKENS) // block_size * block_size
    hashes = []
    digest = None
    mm_index = 0
    for position in range(start, end, unit):
        if position and position % block_size == 0:
            digest = request.block_hashes[position // block_size * hashes_per_block - 1]
        digest, mm_index = vllm_internals.hash_tokens(
            request, digest, position, position + unit, mm_index
        )
        hashes.append(int.from_bytes(digest[-_HASH_BYTES:]))
    return hashes
