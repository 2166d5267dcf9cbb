"""Live servers as an input, with what their /metrics say of the same time."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from .._errors import UserError
from .._recording.capacities import parse_capacities
from .._recording.excerpt import Item
from .._recording.records import Capacity
from .._subscribe.discovery import DiscoveryError, EventsOffError, discover, fetch_metrics
from .._subscribe.source import Source, distinct_addresses, is_url
from .._subscribe.subscriber import RecordersSubscriber
from .._subscribe.watching import noting_signals, until_interrupted
from ..updates import Batch, StreamId, Synced, Trouble

_TIMEOUT_SECONDS = 5.0
_THREADS = 32
_COUNTER = re.compile(r"^vllm:(\w+)_total(?:\{.*\})? ([0-9.e+]+)", re.MULTILINE)
_CACHING_OFF = re.compile(
    r'^vllm:cache_config_info\{.*\benable_prefix_caching="false"', re.MULTILINE | re.IGNORECASE
)


class Counters(NamedTuple):
    """vLLM's own counts of ended requests, and of prompt tokens looked up and found."""

    requests: int = 0
    prompt_tokens: int = 0
    hit_tokens: int = 0


class Server(NamedTuple):
    """What a server says over HTTP. `trouble` is why its events cannot be followed."""

    counters: Counters | None = None
    has_caching_off: bool = False
    has_events_off: bool = False
    trouble: str | None = None


class Watch:
    """One iteration yields the servers' updates, with their tokens, until the time is over.

    Ctrl-C and `stop` end it sooner. It does not start if no server has anything to send.

    Attributes:
        servers: those that were given by their URLs, as they were at the start.
        counters: of all servers that have them, while they were watched.
        lifetime_counters: the same since each server's own start.
        seconds: how long they were watched.
    """

    has_tokens = True

    def __init__(
        self, sources: Sequence[Source], seconds: float, progress: Callable[[float], None]
    ) -> None:
        addresses = distinct_addresses(sources)
        self.name = ", ".join(addresses) if len(addresses) <= 3 else f"{len(addresses)} sources"
        self.flaws: list[str] = []
        self.capacities: dict[tuple[str, int], Capacity] = {}
        self.counters: Counters | None = None
        self.seconds = 0.0
        self._sources = sources
        self._planned_seconds = seconds
        self._progress = progress
        self._stops: list[int] = []
        direct = {each.address: each for each in sources if is_url(each.address)}
        direct = {address: direct[address] for address in addresses if address in direct}
        with ThreadPoolExecutor(_THREADS) as pool:
            self.servers = dict(zip(direct, pool.map(_ask, direct.values()), strict=True))
        self.lifetime_counters = _sum([each.counters for each in self.servers.values()])
        can_send = (not (each.trouble or each.has_caching_off) for each in self.servers.values())
        self._is_silent = len(direct) == len(addresses) and not any(can_send)
        if self._is_silent and self.lifetime_counters is None:
            address, server = next(iter(self.servers.items()))
            raise UserError(f"{address}: {server.trouble}")

    def stop(self) -> None:
        """End the iteration, as Ctrl-C does."""
        self._stops[:] = [0]

    def __iter__(self) -> Iterator[Item]:
        if self._is_silent:
            return
        try:
            subscriber = RecordersSubscriber(self._sources, {}, tokens=True)
        except (OSError, ValueError) as error:
            raise UserError(str(error)) from None
        started_at = time.time()
        in_step: set[StreamId] = set()
        pool = ThreadPoolExecutor(_THREADS)
        at_first: dict[str, Future[str | None]] = {}  # the /metrics of the servers of a list
        with subscriber, pool, noting_signals() as self._stops:
            for update in until_interrupted(subscriber, self._planned_seconds, self._stops):
                self.seconds = time.time() - started_at
                self._progress(min(1.0, self.seconds / self._planned_seconds))
                if update is None:
                    continue
                address = update.source if isinstance(update, Trouble) else update.stream.source
                if address not in self.servers and address not in at_first:
                    at_first[address] = pool.submit(subscriber.metrics_of, address)
                if isinstance(update, Synced):
                    in_step.add(update.stream)
                is_old = isinstance(update, Batch) and update.batch.ts < started_at
                predates = is_old and getattr(update, "stream", None) not in in_step
                yield Item(update, not predates, predates)
            before = {address: each.counters for address, each in self.servers.items()}
            before |= {address: _counters(each.result()) for address, each in at_first.items()}
            texts = dict(zip(before, pool.map(subscriber.metrics_of, before), strict=True))
        self._take_metrics(before, texts)

    def _take_metrics(
        self, before: dict[str, Counters | None], texts: dict[str, str | None]
    ) -> None:
        now = {address: _counters(text) for address, text in texts.items()}
        self.lifetime_counters = _sum(list(now.values()))
        self.counters = _sum([_since(before[address], now[address]) for address in now])
        for address, text in texts.items():
            for rank, capacity in parse_capacities(text or "").items():
                self.capacities[address, rank] = capacity


def _since(before: Counters | None, now: Counters | None) -> Counters | None:
    """A server whose counts have fallen has restarted."""
    if before is None or now is None:
        return None
    grown = Counters(*(late - early for late, early in zip(now, before, strict=True)))
    return grown if min(grown) >= 0 else now


def _ask(source: Source) -> Server:
    try:
        discover(source, _TIMEOUT_SECONDS)
        trouble = None
    except DiscoveryError as error:
        trouble = error
    metrics = fetch_metrics(source, _TIMEOUT_SECONDS) or ""
    return Server(
        _counters(metrics),
        has_caching_off=bool(_CACHING_OFF.search(metrics)),
        has_events_off=isinstance(trouble, EventsOffError),
        trouble=None if trouble is None else str(trouble),
    )


def _counters(metrics: str | None) -> Counters | None:
    totals: dict[str, float] = {}
    for name, value in _COUNTER.findall(metrics or ""):
        with contextlib.suppress(ValueError):
            totals[name] = totals.get(name, 0) + min(float(value), 1e18)
    if "prefix_cache_queries" not in totals:
        return None
    # With prefix caching off, no prompt is looked up.
    tokens = totals["prefix_cache_queries"] or totals.get("prompt_tokens", 0)
    hits = totals.get("prefix_cache_hits", 0) + totals.get("external_prefix_cache_hits", 0)
    return Counters(int(totals.get("request_success", 0)), int(tokens), int(min(hits, tokens)))


def _sum(counters: Sequence[Counters | None]) -> Counters | None:
    known = [each for each in counters if each]
    return Counters(*map(sum, zip(*known, strict=True))) if known else None
