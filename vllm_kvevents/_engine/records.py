"""Adds records to the stream: of requests, of the engine's settings, and of its pool's size.

A request has a record for each admission, for each piece of streamed input, and for its ending.
The keys of each record's map are the fields of the matching struct in `schema`. A field that has
its default value is left out.
"""

import math
import time
from dataclasses import dataclass
from time import monotonic
from typing import Any

from vllm.distributed.kv_events import (
    MEDIUM_GPU,
    BlockRemoved,
    BlockStored,
    KVCacheEvent,
)
from vllm.v1.request import Request

from .._cache.naming import bounded, call_of, landmark_depths
from . import vllm_internals
from .describe import Description
from .fallback import Fallback
from .hooks import Hooks, require
from .loads import Load, current_load, was_prefilled_elsewhere
from .unit_hashes import unit_hashes
from .wire_fields import HashConverter, wire_id

TAG = "kvevents_tag"  # in a request's `vllm_xargs`
# A busy engine repeats its description this often, for subscribers that join late.
_DESCRIBE_EVERY_SECONDS = 1.0
_DESCRIBE_EVERY_ADMISSIONS = 16


class RecordEvent(BlockRemoved, tag="BlockRemoved"):  # type: ignore[call-arg]
    """A record travels as a removal of no hashes, because routers reject new types of event."""

    request_id: str | None = None
    admission: dict[str, Any] | None = None
    more_input: tuple[int, int] | None = None
    ending: dict[str, Any] | None = None
    engine: str | None = None
    cached: dict[str, Any] | None = None


@dataclass(slots=True)
class _Progress:
    """Facts that are collected while a request runs, for the record of its ending."""

    input_tokens: int
    first_load: Load | None
    first_token_at: float | None = None


def report_requests(
    scheduler: Any, description: Description, fallback: Fallback, hooks: Hooks
) -> None:
    """Add records to the scheduler's events. Its stores must already have a `request_id`."""
    manager = scheduler.kv_cache_manager
    require(manager, "prefix_cache_lookup_enabled", "take_events")
    reporter = _Reporter(scheduler, description, fallback)
    hooks.before(manager, "record_prefix_cache_stats", reporter.admitted)
    hooks.before(scheduler, "_update_request_as_session", reporter.got_more_input)
    hooks.after(scheduler, "_free_request", reporter.ended)
    hooks.after(manager, "reset_prefix_cache", reporter.was_reset)
    hooks.replace(manager, "take_events", reporter.take_events)


