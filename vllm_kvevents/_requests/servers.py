"""What live servers say over HTTP, and how that compares with their events."""

import contextlib
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .._cache.stream_cache import StreamUpdate
from .._recording.capacities import parse_capacities
from .._recording.records import Capacity
from .._subscribe.discovery import DiscoveryError, EventsOffError, discover, fetch_metrics
from .._subscribe.source import Source
from ..schema import AllBlocksCleared, BlockStored
from ..updates import Batch, Gap, Restarted, Snapshot, Stale
from .run import MAX_MISSING_SHARE, Counters

_TIMEOUT_SECONDS = 5.0
_CONNECT_SECONDS = 0.5  # a new subscription may miss the first moments
_MAX_COUNT = 1e18
_COUNTER = re.compile(r"^vllm:(\w+)_total(?:\{.*\})? ([0-9.e+]+)", re.MULTILINE)
_CREATED = re.compile(r"^vllm:prefix_cache_queries_created\{.*\} (\d+\.?\d*(?:e\+\d\d)?)$", re.M)
_CACHING_OFF = re.compile(
    r'^vllm:cache_config_info\{.*\benable_prefix_caching="false"', re.MULTILINE | re.IGNORECASE
)


def sum_of(all_counters: Iterable[Counters | None]) -> Counters | None:
    """The sum of the counters that are known, or None if none is."""
    known = [counters for counters in all_counters if counters]
    return Counters(*map(sum, zip(*known, strict=True))) if known else None


class ServerReading(NamedTuple):
    """What a server says over HTTP at one moment.

    Attributes:
        read_at: the Unix time of the reading.
        counters: the counts since the server's start, if /metrics has them.
        started_at: when the counters were created, which tells one process from another.
        capacities: each rank's cache sizes.
        endpoints: each rank's ZMQ endpoint.
        has_caching_off: prefix caching is off.
        has_events_off: KV cache events are off.
        trouble: why the server's events cannot be followed.
    """

    read_at: float
    counters: Counters | None
    started_at: float | None
    capacities: dict[int, Capacity]
    endpoints: dict[int, str]
    has_caching_off: bool
    has_events_off: bool
    trouble: str | None

    @property
    def sends_events(self) -> bool:
        """Whether the server has events to follow."""
        return not (self.trouble or self.has_caching_off)


def read_server(source: Source) -> ServerReading:
    """Ask a server for its endpoints and its /metrics. This blocks."""
    endpoints = {}
    trouble = None
    try:
        ranks = discover(source, _TIMEOUT_SECONDS)
        endpoints = {number: rank.address for number, rank in ranks.items()}
    except DiscoveryError as error:
        trouble = error
    metrics = fetch_metrics(source, _TIMEOUT_SECONDS) or ""
    created = _CREATED.search(metrics)
    return ServerReading(
        read_at=time.time(),
        counters=_parse_counters(metrics),
        started_at=float(created[1]) if created else None,
        capacities=parse_capacities(metrics),
        endpoints=endpoints,
        has_caching_off=bool(_CACHING_OFF.search(metrics)),
        has_events_off=isinstance(trouble, EventsOffError),
        trouble=None if trouble is None else str(trouble),
    )


def _parse_counters(metrics: str) -> Counters | None:
    totals: dict[str, float] = {}
    for name, value in _COUNTER.findall(metrics):
        with contextlib.suppress(ValueError):
            totals[name] = totals.get(name, 0) + min(float(value), _MAX_COUNT)
    if "prefix_cache_queries" not in totals:
        return None
    # With prefix caching off, no prompt is looked up.
    tokens = totals["prefix_cache_queries"] or totals.get("prompt_tokens", 0)
    hits = totals.get("prefix_cache_hits", 0) + totals.get("external_prefix_cache_hits", 0)
    return Counters(int(totals.get("request_success", 0)), int(tokens), int(min(hits, tokens)))


