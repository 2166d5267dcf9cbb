"""The machinery behind `schema.decode`. The schema passes in its classes, so none is imported.

A batch in vLLM's present form is decoded in one call to msgspec. Any other batch takes the slow
path, which goes event by event and rewrites each other dialect into the present form, a map.
"""

from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar, get_args

import msgspec
from msgspec import Raw, msgpack

# Limits. Once decoded, a crafted payload would take many times its size in memory.

MAX_PAYLOAD_BYTES = 64 << 20
MAX_EVENTS = 1 << 20
MAX_UNREADABLE_EVENTS = 1 << 16
# An empty list is one byte on the wire and sixty in memory, and the garbage collector visits each.
MAX_NESTED_LISTS = 1 << 21
_MAX_EXTRA_KEY_DEPTH = 8


class DecodeError(ValueError):
    """The payload is not a batch of KV cache events. The message names the cause."""

    __module__ = "vllm_kvevents.schema"


def _check_event_count(count: int) -> None:
    """Refuse a batch of too many events."""
    if count > MAX_EVENTS:
        raise DecodeError(f"batch of {count} events is over the {MAX_EVENTS} limit")


def check_extra_key_depth(extra_keys: list[Any]) -> None:
    """Refuse keys that are nested so deeply that printing or hashing them could overflow."""
    level = extra_keys
    for _ in range(_MAX_EXTRA_KEY_DEPTH):
        next_level: list[Any] = []
        for value in level:
            if isinstance(value, tuple | list):
                next_level += value
            elif isinstance(value, dict):
                next_level += value.items()
        if not next_level:
            return
        level = next_level
    raise ValueError(f"extra_keys are nested too deeply: the limit is {_MAX_EXTRA_KEY_DEPTH}")


# Headers: what the first bytes of a MessagePack value say, read without decoding the value.

Encoded = bytes | bytearray | memoryview | Raw

_SHORT_MAPS = range(0x80, 0x90)
_SHORT_ARRAYS = range(0x90, 0xA0)
_BINARY = range(0xC4, 0xC7)
_ARRAY_16 = 0xDC
_ARRAY_32 = 0xDD
_CONTAINER_MARKERS = bytes([*_SHORT_MAPS, *_SHORT_ARRAYS, *range(0xDC, 0xE0)])


class ArrayHeader(NamedTuple):
    """The number of items in an array, and the offset of the first."""

    length: int
    start: int


def _array_header(value: Encoded) -> ArrayHeader | None:
    """The header of an array, or None if the value is something else."""
    data = memoryview(value)
    if not data:
        return None
    if data[0] in _SHORT_ARRAYS:
        return ArrayHeader(data[0] & 0x0F, 1)
    if data[0] == _ARRAY_16:
        return ArrayHeader(int.from_bytes(data[1:3]), 3)
    if data[0] == _ARRAY_32:
        return ArrayHeader(int.from_bytes(data[1:5]), 5)
    return None


def is_flat_array(value: Encoded) -> bool:
    """Whether the value is an array that does not start with another array or a map."""
    data = memoryview(value)
    marker = data[0]
    if marker in _SHORT_ARRAYS:
        start = 1
    elif marker == _ARRAY_16:
        start = 3
    elif marker == _ARRAY_32:
        start = 5
    else:
        return False
    return len(data) == start or data[start] not in _CONTAINER_MARKERS


def _is_short_map(value: Encoded) -> bool:
    """Whether the value is a map of at most 15 entries."""
    return len(value) > 0 and memoryview(value)[0] in _SHORT_MAPS


def _is_binary(value: Encoded) -> bool:
    """Whether the value is a string of bytes."""
    return memoryview(value)[0] in _BINARY


def _most_containers(value: Encoded) -> int:
    """An upper bound on the arrays and maps in the value.

    This counts marker bytes, and other kinds of value may contain the same bytes.
    """
    return len(value) - len(bytes(value).translate(None, _CONTAINER_MARKERS))


# Dialects: the other forms of an event that are on the wire.

# The number of fields in an event that comes as an array. vLLM 0.23 was the last release to send
# arrays, so the meaning of any later position is unknown.
_ARRAY_LENGTHS = {"BlockStored": 11, "BlockRemoved": 3, "AllBlocksCleared": 0}
_NIL = Raw(msgpack.encode(None))

