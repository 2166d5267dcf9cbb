"""Format 1. It has been released: add to it only what its readers may ignore."""

import struct
from typing import Annotated, Any

import msgspec

from ..schema import AllBlocksCleared, BlockStored, Event, KVEventBatch

MAGIC = b"\x89KVEV\r\n"
VERSION = 1
HEADER = MAGIC + bytes([VERSION])
FRAME = struct.Struct(">II")  # the compressed body's length, and its CRC-32
RAW_DEFLATE = -15

# Well below the wire's limit: decoded, a crafted payload takes many times its size.
MAX_PAYLOAD_BYTES = 8 << 20
MAX_RECORD_BYTES = MAX_PAYLOAD_BYTES + (64 << 10)  # compressed or not
MAX_SNAPSHOT_BYTES = 256 << 20
MAX_SNAPSHOT_BATCHES = 1 << 20
MAX_SNAPSHOT_ITEMS = 1 << 24

# What gives a prompt away, with its empty value. Extra keys hold cache salts and image hashes.
PROMPT_FIELDS: dict[str, Any] = {"token_ids": [], "lookahead_token_ids": None, "extra_keys": None}

_Size = Annotated[int, msgspec.Meta(ge=0)]


class Capacity(msgspec.Struct, omit_defaults=True, frozen=True, gc=False):
    """The sizes of one engine's caches, as its server states them. 0 means "not stated"."""

    blocks: _Size = 0  # vLLM's num_gpu_blocks
    block_size: _Size = 0
    memory_bytes: _Size = 0  # what those blocks take on each GPU
    offload_blocks: _Size = 0


class Record(msgspec.Struct, omit_defaults=True, gc=False):
    """One of every type. A field that a type does not use keeps its default."""

    type: str
    time: float  # by the recorder's clock
    source: str = ""
    rank: int = 0
    topic: str = ""
    seq: int = 0
    payload: bytes = b""
    missed: int | None = None
    reason: str = ""
    tokens: bool = False
    replayed: bool = False  # a batch from before the recording's start
    capacity: Capacity | None = None
    left: bool = False
    joined: bool | None = None  # None in files from before 0.2
    cache_unknown: bool = False
    settled: bool = False
    carried: bool = False  # it repeats the state that the previous file ended in
    format: int = 0  # the header's version again, under a checksum
    key_id: str = ""  # names the key that the file's hashes are stored under
    series: str = ""  # with `number`, the file's place among those of one recorder
    number: int = 0
    previous_size: int = 0  # of the file before it
    previous_time: float = 0.0  # no earlier file has a batch from after this
    previous_earliest: float | None = None  # the file before it has no batch from before this


def without_prompt(event: Event) -> Event:
    """The event without its `PROMPT_FIELDS`."""
    if not isinstance(event, BlockStored):
        return event
    if not (event.token_ids or event.extra_keys or event.lookahead_token_ids):
        return event
    return msgspec.structs.replace(event, **PROMPT_FIELDS)


def num_items(batch: KVEventBatch) -> int:
    """Its events and hashes. These bound the memory of a decoded batch, as its bytes do not."""
    hashes = (len(e.block_hashes) for e in batch.events if not isinstance(e, AllBlocksCleared))
    return len(batch.events) + len(batch.unknown_events) + sum(hashes)
