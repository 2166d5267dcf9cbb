"""Real publishers on loopback, and a proxy that loses their messages."""

import dataclasses
import threading
import time

import zmq
from vllm.config import KVEventsConfig
from vllm.distributed import kv_events

from vllm_kvevents import CacheMirror, Health
from vllm_kvevents._engine.snapshots import with_snapshots
from vllm_kvevents._sandbox.server import free_port
from vllm_kvevents.updates import Batch


def loopback():
    return f"tcp://127.0.0.1:{free_port()}"


class Publisher:
    """vLLM's own publisher, with or without our snapshots. Each batch stores one hash."""

    def __init__(self, live, *, replay=True, snapshots=False, rank=0, **config):
        self.live = live
        self.replay = loopback() if replay else None
        self.snapshot = loopback() if snapshots else None
        self._rank = rank
        self._config = KVEventsConfig(True, endpoint=live, replay_endpoint=self.replay, **config)
        self.start()

    def start(self):
        self.held = set()
        config = self._config
        if self.snapshot and self.replay:  # it is made anew, and inproc:// never reconnects
            config = dataclasses.replace(config, endpoint=f"inproc://first{id(self)}")
        publisher = kv_events.EventPublisherFactory.create(config, self._rank)
        if self.snapshot:
            publisher = with_snapshots(publisher, self._config, self._rank, self.snapshot)
        self._publisher = publisher

    def store(self, hashes, tokens=4):
        for block_hash in hashes:
            self.held.add(block_hash)
            event = kv_events.BlockStored(
                [block_hash], None, [7] * tokens, tokens, None, "GPU", None
            )
            self.publish(event)

    def publish(self, *events, wait=True):
        self._publisher.publish(kv_events.KVEventBatch(time.time(), list(events)))
        if wait and object not in map(type, events):
            self._publisher._event_queue.join()

    def answer_waiting_replays(self):
        """Returns once the publisher has answered a replay request that was sent earlier."""
        if self.replay is None:
            return
        with zmq.Context.instance().socket(zmq.DEALER) as socket:
            socket.rcvtimeo, socket.linger = 20_000, 0
            socket.connect(self.replay)
            # The publisher takes its clients in turn, so at most our first request jumps the queue.
            for _ in range(2):
                socket.send_multipart([b"", (1 << 40).to_bytes(8, "big")])
                socket.recv_multipart()  # a start in the future gets only the end marker

    def stop(self):
        self._publisher.shutdown()
        time.sleep(0.2)  # ZMQ lets go of the ports in the background

    def restart(self):
        self.stop()
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._publisher.shutdown()


class Proxy:
    """Forwards live messages while `open`. Behind it, a restart breaks no connection."""

    def __init__(self):
        context = zmq.Context.instance()
        self._in, self._out = context.socket(zmq.XSUB), context.socket(zmq.XPUB)
        self.upstream, self.downstream = f"inproc://proxy{id(self)}", loopback()
        self._in.rcvhwm = 0
        self._in.connect(self.upstream)
        self._in.send(b"\x01")
        self._out.sndhwm = 20
        self._out.bind(self.downstream)
        self.subscribed = threading.Event()
        self._lock = threading.Lock()
        self._open = self._running = True
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def set_open(self, is_open):
        with self._lock:
            self._forward()
            self._open = is_open

    def inject(self, *parts):
        with self._lock:
            self._forward()
            self._out.send_multipart(parts)

    def reconnect(self):
        """After a restart: inproc does not do this by itself."""
        with self._lock:
            self._in.close(0)
            self._in = zmq.Context.instance().socket(zmq.XSUB)
            self._in.connect(self.upstream)
            self._in.send(b"\x01")
        time.sleep(0.05)

    def _forward(self):
        while self._in.poll(0):
            parts = self._in.recv_multipart()
            if self._open:
                self._out.send_multipart(parts)
        if self._out.poll(0) and self._out.recv() == b"\x01":
            self.subscribed.set()

    def _run(self):
        while self._running:
            with self._lock:
                self._forward()
            time.sleep(0.002)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._running = False
        self._thread.join()
        self._in.close(0)
        self._out.close(0)


class Follower:
    """A subscriber with a mirror, and a record of what it was told."""

    def __init__(self, subscriber):
        self.subscriber, self.mirror, self.updates = subscriber, CacheMirror(), []

    def until(self, condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, f"gave up. The last updates: {self.updates[-8:]}"
            self.take()

    def take(self):
        update = self.subscriber.receive(0.02)
        if update is not None:
            self.updates.append(update)
            self.mirror.apply(update)

    def settle(self, seconds=0.4):
        deadline = time.monotonic() + seconds
        self.until(lambda: time.monotonic() > deadline)

    def until_mirrors(self, hashes, health=Health.EXACT):
        def mirrored():
            return any(
                self.mirror.health(stream) is health
                and sum(self.mirror.blocks(stream).values()) == len(hashes)
                and self.mirror.longest_prefix(hashes)[stream] == len(hashes)
                for stream in self.mirror.streams()
            )

        self.until(mirrored)

    def of(self, kind):
        return [update for update in self.updates if isinstance(update, kind)]

    def delivered(self):
        return [update.batch.events[0].block_hashes[0] for update in self.of(Batch)]
