"""Up to a thousand stand-in servers in one process, for what depends on a fleet's size.

Each has discovery, a live socket with a heartbeat, and replay. Each batch stores one prompt and
evicts an old one.
"""

import contextlib
import heapq
import itertools
import json
import multiprocessing
import os
import random
import resource
import selectors
import socket
import time
from collections import deque
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, Self

import zmq
from msgspec import msgpack

BLOCK_SIZE = 16
PROMPT_BLOCKS = 16
_RESIDENT_PROMPTS = 50
_END_OF_REPLAY = [b"", b"\xff" * 8, b""]


class Addresses(NamedTuple):
    url: str
    live: str
    replay: str


def prompt_tokens(number: int) -> list[int]:
    return [number, *range(1000, 1000 + PROMPT_BLOCKS * BLOCK_SIZE - 1)]


def _hashes(number: int) -> list[int]:
    blocks = range(number * PROMPT_BLOCKS, (number + 1) * PROMPT_BLOCKS)
    return [(block * 0x9E3779B97F4A7C15) % 2**64 for block in blocks]


class _Server:
    def __init__(self, context: zmq.Context, host: str, with_id: bool) -> None:
        self.http = socket.create_server((host, 0))
        self.live = context.socket(zmq.PUB)
        self.replay = context.socket(zmq.ROUTER)
        self.replay.sndhwm = 0
        self.addresses = Addresses(
            f"http://{host}:{self.http.getsockname()[1]}",
            f"tcp://{host}:{self.live.bind_to_random_port(f'tcp://{host}')}",
            f"tcp://{host}:{self.replay.bind_to_random_port(f'tcp://{host}')}",
        )
        self.sent_at = time.monotonic() - random.random()
        self._id = [os.urandom(16)] if with_id else []
        self._seq = itertools.count()
        self._buffer: deque[tuple[int, bytes]] = deque(maxlen=10_000)
        self._resident: deque[int] = deque()

    def send(self, events: list[dict[str, Any]]) -> None:
        seq = next(self._seq)
        payload = msgpack.encode([time.time(), events, 0, *self._id])
        self._buffer.append((seq, payload))
        self.live.send_multipart([b"", seq.to_bytes(8), payload])
        self.sent_at = time.monotonic()

    def serve_prompt(self, number: int) -> None:
        events = []
        self._resident.append(number)
        if len(self._resident) > _RESIDENT_PROMPTS:
            evicted = _hashes(self._resident.popleft())[::-1]
            events.append(dict(type="BlockRemoved", block_hashes=evicted, medium="GPU"))
        store = dict(
            type="BlockStored",
            block_hashes=_hashes(number),
            parent_block_hash=None,
            token_ids=prompt_tokens(number),
            block_size=BLOCK_SIZE,
            lora_id=None,
            medium="GPU",
            origin="NEW",
            request_id=f"request-{number}",
        )
        self.send([*events, store])

    def answer_replays(self) -> None:
        while self.replay.poll(0):
            client, _, start = self.replay.recv_multipart()
            for seq, payload in self._buffer:
                if seq >= int.from_bytes(start):
                    self.replay.send_multipart([client, b"", b"", seq.to_bytes(8), payload])
            self.replay.send_multipart([client, b"", *_END_OF_REPLAY])

    def answer_discovery(self) -> None:
        rank = dict(endpoint=self.addresses.live, replay_endpoint=self.addresses.replay)
        with self.http.accept()[0] as client, contextlib.suppress(OSError):
            client.settimeout(1)
            client.recv(4096)
            client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps({0: rank}).encode())

    def close(self) -> None:
        self.http.close()
        self.live.close(0)
        self.replay.close(0)


class _Host:
    """Runs the servers, and the commands that come through a pipe."""

    def __init__(self, pipe: Connection, with_ids: bool, heartbeats: bool) -> None:
        self._has_heartbeats = heartbeats
        self._pipe = pipe
        self._with_ids = with_ids
        self._context = zmq.Context()
        self._context.max_sockets = 10_000
        self._selector = selectors.DefaultSelector()
        self._selector.register(pipe, selectors.EVENT_READ, self._take_command)
        self._servers: deque[_Server] = deque()
        self._heartbeats: list[tuple[float, int, _Server]] = []
        self._started = 0
        self._prompts = 0
        self._interval = 0.0
        self._next_prompt_at = float("inf")

    def run(self) -> None:
        while True:
            now = time.monotonic()
            while now >= self._next_prompt_at:
                self._servers[self._prompts % len(self._servers)].serve_prompt(self._prompts)
                self._prompts += 1
                self._next_prompt_at += self._interval
            while self._heartbeats and self._heartbeats[0][0] <= now:
                _, number, server = heapq.heappop(self._heartbeats)
                if not server.live.closed:
                    if now >= server.sent_at + 1:
                        server.send([])
                    heapq.heappush(self._heartbeats, (server.sent_at + 1, number, server))
            due_at = min(self._next_prompt_at, now + 1, *[at for at, _, _ in self._heartbeats[:1]])
            for key, _ in self._selector.select(due_at - time.monotonic()):
                key.data()
                if key.fileobj is self._pipe:
                    break  # the other keys may be of servers that it has stopped

    def _take_command(self) -> None:
        name, *arguments = self._pipe.recv()
        self._pipe.send(getattr(self, name)(*arguments))

    def start(self, count: int) -> list[Addresses]:
        for _ in range(count):
            host = f"127.1.{self._started // 250}.{self._started % 250 + 1}"  # one for each
            server = _Server(self._context, host, self._with_ids)
            self._servers.append(server)
            self._selector.register(server.http, selectors.EVENT_READ, server.answer_discovery)
            self._selector.register(server.replay, selectors.EVENT_READ, server.answer_replays)
            server.answer_replays()  # which arms ZMQ's descriptor
            if self._has_heartbeats:
                heapq.heappush(self._heartbeats, (server.sent_at + 1, self._started, server))
            else:
                server.send([])
            self._started += 1
        return [server.addresses for server in self._servers]

    def stop(self, count: int) -> list[Addresses]:
        for _ in range(count):
            server = self._servers.popleft()
            self._selector.unregister(server.http)
            self._selector.unregister(server.replay)
            server.close()
        return [server.addresses for server in self._servers]

    def set_rate(self, rate: float) -> int:
        self._interval = 1 / rate if rate else 0
        self._next_prompt_at = time.monotonic() if rate else float("inf")
        return self._prompts


def _host(pipe: Connection, with_ids: bool, heartbeats: bool) -> None:
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    _Host(pipe, with_ids, heartbeats).run()


class Servers:
    """The servers, in a process of their own. Dynamo rejects batches that come `with_ids`."""

    def __init__(self, count: int, *, with_ids: bool = True, heartbeats: bool = True) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        spawn = multiprocessing.get_context("spawn")
        self._process = spawn.Process(
            target=_host, args=(theirs, with_ids, heartbeats), daemon=True
        )
        self._process.start()
        self.start(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._process.kill()
        self._process.join()

    @property
    def urls(self) -> list[str]:
        return [each.url for each in self.addresses]

    def start(self, count: int) -> None:
        """Add servers, each at an address that none has had."""
        self.addresses: list[Addresses] = self._call("start", count)

    def stop(self, count: int) -> None:
        """Stop the oldest servers."""
        self.addresses = self._call("stop", count)

    def set_rate(self, rate: float) -> int:
        """Send so many prompts a second, round-robin. Returns how many have been sent so far."""
        return self._call("set_rate", rate)

    def _call(self, *command: object) -> Any:
        self._pipe.send(command)
        return self._pipe.recv()
