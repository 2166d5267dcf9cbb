"""The decoder, on each form that has been on the wire and on broken payloads."""

import pickle

import pytest
from msgspec.msgpack import encode

from tests.plain.wire_forms import LABELLED, STORE, V0_10, V0_18, V0_22, V0_33, store
from vllm_kvevents import _fast_decoders as decoders
from vllm_kvevents.schema import (
    MAX_PAYLOAD_BYTES,
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    DecodeError,
    KVEventBatch,
    Origin,
    Promotion,
    decode,
)


def only_event(event):
    (decoded,) = decode(encode([1.5, [event]])).events
    return decoded


@pytest.mark.parametrize("fields", [STORE, V0_10, V0_18, V0_22])
def test_array_stores(fields):
    assert only_event(["BlockStored", *fields.values()]) == BlockStored(**fields)


@pytest.mark.parametrize("fields", [STORE, V0_22, V0_33, LABELLED])
def test_map_stores(fields):
    assert only_event(store(**fields)) == BlockStored(**fields)


@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (["BlockRemoved", [1]], BlockRemoved([1])),
        (["BlockRemoved", [1], "CPU"], BlockRemoved([1], "CPU")),
        (["BlockRemoved", [1], "GPU", 2, {"later": 1}], BlockRemoved([1], "GPU", 2)),
        ({"type": "BlockRemoved", "block_hashes": [1], "later": [1]}, BlockRemoved([1])),
        (["AllBlocksCleared"], AllBlocksCleared()),
        ({"type": "AllBlocksCleared", "later": 1}, AllBlocksCleared()),
        (["BlockStored", *V0_22.values(), 7, {"later": 1}], BlockStored(**V0_22)),
        (["BlockStored", *V0_10.values(), {"cache_salt": "s"}], BlockStored(**V0_10)),  # SGLang
        (store(cache_salt="s", medium="CPU_PINNED"), BlockStored(**STORE, medium="CPU_PINNED")),
        (store(token_ids=[], block_size=0), BlockStored([11, 12], 10, [], 0)),
    ],
)
def test_missing_and_unknown_fields(event, expected):
    assert only_event(event) == expected


@pytest.mark.parametrize("block_hash", [0, 2**64 - 1, -(2**63), bytes(range(32))])
def test_hash_types(block_hash):
    as_map = store(block_hashes=[block_hash], parent_block_hash=block_hash)
    for event in map(only_event, (as_map, list(as_map.values()))):
        assert (event.block_hashes, event.parent_block_hash) == ([block_hash], block_hash)


@pytest.mark.parametrize("events", [[], [["AllBlocksCleared"]]])
@pytest.mark.parametrize("tail", [[], [None], [3], [3, b"i" * 16], [3, b"i" * 16, "later"]])
def test_batch_forms(events, tail):
    batch = decode(encode([2, events, *tail]))
    assert (batch.ts, len(batch.events)) == (2.0, len(events))
    assert [batch.data_parallel_rank, batch.publisher_id] == [*tail, None, None][:2]


def test_known_labels_are_enums_and_others_stay_text():
    known = only_event(store(**LABELLED))
    assert known.origin is Origin.PROMOTED
    assert known.promotion is Promotion.LOADED
    assert only_event(store(origin="BORROWED")).origin == "BORROWED"
    assert only_event(store()).origin is None


def test_an_unknown_event_type_costs_only_itself():
    batch = decode(encode([0, [{"type": "BlockMoved"}, store(), ["BlockPinned", 1], store()]]))
    assert batch.events == [BlockStored(**STORE)] * 2
    assert batch.unknown_events == ("BlockMoved", "BlockPinned")
    assert decode(encode([0, [store()]])).unknown_events == ()


def test_every_truncation_is_refused():
    payload = encode([0.5, [store(**LABELLED), ["BlockRemoved", [1]]], 0])
    for length in range(len(payload)):
        with pytest.raises(DecodeError, match="truncated"):
            decode(payload[:length])


