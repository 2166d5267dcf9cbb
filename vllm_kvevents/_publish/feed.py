"""One rank's outgoing stream."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import zmq
from msgspec import Raw

from .._wire import frames
from .._wire.sockets import Socket
from ..updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced
from .deduplicator import FirstAndLast
from .publisher import Publisher, open_router, open_socket
from .snapshot_store import CHUNK_BYTES, chunks

MAX_BLOCKS = 20_000_000
_MAX_TIERS = 1024
_BUFFER_STEPS = 10_000
_QUEUED_BATCHES = 1000
_FORWARDED_BYTES = 64 << 10  # ZMQ bounds a queue by its batches, so keep those small
_SLOW_ROUTER_MS = 1000
_ANNOUNCE_SPACING_SECONDS = 1.0


@dataclass(frozen=True)
class Outputs:
    """Rank 0's endpoints."""

    publish: str
    connect: bool = False
    replay: str | None = None
    snapshot: str | None = None


class Feed:
    """Routers cannot ask for the state, so each one that subscribes makes the feed send it anew.

    That one rule covers a late or restarted router, a restarted relay and a router that fell
    behind, whose connection is dropped.
    """

    def __init__(self, stream: StreamId, outputs: Outputs, log: Callable[[str], None]) -> None:
        self.stream = stream
        self.synced = False
        self._outputs, self._log = outputs, log
        self._filter = FirstAndLast()
        self._announce = False
        self._announce_at = 0.0
        served = filter(None, (outputs.replay, outputs.snapshot))
        with contextlib.ExitStack() as on_failure:
            live = on_failure.enter_context(self._open_live())
            routers = [
                on_failure.enter_context(open_router(self._for_rank(endpoint), _BUFFER_STEPS))
                for endpoint in served
            ]
            on_failure.pop_all()
        self._publisher = Publisher(
            live,
            routers,
            rank=stream.rank,
            topic=stream.topic,
            buffer_steps=_BUFFER_STEPS,
            ledger=self._filter.ledger if outputs.snapshot else None,
            # Routers ignore a number that they have passed. This one is above any earlier
            # relay's, with no state to keep.
            first_seq=time.time_ns() // 1000,
        )
        verb = "connected to" if outputs.connect else "publishing on"
        log(f"{stream}: {verb} {self._for_rank(outputs.publish)}")

    def forward(self, updates: list[Batch]) -> None:
        """Batches that waited together leave as one, so the relay gets cheaper as it lags."""
        events = chain.from_iterable(update.batch.events for update in updates)
        with self._publisher.lock:
            self._send(self._filter.reduce(events), updates[-1].batch.ts, _FORWARDED_BYTES)

    def notify(self, update: Snapshot | Gap | Restarted | Stale | Synced) -> None:
        if isinstance(update, Stale | Synced):
            self.synced = isinstance(update, Synced)
            return
        with self._publisher.lock:
            self._start_over(complete=not isinstance(update, Gap))
            for batch in update.batches if isinstance(update, Snapshot) else ():
                self._send(self._filter.reduce(batch.events))

    def tick(self) -> None:
        tiers = self._filter.ledger.tiers
        if len(tiers) > _MAX_TIERS or tiers.num_blocks() > MAX_BLOCKS:
            self._log(f"{self.stream}: too many blocks or tiers, so all are taken back")
            with self._publisher.lock:
                self._start_over(complete=False)
        live = self._publisher.live
        for _ in range(_QUEUED_BATCHES):
            if not live.poll(0):
                break
            self._announce |= live.recv().startswith(b"\x01")
        if self._announce and (started := time.monotonic()) >= self._announce_at:
            self._announce = False
            with self._publisher.lock:
                self._send(self._filter.retraction() + self._filter.announcement())
            took = time.monotonic() - started
            self._announce_at = started + max(_ANNOUNCE_SPACING_SECONDS, 5 * took)
        if self._outputs.snapshot:
            try:
                self._publisher.heartbeat()
            except zmq.Again:
                self._drop_routers()

    def close(self) -> None:
        self._publisher.close(linger_ms=_SLOW_ROUTER_MS)

    def _start_over(self, *, complete: bool) -> None:
        self._send(self._filter.retraction())
        self._filter.forget(complete=complete)

    def _send(
        self, events: list[Raw], ts: float | None = None, max_bytes: int = CHUNK_BYTES
    ) -> None:
        for chunk in chunks(events, max_bytes):
            try:
                self._publisher.send(time.time() if ts is None else ts, chunk)
            except zmq.Again:
                self._drop_routers()

    def _drop_routers(self) -> None:
        # ZMQ cannot drop one peer, nor tell when a slow one has caught up.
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
        endpoint, bind = self._for_rank(self._outputs.publish), not self._outputs.connect
        return open_socket(zmq.XPUB, endpoint, bind=bind, hwm=_QUEUED_BATCHES, options=options)

    def _for_rank(self, endpoint: str) -> str:
        return frames.for_rank(endpoint, self.stream.rank)
