"""The memory that `snapshot_endpoint` costs for each resident block, beside stock events.

python -m benchmarks.snapshot_memory [--blocks N]
"""

import argparse
import logging
import multiprocessing
import sys
import time
import uuid
from collections.abc import Iterator
from typing import Any

import psutil

from tests.harness.engine import Engine
from tests.harness.groups import full

from .workloads import Work, decode_heavy, unrelated_prompts

BLOCK_SIZE = 16
CONCURRENCY = 256
FILLS = 2.2  # the most is kept just before a clean-up, at twice the pool
WORKLOADS = {"decoding": decode_heavy, "prompts": unrelated_prompts}


def peak_bytes(workload: str, blocks: int, options: dict[str, Any]) -> int:
    """The highest resident memory of the engine and its snapshot process together."""
    logging.disable(logging.WARNING)
    work: Iterator[Work] = WORKLOADS[workload](sys.maxsize)
    shape = dict(budget=8192, seqs=CONCURRENCY, listen=False)
    with Engine([full(BLOCK_SIZE)], blocks=blocks, **shape, **options) as engine:
        processes = [psutil.Process(), *psutil.Process().children()]
        peak = 0
        sample_at = 0.0
        tokens_left = FILLS * blocks * BLOCK_SIZE
        while tokens_left > 0:
            while len(engine.scheduler.requests) < CONCURRENCY:
                prompt, outputs = next(work)
                engine.add(prompt, outputs=outputs, name=f"chatcmpl-{uuid.uuid4().hex}-0123abcd")
            engine.advance()
            tokens_left -= engine.scheduled.total_num_scheduled_tokens
            if time.monotonic() > sample_at:
                peak = max(peak, sum(process.memory_info().rss for process in processes))
                sample_at = time.monotonic() + 0.05
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=250_000)
    blocks = parser.parse_args().blocks
    variants = (dict(stock=True), dict(settings={"snapshot_endpoint": "inproc://snapshots"}))
    print(
        f"\n{'filled by':<10} {'stock MB':>9} {'snapshots':>10} {'ratio':>6} {'bytes a block':>14}"
    )
    for workload in WORKLOADS:
        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as fresh:
            stock, ours = (fresh.apply(peak_bytes, (workload, blocks, each)) for each in variants)
        print(
            f"{workload:<10} {stock / 1e6:9.0f} {ours / 1e6:10.0f} {ours / stock:6.2f}"
            f" {(ours - stock) / blocks:14.0f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
