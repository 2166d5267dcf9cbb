"""Follows the tokens that a KV connector loads for each request.

A `Load` is kept as an attribute of its request. It therefore cannot outlive the request, and is
still there when a pool caches a finished request's blocks late.
"""

import time
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from vllm.v1.request import Request

from .hooks import Hooks, require


@dataclass(slots=True)
class Load:
    """The tokens, `start` to `end`, that a connector supplies for one admission."""

    start: int
    end: int
    num_preemptions: int
    admitted_at: float
    is_from_prefill_server: bool
    seconds: float | None = None  # from the admission until an asynchronous load was ready

    @property
    def num_tokens(self) -> int:
        """A Python `int`. Connectors may count in numpy integers, which msgspec cannot encode."""
        return int(self.end - self.start)

    def cut_back(self, end: int) -> None:
        """Note that the tokens from `end` on did not arrive, so the engine computes them."""
        self.end = max(self.start, min(self.end, end))


def current_load(request: Request) -> Load | None:
    """The request's load, unless a preemption has since freed the loaded blocks."""
    load: Load | None = getattr(request, "_kvevents_load", None)
    return load if load is not None and load.num_preemptions == request.num_preemptions else None


def was_prefilled_elsewhere(request: Request) -> bool:
    """Whether a prefill server computed the prompt. A connector clears the flag when it loads."""
    params = request.kv_transfer_params
    return isinstance(params, dict) and bool(params.get("do_remote_prefill"))


def watch_loads(scheduler: Any, hooks: Hooks) -> None:
    """Keep `current_load` up to date for each of the scheduler's requests."""
    require(scheduler, "requests", "connector")
    if scheduler.connector is None:
        return
    requests = scheduler.requests
    manager = scheduler.kv_cache_manager

    def took_hit(
        request_id: str, num_local_computed_tokens: int, num_external_computed_tokens: int
    ) -> None:
        # The cache manager can also be driven directly, with requests unknown to the scheduler.
        request = requests.get(request_id)
        if request is not None and num_external_computed_tokens:
            request._kvevents_load = Load(
                num_local_computed_tokens,
                num_local_computed_tokens + num_external_computed_tokens,
                request.num_preemptions,
                time.monotonic(),
                was_prefilled_elsewhere(request),
            )

    def transfers_finished(kv_connector_output: Any) -> None:
        for request_id in getattr(kv_connector_output, "finished_recving", None) or ():
            if request_id in requests and (load := current_load(requests[request_id])):
                load.seconds = time.monotonic() - load.admitted_at

    def blocks_failed(invalid_block_ids: Container[int]) -> None:
        for request_id, request in requests.items():
            if load := current_load(request):
                for index, block_id in enumerate(manager.get_block_ids(request_id)[0]):
                    if block_id in invalid_block_ids:
                        load.cut_back(index * scheduler.block_size)
                        break

    def load_is_over(request: Request) -> None:
        if load := current_load(request):
            load.cut_back(request.num_computed_tokens)

    hooks.after(manager.coordinator, "allocate_new_computed_blocks", took_hit)
    hooks.before(scheduler, "_update_from_kv_xfer_finished", transfers_finished)
    hooks.before(scheduler, "_handle_invalid_blocks", blocks_failed)
    hooks.before(scheduler, "_update_waiting_for_remote_kv", load_is_over)
