"""Numbers and sends batches as vLLM does, and keeps them for replay."""

import threading
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import zmq
from msgspec import Raw, msgpack

from .._wire import frames
from .._wire.sockets import Socket, attach, new_socket, send
from .replay_buffer import ReplayBuffer
from .request_server import RequestServer, SnapshotUnavailableError

HEARTBEAT_SECONDS = 1.0
_MAX_REQUEST_BYTES = 1024
_REBIND_SECONDS = 2

# Captures the cache as of the last batch. It is called under the publisher's lock and must be
# quick: its result, the encoded events of each batch of a snapshot, is read afterwards.
CaptureSnapshot = Callable[[], Iterable[Raw]]


class StreamOptions(NamedTuple):
    """What marks a stream's batches, and how many of them can be replayed."""

    rank: int
    topic: str
    buffer_steps: int
    first_seq: int = 0


class Publisher:
    """One outgoing stream. Its live socket belongs to one thread at a time.

    Args:
        live: the PUB or XPUB socket.
        routers: ROUTER sockets on which to answer requests, from a thread of their own.
        options: the stream's rank, topic and numbering.
        capture: makes snapshots. With it, batches carry a publisher id and every router
            answers snapshot requests too. Change the cache behind it only under `lock`, along
            with the `send` that announces the change.
    """

    def __init__(
        self,
        live: Socket,
        routers: Sequence[Socket],
        options: StreamOptions,
        capture: CaptureSnapshot | None = None,
    ) -> None:
        self.lock = threading.RLock()
        self.live = live
        self.topic = options.topic.encode()
        self.serves_snapshots = capture is not None
        self.id = uuid.uuid4().bytes
        self.buffer = ReplayBuffer(options.buffer_steps if routers else 0)
        self.missed_a_replay_from_0 = False  # a client asked for it after it had been dropped
        self._rank = options.rank
        self._next_seq = options.first_seq
        self._capture = capture
        self._sent_at = time.monotonic()
        self._server = RequestServer(self, routers)

    def send(self, ts: float, events: Sequence[object]) -> bytes:
        """Send the next batch, and return its payload."""
        payload = self._encode(ts, events)
        with self.lock:
            seq = self._next_seq
            self._next_seq += 1
            self.buffer.add(seq, payload)
        send(self.live, self.topic, frames.pack_seq(seq), payload)
        self._sent_at = time.monotonic()
        return payload

    def heartbeat(self) -> float:
        """Send an empty batch if one is due. Returns the seconds until the next may be."""
        if time.monotonic() - self._sent_at >= HEARTBEAT_SECONDS:
            self.send(time.time(), [])
        return max(0, self._sent_at + HEARTBEAT_SECONDS - time.monotonic())

    def skip(self) -> None:
        """Leave a hole in the sequence, which tells subscribers that a batch is lost."""
        with self.lock:
            self._next_seq += 1

    def renumber(self) -> None:
        """Go on from batch 0, as a new process would."""
        with self.lock:
            self._next_seq = 0
            self.id = uuid.uuid4().bytes
            self.buffer.clear()

    def replay(self, start: int) -> list[tuple[int, bytes]]:
        """The numbers and payloads of the batches from `start` on that are still kept."""
        with self.lock:
            if start == 0 and self.buffer.starts_after(0):
                self.missed_a_replay_from_0 = True
            return self.buffer.since(start)

    def snapshot(self) -> tuple[int, bytes, list[bytes]]:
        """The last batch covered, the publisher id, and the payloads of a snapshot."""
        if self._capture is None:
            raise SnapshotUnavailableError
        with self.lock:
            seq = self._next_seq - 1
            publisher_id = self.id
            batches = self._capture()
        now = time.time()
        return seq, publisher_id, [self._encode(now, events) for events in batches]

    def close(self, linger_ms: int = 0) -> None:
        """Close every socket. Live batches get `linger_ms` to leave."""
        self._server.close()
        self.live.close(linger_ms)

    def _encode(self, ts: float, events: Sequence[object] | Raw) -> bytes:
        if self.serves_snapshots:
            return msgpack.encode((ts, events, self._rank, self.id))
        return msgpack.encode((ts, events, self._rank))


def open_socket(
    kind: int, endpoint: str, *, bind: bool, hwm: int, options: Mapping[Any, int] | None = None
) -> Socket:
    """A publisher's socket. Raises OSError with the endpoint and the cause."""
    limits = {zmq.SNDHWM: hwm, zmq.MAXMSGSIZE: _MAX_REQUEST_BYTES}
    socket = new_socket(zmq.Context.instance(), kind, {**limits, **(options or {})})
    return attach(socket, endpoint, bind=bind, patience=_REBIND_SECONDS)


def open_router(endpoint: str, buffer_steps: int) -> Socket:
    """A bound socket for replay and snapshot requests."""
    # Room for a whole replay and its end marker, with ZMQ's lag in acknowledging reads.
    return open_socket(zmq.ROUTER, endpoint, bind=True, hwm=2 * (buffer_steps + 1))
