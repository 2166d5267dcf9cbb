"""Numbers and sends batches as vLLM does, and serves replays and snapshots of them.

Requests are answered on a thread of their own, so no client can hold up the live stream.
"""

import logging
import threading
import time
import uuid
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import zmq
from msgspec import Raw, msgpack

from .._wire import frames
from .._wire.sockets import Socket, attach, new_socket, send
from .snapshot_store import Ledger

HEARTBEAT_SECONDS = 1.0
MAX_BUFFER_BYTES = 256 << 20
_SNAPSHOT_SPACING_SECONDS = 0.25
_MAX_WAITING_CLIENTS = 256
_MAX_UNREAD_SNAPSHOTS = 4
_MAX_REQUEST_BYTES = 1024
_REBIND_SECONDS = 2

_logger = logging.getLogger("vllm.kvevents")


class Publisher:
    """One stream. `send` and `heartbeat` belong to one thread at a time.

    With a `ledger`, batches carry a publisher id and every endpoint in `serve` answers both
    replay and snapshot requests. Change the ledger only under `lock`, with the `send` it is for.
    """

    def __init__(
        self,
        live: Socket,
        serve: Sequence[Socket],
        *,
        rank: int,
        topic: str,
        buffer_steps: int,
        ledger: Ledger | None,
        first_seq: int = 0,
    ) -> None:
        self.lock = threading.RLock()
        self.next_seq = first_seq
        self.ledger = ledger
        self.live, self._routers = live, list(serve)
        self._topic = topic.encode()
        self._id = uuid.uuid4().bytes
        self._serves_snapshots = ledger is not None
        self._tail = (rank,) if ledger is None else (rank, self._id)
        self._buffer: deque[tuple[int, bytes]] = deque()
        self._buffer_steps = buffer_steps if serve else 0
        self._buffer_bytes = 0
        self._sent_at = time.monotonic()
        self._unread_snapshots: list[zmq.MessageTracker] = []
        self._stopping = threading.Event()
        self._server = threading.Thread(target=self._serve, name="kvevents-server", daemon=True)
        if serve:
            self._server.start()

    def send(self, ts: float, events: list[Raw]) -> None:
        payload = msgpack.encode((ts, events, *self._tail))
        with self.lock:
            seq, self.next_seq = self.next_seq, self.next_seq + 1
            buffer = self._buffer
            buffer.append((seq, payload))
            self._buffer_bytes += len(payload)
            while len(buffer) > self._buffer_steps or self._buffer_bytes > MAX_BUFFER_BYTES:
                self._buffer_bytes -= len(buffer.popleft()[1])
        send(self.live, self._topic, frames.pack_seq(seq), payload)
        self._sent_at = time.monotonic()

    def heartbeat(self) -> float:
        """Send an empty batch if one is due. Returns the seconds until the next may be."""
        if time.monotonic() - self._sent_at >= HEARTBEAT_SECONDS:
            self.send(time.time(), [])
        return max(0, self._sent_at + HEARTBEAT_SECONDS - time.monotonic())

    def close(self, linger_ms: int = 0) -> None:
        self._stopping.set()
        if self._routers:
            self._server.join()
        for socket in self._routers:
            socket.close()
        self.live.close(linger_ms)

    def _serve(self) -> None:
        poller = zmq.Poller()
        for router in self._routers:
            poller.register(router, zmq.POLLIN)
        # All who ask while a snapshot is too soon share the next one.
        waiting: dict[tuple[Socket, bytes], None] = {}
        next_snapshot_at = 0.0
        while not self._stopping.is_set():
            try:
                for router, _ in poller.poll(50):
                    client, *request = router.recv_multipart()
                    if self._serves_snapshots and request == [b"", frames.SNAPSHOT_REQUEST]:
                        if len(waiting) < _MAX_WAITING_CLIENTS:
                            waiting[router, client] = None
                        else:
                            router.send_multipart([client, b"", *self._no_snapshot()])
                    elif len(request) == 2:
                        self._replay(router, client, int.from_bytes(request[1]))
                if waiting and (started := time.monotonic()) >= next_snapshot_at:
                    clients, waiting = waiting, {}
                    reply = self._snapshot()
                    for router, client in clients:
                        router.send_multipart([client, b"", *reply], copy=False)
                    del reply  # or it would count as unread
                    # Building holds the GIL, which the scheduler shares: take a fifth at most.
                    took = time.monotonic() - started
                    next_snapshot_at = started + max(_SNAPSHOT_SPACING_SECONDS, 5 * took)
            except Exception:
                _logger.exception("kvevents could not answer a replay or snapshot request.")
                self._stopping.wait(0.1)

    def _replay(self, router: Socket, client: bytes, start: int) -> None:
        with self.lock:
            count = min(len(self._buffer), max(0, self.next_seq - start))
            newest_first = list(islice(reversed(self._buffer), count))
        for seq, payload in reversed(newest_first):
            if seq >= start:
                # Not copied, so clients that do not read share the buffer's own bytes.
                parts = (client, b"", self._topic, frames.pack_seq(seq), payload)
                router.send_multipart(parts, copy=False)
        send(router, client, b"", b"", frames.END_OF_REPLAY, b"")

    def _snapshot(self) -> list[bytes | zmq.Frame]:
        self._unread_snapshots = [sent for sent in self._unread_snapshots if not sent.done]
        with self.lock:
            if self.ledger is None or len(self._unread_snapshots) >= _MAX_UNREAD_SNAPSHOTS:
                return self._no_snapshot()
            seq, ledger = self.next_seq - 1, self.ledger.copy()
        now = time.time()
        batches = [
            zmq.Frame(msgpack.encode((now, events, *self._tail)), track=True, copy=False)
            for events in ledger.snapshot()
        ]
        if batches:
            self._unread_snapshots.append(zmq.MessageTracker(*batches))
        return [frames.pack_seq(seq), self._id, *batches]

    def _no_snapshot(self) -> list[bytes | zmq.Frame]:
        return [frames.pack_seq(frames.SNAPSHOT_UNAVAILABLE), self._id]


def open_socket(
    kind: int, endpoint: str, *, bind: bool, hwm: int, options: Mapping[Any, int] | None = None
) -> Socket:
    """A publisher's socket. Raises OSError with the endpoint and the cause."""
    limits = {zmq.SNDHWM: hwm, zmq.MAXMSGSIZE: _MAX_REQUEST_BYTES}
    socket = new_socket(zmq.Context.instance(), kind, {**limits, **(options or {})})
    return attach(socket, endpoint, bind=bind, patience=_REBIND_SECONDS)


def open_router(endpoint: str, buffer_steps: int) -> Socket:
    # Room for a whole replay and its end marker, with ZMQ's lag in acknowledging reads.
    return open_socket(zmq.ROUTER, endpoint, bind=True, hwm=2 * (buffer_steps + 1))
