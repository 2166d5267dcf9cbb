"""The links to all of a subscriber's sources, served in turns, and the queue of their updates."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import zmq

from .._cache.position import Position
from .._fast_decoders import Decode
from .._wire import Context
from ..updates import Stale, StreamId, Synced, Update
from .roster import Roster
from .shared import SharedState
from .source import Source


class Inbox:
    """The queue of updates for the consumer. It also says when the consumer is behind.

    A consumer that falls behind its sockets gets batches in perfect order, only late. So a stream
    whose link was last read to its end over `timeout` seconds ago is stale until the consumer
    catches up. This rule needs no engine's clock.
    """

    def __init__(self) -> None:
        self._updates: deque[Update] = deque()
        # The streams that are in step, going by the trackers' notices that have left the queue.
        self._synced: set[StreamId] = set()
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
        """Set the streams that the consumer is behind on.

        A stream that was behind, and is not in `streams`, catches up only once the queue is empty.
        """
        behind = set(streams)
        if self._updates:  # a stream that has left is not in `streams`, but may have updates here
            behind |= self._behind
        for stream in sorted((behind - self._behind) & self._synced):
            self._urgent.append(Stale(stream, reason))
        for stream in sorted((self._behind - behind) & self._synced):
            self._urgent.append(Synced(stream))
        self._behind = behind


_MAX_SOCKETS = 32_000  # up to six to a stream. ZMQ's default would stop at 255 streams.
# Waking up costs more than reading a heartbeat, so a large idle fleet is read in bunches.
_LARGE_FLEET = 32
_IDLE_AFTER_SECONDS = 1.0
_REST_SECONDS = 0.05


class Receiver:
    """Each turn reads what has arrived into `inbox`. Empty the inbox before the next turn.

    Args:
        sources: the servers, endpoints and lists to follow. `roster` can change them.
        decode: turns a payload into a batch.
        timeout: seconds until a silent stream is stale, or a replay has failed.
        positions: where an earlier subscriber stopped. These streams resume from there.
        decode_snapshot: takes the place of `decode` for snapshots.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        decode: Decode,
        timeout: float,
        positions: Mapping[StreamId, Position | None] | None = None,
        decode_snapshot: Decode | None = None,
    ) -> None:
        self.inbox = Inbox()
        self.discarded: Counter[str] = Counter()
        self.closed = False
        self._timeout = timeout
        self._check_lag_at = time.monotonic() + timeout
        self._is_behind = False
        self._last_update_at = time.monotonic()
        context: Context = zmq.Context()
        context.max_sockets = _MAX_SOCKETS
        self._shared = SharedState(
            context,
            self.inbox.put,
            decode,
            decode_snapshot or decode,
            timeout,
            self.discarded,
            dict(positions or {}),
        )
        self.agenda = self._shared.agenda
        try:
            self.roster = Roster(self._shared)
            self.roster.add(sources)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the sockets."""
        self.closed = True
        for link in self._shared.all_links():
            link.close()
        self.agenda.close()
        self._shared.context.destroy(linger=0)

    def check_open(self) -> None:
        """Raise ValueError if the receiver has been closed."""
        if self.closed:
            raise ValueError("the subscriber is closed")

    def turn(self, wait: float) -> None:
        """Wait up to `wait` seconds for a message, and then serve each link that has work."""
        self.check_open()
        rest = self.rest(wait)
        if rest:
            time.sleep(rest)
        self.agenda.turn(wait - rest)
        if self.inbox:
            self._last_update_at = self.agenda.turn_at

    def rest(self, wait: float) -> float:
        """The part of `wait` to sleep through without looking at the sockets. Usually 0."""
        is_idle = self.agenda.turn_at - self._last_update_at > _IDLE_AFTER_SECONDS
        if is_idle and len(self._shared.links) > _LARGE_FLEET and not self.agenda.has_work:
            return min(wait, _REST_SECONDS)
        return 0

    def take(self) -> Update | None:
        """The next update in the inbox, or first a notice that the consumer is behind."""
        self.check_lag()
        return self.inbox.take()

    def check_lag(self) -> None:
        """Tell the inbox which streams the consumer is behind on."""
        now = time.monotonic()
        has_taken_all = not self.inbox
        may_have_caught_up = self._is_behind and has_taken_all
        if (now < self._check_lag_at and not may_have_caught_up) or self.closed:
            return
        behind: list[StreamId] = []
        oldest = now
        for link in self._shared.all_links():
            current_as_of = link.current_as_of(has_taken_all)
            if now - current_as_of > self._timeout:
                behind += link.streams()
            else:
                oldest = min(oldest, current_as_of)
        self.inbox.set_behind(behind, f"the consumer is over {self._timeout:g} s behind")
        self._is_behind = bool(behind)
        self._check_lag_at = oldest + self._timeout

    def gone_streams(self, now: float) -> set[StreamId]:
        """The streams whose engines are gone, and not merely idle."""
        return {stream for link in self._shared.all_links() for stream in link.gone_streams(now)}
