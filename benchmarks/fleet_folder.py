"""The memory that `export` and `record` take for a large fleet's resident blocks.

python -m benchmarks.fleet_folder
"""

import random
import tempfile
import time
from pathlib import Path

import psutil

from vllm_kvevents._recording.folder import FolderLimits, FolderWriter
from vllm_kvevents.schema import BlockStored, KVEventBatch
from vllm_kvevents.updates import Batch, StreamId

from .fleet import Command, wait_until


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
