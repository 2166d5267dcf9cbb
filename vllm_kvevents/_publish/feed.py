"""The stream that the relay sends to routers for one data-parallel rank."""

import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import zmq
from msgspec import Raw

from .._cache.health import Health, health_report_for_routers
from .._cache.stream_cache import CacheListener, StreamUpdate
from .._wire import Socket, for_rank
from ..updates import Batch, Gap, StreamId
from .deduplicator import Deduplicator
from .events import CLEARED, MAX_BATCH_BYTES, encode, in_batches
from .request_server import due_again_at
from .routers import RouterNeeds
from .served_stream import Publisher, StreamOptions, open_request_socket, open_socket

_BUFFER_STEPS = 10_000
_QUEUED_BATCHES = 1000
_FORWARDED_BYTES = 64 << 10  # ZMQ limits a queue by its number of batches, not by bytes
_SLOW_ROUTER_MS = 1000
_ANNOUNCE_SPACING_SECONDS = 1.0


@dataclass(frozen=True)
class Outputs:
    """Rank 0's endpoints, and what the routers that use those endpoints need."""

    publish: str
    connect: bool = False
    replay: str | None = None
    snapshot: str | None = None
    needs: RouterNeeds = field(default_factory=RouterNeeds)


class Feed:
    """Publishes one rank's reduced events.

    Routers cannot ask for the cache's state. So whenever a router subscribes, the feed makes an
    *announcement*: it withdraws every block, and then sends the whole state. This covers a late or
    restarted router, a restarted relay, and a slow router whose connection the feed has dropped.
    """

    def __init__(self, stream: StreamId, outputs: Outputs, log: Callable[[str], None]) -> None:
        self.stream = stream
        self._outputs = outputs
        self._log = log
        self._deduplicator = Deduplicator(outputs.needs)
        self._cache = self._deduplicator.cache
        self._partial_log = _PartialLog(stream, log)
        self._cache.listeners.append(self._partial_log)
        self._withdrawn = False  # routers have been told that the engine holds nothing
        self._announcement_due = False
        self._announce_at = 0.0
        # Without replay, snapshots or numbers from 0, a mirror of this feed can never be exact, so
        # health reports would tell the mirror nothing.
        self._reports_health = bool(
            outputs.replay or outputs.snapshot or outputs.needs.numbers_from_0
        )
        self._reported = Health.EXACT
        self._publisher = self._open_publisher()
        if self._reports_health:  # otherwise an early replay would show an exact, empty cache
            self._send_stale_and_empty()
        self._publisher.start()
        verb = "connected to" if outputs.connect else "publishing on"
        log(f"{stream}: {verb} {self._for_rank(outputs.publish)}")

    @property
    def synced(self) -> bool:
        """Whether the relay is in step with the engine."""
        return self._cache.synced

    def forward(self, batches: Sequence[Batch]) -> None:
        """Send the batches' reduced events together, which lets a lagging relay catch up."""
        with self._publisher.lock:
            events = []
            for batch in batches:
                events += self._deduplicator.reduce(batch)
            if not self._withdrawn:
                self._send_with_health(events, batches[-1].batch.ts, _FORWARDED_BYTES)

    def notify(self, update: StreamUpdate) -> None:
        """Act on a snapshot or a notice."""
        with self._publisher.lock:
            self._partial_log.muted = isinstance(update, Gap)  # the relay has logged the gap itself
            events = self._deduplicator.reduce(update)
            self._partial_log.muted = False
            if not self._withdrawn:
                self._send_state(events)
            elif self._cache.synced:
                self._log(f"{self.stream}: the engine is back, so its blocks are announced again")
                self._withdrawn = False
                self._announce()

    def withdraw(self) -> None:
        """Withdraw every announced block, until the stream is in step again."""
        if self._withdrawn or self._cache.synced:
            return
        self._log(f"{self.stream}: the engine is gone, so its blocks are withdrawn")
        with self._publisher.lock:
            self._withdrawn = True
            self._send_state(self._deduplicator.withdrawal())

    def tick(self) -> None:
        """Send an announcement or a heartbeat if one is due. Call this often."""
        self._look_for_new_routers()
        started = time.monotonic()
        if self._announcement_due and started >= self._announce_at:
            with self._publisher.lock:
                self._announce()
            self._announce_at = due_again_at(started, _ANNOUNCE_SPACING_SECONDS)
        if self._outputs.snapshot:
            try:
                self._publisher.heartbeat()
            except zmq.Again:
                self._drop_routers()

    def close(self) -> None:
        """Close the sockets, waiting up to a second for queued batches to leave."""
        self._publisher.close(linger_ms=_SLOW_ROUTER_MS)

    def _look_for_new_routers(self) -> None:
        publisher = self._publisher
        for _ in range(_QUEUED_BATCHES):
            if not publisher.live.poll(0):
                break
            if publisher.live.recv().startswith(b"\x01"):  # a subscription
                self._announcement_due = True
        if self._outputs.needs.numbers_from_0 and publisher.missed_replay_from_0:
            self._announcement_due = True

    def _announce(self) -> None:
        self._announcement_due = False
        if self._outputs.needs.numbers_from_0:
            self._publisher.missed_replay_from_0 = False
            if self._publisher.buffer.starts_after(0):
                self._publisher.renumber()
            # llm-d skips a batch that has the same number as the last batch it saw. So the first
            # batch must be one that llm-d can do without.
            self._send_stale_and_empty()
        events = self._deduplicator.withdrawal()
        if not self._withdrawn:
            events += self._deduplicator.announcement()
        self._reported = Health.EXACT  # a new subscriber assumes this health
        self._send_state(events)
        if self._outputs.needs.numbers_from_0 and self._publisher.buffer.starts_after(0):
            self._log(f"{self.stream}: batch 0 has left the replay buffer during an announcement")

    def _capture(self) -> Iterable[Raw]:
        if self._withdrawn:
            return [encode([health_report_for_routers(Health.STALE)])]
        return self._deduplicator.store.state(detached=True).snapshot()

    # Sending

    def _send_stale_and_empty(self) -> None:
        self._send([self._report(Health.STALE), CLEARED])

    def _send_state(self, events: list[Raw]) -> None:
        """Send events that replace the whole state. Mirrors are stale until the last event."""
        if events and self._reports_health:
            events = [self._report(Health.STALE), *events]
        self._send_with_health(events)

    def _send_with_health(
        self, events: list[Raw], ts: float | None = None, max_bytes: int = MAX_BATCH_BYTES
    ) -> None:
        health = self._cache.health
        if self._reports_health and health is not self._reported:
            # A mirror must stop being exact before these events, and may become exact only after.
            position = 0 if self._reported is Health.EXACT else len(events)
            events.insert(position, self._report(health))
        self._send(events, ts, max_bytes)

    def _report(self, health: Health) -> Raw:
        self._reported = health
        return encode(health_report_for_routers(health))

    def _send(
        self, events: list[Raw], ts: float | None = None, max_bytes: int = MAX_BATCH_BYTES
    ) -> None:
        for batch in in_batches(events, max_bytes):
            try:
                self._publisher.send(time.time() if ts is None else ts, batch)
            except zmq.Again:
                self._drop_routers()

    # Sockets

    def _open_publisher(self) -> Publisher:
        outputs = self._outputs
        with contextlib.ExitStack() as on_failure:
            live = on_failure.enter_context(self._open_live())
            request_sockets = [
                on_failure.enter_context(
                    open_request_socket(self._for_rank(endpoint), _BUFFER_STEPS)
                )
                for endpoint in filter(None, (outputs.replay, outputs.snapshot))
            ]
            on_failure.pop_all()
        # Dynamo ignores a batch whose number is below the last that it saw. The time in
        # microseconds is above all of an earlier relay's numbers, and needs no stored state.
        first_seq = 0 if outputs.needs.numbers_from_0 else time.time_ns() // 1000
        options = StreamOptions(self.stream.rank, self.stream.topic, _BUFFER_STEPS, first_seq)
        capture = self._capture if outputs.snapshot else None
        return Publisher(live, request_sockets, options, capture)

    def _drop_routers(self) -> None:
        # ZMQ cannot drop a single peer, and cannot tell when a slow peer has caught up.
        self._log(f"{self.stream}: a router fell behind, so all must reconnect and start anew")
        self._publisher.live.close()
        self._publisher.live = self._open_live()

    def _open_live(self) -> Socket:
        options = {
            zmq.XPUB_VERBOSE: 1,  # report every subscriber, not only a topic's first
            zmq.XPUB_NODROP: 1,
            zmq.SNDTIMEO: _SLOW_ROUTER_MS,
            zmq.IMMEDIATE: 1,  # queue nothing for a router that is away
        }
        return open_socket(
            zmq.XPUB,
            self._for_rank(self._outputs.publish),
            bind=not self._outputs.connect,
            hwm=_QUEUED_BATCHES,
            options=options,
        )

    def _for_rank(self, endpoint: str) -> str:
        return for_rank(endpoint, self.stream.rank)


class _PartialLog(CacheListener):
    """Logs why the relay knows only part of the cache. A repeated reason is logged once."""

    def __init__(self, stream: StreamId, log: Callable[[str], None]) -> None:
        self.muted = False
        self._stream = stream
        self._log = log
        self._last_reason: str | None = None

    def lost_track(self, reason: str) -> None:
        if not self.muted and reason != self._last_reason:
            self._log(f"{self._stream}: partial: {reason}")
        self._last_reason = reason
