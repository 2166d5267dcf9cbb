"""Adds snapshots to vLLM's own publisher, which still numbers and sends every batch."""

import contextlib
import dataclasses
import itertools
import threading
import time
from collections.abc import Sequence
from typing import Any

import zmq
from vllm.distributed.kv_events import EventPublisherFactory, KVEventBatch
from vllm.utils.network_utils import get_ip, get_tcp_uri

from .._publish.served_stream import (
    HEARTBEAT_SECONDS,
    REBIND_SECONDS,
    ServedStream,
    StreamOptions,
    open_request_socket,
)
from .._publish.snapshot_process import SnapshotProcess
from .._wire import Socket, for_rank
from .hooks import MismatchError, require
from .settings import MAX_PORT, log_no_snapshots

_ANY_PORT = "tcp://*:0"
_BATCH_FIELDS = ("ts", "events", "data_parallel_rank")


class _IdentifiedBatch(KVEventBatch):
    publisher_id: bytes | None = None


def with_snapshots(publisher: Any, config: Any, rank: int, snapshot_endpoint: str) -> Any:
    """Return a vLLM publisher that serves snapshots. On failure, log why and return a stock one.

    Args:
        publisher: vLLM's publisher, which has sent nothing yet. This call may shut it down.
        config: the `KVEventsConfig` that `publisher` was made from.
        rank: the engine's data-parallel rank.
        snapshot_endpoint: rank 0's endpoint for snapshot requests.
    """
    is_shut_down = False
    try:
        _check(publisher, config)
        with contextlib.ExitStack() as on_failure:
            request_sockets = [on_failure.enter_context(_open(snapshot_endpoint, config, rank))]
            process = SnapshotProcess()
            on_failure.callback(process.close)
            if config.replay_endpoint is not None:
                # Discovery has no field for snapshots, so the replay socket has to serve them.
                # Take that socket over, with a new publisher that has no replay endpoint.
                is_shut_down = True
                publisher.shutdown()
                replay = on_failure.enter_context(_open(config.replay_endpoint, config, rank))
                request_sockets.insert(0, replay)
                publisher = _create(dataclasses.replace(config, replay_endpoint=None), rank)
                on_failure.callback(publisher.shutdown)
            address = _advertised(
                config.replay_endpoint or snapshot_endpoint, rank, request_sockets[0]
            )
            resolved = dataclasses.replace(
                publisher.get_publisher_config(), replay_endpoint=address
            )
            options = StreamOptions(rank, config.topic, config.buffer_steps)
            on_failure.pop_all()
    except Exception as error:
        log_no_snapshots(error)
        return _create(config, rank) if is_shut_down else publisher
    _EngineStream(request_sockets, options, process).wrap(publisher, resolved)
    return publisher


class _EngineStream(ServedStream):
    """Replaces the replay buffer of vLLM's publisher, and so sees each batch that is sent."""

    def __init__(
        self, request_sockets: Sequence[Socket], options: StreamOptions, process: SnapshotProcess
    ) -> None:
        self._process = process
        self._batch_numbers = itertools.count(1)
        self._num_published = 0
        self._sent_at = time.monotonic()
        self._closing = threading.Event()
        super().__init__(request_sockets, options, process.capture)

    def wrap(self, publisher: Any, config: Any) -> None:
        """Make the publisher put its id in each batch, send heartbeats and advertise `config`."""
        self._publish = publisher.publish
        self._shutdown = publisher.shutdown
        publisher.publish = self.publish
        publisher.shutdown = self.shutdown
        publisher.get_publisher_config = lambda: config
        publisher._buffer = self
        self._heartbeat_thread = threading.Thread(
            target=self._send_heartbeats, name="kvevents-heartbeat", daemon=True
        )
        self._heartbeat_thread.start()
        self.start()

    def publish(self, events: KVEventBatch, *args: Any, **kwargs: Any) -> None:
        batch = _IdentifiedBatch(events.ts, events.events, events.data_parallel_rank, self.id)
        self._num_published = next(self._batch_numbers)
        self._publish(batch, *args, **kwargs)

    def shutdown(self, *args: Any, **kwargs: Any) -> None:
        self._closing.set()
        self._heartbeat_thread.join(HEARTBEAT_SECONDS)
        self._shutdown(*args, **kwargs)
        self._process.close()
        self.close()

    def append(self, sent: tuple[int, bytes]) -> None:
        """Keep a sent batch. This must not raise, or vLLM's publisher thread would pause."""
        try:
            seq, payload = sent
            with self.lock:
                if seq != self.next_seq:
                    self._process.give_up("a batch could not be sent")
                self.keep(seq, payload)
                self._process.feed(payload)
        except Exception as error:
            self._process.give_up(repr(error))
        self._sent_at = time.monotonic()

    def replay(self, start: int) -> list[tuple[int, bytes]]:
        self._catch_up()
        return super().replay(start)

    def snapshot(self) -> tuple[int, bytes, list[bytes]]:
        self._catch_up()
        return super().snapshot()

    def _catch_up(self) -> None:
        """Wait until `append` has every published batch. A client may have seen one live."""
        num_published = self._num_published
        deadline = time.monotonic() + 2 * HEARTBEAT_SECONDS
        while self.next_seq < num_published and time.monotonic() < deadline:
            time.sleep(0.001)

    def _send_heartbeats(self) -> None:
        wait = HEARTBEAT_SECONDS
        while not self._closing.wait(wait):
            wait = self._sent_at + HEARTBEAT_SECONDS - time.monotonic()
            if wait <= 0:
                self.publish(KVEventBatch(time.time(), []))
                wait = HEARTBEAT_SECONDS


def _check(publisher: Any, config: Any) -> None:
    if config.publisher != "zmq":
        raise MismatchError('they need the "zmq" publisher')
    require(publisher, "_buffer", "get_publisher_config", "publish", "shutdown")
    if KVEventBatch.__struct_fields__ != _BATCH_FIELDS:
        raise MismatchError("this vLLM's batches have other fields than the protocol's")


def _create(config: Any, rank: int) -> Any:
    """Make a new vLLM publisher. Retry while the previous publisher still holds the addresses."""
    deadline = time.monotonic() + REBIND_SECONDS
    while True:
        try:
            return EventPublisherFactory.create(config, rank)
        except zmq.ZMQError as error:
            if error.errno != zmq.EADDRINUSE or time.monotonic() >= deadline:
                raise
        time.sleep(0.05)


def _open(endpoint: str, config: Any, rank: int) -> Socket:
    """Bind a request socket. As in vLLM, tcp://*:0 means a free port on this node's address."""
    if endpoint == _ANY_PORT:
        return open_request_socket(get_tcp_uri(get_ip(), 0), config.buffer_steps)
    address = for_rank(endpoint, rank)
    port = address.rpartition(":")[2]
    if address.startswith("tcp://") and port.isdecimal() and int(port) > MAX_PORT:
        raise OSError(f"cannot use {address}: its port is above {MAX_PORT}")
    try:
        return open_request_socket(address, config.buffer_steps)
    except OSError as error:
        raise OSError(f"{error}. Rank n adds n to each port, so leave room between them") from None


def _advertised(endpoint: str, rank: int, socket: Socket) -> str:
    if endpoint.startswith("tcp://") and endpoint.endswith(":0"):
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)
    return for_rank(endpoint, rank)
