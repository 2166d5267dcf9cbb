"""A run's figures as Prometheus metrics. Needs the `export` extra.

Labels name only streams, tiers and apps, whose number is bounded. None names a request or a LoRA.
"""

import math
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from .._analysis.accounting import Accounts, Departed
from .._analysis.app_counts import AppCount, AppCounts, AppLabels
from .._cache.health import Health
from .._errors import UserError
from .._requests.bounded import clip
from .._requests.run import Needs, Step
from .._requests.streams import StreamRun
from .._subscribe.source import is_list, is_url
from .._text import printable
from ..updates import Trouble, Update
from .summary import StreamSummary, Summary, summarize

_STUCK_SECONDS = 60
_CONNECT_SECONDS = 6  # by then, the subscriber has reported each source that it cannot reach
_STREAM_LABELS = ("source", "rank", "topic")
_TIER_LABELS = (*_STREAM_LABELS, "medium", "group")
_PROMPT_COUNTERS = {
    "tokens": ("prompt_tokens", "Prompt tokens at first admission."),
    "hit_tokens": ("prompt_hit_tokens", "Those that were reused or loaded."),
    "readmissions": ("readmissions", "Times that a preempted request came back."),
    "readmitted_tokens": ("readmitted_tokens", "The tokens that such requests needed again."),
    "readmitted_hit_tokens": ("readmitted_hit_tokens", "Those that were still cached."),
    "requests": ("requests", "Requests that were admitted."),
    "handed_over_tokens": ("handed_over_tokens", "Hit tokens that came from a prefill server."),
    "decode_tokens": ("decode_prompt_tokens", "Prompt tokens of requests that had one."),
    "decode_hit_tokens": ("decode_prompt_hit_tokens", "The hit tokens of those requests."),
}
_APP_COUNTERS = {
    "prompt_tokens": "An app's prompt tokens at first admission.",
    "hit_tokens": "An app's prompt tokens that were reused or loaded.",
    "repeated_tokens": "An app's computed prompt tokens whose text an earlier prompt or reply had.",
}


class Exporter(Collector):
    """Counts updates and serves the figures. `apply` may run on one thread while others scrape.

    Args:
        run: Follows the caches. Nothing else may use the run meanwhile.
        sources: The sources to report as down until they are heard from.
    """

    def __init__(self, run: StreamRun, sources: Iterable[str] = ()) -> None:
        self._run = run
        self._accounts = Accounts()
        self._apps = AppCounts(run.history, has_tokens=run.has_tokens)
        self._sources = set(map(clip, sources))
        self._lock = threading.Lock()
        self._progress_at = math.inf
        self._started_at = time.monotonic()

    def note_progress(self) -> None:
        """Show that the main loop is alive. /healthz fails a minute after the latest call."""
        self._progress_at = time.monotonic()

    def apply(self, update: Update, counts: bool = True) -> None:
        """Count one update from a subscriber."""
        with self._lock:
            self._add(self._run.apply(update, counts))
            if isinstance(update, Trouble) and update.settled and is_url(update.source):
                self._sources.discard(clip(update.source))  # the URL repeats another source

    def read_all(self) -> None:
        """Count the whole input of a finite run, such as a recording."""
        with self._lock:
            for step in self._run.read(Needs(spans=True)):
                self._add(step)

    def serve(self, host: str, port: int) -> int:
        """Answer scrapes from now on, on other threads. Returns the port, a free one for 0."""
        registry = CollectorRegistry()
        registry.register(self)
        try:
            server, _ = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:
            raise UserError(f"cannot listen on {host}:{port}: {error}") from None
        server.set_app(self._with_health_check(server.get_app()))
        return server.server_port

    def collect(self) -> Iterator[Metric]:
        """Yield every metric. prometheus_client calls this for each scrape."""
        with self._lock:
            summary = summarize(self._run, self._accounts)
            sources = self._sources | set(self._run.losses.troubles)
            troubled = set(self._run.losses.troubled)
            forgotten = self._run.forgotten_evictions
            departed = copy(self._accounts.departed)
            apps = self._apps.counts()
        streams = summary.streams
        yield from _work("", _STREAM_LABELS, [(_labels(stream), stream) for stream in streams])
        yield from _prompts(streams)
        yield from _apps(apps)
        yield from _tiers(streams)
        yield from _health(streams)
        has_waited = time.monotonic() - self._started_at > _CONNECT_SECONDS
        yield _sources_up(streams, sources, troubled, has_waited=has_waited)
        yield CounterMetricFamily(
            "kvevents_forgotten_evictions", "Evictions that fell out of the history.", forgotten
        )
        yield from _fleet(summary, departed)

    def _add(self, step: Step) -> None:
        self._accounts.add(step)
        self._apps.add(step)

    def _with_health_check(self, serve_metrics: Any) -> Any:
        """A WSGI application that answers /healthz without the cost of a scrape."""
        # Each request has a new thread, and glibc keeps what a thread has freed in one of many
        # arenas. Scrapes are large, so they all run on one thread.
        scraper = ThreadPoolExecutor(1)

        def answer(request: dict[str, Any], start_reply: Any) -> Any:
            if request["PATH_INFO"] != "/healthz":
                return scraper.submit(serve_metrics, request, start_reply).result()
            is_stuck = time.monotonic() - self._progress_at > _STUCK_SECONDS
            start_reply("503 Service Unavailable" if is_stuck else "200 OK", [])
            return [b"stuck\n" if is_stuck else b"ok\n"]

        return answer


