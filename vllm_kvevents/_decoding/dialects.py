"""Rewrites the other forms of an event that are on the wire into vLLM's present one, a map."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw, msgpack

from . import headers

# Arrays were last sent by vLLM 0.23. Positions past the fields of that release are unknown.
_ARRAY_LENGTHS = {"BlockStored": 11, "BlockRemoved": 3, "AllBlocksCleared": 0}
_NIL = Raw(msgpack.encode(None))

Fields = dict[str, Raw]


class _MapTag(msgspec.Struct):
    type: str


class _ArrayTag(msgspec.Struct, array_like=True):
    type: str


class Dialects:
    """Splits events into their fields, by the names that `event_classes` declare."""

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
        if headers.is_binary(event):  # llm-d's file store packs each event a second time
            event = Raw(msgpack.decode(event, type=bytes))
        is_array = headers.array_header(event) is not None
        tag: _ArrayTag | _MapTag = msgpack.decode(event, type=_ArrayTag if is_array else _MapTag)
        decoder = (self._array_decoders if is_array else self._map_decoders).get(tag.type)
        if decoder is None:
            return tag.type, None
        fields = msgspec.structs.asdict(decoder.decode(event))
        if is_array and headers.is_short_map(fields.get("lora_name", b"")):
            del fields["lora_name"]  # SGLang puts a map of its own in that position
        return tag.type, {name: value for name, value in fields.items() if len(value)}


def has_paired_tokens(fields: Fields) -> bool:
    """Whether a store's tokens are lists themselves, as SGLang's are with EAGLE."""
    tokens = fields.get("token_ids", _NIL)
    return headers.array_header(tokens) is not None and not headers.is_flat_array(tokens)


def as_vllm_map(fields: Fields) -> bytes:
    """The event as vLLM would have encoded it."""
    rewritten: dict[str, Any] = dict(fields)
    # Mooncake's master sends nil where vLLM's connectors send no tokens and a size of 0.
    if fields.get("token_ids") == _NIL:
        rewritten["token_ids"] = []
    if fields.get("block_size") == _NIL:
        rewritten["block_size"] = 0
    if has_paired_tokens(fields):
        rewritten.update(_unpaired(fields))
    return msgpack.encode(rewritten)


def _unpaired(fields: Fields) -> dict[str, Any]:
    """Each pair is a token and the next one, so a block's last pair ends with its lookahead."""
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
    """A decoder that leaves each field encoded, and a missing one empty."""
    declared = [(field, Raw, Raw()) for field in fields]
    return msgpack.Decoder(msgspec.defstruct(name, declared, array_like=array_like))
