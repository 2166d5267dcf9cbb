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
from ..updates import Trouble, Update
from .history import HeldHistory
from .run import Metrics, Step, WatchedTime
from .servers import EventCounts, ServerReading, WatchedServer, read_server, sum_of
from .streams import StreamRun

# What the analysis keeps up with on a part of one core. A request is one unit, plus its tokens.
MAX_UNITS_PER_SECOND = 300
LEAST_UNITS = 10_000  # a shorter burst is analysed whole
_TOKENS_PER_UNIT = 4000
_THREADS = 32
_LIST_SECONDS = 0.1  # between two looks for new servers in the lists
_LEAST_HOLD_SECONDS = 1.0  # for the servers of a list to be found
_HOLD_SECONDS = 3.0  # for a server that says nothing
_MOST_HOLD_SECONDS = 40.0
_NAMED_SOURCES = 3


class LiveRun(StreamRun):
    """Follows servers, with their tokens, until the time is over or Ctrl-C ends the watch.

    The watch does not start if no server has events to send. A live run can be read only once.

    Args:
        sources: the servers, or lists of servers.
        seconds: how long to watch.
        history: as for any run.
        counts_history: count what the servers replay from before the watch. Otherwise that history
            only shows what the caches hold.

    Attributes:
        between_steps: is called several times a second, whenever no step is under way.
        most_seconds: how long to watch if nobody calls `end`. It may be raised before the watch.
    """

    has_tokens = True
    watched: WatchedTime

    def __init__(
        self, sources: Sequence[Source], seconds: float, history: int, *, counts_history: bool
    ) -> None:
        super().__init__(history)
        addresses = distinct_addresses(sources)
        is_short = len(addresses) <= _NAMED_SOURCES
        self.name = ", ".join(addresses) if is_short else f"{len(addresses)} sources"
        self.watched = WatchedTime(seconds, started_at=time.time())
        self.between_steps: Callable[[], None] = lambda: None
        self.most_seconds = seconds
        self._sources = sources
        self._counts_history = counts_history
        self._stops: list[int] = []
        by_address = {source.address: source for source in sources}
        self._urls = {address: by_address[address] for address in addresses if is_url(address)}
        self._first_readings = self._read_servers()
        self._last_readings = self._first_readings
        # The first readings of a list's servers.
        self._listed: dict[str, Future[ServerReading]] = {}
        self._events: defaultdict[str, EventCounts] = defaultdict(EventCounts)
        self._units = 0.0  # of the sampled requests since `_units_since`
        self._units_since: float | None = None
        readings = self._first_readings.values()
        has_only_urls = len(self._urls) == len(addresses)
        self._is_silent = has_only_urls and not any(reading.sends_events for reading in readings)
        if self._is_silent and not any(reading.counters for reading in readings):
            address, reading = next(iter(self._first_readings.items()))
            raise UserError(f"{address}: {reading.trouble}")

    def end(self) -> None:
        """End the watch now, as if that had been planned."""
        self.watched.planned_seconds = self.watched.seconds
        self._stops.append(0)

    def take_stock(self) -> None:
        """Read the servers' /metrics, and state all that is known of the watch so far."""
        self._read_last()
        self._conclude()

    def apply(self, update: Update, counts: bool = True, predates: bool = False) -> Step:
        """Take the next update, and sample fewer conversations if there are too many."""
        step = super().apply(update, counts, predates)
        for request in step.finished:
            if not request.is_in(self.sample):
                continue
            computed_tokens = request.prompt_tokens - request.reused_tokens
            self._units += 1 + computed_tokens / _TOKENS_PER_UNIT
            now = request.ended_at or request.seen_at
            self._units_since = self._units_since or now
            if self._units >= LEAST_UNITS:
                self._slow_down(self._units / max(now - self._units_since, _LIST_SECONDS))
                self._units, self._units_since = 0, None
        return step

    def _slow_down(self, units_per_second: float) -> None:
        while units_per_second > MAX_UNITS_PER_SECOND:
            self._halve_sample()
            units_per_second /= 2

    def _items(self) -> Iterator[Item]:
        if self._is_silent:
            return
        try:
            subscriber = RecordersSubscriber(self._sources, {}, tokens=True)
        except (OSError, ValueError) as error:
            raise UserError(str(error)) from None
        self.watched.started_at = time.time()
        with subscriber, ThreadPoolExecutor(_THREADS) as pool, noting_signals() as self._stops:
            arrivals = self._arrivals(subscriber, pool)
            yield from self._history(arrivals)
            for item in arrivals:
                if item is not None:
                    yield item
                self.between_steps()
            self._read_last()

    def _arrivals(
        self, subscriber: RecordersSubscriber, pool: ThreadPoolExecutor
    ) -> Iterator[Item | None]:
        """Yield each update, and None whenever nothing has arrived for a moment."""
        watched = self.watched
        backlog = Backlog(watched.started_at)
        next_look = 0.0
        for update in until_interrupted(subscriber, self.most_seconds, self._stops):
            watched.seconds = time.time() - watched.started_at
            if watched.seconds >= next_look:
                next_look = watched.seconds + _LIST_SECONDS
                for server in subscriber.servers():
                    if server.address not in self._urls:
                        self._urls[server.address] = server
                        self._listed[server.address] = pool.submit(read_server, server)
            if update is None:
                yield None
                continue
            is_new = not backlog.has(update)
            if not isinstance(update, Trouble):
                self._events[update.stream.source].add(update, is_new)
            yield Item(update, is_new, predates=not is_new)

    def _history(self, arrivals: Iterator[Item | None]) -> Iterator[Item]:
        """Take the first arrivals, until every server has replayed its history."""
        watched = self.watched
        held = HeldHistory(watched.started_at)
        ranks = sum(len(reading.endpoints) for reading in self._first_readings.values())
        knows_all_ranks = len(self._urls) == len(self._sources)
        last_replayed_at = 0.0
        for item in arrivals:
            if item is not None:
                held.add(item)
                last_replayed_at = watched.seconds if item.predates else last_replayed_at
            has_all = held.has_caught_up(max(1, ranks))
            if has_all and (knows_all_ranks or watched.seconds > _LEAST_HOLD_SECONDS):
                break
            if held.is_full or watched.seconds > min(
                last_replayed_at + _HOLD_SECONDS, _MOST_HOLD_SECONDS
            ):
                break
        since = held.covered_since() if self._counts_history else watched.started_at
        watched.history_seconds = watched.started_at - since
        yield from held.release(since)

    def _read_last(self) -> None:
        self._first_readings |= {url: first.result() for url, first in self._listed.items()}
        self._last_readings = self._read_servers()

    def _read_servers(self) -> dict[str, ServerReading]:
        with ThreadPoolExecutor(_THREADS) as pool:
            return dict(zip(self._urls, pool.map(read_server, self._urls.values()), strict=True))

    def _conclude(self) -> None:
        period = (self.watched.started_at, self.watched.started_at + self.watched.seconds)
        self.servers, self.metrics = [], None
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
