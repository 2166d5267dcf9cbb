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
from .hooks import Hooks, require
from .offload_resets import announce_offload_resets
from .settings import Settings, log_no_snapshots

# Encoding a batch holds the GIL, and subscribers limit what they accept.
MAX_BATCH_BYTES = 2 << 20
# Upper estimates of what is on the wire.
_EVENT_BYTES = 256
_TOKEN_BYTES = 5
_HASH_BYTES = 36
_MAX_REMOVAL_HASHES = MAX_BATCH_BYTES // _HASH_BYTES


def improve_publishing(scheduler: Any, settings: Settings, hooks: Hooks) -> None:
    """Install all of it on a scheduler that has published nothing yet."""
    require(scheduler, "connector", "kv_event_publisher")
    publish_now = partial(_publish_now, scheduler)
    # Even a reset that fails may have emptied a tier.
    hooks.after(scheduler, "reset_prefix_cache", publish_now)
    if scheduler.connector is not None:
        hooks.after(scheduler, "reset_connector_cache", publish_now)
        announce_offload_resets(scheduler, hooks)
    if settings.snapshot_endpoint is not None:
        _serve_snapshots(scheduler, settings.snapshot_endpoint)
    _split_large_batches(scheduler, hooks)


def _serve_snapshots(scheduler: Any, endpoint: str) -> None:
    try:
        from .snapshots import with_snapshots

        config = scheduler.kv_events_config
        rank = scheduler.parallel_config.data_parallel_index
    except (AttributeError, ImportError) as error:
        log_no_snapshots(error)
        return
    publisher = scheduler.kv_event_publisher
    scheduler.kv_event_publisher = with_snapshots(publisher, config, rank, endpoint)


def _publish_now(scheduler: Any) -> None:
    """vLLM publishes only at the end of a step, and an idle engine takes none."""
    events = vllm_internals.take_events(scheduler)
    if events:
        scheduler.kv_event_publisher.publish(KVEventBatch(ts=time.time(), events=events))


def _split_large_batches(scheduler: Any, hooks: Hooks) -> None:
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
