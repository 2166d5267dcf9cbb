"""Live servers as an input, with what their /metrics say of the same time."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from .._cache.position import Backlog
from .._errors import UserError
from .._recording.excerpt import Item
from .._recording.records import Capacity
from .._subscribe.source import Source, distinct_addresses, is_url
from .._subscribe.subscriber import RecordersSubscriber, noting_signals, until_interrupted
from ..updates import Trouble
from .servers import EventCounts, Reading, WatchedServer, read_server

_THREADS = 32
_LIST_SECONDS = 0.1  # between two looks for new servers in the lists


class Watch:
    """One iteration yields the servers' updates, with their tokens, until the time is over.

    Ctrl-C and `stop` end the watch sooner. It does not start if no server has anything to send.

    Attributes:
        servers: each server that has a URL, once. The list is whole after the iteration.
        capacities: the cache sizes of each (source, rank), after the iteration.
        planned_seconds: how long the watch should take.
        seconds: how long it took.
        ended_at: the Unix time of its end.
    """

    has_tokens = True

    def __init__(
        self, sources: Sequence[Source], seconds: float, progress: Callable[[float], None]
    ) -> None:
        addresses = distinct_addresses(sources)
        self.name = ", ".join(addresses) if len(addresses) <= 3 else f"{len(addresses)} sources"
        self.flaws: list[str] = []
        self.servers: list[WatchedServer] = []
        self.capacities: dict[tuple[str, int], Capacity] = {}
        self.planned_seconds = seconds
        self.seconds = 0.0
        self.ended_at = 0.0
        self._sources = sources
        self._progress = progress
        self._stops: list[int] = []
        by_address = {source.address: source for source in sources}
        self._urls = {address: by_address[address] for address in addresses if is_url(address)}
        self._first_readings = self._read_servers()
        self._events: defaultdict[str, EventCounts] = defaultdict(EventCounts)
        readings = self._first_readings.values()
        self._is_silent = len(self._urls) == len(addresses) and not any(
            reading.sends_events for reading in readings
        )
        if self._is_silent and not any(reading.counters for reading in readings):
            address, reading = next(iter(self._first_readings.items()))
            raise UserError(f"{address}: {reading.trouble}")

    def stop(self) -> None:
        """End the iteration, as Ctrl-C does."""
        self._stops[:] = [0]

    def end_as_planned(self) -> None:
        """End the iteration now, because the caller knows that the traffic is over."""
        self.planned_seconds = self.seconds
        self.stop()

    def __iter__(self) -> Iterator[Item]:
        started_at = time.time()
        if self._is_silent:
            self._conclude(self._first_readings, (started_at, started_at))
            return
        try:
            subscriber = RecordersSubscriber(self._sources, {}, tokens=True)
        except (OSError, ValueError) as error:
            raise UserError(str(error)) from None
        backlog = Backlog(started_at)
        listed: dict[str, Future[Reading]] = {}  # the first readings of the servers of a list
        looked_at = 0.0
        with subscriber, ThreadPoolExecutor(_THREADS) as pool, noting_signals() as self._stops:
            for update in until_interrupted(subscriber, self.planned_seconds, self._stops):
                self.ended_at = time.time()
                self.seconds = self.ended_at - started_at
                self._progress(min(1.0, self.seconds / self.planned_seconds))
                if self.ended_at - looked_at >= _LIST_SECONDS:
                    looked_at = self.ended_at
                    for server in subscriber.servers():
                        if server.address not in self._urls:
                            self._urls[server.address] = server
                            listed[server.address] = pool.submit(read_server, server)
                if update is None:
                    continue
                counts = not backlog.has(update)
                if not isinstance(update, Trouble):
                    events = self._events[update.stream.source]
                    events.ranks.add(update.stream.rank)
                    if counts:
                        events.add(update)
                yield Item(update, counts, predates=not counts)
            self._first_readings |= {address: each.result() for address, each in listed.items()}
            self._conclude(self._read_servers(), (started_at, self.ended_at))

    def _read_servers(self) -> dict[str, Reading]:
        with ThreadPoolExecutor(_THREADS) as pool:
            return dict(zip(self._urls, pool.map(read_server, self._urls.values()), strict=True))

    def _conclude(self, last_readings: dict[str, Reading], watched: tuple[float, float]) -> None:
        servers = [
            WatchedServer(address, first, last_readings[address], self._events[address], watched)
            for address, first in self._first_readings.items()
        ]
        # Of two addresses of one server, the one that was followed has the events.
        for server in sorted(servers, key=lambda server: not server.events.ranks):
            if server.events.ranks or not any(map(server.is_an_alias_of, self.servers)):
                self.servers.append(server)
            for rank, capacity in (server.first.capacities | server.last.capacities).items():
                self.capacities[server.address, rank] = capacity
