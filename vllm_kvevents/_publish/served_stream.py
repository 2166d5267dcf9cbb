"""A stream that is numbered and sent, and whose clients can ask for a replay or a snapshot."""

import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import zmq
from msgspec import Raw, msgpack

from .._wire import Socket, attach, new_socket, pack_seq, send
from .request_server import RequestServer, SnapshotUnavailableError

MAX_BUFFER_BYTES = 256 << 20
HEARTBEAT_SECONDS = 1.0
REBIND_SECONDS = 2  # ZMQ closes sockets in the background, so an address may stay in use this long
_MAX_REQUEST_BYTES = 1024

# Captures the cache as of the last batch, and returns the encoded events of each batch of a
# snapshot. The call holds the stream's lock and must be quick. The result is read without the lock.
CaptureSnapshot = Callable[[], Iterable[Raw]]


class ReplayBuffer:
    """Holds up to `max_batches` payloads or 256 MiB, with their sequence numbers."""

    def __init__(self, max_batches: int) -> None:
        self._max_batches = max_batches
        self._batches: deque[tuple[int, bytes]] = deque()
        self._bytes = 0

    def add(self, seq: int, payload: bytes) -> None:
        """Keep the next batch, and drop the oldest ones that no longer fit."""
        batches = self._batches
        batches.append((seq, payload))
        self._bytes += len(payload)
        while len(batches) > self._max_batches or self._bytes > MAX_BUFFER_BYTES:
            _, dropped = batches.popleft()
            self._bytes -= len(dropped)

    def since(self, start: int) -> list[tuple[int, bytes]]:
        """The batches numbered `start` or higher, oldest first."""
        if not self._batches:
            return []
        # Nearly every request is for the last batch or two, so count from the end.
        newest, _ = self._batches[-1]
        count = min(len(self._batches), max(0, newest + 1 - start))
        latest = list(islice(reversed(self._batches), count))
        return [batch for batch in reversed(latest) if batch[0] >= start]

    def starts_after(self, seq: int) -> bool:
        """Whether the batch with this number has been dropped."""
        return bool(self._batches) and self._batches[0][0] > seq

    def clear(self) -> None:
        """Drop every batch."""
        self._batches.clear()
        self._bytes = 0


class StreamOptions(NamedTuple):
    """A stream's rank, topic and first number, and how many of its batches can be replayed."""

    rank: int
    topic: str
    buffer_steps: int
    first_seq: int = 0


class ServedStream:
    """Keeps the batches that were sent, and answers requests from a thread of its own.

    Args:
        request_sockets: ROUTER sockets on which to answer requests.
        options: the stream's rank, topic and numbering.
        capture: makes snapshots. If it is given, batches carry a publisher id, and every request
            socket also answers snapshot requests. Hold `lock` while changing the cache that
            `capture` reads, until `keep` has the batch that announces the change.
    """

    def __init__(
        self,
        request_sockets: Sequence[Socket],
        options: StreamOptions,
        capture: CaptureSnapshot | None,
    ) -> None:
        self.lock = threading.RLock()
        self.topic = options.topic.encode()
        self.serves_snapshots = capture is not None
        self.id = uuid.uuid4().bytes
        self.buffer = ReplayBuffer(options.buffer_steps if request_sockets else 0)
        self.next_seq = options.first_seq
        self.missed_replay_from_0 = False  # a client asked for batch 0 after it was dropped
        self._rank = options.rank
        self._capture = capture
        self._server = RequestServer(self, request_sockets)

    def start(self) -> None:
        """Begin to answer requests."""
        self._server.start()

    def keep(self, seq: int, payload: bytes) -> None:
        """Keep the stream's next batch for replays."""
        with self.lock:
            self.buffer.add(seq, payload)
            self.next_seq = seq + 1

    def replay(self, start: int) -> list[tuple[int, bytes]]:
        """The numbers and payloads of the batches from `start` on that are still kept."""
        with self.lock:
            if start == 0 and self.buffer.starts_after(0):
                self.missed_replay_from_0 = True
            return self.buffer.since(start)

    def snapshot(self) -> tuple[int, bytes, list[bytes]]:
        """The last batch covered, the publisher id, and the payloads of a snapshot."""
        if self._capture is None:
            raise SnapshotUnavailableError
        with self.lock:
            seq = self.next_seq - 1
            publisher_id = self.id
            batches = self._capture()
        now = time.time()
        return seq, publisher_id, [self.encode(now, events) for events in batches]

    def encode(self, ts: float, events: Sequence[object] | Raw) -> bytes:
        """The payload of a batch of this stream."""
        if self.serves_snapshots:
            return msgpack.encode((ts, events, self._rank, self.id))
        return msgpack.encode((ts, events, self._rank))

    def close(self) -> None:
        """Stop answering, and close the request sockets."""
        self._server.close()


def open_socket(
    kind: int, endpoint: str, *, bind: bool, hwm: int, options: Mapping[Any, int] | None = None
) -> Socket:
    """A publisher's socket. Raises OSError with the endpoint and the cause."""
    limits = {zmq.SNDHWM: hwm, zmq.MAXMSGSIZE: _MAX_REQUEST_BYTES}
    socket = new_socket(zmq.Context.instance(), kind, {**limits, **(options or {})})
    return attach(socket, endpoint, bind=bind, patience=REBIND_SECONDS)


def open_request_socket(endpoint: str, buffer_steps: int) -> Socket:
    """A bound socket for replay and snapshot requests."""
    # Room for a whole replay and its end marker, with ZMQ's lag in acknowledging reads.
    return open_socket(zmq.ROUTER, endpoint, bind=True, hwm=2 * (buffer_steps + 1))


class Publisher(ServedStream):
    """A served stream that also sends its live batches. `live` is not thread-safe."""

    def __init__(
        self,
        live: Socket,
        request_sockets: Sequence[Socket],
        options: StreamOptions,
        capture: CaptureSnapshot | None = None,
    ) -> None:
        super().__init__(request_sockets, options, capture)
        self.live = live
        self._sent_at = time.monotonic()

    def send(self, ts: float, events: Sequence[object]) -> None:
        """Send the next batch."""
        payload = self.encode(ts, events)
        seq = self.next_seq
        self.keep(seq, payload)
        send(self.live, self.topic, pack_seq(seq), payload)
        self._sent_at = time.monotonic()

    def heartbeat(self) -> float:
        """Send an empty batch if one is due. Returns the seconds until the next is due."""
        if time.monotonic() - self._sent_at >= HEARTBEAT_SECONDS:
            self.send(time.time(), [])
        return max(0, self._sent_at + HEARTBEAT_SECONDS - time.monotonic())

    def renumber(self) -> None:
        """Start again from batch 0, as a new process would."""
        with self.lock:
            self.next_seq = 0
            self.id = uuid.uuid4().bytes
            self.buffer.clear()

    def close(self, linger_ms: int = 0) -> None:
        """Close every socket. Live batches get `linger_ms` to leave."""
        super().close()
        self.live.close(linger_ms)
