"""The quick model's short cuts give what a whole replay of each setup gives."""

import random

import pytest

from vllm_kvevents._analysis.plan.replay import Replayer
from vllm_kvevents._analysis.plan.setups import CACHE_AWARE, RECORDED, ROUND_ROBIN, Setup
from vllm_kvevents._analysis.plan.workload import Action, Demand, Step, Workload


def overlapping_requests(pick):
    workload = Workload(block_size=1, today=Setup(1, (400,), (0,), RECORDED))
    workload.steps.append(Step(Action.JOIN, 0))
    running = []
    for number in range(200):
        document = pick.randrange(8)
        end = workload.tree.add([*range(100 * document, 100 * document + 12), 1000 + number])
        workload.requests.append(Demand(end, end, 14, hittable=13, loadable=13))
        workload.steps.append(Step(Action.ADMIT, number))
        running.append(number)
        if len(running) > 10:
            workload.steps.append(Step(Action.FINISH, running.pop(pick.randrange(10))))
    return workload


@pytest.mark.parametrize("seed", range(5))
def test_setups_in_any_order_hit_what_each_does_alone(seed):
    pick = random.Random(seed)
    workload = overlapping_requests(pick)
    setups = [
        workload.today.changed(servers=servers, blocks=blocks, routing=routing)
        for servers in (1, 2, 3)
        for blocks in (20, 40, 80, 400)
        for routing in (ROUND_ROBIN, CACHE_AWARE)
    ]
    pick.shuffle(setups)
    replayer = Replayer(workload)
    for setup in setups:
        alone = Replayer(workload).with_curves(setup, tier=False)
        assert replayer.outcome(setup).hit_blocks == alone.hit_blocks, setup
        assert Replayer(workload).outcome(setup).hit_blocks == alone.hit_blocks, setup


def test_a_curve_reaches_down_to_crowded_caches():
    workload = overlapping_requests(random.Random(0))
    replayer = Replayer(workload)
    replayer.outcome(workload.today)
    crowded = Replayer(workload).with_curves(workload.today.changed(blocks=30), tier=False)
    curve = replayer.with_curves(workload.today, tier=False).size_curve
    assert curve.hit_blocks(30) == crowded.hit_blocks
