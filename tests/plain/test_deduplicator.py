import random
from collections import Counter

import pytest
from msgspec import msgpack

from vllm_kvevents._fast_decoders import decode_with_raw_tokens
from vllm_kvevents._publish.deduplicator import Deduplicator
from vllm_kvevents._publish.routers import ROUTERS
from vllm_kvevents.schema import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVEventBatch,
)
from vllm_kvevents.updates import Batch, Gap, Restarted, StreamId

STREAM = StreamId("engine")


def chain(first, count, origin="NEW", medium="GPU"):
    """Block n is the child of block n - 1, holds the token -n and has the extra key n."""
    hashes = list(range(first, first + count))
    fields = dict(medium=medium, extra_keys=[(h,) for h in hashes], request_id="r", origin=origin)
    return BlockStored(hashes, first - 1 if first else None, [-h for h in hashes], 1, **fields)


def reduce(relay, *events):
    batch = decode_with_raw_tokens(msgpack.encode(KVEventBatch(0, list(events))))
    return list(map(msgpack.decode, relay.reduce(Batch(STREAM, 0, batch))))


def follow(router, events, *, clears_every_tier=False):
    """A router that keeps a set, and would be surprised by anything that needs counting."""
    for event in events:
        keys = {(event["medium"], block_hash) for block_hash in event.get("block_hashes", ())}
        if event["type"] == "BlockStored":
            first, hashes = event["block_hashes"][0], event["block_hashes"]
            assert event["parent_block_hash"] == (first - 1 if first else None)
            assert event["token_ids"] == [-h for h in hashes]
            assert event["extra_keys"] == [[h] for h in hashes]
            assert not {"origin", "request_id"} & event.keys()
            assert keys.isdisjoint(router)
            router |= keys
        elif event["type"] == "BlockRemoved":
            assert keys <= router
            assert len(keys) == len(event["block_hashes"]) > 0
            router -= keys
        else:
            router -= {key for key in router if clears_every_tier or key[0] == "GPU"}
    return router


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("clears_every_tier", [False, True])
def test_a_set_keeping_router_mirrors_the_engine(seed, clears_every_tier):
    pick, relay, truth, router = random.Random(seed), Deduplicator(), Counter(), set()
    for step in range(3000):
        medium = pick.choice(("GPU", "CPU"))
        held = [block_hash for where, block_hash in truth.elements() if where == medium]
        if pick.random() < 0.005:
            event = AllBlocksCleared()
            truth = Counter({key: n for key, n in truth.items() if key[0] != "GPU"})
        elif len(held) > 25:
            event = BlockRemoved(pick.sample(held, pick.randint(1, 20)), medium)
            truth -= Counter((medium, block_hash) for block_hash in event.block_hashes)
        elif held and pick.random() < 0.2:
            event = chain(pick.choice(held), 1, "REUSED", medium)
        else:
            event = chain(pick.randrange(40), pick.randint(1, 9), medium=medium)
            truth.update((medium, block_hash) for block_hash in event.block_hashes)
        sent = reduce(relay, event)
        assert follow(router, sent, clears_every_tier=clears_every_tier) == set(truth)
        if step % 100 == 0:
            assert follow(router, map(msgpack.decode, relay.withdrawal())) == set()
            assert follow(router, map(msgpack.decode, relay.announcement())) == set(truth)


def test_after_a_gap_a_hit_teaches_a_block_once():
    relay = Deduplicator()
    relay.reduce(Gap(STREAM, None, ""))
    hit = chain(0, 2, "REUSED")
    events = reduce(
        relay, BlockRemoved([9]), hit, chain(0, 3, "REUSED"), hit, BlockRemoved([0], "GPU")
    )
    assert follow(set(), events) == {("GPU", 1), ("GPU", 2)}


def test_stock_stores_whose_tokens_do_not_line_up_are_split_without_tokens():
    _, part = reduce(Deduplicator(), chain(1, 1), BlockStored([1, 2], None, [5, 6, 7], 1))
    assert (part["block_hashes"], part["token_ids"], part["block_size"]) == ([2], [], 0)


def test_each_owner_has_its_own_first_copy_and_its_own_withdrawal():
    relay = Deduplicator()
    stores = [BlockStored([1], None, [], 0, medium="CPU", ownership=who) for who in (None, "kvcr")]
    assert [event.get("ownership") for event in reduce(relay, *stores)] == [None, "kvcr"]
    withdrawn = list(map(msgpack.decode, relay.withdrawal()))[:-1]
    assert [event.get("ownership") for event in withdrawn] == [None, "kvcr"]
    (removal,) = reduce(relay, BlockRemoved([1], "CPU", ownership="kvcr"))
    assert (removal["block_hashes"], removal["ownership"]) == ([1], "kvcr")


def test_a_hit_that_was_reported_by_its_hashes_goes_on_as_a_store_without_tokens():
    relay = Deduplicator()
    relay.reduce(Gap(STREAM, None, ""))
    (store,) = reduce(relay, BlockStored([1, 2], None, [], 16, origin="REUSED"))
    assert (store["block_hashes"], store["token_ids"], store["block_size"]) == ([1, 2], [], 0)


def test_lookahead_is_dropped_for_a_router_that_rejects_it():
    store = BlockStored([1], None, [5], 1, lookahead_token_ids=[[6]])
    assert reduce(Deduplicator(), store)[0]["lookahead_token_ids"] == [[6]]
    assert "lookahead_token_ids" not in reduce(Deduplicator(ROUTERS["vllm-router"]), store)[0]


def test_vllm_router_gets_the_first_full_attention_group_as_group_0():
    def store(block_hash, group, kind):
        return BlockStored([block_hash], None, [5], 1, group_idx=group, kv_cache_spec_kind=kind)

    def summary(events):
        return [(e["type"], e.get("block_hashes"), e.get("group_idx")) for e in events]

    relay = Deduplicator(ROUTERS["vllm-router"])
    window, whole = store(1, 0, "sliding_window"), store(2, 1, "mla_attention")
    assert summary(reduce(relay, window, whole, store(3, 2, "full_attention"))) == [
        ("BlockStored", [1], 0),
        ("BlockRemoved", [1], 0),  # the relay now knows of a better group
        ("BlockStored", [2], 0),
    ]
    no_group = BlockStored([4], None, [5], 1, medium="CPU")
    assert summary(reduce(relay, store(2, 0, "sliding_window"), no_group)) == [
        ("BlockStored", [4], None)
    ]
    announced = map(msgpack.decode, relay.announcement())
    assert summary(announced) == [("BlockStored", [2], 0), ("BlockStored", [4], None)]
    removed = [BlockRemoved([2], group_idx=group) for group in (0, 1)]
    assert summary(reduce(relay, *removed)) == [("BlockRemoved", [2], 0)]

    relay.reduce(Restarted(STREAM))
    assert summary(reduce(relay, window)) == [("BlockStored", [1], 0)]
