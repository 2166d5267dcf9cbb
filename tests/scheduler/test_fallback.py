"""A fault in the labelling costs only the labels, and a fault in a record only that record."""

import sys
from importlib import import_module

import numpy as np
import pytest

from tests.harness.connectors import Load, scripted
from tests.harness.engine import STREAM
from tests.harness.groups import full, mamba
from tests.harness.producer import LabellingPool
from tests.harness.snapshot_client import ask, count
from tests.harness.workload import Alone, Workload
from vllm_kvevents import CacheMirror, Health
from vllm_kvevents.schema import BlockStored, KVEventBatch, decode
from vllm_kvevents.updates import Snapshot, Synced

POOL_MODULE = sys.modules[LabellingPool.__module__]
LOADS = sys.modules[POOL_MODULE.current_load.__module__]

FAULTS = {
    "building a store": (POOL_MODULE, "OriginBlockStored"),
    "building a removal": (POOL_MODULE, "BlockRemoved"),
    "labelling full blocks": (POOL_MODULE.labels, "label_full_blocks"),
    "labelling a partial entry": (POOL_MODULE.labels, "label_partial_block"),
    "labelling a hit": (POOL_MODULE.labels, "label_hit"),
    "noting a load": (LOADS, "Load"),
}


def fail(*args, **kwargs):
    raise KeyError("a fault")


def schedule_of(engine, seed):
    """Play random traffic, and return what was scheduled at each step."""
    alone = Alone(engine)
    steps = []
    step = alone.step

    def step_and_note():
        step()
        steps.append(engine.scheduled.num_scheduled_tokens)

    alone.step = step_and_note
    Workload(alone, seed, loads=True, asks=False).run(steps=120)
    return steps


@pytest.mark.parametrize("fault", FAULTS)
def test_the_engine_serves_on_with_stock_events(start, log, monkeypatch, fault):
    options = dict(hash_size=2, blocks=48, seqs=4, max_len=128, connector=scripted())
    engine = start([full(8), mamba(8)], settings={"report_reuse": "all"}, **options)
    stock = start([full(8), mamba(8)], stock=True, **options)
    monkeypatch.setattr(*FAULTS[fault], fail)
    assert schedule_of(engine, seed=1) == schedule_of(stock, seed=1)
    assert [line.partition(".")[0] for line in log[1:]] == ["ERROR kvevents failed"]

    stores = [event for event in engine.run(range(500, 533)) if isinstance(event, BlockStored)]
    assert {event.origin for event in stores} == {None}
    mirror = engine.mirror()
    assert mirror.health(STREAM) is Health.PARTIAL
    resident = {block_hash for _, _, block_hash in engine.resident()}
    assert sum(mirror.blocks(STREAM).values()) > 0
    assert all(block_hash in resident for block_hash in announced(engine) if block_hash in mirror)


RECORDS = import_module(LOADS.__name__.replace("loads", "records"))
RECORD_FAULTS = {
    "admission": (RECORDS, "landmark_depths", fail),
    "ending": (RECORDS._Reporter, "_queue", fail),
    "count": (RECORDS, "monotonic", fail),
    "engine": (RECORDS.Description, "engine", property(fail)),
    "layout": (RECORDS.Description, "layout", property(fail)),
}


@pytest.mark.parametrize("fault", RECORD_FAULTS)
def test_a_fault_in_the_records_leaves_the_labels(start, log, monkeypatch, fault):
    engine = start([full(4)], connector=scripted(), settings={"report_reuse": "all"})
    with monkeypatch.context() as patch:
        patch.setattr(*RECORD_FAULTS[fault])
        events = engine.run(range(9)) + engine.run(range(21), loads=[Load(16)])
    assert [event.origin for event in events] == ["NEW", "REUSED", "PROMOTED", "NEW"]
    assert [line.partition(",")[0] for line in log[1:]] == ["ERROR kvevents left a record out"]
    assert engine.run(range(100, 109))[0].admission.prompt_tokens == 9
    assert engine.mirror().health(STREAM) is Health.EXACT


def test_a_connector_that_counts_in_numpy_spoils_no_batch(start):
    engine = start([full(4)], connector=scripted())
    (store, _) = engine.run(range(13), loads=[Load(np.int64(8))])
    assert (store.origin, store.admission.loaded_tokens) == ("PROMOTED", 8)


def announced(engine):
    for payload in engine.payloads:
        for event in decode(payload).events:
            yield from getattr(event, "block_hashes", ())


def test_a_late_subscriber_learns_of_it_from_the_snapshot(start, monkeypatch):
    address = "inproc://snapshots-after-a-fault"
    engine = start([full(4)], settings={"snapshot_endpoint": address})
    monkeypatch.setattr(POOL_MODULE, "OriginBlockStored", fail)
    engine.run(range(9))
    engine.run(range(100, 109))
    seq, _, events = ask(address)
    mirror = CacheMirror()
    mirror.apply(Snapshot(STREAM, seq, [KVEventBatch(0, events)]))
    mirror.apply(Synced(STREAM))
    assert mirror.health(STREAM) is Health.PARTIAL
    assert {} != count(events) <= engine.resident()
