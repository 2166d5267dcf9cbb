"""The laws of the stream, on every engine path. KVEVENTS_SEEDS=200 searches further."""

import os
from collections import Counter

import pytest

from tests.harness.connectors import Load, scripted
from tests.harness.engine import Engine
from tests.harness.groups import full, mamba
from tests.harness.laws import PoolOverdrawnError, Twins
from tests.harness.scenarios import (
    ALWAYS,
    MAY_OVERDRAW,
    SCENARIOS,
)
from tests.harness.workload import Workload

# Even seeds report every hit and odd seeds do not, so a scenario needs at least two.
SEEDS = max(2, int(os.environ.get("KVEVENTS_SEEDS", "4")))


def play(name, seed):
    groups, _, traffic, options = SCENARIOS[name]
    report_all = seed % 2 == 0
    settings = {"report_reuse": "all"} if report_all else None
    with (
        Engine(groups, settings=settings, **options) as ours,
        Engine(groups, stock=True, **options) as stock,
    ):
        twins = Twins(ours, stock, report_all=report_all)
        try:
            Workload(twins, seed, **traffic).run(steps=300)
        except Exception as error:
            if isinstance(error, PoolOverdrawnError) and name in MAY_OVERDRAW:
                return twins.seen
            error.add_note(f"scenario {name!r}, seed {seed}")
            raise
    return twins.seen


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_laws_hold(name):
    seeds = max(SEEDS, 4) if name in MAY_OVERDRAW else SEEDS  # some of these end early
    seen = sum((play(name, seed) for seed in range(seeds)), Counter())
    assert SCENARIOS[name][1] <= set(seen)


@pytest.mark.parametrize("name", ["extra keys", "match unit"])
def test_the_laws_hold_with_byte_hashes(name, byte_hashes):
    with Engine([full(4)]) as engine:
        assert isinstance(engine.run(range(5))[0].block_hashes[0], bytes)
    assert set(play(name, 0)) >= ALWAYS


@pytest.mark.skipif(not MAY_OVERDRAW, reason="vLLM has fixed it")
def test_stock_vllm_crashes_on_a_mamba_load_into_a_full_pool(start):
    """It counts one Mamba block for a synchronous load and the step after it, and takes two."""
    engine = start([full(4), mamba(4)], blocks=5, connector=scripted(), stock=True)
    engine.add(range(12), loads=[Load(8)])
    with pytest.raises(ValueError, match="Cannot get 1 free blocks from the pool"):
        engine.step()
