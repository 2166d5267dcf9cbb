"""The fields of events in their wire form, made for a whole run of blocks at once.

vLLM's helpers work block by block, which is most of what stock events cost. Tests compare each
shortcut here with the helper that the shortcut replaces.
"""

import struct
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

# An integer hash is the last 8 bytes of a digest. A pool's key is a digest and a 4-byte group id.
_HASH = np.dtype(">u8")
_GROUP = np.dtype(">u4")
_read_hash = struct.Struct(">Q").unpack_from
_read_hash_and_group = struct.Struct(">QI").unpack_from
_HASH_IN_DIGEST = -_HASH.itemsize
_HASH_IN_KEY = -_HASH.itemsize - GROUP_ID_BYTES
_FEW = 10  # below this many hashes, numpy's set-up costs more than it saves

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
        return _read_hash(digest, _HASH_IN_DIGEST)[0] if self._as_int else digest

    def many(self, digests: list[bytes]) -> list[Any]:
        """Digests as wire hashes."""
        if not self._as_int:
            return digests
        if len(digests) < _FEW:
            return [_read_hash(digest, _HASH_IN_DIGEST)[0] for digest in digests]
        return _column(b"".join(digests), len(digests[0]), _HASH, _HASH_IN_DIGEST).tolist()

    def by_group(self, keys: list[bytes]) -> dict[int, list[Any]]:
        """Convert pool keys to each group's wire hashes, keeping their order within the group."""
        if len(keys) < _FEW or not self._as_int:
            grouped: dict[int, list[Any]] = {}
            for key in keys:
                int_hash, group = _read_hash_and_group(key, _HASH_IN_KEY)
                wire_hash = int_hash if self._as_int else key[:-GROUP_ID_BYTES]
                grouped.setdefault(group, []).append(wire_hash)
            return grouped
        rows = b"".join(keys)
        width = len(keys[0])
        hashes = _column(rows, width, _HASH, _HASH_IN_KEY)
        groups = _column(rows, width, _GROUP, -GROUP_ID_BYTES)
        if not np.count_nonzero(groups):  # most models have only group 0
            return {0: hashes.tolist()}
        return {group: hashes[groups == group].tolist() for group in set(groups.tolist())}


def _column(rows: bytes, width: int, dtype: "np.dtype[Any]", offset: int) -> "np.ndarray[Any, Any]":
    """A view of one number in each row. The `offset` is negative, and counts from the row's end."""
    return np.ndarray((len(rows) // width,), dtype, rows, width + offset, (width,))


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
