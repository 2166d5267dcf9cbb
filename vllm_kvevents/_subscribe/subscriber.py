"""The blocking and the asyncio subscriber. They differ only in how they wait."""

import asyncio
import contextlib
import math
import signal
import threading
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Self

from .._cache.position import Position
from .._fast_decoders import Decode, decode_with_tokens, decode_without_tokens
from ..updates import StreamId, Update
from .discovery import fetch_metrics
from .receiver import Receiver
from .source import Source, Sources, as_sources

_TICK_SECONDS = 0.05
_METRICS_SECONDS = 5.0


class _BaseSubscriber:
    def __init__(
        self,
        sources: Sources | None = None,
        *,
        tokens: bool = True,
        timeout: float = 5.0,
    ) -> None:
        """Follow `sources`. This never waits for them: they may come up later.

        Args:
            sources: server URLs, ZMQ endpoints, lists of servers or `Source`s. A source that is
                given twice, in any spelling, is followed once. Omit this to start with no source.
            tokens: False leaves each store's `token_ids` empty, which is faster and private.
            timeout: seconds until a stream that is silent, or that the consumer is behind on,
                is stale. A replay may stall for equally long.

        Raises:
            ValueError: an address is malformed.
            OSError: an endpoint cannot be bound, or the hard limit on open files is too low.
        """
        parsed = [] if sources is None else as_sources(sources)
        if sources is not None and not parsed:
            raise ValueError("give one or more sources")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
        decode = decode_with_tokens if tokens else decode_without_tokens
        self._receiver = self._open(parsed, decode, timeout)

    def _open(self, sources: list[Source], decode: Decode, timeout: float) -> Receiver:
        return Receiver(sources, decode, timeout)

    def add(self, sources: Sources) -> None:
        """Follow more sources. A source that is already followed stays as it is.

        Raises:
            ValueError: an address is malformed, or is followed with other options.
            OSError: as for a new subscriber.
        """
        self._receiver.check_open()
        self._receiver.roster.add(as_sources(sources))

    def remove(self, sources: Sources) -> None:
        """Stop following sources, in any spelling, unless a list names them too.

        The last update of each of their streams is a `Gap` with `left` set.

        Raises:
            ValueError: a source was never added.
        """
        self._receiver.check_open()
        self._receiver.roster.remove(as_sources(sources))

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
    """Yield the seconds to wait in each poll until `timeout` is over. There is at least one."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while True:
        yield max(0, min(_TICK_SECONDS, deadline - time.monotonic()))
        if time.monotonic() >= deadline:
            return


class Subscriber(_BaseSubscriber):
    """Follows engines' KV cache events, and repairs or reports every loss.

    The subscriber has no thread of its own, and works only while `receive` runs. It is not
    thread-safe.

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


class ExportersSubscriber(Subscriber):
    """A subscriber whose snapshots have no token ids. A fleet's would take gigabytes, decoded."""

    def _open(self, sources: list[Source], decode: Decode, timeout: float) -> Receiver:
        return Receiver(sources, decode, timeout, decode_snapshot=decode_without_tokens)


class RecordersSubscriber(Subscriber):
    """A subscriber whose streams resume where an earlier subscriber stopped.

    For each stream in `positions`, the first update is the one that the earlier subscriber would
    have yielded next. A stream that is no longer among the sources leaves.
    """

    def __init__(
        self, sources: Sources, positions: Mapping[StreamId, Position | None], *, tokens: bool
    ) -> None:
        self._positions = positions
        super().__init__(sources, tokens=tokens)

    def _open(self, sources: list[Source], decode: Decode, timeout: float) -> Receiver:
        return Receiver(sources, decode, timeout, self._positions)

    def servers(self) -> list[Source]:
        """The servers that are now followed by their URLs, including the members of lists."""
        return self._receiver.roster.servers()

    def metrics_of(self, source: str) -> str | None:
        """The text of a server's /metrics, if it can be had. It blocks, so use another thread."""
        server = self._receiver.roster.server_at(source)
        return None if server is None else fetch_metrics(server, _METRICS_SECONDS)


