"""The links to all of a subscriber's sources, served in turns."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import zmq

from .._wire.decoders import Decode
from .._wire.sockets import Context, Socket
from ..updates import StreamId, Update
from .inbox import Inbox
from .link import Link, Shared
from .server_watch import ServerWatch
from .source import Source, is_url

_MAX_SOCKETS = 32_000  # four to a stream. ZMQ's default would stop at 255 streams.
_POLLIN = int(zmq.POLLIN)


class Receiver:
    """Each turn reads what has arrived into `inbox`. Empty that before the next turn.

    Args:
        sources: the servers and endpoints to follow.
        decode: turns a payload into a batch.
        timeout: seconds until a silent stream is stale, or a replay has failed.
    """

    def __init__(self, sources: Sequence[Source], decode: Decode, timeout: float) -> None:
        self.inbox = Inbox()
        self.discarded: Counter[str] = Counter()
        self.closed = False
        self._timeout = timeout
        self._check_lag_at = time.monotonic() + timeout
        context: Context = zmq.Context()
        context.max_sockets = _MAX_SOCKETS
        self._shared = Shared(context, self.inbox.put, decode, timeout, self.discarded)
        self._servers: list[ServerWatch] = []
        self._endpoints: list[Link] = []
        try:
            for source in sources:
                self._follow(source)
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
        for link in self._links():
            link.close()
        self._shared.context.destroy(linger=0)

    def watched(self) -> list[tuple[Socket, int]]:
        """What to poll for, to know that a turn has something to read."""
        if self.closed:
            raise ValueError("the subscriber is closed")
        return [(socket, _POLLIN) for link in self._links() for socket in link.sockets()]

    def turn(self, wait: float) -> None:
        """Wait up to `wait` seconds for a message, and then serve each link once."""
        watched = self.watched()
        ready: dict[Any, int] = {}
        if watched:
            ready = dict(zmq.zmq_poll(watched, math.ceil(1000 * wait)))
        else:
            time.sleep(wait)
        now = time.monotonic()
        for server in self._servers:
            server.pump(now)
        for link in self._links():
            link.pump(ready, now)

    def take(self) -> Update | None:
        """The next update in the inbox, or first a notice that the consumer is behind."""
        self.check_lag()
        return self.inbox.take()

    def check_lag(self) -> None:
        """Tell the inbox which streams the consumer is behind on."""
        now = time.monotonic()
        if now < self._check_lag_at or self.closed:
            return
        has_taken_all = not self.inbox
        behind: list[StreamId] = []
        oldest = now
        for link in self._links():
            # What the last turn read counts only once the consumer has taken it.
            current_as_of = link.drained_at if has_taken_all else link.drained_before_turn_at
            oldest = min(oldest, current_as_of)
            if now - current_as_of > self._timeout:
                behind += link.streams()
        self.inbox.set_behind(behind, f"the consumer is over {self._timeout:g} s behind")
        self._check_lag_at = oldest + self._timeout

    def gone_streams(self, now: float) -> set[StreamId]:
        """The streams whose engines are gone, and not merely idle."""
        return {stream for link in self._links() for stream in link.gone_streams(now)}

    def _follow(self, source: Source) -> None:
        if is_url(source.address):
            self._servers.append(ServerWatch(source, self._shared))
        else:
            self._endpoints.append(Link(source.address, source, self._shared, time.monotonic()))

    def _links(self) -> list[Link]:
        return self._endpoints + [link for each in self._servers for link in each.links.values()]
