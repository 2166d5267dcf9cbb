"""What events cost the scheduler: off, stock and labelled, side by side.

python -m benchmarks.scheduler TRACE.jsonl [--agent WEKA.json]
"""

import argparse
import gc
import logging
import multiprocessing
import random
import time
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from tests.harness.engine import Engine
from tests.harness.groups import full

from .stream import SHAPE, top_up
from .workloads import (
    BLOCK_SIZES,
    DECODE_CACHE_TOKENS,
    TRACE_CACHE_TOKENS,
    Work,
    decode_heavy,
    mooncake,
    weka,
)

VARIANTS: dict[str, dict[str, Any]] = {
    "events off": dict(events=False),
    "events off, again": dict(events=False),  # its distance from the first is the noise
    "stock": dict(stock=True),
    "plugin": {},
    'plugin, report_reuse "all"': dict(settings={"report_reuse": "all"}),
    'plugin, report_reuse "hashes"': dict(settings={"report_reuse": "hashes"}),
    "plugin, snapshots": dict(settings={"snapshot_endpoint": "inproc://snapshots"}),
}
STEPS_PER_TURN = 16
HELPER = "its snapshot process"


def measure(
    work: Iterator[Work], cache_tokens: int, block_size: int
) -> tuple[Counter[str], Counter[str]]:
    """CPU seconds and bytes sent, by variant.

    Each variant has a process of its own, with its own heap and bytecode caches. They take
    turns of a few steps, so that a drift in the machine's speed falls on all alike.
    """
    fork = multiprocessing.get_context("fork")
    pipes = {}
    for name, options in VARIANTS.items():
        pipes[name], theirs = fork.Pipe()
        arguments = (theirs, work, cache_tokens // block_size, block_size, options)
        fork.Process(target=_serve, args=arguments, daemon=True).start()
        theirs.close()
        pipes[name].recv()
    seconds: Counter[str] = Counter()
    sent: Counter[str] = Counter()
    order, shuffle = list(VARIANTS), random.Random(0).shuffle
    busy = True
    while busy:
        shuffle(order)
        for name in order:
            pipes[name].send("go")
            turn_seconds, turn_bytes, helper_seconds, busy = pipes[name].recv()
            seconds[HELPER] = max(seconds[HELPER], helper_seconds)
            seconds[name] += turn_seconds
            sent[name] += turn_bytes
    return seconds, sent


def _serve(
    pipe: Connection, work: Iterator[Work], blocks: int, block_size: int, options: dict[str, Any]
) -> None:
    with Engine([full(block_size)], blocks=blocks, **SHAPE, **options) as engine:
        gc.collect()
        gc.freeze()  # as the engine does after start-up
        helpers = psutil.Process().children()
        time.sleep(1 if helpers else 0)  # for its imports
        at_start = _cpu_seconds(helpers)
        pipe.send("ready")
        busy = True
        while busy:
            pipe.recv()
            # Building and hashing requests is the same for all, and not on the scheduler's thread.
            busy = top_up(engine, work)
            started = time.process_time()
            for _ in range(STEPS_PER_TURN):
                engine.advance()
            engine.wait_for_publisher()
            seconds = time.process_time() - started
            helper_seconds = 0 if busy else _cpu_seconds(helpers) - at_start
            pipe.send((seconds, sum(map(len, engine.receive())), helper_seconds, busy))


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def report(title: str, seconds: Counter[str], sent: Counter[str]) -> None:
    base = (seconds["events off"] + seconds["events off, again"]) / 2
    print(f"\n{title:<30} {'CPU s':>7} {'added':>7} {'/stock':>7} {'MB sent':>8} {'/stock':>7}")
    stock = seconds["stock"] - base
    for name in VARIANTS:
        added = seconds[name] - base
        print(
            f"{name:<30} {seconds[name]:7.2f} {added / base:7.0%} {added / stock:7.2f}"
            f" {sent[name] / 1e6:8.1f} {sent[name] / sent['stock']:7.2f}",
            flush=True,
        )
    helper = seconds[HELPER]
    print(f"{HELPER:<30} {helper:7.2f} {helper / base:7.0%} {helper / stock:7.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a trace in Mooncake's format")
    parser.add_argument("--requests", type=int, default=2000, help="how many of its first rows")
    parser.add_argument(
        "--cache-tokens",
        type=int,
        default=TRACE_CACHE_TOKENS,
        help="the pool's size for the traces",
    )
    parser.add_argument("--block-sizes", type=int, nargs="+", default=BLOCK_SIZES)
    parser.add_argument("--agent", type=Path, help="a coding agent's trace in Weka's format")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    for size in args.block_sizes:
        print(f"\nblocks of {size} tokens")
        report("trace", *measure(mooncake(args.trace, args.requests), args.cache_tokens, size))
        if args.agent:
            report("coding agent", *measure(weka(args.agent), args.cache_tokens, size))
        decoding = decode_heavy(args.requests // 4)
        report("decode-heavy", *measure(decoding, DECODE_CACHE_TOKENS, size))


if __name__ == "__main__":
    main()
