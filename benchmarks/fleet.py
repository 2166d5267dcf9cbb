"""How the cost of following a fleet grows with its size, beside Dynamo's indexer.

python -m benchmarks.fleet [--servers 1,16,256,1024] [--only idle,busy,report]
python -m benchmarks.fleet --only tokens --recording RUN.kvev --earlier CHECKOUT
"""

import argparse
import contextlib
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
import zmq
from msgspec import msgpack

from tests.plain.scraping import sums
from tests.plain.servers import Servers
from vllm_kvevents._recording.reader import RecordingFile
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents.schema import BlockStored, KVEventBatch
from vllm_kvevents.updates import Batch, StreamId, Synced

COMMAND = [sys.executable, "-m", "vllm_kvevents"]
LIBRARIES = ("Dynamo", "Subscriber", "AsyncSubscriber")
FOLLOWERS = (*LIBRARIES, "export", "record")
SCRAPE_SECONDS = 15
REPORT_BLOCKS = 800_000


def wait_until(condition: Callable[[], bool], seconds: float = 60) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.1)


def scrape(url: str) -> str:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=60) as response:
        return response.read().decode()


class Command:
    """`export` or `record`, and what its log has said."""

    def __init__(self, *words: object, checkout: Path | None = None) -> None:
        command = [*COMMAND, *map(str, words)]
        env = checkout and os.environ | {"PYTHONPATH": str(checkout)}
        self.process = psutil.Popen(
            command, stderr=subprocess.PIPE, text=True, cwd=checkout, env=env
        )
        self.metrics_url: str | None = None
        self.in_step: set[str] = set()
        threading.Thread(target=self._read_log, daemon=True).start()

    def _read_log(self) -> None:
        for line in self.process.stderr:
            if line.startswith("serving"):
                self.metrics_url = line.split()[-1]
            elif line.endswith("in step\n"):
                self.in_step.add(line.split()[0])
            else:
                self.in_step.discard(line.split()[0])

    def has(self, question: str, number: int) -> bool:
        return question != "servers" or len(self.in_step) == number

    def stop(self) -> None:
        if self.process.poll() is None:
            self.process.terminate()
            self.process.wait()


class Library:
    """One of `benchmarks.fleet_followers`."""

    metrics_url = None

    def __init__(self, name: str, servers: Servers, folder: Path) -> None:
        (folder / name).write_text(json.dumps(servers.addresses))
        command = [sys.executable, "-m", "benchmarks.fleet_followers", name, str(folder / name)]
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.process = psutil.Popen(command, text=True, **pipes)

    def has(self, question: str, number: int) -> bool:
        print(question, number, file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline()) == number


Follower = Command | Library


@contextlib.contextmanager
def following(name: str, servers: Servers) -> Iterator[Follower]:
    with tempfile.TemporaryDirectory() as folder:
        if name in LIBRARIES:
            follower: Follower = Library(name, servers, Path(folder))
        elif name == "export":
            follower = Command(name, *servers.urls, "--port", 0)
        else:
            follower = Command(name, *servers.urls, "-o", Path(folder, "run.kvev"))
        try:
            wait_until(lambda: follower.has("servers", len(servers.urls)))
            time.sleep(2)
            yield follower
        finally:
            follower.process.kill()
            follower.process.wait()


def cpu_seconds(follower: Follower) -> float:
    return sum(follower.process.cpu_times()[:2])


def measure(name: str, count: int, rate: int, seconds: int, stock: bool) -> tuple[float, float]:
    """The share of a core that the follower takes, with all its threads, and its megabytes."""
    with_ids = name != "Dynamo" and not stock
    with (
        Servers(count, with_ids=with_ids, heartbeats=not stock) as servers,
        following(name, servers) as follower,
    ):
        before = cpu_seconds(follower)
        started = time.monotonic()
        servers.set_rate(rate)
        for second in range(seconds):
            if follower.metrics_url and second % SCRAPE_SECONDS == 0:
                scrape(follower.metrics_url)
            time.sleep(max(0, started + second + 1 - time.monotonic()))
        prompts = servers.set_rate(0)
        if prompts:
            wait_until(lambda: follower.has("prompts", prompts))
        wait_until(lambda: follower.has("servers", count))
        return (cpu_seconds(follower) - before) / seconds, follower.process.memory_info().rss / 1e6


def table(args: argparse.Namespace, title: str, rate: int, seconds: int) -> None:
    print(
        f"\n{title}\n{'servers':>7} {'follower':<16} {'':>7} {'/first':>7} {'/peer':>6} {'MB':>5}"
    )
    first: dict[str, float] = {}
    for count in args.servers:
        peer = float("nan")
        for name in args.followers:
            try:
                share, megabytes = measure(name, count, rate, seconds, args.stock)
            except (TimeoutError, ValueError, BrokenPipeError):
                print(f"{count:>7} {name:<16} did not keep up", flush=True)
                continue
            cost = 1e6 * share / rate if rate else 100 * share
            cost = cost or float("nan")  # below the clock's resolution
            peer = cost if name == "Dynamo" else peer
            growth = cost / first.setdefault(name, cost)
            figures = f"{cost:7.1f} {growth:7.2f} {cost / peer:6.2f} {megabytes:5.0f}"
            print(f"{count:>7} {name:<16} {figures}", flush=True)