class AsyncSubscriber(_BaseSubscriber):
    """`Subscriber` for asyncio, for one task at a time. Cancelling a wait loses nothing.

    Example:
        async with AsyncSubscriber("http://127.0.0.1:8000", tokens=False) as subscriber:
            async for update in subscriber:
                print(update)
    """

    def _open(self, sources: list[Source], decode: Decode, timeout: float) -> Receiver:
        receiver = super()._open(sources, decode, timeout)
        self._turns = AsyncTurns(receiver)
        return receiver

    def close(self) -> None:
        """Close the sockets. Iteration ends, and `receive` returns None."""
        self._turns.close()
        super().close()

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
            await self._turns.turn(wait)
            if receiver.closed:
                return None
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


class AsyncTurns:
    """Runs `Receiver.turn` from asyncio's loop, for one task at a time.

    Starting to watch the receiver's descriptor is slow, because Linux goes through all the sockets
    behind it. The loop therefore keeps watching between turns, until the descriptor signals while
    no task waits.
    """

    def __init__(self, receiver: Receiver) -> None:
        self._receiver = receiver
        self._descriptor = receiver.agenda.fileno()
        self._watching: asyncio.AbstractEventLoop | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def turn(self, wait: float) -> None:
        """Wait up to `wait` seconds for a message, and take a turn unless closed meanwhile."""
        receiver = self._receiver
        rest = receiver.rest(wait)
        if receiver.closed or receiver.agenda.has_work or wait <= 0 or rest:
            await asyncio.sleep(rest)  # even for 0, or a busy stream would starve other tasks
            if not receiver.closed:
                receiver.turn(0)
            return
        loop = asyncio.get_running_loop()
        if self._watching is not loop:
            self._stop_watching()
            loop.add_reader(self._descriptor, self._take_turn)
            self._watching = loop
        self._waiter = loop.create_future()
        timer = loop.call_later(wait, self._take_turn)
        try:
            await self._waiter
        finally:
            timer.cancel()

    def close(self) -> None:
        """End any wait. Call this before closing the receiver, whose descriptor may be reused."""
        self._stop_watching()
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _take_turn(self) -> None:
        waiter = self._waiter
        if waiter is None or waiter.done():
            self._stop_watching()
            return
        try:
            self._receiver.turn(0)
        except Exception as error:
            waiter.set_exception(error)
        else:
            waiter.set_result(None)

    def _stop_watching(self) -> None:
        if self._watching is not None and not self._watching.is_closed():
            self._watching.remove_reader(self._descriptor)
        self._watching = None


# Following a subscriber for a while, or until Ctrl-C.

_WAIT_SECONDS = 0.1
DRAIN_SECONDS = 1.0


def until_interrupted(
    subscriber: Subscriber, seconds: float | None, signals: list[int]
) -> Iterator[Update | None]:
    """Yield updates until `seconds` are over or `signals` is not empty.

    The updates that have arrived by then follow. None is yielded whenever nothing has arrived for
    a moment.
    """
    deadline = time.monotonic() + (seconds or math.inf)
    while not signals and time.monotonic() < deadline:
        yield subscriber.receive(_WAIT_SECONDS)
    deadline = time.monotonic() + DRAIN_SECONDS
    while time.monotonic() < deadline:
        update = subscriber.receive(_WAIT_SECONDS)
        if update is None:
            return
        yield update


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Yield a list that collects the signals that would otherwise raise `KeyboardInterrupt`.

    No work is then cut short. Only the main thread can set handlers, so in any other thread the
    list stays empty.
    """
    signals: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield signals
        return
    with contextlib.ExitStack() as stack:
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signum) is signal.default_int_handler:
                signal.signal(signum, lambda number, frame: signals.append(number))
                stack.callback(signal.signal, signum, signal.default_int_handler)
        yield signals
