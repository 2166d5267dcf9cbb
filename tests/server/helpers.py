"""For tests against the real `vllm serve`, started as the sandbox."""

import contextlib
import json
import queue
import subprocess
import sys
import threading
import time

import zmq

from vllm_kvevents._sandbox.server import SandboxServer
from vllm_kvevents.schema import BlockStored, decode


def flags(*, settings=None, connector=None, blocks=None, block_size=16, **publisher):
    events = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", **publisher}
    words = ["--kv-events-config", json.dumps(events), "--max-model-len", "512"]
    words += ["--block-size", str(block_size)]
    if settings:
        words += ["--additional-config", json.dumps({"kvevents": settings})]
    if connector:
        words += ["--kv-transfer-config", json.dumps(connector)]
    if blocks:
        words += ["--num-gpu-blocks-override", str(blocks)]
    return words


@contextlib.contextmanager
def serve(words, **options):
    with SandboxServer(words, **options) as server:
        yield server.wait_until_ready()


def complete(server, prompt, max_tokens=1, headers=None, **body):
    prompt = prompt if isinstance(prompt, str) else list(prompt)
    body = {"model": "sandbox", "prompt": prompt, "max_tokens": max_tokens, **body}
    return server.post("/v1/completions", body, headers)


def endpoint(server, rank=0):
    return json.loads(server.get("/kv_event_sources"))[str(rank)]["endpoint"]


@contextlib.contextmanager
def listen(server):
    """Yields a function that returns the stores published since its last call."""
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.connect(endpoint(server))
        socket.poll(1000)

        def stores():
            events = []
            while socket.poll(1000):
                events += decode(socket.recv_multipart()[-1]).events
            return [event for event in events if isinstance(event, BlockStored)]

        yield stores


def tokens(stores, origin):
    return sum(len(event.token_ids) for event in stores if event.origin == origin)


class Process(subprocess.Popen):
    """A child process whose output can be awaited line by line."""

    def __init__(self, command, **options):
        super().__init__(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
        )
        self.lines = []
        self._queue = queue.Queue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.stdout:
            self.lines.append(line)
            self._queue.put(line)
        self._queue.put(None)

    def expect(self, text, timeout=120):
        with contextlib.suppress(queue.Empty):
            while (line := self._queue.get(timeout=timeout)) is not None:
                if text in line:
                    return line
        raise AssertionError(f"no {text!r} in:\n{''.join(self.lines)}")

    def __exit__(self, *exc_info):
        self.terminate()
        self._reader.join(30)
        self.kill()
        super().__exit__(*exc_info)


def relay(source, publish, *words):
    command = [sys.executable, "-m", "vllm_kvevents", "relay", source, "--publish", publish]
    return Process([*command, *words])


def eventually(read, expected, seconds=30):
    deadline = time.monotonic() + seconds
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == expected
