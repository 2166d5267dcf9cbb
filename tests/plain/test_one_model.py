"""The mirror, the accountant, the relay and the snapshots agree on every stream, however odd."""

import random
from collections import Counter

import pytest
from msgspec import msgpack

from tests import internals
from vllm_kvevents import CacheMirror, Health
from vllm_kvevents._fast_decoders import decode_with_raw_tokens, decode_with_tokens
from vllm_kvevents._publish.deduplicator import Deduplicator
from vllm_kvevents._publish.snapshot_worker import SnapshotKeeper
from vllm_kvevents.schema import AllBlocksCleared, BlockRemoved, BlockStored, Event, KVEventBatch
from vllm_kvevents.updates import Batch, Gap, Restarted, Snapshot, Stale, StreamId, Synced

HASHES = range(24)
PLACES = [
    {},
    {"medium": "GPU", "group_idx": 0},
    {"medium": "GPU", "group_idx": 1},
    {"medium": "CPU"},
    {"medium": "CPU", "ownership": "kvcr"},
]
UNKNOWN = {"type": "BlockMoved"}
UNREADABLE = {"type": "BlockStored"}


def key(event, block_hash):
    return event.medium or "GPU", event.group_idx or 0, event.ownership, block_hash


class Oracle:
    """The rules of docs/subscriber.md, one copy at a time."""

    def __init__(self):
        self.copies, self.complete, self.synced = Counter(), True, False

    def start_over(self, *, complete):
        self.copies, self.complete = Counter(), complete

    def apply(self, events):
        if UNKNOWN in events or UNREADABLE in events:
            self.complete = False
        for event in events:
            if isinstance(event, AllBlocksCleared):
                self.copies = Counter({k: n for k, n in self.copies.items() if k[0] != "GPU"})
            elif not isinstance(event, dict):
                for block_hash in event.block_hashes:
                    self._change(event, key(event, block_hash))
        self.copies = +self.copies

    def _change(self, event, place):
        if isinstance(event, BlockRemoved) and self.copies[place]:
            self.copies[place] -= 1
        elif isinstance(event, BlockRemoved):
            self.complete &= place[0] != "GPU"
        elif event.origin != "REUSED" or not (self.complete or self.copies[place]):
            self.copies[place] += 1

    @property
    def health(self):
        if not self.synced:
            return Health.STALE
        return Health.EXACT if self.complete else Health.PARTIAL

    def located(self):
        """Copies by (medium, group, hash)."""
        merged = Counter()
        for (medium, group, _, block_hash), count in self.copies.items():
            merged[medium, group, block_hash] += count
        return merged


def some_events(pick, held, odd):
    """Events that a sound engine could send, or with `odd` also ones that it could not."""
    events, held = [], held.copy()
    for _ in range(pick.randint(1, 4)):
        place, roll = pick.choice(PLACES), pick.random()
        hashes = pick.choices(HASHES, k=pick.choice((0, 1, 1, 3, 5)))
        if roll < 0.02:
            event = AllBlocksCleared()
            held = Counter({k: n for k, n in held.items() if k[0] != "GPU"})
        elif roll < 0.06 and odd:
            event = pick.choice((UNKNOWN, UNREADABLE))
        elif roll < 0.5:
            event = BlockRemoved(hashes, **place)
            if not odd:
                there = [k[3] for k in held if k == key(event, k[3])]
                event.block_hashes = pick.sample(there, min(len(there), 5))
            held -= Counter(key(event, each) for each in event.block_hashes)
        else:
            origin = pick.choice(("NEW", "NEW", "PROMOTED", "REUSED", None, "FUTURE"))
            size = pick.choice((0, 1))
            event = BlockStored(hashes, None, hashes * size, size, origin=origin, **place)
        events.append(event)
    return events


def follow_as_a_set(router, encoded):
    for event in (msgpack.decode(each, type=Event) for each in encoded):
        if isinstance(event, AllBlocksCleared):
            router.clear()  # as Dynamo and llm-d do
            continue
        for place in (key(event, each) for each in event.block_hashes):
            assert (place in router) == isinstance(event, BlockRemoved)
            router ^= {place}
    return router


