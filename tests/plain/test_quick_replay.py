"""The quick model's short cuts give what a whole replay of each setup gives."""

import random

import pytest

from vllm_kvevents._analysis.replay.quick import QuickModel
from vllm_kvevents._requests.request import Request
from vllm_kvevents._requests.workload import (
    CACHE_AWARE,
    RECORDED,
    ROUND_ROBIN,
    Operation,
    Setup,
    Verb,
    Workload,
)


def overlapping_requests(pick):
    workload = Workload(block_size=1, today=Setup(1, (400,), (0,), RECORDED))
    workload.operations.append(Operation(Verb.JOIN, 0))
    running = []
    for number in range(200):
        document = pick.randrange(8)
        end = workload.tree.add([*range(100 * document, 100 * document + 12), 1000 + number])
        request = Request(request_id="", number=number, call="", prompt_tokens=13, block_size=1)
        request.prompt_end = request.end = end
        request.hittable_blocks = 13
        workload.requests.append(request)
        workload.operations.append(Operation(Verb.ADMIT, number))
        running.append(number)
        if len(running) > 10:
            workload.operations.append(Operation(Verb.FINISH, running.pop(pick.randrange(10))))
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
    model = QuickModel(workload)
    for setup in setups:
        alone = QuickModel(workload).run_for(setup, with_queues=True).replayed(setup)
        assert model.replay(setup).total_hit_tokens == alone.total_hit_tokens, setup
        assert QuickModel(workload).replay(setup).total_hit_tokens == alone.total_hit_tokens, setup


def test_a_curve_reaches_down_to_crowded_caches():
    workload = overlapping_requests(random.Random(0))
    crowded = workload.today.changed(blocks=30)
    model = QuickModel(workload)
    roomy_hits = model.replay(workload.today).total_hit_tokens
    on_the_curve = model.run_for(workload.today, with_queues=True).replayed(crowded)
    alone = QuickModel(workload).replay(crowded)
    assert on_the_curve.total_hit_tokens == alone.total_hit_tokens < roomy_hits
