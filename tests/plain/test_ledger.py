import random
from collections import Counter

import pytest
from msgspec import Raw, msgpack

from vllm_kvevents._publish.snapshot_store import Ledger
from vllm_kvevents.schema import AllBlocksCleared, BlockRemoved, BlockStored, Event


def record(ledger, *events):
    ledger.record(events, [Raw(msgpack.encode(event)) for event in events])


def chain(first, count, parent=None, **fields):
    hashes = list(range(first, first + count))
    return BlockStored(hashes, parent, [-h for h in hashes], 1, **fields)


def snapshot(ledger):
    raws = [raw for chunk in ledger.copy().snapshot() for raw in chunk]
    return [msgpack.decode(raw, type=Event) for raw in raws]


def test_an_evicted_ancestor_is_stored_and_removed_again():
    ledger = Ledger()
    record(ledger, chain(1, 4), chain(10, 1, parent=2), chain(20, 2))
    record(ledger, BlockRemoved([1, 2, 3, 4, 20, 21]))
    assert snapshot(ledger) == [chain(1, 2), chain(10, 1, parent=2), BlockRemoved([1, 2], "GPU", 0)]


@pytest.mark.parametrize("seed", range(5))
def test_a_counting_consumer_ends_exact_and_parents_come_first(seed):
    pick, ledger, truth = random.Random(seed), Ledger(), Counter()
    for step in range(4000):
        medium = pick.choice(("GPU", "CPU"))
        held = [block_hash for where, block_hash in truth if where == medium]
        if step % 1500 == 1499:
            record(ledger, AllBlocksCleared())
            truth = Counter({key: n for key, n in truth.items() if key[0] != "GPU"})
        elif len(held) > 30:
            gone = pick.sample(held, 20)
            record(ledger, BlockRemoved(gone, medium))
            truth -= Counter((medium, block_hash) for block_hash in gone)
        else:  # block n + 1 is the child of block n, and each thousand is a root
            parent = pick.choice([None, *(h for h in held if h % 1000 < 900)][:4])
            first = pick.randrange(40) * 1000 if parent is None else parent + 1
            event = chain(first, pick.randint(1, 9), parent, medium=medium)
            record(ledger, event, chain(first, 1, parent, medium=medium, origin="REUSED"))
            truth.update((medium, block_hash) for block_hash in event.block_hashes)
        if step % 97 == 0:
            copies, known = Counter(), {None}
            for event in snapshot(ledger):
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
    ledger = Ledger()
    record(ledger, chain(-100, 100))
    for turn in range(1000):
        first = 1000 * turn if traffic != "second copies" else -100
        event = chain(first, 100)
        record(ledger, event, BlockRemoved(event.block_hashes[traffic.endswith("survivor") :]))
        kept = sum(len(run.hashes) for run in ledger._runs)
        assert kept <= 3 * ledger.tiers.num_blocks() + 4096 + 400
