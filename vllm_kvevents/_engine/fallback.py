"""What happens when the labelling fails inside a running engine."""

import contextlib
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from vllm.distributed.kv_events import BlockRemoved
from vllm.v1.core.block_pool import BlockPool

from .._cache.health import Health, health_report
from .settings import logger

P = ParamSpec("P")


class Fallback:
    """The way back to stock events, shared by all that observes one scheduler.

    Args:
        pool: the pool whose event queue the scheduler publishes.
    """

    def __init__(self, pool: BlockPool) -> None:
        self.taken = False
        self.undo_steps: list[Callable[[], None]] = []
        self._pool = pool

    def take(self) -> None:
        """Call this while handling an exception. Only the first call does anything."""
        if self.taken:
            return
        self.taken = True
        logger.exception(
            "kvevents failed. The engine goes on with stock KV cache events until it restarts, "
            "and mirrors of it are no longer exact. Please report this."
        )
        with contextlib.suppress(Exception):
            report = BlockRemoved([], health_report(Health.PARTIAL).medium)
            self._pool.kv_event_queue.append(report)
        for undo in self.undo_steps:
            with contextlib.suppress(Exception):
                undo()

    def guard(self, observer: Callable[P, None]) -> Callable[P, None]:
        """The observer, made to take the fallback in place of raising."""

        @wraps(observer)
        def guarded(*args: P.args, **kwargs: P.kwargs) -> None:
            try:
                observer(*args, **kwargs)
            except Exception:
                self.take()

        return guarded
