import time

import pytest
from vllm.v1.request import RequestStatus

from tests.harness.connectors import OFFLOAD_CONNECTORS, Load, scripted
from tests.harness.groups import full
from tests.harness.producer import SERIES
from tests.harness.spans import show


@pytest.mark.parametrize("name", OFFLOAD_CONNECTORS)
def test_a_block_that_is_offloaded_evicted_and_loaded_back_is_promoted(start, name):
    engine = start([full(4)], blocks=9, connector=OFFLOAD_CONNECTORS[name])
    events = engine.run(range(17), outputs=3) + engine.step()
    offloaded = [event for event in events if event.medium == "CPU"]
    assert offloaded
    assert {(event.origin, event.request_id) for event in offloaded} == {(None, None)}
    engine.run(range(100, 131))
    request = engine.add(range(21))
    assert show(engine, request, engine.drain()) == "PROMOTED/LOADED(0:16) NEW(16:20)"


@pytest.mark.skipif(SERIES, reason="the series has no load_seconds")
def test_load_seconds_runs_from_admission_until_the_load_is_ready(start):
    engine = start([full(4)], connector=scripted())
    engine.add(range(13), loads=[Load(8, steps=1)])
    time.sleep(0.01)  # in the queue
    before_admission = time.monotonic()
    engine.step()
    admitted = time.monotonic()
    time.sleep(0.01)
    not_ready = time.monotonic()
    engine.step()
    ready = time.monotonic()
    time.sleep(0.01)  # until the scheduler comes back to it
    loaded, new = engine.drain()
    assert not_ready - admitted <= loaded.load_seconds <= ready - before_admission
    assert new.load_seconds is None


def test_a_synchronous_load_has_no_load_seconds(start):
    loaded, _ = start([full(4)], connector=scripted()).run(range(13), loads=[Load(8)])
    assert (loaded.promotion, loaded.load_seconds) == ("LOADED", None)


def test_a_load_is_forgotten_at_preemption(start):
    engine = start([full(4)], connector=scripted())
    request = engine.add(range(13), outputs=3, loads=[Load(8)])
    engine.step()
    assert engine.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert show(engine, request, engine.drain()) == "NEW(0:12)"


def test_an_aborted_load_does_not_label_the_next_request_of_that_id(start):
    engine = start([full(4)], connector=scripted())
    engine.add(range(13), name="again", loads=[Load(8, steps=2)])
    engine.step()
    engine.scheduler.finish_requests("again", RequestStatus.FINISHED_ABORTED)
    assert [event for _ in range(4) for event in engine.step()] == []
    request = engine.add(range(13), name="again")
    assert show(engine, request, engine.drain()) == "NEW(0:12)"
