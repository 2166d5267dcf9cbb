"""The latest batches of a stream, for subscribers that missed them."""

from collections import deque
from itertools import islice

MAX_BUFFER_BYTES = 256 << 20


class ReplayBuffer:
    """Holds up to `max_batches` payloads or 256 MiB, with their sequence numbers."""

    def __init__(self, max_batches: int) -> None:
        self._max_batches = max_batches
        self._batches: deque[tuple[int, bytes]] = deque()
        self._bytes = 0

    def add(self, seq: int, payload: bytes) -> None:
        """Keep the next batch, and drop the oldest ones that no longer fit."""
        batches = self._batches
        batches.append((seq, payload))
        self._bytes += len(payload)
        while len(batches) > self._max_batches or self._bytes > MAX_BUFFER_BYTES:
            _, dropped = batches.popleft()
            self._bytes -= len(dropped)

    def since(self, start: int) -> list[tuple[int, bytes]]:
        """The batches numbered `start` or higher, oldest first."""
        if not self._batches:
            return []
        # Nearly every request is for the last batch or two, so count from the end.
        newest, _ = self._batches[-1]
        count = min(len(self._batches), max(0, newest + 1 - start))
        latest = list(islice(reversed(self._batches), count))
        return [batch for batch in reversed(latest) if batch[0] >= start]

    def starts_after(self, seq: int) -> bool:
        """Whether the batch with this number has been dropped."""
        return bool(self._batches) and self._batches[0][0] > seq

    def clear(self) -> None:
        """Drop every batch."""
        self._batches.clear()
        self._bytes = 0
