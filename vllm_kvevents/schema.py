"""The KV cache events as a subscriber sees them. Imports neither vLLM nor torch."""

from collections.abc import Callable
from enum import StrEnum
from typing import Any, ClassVar

import msgspec
from msgspec import Raw, msgpack

__all__ = [
    "MAX_PAYLOAD_BYTES",
    "AllBlocksCleared",
    "BlockHash",
    "BlockRemoved",
    "BlockStored",
    "DecodeError",
    "Event",
    "KVEventBatch",
    "Origin",
    "Promotion",
    "decode",
]

MAX_PAYLOAD_BYTES = 64 << 20
_MAX_EVENTS = 1 << 20
_MAX_EXTRA_KEY_DEPTH = 8
# An empty list is one byte on the wire and sixty in memory, and the collector walks each.
_MAX_NESTED_VALUES = 1 << 21
_CONTAINER_MARKERS = bytes([*range(0x80, 0xA0), *range(0xDC, 0xE0)])
_SHORT_MAP_MARKERS = {bytes([marker]) for marker in range(0x80, 0x90)}

BlockHash = bytes | int


class Origin(StrEnum):
    """Why a block was stored. Every origin but `REUSED` adds a physical copy."""

    NEW = "NEW"
    REUSED = "REUSED"
    PROMOTED = "PROMOTED"


class Promotion(StrEnum):
    """How a `PROMOTED` block got its entry."""

    LOADED = "LOADED"
    IN_PLACE = "IN_PLACE"


class DecodeError(ValueError):
    """The payload is not a batch of KV cache events. The message names the cause."""


_ORIGINS: dict[str, Origin] = {origin.value: origin for origin in Origin}
_PROMOTIONS: dict[str, Promotion] = {promotion.value: promotion for promotion in Promotion}


class _Event(msgspec.Struct, omit_defaults=True, gc=False, tag=True):
    pass


class BlockStored(_Event):
    """A run of consecutive blocks that entered the cache, or were found in it.

    `origin` and `promotion` hold an `Origin` and a `Promotion`, or plain text if the value is
    unknown to this release. An `origin` of None means "not reported", never `NEW`.
    """

    block_hashes: list[BlockHash]
    parent_block_hash: BlockHash | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None = None
    medium: str | None = None
    lora_name: str | None = None
    extra_keys: list[tuple[Any, ...] | None] | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None
    kv_cache_spec_sliding_window: int | None = None
    locality: str | None = None
    ownership: str | None = None
    session_id: str | None = None
    lookahead_token_ids: list[list[int]] | None = None
    origin: str | None = None
    promotion: str | None = None
    request_id: str | None = None
    load_seconds: float | None = None

    def __post_init__(self) -> None:
        if self.origin is not None:
            self.origin = _ORIGINS.get(self.origin, self.origin)
        if self.promotion is not None:
            self.promotion = _PROMOTIONS.get(self.promotion, self.promotion)
        if (keys := self.extra_keys) and keys.count(None) < len(keys):
            _check_depth(keys)

    def __repr__(self) -> str:
        """Leaves out the token ids: they are a user's prompt, and a repr ends up in logs."""
        fields = (
            f"{name}=<{len(value)} hidden>" if name.endswith("token_ids") else f"{name}={value!r}"
            for name in self.__struct_fields__
            if (value := getattr(self, name)) is not None
        )
        return f"BlockStored({', '.join(fields)})"


class BlockRemoved(_Event):
    """One physical copy of each of these hashes left the cache."""

    block_hashes: list[BlockHash]
    medium: str | None = None
    group_idx: int | None = None
    locality: str | None = None
    ownership: str | None = None


class AllBlocksCleared(_Event):
    """The GPU tier is empty. Offload tiers keep their blocks."""


Event = BlockStored | BlockRemoved | AllBlocksCleared


