"""Cutting encoded events to size."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec import Raw, ValidationError, msgpack

from .._cache.copies import TierId
from ..schema import BlockHash

MAX_BATCH_BYTES = 4 << 20
_MAX_BATCH_EVENTS = 1000
_HASHES_PER_REMOVAL = 50_000
_decode_tokens = msgpack.Decoder(list[int]).decode

# The fields of a store that have one item for each block.
PER_BLOCK_FIELDS = ("block_hashes", "extra_keys", "lookahead_token_ids")


def slice_store(fields: dict[str, Any], start: int, end: int) -> dict[str, Any] | None:
    """Blocks `start` to `end` of a store, or None if its tokens do not line up with its hashes."""
    hashes = fields["block_hashes"]
    block_size = fields["block_size"]
    tokens = fields["token_ids"]
    if not isinstance(tokens, list) or len(tokens) != len(hashes) * block_size:
        return None
    part = {**fields, "token_ids": tokens[start * block_size : end * block_size]}
    for name in PER_BLOCK_FIELDS:
        if fields.get(name) is not None:
            part[name] = fields[name][start:end]
    if start and block_size:  # a store without tokens is a set of blocks, not a chain
        part["parent_block_hash"] = hashes[start - 1]
    return part


def removals(tier: TierId, hashes: Sequence[BlockHash]) -> list[Raw]:
    """Encoded events that remove one copy of each hash from the tier."""
    place: dict[str, Any] = {"medium": tier.medium, "group_idx": tier.group}
    if tier.ownership is not None:
        place["ownership"] = tier.ownership
    events = []
    for start in range(0, len(hashes), _HASHES_PER_REMOVAL):
        part = hashes[start : start + _HASHES_PER_REMOVAL]
        events.append(Raw(msgpack.encode({"type": "BlockRemoved", "block_hashes": part, **place})))
    return events


def in_batches(events: Iterable[Raw], max_bytes: int = MAX_BATCH_BYTES) -> Iterator[list[Raw]]:
    """Split events into batches that routers' limits let through."""
    batch: list[Raw] = []
    size = 0
    for event in events:
        size += len(event)
        if batch and (size > max_bytes or len(batch) == _MAX_BATCH_EVENTS):
            yield batch
            batch = []
            size = len(event)
        batch.append(event)
    if batch:
        yield batch


def token_list(tokens: list[int] | Raw) -> list[int] | None:
    """A store's tokens, decoded if they were left encoded. None if they are no token ids."""
    if not isinstance(tokens, Raw):
        return tokens
    try:
        return _decode_tokens(tokens)
    except ValidationError:
        return None