def write_recording(path: Path, count: int) -> None:
    """Prompts of 32 blocks, sent round-robin. A quarter begin with one of 50 shared prefixes."""
    pick = random.Random(0)
    prefixes = [[pick.getrandbits(64) for _ in range(16)] for _ in range(50)]
    streams = [StreamId(f"http://server-{number}:8000") for number in range(count)]
    with RecordingWriter(path) as writer:
        for stream in streams:
            writer.write(Synced(stream))
        for number in range(REPORT_BLOCKS // 32):
            hashes = [pick.getrandbits(64) for _ in range(32)]
            if pick.random() < 0.25:
                hashes[:16] = pick.choice(prefixes)
            store = BlockStored(hashes, None, [], 16, origin="NEW", request_id=f"r{number}")
            batch = KVEventBatch(number / 100, [store])
            writer.write(Batch(streams[number % count], number // count, batch))


def report_seconds(*words: object) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([*COMMAND, "report", *map(str, words)], check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def report(counts: list[int]) -> None:
    print(f"\nreport on {REPORT_BLOCKS:,} blocks: CPU seconds, and over those of 4 servers")
    with tempfile.TemporaryDirectory() as folder:
        paths = {count: Path(folder, str(count)) for count in sorted({4, *counts})}
        for count, path in paths.items():
            write_recording(path, count)
        rounds = [{count: report_seconds(paths[count]) for count in paths} for _ in range(5)]
    best = {count: min(each[count] for each in rounds) for count in paths}
    for count, seconds in best.items():
        print(f"{count:>7} {seconds:7.2f} {seconds / best[4]:6.2f}")


def export_of_file(recording: Path, checkout: Path | None) -> tuple[float, float, float]:
    """The CPU seconds and megabytes of `export`, and the requests that it counted."""
    exporter = Command("export", recording, "--port", 0, checkout=checkout)
    try:
        wait_until(lambda: exporter.metrics_url is not None, 600)
        return cpu_seconds(exporter), exporter.process.memory_info().rss / 1e6, requests(exporter)
    finally:
        exporter.stop()


def export_of_sockets(
    recording: Path, checkout: Path | None, all_requests: float
) -> tuple[float, float]:
    """As `export_of_file`, with the batches sent at full speed. The start-up is left out."""
    batches = (update for update in RecordingFile(recording) if isinstance(update, Batch))
    streams = {update.stream for update in batches}
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(zmq.Context())
        sockets = {stream: stack.enter_context(context.socket(zmq.XPUB)) for stream in streams}
        for socket in sockets.values():
            socket.sndhwm, socket.linger, socket.rcvtimeo = 0, 0, 60_000
            socket.bind("tcp://127.0.0.1:*")
        endpoints = [socket.last_endpoint.decode() for socket in sockets.values()]
        exporter = Command("export", *endpoints, "--port", 0, checkout=checkout)
        stack.callback(exporter.stop)
        wait_until(lambda: exporter.metrics_url is not None)
        for socket in sockets.values():
            socket.recv()  # the subscription
        before = cpu_seconds(exporter)
        for update in RecordingFile(recording):
            if isinstance(update, Batch):
                update.batch.ts = time.time()
                message = [b"", update.seq.to_bytes(8), msgpack.encode(update.batch)]
                sockets[update.stream].send_multipart(message)
        while requests(exporter) < all_requests:
            time.sleep(1)
        return cpu_seconds(exporter) - before, exporter.process.memory_info().rss / 1e6


def requests(exporter: Command) -> float:
    return sums(exporter.metrics_url, "kvevents_requests_total", "source").total()


def cost_of_tokens(recording: Path, earlier: Path) -> None:
    """`export` beside the `export` of an earlier checkout, which read no tokens."""
    print(f"\n{'export':<8} {'checkout':<8} {'CPU s':>6} {'MB':>5}")
    for name, checkout in [("earlier", earlier), ("this", None)] * 2:
        seconds, megabytes, all_requests = export_of_file(recording, checkout)
        print(f"{'file':<8} {name:<8} {seconds:6.2f} {megabytes:5.0f}", flush=True)
        seconds, megabytes = export_of_sockets(recording, checkout, all_requests)
        print(f"{'live':<8} {name:<8} {seconds:6.2f} {megabytes:5.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", default="1,16,256,1024")
    parser.add_argument("--followers", default=",".join(FOLLOWERS), type=lambda x: x.split(","))
    parser.add_argument("--only", default="idle,busy,report")
    parser.add_argument("--rate", type=int, default=1000, help="batches a second, when busy")
    parser.add_argument("--seconds", type=int, default=30, help="of each measurement")
    parser.add_argument("--stock", action="store_true", help="servers with no heartbeats")
    parser.add_argument("--recording", type=Path, help="for `tokens`: one that has token ids")
    parser.add_argument("--earlier", type=Path, help="for `tokens`: the checkout to compare with")
    args = parser.parse_args()
    args.servers = [int(count) for count in args.servers.split(",")]
    if "idle" in args.only:
        table(args, "idle: % of a core", 0, args.seconds)
    if "busy" in args.only:
        title = f"{args.rate:,} batches a second in all: CPU microseconds for a batch"
        table(args, title, args.rate, args.seconds)
    if "report" in args.only:
        report(args.servers)
    if "tokens" in args.only:
        cost_of_tokens(args.recording.resolve(), args.earlier.resolve())


if __name__ == "__main__":
    main()