class KVEventBatch(msgspec.Struct, array_like=True, omit_defaults=True, dict=True):
    """The events of one scheduler step, in order."""

    ts: float
    events: list[Event]
    data_parallel_rank: int | None = None
    publisher_id: bytes | None = None
    _unknown_events: ClassVar[tuple[str, ...]] = ()  # no field: `decode` sets it on the instance

    @property
    def unknown_events(self) -> tuple[str, ...]:
        """The type of each event that `decode` did not know and left out of `events`."""
        return self._unknown_events


def decode(payload: bytes | bytearray | memoryview) -> KVEventBatch:
    """Decode the last frame of a message from vLLM 0.10.2 or later, or from SGLang.

    Raises:
        DecodeError: the payload is truncated, mistyped, too deeply nested or too large.
    """
    return _decode(payload, _decode_batch)


def _decode_without_tokens(payload: bytes) -> KVEventBatch:
    """`decode`, with each store's `token_ids` left empty. Most of a payload is tokens."""
    batch = _decode(payload, _decode_lean_batch)
    if not isinstance(batch, _LeanBatch):  # it took the slow path
        for event in batch.events:
            if isinstance(event, BlockStored):
                event.token_ids, event.lookahead_token_ids = [], None
    return batch


def _decode_with_raw_tokens(payload: bytes) -> KVEventBatch:
    """`decode` for passing events on: `token_ids` may be left as encoded, and unchecked."""
    return _decode(payload, _decode_raw_tokens_batch)


def _decode(
    payload: bytes | bytearray | memoryview, fast_path: Callable[[Any], KVEventBatch]
) -> KVEventBatch:
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise DecodeError(f"payload of {len(payload)} bytes is over the {MAX_PAYLOAD_BYTES} limit")
    try:
        if len(payload) > _MAX_NESTED_VALUES and _most_containers(payload) > _MAX_NESTED_VALUES:
            return _decode_event_by_event(payload)
        try:
            batch = fast_path(payload)
        except msgspec.ValidationError:
            return _decode_event_by_event(payload)
        _check_event_count(len(batch.events))
        return batch
    except RecursionError:
        raise DecodeError("payload is nested too deeply") from None
    except MemoryError:
        raise DecodeError("payload is too large for the available memory") from None
    except UnicodeDecodeError:
        raise DecodeError("payload holds text that is not UTF-8") from None
    except (msgspec.DecodeError, OverflowError, TypeError, ValueError) as error:
        raise DecodeError(str(error)) from None


class _LeanStored(BlockStored, tag="BlockStored"):
    # msgspec skips over a Raw value, and makes no object for what is in it.
    token_ids: Raw  # type: ignore[assignment]
    lookahead_token_ids: Raw = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        self.token_ids, self.lookahead_token_ids = [], None  # type: ignore[assignment]
        BlockStored.__post_init__(self)


class _LeanBatch(KVEventBatch):
    events: list[_LeanStored | BlockRemoved | AllBlocksCleared]  # type: ignore[assignment]


class _RawTokensStored(BlockStored, tag="BlockStored"):
    token_ids: Raw  # type: ignore[assignment]


_RawTokensEvent = _RawTokensStored | BlockRemoved | AllBlocksCleared


class _RawTokensBatch(KVEventBatch):
    events: list[_RawTokensEvent]  # type: ignore[assignment]


class _RawBatch(msgspec.Struct, array_like=True):
    ts: float
    events: Raw
    data_parallel_rank: int | None = None
    publisher_id: bytes | None = None


class _MapTag(msgspec.Struct):
    type: str


class _Nested(msgspec.Struct):
    extra_keys: Raw = Raw()
    lookahead_token_ids: Raw = Raw()


class _ArrayTag(msgspec.Struct, array_like=True):
    type: str


def _array_decoder(event: type[Event], num_fields: int) -> "msgpack.Decoder[Any]":
    fields = [(name, Raw, Raw()) for name in ("type", *event.__struct_fields__[:num_fields])]
    return msgpack.Decoder(msgspec.defstruct(event.__name__, fields, array_like=True))


