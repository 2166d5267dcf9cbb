"""1,200 seeded schedules of drops, duplicates, delays and restarts."""

import os
from collections import Counter

import pytest

from tests.plain.simulation import Simulation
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
