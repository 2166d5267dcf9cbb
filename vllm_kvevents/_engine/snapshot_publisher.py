"""The engine's publisher when `snapshot_endpoint` is set. Otherwise vLLM's own runs untouched."""

import contextlib
import dataclasses
import queue
import threading
from typing import Any

import zmq
from vllm.distributed.kv_events import EventBatch, EventPublisher
from vllm.utils.network_utils import get_ip, get_tcp_uri

from .._publish.publisher import (
    HEARTBEAT_SECONDS,
    Publisher,
    StreamOptions,
    open_router,
    open_socket,
)
from .._publish.snapshot_process import SnapshotProcess
from .._wire import frames
from .._wire.sockets import Socket
from .settings import MAX_PORT, StartupError, logger

_ANY_PORT = "tcp://*:0"
_SHUTDOWN_SECONDS = 2


def serve_snapshots(scheduler: Any, snapshot_endpoint: str) -> None:
    """Replace the scheduler's publisher, which has sent nothing yet."""
    config = scheduler.kv_events_config
    scheduler.kv_event_publisher.shutdown()
    rank = scheduler.parallel_config.data_parallel_index
    try:
        scheduler.kv_event_publisher = SnapshotPublisher(config, snapshot_endpoint, rank)
    except OSError as error:
        raise StartupError(
            f"kvevents {error}. Rank n adds n to each port, so leave room between the ports."
        ) from None


class SnapshotPublisher(EventPublisher):
    """Sends and replays batches on threads, as vLLM does. A process keeps the snapshots.

    Args:
        config: vLLM's `KVEventsConfig`.
        snapshot_endpoint: rank 0's endpoint for snapshot requests.
        rank: the engine's data-parallel rank.

    Raises:
        OSError: an endpoint cannot be used, or the process cannot be started.
    """

    def __init__(self, config: Any, snapshot_endpoint: str, rank: int) -> None:
        super().__init__(rank)
        served = [*filter(None, [config.replay_endpoint]), snapshot_endpoint]
        with contextlib.ExitStack() as on_failure:
            address = _address(config.endpoint, rank)
            bind = frames.publisher_binds(config.endpoint)
            live = on_failure.enter_context(
                open_socket(zmq.PUB, address, bind=bind, hwm=config.hwm)
            )
            routers = [
                on_failure.enter_context(open_router(_address(each, rank), config.buffer_steps))
                for each in served
            ]
            self._snapshots = SnapshotProcess()
            on_failure.pop_all()
        # Discovery has no field for snapshots. So the replay socket serves them as well, and
        # the snapshot socket stands in if there is no replay socket.
        self._config = dataclasses.replace(
            config,
            endpoint=_advertised(config.endpoint, rank, live),
            replay_endpoint=_advertised(served[0], rank, routers[0]),
        )
        options = StreamOptions(rank, config.topic, config.buffer_steps)
        self._publisher = Publisher(live, routers, options, self._snapshots.capture)
        self._event_queue: queue.Queue[EventBatch | None] = queue.Queue(config.max_queue_size)
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="kvevents-publisher", daemon=True)
        self._thread.start()

    def get_publisher_config(self) -> Any:
        """The endpoints as `/kv_event_sources` should give them."""
        return self._config

    def publish(self, events: EventBatch) -> None:
        """Queue a batch for the sending thread."""
        if self._closed:
            raise RuntimeError("Publisher is closed")
        self._event_queue.put(events)

    def shutdown(self) -> None:
        """Send what is queued, close the sockets and end the snapshot process."""
        if not self._closed:
            self._closed = True
            self._event_queue.put(None)
            self._snapshots.close()
            self._thread.join(_SHUTDOWN_SECONDS)

    def _run(self) -> None:
        # This thread must outlive any error, or the queue would fill and block the scheduler.
        while True:
            wait = HEARTBEAT_SECONDS
            with contextlib.suppress(zmq.ZMQError):
                wait = self._publisher.heartbeat()
            try:
                batch = self._event_queue.get(timeout=wait)
            except queue.Empty:
                continue
            if batch is None:
                self._publisher.close()
                return
            self._send(batch)
            self._event_queue.task_done()

    def _send(self, batch: EventBatch) -> None:
        with self._publisher.lock:
            try:
                self._snapshots.feed(self._publisher.send(batch.ts, batch.events))
            except Exception:
                logger.exception("kvevents dropped a batch that it could not send.")
                self._publisher.skip()
                self._snapshots.give_up("a batch was dropped")


def _address(endpoint: str, rank: int) -> str:
    """As in vLLM, tcp://*:0 means a free port on this node's address."""
    if endpoint == _ANY_PORT:
        return get_tcp_uri(get_ip(), 0)
    address = frames.for_rank(endpoint, rank)
    port = address.rpartition(":")[2]
    if address.startswith("tcp://") and port.isdecimal() and int(port) > MAX_PORT:
        raise OSError(f"cannot use {address}: its port is above {MAX_PORT}")
    return address


def _advertised(endpoint: str, rank: int, socket: Socket) -> str:
    if endpoint.startswith("tcp://") and endpoint.endswith(":0"):
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)
    return frames.for_rank(endpoint, rank)
