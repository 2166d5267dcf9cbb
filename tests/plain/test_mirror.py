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
        if pick.random() < 0.35:
            copies.add(hashes)
            truth.update(hashes)
        else:
            assert copies.remove(hashes) == (Counter(hashes) <= truth)
            truth -= Counter(hashes)
        assert [copies.count(h) for h in range(12)] == [truth[h] for h in range(12)]
