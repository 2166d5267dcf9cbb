"""The engine's memory over many requests, with stock and with labelled events.

python -m benchmarks.engine_memory
"""

import argparse
import gc
import logging
import sys

import psutil

from tests.harness.connectors import Load, scripted
from tests.harness.engine import Engine
from tests.harness.groups import full

_SAMPLES = 5


def measure(requests: int, *, stock: bool) -> list[tuple[int, int]]:
    """(live Python allocations, resident bytes) at even intervals.

    Requests hit, load, fail to load and have long ids: all that the plugin keeps notes on.
    """
    loads = ([], [Load(24)], [Load(24, steps=1)], [Load(24, steps=0, fails_at=16)])
    settings = {"report_reuse": "all"}
    samples = []
    options = dict(connector=scripted(), publisher={"buffer_steps": 100}, settings=settings)
    with Engine([full(4)], blocks=200, stock=stock, **options) as engine:
        for number in range(1, requests + 1):
            tokens = [*range(8), *range(number, number + 25)]
            engine.add(tokens, outputs=2, name=f"{number:0200}", loads=loads[number % len(loads)])
            if number % 8 == 0:
                while engine.busy:
                    engine.advance()
                engine.receive()
            if number % (requests // _SAMPLES) == 0:
                gc.collect()
                samples.append((sys.getallocatedblocks(), psutil.Process().memory_info().rss))
    return samples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    requests = parser.parse_args().requests
    logging.disable(logging.WARNING)
    stock, plugin = measure(requests, stock=True), measure(requests, stock=False)
    print(f"{'requests':>9} {'allocations gained':>26} {'resident MB':>20} {'plugin/stock':>13}")
    print(f"{'':>9} {'stock':>17} {'plugin':>8} {'stock':>11} {'plugin':>8}")
    for index, (theirs, ours) in enumerate(zip(stock, plugin, strict=True), 1):
        print(
            f"{index * (requests // _SAMPLES):>9}"
            f" {theirs[0] - stock[0][0]:>17} {ours[0] - plugin[0][0]:>8}"
            f" {theirs[1] / 1e6:>11.1f} {ours[1] / 1e6:>8.1f} {ours[1] / theirs[1]:>13.3f}"
        )


if __name__ == "__main__":
    main()
