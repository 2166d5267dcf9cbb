"""Tells an idle publisher from one that is frozen or cut off, where no replay can be asked for."""

import sys
import uuid

import zmq

from .._wire.sockets import Socket, attach, receive

_CONNECTION_EVENTS = zmq.Event.HANDSHAKE_SUCCEEDED | zmq.Event.DISCONNECTED
_DISCONNECTED = zmq.Event.DISCONNECTED.to_bytes(2, sys.byteorder)
_MOST_EVENTS = 64


def monitored(socket: Socket, address: str, *, bind: bool) -> Socket:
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


def is_connection(event: bytes) -> bool:
    """Whether a monitor's event says that a connection was made, and not that it broke."""
    return event[:2] != _DISCONNECTED


class Pings:
    """A second connection, which subscribes to nothing and carries only ZMQ's own pings.

    On the live connection, a ping would wait behind unread batches, and its time-out would then
    break a connection that had lost nothing.

    Args:
        socket: a new SUB socket.
        address: the publisher's.
        timeout: the subscriber's, in seconds.
    """

    def __init__(self, socket: Socket, address: str, timeout: float) -> None:
        socket.set(zmq.HEARTBEAT_IVL, max(1, int(1000 * timeout / 5)))
        socket.set(zmq.HEARTBEAT_TIMEOUT, max(1, int(1000 * timeout / 5)))
        self.socket = socket
        self.monitor = monitored(socket, address, bind=False)
        self._are_answered = False

    def were_answered(self) -> bool:
        """Whether the publisher has answered at any time since the last call."""
        answered = self._are_answered
        for event, _address in receive(self.monitor, _MOST_EVENTS, sys.maxsize):
            self._are_answered = is_connection(event)
            answered |= self._are_answered
        return answered
