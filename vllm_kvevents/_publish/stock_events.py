"""Events with stock vLLM's keys alone, and with every key that its decoder requires."""

import msgspec
from msgspec import Raw, msgpack

from ..schema import AllBlocksCleared, BlockHash, BlockRemoved, BlockStored
from .stores import token_list

_NUM_STOCK_FIELDS = BlockStored.__struct_fields__.index("origin")
_encode = msgpack.Encoder().encode


class StockStored(BlockStored, tag="BlockStored"):
    """Without their defaults, these three keys are always sent."""

    lora_id: int | None
    medium: str | None
    lora_name: str | None

    def __post_init__(self) -> None:
        """It is made from a store that has been checked."""


class _StockRemoved(BlockRemoved, tag="BlockRemoved"):
    medium: str | None


def stock_store(event: BlockStored) -> StockStored:
    """The store without its label, so that any consumer takes it for a copy."""
    stock = StockStored(*msgspec.structs.astuple(event)[:_NUM_STOCK_FIELDS])
    if event.origin == "REUSED" and token_list(event.token_ids) == []:
        stock.block_size = 0  # a hit that was reported by its hashes alone
    return stock


def stock_removal(event: BlockRemoved, hashes: list[BlockHash]) -> BlockRemoved:
    """A removal of `hashes` from the same place as `event`."""
    return _StockRemoved(hashes, event.medium, event.group_idx, event.locality, event.ownership)


def encode(value: object) -> Raw:
    """An event or a list of events, encoded so that it can be put into a batch as it is."""
    return Raw(_encode(value))


CLEARED = encode(AllBlocksCleared())