class _Reporter:
    """Writes one scheduler's records. Each observer's parameters are named as in vLLM's method."""

    def __init__(self, scheduler: Any, description: Description, fallback: Fallback) -> None:
        self._manager = scheduler.kv_cache_manager
        self._pool = self._manager.block_pool
        self._take_events = self._manager.take_events
        self._description = description
        self._fallback = fallback
        self._hashes = HashConverter()
        self._group = vllm_internals.counted_group(scheduler)
        self._block_size = vllm_internals.groups(scheduler)[self._group].block_size
        self._hashes_per_block = self._block_size // self._pool.hash_block_size
        self._is_only_tier = vllm_internals.has_one_tier(scheduler)
        self._unit = description.unused_match_unit
        self._before_first_token: dict[Request, _Progress] = {}
        self._describe_at = -math.inf
        self._admissions_until_description = 0
        self._count_is_due = False

    def admitted(self, request: Request, num_hits: int) -> None:
        admission = self._admission(request, int(num_hits))
        if request.num_preemptions == 0:
            request._kvevents_progress = _Progress(request.num_tokens, current_load(request))
            self._before_first_token[request] = request._kvevents_progress
        self._admissions_until_description -= 1
        if self._admissions_until_description <= 0:
            self._describe_at = -math.inf
        # An admission rides on its first store if it has one, which saves an event.
        first_store = self._first_store(wire_id(request))
        if first_store is None:
            self._queue(request, admission=admission)
        else:
            first_store.admission = admission

    def got_more_input(self, session: Request, update: Any) -> None:
        start = session.num_tokens - 1  # vLLM drops the last token that it sampled
        added = len(update.prompt_token_ids or ())
        if progress := self._note_first_token(session):
            progress.input_tokens += added
        self._queue(session, more_input=(start, start + added))

    def ended(self, request: Request, delay_free_blocks: bool = False) -> None:
        self._before_first_token.pop(request, None)
        progress = self._note_first_token(request) or _Progress(request.num_tokens, None)
        ending = {
            "prompt_tokens": progress.input_tokens,
            "output_tokens": max(0, request.num_tokens - progress.input_tokens),
            "ended_at": time.time(),
            "reason": str(request.get_finished_reason()),
        }
        if progress.first_token_at is not None:
            ending["first_token_at"] = progress.first_token_at
        load = progress.first_load
        is_still_loading = delay_free_blocks and load is current_load(request)
        if load and not is_still_loading:
            ending["loaded_tokens"] = load.num_tokens
        self._queue(request, ending=ending)
        self._count_is_due = True

    def was_reset(self) -> None:
        self._count_is_due = True

    def take_events(self, *args: Any, **kwargs: Any) -> list[KVCacheEvent]:
        """vLLM calls this once in each step, when the step's tokens have been sampled."""
        events: list[KVCacheEvent] = self._take_events(*args, **kwargs)
        try:
            if self._before_first_token:
                for request in list(self._before_first_token):
                    self._note_first_token(request)
            if events and (self._count_is_due or monotonic() >= self._describe_at):
                self._add_count(events)
        except Exception:
            self._fallback.skip_record()
        return events

    def _admission(self, request: Request, num_local_tokens: int) -> dict[str, Any]:
        load = current_load(request)
        num_loaded_tokens = load.num_tokens if load else 0
        admission: dict[str, Any] = {
            "prompt_tokens": request.num_tokens,
            "hit_tokens": num_local_tokens + num_loaded_tokens,
            "block_size": self._block_size,
        }
        # The defaults of these fields are 0, False or empty, and are left out.
        optional = {
            "loaded_tokens": num_loaded_tokens,
            "group": self._group,
            "readmitted": request.num_preemptions > 0,
            "hit_hash": self._hash_at(request, num_local_tokens // self._block_size),
        }
        if request.num_preemptions == 0:
            admission["arrived_at"] = float(request.arrival_time)
            admission["queue_seconds"] = max(0.0, time.time() - request.arrival_time)
            optional |= self._caller_fields(request) | self._landmarks(request)
            decodes = load.is_from_prefill_server if load else was_prefilled_elsewhere(request)
            optional["decodes"] = decodes
            if self._unit:
                optional |= self._units(request, admission["hit_tokens"])
        admission |= {key: value for key, value in optional.items() if value}
        if not self._manager.prefix_cache_lookup_enabled(request):
            admission["reads_cache"] = False
        return admission

    def _caller_fields(self, request: Request) -> dict[str, Any]:
        params = request.sampling_params
        tag = (params.extra_args or {}).get(TAG) if params else None
        names = {
            "call": call_of(request.request_id),
            "model": self._description.model,
            "session_id": request.session_id,
            "tag": tag,
            "adapter": request.lora_request and request.lora_request.name,
        }
        return {key: bounded(str(name)) for key, name in names.items() if name is not None}

    def _landmarks(self, request: Request) -> dict[str, Any]:
        """A few of the prompt's hashes, by which subscribers recognise prompts that start alike."""
        digests = request.block_hashes
        step = self._hashes_per_block
        blocks = len(digests) // step
        landmarks = [digests[depth * step - 1] for depth in landmark_depths(blocks)]
        return {"blocks": blocks, "landmarks": self._hashes.many(landmarks)}

    def _units(self, request: Request, hit_tokens: int) -> dict[str, Any]:
        """The hashes that show what `--prefix-match-unit` would gain. A fault loses only these."""
        if request.prompt_embeds is not None:  # too large to hash on the scheduler's thread
            return {}
        try:
            hashes = unit_hashes(
                request, hit_tokens, self._unit, self._block_size, self._hashes_per_block
            )
        except Exception:
            self._fallback.skip_record()
            return {}
        return {"unit": self._unit, "unit_hashes": hashes}

    def _hash_at(self, request: Request, blocks: int) -> bytes | int | None:
        index = blocks * self._hashes_per_block - 1
        return self._hashes.one(request.block_hashes[index]) if blocks else None

    def _first_store(self, request_id: str) -> Any:
        """The first store of the admission in progress, whose stores are the last in the queue."""
        first_store = None
        for event in reversed(self._pool.kv_event_queue):
            if isinstance(event, BlockStored):
                if getattr(event, "request_id", None) != request_id or event.admission:
                    break
                first_store = event
            elif not getattr(event, "block_hashes", None):
                break  # a record or a clear, which comes from before this admission
        return first_store

    def _note_first_token(self, request: Request) -> _Progress | None:
        """Note the time if the request has just got its first token. Returns its progress."""
        progress: _Progress | None = getattr(request, "_kvevents_progress", None)
        if request.num_output_tokens and progress and progress.first_token_at is None:
            progress.first_token_at = time.time()
            self._before_first_token.pop(request, None)
        return progress

    def _queue(self, request: Request, **fields: Any) -> None:
        if not self._fallback.taken:
            record = RecordEvent(block_hashes=[], medium=MEDIUM_GPU, **fields)
            record.request_id = wire_id(request)
            self._pool.kv_event_queue.append(record)

    def _add_count(self, events: list[Any]) -> None:
        """Add a record of the pool's size, with the engine's description if that is due."""
        now = monotonic()
        record = RecordEvent(block_hashes=[], medium=MEDIUM_GPU)
        blocks = len(self._pool.cached_block_hash_to_block)
        copies = self._pool.num_copies
        record.cached = {"blocks": blocks, "copies": copies, "is_only_tier": self._is_only_tier}
        self._count_is_due = False
        if now >= self._describe_at:
            self._describe_at = now + _DESCRIBE_EVERY_SECONDS
            self._admissions_until_description = _DESCRIBE_EVERY_ADMISSIONS
            record.engine = self._description.engine
        if not self._fallback.taken:
            events.append(record)
