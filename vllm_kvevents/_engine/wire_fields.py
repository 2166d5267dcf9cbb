"""The fields of events in their wire form, made for a whole run of blocks at once.

vLLM's helpers work block by block, which is most of what stock events cost. Tests compare each
shortcut here with the helper that the shortcut replaces.
"""

from typing import Any

import msgspec
import numpy as np
from vllm.distributed.kv_events import BlockRemoved
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import maybe_convert_block_hash, to_event_extra_keys
from vllm.v1.request import Request

from .._cache.naming import MAX_NAME_BYTES, bounded
from .hooks import MismatchError
from .vllm_internals import GROUP_ID_BYTES, block_extra_keys, num_lookahead_tokens

_INT_HASH_BYTES = 8  # an integer hash is the end of the digest, big-endian
_LAST_BYTES = slice(-_INT_HASH_BYTES, None)
_from_bytes = int.from_bytes
_FEW = 16  # below this many hashes, numpy's set-up costs more than it saves

# The fields of vLLM's events that the pool fills in.
_REMOVAL_FIELDS = {"block_hashes", "medium", "group_idx"}
_STORE_FIELDS = _REMOVAL_FIELDS | {"parent_block_hash", "token_ids", "block_size", "extra_keys"}
_STORE_FIELDS |= {"lora_id", "lora_name", "session_id"}


def check_event_fields(store_class: type[msgspec.Struct]) -> None:
    """Raise a `MismatchError` if vLLM's events lack a field that the pool fills, or need more."""
    for kind, filled in ((store_class, _STORE_FIELDS), (BlockRemoved, _REMOVAL_FIELDS)):
        fields = kind.__struct_fields__
        required = fields[: len(fields) - len(kind.__struct_defaults__)]
        differing = filled.difference(fields) | set(required).difference(filled)
        if differing:
            raise MismatchError(f"this vLLM's events differ in the field `{min(differing)}`")


def wire_id(request: Request) -> str:
    """The request's id, shortened if necessary. Clients choose it, and every store repeats it."""
    request_id = request.request_id
    if len(request_id) <= MAX_NAME_BYTES and request_id.isascii():
        return request_id
    if not hasattr(request, "_kvevents_id"):
        request._kvevents_id = bounded(request_id)
    return request._kvevents_id


class HashConverter:
    """Does what `maybe_convert_block_hash` does, but reads the environment only once.

    An engine has one hash algorithm, so all of its digests have one length.
    """

    def __init__(self) -> None:
        self._as_int = isinstance(maybe_convert_block_hash(bytes(32)), int)

    def one(self, digest: bytes) -> bytes | int:
        """One digest as a wire hash."""
        return _from_bytes(digest[_LAST_BYTES]) if self._as_int else digest

    def many(self, digests: list[bytes]) -> list[Any]:
        """Digests as wire hashes."""
        if len(digests) < _FEW or not self._as_int:
            return list(map(self.one, digests))
        return _column(b"".join(digests), len(digests[0]), ">u8", _INT_HASH_BYTES).tolist()

    def by_group(self, keys: list[bytes]) -> dict[int, list[Any]]:
        """Convert pool keys to each group's wire hashes, keeping their order within the group."""
        if len(keys) < _FEW or not self._as_int:
            grouped: dict[int, list[Any]] = {}
            for key in keys:
                group = grouped.setdefault(_from_bytes(key[-GROUP_ID_BYTES:]), [])
                group.append(self.one(key[:-GROUP_ID_BYTES]))
            return grouped
        rows = b"".join(keys)
        width = len(keys[0])
        hashes = _column(rows, width, ">u8", _INT_HASH_BYTES + GROUP_ID_BYTES)
        groups = _column(rows, width, ">u4", GROUP_ID_BYTES)
        return {group: hashes[groups == group].tolist() for group in set(groups.tolist())}


def _column(rows: bytes, width: int, dtype: str, from_end: int) -> "np.ndarray[Any, Any]":
    """A view of the number that starts `from_end` bytes before the end of each row."""
    return np.ndarray((len(rows) // width,), dtype, rows, width - from_end, (width,))


def extra_keys(
    pool: BlockPool, request: Request, start: int, end: int, block_size: int
) -> list[Any]:
    """The `extra_keys` of the blocks from token `start` to `end`."""
    num_blocks = (end - start) // block_size
    if not request.mm_features and request.prompt_embeds is None:
        if not request.lora_request and (start > 0 or not request.cache_salt):
            return [None] * num_blocks  # plain text has no extra keys
        # A salt marks only the first block, and a LoRA name marks every block alike. So the
        # keys of the first two blocks are enough, and the second block's are repeated below.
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


def lookahead_tokens(
    pool: BlockPool, request: Request, start: int, end: int, block_size: int
) -> list[list[int]]:
    """The `lookahead_token_ids` of the blocks from token `start` to `end`."""
    count = num_lookahead_tokens(pool)
    block_ends = range(start + block_size, end + 1, block_size)
    return [request.all_token_ids[block_end : block_end + count] for block_end in block_ends]
