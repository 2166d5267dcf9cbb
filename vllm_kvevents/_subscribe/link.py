"""The sockets of one endpoint, feeding the trackers of the streams on it. Nothing here blocks."""

import contextlib
import math
import sys
import uuid
import zlib
from collections.abc import Callable, Container

import zmq

from .._decoding import UNREADABLE
from .._fast_decoders import Decode
from .._wire import (
    PUBLISHER_ID_BYTES,
    SNAPSHOT_REQUEST,
    Socket,
    attach,
    new_socket,
    pack_seq,
    receive,
    unpack_seq,
)
from ..schema import MAX_PAYLOAD_BYTES, DecodeError, KVEventBatch
from ..updates import StreamId
from .addresses import identity
from .shared import SharedState
from .source import Source
from .tracker import Tracker
from .tracker_state import Message, RepairRequest

_CONNECTION_EVENTS = zmq.Event.HANDSHAKE_SUCCEEDED | zmq.Event.DISCONNECTED
_DISCONNECTED = zmq.Event.DISCONNECTED.to_bytes(2, sys.byteorder)
_MOST_EVENTS = 64


def _attach_with_monitor(socket: Socket, address: str, *, bind: bool) -> Socket:
    """Bind or connect `socket`, and return its monitor. On an OSError, both are closed."""
    try:
        monitor = socket.get_monitor_socket(_CONNECTION_EVENTS, f"inproc://{uuid.uuid4()}")
    except zmq.ZMQError as error:
        socket.close()
        raise OSError(f"cannot open a socket: {error}") from None
    try:
        attach(socket, address, bind=bind)
    except OSError:
        monitor.close()
        raise
    return monitor


def _is_connection(event: bytes) -> bool:
    """Whether a monitor's event says that a connection was made, and not that it broke."""
    return event[:2] != _DISCONNECTED


class Pings:
    """A second connection, which subscribes to nothing and carries only ZMQ's own pings.

    Where an engine has no replay endpoint, only pings tell an idle publisher from one that is
    frozen or cut off. On the live connection, a ping would wait behind unread batches, and its
    time-out would then break a connection that had lost nothing.

    Args:
        socket: a new SUB socket.
        address: the publisher's endpoint.
        timeout: the subscriber's timeout, in seconds.
    """

    def __init__(self, socket: Socket, address: str, timeout: float) -> None:
        interval_ms = max(1, int(1000 * timeout / 5))
        socket.set(zmq.HEARTBEAT_IVL, interval_ms)
        socket.set(zmq.HEARTBEAT_TIMEOUT, interval_ms)
        self.socket = socket
        self.monitor = _attach_with_monitor(socket, address, bind=False)
        self._are_answered = False

    def were_answered(self) -> bool:
        """Whether the publisher has answered at any time since the last call."""
        answered = self._are_answered
        for event, _address in receive(self.monitor, _MOST_EVENTS, sys.maxsize):
            self._are_answered = _is_connection(event)
            if self._are_answered:
                answered = True
        return answered


MAX_STREAMS = 1024
_MAX_TOPIC_BYTES = 1024
# A link reads at most this much in one turn, so that a busy link cannot hold up the others.
_TURN_MESSAGES = 64
_TURN_BYTES = 4 << 20
_OPTIONS = {
    zmq.MAXMSGSIZE: MAX_PAYLOAD_BYTES,
    # A host that vanishes sends no FIN.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 5,
    zmq.TCP_KEEPALIVE_INTVL: 5,
    zmq.TCP_KEEPALIVE_CNT: 3,
}


