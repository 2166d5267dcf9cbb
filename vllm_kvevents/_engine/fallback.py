"""What happens when the plugin raises an exception inside a running engine."""

import contextlib
from collections.abc import Callable

from vllm.distributed.kv_events import BlockRemoved
from vllm.v1.core.block_pool import BlockPool

from .._cache.health import Health, health_report
from .settings import logger


class Fallback:
    """Handles the plugin's faults for one scheduler. Its pools and hooks share one `Fallback`.

    Args:
        pool: the pool whose event queue the scheduler publishes.

    Attributes:
        taken: whether the engine has gone back to stock events.
        undo_steps: the functions that make each pool send stock events again.
    """

    def __init__(self, pool: BlockPool) -> None:
        self.taken = False
        self.undo_steps: list[Callable[[], None]] = []
        self._pool = pool
        self._has_skipped_a_record = False

    def take(self) -> None:
        """Go back to stock events for good. Call this while handling a fault in the labelling."""
        if self.taken:
            return
        self.taken = True
        logger.exception(
            "kvevents failed. The engine goes on with stock KV cache events until it restarts, "
            "and mirrors of it are no longer exact. Please report this."
        )
        with contextlib.suppress(Exception):
            report = BlockRemoved(block_hashes=[], medium=health_report(Health.PARTIAL).medium)
            self._pool.kv_event_queue.append(report)
        self.undo()

    def skip_record(self) -> None:
        """Log the first fault in a record, and keep the labels. Call this while handling one."""
        if not self._has_skipped_a_record:
            self._has_skipped_a_record = True
            logger.exception(
                "kvevents left a record out, and will not log further ones. Events are still "
                "labelled, but reports may lack requests. Please report this."
            )

    def undo(self) -> None:
        """Make every pool send stock events again."""
        while self.undo_steps:
            with contextlib.suppress(Exception):
                self.undo_steps.pop(0)()
