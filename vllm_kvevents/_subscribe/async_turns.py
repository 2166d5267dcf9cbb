"""Takes a receiver's turns from asyncio's loop."""

import asyncio

from .receiver import Receiver


class AsyncTurns:
    """`Receiver.turn` for one task at a time.

    To watch the receiver's descriptor, Linux goes through all of the sockets behind it. The loop
    therefore keeps watching between turns, until a signal finds that nobody waits.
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
            await asyncio.sleep(rest)  # even for 0: a busy stream would starve other tasks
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
        """End any wait. Call it before the receiver is closed, and its descriptor is reused."""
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
