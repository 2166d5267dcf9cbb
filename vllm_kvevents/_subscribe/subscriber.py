"""The blocking and the asyncio subscriber. They differ only in how they wait."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import Self

import zmq.asyncio

from .._wire.decoders import decode_with_tokens, decode_without_tokens
from ..updates import Update
from .receiver import Receiver
from .source import Source

_TICK_SECONDS = 0.05


class _BaseSubscriber:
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
            timeout: seconds until a stream that is silent, or that the consumer is behind on,
                is stale. It is also how long a replay may stall.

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
        decode = decode_with_tokens if tokens else decode_without_tokens
        self._receiver = Receiver(parsed, decode, timeout)

    @property
    def discarded(self) -> Mapping[str, int]:
        """How many messages could not be used, by kind.

        The kinds are "stray", "undecodable", "other topic" and "too many streams". A single
        event that was left out of its batch counts as "unreadable event".
        """
        return self._receiver.discarded.copy()

    def close(self) -> None:
        """Close the sockets. Iteration ends, and `receive` raises."""
        self._receiver.close()


def _waits(timeout: float | None) -> Iterator[float]:
    """The seconds of each poll until `timeout` is over. There is always one."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        yield max(0, min(_TICK_SECONDS, deadline - time.monotonic()))
        if time.monotonic() >= deadline:
            return


class Subscriber(_BaseSubscriber):
    """Follows engines' KV cache events, and repairs or reports every loss.

    It works only while `receive` runs, on the caller's thread. It is not thread-safe.

    Example:
        with Subscriber("http://127.0.0.1:8000", tokens=False) as subscriber:
            for update in subscriber:
                print(update)
    """

    def receive(self, timeout: float | None = None) -> Update | None:
        """The next update, or None if there is none in time.

        Args:
            timeout: the seconds to wait. With None, wait until there is an update.
        """
        update = self._receiver.take()
        if update is not None:
            return update
        for wait in _waits(timeout):
            self._receiver.turn(wait)
            update = self._receiver.take()
            if update is not None:
                break
        return update

    def __iter__(self) -> Iterator[Update]:
        """Yield each update, until the subscriber is closed."""
        while not self._receiver.closed:
            update = self.receive(_TICK_SECONDS)
            if update is not None:
                yield update

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class AsyncSubscriber(_BaseSubscriber):
    """`Subscriber` for asyncio, for one task at a time. Cancelling a wait loses nothing.

    Example:
        async with AsyncSubscriber("http://127.0.0.1:8000", tokens=False) as subscriber:
            async for update in subscriber:
                print(update)
    """

    async def receive(self, timeout: float | None = None) -> Update | None:
        """The next update, or None if there is none in time.

        Args:
            timeout: the seconds to wait. With None, wait until there is an update.
        """
        receiver = self._receiver
        update = receiver.take()
        if update is not None:
            return update
        for wait in _waits(timeout):
            await asyncio.sleep(0)  # a busy stream never has to wait, and would starve others
            if receiver.closed:
                return None
            poller = zmq.asyncio.Poller()
            for socket, flags in receiver.watched():
                poller.register(socket, flags)
            await poller.poll(math.ceil(1000 * wait))
            if receiver.closed:
                return None
            receiver.turn(0)
            update = receiver.take()
            if update is not None:
                break
        return update

    async def __aiter__(self) -> AsyncIterator[Update]:
        """Yield each update, until the subscriber is closed."""
        while not self._receiver.closed:
            update = await self.receive()
            if update is not None:
                yield update

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.close()
