"""Changes to vLLM's publisher: snapshots, smaller batches and cheaper sending.

None depends on the plugin's labels, so all also work on a vLLM with native labels.
"""

from collections.abc import Iterator
from typing import Any

import msgspec
from vllm.distributed.kv_events import BlockRemoved, KVCacheEvent, KVEventBatch

from .._wire import send
from . import vllm_internals
from .hooks import Hooks
from .settings import log_no_snapshots

# Encoding a batch holds the GIL, and subscribers limit the size of a batch.
MAX_BATCH_BYTES = 2 << 20
# Upper estimates of the encoded sizes.
_EVENT_BYTES = 256
_TOKEN_BYTES = 5
_HASH_BYTES = 36
_MAX_REMOVAL_HASHES = MAX_BATCH_BYTES // _HASH_BYTES


def serve_snapshots(scheduler: Any, endpoint: str) -> None:
    """Add snapshots to a publisher that has sent nothing yet, or log why that is not possible."""
    try:
        from .snapshots import with_snapshots

        config = scheduler.kv_events_config
        rank = scheduler.parallel_config.data_parallel_index
    except (AttributeError, ImportError) as error:
        log_no_snapshots(error)
        return
    publisher = scheduler.kv_event_publisher
    scheduler.kv_event_publisher = with_snapshots(publisher, config, rank, endpoint)


def split_large_batches(scheduler: Any, hooks: Hooks) -> None:
    """Publish a step's events as several batches if they exceed `MAX_BATCH_BYTES`."""
    publish = scheduler.kv_event_publisher.publish

    def publish_in_parts(events: KVEventBatch, *args: Any, **kwargs: Any) -> None:
        batch = events  # `events` is vLLM's name for the parameter
        parts = [batch]
        try:
            if _estimated_bytes(batch.events) > MAX_BATCH_BYTES:
                replace = msgspec.structs.replace
                parts = [replace(batch, events=some) for some in _split(batch.events)]
        except Exception:
            hooks.on_fault()
        for part in parts:
            publish(part, *args, **kwargs)

    hooks.replace(scheduler.kv_event_publisher, "publish", publish_in_parts)


def send_frames_directly(scheduler: Any) -> None:
    """Skip the checks of each frame that pyzmq's `send_multipart` makes in Python.

    In decoding, those checks are a fifth of what stock events cost.
    """
    socket = vllm_internals.publishing_socket(scheduler)
    if socket is not None:
        socket.send_multipart = lambda frames: send(socket, *frames)


def _estimated_bytes(events: list[KVCacheEvent]) -> int:
    size = _EVENT_BYTES * len(events)
    for event in events:
        size += _HASH_BYTES * len(getattr(event, "block_hashes", None) or ())
        size += _TOKEN_BYTES * len(getattr(event, "token_ids", None) or ())
    return size


def _split(events: list[KVCacheEvent]) -> Iterator[list[KVCacheEvent]]:
    part: list[KVCacheEvent] = []
    size = 0
    for event in _with_short_removals(events):
        event_size = _estimated_bytes([event])
        if part and size + event_size > MAX_BATCH_BYTES:
            yield part
            part = []
            size = 0
        part.append(event)
        size += event_size
    yield part


def _with_short_removals(events: list[KVCacheEvent]) -> Iterator[KVCacheEvent]:
    for event in events:
        if not isinstance(event, BlockRemoved) or len(event.block_hashes) <= _MAX_REMOVAL_HASHES:
            yield event
            continue
        for start in range(0, len(event.block_hashes), _MAX_REMOVAL_HASHES):
            hashes = event.block_hashes[start : start + _MAX_REMOVAL_HASHES]
            yield msgspec.structs.replace(event, block_hashes=hashes)
