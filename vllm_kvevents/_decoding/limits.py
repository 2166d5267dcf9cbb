"""What a payload may hold. Decoded, a crafted one would take many times its size."""

from typing import Any

MAX_PAYLOAD_BYTES = 64 << 20
MAX_EVENTS = 1 << 20
MAX_UNREADABLE_EVENTS = 1 << 16
# An empty list is one byte on the wire and sixty in memory, and the collector walks each.
MAX_NESTED_LISTS = 1 << 21
_MAX_EXTRA_KEY_DEPTH = 8


class DecodeError(ValueError):
    """The payload is not a batch of KV cache events. The message names the cause."""

    __module__ = "vllm_kvevents.schema"


def check_event_count(count: int) -> None:
    """Refuse a batch of too many events."""
    if count > MAX_EVENTS:
        raise DecodeError(f"batch of {count} events is over the {MAX_EVENTS} limit")


def check_extra_key_depth(extra_keys: list[Any]) -> None:
    """Refuse keys that are nested so deeply that printing or hashing them could overflow."""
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
