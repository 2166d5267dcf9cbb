"""What the links and watches of a subscriber share: an agenda and a budget of open files."""

import contextlib
import heapq
import itertools
import math
import os
import resource
import selectors
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Container
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, TypeVar

from .._cache.position import Position
from .._fast_decoders import Decode
from .._wire import Context, Socket
from ..updates import StreamId, Trouble, Update

T = TypeVar("T")


class Task(Protocol):
    """Something that reads sockets or keeps time."""

    def pump(self, signalled: Container[Socket] | None, now: float) -> None:
        """Do what is due. Only the `signalled` sockets can have messages. None means any socket."""


class Agenda:
    """Runs a task when one of its sockets signals, its timer expires or its look-up ends.

    Idle tasks add nothing to the cost of a turn.

    ZMQ signals a socket's descriptor once, and not for as long as messages wait. A task that
    leaves messages unread, or that sends or connects, must therefore call `run_next_turn`.
    Timers are checked only when a wait ends, so keep the waits short.
    """

    def __init__(self) -> None:
        self.turn_at = time.monotonic()
        self.previous_turn_at = self.turn_at
        self._selector = selectors.DefaultSelector()
        self._due_at: dict[Task, float] = {}  # has every task. Infinity means no timer
        # A heap. A timer whose time differs from the task's `_due_at` is outdated, and is skipped.
        self._timers: list[tuple[float, int, Task]] = []
        self._tie_breaker = itertools.count()
        self._next_turn: deque[Task] = deque()  # look-up threads append to this too

    def fileno(self) -> int:
        """A descriptor that is readable when a socket has signalled."""
        return self._selector.fileno()

    def close(self) -> None:
        """Close the descriptor that `fileno` gives."""
        self._selector.close()

    @property
    def has_work(self) -> bool:
        """Whether the next turn has something to do without waiting."""
        return bool(self._next_turn)

    def add(self, task: Task) -> None:
        """Add a task, and run it in the next turn."""
        self._due_at[task] = math.inf
        self.run_next_turn(task)

    def remove(self, task: Task) -> None:
        """Never run the task again."""
        self._due_at.pop(task, None)

    def watch(self, socket: Socket, task: Task) -> None:
        """Run the task whenever the socket signals."""
        self._selector.register(socket.fileno(), selectors.EVENT_READ, (task, socket))
        self.run_next_turn(task)

    def close_socket(self, socket: Socket) -> None:
        """Stop watching a socket, and close it."""
        if not socket.closed:
            self._selector.unregister(socket.fileno())
            socket.close()

    def run_next_turn(self, task: Task) -> None:
        """Run the task in the next turn, which will not wait."""
        self._next_turn.append(task)

    def run_by(self, task: Task, when: float) -> None:
        """Run the task at the time `when`, unless the task already has an earlier timer."""
        if when < self._due_at.get(task, -math.inf):
            self._due_at[task] = when
            heapq.heappush(self._timers, (when, next(self._tie_breaker), task))

    def run_after(self, task: Task, look_up: Callable[[], T]) -> Future[T]:
        """Call `look_up` on a new thread, and run the task once the call has returned."""
        future: Future[T] = Future()
        future.add_done_callback(lambda _: self.run_next_turn(task))

        def call() -> None:
            try:
                future.set_result(look_up())
            except Exception as error:
                future.set_exception(error)

        try:
            # Not an executor, whose threads would hold up the interpreter's exit.
            threading.Thread(target=call, daemon=True).start()
        except RuntimeError as error:
            future.set_exception(OSError(f"cannot look it up: {error}"))
        return future

    def turn(self, wait: float) -> None:
        """Wait up to `wait` seconds for a signal, and run each task that has work once."""
        signals = self._selector.select(0 if self._next_turn else wait)
        now = time.monotonic()
        self.previous_turn_at = self.turn_at
        self.turn_at = now
        signalled: dict[Task, list[Socket]] = {}
        for key, _ in signals:
            task, socket = key.data
            signalled.setdefault(task, []).append(socket)
        work: dict[Task, list[Socket] | None] = dict(signalled)
        while self._next_turn:
            work[self._next_turn.popleft()] = None
        while self._timers and self._timers[0][0] <= now:
            when, _, task = heapq.heappop(self._timers)
            if self._due_at.get(task) == when:
                self._due_at[task] = math.inf
                work[task] = None
        try:
            for task in list(work):
                if task in self._due_at:
                    task.pump(work[task], now)
                del work[task]
        finally:
            self._next_turn.extend(work)  # what an exception, such as Ctrl-C, has left undone


# File descriptors. ZMQ takes one for each socket and one for each connection, and a monitor is a
# pair of sockets. So the live connection takes four, and pings four more. Replays take fewer.
PER_STREAM = 8
_SPARE = 48  # for ZMQ's threads, look-ups, and the program's own files


class Descriptors:
    """Counts the file descriptors that one subscriber needs, and raises the soft limit to fit."""

    def __init__(self) -> None:
        self._needed = _SPARE
        with contextlib.suppress(OSError):
            self._needed += len(os.listdir("/dev/fd"))

    def check(self, count: int) -> None:
        """Raise OSError, with the number needed, unless `count` more can be reserved."""
        needed = self._needed + count
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # With twice the need, every server can be looked up and reconnected at once.
        wanted = 2 * needed if hard == resource.RLIM_INFINITY else min(2 * needed, hard)
        if soft == resource.RLIM_INFINITY:
            return
        if soft < wanted:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
        if soft < needed:
            raise OSError(
                f"following these sources takes {needed} open files, and the limit is {soft}. "
                "Raise the hard limit (ulimit -Hn), or share the sources among several processes"
            )

    def reserve(self, count: int) -> None:
        """Reserve `count` more, or raise OSError as `check` does. A negative count releases."""
        if count > 0:
            self.check(count)
        self._needed += count


if TYPE_CHECKING:
    from .link import EndpointLink


@dataclass
class SharedState:
    """The state that all links and watches of one subscriber read and write.

    Attributes:
        context: the ZMQ context of the sockets.
        emit: is called with each update for the consumer.
        decode: turns a payload into a batch.
        decode_snapshot: does the same for a snapshot's payloads.
        timeout: the subscriber's timeout, in seconds.
        discarded: the number of unusable messages, by kind.
        positions: where an earlier subscriber stopped, for each stream that has not resumed yet.
        agenda: runs the links and watches.
        descriptors: the budget of open files.
        links: the open links, by the identity of their live endpoint.
        joining_until: a link that opens by this time is taken to join an engine that was already
            running. The batches that such an engine sent earlier are not reported as lost.
    """

    context: Context
    emit: Callable[[Update], None]
    decode: Decode
    decode_snapshot: Decode
    timeout: float
    discarded: Counter[str]
    positions: dict[StreamId, Position | None]
    agenda: Agenda = field(default_factory=Agenda)
    descriptors: Descriptors = field(default_factory=Descriptors)
    links: dict[str, list["EndpointLink"]] = field(default_factory=dict)
    joining_until: float = 0.0
    _troubled: set[str] = field(default_factory=set)

    def all_links(self) -> list["EndpointLink"]:
        """Every open link."""
        return [link for links in self.links.values() for link in links]

    def report(self, source: str, reason: str) -> None:
        """Say that a source has trouble."""
        self._troubled.add(source)
        self.emit(Trouble(source, reason))

    def settle(self, source: str, reason: str) -> None:
        """Say that a source needs no more attention, if any trouble was reported for it."""
        if source in self._troubled:
            self._troubled.remove(source)
            self.emit(Trouble(source, reason, settled=True))
