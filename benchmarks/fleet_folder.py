"""What a long recording costs: reading an hour of a week, and holding a large fleet's blocks.

python -m benchmarks.fleet_folder
"""

import random
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import psutil

from vllm_kvevents._recording.folder import FolderLimits, FolderWriter
from vllm_kvevents.schema import BlockRemoved, BlockStored, KVEventBatch
from vllm_kvevents.updates import Batch, StreamId, Synced

from .fleet import Command, report_seconds, wait_until

START = 1_800_000_000
HOUR = 3600
PROMPTS_AN_HOUR = 2400
PROMPT_BLOCKS = 32


def prompts(streams: list[StreamId], resident_prompts: int) -> Iterator[tuple[StreamId, list]]:
    """Without end, a stream and the events of its next prompt."""
    pick = random.Random(0)
    held = {stream: deque() for stream in streams}
    while True:
        for stream, resident in held.items():
            hashes = [pick.getrandbits(64) for _ in range(PROMPT_BLOCKS)]
            resident.append(hashes)
            evictions = []
            if len(resident) > resident_prompts:
                evictions = [BlockRemoved(resident.popleft())]
            store = BlockStored(hashes, None, [], 16, origin="NEW", request_id=str(hashes[0]))
            yield stream, [*evictions, store]


def write_hours(folder: Path, hours: int) -> None:
    """Four servers of 4,000 blocks, by a clock that the recorder takes for the real one."""
    streams = [StreamId(f"http://server-{number}:8000") for number in range(4)]
    work = prompts(streams, 4000 // PROMPT_BLOCKS)
    now = float(START)
    with (
        mock.patch.multiple(time, time=lambda: now, monotonic=lambda: now),
        FolderWriter(folder, FolderLimits()) as writer,
    ):
        for stream in streams:
            writer.write(Synced(stream))
        for number in range(hours * PROMPTS_AN_HOUR):
            now += HOUR / PROMPTS_AN_HOUR
            stream, events = next(work)
            writer.write(Batch(stream, number // len(streams), KVEventBatch(now, events)))


def an_hour_of_a_week(folder: Path) -> None:
    write_hours(folder / "hour", 1)
    write_hours(folder / "week", 7 * 24)
    since = START + 80 * HOUR + 450  # half-way through a file
    runs = {
        "a recording of one hour": [folder / "hour"],
        "an hour in the middle of a week": [
            folder / "week",
            *("--since", since, "--until", since + HOUR),
        ],
        "the last hour of that week": [folder / "week", "--since", "1h"],
        "the same with a short history": [folder / "week", "--since", "1h", "--history", 10_000],
    }
    rounds = [{name: report_seconds(*words) for name, words in runs.items()} for _ in range(5)]
    best = {name: min(each[name] for each in rounds) for name in runs}
    print("report: CPU seconds, and over the first")
    for name, seconds in best.items():
        print(f"  {name:<32} {seconds:5.2f} {seconds / next(iter(best.values())):5.2f}", flush=True)


def a_large_fleet(folder: Path, servers: int = 256, blocks: int = 20_000) -> None:
    streams = [StreamId(f"http://server-{number}:8000") for number in range(servers)]
    pick = random.Random(0)
    with FolderWriter(folder, FolderLimits()) as writer:
        for stream in streams:
            hashes = [pick.getrandbits(64) for _ in range(blocks)]
            store = BlockStored(hashes, None, [], 16, origin="NEW")
            writer.write(Batch(stream, 0, KVEventBatch(time.time(), [store])))
        recorder_mb = psutil.Process().memory_info().rss / 1e6
        started = time.process_time()
        new_file = writer.rotate()
        seconds = time.process_time() - started
    exporter = Command("export", folder, "--port", 0)
    try:
        wait_until(lambda: exporter.metrics_url is not None)
        exporter_mb = exporter.process.memory_info().rss / 1e6
    finally:
        exporter.stop()
    print(f"{servers * blocks:,} resident blocks on {servers} servers")
    print(f"  export holds {exporter_mb:.0f} MB, and record {recorder_mb:.0f} MB")
    print(f"  a new file takes {seconds:.2f} CPU seconds and {new_file.size / 1e6:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        a_large_fleet(Path(scratch, "fleet"))
        an_hour_of_a_week(Path(scratch))
