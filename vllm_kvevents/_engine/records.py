"""Reports each request's admissions and its end, and now and then the engine and its pool.

The keys of each map are the fields of its struct in `schema`, less those at their defaults.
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
from .request_notes import Load, current_load, was_prefilled_elsewhere, wire_id
from .wire_fields import HashConverter

TAG = "kvevents_tag"  # in a request's `vllm_xargs`
# A busy engine repeats what it says of itself this often, for subscribers that join late.
_REPEAT_SECONDS = 1.0
_REPEAT_ADMISSIONS = 16


class Record(BlockRemoved, tag="BlockRemoved"):  # type: ignore[call-arg]
    """A removal of no hashes. Routers would drop a batch with an event of a new type."""

    request_id: str | None = None
    admission: dict[str, Any] | None = None
    more_input: tuple[int, int] | None = None
    ending: dict[str, Any] | None = None
    engine: str | None = None
    cached: dict[str, Any] | None = None


@dataclass(slots=True)
class _Progress:
    """What a request's ending needs from earlier on."""

    input_tokens: int
    first_load: Load | None
    first_token_at: float | None = None


def report_requests(
    scheduler: Any, description: Description, fallback: Fallback, hooks: Hooks
) -> None:
    """Put the records among the events of a scheduler whose stores name their requests."""
    manager = scheduler.kv_cache_manager
    require(manager, "prefix_cache_lookup_enabled", "take_events")
    reporter = _Reporter(scheduler, description, fallback)
    hooks.before(manager, "record_prefix_cache_stats", reporter.admitted)
    hooks.before(scheduler, "_update_request_as_session", reporter.got_more_input)
    hooks.after(scheduler, "_free_request", reporter.ended)
    hooks.after(manager, "reset_prefix_cache", reporter.was_reset)
    hooks.replace(manager, "take_events", reporter.take_events)


class _Reporter:
    """Observers of one scheduler. Their parameters have the names of vLLM's."""

    def __init__(self, scheduler: Any, description: Description, fallback: Fallback) -> None:
        self._manager = scheduler.kv_cache_manager
        self._pool = self._manager.block_pool
        self._take_events = self._manager.take_events
        self._description = description
        self._fallback = fallback
        self._hashes = HashConverter()
        self._group = vllm_internals.counted_group(scheduler)
        self._block_size = vllm_internals.groups(scheduler)[self._group].block_size
        self._hashes_in_a_block = self._block_size // self._pool.hash_block_size
        self._is_only_tier = vllm_internals.has_one_tier(scheduler)
        self._before_first_token: dict[Request, _Progress] = {}
        self._repeat_at = -math.inf
        self._admissions_until_repeat = 0
        self._count_is_due = False

    def admitted(self, request: Request, num_hits: int) -> None:
        load = current_load(request)
        loaded = load.num_tokens if load else 0
        admission = {"prompt_tokens": request.num_tokens, "hit_tokens": int(num_hits) + loaded}
        admission["block_size"] = self._block_size
        optional = {
            "loaded_tokens": loaded,
            "group": self._group,
            "readmitted": request.num_preemptions > 0,
            "hit_hash": self._hash_at(request, num_hits // self._block_size),
        }
        if not request.num_preemptions:
            optional |= self._who_asks(request) | self._landmarks(request)
            optional["decodes"] = load.is_handed_over if load else was_prefilled_elsewhere(request)
            admission["arrived_at"] = float(request.arrival_time)
            admission["queue_seconds"] = max(0.0, time.time() - request.arrival_time)
            request._kvevents_progress = _Progress(request.num_tokens, load)
            self._before_first_token[request] = request._kvevents_progress
        admission |= {key: value for key, value in optional.items() if value}
        if not self._manager.prefix_cache_lookup_enabled(request):
            admission["reads_cache"] = False
        self._admissions_until_repeat -= 1
        if self._admissions_until_repeat <= 0:
            self._repeat_at = -math.inf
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
        is_under_way = delay_free_blocks and load is current_load(request)
        if load and not is_under_way:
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
            if events and (self._count_is_due or monotonic() >= self._repeat_at):
                self._add_count(events)
        except Exception:
            self._fallback.skip_record()
        return events

    def _who_asks(self, request: Request) -> dict[str, Any]:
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
        digests = request.block_hashes
        step = self._hashes_in_a_block
        blocks = len(digests) // step
        landmarks = [digests[depth * step - 1] for depth in landmark_depths(blocks)]
        return {"blocks": blocks, "landmarks": self._hashes.many(landmarks)}

    def _hash_at(self, request: Request, blocks: int) -> bytes | int | None:
        index = blocks * self._hashes_in_a_block - 1
        return self._hashes.one(request.block_hashes[index]) if blocks else None

    def _first_store(self, request_id: str) -> Any:
        """The stores that an admission has made so far are the last in the pool's queue."""
        first_store = None
        for event in reversed(self._pool.kv_event_queue):
            if isinstance(event, BlockStored):
                if getattr(event, "request_id", None) != request_id or event.admission:
                    break
                first_store = event
            elif not getattr(event, "block_hashes", None):
                break
        return first_store

    def _note_first_token(self, request: Request) -> _Progress | None:
        progress: _Progress | None = getattr(request, "_kvevents_progress", None)
        if request.num_output_tokens and progress and progress.first_token_at is None:
            progress.first_token_at = time.time()
            self._before_first_token.pop(request, None)
        return progress

    def _queue(self, request: Request, **fields: Any) -> None:
        if not self._fallback.taken:
            record = Record(block_hashes=[], medium=MEDIUM_GPU, **fields)
            record.request_id = wire_id(request)
            self._pool.kv_event_queue.append(record)

    def _add_count(self, events: list[Any]) -> None:
        now = monotonic()
        record = Record(block_hashes=[], medium=MEDIUM_GPU)
        blocks = len(self._pool.cached_block_hash_to_block)
        copies = self._pool.num_copies
        record.cached = {"blocks": blocks, "copies": copies, "is_only_tier": self._is_only_tier}
        self._count_is_due = False
        if now >= self._repeat_at:
            self._repeat_at = now + _REPEAT_SECONDS
            self._admissions_until_repeat = _REPEAT_ADMISSIONS
            record.engine = self._description.engine
        if not self._fallback.taken:
            events.append(record)