Fields = dict[str, Raw]


class _MapTag(msgspec.Struct):
    type: str


class _ArrayTag(msgspec.Struct, array_like=True):
    type: str


class Dialects:
    """Splits events into their fields, using the field names that `event_classes` declare."""

    def __init__(self, event_classes: Iterable[type[msgspec.Struct]]) -> None:
        self._map_decoders = {}
        self._array_decoders = {}
        for event_class in event_classes:
            name = event_class.__name__
            fields = ("type", *event_class.__struct_fields__)
            positions = fields[: 1 + _ARRAY_LENGTHS[name]]
            self._map_decoders[name] = _field_decoder(name, fields, array_like=False)
            self._array_decoders[name] = _field_decoder(name, positions, array_like=True)

    def split(self, event: Raw) -> tuple[str, Fields | None]:
        """The event's type, and its fields still encoded. An unknown type has no fields."""
        if _is_binary(event):  # llm-d's file store packs each event a second time
            event = Raw(msgpack.decode(event, type=bytes))
        is_array = _array_header(event) is not None
        tag: _ArrayTag | _MapTag
        if is_array:
            tag = msgpack.decode(event, type=_ArrayTag)
            decoder = self._array_decoders.get(tag.type)
        else:
            tag = msgpack.decode(event, type=_MapTag)
            decoder = self._map_decoders.get(tag.type)
        if decoder is None:
            return tag.type, None
        fields = msgspec.structs.asdict(decoder.decode(event))
        if is_array and _is_short_map(fields.get("lora_name", b"")):
            del fields["lora_name"]  # SGLang puts a map of its own in that position
        return tag.type, {name: value for name, value in fields.items() if len(value)}


def _has_paired_tokens(fields: Fields) -> bool:
    """Whether a store's token ids come in pairs, as SGLang sends them with EAGLE."""
    tokens = fields.get("token_ids", _NIL)
    return _array_header(tokens) is not None and not is_flat_array(tokens)


def _as_vllm_map(fields: Fields) -> bytes:
    """The event as vLLM would have encoded it."""
    rewritten: dict[str, Any] = dict(fields)
    # Mooncake's master sends nil where vLLM's connectors send no tokens and a size of 0.
    if fields.get("token_ids") == _NIL:
        rewritten["token_ids"] = []
    if fields.get("block_size") == _NIL:
        rewritten["block_size"] = 0
    if _has_paired_tokens(fields):
        rewritten.update(_unpaired(fields))
    return msgpack.encode(rewritten)


def _unpaired(fields: Fields) -> dict[str, Any]:
    """The `token_ids` and `lookahead_token_ids` of a store whose tokens come in pairs.

    A pair is a token and the next token, so a block's last pair ends with the block's lookahead.
    """
    try:
        pairs = msgpack.decode(fields["token_ids"], type=list[tuple[int, int]])
    except msgspec.ValidationError as error:
        raise msgspec.ValidationError(f"token_ids: {error}") from None
    unpaired: dict[str, Any] = {"token_ids": [token for token, _ in pairs]}
    block_size = msgpack.decode(fields.get("block_size", _NIL), type=int | None)
    if block_size is not None and block_size > 0 and len(pairs) % block_size == 0:
        last_pairs = pairs[block_size - 1 :: block_size]
        unpaired["lookahead_token_ids"] = [[following] for _, following in last_pairs]
    return unpaired


def _field_decoder(name: str, fields: Iterable[str], *, array_like: bool) -> "msgpack.Decoder[Any]":
    """A decoder that leaves each field encoded. A missing field becomes an empty `Raw`."""
    declared = [(field, Raw, Raw()) for field in fields]
    return msgpack.Decoder(msgspec.defstruct(name, declared, array_like=array_like))


# The decoder.

# In a batch's `unknown_events`, the entry for an unreadable event starts with this prefix.
UNREADABLE = "unreadable: "

Payload = bytes | bytearray | memoryview
BatchT = TypeVar("BatchT")

_BAD_INPUT = (msgspec.DecodeError, OverflowError, TypeError, ValueError)


