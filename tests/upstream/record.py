"""Play the law scenarios on whichever vLLM this process imports, and save what it publishes.

    python -m tests.upstream.record OUT labelled|unlabelled|plain...

The file maps each kind to {scenario: {run: [event, ...]}}, with each event as its wire bytes.
"""

import os
import sys
from pathlib import Path

import msgspec
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager

from tests.harness.engine import Engine
from tests.harness.scenarios import SCENARIOS
from tests.harness.workload import Alone, Workload

# The values on which the series is compared with the plugin.
REPORT_REUSE = ["requested", "all", "hashes"]
SEEDS = int(os.environ.get("KVEVENTS_SEEDS", "1"))
STEPS = 150
# The scenarios with one full-attention group, whose stores the fixes leave as they were.
PLAIN = [
    name
    for name, (groups, *_) in SCENARIOS.items()
    if [group.manager_cls for group in groups] == [FullAttentionManager]
]

_batch = msgspec.msgpack.Decoder(tuple[float, list[msgspec.Raw], int | None])


def play(name, seed, *, asks=True, **engine_options):
    """The events of one run."""
    groups, _, traffic, options = SCENARIOS[name]
    with Engine(groups, name_sessions=True, **options, **engine_options) as engine:
        Workload(Alone(engine), seed, asks=asks, **traffic).run(STEPS)
    return [bytes(event) for payload in engine.payloads for event in _batch.decode(payload)[1]]


def labelled(name):
    """A run for each value of `report_reuse`, each on traffic of its own."""
    return {
        f"seed {seed}, {value}": play(name, seed, settings={"report_reuse": value})
        for seed, value in enumerate(REPORT_REUSE * SEEDS)
    }


def unlabelled(name):
    """The labelled runs with the default `report_reuse` again, without `report_origin`."""
    return {
        f"seed {seed}, {value}": play(name, seed, stock=True)
        for seed, value in enumerate(REPORT_REUSE * SEEDS)
        if value == "requested"
    }


def plain(name):
    """Runs with neither labels nor reuse reports."""
    return {f"seed {seed}": play(name, seed, stock=True, asks=False) for seed in range(SEEDS)}


def main(out, *kinds):
    players = {"labelled": labelled, "unlabelled": unlabelled, "plain": plain}
    recording = {
        kind: {name: players[kind](name) for name in (PLAIN if kind == "plain" else SCENARIOS)}
        for kind in kinds
    }
    Path(out).write_bytes(msgspec.msgpack.encode(recording))


if __name__ == "__main__":
    main(*sys.argv[1:])
