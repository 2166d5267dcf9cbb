"""Updates on their way to the consumer. It does no I/O.

A consumer that falls behind its sockets gets batches in perfect order, only late. So a stream
whose link was last read to its end over `timeout` seconds ago is stale until it catches up. No
engine's clock is needed for that.
"""

from collections import deque
from collections.abc import Iterable

from ..updates import Stale, StreamId, Synced, Update


class Inbox:
    """A queue of updates that also says when the consumer is behind."""

    def __init__(self) -> None:
        self._updates: deque[Update] = deque()
        self._synced: set[StreamId] = set()  # by their trackers' notices that have been taken
        self._behind: set[StreamId] = set()
        self._urgent: deque[Stale | Synced] = deque()  # these go before any update
        self.put = self._updates.append

    def __bool__(self) -> bool:
        return bool(self._updates or self._urgent)

    def take(self) -> Update | None:
        """The next update, if there is one."""
        if self._urgent:
            return self._urgent.popleft()
        while self._updates:
            update = self._updates.popleft()
            if isinstance(update, Stale):
                self._synced.discard(update.stream)
            elif isinstance(update, Synced):
                self._synced.add(update.stream)
                if update.stream in self._behind:
                    continue
            return update
        return None

    def take_all(self) -> list[Update]:
        """Every update that is waiting."""
        return list(iter(self.take, None))

    def set_behind(self, streams: Iterable[StreamId], reason: str) -> None:
        """The consumer is behind on these streams, and on no other once the queue is empty."""
        behind = set(streams)
        if self._updates:  # a stream that has left is not among `streams`, and may be in here
            behind |= self._behind
        for stream in sorted((behind - self._behind) & self._synced):
            self._urgent.append(Stale(stream, reason))
        for stream in sorted((self._behind - behind) & self._synced):
            self._urgent.append(Synced(stream))
        self._behind = behind