class _RawBatch(msgspec.Struct, array_like=True):
    ts: float
    events: Raw
    data_parallel_rank: int | None = None
    publisher_id: bytes | None = None


class BatchDecoder(Generic[BatchT]):
    """Turns payloads into batches.

    Args:
        batch_class: the struct of a batch.
        event_union: the union of the event structs.
        fast_path: decodes a whole batch, in place of msgspec's decoder for `batch_class`.
        skip_unreadable: list an unreadable event in `unknown_events`, and keep the other events.
            If False, one unreadable event fails the whole batch.
    """

    def __init__(
        self,
        batch_class: type[BatchT],
        event_union: Any,
        *,
        fast_path: Callable[[Payload], BatchT] | None = None,
        skip_unreadable: bool = False,
    ) -> None:
        self._new_batch: Callable[..., BatchT] = batch_class
        self._fast_path: Callable[[Payload], Any] = fast_path or msgpack.Decoder(batch_class).decode
        self._decode_event = msgpack.Decoder(event_union).decode
        self._dialects = Dialects(get_args(event_union))
        self._max_unreadable = MAX_UNREADABLE_EVENTS if skip_unreadable else 0

    def decode(self, payload: Payload) -> BatchT:
        """The batch in `payload`. A bad payload raises `DecodeError`, and never another error."""
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise DecodeError(
                f"payload of {len(payload)} bytes is over the {MAX_PAYLOAD_BYTES} limit"
            )
        try:
            if len(payload) > MAX_NESTED_LISTS and _may_hold_too_many_lists(payload):
                return self._decode_event_by_event(payload)
            try:
                batch: BatchT = self._fast_path(payload)
            except (msgspec.DecodeError, UnicodeDecodeError):
                return self._decode_event_by_event(payload)
            _check_event_count(len(batch.events))  # type: ignore[attr-defined]
            return batch
        except RecursionError:
            raise DecodeError("payload is nested too deeply") from None
        except MemoryError:
            raise DecodeError("payload is too large for the available memory") from None
        except _BAD_INPUT as error:
            raise DecodeError(_cause(error)) from None

    def _decode_event_by_event(self, payload: Payload) -> BatchT:
        """The slow path, for other dialects, unknown types, huge batches and precise errors."""
        raw = msgpack.decode(payload, type=_RawBatch)
        events = []
        unknown = []
        num_lists = 0
        num_unreadable = 0
        for index, raw_event in enumerate(_split_events(raw.events)):
            try:
                event_type, fields = self._dialects.split(raw_event)
                if fields is None:
                    unknown.append(event_type)
                    continue
                num_lists += _most_lists(fields)
                if num_lists > MAX_NESTED_LISTS:
                    break
                events.append(self._decode_event(_as_vllm_map(fields)))
            except _BAD_INPUT as error:
                num_unreadable += 1
                if num_unreadable > self._max_unreadable:
                    raise DecodeError(f"event {index}: {_cause(error)}") from None
                unknown.append(UNREADABLE + _cause(error))
        if num_lists > MAX_NESTED_LISTS:
            raise DecodeError(
                f"extra keys, lookahead and token pairs are over {MAX_NESTED_LISTS} lists"
            )
        batch = self._new_batch(raw.ts, events, raw.data_parallel_rank, raw.publisher_id)
        vars(batch)["unknown_events"] = tuple(unknown)
        return batch


def _may_hold_too_many_lists(payload: Payload) -> bool:
    return _most_containers(payload) > MAX_NESTED_LISTS


def _split_events(events: Raw) -> list[Raw]:
    header = _array_header(events)
    if header is not None:
        _check_event_count(header.length)
    try:
        return msgpack.decode(events, type=list[Raw])
    except msgspec.ValidationError as error:
        raise DecodeError(f"events: {error}") from None


def _most_lists(fields: Fields) -> int:
    """An upper bound on the nested lists that decoding the event would make."""
    count = _most_containers(fields.get("extra_keys", b""))
    count += _most_containers(fields.get("lookahead_token_ids", b""))
    if _has_paired_tokens(fields):
        pairs = _array_header(fields["token_ids"])
        if pairs:
            count += pairs.length
    return count


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it holds text that is not UTF-8"
    return str(error)
