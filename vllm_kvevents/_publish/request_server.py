"""Answers replay and snapshot requests on a thread, so that no client holds up the live stream."""

import logging
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

import zmq

from .._wire import (
    END_OF_REPLAY,
    SNAPSHOT_REQUEST,
    SNAPSHOT_UNAVAILABLE,
    Socket,
    pack_seq,
    send,
    send_shared,
)

_POLL_MS = 50
_SNAPSHOT_SPACING_SECONDS = 0.25
_BUILDING_POLL_MS = 5
_REST_FACTOR = 4
_MAX_REST_SECONDS = 5.0
_MAX_WAITING_CLIENTS = 256
_MAX_UNREAD_SNAPSHOTS = 4
# A long replay pauses this often, to leave the GIL to the engine's scheduler.
_REPLIES_PER_BURST = 64
_PAUSE_SECONDS = 0.002

_logger = logging.getLogger("vllm.kvevents")


class SnapshotUnavailableError(Exception):
    """No correct snapshot can be made now."""


class _StreamToServe(Protocol):
    topic: bytes
    id: bytes
    serves_snapshots: bool

    def replay(self, start: int) -> list[tuple[int, bytes]]: ...
    def snapshot(self) -> tuple[int, bytes, list[bytes]]: ...


class _Client(NamedTuple):
    socket: Socket
    identity: bytes


class _SnapshotBuild(NamedTuple):
    clients: set[_Client]
    started: float
    reply: "Future[Sequence[bytes]]"


def due_again_at(started: float, least_spacing: float) -> float:
    """The earliest time to repeat costly work that began at `started` and has just ended.

    A rest after the work keeps the work to a fifth of the time. The rest has a limit, because work
    that took long may have been waiting and not computing.
    """
    now = time.monotonic()
    rest = min(_REST_FACTOR * (now - started), _MAX_REST_SECONDS)
    return max(started + least_spacing, now + rest)


class RequestServer:
    """Answers requests for `stream` on the ROUTER `sockets`, which the server owns and closes."""

    def __init__(self, stream: _StreamToServe, sockets: Sequence[Socket]) -> None:
        self._stream = stream
        self._sockets = list(sockets)
        # Clients that ask before the next snapshot may start all get that one snapshot.
        self._waiting: set[_Client] = set()
        self._building: _SnapshotBuild | None = None
        self._next_snapshot_at = 0.0
        self._unread_snapshots: list[zmq.MessageTracker] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="kvevents-server", daemon=True)

    def start(self) -> None:
        """Start answering requests."""
        if self._sockets:
            self._thread.start()

    def close(self) -> None:
        """Stop answering, and close the sockets."""
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join()
        for socket in self._sockets:
            socket.close()

    def _serve(self) -> None:
        poller = zmq.Poller()
        for socket in self._sockets:
            poller.register(socket, zmq.POLLIN)
        while not self._stopping.is_set():
            try:
                for socket, _ in poller.poll(_BUILDING_POLL_MS if self._building else _POLL_MS):
                    identity, *request = socket.recv_multipart()
                    self._take_request(_Client(socket, identity), request)
                if self._building is not None:
                    if self._building.reply.done():
                        self._send_snapshot(self._building)
                elif self._waiting and time.monotonic() >= self._next_snapshot_at:
                    self._start_snapshot()
            except Exception:
                _logger.exception("kvevents could not answer a replay or snapshot request.")
                self._stopping.wait(0.1)

    def _take_request(self, client: _Client, request: list[bytes]) -> None:
        if self._stream.serves_snapshots and request == [b"", SNAPSHOT_REQUEST]:
            if len(self._waiting) < _MAX_WAITING_CLIENTS:
                self._waiting.add(client)
            else:
                send(client.socket, client.identity, b"", *self._unavailable())
        elif len(request) == 2:
            self._send_replay(client, int.from_bytes(request[1]))

    def _send_replay(self, client: _Client, start: int) -> None:
        head = (client.identity, b"", self._stream.topic)
        for count, (seq, payload) in enumerate(self._stream.replay(start), 1):
            send_shared(client.socket, *head, pack_seq(seq), payload)
            if count % _REPLIES_PER_BURST == 0:
                time.sleep(_PAUSE_SECONDS)
        send(client.socket, client.identity, b"", b"", END_OF_REPLAY, b"")

    def _start_snapshot(self) -> None:
        self._building = _SnapshotBuild(self._waiting, time.monotonic(), Future())
        self._waiting = set()
        self._unread_snapshots = [sent for sent in self._unread_snapshots if not sent.done]
        if len(self._unread_snapshots) >= _MAX_UNREAD_SNAPSHOTS:
            self._building.reply.set_result(self._unavailable())
        else:
            threading.Thread(target=self._build, args=(self._building.reply,), daemon=True).start()

    def _build(self, reply: "Future[Sequence[bytes]]") -> None:
        """Make a snapshot. This runs on its own thread, so that a slow one delays no replay."""
        try:
            seq, publisher_id, payloads = self._stream.snapshot()
            reply.set_result([pack_seq(seq), publisher_id, *payloads])
        except Exception as error:
            if not isinstance(error, SnapshotUnavailableError):
                _logger.exception("kvevents could not make a snapshot.")
            reply.set_result(self._unavailable())

    def _send_snapshot(self, build: _SnapshotBuild) -> None:
        self._building = None
        seq, publisher_id, *payloads = build.reply.result()
        batches = [zmq.Frame(payload, track=True, copy=False) for payload in payloads]
        if batches:
            self._unread_snapshots.append(zmq.MessageTracker(*batches))
        for client in build.clients:
            parts: list[bytes | zmq.Frame] = [client.identity, b"", seq, publisher_id, *batches]
            client.socket.send_multipart(parts, copy=False)
        self._next_snapshot_at = due_again_at(build.started, _SNAPSHOT_SPACING_SECONDS)

    def _unavailable(self) -> list[bytes]:
        return [pack_seq(SNAPSHOT_UNAVAILABLE), self._stream.id]
