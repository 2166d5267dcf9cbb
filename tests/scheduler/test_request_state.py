import gc
import weakref

import pytest

from tests.harness.connectors import Load, scripted
from tests.harness.groups import full


def test_nothing_keeps_a_finished_request(start):
    engine = start([full(4)], connector=scripted(), settings={"report_reuse": "all"})
    engine.run(range(5))
    request = weakref.ref(engine.add(range(17), name="x" * 999, loads=[Load(12, steps=1)]))
    assert len(engine.drain()) == 3
    engine.run(range(3))  # the scheduler keeps its last step's output
    gc.collect()
    assert request() is None


@pytest.mark.parametrize("name", ["r" * 128, "née", "字" * 42])
def test_an_id_within_the_limit_is_sent_whole(start, name):
    assert start([full(4)]).run(range(5), name=name)[0].request_id == name


@pytest.mark.parametrize("head", ["r" * 128, "r" * 1_000_000, "字" * 43], ids=len)
def test_a_longer_id_is_cut_and_stays_distinct(start, head):
    engine = start([full(4)])
    first = {event.request_id for event in engine.run(range(5), outputs=9, name=head + "1")}
    second = {event.request_id for event in engine.run(range(9, 14), outputs=9, name=head + "2")}
    assert (len(first), len(second), len(first | second)) == (1, 1, 2)
    for sent in first | second:
        assert len(sent.encode()) <= 128
        assert sent.startswith(head[:30])


def test_an_id_that_is_not_unicode_does_not_cost_the_batch(start):
    assert start([full(4)]).run(range(5), name="a\ud800")[0].request_id == "a\\ud800"