_decode_batch = msgpack.Decoder(KVEventBatch).decode
_decode_lean_batch = msgpack.Decoder(_LeanBatch).decode
_decode_raw_tokens_batch = msgpack.Decoder(_RawTokensBatch).decode
_decode_event = msgpack.Decoder(Event).decode

# Arrays were last sent by vLLM 0.23. Positions past the fields of that release are unknown.
_ARRAY_DECODERS = {
    "BlockStored": _array_decoder(BlockStored, 11),
    "BlockRemoved": _array_decoder(BlockRemoved, 3),
    "AllBlocksCleared": _array_decoder(AllBlocksCleared, 0),
}


def _decode_event_by_event(payload: bytes | bytearray | memoryview) -> KVEventBatch:
    """The slow path: for array events, unknown types, huge batches and exact error messages."""
    raw = msgpack.decode(payload, type=_RawBatch)
    _check_event_count(_array_length(raw.events) or 0)
    events: list[Event] = []
    unknown: list[str] = []
    nested = 0
    try:
        raw_events = msgpack.decode(raw.events, type=list[Raw])
    except msgspec.ValidationError as error:
        raise DecodeError(f"events: {error}") from None
    for index, event in enumerate(raw_events):
        try:
            is_array = _array_length(event) is not None
            tag: _ArrayTag | _MapTag = msgpack.decode(
                event, type=_ArrayTag if is_array else _MapTag
            )
            if tag.type not in _ARRAY_DECODERS:
                unknown.append(tag.type)
                continue
            as_map = _array_to_map(tag.type, event) if is_array else event
            lists = msgpack.decode(as_map, type=_Nested)
            nested += sum(map(_most_containers, msgspec.structs.astuple(lists)))
            if nested > _MAX_NESTED_VALUES:
                raise DecodeError(f"extra keys and lookahead are over {_MAX_NESTED_VALUES} lists")
            events.append(_decode_event(as_map))
        except msgspec.ValidationError as error:
            raise DecodeError(f"event {index}: {error}") from None
    batch = KVEventBatch(raw.ts, events, raw.data_parallel_rank, raw.publisher_id)
    vars(batch)["_unknown_events"] = tuple(unknown)
    return batch


def _most_containers(encoded: bytes | bytearray | memoryview | Raw) -> int:
    """At least as many as the arrays and maps in it: other values may hold their marker bytes."""
    return len(encoded) - len(bytes(encoded).translate(None, _CONTAINER_MARKERS))


def _array_to_map(event_type: str, event: Raw) -> bytes:
    named = msgspec.structs.asdict(_ARRAY_DECODERS[event_type].decode(event))
    if bytes(named.get("lora_name", b""))[:1] in _SHORT_MAP_MARKERS:
        del named["lora_name"]  # SGLang puts a map of its own in that position
    return msgpack.encode({name: value for name, value in named.items() if len(value)})


def _array_length(value: Raw) -> int | None:
    """The length in a msgpack array's header, or None if the value is no array."""
    data = memoryview(value)
    if 0x90 <= data[0] <= 0x9F:
        return data[0] & 0x0F
    if data[0] in (0xDC, 0xDD):
        return int.from_bytes(data[1 : 3 if data[0] == 0xDC else 5])
    return None


def _check_event_count(count: int) -> None:
    if count > _MAX_EVENTS:
        raise DecodeError(f"batch of {count} events is over the {_MAX_EVENTS} limit")


def _check_depth(extra_keys: list[Any]) -> None:
    level = extra_keys
    for _ in range(_MAX_EXTRA_KEY_DEPTH):
        level = [
            inner
            for value in level
            if isinstance(value, tuple | list | dict)
            for inner in (value.items() if isinstance(value, dict) else value)
        ]
        if not level:
            return
    raise ValueError(f"extra_keys are nested too deeply: the limit is {_MAX_EXTRA_KEY_DEPTH}")