class EndpointLink:
    """One live endpoint, with its replay and snapshot endpoints if it has them.

    Args:
        name: the source as the user gave it. Updates carry this name.
        source: the endpoints.
        shared: what the subscriber's links have in common.
        now: the time, from a monotonic clock.
        stream: the stream on the endpoint, if discovery has named it.
        on_break: is called when the live connection breaks.
    """

    def __init__(
        self,
        name: str,
        source: Source,
        shared: SharedState,
        now: float,
        stream: StreamId | None = None,
        on_break: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = name
        self.connected = False
        self.is_doubted = False  # the endpoint may now belong to another server
        self._shared = shared
        self._on_break = on_break
        self._pumped_at = now
        # The last time at which the live socket had nothing left to read. The first value is from
        # after this link's last turn, and the second from before that turn.
        self._drained_at = now
        self._drained_before_turn_at = now
        self._reported: set[str] = set()  # the kinds of trouble, each of which is reported once
        self._request_socket: Socket | None = None  # for replays and snapshots
        self._request: RepairRequest | None = None  # the last request that was sent
        # The endpoint of `_request_socket`, if no more replies can come on that socket.
        self._reusable_endpoint: str | None = None
        self._opened_at = now
        self._is_joining = now <= shared.joining_until
        self._has_connected = False
        self._pings: Pings | None = None
        self._open(source)
        # A replay or snapshot endpoint serves one engine, so such a link has a sole tracker. Any
        # other link may be shared by many engines, and each rank and topic gets a tracker.
        self._sole_tracker: Tracker | None = None
        self._trackers: dict[tuple[int, str], Tracker] = {}
        if stream is not None or source.replay or source.snapshot:
            self._sole_tracker = self._new_tracker(now, stream)
            self._trackers[0, ""] = self._sole_tracker

    def streams(self) -> list[StreamId]:
        """The streams that are known to be on this link."""
        return [tracker.stream for tracker in self._trackers.values() if tracker.stream]

    def gone_streams(self, now: float) -> list[StreamId]:
        """The streams whose engines are gone, and not merely idle."""
        return [
            tracker.stream
            for tracker in self._trackers.values()
            if tracker.stream and tracker.engine_is_gone(now)
        ]

    def is_gone(self, now: float) -> bool:
        """Whether no engine is at the other end."""
        return not self.connected or bool(self.gone_streams(now))

    def current_as_of(self, has_taken_all: bool) -> float:
        """The time up to which the consumer has taken every message of this link.

        Args:
            has_taken_all: whether the consumer has taken what the last turn read.
        """
        turn_at = self._shared.agenda.turn_at
        if self._pumped_at < turn_at:  # the agenda's last turn found nothing for this link
            return turn_at
        return self._drained_at if has_taken_all else self._drained_before_turn_at

    def move(self, source: Source, now: float) -> None:
        """Continue the same stream at other endpoints."""
        self.close()
        self._open(source)
        self._opened_at = now
        self.connected = False
        self._reported.clear()
        for tracker in self._trackers.values():
            tracker.has_replay = source.replay is not None
            tracker.has_snapshot = self._snapshot_endpoint is not None
            tracker.request = None
            tracker.disconnected(now)

    def leave(self, reason: str) -> None:
        """Close the link, and say that each of its streams has left."""
        self.close()
        for tracker in self._trackers.values():
            tracker.leave(reason)

    def close(self) -> None:
        """Close the sockets."""
        agenda = self._shared.agenda
        agenda.remove(self)
        self._close_request_socket()
        if self._live.closed:
            return
        self._live.disable_monitor()
        agenda.close_socket(self._monitor)
        agenda.close_socket(self._live)
        if self._pings is not None:
            self._pings.socket.disable_monitor()
            agenda.close_socket(self._pings.monitor)
            self._pings.socket.close()
            self._pings = None
        self._shared.links[self._identity].remove(self)
        if not self._shared.links[self._identity]:
            del self._shared.links[self._identity]

    def pump(self, signalled: Container[Socket] | None, now: float) -> None:
        """Take one turn's worth of what has arrived, and send what the tracker asks for."""
        if self._request_socket is not None and (
            signalled is None or self._request_socket in signalled
        ):
            self._on_replies(self._receive(self._request_socket), now)
        arrived: list[list[bytes]] = []
        if signalled is None or self._live in signalled:
            arrived = self._receive(self._live)
        self._note_backlog(_fills_a_turn(arrived), now)
        # The monitor is read after the messages are received, and before they are handled. If a
        # message came over a new connection, the end of the old connection is then known first.
        if arrived or signalled is None or self._monitor in signalled:
            self._read_monitor(now, has_unread=bool(arrived))
        for message in arrived:
            self._on_live(message, now)
        due_at = math.inf
        answers = self._answers_pings()
        for tracker in self._trackers.values():
            if answers:
                tracker.answered(now)
            tracker.tick(now)
            due_at = min(due_at, tracker.next_tick_at())
        if not self.connected:
            if now - self._opened_at > self._shared.timeout:
                self._on_no_connection(now)
            due_at = min(due_at, self._opened_at + self._shared.timeout)
        if self._sole_tracker is not None and self._sole_tracker.request is not self._request:
            self._send(self._sole_tracker.request)
        self._shared.agenda.run_by(self, due_at)

    def _answers_pings(self) -> bool:
        if self._snapshot_endpoint is not None:
            return False  # replies to requests show that the engine is alive
        if self._pings is None:
            # An engine that connects to us cannot be pinged. TCP's keepalive watches it.
            return self.connected
        were_answered = self._pings.were_answered()
        return were_answered and self.connected

    def _receive(self, socket: Socket) -> list[list[bytes]]:
        messages = receive(socket, _TURN_MESSAGES, _TURN_BYTES)
        if messages and _fills_a_turn(messages):
            self._shared.agenda.run_next_turn(self)
        return messages

    def _note_backlog(self, has_backlog: bool, now: float) -> None:
        if self._drained_at == self._pumped_at:
            # The link's last turn emptied the socket, and no turn since then found a message.
            self._drained_at = max(self._drained_at, self._shared.agenda.previous_turn_at)
        self._drained_before_turn_at = self._drained_at
        self._pumped_at = now
        if not has_backlog:
            self._drained_at = now

    def _new_tracker(self, now: float, stream: StreamId | None = None) -> Tracker:
        return Tracker(
            self.name,
            self._shared.emit,
            now,
            timeout=self._shared.timeout,
            has_replay=self.source.replay is not None,
            has_snapshot=self._snapshot_endpoint is not None,
            stream=stream,
            positions=self._shared.positions,
            is_joining=self._is_joining,
        )

    @property
    def _snapshot_endpoint(self) -> str | None:
        # vLLM's discovery has no field for a snapshot endpoint, so the plugin also serves
        # snapshots on the replay socket.
        return self.source.snapshot or self.source.replay

    def _new_socket(self, kind: int, endpoint: str) -> Socket:
        # An inproc publisher can be reached only from its own context, which is the global one.
        in_process = endpoint.startswith("inproc://")
        context = zmq.Context.instance() if in_process else self._shared.context
        return new_socket(context, kind, _OPTIONS)

    @property
    def _longest_reconnect_ms(self) -> int:
        # By default, ZMQ would try each server that is down ten times a second.
        return int(1000 * min(self._shared.timeout / 5, 1))

    def _dealer(self, endpoint: str) -> Socket:
        dealer = self._new_socket(zmq.DEALER, endpoint)
        dealer.set(zmq.RECONNECT_IVL_MAX, self._longest_reconnect_ms)
        return attach(dealer, endpoint, bind=False)

    def _open(self, source: Source) -> None:
        for endpoint in filter(None, (source.replay, source.snapshot)):
            self._dealer(endpoint).close()  # raises now if the endpoint is bad
        # Topics are filtered here and not by ZMQ, so that a wrong topic can be reported.
        live = self._new_socket(zmq.SUB, source.address)
        live.subscribe(b"")
        if source.replay or source.snapshot:  # then reconnecting late loses nothing
            live.set(zmq.RECONNECT_IVL_MAX, self._longest_reconnect_ms)
        monitor = _attach_with_monitor(live, source.address, bind=source.bind)
        self._live = live
        self._monitor = monitor
        self.source = source
        self.connected = source.address.startswith("inproc://")  # no monitor event will say so
        self._identity = identity(source.address)
        self._shared.links.setdefault(self._identity, []).append(self)
        self._shared.agenda.add(self)
        self._shared.agenda.watch(self._live, self)
        self._shared.agenda.watch(monitor, self)
        if not (self._snapshot_endpoint or source.bind or self.connected):
            self._start_pings()

    def _start_pings(self) -> None:
        try:
            socket = self._new_socket(zmq.SUB, self.source.address)
            socket.set(zmq.RECONNECT_IVL_MAX, self._longest_reconnect_ms)
            self._pings = Pings(socket, self.source.address, self._shared.timeout)
        except OSError:
            self.close()
            raise
        self._shared.agenda.watch(self._pings.monitor, self)

    # The live socket

    def _read_monitor(self, now: float, *, has_unread: bool) -> None:
        for event, _address in self._receive(self._monitor):
            self.connected = _is_connection(event)
            self._opened_at = now
            if self.connected:
                self._on_connection(now)
            else:
                self._on_break()
                for tracker in self._trackers.values():
                    tracker.disconnected(now, has_unread=has_unread)

    def _on_connection(self, now: float) -> None:
        if "connection" in self._reported:
            self._reported.remove("connection")
            if not self._has_connected:  # the engine started after us, so a missed batch is a loss
                self._is_joining = False
                for tracker in self._trackers.values():
                    tracker.is_joining = False
            if not self._trackers:  # no `Synced` will come to say that the trouble is over
                self._shared.settle(self.name, "it is up")
        self._has_connected = True

    def _on_no_connection(self, now: float) -> None:
        address = self.source.address
        self._opened_at = now
        if self.source.bind:
            if not self.streams():
                self._report(
                    "connection",
                    f"no engine has connected to {address}. Are KV cache events on? "
                    "If the engine's endpoint has a * it binds, and this side must not",
                )
            return
        self._report(
            "connection",
            f"nothing listens at {address}. Is the engine up, with KV cache events on? "
            "If its endpoint has no * it connects, and this side must bind",
        )
        # ZMQ does not reconnect after a protocol error, such as an oversized message.
        with contextlib.suppress(zmq.ZMQError):
            self._live.disconnect(address)
        self._live.connect(address)
        self._shared.agenda.run_next_turn(self)

    def _on_live(self, parts: list[bytes], now: float) -> None:
        seq = unpack_seq(parts[1]) if len(parts) == 3 else None
        if seq is None or seq < 0 or len(parts[0]) > _MAX_TOPIC_BYTES:
            return self._discard("stray", "a message is not (topic, sequence number, payload)")
        topic = parts[0].decode(errors="backslashreplace")
        message = self._decode(seq, parts[2], topic, now, replayed=False)
        if message is None:
            return
        tracker = self._tracker_for(message, now)
        if tracker is not None:
            tracker.live(message, now)

    def _tracker_for(self, message: Message, now: float) -> Tracker | None:
        rank = message.batch.data_parallel_rank
        sole = self._sole_tracker
        if sole is not None:
            if sole.stream is None or rank in (None, sole.stream.rank):
                return sole
            self._discard("stray", f"batches of rank {rank} arrive among those of {sole.stream}")
            return None
        key = rank or 0, message.topic
        if key not in self._trackers:
            if len(self._trackers) >= MAX_STREAMS:
                self._discard("too many streams", f"over {MAX_STREAMS} streams share the endpoint")
                return None
            self._trackers[key] = self._new_tracker(now)
        return self._trackers[key]

    def _decode(
        self, seq: int, payload: bytes, topic: str, now: float, *, replayed: bool
    ) -> Message | None:
        """The message, or None if it has another topic or cannot be decoded."""
        wanted = self.source.topic
        if not topic.startswith(wanted):
            self._discard("other topic", f"wrong topic? {topic!r} is not {wanted!r}")
            return None
        checksum = zlib.crc32(payload)
        try:
            batch = self._decode_batch(payload, self._shared.decode)
            return Message(seq, batch, checksum, len(payload), topic)
        except DecodeError as error:
            self._discard("undecodable", f"a batch cannot be decoded: {error}")
            for (_, tracker_topic), tracker in self._trackers.items():
                if tracker is self._sole_tracker or tracker_topic == topic:
                    tracker.unreadable(seq, checksum, str(error), now, replayed=replayed)
            return None

    def _decode_batch(self, payload: bytes, decode: Decode) -> KVEventBatch:
        batch = decode(payload)
        for name in batch.unknown_events:
            if name.startswith(UNREADABLE):
                self._discard("unreadable event", f"an event is {name}")
        return batch

    # The replay and snapshot sockets

    def _send(self, request: RepairRequest | None) -> None:
        is_snapshot = request is not None and request.start is None
        endpoint = self._snapshot_endpoint if is_snapshot else self.source.replay
        # Replies carry no request id, so never reuse a socket on which replies may still come.
        if endpoint != self._reusable_endpoint:
            self._close_request_socket()
        self._request = request
        if request is None or endpoint is None:
            return
        self._reusable_endpoint = None
        body = SNAPSHOT_REQUEST if request.start is None else pack_seq(request.start)
        try:
            if self._request_socket is None:
                self._request_socket = self._dealer(endpoint)
                self._shared.agenda.watch(self._request_socket, self)
            self._shared.agenda.run_next_turn(self)
            self._request_socket.send_multipart((b"", body), zmq.DONTWAIT)
        except (OSError, zmq.Again) as error:  # the request will time out
            self._report("request", f"cannot ask {endpoint}: {error}")

    def _close_request_socket(self) -> None:
        if self._request_socket is not None:
            self._shared.agenda.close_socket(self._request_socket)
        self._request_socket = None
        self._request = None
        self._reusable_endpoint = None

    def _on_replies(self, replies: list[list[bytes]], now: float) -> None:
        tracker = self._sole_tracker
        request = self._request
        for _delimiter, *parts in replies:
            if tracker is None or request is None or tracker.request is not request:
                return
            if request.start is None:
                self._on_snapshot(tracker, parts, now)
            else:
                self._on_replayed(tracker, parts, now)

    def _on_replayed(self, tracker: Tracker, parts: list[bytes], now: float) -> None:
        # Before vLLM 0.26, and in SGLang, a reply has no topic frame.
        seq = unpack_seq(parts[-2]) if len(parts) in (2, 3) else None
        if seq is None or seq < -1:
            return self._discard("stray", "a replay reply has the wrong frames")
        if seq == -1:  # the end marker
            self._reusable_endpoint = self.source.replay
            return tracker.replay_ended(now)
        topic = self.source.topic
        if len(parts) == 3:
            topic = parts[0].decode(errors="backslashreplace")
        message = self._decode(seq, parts[-1], topic, now, replayed=True)
        if message is not None and self._tracker_for(message, now) is tracker:
            tracker.replayed(message, now)

    def _on_snapshot(self, tracker: Tracker, parts: list[bytes], now: float) -> None:
        seq = unpack_seq(parts[0]) if len(parts) >= 2 else None
        if seq is None or seq < -1 or len(parts[1]) != PUBLISHER_ID_BYTES:
            return tracker.snapshot_refused(now)
        try:
            decode = self._shared.decode_snapshot
            batches = [self._decode_batch(payload, decode) for payload in parts[2:]]
        except DecodeError as error:
            self._discard("undecodable", f"a snapshot cannot be decoded: {error}")
            return tracker.snapshot_refused(now)
        tracker.snapshot(seq, parts[1], batches, now)

    def _discard(self, kind: str, reason: str) -> None:
        self._shared.discarded[kind] += 1
        self._report(kind, reason)

    def _report(self, kind: str, reason: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            self._shared.report(self.name, reason)


def _fills_a_turn(messages: list[list[bytes]]) -> bool:
    """Whether `_receive` stopped at a limit, so that more may be waiting."""
    if len(messages) >= _TURN_MESSAGES:
        return True
    return sum([len(parts[-1]) for parts in messages]) >= _TURN_BYTES