def _work(
    prefix: str,
    label_names: Sequence[str],
    labelled: Sequence[tuple[list[str], StreamSummary | Summary]],
) -> Iterator[Metric]:
    for unit in ("blocks", "tokens"):
        by_origin = _counter(
            f"{prefix}{unit}", f"All {unit}, each counted once.", *label_names, "origin"
        )
        by_cause = _counter(
            f"{prefix}new_{unit}", f"Computed {unit}, by cause.", *label_names, "cause"
        )
        for labels, figures in labelled:
            for origin, count in figures.origins.items():
                if origin != "reused" or figures.reports_reuse or count.blocks:
                    by_origin.add_metric([*labels, origin], getattr(count, unit))
            for cause, count in figures.causes.items():
                by_cause.add_metric([*labels, cause], getattr(count, unit))
        yield from (by_origin, by_cause)
    histogram = HistogramMetricFamily(
        f"kvevents_{prefix}eviction_age_seconds",
        "Time from a block's eviction until it was computed again.",
        labels=label_names,
    )
    for labels, figures in labelled:
        ages = figures.eviction_ages
        bounds = ["+Inf" if bound is None else str(float(bound)) for bound in ages.up_to_seconds]
        buckets = list(zip(bounds, accumulate(ages.blocks), strict=True))
        histogram.add_metric(labels, buckets, ages.total_seconds)
    yield histogram


def _fleet(summary: Summary, departed: Departed) -> Iterator[Metric]:
    """Totals that keep the work of departed servers. A sum over streams falls when one leaves."""
    yield from _work("fleet_", (), [([], summary)])
    gaps = departed.gaps + sum(stream.gaps for stream in summary.streams)
    restarts = departed.restarts + sum(stream.restarts for stream in summary.streams)
    for name, help_text, value in (
        ("gaps", "Times that batches were missed.", gaps),
        ("restarts", "Times that an engine restarted.", restarts),
        ("departures", "Streams that have left the fleet.", departed.streams),
    ):
        yield CounterMetricFamily(f"kvevents_fleet_{name}", help_text, value)


def _sources_up(
    streams: list[StreamSummary], sources: set[str], troubled: set[str], *, has_waited: bool
) -> Metric:
    working = {stream.source for stream in streams if stream.health != Health.STALE}
    # An endpoint has no stream until its first batch, and a list never has a stream.
    quiet = sources - troubled - {stream.source for stream in streams}
    working |= {source for source in quiet if has_waited or is_list(source)}
    up = GaugeMetricFamily(
        "kvevents_source_up",
        "1 if any stream of the source is not stale, or if it has none and answers.",
        labels=["source"],
    )
    for source in sorted(sources | {stream.source for stream in streams}):
        up.add_metric([_label_value(source)], source in working)
    return up


def _prompts(streams: list[StreamSummary]) -> Iterator[Metric]:
    """A figure that is unknown has no series, since 0 would be a guess."""
    for field, (name, help_text) in _PROMPT_COUNTERS.items():
        counter = _counter(name, help_text, *_STREAM_LABELS)
        for stream in streams:
            value = getattr(stream.prompts, field)
            if value is not None:
                counter.add_metric(_labels(stream), value)
        yield counter
    reported = GaugeMetricFamily(
        "kvevents_reuse_reported",
        "0 if hits are not reported, so reuse is unknown. Upgrade the engine's plugin.",
        labels=_STREAM_LABELS,
    )
    for stream in streams:
        reported.add_metric(_labels(stream), stream.reports_reuse)
    yield reported


def _apps(apps: dict[AppLabels, AppCount]) -> Iterator[Metric]:
    for field, help_text in _APP_COUNTERS.items():
        counter = _counter(f"app_{field}", help_text, *AppLabels._fields)
        for app, count in apps.items():
            value = getattr(count, field)
            if value is not None:
                counter.add_metric(list(map(_label_value, app)), value)
        yield counter


def _tiers(streams: list[StreamSummary]) -> Iterator[Metric]:
    blocks = _counter("tier_blocks", "Blocks of each medium and group.", *_TIER_LABELS, "origin")
    tokens = _counter(
        "tier_tokens", "Their tokens. Groups repeat each other's.", *_TIER_LABELS, "origin"
    )
    resident = GaugeMetricFamily(
        "kvevents_resident_blocks", "Distinct hashes known to be resident.", labels=_TIER_LABELS
    )
    for stream in streams:
        for tier in stream.tiers:
            labels = [*_labels(stream), _label_value(tier.medium), str(tier.group)]
            resident.add_metric(labels, tier.resident_blocks)
            for origin, count in tier.origins.items():
                if origin != "reused" or stream.knows_reuse_in(tier):
                    blocks.add_metric([*labels, origin], count.blocks)
                    tokens.add_metric([*labels, origin], count.tokens)
    yield from (blocks, tokens, resident)


def _health(streams: list[StreamSummary]) -> Iterator[Metric]:
    health = GaugeMetricFamily(
        "kvevents_stream_health",
        "1 for the stream's present state.",
        labels=[*_STREAM_LABELS, "state"],
    )
    gaps = _counter("gaps", "Times that batches were missed.", *_STREAM_LABELS)
    restarts = _counter("restarts", "Times that the engine restarted.", *_STREAM_LABELS)
    for stream in streams:
        for state in Health:
            health.add_metric([*_labels(stream), state.value], stream.health == state)
        gaps.add_metric(_labels(stream), stream.gaps)
        restarts.add_metric(_labels(stream), stream.restarts)
    yield from (health, gaps, restarts)


def _counter(name: str, help_text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"kvevents_{name}", help_text, labels=labels)


def _labels(stream: StreamSummary) -> list[str]:
    return [_label_value(stream.source), str(stream.rank), _label_value(stream.topic)]


def _label_value(text: str) -> str:
    # Backslashes are doubled, or two texts could become one label, and fail the whole scrape.
    return printable(text.replace("\\", "\\\\"))
