"""How the cost of following a fleet grows with its size, beside Dynamo's indexer.

python -m benchmarks.fleet [--servers 1,16,256,1024] [--only idle,busy,report]
"""

import argparse
import contextlib
import json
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

from tests.plain.servers import Servers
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

    def __init__(self, *words: object) -> None:
        command = [*COMMAND, *map(str, words)]
        self.process = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", default="1,16,256,1024")
    parser.add_argument("--followers", default=",".join(FOLLOWERS), type=lambda x: x.split(","))
    parser.add_argument("--only", default="idle,busy,report")
    parser.add_argument("--rate", type=int, default=1000, help="batches a second, when busy")
    parser.add_argument("--seconds", type=int, default=30, help="of each measurement")
    parser.add_argument("--stock", action="store_true", help="servers with no heartbeats")
    args = parser.parse_args()
    args.servers = [int(count) for count in args.servers.split(",")]
    if "idle" in args.only:
        table(args, "idle: % of a core", 0, args.seconds)
    if "busy" in args.only:
        title = f"{args.rate:,} batches a second in all: CPU microseconds for a batch"
        table(args, title, args.rate, args.seconds)
    if "report" in args.only:
        report(args.servers)


if __name__ == "__main__":
    main()
