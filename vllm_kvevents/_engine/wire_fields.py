"""Hashes and extra keys in their wire form, for a whole run of blocks at once.

vLLM's helpers work block by block, which is most of what stock events cost. Tests hold each
shortcut here equal to the helper that it replaces.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, to_event_extra_keys
from vllm.v1.request import Request

from .vllm_internals import GROUP_ID_BYTES, block_extra_keys

_INT_HASH_BYTES = 8  # an integer hash is the end of the digest, big-endian
_FEW = 8  # below this many hashes, numpy's set-up costs more than it saves


class HashConverter:
    """`maybe_convert_block_hash`, with its environment look-up done once."""

    def __init__(self) -> None:
        self._as_int = isinstance(maybe_convert_block_hash(bytes(32)), int)

    def one(self, digest: bytes) -> bytes | int:
        return int.from_bytes(digest[-_INT_HASH_BYTES:]) if self._as_int else digest

    def many(self, digests: list[bytes]) -> list[Any]:
        """Convert digests of one hash algorithm, which are all of one length."""
        if not self._as_int:
            return digests
        if len(digests) < _FEW or len(digests[0]) < _INT_HASH_BYTES:
            return [int.from_bytes(digest[-_INT_HASH_BYTES:]) for digest in digests]
        return _column(b"".join(digests), len(digests[0]), ">u8", _INT_HASH_BYTES).tolist()

    def by_group(self, keys: list[bytes]) -> Iterator[tuple[int, list[Any]]]:
        """Convert pool keys to (group id, hashes), keeping their order within each group."""
        width = len(keys[0])
        if self._as_int and len(keys) >= _FEW and width >= _INT_HASH_BYTES + GROUP_ID_BYTES:
            rows = b"".join(keys)
            hashes = _column(rows, width, ">u8", _INT_HASH_BYTES + GROUP_ID_BYTES)
            groups = _column(rows, width, ">u4", GROUP_ID_BYTES)
            if (groups == groups[0]).all():
                yield int(groups[0]), hashes.tolist()
            else:
                for group_id in dict.fromkeys(groups.tolist()):
                    yield group_id, hashes[groups == group_id].tolist()
            return
        grouped: dict[bytes, list[Any]] = {}
        for key in keys:
            grouped.setdefault(key[-GROUP_ID_BYTES:], []).append(self.one(key[:-GROUP_ID_BYTES]))
        for suffix, converted in grouped.items():
            yield int.from_bytes(suffix), converted


def _column(rows: bytes, width: int, dtype: str, from_end: int) -> "np.ndarray[Any, Any]":
    """A view of the number that starts `from_end` bytes before the end of each row."""
    return np.ndarray((len(rows) // width,), dtype, rows, width - from_end, (width,))


def extra_keys(
    pool: BlockPool, request: Request, start: int, end: int, block_size: int
) -> list[Any]:
    """The `extra_keys` of the blocks from token `start` to `end`."""
    num_blocks = (end - start) // block_size
    if not request.mm_features and request.prompt_embeds is None:
        if not request.lora_request and not (request.cache_salt and start == 0):
            return [None] * num_blocks
        # A salt marks only the first block, and a LoRA name marks every block alike.
        end = min(end, start + 2 * block_size)
    hashed = []
    mm_index = 0
    for block_start in range(start, end, block_size):
        keys, mm_index = block_extra_keys(
            pool, request, block_start, block_start + block_size, mm_index
        )
        hashed.append(keys)
    published = to_event_extra_keys(hashed)
    return published + published[-1:] * (num_blocks - len(published))
