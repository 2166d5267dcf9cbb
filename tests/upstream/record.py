"""Play the law scenarios on whichever vLLM this process imports, and save what it publishes.

    python -m tests.upstream.record OUT labelled|unlabelled...

The file maps each kind to {scenario: {run: [event, ...]}}, with each event as its wire bytes.
"""

import os
import sys
from collections import Counter
from pathlib import Path

import msgspec

from tests.harness.engine import Engine
from tests.harness.workload import Workload
from tests.scheduler.test_laws import MAY_OVERDRAW, SCENARIOS

# The values on which the series is compared with the plugin.
REPORT_REUSE = ["requested", "all", "hashes"]
SEEDS = int(os.environ.get("KVEVENTS_SEEDS", "1"))
STEPS = 150

_batch = msgspec.msgpack.Decoder(tuple[float, list[msgspec.Raw], int | None])


class Alone:
    """One engine in the place of `Twins`, with nothing checked."""

    def __init__(self, engine):
        self.ours = engine
        self.engines = (engine,)
        self.requests = {}
        self.seen = Counter()

    def step(self):
        self.ours.advance()
        self.ours.payloads += self.ours.receive()


def play(name, seed, *, asks=True, **engine_options):
    """The events of one run. Where stock vLLM is known to raise, the error's name comes last."""
    groups, _, traffic, options = SCENARIOS[name]
    ending = []
    with Engine(groups, name_sessions=True, **options, **engine_options) as engine:
        try:
            Workload(Alone(engine), seed, asks=asks, **traffic).run(STEPS)
        except (IndexError, ValueError) as error:
            overdrawn = name in MAY_OVERDRAW and "free blocks from the pool" in str(error)
            reported_a_partial_hit = asks and engine_options.get("stock") and "hash_size" in options
            if not overdrawn and not reported_a_partial_hit:
                raise
            ending = [msgspec.msgpack.encode({"type": type(error).__name__})]
    events = [event for payload in engine.payloads for event in _batch.decode(payload)[1]]
    return [*map(bytes, events), *ending]


def labelled(name):
    """A run for each value of `report_reuse`, each on traffic of its own."""
    runs = {}
    for seed in range(SEEDS * len(REPORT_REUSE)):
        value = REPORT_REUSE[seed % len(REPORT_REUSE)]
        runs[f"seed {seed}, {value}"] = play(name, seed, settings={"report_reuse": value})
    return runs


def unlabelled(name):
    """Runs without `report_origin`. Reports of partial hits end one early, so it is repeated."""
    runs = {}
    for seed in range(SEEDS):
        runs[f"seed {seed}"] = play(name, seed, stock=True)
        if "hash_size" in SCENARIOS[name][3]:
            runs[f"seed {seed}, no reports"] = play(name, seed, stock=True, asks=False)
    return runs


def main(out, *kinds):
    players = {"labelled": labelled, "unlabelled": unlabelled}
    recording = {kind: {name: players[kind](name) for name in SCENARIOS} for kind in kinds}
    Path(out).write_bytes(msgspec.msgpack.encode(recording))


if __name__ == "__main__":
    main(*sys.argv[1:])
