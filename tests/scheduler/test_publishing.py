"""What leaves the engine and when: resets, large steps, and hits without their tokens."""

import pytest

from tests.harness.connectors import OFFLOAD_CONNECTORS, connector, scripted
from tests.harness.engine import STREAM
from tests.harness.groups import full
from vllm_kvevents import Health
from vllm_kvevents.schema import AllBlocksCleared, BlockStored

FUTURE = 4e9  # so that no request waits
OFFLOADS = {
    **OFFLOAD_CONNECTORS,
    "inside a MultiConnector": connector(
        "MultiConnector", connectors=[OFFLOAD_CONNECTORS["OffloadingConnector"], scripted()]
    ),
}


def test_the_reset_of_an_idle_engine_is_published_at_once(start):
    engine = start([full(4)])
    engine.run(range(21))
    assert engine.scheduler.reset_prefix_cache()
    assert engine.published() == [AllBlocksCleared()]


def test_a_refused_reset_publishes_no_clear(start):
    engine = start([full(4)])
    engine.add(range(21), outputs=5)
    engine.step()
    assert not engine.scheduler.reset_prefix_cache()
    assert engine.mirror().blocks(STREAM) == {("GPU", 0): 5}


def offload(engine, tokens):
    engine.run(tokens, outputs=3)
    engine.run([1])  # a store is announced a step after it is made


@pytest.mark.parametrize("name", OFFLOADS)
def test_an_offload_tier_is_emptied_only_with_its_connector(start, name):
    engine = start([full(4)], connector=OFFLOADS[name])
    for _ in range(2):  # the second time, the same hashes come back
        offload(engine, range(33))
        assert engine.scheduler.reset_prefix_cache()
        assert engine.mirror().blocks(STREAM) == {("CPU", 0): 8}
        engine.scheduler.reset_prefix_cache(True, reset_connector=True)
        mirror = engine.mirror()
        assert (mirror.blocks(STREAM), mirror.health(STREAM)) == ({}, Health.EXACT)


@pytest.mark.parametrize("name", OFFLOAD_CONNECTORS)
def test_a_connectors_reset_leaves_the_gpu_tier_alone(start, name):
    engine = start([full(4)], connector=OFFLOAD_CONNECTORS[name])
    offload(engine, range(33))
    engine.scheduler.reset_connector_cache()
    assert engine.mirror().blocks(STREAM) == {("GPU", 0): 8}


def test_a_step_with_many_hits_on_a_long_prefix_becomes_small_batches(start):
    options = dict(blocks=3000, max_len=32_768, budget=32_768, seqs=64)
    engine = start([full(16)], settings={"report_reuse": "all"}, **options)
    document = list(range(70_000, 102_000))
    engine.run(document)
    engine.payloads.clear()
    names = [engine.add([*document, question]).request_id for question in range(64)]
    events = engine.step()
    assert [(event.request_id, event.token_ids) for event in events] == [
        (name, document) for name in names
    ]
    assert sum(map(len, engine.payloads)) > 10 << 20
    assert max(map(len, engine.payloads)) < 3 << 20


def test_hashes_reports_every_hit_as_all_does_but_for_the_tokens(start):
    def second_turn(report_reuse):
        engine = start([full(4)], settings={"report_reuse": report_reuse})
        engine.run(range(9), cache_salt="pepper")
        return engine.run(range(17), cache_salt="pepper", arrival_time=FUTURE)

    hit, *computed = second_turn("all")
    assert (hit.origin, hit.token_ids) == ("REUSED", [*range(8)])
    hit.token_ids = []
    hit.extra_keys = None
    assert second_turn("hashes") == [hit, *computed]
    assert [type(event) for event in computed] == [BlockStored]
