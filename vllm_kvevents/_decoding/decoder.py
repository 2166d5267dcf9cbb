"""Decodes a batch in one call if it is in vLLM's present form, and otherwise event by event."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, get_args

import msgspec
from msgspec import Raw, msgpack

from . import dialects, headers, limits
from .limits import DecodeError

# How the name of an unreadable event starts, in a batch's `unknown_events`.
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
        event_union: the union of the structs of its events.
        fast_path: decodes a whole batch, in place of msgspec's decoder for `batch_class`.
        skip_unreadable: name an unreadable event in `unknown_events`, and keep the others.
            Otherwise it fails its batch.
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
        self._dialects = dialects.Dialects(get_args(event_union))
        self._max_unreadable = limits.MAX_UNREADABLE_EVENTS if skip_unreadable else 0

    def decode(self, payload: Payload) -> BatchT:
        """The batch in `payload`. Whatever is wrong with it, this raises only `DecodeError`."""
        if len(payload) > limits.MAX_PAYLOAD_BYTES:
            raise DecodeError(
                f"payload of {len(payload)} bytes is over the {limits.MAX_PAYLOAD_BYTES} limit"
            )
        try:
            if len(payload) > limits.MAX_NESTED_LISTS and _may_hold_too_many_lists(payload):
                return self._decode_event_by_event(payload)
            try:
                batch: BatchT = self._fast_path(payload)
            except (msgspec.DecodeError, UnicodeDecodeError):
                return self._decode_event_by_event(payload)
            limits.check_event_count(len(batch.events))  # type: ignore[attr-defined]
            return batch
        except RecursionError:
            raise DecodeError("payload is nested too deeply") from None
        except MemoryError:
            raise DecodeError("payload is too large for the available memory") from None
        except _BAD_INPUT as error:
            raise DecodeError(_cause(error)) from None

    def _decode_event_by_event(self, payload: Payload) -> BatchT:
        """The slow path: for other dialects, unknown types, huge batches and exact messages."""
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
                if num_lists > limits.MAX_NESTED_LISTS:
                    break
                events.append(self._decode_event(dialects.as_vllm_map(fields)))
            except _BAD_INPUT as error:
                num_unreadable += 1
                if num_unreadable > self._max_unreadable:
                    raise DecodeError(f"event {index}: {_cause(error)}") from None
                unknown.append(UNREADABLE + _cause(error))
        if num_lists > limits.MAX_NESTED_LISTS:
            raise DecodeError(
                f"extra keys, lookahead and token pairs are over {limits.MAX_NESTED_LISTS} lists"
            )
        batch = self._new_batch(raw.ts, events, raw.data_parallel_rank, raw.publisher_id)
        vars(batch)["unknown_events"] = tuple(unknown)
        return batch


def _may_hold_too_many_lists(payload: Payload) -> bool:
    return headers.most_containers(payload) > limits.MAX_NESTED_LISTS


def _split_events(events: Raw) -> list[Raw]:
    header = headers.array_header(events)
    if header is not None:
        limits.check_event_count(header.length)
    try:
        return msgpack.decode(events, type=list[Raw])
    except msgspec.ValidationError as error:
        raise DecodeError(f"events: {error}") from None


def _most_lists(fields: dialects.Fields) -> int:
    """At least as many lists as decoding the event would make."""
    count = headers.most_containers(fields.get("extra_keys", b""))
    count += headers.most_containers(fields.get("lookahead_token_ids", b""))
    if dialects.has_paired_tokens(fields):
        pairs = headers.array_header(fields["token_ids"])
        count += pairs.length if pairs else 0
    return count


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "it holds text that is not UTF-8"
    return str(error)
