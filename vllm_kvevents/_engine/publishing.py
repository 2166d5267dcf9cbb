"""Keeps the published stream true and readable: resets at once, small batches, snapshots.

None of this depends on the labels, so it also serves a vLLM that has its own.
"""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
from vllm.distributed.kv_events import BlockRemoved, KVCacheEvent, KVEventBatch

from . import vllm_internals
from .fallback import Fallback
from .offload_resets import announce_offload_resets
from .settings import Settings
from .snapshot_publisher import serve_snapshots

# Encoding a batch holds the GIL, and subscribers limit what they accept.
MAX_BATCH_BYTES = 2 << 20
# Upper estimates of what is on the wire.
_EVENT_BYTES = 256
_TOKEN_BYTES = 5
_HASH_BYTES = 36
_MAX_REMOVAL_HASHES = MAX_BATCH_BYTES // _HASH_BYTES


def improve_publishing(scheduler: Any, settings: Settings, fallback: Fallback) -> None:
    """Install all of it on a scheduler that has published nothing yet."""
    if settings.snapshot_endpoint is not None:
        serve_snapshots(scheduler, settings.snapshot_endpoint)
    _split_large_batches(scheduler.kv_event_publisher, fallback)
    announce_offload_resets(scheduler, fallback)
    vllm_internals.observe_resets(scheduler, fallback.guard(partial(_publish_now, scheduler)))


def _publish_now(scheduler: Any) -> None:
    """vLLM publishes only at the end of a step, and an idle engine takes none."""
    events = vllm_internals.take_events(scheduler)
    if events:
        scheduler.kv_event_publisher.publish(KVEventBatch(time.time(), events))


def _split_large_batches(publisher: Any, fallback: Fallback) -> None:
    publish = publisher.publish

    def publish_in_parts(batch: KVEventBatch, *args: Any, **kwargs: Any) -> None:
        parts = [batch]
        try:
            if _estimated_bytes(batch.events) > MAX_BATCH_BYTES:
                replace = msgspec.structs.replace
                parts = [replace(batch, events=events) for events in _split(batch.events)]
        except Exception:
            fallback.take()
        for part in parts:
            publish(part, *args, **kwargs)

    publisher.publish = publish_in_parts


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
