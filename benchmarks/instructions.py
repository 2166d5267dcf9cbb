"""The scheduler's overhead in instructions, which a busy machine does not blur. Needs valgrind.

python -m benchmarks.instructions TRACE.jsonl [--agent WEKA.json]
"""

import argparse
import gc
import logging
import os
import re
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .workloads import (
    BLOCK_SIZES,
    DECODE_CACHE_TOKENS,
    TRACE_CACHE_TOKENS,
    Work,
    decode_heavy,
    mooncake,
    weka,
)

_FOLDER = "KVEVENTS_COUNTS"  # is set once this runs under valgrind
_NEVER_SECONDS = 1000
VARIANTS: dict[str, dict[str, Any]] = {
    "events off": dict(events=False),
    "stock": dict(stock=True),
    "plugin": {},
}


def count(work: Iterator[Work], cache_tokens: int, block_size: int) -> dict[str, int]:
    """Each variant runs in a fork, and valgrind counts all of its threads."""
    from tests.harness.engine import Engine
    from tests.harness.groups import full

    from .stream import CONCURRENCY, SHAPE, request_id

    def build(options: dict[str, Any]) -> Engine:
        blocks = cache_tokens // block_size
        return Engine([full(block_size)], blocks=blocks, listen=False, **SHAPE, **options)

    # Hashing prompts is slow under valgrind, and the same for every variant, so do it once.
    builder = build(VARIANTS["events off"])
    requests = deque(
        builder.request(prompt, outputs=outputs, name=request_id()) for prompt, outputs in work
    )
    gc.freeze()

    def serve(name: str) -> None:
        # Every fork has every engine, so that all pay alike for building them.
        engines = {each: build(options) for each, options in VARIANTS.items()}
        engine = engines[name]
        # Keep the count independent of the clock. An idle publisher polls ten times a second, and
        # Python would interrupt a thread after a few milliseconds.
        for other in engines.values():
            if other is not engine:
                other.scheduler.shutdown()
        sys.setswitchinterval(_NEVER_SECONDS)
        gc.collect()
        gc.freeze()  # as the engine does after start-up
        while requests or engine.busy:
            while requests and len(engine.scheduler.requests) < CONCURRENCY:
                engine.scheduler.add_request(requests.popleft())
            engine.advance()
            if name != "events off":  # a forward pass would let the publisher run
                engine.scheduler.kv_event_publisher._event_queue.join()

    num_cores = len(os.sched_getaffinity(0))
    children: dict[int, str] = {}
    for name in VARIANTS:
        if len(children) >= num_cores:
            os.wait()
        pid = os.fork()
        if pid == 0:
            serve(name)
            os._exit(0)
        children[pid] = name
    for _ in range(min(len(children), num_cores)):
        os.wait()
    files = {name: Path(os.environ[_FOLDER], str(pid)) for pid, name in children.items()}
    return {name: int(re.findall(r"summary: (\d+)", f.read_text())[0]) for name, f in files.items()}


def report(title: str, counts: dict[str, int]) -> None:
    off, stock, plugin = counts.values()
    print(
        f"{title:<14} stock adds {(stock - off) / 1e6:7,.0f}M, and the plugin"
        f" {(plugin - off) / (stock - off):.3f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="a trace in Mooncake's format")
    parser.add_argument("--requests", type=int, default=200, help="how many of its first rows")
    parser.add_argument("--agent", type=Path, help="a coding agent's trace in Weka's format")
    parser.add_argument("--block-sizes", type=int, nargs="+", default=BLOCK_SIZES)
    args = parser.parse_args()
    if _FOLDER not in os.environ:
        with tempfile.TemporaryDirectory() as folder:
            tool = ["valgrind", "--tool=cachegrind", "--cache-sim=no", "--log-file=/dev/null"]
            words = [*tool, f"--cachegrind-out-file={folder}/%p", *sys.orig_argv]
            variables = {**os.environ, _FOLDER: folder, "PYTHONHASHSEED": "0"}
            sys.exit(os.spawnvpe(os.P_WAIT, "valgrind", words, variables))
    logging.disable(logging.WARNING)
    for size in args.block_sizes:
        print(f"blocks of {size} tokens", flush=True)
        report("trace", count(mooncake(args.trace, args.requests), TRACE_CACHE_TOKENS, size))
        if args.agent:
            report("coding agent", count(weka(args.agent), TRACE_CACHE_TOKENS, size))
        report("decode-heavy", count(decode_heavy(args.requests // 2), DECODE_CACHE_TOKENS, size))


if __name__ == "__main__":
    main()
