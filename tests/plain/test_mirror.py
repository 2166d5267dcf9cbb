import random
from collections import Counter

import pytest
from msgspec import msgpack

from vllm_kvevents import CacheMirror, Health, Location
from vllm_kvevents._cache.copies import Copies
from vllm_kvevents.schema import AllBlocksCleared, BlockRemoved, BlockStored, KVEventBatch, decode
from vllm_kvevents.updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced, Trouble

A, B = StreamId("a"), StreamId("a", 1)


def stored(*hashes, **fields):
    return BlockStored(list(hashes), None, [], 0, **fields)


def batch(*events, stream=A):
    return Batch(stream, 0, KVEventBatch(0, list(events)))


def report(health):
    return BlockRemoved([], f"kvevents:{health}")


def mirror_of(*updates, **options):
    mirror = CacheMirror(**options)
    for update in (Synced(A), *updates):
        mirror.apply(update)
    return mirror


def test_a_block_stays_until_its_last_copy_goes_and_reuse_adds_none():
    events = stored(1, origin="NEW"), stored(1, origin="PROMOTED"), stored(1, origin="REUSED")
    mirror = mirror_of(batch(*events, BlockRemoved([1])))
    assert mirror.locate(1) == [Location(A, "GPU", 0, 1)]
    mirror.apply(batch(BlockRemoved([1], "GPU", 0)))
    assert 1 not in mirror
    assert mirror.health(A) is Health.EXACT


def test_streams_media_and_groups_are_apart_and_offload_tiers_survive_a_clear():
    mirror = mirror_of(
        batch(stored(1, 2), stored(1, group_idx=1), stored(2, 3, medium="CPU")),
        batch(stored(1, b"bytes", -5), stream=B),
    )
    assert mirror.longest_prefix([1, 2, 3, 4]) == {A: 3, B: 1}
    assert mirror.longest_prefix([1, 2, 3], medium="GPU") == {A: 2, B: 1}
    assert mirror.longest_prefix([1, 2], group=1) == {A: 1, B: 0}
    mirror.apply(batch(AllBlocksCleared()))
    assert mirror.blocks(A) == {("CPU", 0): 2}
    assert mirror.locate(1) == [Location(B, "GPU", 0, 1)]
    assert mirror.streams() == [A, B]


UNKNOWN_EVENT = Batch(A, 0, decode(msgpack.encode([0, [{"type": "BlockMoved"}]])))
GAP = Gap(A, 1, "")


@pytest.mark.parametrize(
    ("updates", "health", "held"),
    [
        ([Trouble("a", "")], Health.EXACT, [1]),
        ([Stale(A, "")], Health.STALE, [1]),
        ([Stale(A, ""), Synced(A)], Health.EXACT, [1]),
        ([GAP, batch(stored(2), stored(3, origin="REUSED"))], Health.PARTIAL, [2, 3]),
        ([GAP, Stale(A, ""), Synced(A)], Health.PARTIAL, []),
        ([GAP, Restarted(A)], Health.EXACT, []),
        ([GAP, Snapshot(A, 5, [batch(stored(2)).batch])], Health.EXACT, [2]),
        ([batch(BlockRemoved([9]))], Health.PARTIAL, [1]),
        ([batch(BlockRemoved([9], "CPU"))], Health.EXACT, [1]),
        ([UNKNOWN_EVENT], Health.PARTIAL, [1]),
        ([batch(report("partial"))], Health.PARTIAL, [1]),
        ([batch(report("stale"))], Health.STALE, [1]),
        ([batch(report("stale"), report("exact"))], Health.EXACT, [1]),
        ([batch(report("partial")), Restarted(A)], Health.EXACT, []),
        ([GAP, batch(report("exact"))], Health.PARTIAL, []),
        ([batch(stored(*range(2, 20)))], Health.PARTIAL, []),
    ],
)
def test_health(updates, health, held):
    mirror = mirror_of(batch(stored(1)), *updates, max_blocks=10)
    assert (mirror.health(A), [h for h in range(20) if h in mirror]) == (health, held)
    assert mirror.health(B) is Health.STALE


def test_copies_count_like_a_counter():
    pick, copies, truth = random.Random(0), Copies(), Counter()
    for _ in range(5000):
        hashes = pick.choices(range(12), k=pick.randint(1, 4))
        before = set(truth)
        if pick.random() < 0.35:
            truth.update(hashes)
            assert sorted(copies.add(hashes)) == sorted(truth.keys() - before)
        else:
            all_held, lost = copies.remove_and_list(hashes)
            assert all_held == (Counter(hashes) <= truth)
            truth -= Counter(hashes)
            assert sorted(lost) == sorted(before - truth.keys())
        assert [copies.count(h) for h in range(12)] == [truth[h] for h in range(12)]


def test_owners_of_one_medium_are_counted_apart_and_shown_together():
    mine, theirs = dict(medium="CPU"), dict(medium="CPU", ownership="kvcr")
    mirror = mirror_of(batch(stored(1, 2, **mine), stored(2, 3, **theirs)))
    assert mirror.blocks(A) == {("CPU", 0): 3}
    assert mirror.locate(2) == [Location(A, "CPU", 0, 2)]
    mirror.apply(batch(BlockRemoved([1, 2], **theirs)))
    assert mirror.longest_prefix([1, 2, 3]) == {A: 3}


@pytest.mark.parametrize("block_size", [0, 16, 64])
def test_a_tier_that_sends_no_removals_keeps_only_its_latest_blocks(block_size):
    kept = 160 // max(16, block_size)
    stores = [BlockStored([h], None, [], block_size, medium="STORAGE") for h in range(50)]
    mirror = mirror_of(batch(stored(*range(100, 150)), *stores[:kept]), max_unremoved_tokens=160)
    assert mirror.health(A) is Health.EXACT
    mirror.apply(batch(*stores[kept:]))
    assert [h for h in range(50) if h in mirror] == list(range(50 - kept, 50))
    assert (mirror.health(A), mirror.blocks(A)["GPU", 0]) == (Health.PARTIAL, 50)


def test_a_tier_that_sends_removals_or_came_in_a_snapshot_is_not_cut():
    many = stored(*range(50), medium="CPU")
    removing = batch(stored(-1, medium="CPU"), BlockRemoved([-1], "CPU"), many)
    for update in (removing, Snapshot(A, 0, [batch(many).batch])):
        mirror = mirror_of(update, batch(stored(50, medium="CPU")), max_unremoved_tokens=160)
        assert (mirror.health(A), mirror.blocks(A)) == (Health.EXACT, {("CPU", 0): 51})


def test_in_a_large_fleet_a_look_up_visits_only_the_holders():
    class CountingHash(int):
        uses = 0

        def __hash__(self):
            CountingHash.uses += 1
            return int.__hash__(self)

    streams = [StreamId("fleet", rank) for rank in range(300)]
    mirror = mirror_of(*(batch(stored(each.rank, 1000), stream=each) for each in streams))
    assert mirror.locate(CountingHash(7)) == [Location(streams[7], "GPU", 0, 1)]
    assert CountingHash(999) not in mirror
    lengths = mirror.longest_prefix([CountingHash(7), 1000])
    assert lengths == {A: 0, **dict.fromkeys(streams, 0), streams[7]: 2}
    assert CountingHash.uses < 20
