"""Numbers and sends the relay's batches, as vLLM does its own."""

import time
import uuid
from collections.abc import Sequence

from .._wire import frames
from .._wire.sockets import Socket, send
from .served_stream import HEARTBEAT_SECONDS, CaptureSnapshot, ServedStream, StreamOptions


class Publisher(ServedStream):
    """One outgoing stream. Its `live` socket, a PUB or an XPUB, belongs to one thread at a time."""

    def __init__(
        self,
        live: Socket,
        routers: Sequence[Socket],
        options: StreamOptions,
        capture: CaptureSnapshot | None = None,
    ) -> None:
        super().__init__(routers, options, capture)
        self.live = live
        self._sent_at = time.monotonic()

    def send(self, ts: float, events: Sequence[object]) -> None:
        """Send the next batch."""
        payload = self.encode(ts, events)
        seq = self.next_seq
        self.keep(seq, payload)
        send(self.live, self.topic, frames.pack_seq(seq), payload)
        self._sent_at = time.monotonic()

    def heartbeat(self) -> float:
        """Send an empty batch if one is due. Returns the seconds until the next may be."""
        if time.monotonic() - self._sent_at >= HEARTBEAT_SECONDS:
            self.send(time.time(), [])
        return max(0, self._sent_at + HEARTBEAT_SECONDS - time.monotonic())

    def renumber(self) -> None:
        """Go on from batch 0, as a new process would."""
        with self.lock:
            self.next_seq = 0
            self.id = uuid.uuid4().bytes
            self.buffer.clear()

    def close(self, linger_ms: int = 0) -> None:
        """Close every socket. Live batches get `linger_ms` to leave."""
        super().close()
        self.live.close(linger_ms)
