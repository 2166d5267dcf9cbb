"""The blocking and the asyncio subscriber. They differ only in how they wait."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Any, Self

import zmq
import zmq.asyncio

from .._wire.sockets import Context, Socket
from ..schema import _decode_without_tokens, decode
from ..updates import Update
from .link import Link, Shared
from .server_watch import ServerWatch
from .source import Source

_TICK_SECONDS = 0.05
_MAX_SOCKETS = 32_000  # four to a stream. ZMQ's default would stop at 255 streams.
_POLLIN = int(zmq.POLLIN)


class _Core:
    def __init__(
        self,
        sources: str | Source | Iterable[str | Source],
        *,
        tokens: bool = True,
        timeout: float = 5.0,
    ) -> None:
        """Follow `sources`. This never waits for them: they may come up later.

        Args:
            sources: server URLs, ZMQ endpoints or `Source`s.
            tokens: False leaves each store's `token_ids` empty, which is faster and private.
            timeout: seconds until a silent stream is stale, or a replay has failed.

        Raises:
            ValueError: an address is malformed.
            OSError: an endpoint cannot be bound.
        """
        given = [sources] if isinstance(sources, str | Source) else list(sources)
        parsed = [Source(source) if isinstance(source, str) else source for source in given]
        if len({source.address for source in parsed}) != len(parsed) or not parsed:
            raise ValueError("give one or more sources, each address once")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
        self._updates: deque[Update] = deque()
        context: Context = zmq.Context()
        context.max_sockets = _MAX_SOCKETS
        self._shared = Shared(
            context,
            self._updates.append,
            decode if tokens else _decode_without_tokens,
            timeout,
            Counter(),
        )
        self._closed = False
        self._servers = [ServerWatch(source, self._shared) for source in parsed if source._is_url]
        self._endpoints: list[Link] = []
        try:
            for source in parsed:
                if not source._is_url:
                    link = Link(source.address, source, self._shared, time.monotonic())
                    self._endpoints.append(link)
        except BaseException:
            self.close()
            raise

    @property
    def discarded(self) -> Mapping[str, int]:
        """How many messages could not be used: "stray", "undecodable", "other topic"."""
        return self._shared.discarded.copy()

    def close(self) -> None:
        """Close the sockets. Iteration ends, and `receive` raises."""
        self._closed = True
        for link in self._links():
            link.close()
        self._shared.context.destroy(linger=0)

    def _links(self) -> list[Link]:
        return self._endpoints + [link for each in self._servers for link in each.links.values()]

    def _watched(self) -> list[tuple[Socket, int]]:
        if self._closed:
            raise ValueError("the subscriber is closed")
        return [(socket, _POLLIN) for link in self._links() for socket in link.sockets()]

    def _poll_and_pump(self, wait_ms: int) -> None:
        # Called only when every update has been taken, which bounds them to one turn's worth.
        ready: dict[Any, int]
        if watched := self._watched():
            ready = dict(zmq.zmq_poll(watched, wait_ms))
        else:
            ready = {}
            time.sleep(wait_ms / 1000)
        now = time.monotonic()
        for server in self._servers:
            server.pump(now)
        for link in self._links():
            link.pump(ready, now)


def _waits(timeout: float | None) -> Iterator[int]:
    """The milliseconds of each poll until `timeout` is over. There is always one."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        yield math.ceil(1000 * max(0, min(_TICK_SECONDS, deadline - time.monotonic())))
        if time.monotonic() >= deadline:
            return


class Subscriber(_Core):
    """Follows engines' KV cache events, and repairs or reports every loss.

    It works only while `receive` runs, on the caller's thread. It is not thread-safe.
    """

    def receive(self, timeout: float | None = None) -> Update | None:
        """The next update, or None if there is none within `timeout` seconds."""
        if not self._updates:
            for wait in _waits(timeout):
                self._poll_and_pump(wait)
                if self._updates:
                    break
        return self._updates.popleft() if self._updates else None

    def _receive_all(self, timeout: float) -> list[Update]:
        """One turn's updates, which may be none."""
        self._poll_and_pump(math.ceil(1000 * timeout))
        updates = list(self._updates)
        self._updates.clear()
        return updates

    def __iter__(self) -> Iterator[Update]:
        while not self._closed:
            if (update := self.receive(_TICK_SECONDS)) is not None:
                yield update

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class AsyncSubscriber(_Core):
    """`Subscriber` for asyncio, for one task at a time. Cancelling a wait loses nothing."""

    async def receive(self, timeout: float | None = None) -> Update | None:
        """The next update, or None if there is none within `timeout` seconds."""
        if not self._updates:
            for wait in _waits(timeout):
                await asyncio.sleep(0)  # a busy stream never has to wait, and would starve others
                if self._closed:
                    return None
                poller = zmq.asyncio.Poller()
                for socket, flags in self._watched():
                    poller.register(socket, flags)
                await poller.poll(wait)
                if self._closed:
                    return None
                self._poll_and_pump(0)
                if self._updates:
                    break
        return self._updates.popleft() if self._updates else None

    async def __aiter__(self) -> AsyncIterator[Update]:
        while not self._closed:
            if (update := await self.receive()) is not None:
                yield update

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()