DEEP = b"\x91" * 100_000 + b"\x00"
BROKEN = {
    "Expected `array`, got `object`": encode({"ts": 0}),
    "Expected `float`": encode(["now", []]),
    "events: Expected `array`": encode([0, 5]),
    r"event 1: Expected `int`.*token_ids\[0\]": encode([0, [store(), store(token_ids=["a"])]]),
    "event 0: .*block_hashes": encode([0, [["BlockRemoved", ["text"]]]]),
    "event 0: .*missing required field `token_ids`": encode([0, [["BlockStored", [1], None]]]),
    "event 0: .*missing required field `type`": encode([0, [{}]]),
    "trailing": encode([0, []]) + b"\x00",
    "UTF-8": encode([0, [store(medium="xx")]]).replace(b"xx", b"\xff\xfe"),
    "extra_keys are nested too deeply": encode([0, [store(extra_keys=[[[[[[[[[[1]]]]]]]]]])]]),
    "payload is nested too deeply": b"\x95\x00\x90\xc0\xc0" + DEEP,
    "truncated": b"\x92\x00\xdd\xff\xff\xff\xff",
    "are over 2097152 lists": encode([0, [store(extra_keys=[[[]] * 2**20])] * 3]),
    "token pairs are over": encode([0, [store(token_ids=[[1, 2]] * (2**21 + 1))]]),
    "event 0: token_ids: ": encode([0, [store(token_ids=[[1, 2, 3]])]]),
    "events is over the": encode([0, [None] * (2**20 + 1)]),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_payload_is_refused_with_its_cause(cause):
    with pytest.raises(DecodeError, match=cause):
        decode(BROKEN[cause])


def test_an_oversized_payload_is_refused():
    with pytest.raises(DecodeError, match="bytes is over the"):
        decode(bytes(MAX_PAYLOAD_BYTES + 1))


def test_a_huge_batch_of_ordinary_tokens_decodes():
    tokens = [0x9090] * 2**21  # each has two bytes that look like an empty list
    assert only_event(store(token_ids=tokens)).token_ids == tokens


@pytest.mark.parametrize("form", [store(**V0_22), ["BlockStored", *V0_22.values()]])
def test_a_batch_without_its_tokens_equals_the_same_plain_one(form):
    lean = decoders.decode_without_tokens(encode([0, [form]]))
    expected = KVEventBatch(0, [BlockStored(**{**V0_22, "token_ids": []})])
    assert lean == expected == decode(encode(lean)) == pickle.loads(pickle.dumps(lean))
    assert type(lean.events[0]) is BlockStored


def test_lookahead_tokens_are_left_out_with_the_others():
    (lean,) = decoders.decode_without_tokens(encode([0, [store(**LABELLED)]])).events
    assert lean == BlockStored(**{**LABELLED, "token_ids": [], "lookahead_token_ids": None})


PAIRS = [[1, 2], [2, 3], [3, 4], [4, 5]]
UNPAIRED = BlockStored(**STORE, lookahead_token_ids=[[3], [5]])
NO_TOKENS = BlockStored([11, 12], 10, [], 0)
DIALECTS = {
    "pairs": (store(token_ids=PAIRS), UNPAIRED),
    "pairs in an array": (["BlockStored", [11, 12], 10, PAIRS, 2], UNPAIRED),
    "nil": (store(token_ids=None, block_size=None), NO_TOKENS),
    "nil tokens": (store(token_ids=None, block_size=0), NO_TOKENS),
    "nil in an array": (["BlockStored", [11, 12], 10, None, None], NO_TOKENS),
    "packed twice": (encode(["BlockStored", *STORE.values()]), BlockStored(**STORE)),
    "a map packed twice": (encode(store(token_ids=PAIRS)), UNPAIRED),
}
SUBSCRIBERS_DECODERS = [
    decoders.decode_with_tokens,
    decoders.decode_with_raw_tokens,
    decoders.decode_without_tokens,
]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_other_publishers_stores_decode(dialect):
    event, expected = DIALECTS[dialect]
    payload = encode([0, [event, encode(["BlockRemoved", [1]])]])
    assert decode(payload).events == [expected, BlockRemoved([1])]
    assert decoders.decode_without_tokens(payload).events[0].block_hashes == [11, 12]
    relayed = decoders.decode_with_raw_tokens(encode([0, [event]]))
    assert encode(relayed.events) == encode([expected])


@pytest.mark.parametrize("decoder", SUBSCRIBERS_DECODERS)
@pytest.mark.parametrize(
    "bad",
    [
        store(block_hashes="text"),
        store(medium="xx"),
        store(extra_keys=[[[[[[[[[[1]]]]]]]]]]),
        ["BlockRemoved"],
        {},
        7,
        b"",
        b"\xc1",
        encode(encode(store())),
    ],
)
def test_in_a_subscriber_an_unreadable_event_costs_only_itself(decoder, bad):
    removal = {"type": "BlockRemoved", "block_hashes": [1]}
    payload = encode([0, [removal, bad, removal]]).replace(b"xx", b"\xff\xfe")
    batch = decoder(payload)
    assert batch.events == [BlockRemoved([1])] * 2
    assert [name.partition(": ")[0] for name in batch.unknown_events] == ["unreadable"]
    with pytest.raises(DecodeError, match="event 1: "):
        decode(payload)


def test_a_batch_of_countless_unreadable_events_is_refused():
    with pytest.raises(DecodeError, match="event 65536: "):
        decoders.decode_with_tokens(encode([0, [7] * 2**20]))


def test_a_repr_hides_the_prompt():
    text = repr(decode(encode([0, [store(token_ids=[4242] * 4, lookahead_token_ids=[[4242]])]])))
    assert "4242" not in text
    assert "block_hashes=[11, 12]" in text