def located(mirror, stream):
    return {
        (place.medium, place.group, block_hash): place.copies
        for block_hash in HASHES
        for place in mirror.locate(block_hash)
        if place.stream == stream
    }


class Followers:
    """All that follows one stream on its own."""

    def __init__(self, stream):
        self.stream, self.oracle = stream, Oracle()
        self.relay, self.router = Deduplicator(), set()
        self.keeper = SnapshotKeeper()  # an engine's: it sees batches only, from the first

    def next_update(self, pick):
        """A function from a decoder to the update, which the oracle has taken already."""
        stream, oracle, roll = self.stream, self.oracle, pick.random()
        if roll < 0.08:
            notice = pick.choice((Synced(stream), Synced(stream), Stale(stream, "")))
            oracle.synced = isinstance(notice, Synced)
            return lambda decode: notice
        if roll < 0.12:
            notice = pick.choice((Gap(stream, 1, ""), Restarted(stream)))
            oracle.start_over(complete=isinstance(notice, Restarted))
            self.keeper = SnapshotKeeper() if oracle.complete else None
            return lambda decode: notice
        if roll < 0.18:
            oracle.start_over(complete=True)
            self.keeper = SnapshotKeeper()
            payloads = [self._payload(pick) for _ in range(pick.randrange(6))]
            return lambda decode: Snapshot(stream, 0, list(map(decode, payloads)))
        payload = self._payload(pick)
        return lambda decode: Batch(stream, 0, decode(payload))

    def _payload(self, pick):
        events = some_events(pick, self.oracle.copies, odd=pick.random() < 0.15)
        self.oracle.apply(events)
        payload = msgpack.encode([0, events])
        if self.keeper is not None:
            self.keeper.apply(payload)
        return payload


def check_snapshot(store, stream, copies, health):
    mirror = CacheMirror()
    batches = [
        KVEventBatch(0, msgpack.decode(events, type=list[Event]))
        for events in store.state().snapshot()
    ]
    reader = Oracle()
    for batch in batches:
        reader.apply(batch.events)
    assert reader.located() == copies
    mirror.apply(Snapshot(stream, 0, batches))
    mirror.apply(Synced(stream))
    assert (located(mirror, stream), mirror.health(stream)) == (copies, health)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("num_streams", [1, 7], ids=["one stream", "an indexed fleet"])
def test_all_four_agree(seed, num_streams):
    pick, mirror, report = random.Random(seed), CacheMirror(), internals.LiveReport()
    fleet = [Followers(StreamId("engine", rank)) for rank in range(num_streams)]
    healths = Counter()
    for step in range(700):
        one = pick.choice(fleet[: 1 + step // 30])  # so that the index starts on full caches
        stream, oracle, update = one.stream, one.oracle, one.next_update(pick)
        healths[oracle.health] += 1

        mirror.apply(update(decode_with_tokens))
        assert (located(mirror, stream), mirror.health(stream)) == (oracle.located(), oracle.health)

        report.apply(update(decode_with_tokens))
        (counted,) = (each for each in report.summary().streams if each.rank == stream.rank)
        resident = {(tier.medium, tier.group): tier.resident_blocks for tier in counted.tiers}
        assert +Counter(resident) == Counter(place[:2] for place in oracle.located())
        assert counted.health == oracle.health

        sent = one.relay.reduce(update(decode_with_raw_tokens))
        assert follow_as_a_set(one.router, sent) == set(oracle.copies)
        assert one.relay.cache.health is oracle.health

        if step % 5 == 0:
            assert follow_as_a_set(set(), one.relay.announcement()) == set(oracle.copies)
            first_copies = Counter((k[0], k[1], k[3]) for k in oracle.copies)
            check_snapshot(one.relay.store, stream, first_copies, oracle.health)
            if one.keeper is not None:
                health = Health.EXACT if oracle.complete else Health.PARTIAL
                check_snapshot(one.keeper.store, stream, oracle.located(), health)
    assert min(healths[health] for health in Health) > 20
