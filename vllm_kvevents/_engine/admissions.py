"""Puts the facts of each admission on its first store, which may come many steps later."""

import time
from collections.abc import Container
from typing import Any

from vllm.v1.request import Request

from .request_notes import current_load

Facts = dict[str, Any]  # the fields of `schema.Admission`, less those at their defaults


class Admissions:
    """The admissions of one scheduler that no store has carried yet.

    Args:
        live_requests: the ids of the requests that have not ended.
    """

    def __init__(self, live_requests: Container[str]) -> None:
        self.waiting: dict[str, Facts] = {}  # by request id
        self._live_requests = live_requests
        self._unstored_tokens = 0

    def note(self, request: Request, local_hit: int | None, *, reads_cache: bool) -> None:
        """A request has been admitted. `local_hit` is None if its reuse is not reported."""
        facts: Facts = {"prompt_tokens": request.num_tokens}
        if local_hit is not None:
            load = current_load(request)
            facts["hit_tokens"] = local_hit + (0 if load is None else load.end - load.start)
        if request.num_preemptions:
            facts["readmitted"] = True
        else:
            facts["arrived_at"] = float(request.arrival_time)
            facts["queue_seconds"] = max(0.0, time.time() - request.arrival_time)
        if not reads_cache:
            facts["reads_cache"] = False
        for request_id in list(self.waiting):
            if request_id == request.request_id or request_id not in self._live_requests:
                self._give_up(self.waiting.pop(request_id))
        self.waiting[request.request_id] = facts

    def take(self, request: Request) -> Facts | None:
        """The facts for this request's next store, if none has carried them."""
        facts = self.waiting.pop(request.request_id, None)
        if facts is not None and self._unstored_tokens:
            facts["unstored_prompt_tokens"] = self._unstored_tokens
            self._unstored_tokens = 0
        return facts

    def _give_up(self, facts: Facts) -> None:
        """That admission filled no block. vLLM counts its prompt all the same."""
        if "readmitted" not in facts and "reads_cache" not in facts:
            self._unstored_tokens += facts["prompt_tokens"]
