"""The facts of each admission, against vLLM's own statistics."""

import time
from collections import Counter

import pytest

from tests.harness.connectors import Load, scripted
from tests.harness.groups import full
from tests.harness.workload import Workload
from tests.scheduler.test_laws import SCENARIOS
from tests.upstream.record import Alone
from vllm_kvevents.schema import BlockStored, decode

HASHES = {"report_reuse": "hashes"}


def admissions(events):
    stores = [event for event in events if isinstance(event, BlockStored)]
    return [store.admission for store in stores if store.admission is not None]


def test_only_the_first_store_of_an_admission_has_them(start):
    engine = start([full(4)], settings=HASHES)
    engine.run(range(9))
    arrived_at = time.time() - 3
    hit, *later = engine.run(range(18), outputs=9, arrival_time=arrived_at)
    admission = hit.admission
    assert (admission.prompt_tokens, admission.hit_tokens, admission.arrived_at) == (
        18,
        8,
        arrived_at,
    )
    assert 3 <= admission.queue_seconds <= time.time() - arrived_at
    assert (admission.readmitted, admission.reads_cache) == (False, True)
    assert [event.admission for event in later] == [None] * 3


def test_a_hit_that_is_not_reported_is_unknown_and_not_0(start):
    engine = start([full(4)])
    assert admissions(engine.run(range(9)))[0].hit_tokens is None
    assert admissions(engine.run(range(9), full_report=True))[0].hit_tokens == 8


def test_a_request_for_prompt_logprobs_does_not_read_the_cache(start):
    events = start([full(4)]).run(range(9), sampling={"prompt_logprobs": 1})
    assert not admissions(events)[0].reads_cache


def test_they_wait_for_a_store_that_comes_late(start):
    engine = start([full(4)], settings=HASHES, connector=scripted())
    (short,) = admissions(engine.run([1, 2], outputs=4))
    (loaded,) = admissions(engine.run(range(10, 23), loads=[Load(10, steps=2)]))
    assert (short.prompt_tokens, loaded.prompt_tokens, loaded.hit_tokens) == (2, 13, 10)


def test_prompts_that_fill_no_block_are_counted_with_the_next(start):
    engine = start([full(4)])
    assert engine.run([1, 2]) == engine.run([1, 2, 3]) == []
    assert admissions(engine.run(range(9)))[0].unstored_prompt_tokens == 5


@pytest.mark.parametrize(
    "name", ["full", "full, async", "sliding alone", "match unit", "hisparse", "speculative"]
)
def test_they_add_up_to_vllms_queries_and_hits(start, name):
    groups, _, traffic, options = SCENARIOS[name]
    engine = start(groups, settings=HASHES, **options)
    manager = engine.scheduler.kv_cache_manager
    record = manager.record_prefix_cache_stats
    counted = Counter()

    def record_and_count(request, num_hits):
        is_again = request.num_preemptions > 0
        counted["tokens"] += 0 if is_again else request.num_tokens
        counted["hits again" if is_again else "hits"] += num_hits
        record(request, num_hits)

    manager.record_prefix_cache_stats = record_and_count
    Workload(Alone(engine), seed=0, **traffic).run(steps=300)
    engine.run(range(1000, 1033))  # it carries the last of the short prompts
    sent = Counter()
    for each in admissions(e for payload in engine.payloads for e in decode(payload).events):
        sent["tokens"] += each.unstored_prompt_tokens + each.prompt_tokens * (not each.readmitted)
        sent["hits again" if each.readmitted else "hits"] += each.hit_tokens
    assert +sent == +counted
    assert sent["hits"] > 0
