"""The frames, addresses and ZMQ sockets that publishers and subscribers share."""

import time
from collections.abc import Mapping
from typing import Any, TypeAlias

import zmq
import zmq.backend

END_OF_REPLAY = b"\xff" * 8
SNAPSHOT_REQUEST = b"snapshot"
SNAPSHOT_UNAVAILABLE = -2
PUBLISHER_ID_BYTES = 16


def pack_seq(seq: int) -> bytes:
    """The frame of a sequence number."""
    return seq.to_bytes(8, signed=True)


def unpack_seq(frame: bytes) -> int | None:
    """The sequence number in a frame, or None if the frame has the wrong length."""
    return int.from_bytes(frame, signed=True) if len(frame) == 8 else None


def for_rank(endpoint: str, rank: int) -> str:
    """A rank's endpoint. As in vLLM, rank n adds n to a port other than 0."""
    if rank == 0:
        return endpoint
    if not endpoint.startswith("tcp://"):
        return f"{endpoint}_dp{rank}"
    address, _, port = endpoint.rpartition(":")
    if not port.isdigit() or int(port) == 0:
        return endpoint
    return f"{address}:{int(port) + rank}"


Socket: TypeAlias = "zmq.Socket[bytes]"
Context: TypeAlias = "zmq.Context[Socket]"

# pyzmq's multipart helpers spend several times longer on checks and enums than on the message.
# So this module calls pyzmq's backend directly, with plain integers as flags.
_RCVMORE = zmq.RCVMORE
_POLLIN = int(zmq.POLLIN)
_DONTWAIT = int(zmq.DONTWAIT)
_SNDMORE = int(zmq.SNDMORE)
_send = zmq.backend.Socket.send
_recv: Any = zmq.backend.Socket.recv
_get: Any = zmq.backend.Socket.get


def new_socket(context: Context, kind: int, options: Mapping[Any, int | bytes]) -> Socket:
    """A socket with these options, which never lingers. Raises OSError with the cause."""
    try:
        socket = context.socket(kind)
    except zmq.ZMQError as error:
        raise OSError(f"cannot open a socket: {error}") from None
    socket.linger = 0
    for option, value in options.items():
        socket.set(option, value)
    return socket


def attach(socket: Socket, endpoint: str, *, bind: bool, patience: float = 0) -> Socket:
    """Bind or connect. On failure, close the socket and raise OSError with the cause.

    ZMQ closes sockets in the background, so an address can stay in use for a moment after its
    last owner has closed it. Such an address is tried again for up to `patience` seconds.
    """
    socket.ipv6 = "[" in endpoint
    deadline = time.monotonic() + patience
    while True:
        try:
            if bind:
                socket.bind(endpoint)
            else:
                socket.connect(endpoint)
            return socket
        except zmq.ZMQError as error:
            if error.errno != zmq.EADDRINUSE or time.monotonic() >= deadline:
                socket.close()
                cause = zmq.strerror(error.errno or 0)
                verb = "bind" if bind else "connect to"
                raise OSError(f"cannot {verb} {endpoint}: {cause}") from None
            time.sleep(0.05)


def send(socket: Socket, *parts: bytes) -> None:
    """Send one multipart message."""
    for part in parts[:-1]:
        _send(socket, part, _SNDMORE)
    _send(socket, parts[-1])


def send_shared(socket: Socket, *parts: bytes) -> None:
    """Like `send`, but the last part is not copied. The queues of slow peers then share it."""
    for part in parts[:-1]:
        _send(socket, part, _SNDMORE)
    _send(socket, parts[-1], 0, copy=False)


def receive(socket: Socket, max_messages: int, max_bytes: int) -> list[list[bytes]]:
    """The messages that are waiting, up to either limit."""
    messages: list[list[bytes]] = []
    watched = [(socket, _POLLIN)]
    while len(messages) < max_messages and max_bytes > 0 and zmq.zmq_poll(watched, 0):
        parts = [_recv(socket, _DONTWAIT)]
        while _get(socket, _RCVMORE):
            parts.append(_recv(socket))
        messages.append(parts)
        max_bytes -= len(parts[-1])
    return messages