@dataclass
class EventCounts:
    """What one server's events showed during a watch.

    Attributes:
        ranks: the ranks that were heard.
        prompt_tokens: the prompts of its admissions, counted as /metrics counts them.
        longest_prompt: the tokens of the longest of those prompts.
        is_stock: its stores have no origin, so its events show no admissions.
        has_losses: a stream fell behind, lost batches or restarted.
    """

    ranks: set[int] = field(default_factory=set)
    prompt_tokens: int = 0
    longest_prompt: int = 0
    is_stock: bool = False
    has_losses: bool = False

    def add(self, update: StreamUpdate, counts: bool) -> None:
        """Take an update. Unless the update `counts`, it only shows that its rank is heard."""
        self.ranks.add(update.stream.rank)
        if not counts:
            return
        if isinstance(update, Gap | Snapshot):
            self.has_losses |= not update.joined
        elif isinstance(update, Stale | Restarted):
            self.has_losses = True
        elif isinstance(update, Batch):
            self._add_batch(update)

    def _add_batch(self, update: Batch) -> None:
        for event in update.batch.events:
            if isinstance(event, AllBlocksCleared):
                continue
            admission = event.admission
            if admission is None:
                is_unlabelled = isinstance(event, BlockStored) and event.origin is None
                self.is_stock |= is_unlabelled and not self.prompt_tokens
            elif admission.reads_cache and not admission.readmitted:
                self.is_stock = False  # a connector's stores have no origin either
                self.prompt_tokens += admission.prompt_tokens + admission.unstored_prompt_tokens
                self.longest_prompt = max(self.longest_prompt, admission.prompt_tokens)


@dataclass
class WatchedServer:
    """One server over the time of a watch.

    Attributes:
        address: its URL.
        first: the reading from the start of the watch, or from when the server joined a list.
        last: the reading from the end of the watch.
        events: what its events showed in between.
        watched: the Unix times at which the subscription began and ended.
    """

    address: str
    first: ServerReading
    last: ServerReading
    events: EventCounts
    watched: tuple[float, float]

    @property
    def is_a_proxy(self) -> bool:
        """Whether two processes answered, although both were running before the watch."""
        before, after = self.first.started_at, self.last.started_at
        return before is not None and after is not None and before != after < self.first.read_at

    @property
    def served(self) -> Counters | None:
        """What /metrics counted during the watch, if that is known."""
        before, after = self.first.counters, self.last.counters
        if before is None or after is None or self.is_a_proxy:
            return None
        grown = Counters(*(late - early for late, early in zip(after, before, strict=True)))
        has_restarted = min(grown) < 0 or self.first.started_at != self.last.started_at
        return after if has_restarted else grown

    @property
    def unheard_endpoints(self) -> list[str]:
        """The endpoints of the ranks from which nothing came."""
        endpoints = self.first.endpoints
        return [endpoints[rank] for rank in endpoints if rank not in self.events.ranks]

    @property
    def disagrees(self) -> bool:
        """Whether the events and /metrics differ by more than their times of reading explain."""
        served = self.served
        events = self.events
        if served is None or events.is_stock:
            return self.is_a_proxy
        start, end = self.watched
        edge_seconds = abs(start - self.first.read_at) + abs(self.last.read_at - end)
        tokens_per_second = events.prompt_tokens / max(end - start, _CONNECT_SECONDS)
        at_the_edges = tokens_per_second * (edge_seconds + _CONNECT_SECONDS) + events.longest_prompt
        allowed = max(at_the_edges, MAX_MISSING_SHARE * served.prompt_tokens)
        return abs(served.prompt_tokens - events.prompt_tokens) > allowed

    @property
    def events_fall_short(self) -> bool:
        """Whether /metrics has the hit rate, and the events do not."""
        return self.first.counters is not None and (self.disagrees or not self.first.sends_events)

    @property
    def is_a_stranger(self) -> bool:
        """Whether /metrics is of another engine than the events, which came whole and differ."""
        is_whole = not (self.unheard_endpoints or self.events.has_losses)
        return self.is_a_proxy or (self.first.sends_events and is_whole and self.disagrees)

    def shares_an_endpoint_with(self, other: "WatchedServer") -> bool:
        """Whether both advertise one endpoint, so that only one of the two is followed there."""
        return not set(self.first.endpoints.values()).isdisjoint(other.first.endpoints.values())

    def is_an_alias_of(self, other: "WatchedServer") -> bool:
        """Whether both addresses lead to one server."""
        if self.first.started_at is not None:
            return self.first.started_at == other.first.started_at
        return self.shares_an_endpoint_with(other) and self.last.counters == other.last.counters
