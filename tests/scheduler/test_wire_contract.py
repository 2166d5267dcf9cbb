"""The schema, the producer and the installed vLLM agree on what is sent."""

import pickle
import typing

import msgspec
import pytest
from vllm.distributed import kv_events as stock

from tests.harness.connectors import Load, scripted
from tests.harness.groups import full, sliding
from tests.harness.producer import SERIES, LabelledStored
from tests.harness.workload import POET
from vllm_kvevents import schema
from vllm_kvevents._engine.records import RecordEvent

LABEL_FIELDS = ["origin", "promotion", "request_id", "load_seconds", "layout", "admission"]
# vLLM always sends these. SGLang and early vLLM releases do not.
OPTIONAL_HERE = {"lora_id", "medium", "lora_name"}


def shape(struct):
    return [
        (field.name, field.type, None if field.name in OPTIONAL_HERE else field.default)
        for field in msgspec.structs.fields(struct)
    ]


@pytest.mark.skipif(SERIES, reason="the series has fewer fields: see the next test")
def test_the_schema_has_the_producers_fields():
    *expected, admission = shape(schema.BlockStored)
    assert admission == ("admission", schema.Admission | None, None)
    expected.append(("admission", dict[str, typing.Any] | None, None))
    if "lookahead_token_ids" not in stock.BlockStored.__struct_fields__:  # vLLM 0.32
        expected = [field for field in expected if field[0] != "lookahead_token_ids"]
    assert shape(LabelledStored) == expected
    assert list(LabelledStored.__struct_fields__[-len(LABEL_FIELDS) :]) == LABEL_FIELDS
    vllms = shape(stock.BlockStored)
    assert expected[: len(vllms)] == vllms


@pytest.mark.skipif(not SERIES, reason="tests/upstream runs it on a vLLM with the series")
def test_the_schema_has_the_series_fields_and_values():
    *vllms, origin, promotion = shape(stock.BlockStored)
    assert vllms == shape(schema.BlockStored)[: -len(LABEL_FIELDS)]
    assert origin == ("origin", stock.BlockOrigin | None, None)
    assert promotion == ("promotion", stock.BlockPromotion | None, None)
    assert set(typing.get_args(stock.BlockOrigin)) == set(schema.Origin)
    assert set(typing.get_args(stock.BlockPromotion)) == set(schema.Promotion)


def test_the_schema_has_vllms_other_events_and_the_records():
    assert shape(schema.AllBlocksCleared) == shape(stock.AllBlocksCleared)
    vllms = shape(stock.BlockRemoved)
    assert shape(schema.BlockRemoved)[: len(vllms)] == vllms
    assert schema.BlockRemoved.__struct_fields__ == RecordEvent.__struct_fields__


@pytest.mark.skipif(SERIES, reason="the series alone sends no records")
def test_the_schema_has_every_key_of_the_records(start):
    engine = start([sliding(4, 8), full(4)], connector=scripted(), blocks=14)
    options = dict(tag="app", session_id="chat", lora_request=POET, outputs=12)
    engine.run(range(9), **options)
    engine.add(range(17), loads=[Load(12, steps=0)], **options)
    engine.add(range(50, 55), sampling={"prompt_logprobs": 1}, **options)
    engine.drain()
    events = [event for payload in engine.payloads for event in msgspec.msgpack.decode(payload)[1]]
    never_here = {"unstored_prompt_tokens", "decodes", "readmitted", "unit", "unit_hashes"}
    for kind in (schema.Admission, schema.Ending, schema.Cached):
        keys = {key for event in events for key in event.get(kind.__name__.lower(), ())}
        assert keys - never_here == set(kind.__struct_fields__) - never_here


def test_the_schema_has_vllms_batch_and_tags():
    def tags(batch):
        (event,) = typing.get_args(msgspec.structs.fields(batch)[1].type)
        configs = [member.__struct_config__ for member in typing.get_args(event)]
        return [(config.tag_field, config.tag, config.array_like) for config in configs]

    assert tags(schema.KVEventBatch) == tags(stock.KVEventBatch)
    ours, vllms = shape(schema.KVEventBatch), shape(stock.KVEventBatch)
    assert [ours[0], ours[2]] == [vllms[0], *vllms[2:]]
    assert schema.KVEventBatch.__struct_fields__[:3] == stock.KVEventBatch.__struct_fields__
    assert stock.KVEventBatch.__struct_config__.array_like


def test_vllms_own_decoder_reads_labelled_batches(start):
    engine = start([full(4)], blocks=7, connector=scripted(), settings={"report_reuse": "all"})
    ours = engine.run(range(5)) + engine.run(range(17), loads=[Load(12, steps=0)])
    ours += engine.run(range(50, 70))
    assert {getattr(event, "origin", None) for event in ours} == {*schema.Origin, None}
    decoder = msgspec.msgpack.Decoder(stock.KVEventBatch)
    vllms = [event for payload in engine.payloads for event in decoder.decode(payload).events]
    assert [
        (type(event).__name__, event.block_hashes) for event in vllms if event.block_hashes
    ] == [(type(event).__name__, event.block_hashes) for event in ours]


def test_the_pool_sends_the_labelled_class(start):
    engine = start([full(4)])
    (pool,) = engine.pools
    pool.cache_full_blocks(engine.request(range(5)), pool.get_new_blocks(1), 0, 1, 4, 0)
    assert [type(event) for event in pool.take_events()] == [LabelledStored]


def one_event_per_label():
    labels = [("NEW", None), ("REUSED", None), ("PROMOTED", "LOADED"), ("PROMOTED", "IN_PLACE")]
    return [
        LabelledStored([1], None, [5, 6], 2, None, "GPU", None, origin=origin, promotion=promotion)
        for origin, promotion in labels
    ]


def test_each_label_hashes_differently():
    events = one_event_per_label()
    assert len(set(map(hash, events))) == len(events)
    assert list(map(hash, events)) == list(map(hash, one_event_per_label()))
    assert [events.count(event) for event in one_event_per_label()] == [1, 1, 1, 1]


def test_the_aggregator_keeps_one_event_per_label_across_pickling():
    aggregator = stock.KVEventAggregator(num_workers=2)
    for _worker in range(2):
        aggregator.add_events(pickle.loads(pickle.dumps(one_event_per_label())))
        aggregator = pickle.loads(pickle.dumps(aggregator))
    assert aggregator.get_common_events() == one_event_per_label()
