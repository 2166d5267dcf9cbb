"""What an engine's snapshot process keeps, and the snapshots that it makes."""

import gc
import random
import tracemalloc
from collections import Counter

import pytest
from msgspec import msgpack

from vllm_kvevents._publish.snapshot_worker import SnapshotKeeper
from vllm_kvevents.schema import AllBlocksCleared, BlockRemoved, BlockStored, Event


def record(keeper, *events):
    keeper.apply(msgpack.encode([0, events]))


def chain(first, count, parent=None, **fields):
    hashes = list(range(first, first + count))
    return BlockStored(hashes, parent, [-h for h in hashes], 1, **fields)


def snapshot(keeper):
    batches = keeper.store.state().snapshot()
    return [event for events in batches for event in msgpack.decode(events, type=list[Event])]


def bytes_kept(fill, **options):
    """The memory of a keeper after `fill`, and the keeper."""
    tracemalloc.start()
    try:
        keeper = SnapshotKeeper(**options)
        fill(keeper)
        gc.collect()
        return tracemalloc.get_traced_memory()[0], keeper
    finally:
        tracemalloc.stop()


def test_an_evicted_ancestor_is_stored_and_removed_again():
    keeper = SnapshotKeeper()
    record(keeper, chain(1, 4), chain(10, 1, parent=2), chain(20, 2))
    record(keeper, BlockRemoved([1, 2, 3, 4, 20, 21]))
    assert snapshot(keeper) == [chain(1, 2), chain(10, 1, parent=2), BlockRemoved([1, 2], "GPU", 0)]


@pytest.mark.parametrize("seed", range(5))
def test_a_counting_consumer_ends_exact_and_parents_come_first(seed):
    pick, keeper, truth = random.Random(seed), SnapshotKeeper(), Counter()
    for step in range(4000):
        medium = pick.choice(("GPU", "CPU"))
        held = [block_hash for where, block_hash in truth if where == medium]
        if step % 1500 == 1499:
            record(keeper, AllBlocksCleared())
            truth = Counter({key: n for key, n in truth.items() if key[0] != "GPU"})
        elif len(held) > 30:
            gone = pick.sample(held, 20)
            record(keeper, BlockRemoved(gone, medium))
            truth -= Counter((medium, block_hash) for block_hash in gone)
        else:  # block n + 1 is the child of block n, and each thousand is a root
            parent = pick.choice([None, *(h for h in held if h % 1000 < 900)][:4])
            first = pick.randrange(40) * 1000 if parent is None else parent + 1
            event = chain(first, pick.choice((1, 1, 1, 2, 5, 9)), parent, medium=medium)
            record(keeper, event, chain(first, 1, parent, medium=medium, origin="REUSED"))
            truth.update((medium, block_hash) for block_hash in event.block_hashes)
        if step % 97 == 0:
            copies, known = Counter(), {None}
            for event in snapshot(keeper):
                keys = [(event.medium, block_hash) for block_hash in event.block_hashes]
                if isinstance(event, BlockStored):
                    assert event.parent_block_hash in known
                    assert event.token_ids == [-h for h in event.block_hashes]
                    known.update(event.block_hashes)
                    copies.update(keys)
                else:
                    copies.subtract(keys)
            assert copies == truth


@pytest.mark.parametrize("traffic", ["churn", "second copies", "long stores with one survivor"])
def test_what_is_kept_stays_in_proportion_to_what_is_resident(traffic):
    def fill(keeper):
        record(keeper, chain(-100, 100))
        for turn in range(1000):
            event = chain(1000 * turn if traffic != "second copies" else -100, 100)
            record(keeper, event, BlockRemoved(event.block_hashes[traffic.endswith("survivor") :]))

    assert bytes_kept(fill)[0] < 1_000_000  # all 100,000 blocks would take several times that


def decoded_block(request, index):
    """The store of one decoded block, as large as a real engine's."""
    block_hash = (1 << 63) + request * 1000 + index
    return BlockStored(
        [block_hash],
        block_hash - 1 if index else None,
        [100_000 + index] * 16,
        16,
        medium="GPU",
        extra_keys=[None],
        group_idx=0,
        kv_cache_spec_kind="full_attention",
        origin="NEW",
        request_id=f"chatcmpl-{request:032}-0123abcd",
    )


def test_decoded_blocks_take_little_more_than_their_tokens():
    def fill(keeper):
        for index in range(50):
            record(keeper, *(decoded_block(request, index) for request in range(200)))

    size, keeper = bytes_kept(fill)
    assert size < 300 * 10_000
    assert sum(len(store.block_hashes) for store in snapshot(keeper)) == 10_000


@pytest.mark.parametrize("keys", [None, [None], [("salt", b"image")]])
@pytest.mark.parametrize("lookahead", [None, [[9]]])
def test_one_block_stores_are_joined_and_cut_without_loss(keys, lookahead):
    def blocks(first, count, request):
        return chain(
            first,
            count,
            first - 1 or None,
            extra_keys=keys and keys * count,
            lookahead_token_ids=lookahead and lookahead * count,
            request_id=request,
        )

    keeper = SnapshotKeeper()
    record(keeper, *(blocks(first, 1, "a" if first < 4 else "b") for first in range(1, 8)))
    assert snapshot(keeper) == [blocks(1, 3, "a"), blocks(4, 4, "b")]
    record(keeper, BlockRemoved([6, 7]))
    assert snapshot(keeper) == [blocks(1, 3, "a"), blocks(4, 2, "b")]


def test_a_connectors_placeholders_go_out_one_by_one_as_they_came():
    stores = [BlockStored([h], None, [], 0, medium="CPU", ownership="kvcr") for h in range(5)]
    keeper = SnapshotKeeper()
    record(keeper, *stores, BlockRemoved([0, 2, 4], "CPU", ownership="kvcr"))
    assert snapshot(keeper) == [stores[1], stores[3]]


NEVER_REMOVED = {
    "placeholders": lambda first: [
        BlockStored([h], None, [], 0, medium="STORAGE") for h in range(first, first + 100)
    ],
    "one endless chain": lambda first: [chain(first, 100, first - 1, medium="STORAGE")],
    "the same blocks again": lambda first: [chain(1000, 100, medium="STORAGE")],
}


@pytest.mark.parametrize("kind", NEVER_REMOVED)
def test_a_tier_that_sends_no_removals_is_bounded_and_the_snapshot_says_so(kind):
    def fill(keeper):
        for first in range(0, 50_000, 100):
            record(keeper, *NEVER_REMOVED[kind](first))

    size, keeper = bytes_kept(fill, max_unremoved_tokens=16_000)
    assert size < 700_000  # all 50,000 blocks would take several times that
    assert snapshot(keeper)[0] == BlockRemoved([], "kvevents:partial")


def test_an_unreadable_event_makes_snapshots_partial_and_costs_only_itself():
    keeper = SnapshotKeeper()
    record(keeper, chain(1, 2), {"type": "BlockStored"}, chain(5, 2))
    assert snapshot(keeper) == [BlockRemoved([], "kvevents:partial"), chain(1, 2), chain(5, 2)]
