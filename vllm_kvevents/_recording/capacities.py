"""The sizes of a server's caches, from its /metrics."""

import queue
import re
import threading
import time
from collections.abc import Callable, Iterator

from ..updates import Batch, Gap, Restarted, Synced, Update
from .records import Capacity

_REFRESH_SECONDS = 60.0
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')


def parse_capacities(metrics: str) -> dict[int, Capacity]:
    """Each rank's capacity, from the text of vLLM's /metrics. Ranks that lack one are left out."""
    caches = _series_by_rank(metrics, "vllm:cache_config_info")
    tiers = _series_by_rank(metrics, "vllm:kv_offload_config_info")
    # The Rust frontend gives each rank's own blocks, and the Python frontend gives the sum over
    # all ranks in every rank's series. Only the Rust frontend answers in OpenMetrics unasked, and
    # that format ends in "# EOF".
    ranks_in_a_series = 1 if metrics.rstrip().endswith("# EOF") else len(caches)
    capacities = {}
    for rank, cache in caches.items():
        override = _number(cache, "num_gpu_blocks_override")
        blocks = override or _number(cache, "num_gpu_blocks") // ranks_in_a_series
        block_size = _number(cache, "block_size")
        if not (blocks and block_size):
            continue
        # With an override, the blocks no longer fill the memory that was set aside.
        memory = 0 if override else _number(cache, "kv_cache_memory_bytes")
        tier = tiers.get(rank, {})
        offload_blocks = _number(tier, "cpu_num_chunks") * _number(tier, "cpu_blocks_per_chunk")
        capacities[rank] = Capacity(blocks, block_size, memory, offload_blocks)
    return capacities


def _series_by_rank(metrics: str, name: str) -> dict[int, dict[str, str]]:
    """The labels of the metric `name`, for each rank."""
    found: dict[int, dict[str, str]] = {}
    for line in metrics.splitlines():
        if line.startswith(name + "{"):
            labels = {key: value for key, value in _LABEL.findall(line[:65_536]) if value}
            rank = _number(labels, "engine")
            found.setdefault(rank, {}).update(labels)
    return found


def _number(labels: dict[str, str], name: str) -> int:
    """The label's value, or 0 if the label is absent or is not a number, such as "None"."""
    value = labels.get(name, "")
    return int(value) if re.fullmatch("[0-9]{1,15}", value) else 0


class CapacityWatch:
    """Asks the servers behind a subscriber's updates for their sizes, without ever blocking.

    Args:
        metrics_of: gives the text of a source's /metrics, or None. It is called on other threads.
    """

    def __init__(self, metrics_of: Callable[[str], str | None]) -> None:
        self._metrics_of = metrics_of
        self._due_at: dict[str, float] = {}
        self._has_sent_a_batch: set[str] = set()
        self._asking: dict[str, threading.Thread] = {}
        self._answers: queue.SimpleQueue[tuple[str, dict[int, Capacity]]] = queue.SimpleQueue()
        self._known: dict[str, dict[int, Capacity]] = {}

    def note(self, update: Update) -> None:
        """Ask the update's server if that is due: at first, after a restart, and each minute."""
        if isinstance(update, Gap) and update.left:
            self._forget(update.stream.source)
        if not isinstance(update, Batch | Synced | Restarted):
            return
        source = update.stream.source
        if isinstance(update, Restarted):
            self._due_at.pop(source, None)
        elif isinstance(update, Batch) and source not in self._has_sent_a_batch:
            # An offload tier's size is published only after a step, so ask again within a second.
            self._has_sent_a_batch.add(source)
            self._due_at[source] = min(self._due_at.get(source, 0.0), time.monotonic() + 1)
        if time.monotonic() >= self._due_at.get(source, 0.0):
            self._start_asking(source)

    def finish(self, seconds: float) -> None:
        """Wait this long at most for the answers that are still to come."""
        deadline = time.monotonic() + seconds
        for thread in self._asking.values():
            thread.join(max(0.0, deadline - time.monotonic()))

    def changes(self) -> Iterator[tuple[str, int, Capacity]]:
        """Yield (source, rank, capacity) for what has been learnt since the last call."""
        while not self._answers.empty():
            source, capacities = self._answers.get()
            if source in self._asking and capacities != self._known.get(source):
                self._known[source] = capacities
                for rank, capacity in capacities.items():
                    yield source, rank, capacity

    def _start_asking(self, source: str) -> None:
        self._due_at[source] = time.monotonic() + _REFRESH_SECONDS
        is_asking = source in self._asking and self._asking[source].is_alive()
        if source.startswith(("http://", "https://")) and not is_asking:
            self._asking[source] = threading.Thread(target=self._ask, args=(source,), daemon=True)
            self._asking[source].start()

    def _ask(self, source: str) -> None:
        # Without an answer, `plan` infers the size from the events and says so.
        metrics = self._metrics_of(source)
        if metrics is not None:
            self._answers.put((source, parse_capacities(metrics)))

    def _forget(self, source: str) -> None:
        self._due_at.pop(source, None)
        self._has_sent_a_batch.discard(source)
        self._asking.pop(source, None)
        self._known.pop(source, None)
