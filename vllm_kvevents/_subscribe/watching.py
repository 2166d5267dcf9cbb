"""Follows a subscriber for a while, or until Ctrl-C."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

from ..updates import Update
from .subscriber import Subscriber

_WAIT_SECONDS = 0.1
DRAIN_SECONDS = 1.0


def until_interrupted(
    subscriber: Subscriber, seconds: float | None, signals: list[int]
) -> Iterator[Update | None]:
    """Yield updates until the time is over or a signal comes, and then those that have arrived.

    None is yielded whenever nothing has arrived for a moment.
    """
    deadline = time.monotonic() + (seconds or math.inf)
    while not signals and time.monotonic() < deadline:
        yield subscriber.receive(_WAIT_SECONDS)
    deadline = time.monotonic() + DRAIN_SECONDS
    while time.monotonic() < deadline and (update := subscriber.receive(_WAIT_SECONDS)):
        yield update


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Signals that would raise `KeyboardInterrupt` only go into the list, and cut no work short."""
    signals: list[int] = []
    is_main_thread = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if is_main_thread else ():
            if signal.getsignal(signum) is signal.default_int_handler:
                signal.signal(signum, lambda number, frame: signals.append(number))
                stack.callback(signal.signal, signum, signal.default_int_handler)
        yield signals
