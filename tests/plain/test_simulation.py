"""Seeded schedules of drops, duplicates, delays, restarts and resets, in two tiers."""

import os
from collections import Counter

import pytest

from tests.plain.simulated_relay import SimulatedRelay
from tests.plain.simulation import STREAM, Simulation
from vllm_kvevents import Health

SEEDS = int(os.environ.get("KVEVENTS_SCHEDULES", "300"))


@pytest.mark.parametrize("snapshot", [False, True], ids=["stock", "snapshots"])
@pytest.mark.parametrize("replay", [False, True], ids=["no replay", "replay"])
def test_the_mirror_is_exact_or_says_that_it_is_not(replay, snapshot):
    endings, notices = Counter(), Counter()
    for seed in range(SEEDS):
        simulation = Simulation(seed, replay=replay, snapshot=snapshot)
        try:
            health = simulation.run()
            if health is Health.EXACT:
                assert simulation.mirrored() == simulation.process.copies
            elif health is Health.PARTIAL:
                assert simulation.mirrored().keys() <= simulation.process.copies.keys()
            assert health is Health.EXACT or not snapshot
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        endings[health] += 1
        notices += simulation.notices
    print(dict(endings), dict(notices))
    assert {"Gap", "Restarted", "Stale", "Synced"} <= set(notices)
    assert ("Snapshot" in notices) == snapshot
    if replay and not snapshot:  # saying "not exact" every time would be no achievement
        assert endings[Health.EXACT] > SEEDS / 3
        assert endings[Health.STALE] < SEEDS / 30


@pytest.mark.parametrize("snapshot", [False, True], ids=["stock", "snapshots"])
def test_behind_a_relay_routers_end_at_the_engines_state_in_every_tier(snapshot):
    seen = Counter()
    for seed in range(SEEDS // 3):
        relay = SimulatedRelay("llm-d" if seed % 2 else None)
        simulation = Simulation(seed, replay=True, snapshot=snapshot, relay=relay)
        try:
            health = simulation.run()
            assert relay.mirror.health(STREAM) is health
            if health is Health.EXACT:
                assert relay.router.blocks == simulation.process.copies.keys()
            elif health is Health.PARTIAL:
                assert relay.router.blocks <= simulation.process.copies.keys()
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
        seen[health] += 1
        seen["withdrawn"] += any("the engine is gone" in line for line in relay.log)
    assert seen[Health.EXACT] > SEEDS / 10
    assert seen["withdrawn"] > 0
