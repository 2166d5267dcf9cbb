"""The engine's publisher when `snapshot_endpoint` is set. Otherwise vLLM's own runs untouched."""

import dataclasses
import queue
import threading
from typing import Any

import zmq
from msgspec import Raw, msgpack
from vllm.distributed.kv_events import EventBatch, EventPublisher
from vllm.utils.network_utils import get_ip, get_tcp_uri

from .._publish.publisher import Publisher, open_router, open_socket
from .._publish.snapshot_store import Ledger
from .._wire import frames
from .._wire.sockets import Socket
from .settings import StartupError, logger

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
    def __init__(self, config: Any, snapshot_endpoint: str, rank: int) -> None:
        super().__init__(rank)
        endpoints = [config.endpoint, *filter(None, [config.replay_endpoint]), snapshot_endpoint]
        bind = frames.publisher_binds(config.endpoint)
        live = open_socket(zmq.PUB, _address(config.endpoint, rank), bind=bind, hwm=config.hwm)
        sockets = [live]
        try:
            for endpoint in endpoints[1:]:
                sockets.append(open_router(_address(endpoint, rank), config.buffer_steps))
        except OSError:
            for socket in sockets:
                socket.close()
            raise
        # Discovery has no field for snapshots. So the replay socket serves them as well, and
        # the snapshot socket stands in if there is no replay socket.
        self._config = dataclasses.replace(
            config,
            endpoint=_advertised(endpoints[0], rank, live),
            replay_endpoint=_advertised(endpoints[1], rank, sockets[1]),
        )
        self._publisher = Publisher(
            live,
            sockets[1:],
            rank=rank,
            topic=config.topic,
            buffer_steps=config.buffer_steps,
            ledger=Ledger(),
        )
        self._event_queue: queue.Queue[EventBatch | None] = queue.Queue(config.max_queue_size)
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="kvevents-publisher", daemon=True)
        self._thread.start()

    def get_publisher_config(self) -> Any:
        return self._config

    def publish(self, events: EventBatch) -> None:
        if self._closed:
            raise RuntimeError("Publisher is closed")
        self._event_queue.put(events)

    def shutdown(self) -> None:
        if not self._closed:
            self._closed = True
            self._event_queue.put(None)
            self._thread.join(_SHUTDOWN_SECONDS)

    def _run(self) -> None:
        publisher = self._publisher
        while True:
            try:
                batch = self._event_queue.get(timeout=publisher.heartbeat())
            except queue.Empty:
                continue
            if batch is None:
                return publisher.close()
            with publisher.lock:
                try:
                    encoded = [Raw(msgpack.encode(event)) for event in batch.events]
                    if publisher.ledger is not None:
                        publisher.ledger.record(batch.events, encoded)
                    publisher.send(batch.ts, encoded)
                except Exception:
                    # The hole in the sequence tells subscribers. No later snapshot is exact.
                    logger.exception("kvevents dropped a batch, and serves no more snapshots.")
                    publisher.next_seq += 1
                    publisher.ledger = None
            self._event_queue.task_done()


def _address(endpoint: str, rank: int) -> str:
    """As in vLLM, tcp://*:0 means a free port on this node's address."""
    return get_tcp_uri(get_ip(), 0) if endpoint == _ANY_PORT else frames.for_rank(endpoint, rank)


def _advertised(endpoint: str, rank: int, socket: Socket) -> str:
    if endpoint.startswith("tcp://") and endpoint.endswith(":0"):
        return socket.getsockopt_string(zmq.LAST_ENDPOINT)
    return frames.for_rank(endpoint, rank)
