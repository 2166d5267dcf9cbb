"""The run of live servers, with what their /metrics say of the same time."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from .._cache.position import Backlog
from .._errors import UserError
from .._recording.excerpt import Item
from .._subscribe.source import Source, distinct_addresses, is_url
from .._subscribe.subscriber import RecordersSubscriber, noting_signals, until_interrupted
from ..updates import Trouble
from .run import Metrics, WatchedTime
from .servers import EventCounts, Reading, WatchedServer, read_server, sum_of
from .streams import StreamRun
from .workload import MAX_REQUESTS

LIVE_SHARE_OF_LIMITS = 0.1  # of a workload's limits. A watch ends there, at about 1 GB
_THREADS = 32
_LIST_SECONDS = 0.1  # between two looks for new servers in the lists
_NAMED_SOURCES = 3


class LiveRun(StreamRun):
    """Follows servers, with their tokens, until the time is over or Ctrl-C ends the watch.

    The watch does not start if no server has events to send. A live run can be read only once.

    Args:
        sources: the servers, or lists of servers.
        seconds: how long to watch.
        history: as for any run.
        progress: is given the fraction of the time that has passed.
    """

    has_tokens = True
    watched: WatchedTime

    def __init__(
        self,
        sources: Sequence[Source],
        seconds: float,
        history: int,
        progress: Callable[[float], None],
    ) -> None:
        super().__init__(history)
        addresses = distinct_addresses(sources)
        is_short = len(addresses) <= _NAMED_SOURCES
        self.name = ", ".join(addresses) if is_short else f"{len(addresses)} sources"
        self.watched = WatchedTime(seconds)
        self._sources = sources
        self._progress = progress
        self._stops: list[int] = []
        by_address = {source.address: source for source in sources}
        self._urls = {address: by_address[address] for address in addresses if is_url(address)}
        self._first_readings = self._read_servers()
        self._last_readings = self._first_readings
        self._events: defaultdict[str, EventCounts] = defaultdict(EventCounts)
        self._started_at = time.time()
        readings = self._first_readings.values()
        has_only_urls = len(self._urls) == len(addresses)
        self._is_silent = has_only_urls and not any(reading.sends_events for reading in readings)
        if self._is_silent and not any(reading.counters for reading in readings):
            address, reading = next(iter(self._first_readings.items()))
            raise UserError(f"{address}: {reading.trouble}")

    def end_as_planned(self) -> None:
        """End the watch now, because the caller knows that the traffic is over."""
        self.watched.planned_seconds = self.watched.seconds
        self._stops[:] = [0]

    def _items(self) -> Iterator[Item]:
        if self._is_silent:
            return
        try:
            subscriber = RecordersSubscriber(self._sources, {}, tokens=True)
        except (OSError, ValueError) as error:
            raise UserError(str(error)) from None
        watched = self.watched
        self._started_at = time.time()
        backlog = Backlog(self._started_at)
        listed: dict[str, Future[Reading]] = {}  # the first readings of the servers of a list
        next_look = 0.0
        with subscriber, ThreadPoolExecutor(_THREADS) as pool, noting_signals() as self._stops:
            for update in until_interrupted(subscriber, watched.planned_seconds, self._stops):
                watched.seconds = time.time() - self._started_at
                self._progress(watched.share)
                if watched.seconds >= next_look:
                    next_look = watched.seconds + _LIST_SECONDS
                    for server in subscriber.servers():
                        if server.address not in self._urls:
                            self._urls[server.address] = server
                            listed[server.address] = pool.submit(read_server, server)
                if update is None:
                    continue
                counts = not backlog.has(update)
                if not isinstance(update, Trouble):
                    self._events[update.stream.source].add(update, counts)
                yield Item(update, counts, predates=not counts)
                self._stop_if_full()
            self._first_readings |= {address: first.result() for address, first in listed.items()}
            self._last_readings = self._read_servers()

    def _stop_if_full(self) -> None:
        fullness = self._recorder.fullness if self._recorder else self.stock_requests / MAX_REQUESTS
        if fullness > LIVE_SHARE_OF_LIMITS:
            self.watched.is_full = True
            self._stops[:] = [0]

    def _read_servers(self) -> dict[str, Reading]:
        with ThreadPoolExecutor(_THREADS) as pool:
            return dict(zip(self._urls, pool.map(read_server, self._urls.values()), strict=True))

    def _conclude(self) -> None:
        period = (self._started_at, self._started_at + self.watched.seconds)
        all_servers = [
            WatchedServer(url, first, self._last_readings[url], self._events[url], period)
            for url, first in self._first_readings.items()
        ]
        # Of two addresses of one server, the address that was followed has the events.
        for server in sorted(all_servers, key=lambda server: not server.events.ranks):
            if server.events.ranks or not any(map(server.is_an_alias_of, self.servers)):
                self.servers.append(server)
        self.capacities = {
            (server.address, rank): capacity
            for server in all_servers
            for rank, capacity in (server.first.capacities | server.last.capacities).items()
        }
        if self._coverage is not None:
            ranks = [
                (server.address, rank) for server in self.servers for rank in server.first.endpoints
            ]
            lost_share = self._coverage.missing_share(ranks, ended_at=period[1])
            self.losses.missing_share = 1 - (1 - lost_share) * self.watched.share
        if self.stock_requests or any(server.events_fall_short for server in self.servers):
            self.metrics = self._metrics()

    def _metrics(self) -> Metrics | None:
        counters = sum_of(server.served for server in self.servers)
        was_idle = not (counters and counters.prompt_tokens)
        if was_idle:
            counters = sum_of(server.last.counters for server in self.servers)
        if counters is None:
            return None
        sources = {server.address for server in self.servers}
        sources |= {stream.source for stream in self.streams}
        trusted = [server for server in self.servers if server.served and not server.is_a_stranger]
        return Metrics(counters, was_idle, 1 - len(trusted) / len(sources) * self.watched.share)
