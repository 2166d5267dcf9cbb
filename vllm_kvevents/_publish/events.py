"""Builds, cuts and batches the events that snapshots and the relay send."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Raw, ValidationError, msgpack

from .._cache.copies import TierId
from ..schema import AllBlocksCleared, BlockHash, BlockRemoved, BlockStored

MAX_BATCH_BYTES = 4 << 20
_MAX_BATCH_EVENTS = 1000
_HASHES_PER_REMOVAL = 50_000
_NUM_STOCK_FIELDS = BlockStored.__struct_fields__.index("origin")
_encode = msgpack.Encoder().encode
_decode_tokens = msgpack.Decoder(list[int]).decode

# The fields of a store that have one item for each block.
PER_BLOCK_FIELDS = ("block_hashes", "extra_keys", "lookahead_token_ids")


class StockStored(BlockStored, tag="BlockStored"):
    """A store with only stock vLLM's keys.

    vLLM's decoder requires the three keys below. Without a default, they are always sent.
    """

    lora_id: int | None
    medium: str | None
    lora_name: str | None

    def __post_init__(self) -> None:
        """Skip the checks, which the original store has already passed."""


class _StockRemoved(BlockRemoved, tag="BlockRemoved"):
    """A removal that always has `medium`, which vLLM's decoder requires."""

    medium: str | None


def stock_store(event: BlockStored) -> StockStored:
    """The store without the plugin's keys. Every consumer counts the result as a new copy."""
    stock = StockStored(*msgspec.structs.astuple(event)[:_NUM_STOCK_FIELDS])
    if event.origin == "REUSED" and token_list(event.token_ids) == []:
        stock.block_size = 0  # the hit was reported without tokens
    return stock


def stock_removal(event: BlockRemoved, hashes: list[BlockHash]) -> BlockRemoved:
    """A removal of `hashes` from the tier that `event` names."""
    return _StockRemoved(hashes, event.medium, event.group_idx, event.locality, event.ownership)


def encode(value: object) -> Raw:
    """Encode an event or a list of events. A batch can include the result unchanged."""
    return Raw(_encode(value))


CLEARED = encode(AllBlocksCleared())


def slice_store(fields: dict[str, Any], start: int, end: int) -> dict[str, Any] | None:
    """The fields of a store's blocks `start` to `end`. None if tokens and hashes do not line up."""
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
    """Split events into batches that are small enough for routers to accept."""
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
    """A store's tokens as a list, decoded if necessary. None if they are not token ids."""
    if not isinstance(tokens, Raw):
        return tokens
    try:
        return _decode_tokens(tokens)
    except ValidationError:
        return None
