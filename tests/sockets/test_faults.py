"""Each fault, over real sockets, with vLLM's own publisher and with ours."""

import time

import pytest
from msgspec import msgpack
from vllm.distributed import kv_events

from tests.sockets.network import Follower, Proxy, Publisher, loopback
from vllm_kvevents import Health, Source, Subscriber
from vllm_kvevents._subscribe.subscriber import ExportersSubscriber
from vllm_kvevents.schema import MAX_PAYLOAD_BYTES
from vllm_kvevents.updates import Batch, Gap, Restarted, Snapshot, Trouble


@pytest.fixture
def proxy(use):
    return use(Proxy())


@pytest.fixture
def follow(use, proxy):
    def follow(publisher):
        source = Source(proxy.downstream, replay=publisher.replay, snapshot=publisher.snapshot)
        follower = Follower(use(Subscriber(source, timeout=2)))
        follower.until(proxy.subscribed.is_set)
        return follower

    return follow


@pytest.fixture
def engine(use, proxy):
    def engine(**options):
        publisher = use(Publisher(proxy.upstream, **options))
        time.sleep(0.05)
        return publisher

    return engine


def unheard(proxy, publisher, hashes):
    proxy.set_open(False)
    publisher.store(hashes)
    proxy.set_open(True)


both = pytest.mark.parametrize("snapshots", [False, True], ids=["stock", "ours"])


@both
def test_a_late_start_a_gap_and_a_lost_last_batch(engine, follow, proxy, snapshots):
    publisher = engine(snapshots=snapshots)
    unheard(proxy, publisher, range(50))
    follower = follow(publisher)
    follower.until_mirrors(range(50))
    unheard(proxy, publisher, range(50, 60))
    publisher.store(range(60, 70))
    follower.until_mirrors(range(70))
    unheard(proxy, publisher, [70])
    follower.until_mirrors(range(71))
    assert follower.delivered() == list(range(71))
    assert follower.of(Gap | Restarted | Snapshot | Trouble) == []


def test_a_slow_consumer(engine, follow):
    publisher = engine()
    follower = follow(publisher)
    publisher.store(range(4000), tokens=8000)  # more than every queue and TCP buffer holds
    follower.until_mirrors(range(4000))
    assert follower.delivered() == list(range(4000))
    assert follower.of(Gap | Restarted) == []


@both
@pytest.mark.parametrize("missed", [0, 10, 25], ids=["from 0", "up to the old", "past the old"])
def test_a_restart_that_breaks_no_connection(engine, follow, proxy, missed, snapshots):
    publisher = engine(snapshots=snapshots)
    follower = follow(publisher)
    publisher.store(range(10))
    follower.until_mirrors(range(10))
    publisher.restart()
    proxy.reconnect()
    unheard(proxy, publisher, range(100, 100 + missed))
    publisher.store(range(200, 203))
    follower.until_mirrors(sorted(publisher.held))
    (gap,) = follower.of(Gap)
    assert (len(follower.of(Restarted)), "restarted unseen" in gap.reason) == (1, True)


@pytest.mark.parametrize("stores", [0, 30])
def test_a_restart_on_a_direct_connection(use, tmp_path, stores):
    publisher = use(Publisher(f"ipc://{tmp_path}/live"))
    follower = Follower(use(Subscriber(Source(publisher.live, replay=publisher.replay))))
    publisher.store(range(10))
    follower.until_mirrors(range(10))
    publisher.restart()
    publisher.store(range(100, 100 + stores))
    follower.until_mirrors(sorted(publisher.held))
    assert follower.delivered() == [*range(10), *range(100, 100 + stores)]
    assert (len(follower.of(Restarted)), follower.of(Gap)) == (1, [])


@pytest.mark.parametrize(
    ("options", "missed", "kept"),
    [({"replay": False}, 20, range(25, 26)), ({"buffer_steps": 6}, 15, range(20, 26))],
)
def test_what_cannot_be_recovered_is_reported(engine, follow, proxy, options, missed, kept):
    publisher = engine(**options)
    follower = follow(publisher)
    publisher.store(range(5))
    follower.until_mirrors(range(5))
    publisher.answer_waiting_replays()  # a late answer would bring a few of the unheard batches
    unheard(proxy, publisher, range(5, 25))
    publisher.store([25])
    follower.until_mirrors(kept, Health.PARTIAL)
    assert [gap.missed for gap in follower.of(Gap)] == [missed]
    assert follower.delivered() == [*range(5), *kept]


@pytest.mark.parametrize("told_of", ["replay", "snapshot"])
def test_a_snapshot_fixes_a_gap_that_replay_cannot(engine, use, proxy, told_of):
    publisher = engine(snapshots=True, buffer_steps=3)
    unheard(proxy, publisher, range(20))
    source = Source(proxy.downstream, **{told_of: getattr(publisher, told_of)})
    follower = Follower(use(Subscriber(source)))
    follower.until_mirrors(range(20))
    unheard(proxy, publisher, range(20, 40))
    follower.until_mirrors(range(40))
    assert (len(follower.of(Snapshot)), follower.of(Gap)) == (2, [])


def test_the_exporter_gets_the_tokens_of_batches_but_not_those_of_snapshots(engine, use, proxy):
    publisher = engine(snapshots=True, buffer_steps=3)
    unheard(proxy, publisher, range(20))
    follower = Follower(use(ExportersSubscriber(Source(proxy.downstream, replay=publisher.replay))))
    follower.until_mirrors(range(20))
    publisher.store([20])
    follower.until_mirrors(range(21))
    (snapshot,) = follower.of(Snapshot)
    stores = [e for batch in snapshot.batches for e in batch.events if hasattr(e, "token_ids")]
    assert [store.token_ids for store in stores] == [[]] * 20
    assert follower.of(Batch)[-1].batch.events[0].token_ids == [7] * 4


def test_a_dead_replay_endpoint_costs_one_timeout(engine, use, proxy):
    publisher = engine(replay=False)
    unheard(proxy, publisher, range(5))
    follower = Follower(use(Subscriber(Source(proxy.downstream, replay=loopback()), timeout=0.5)))
    follower.until(proxy.subscribed.is_set)
    publisher.store(range(5, 8))
    follower.until(lambda: follower.delivered() == [5, 6, 7])
    assert [(gap.missed, gap.reason) for gap in follower.of(Gap)] == [
        (5, "the replay endpoint fails")
    ]


def test_a_batch_that_the_engine_could_not_encode_is_a_gap(engine, follow):
    publisher = engine()
    follower = follow(publisher)
    publisher.store([0])
    publisher.publish(object())
    publisher._publisher._event_queue.task_done()  # vLLM skips this when it fails
    publisher.store([2])
    follower.until_mirrors([2], Health.PARTIAL)
    assert [gap.missed for gap in follower.of(Gap)] == [1]


def test_an_oversized_batch_is_a_gap_and_the_stream_goes_on(use, tmp_path):
    publisher = use(Publisher(f"ipc://{tmp_path}/live"))
    follower = Follower(use(Subscriber(Source(publisher.live, replay=publisher.replay), timeout=1)))
    publisher.store([0])
    follower.until_mirrors([0])
    publisher.publish(kv_events.BlockRemoved([bytes(MAX_PAYLOAD_BYTES)], "GPU"))
    for block_hash in range(2, 100):
        publisher.store([block_hash])
        follower.settle(0.2)
        if block_hash in follower.mirror:
            break
    assert block_hash in follower.mirror
    assert follower.of(Gap)
    assert 0 not in follower.mirror


def test_stray_and_undecodable_frames_are_counted_and_survived(engine, follow, proxy):
    publisher = engine()
    follower = follow(publisher)
    publisher.store(range(3))
    proxy.inject(b"noise")
    proxy.inject(b"", b"short", b"")
    proxy.inject(b"", (3).to_bytes(8), b"\xc1")
    proxy.inject(b"", (3).to_bytes(8), msgpack.encode([time.time(), [], 7]))
    publisher.store(range(3, 6))
    follower.until_mirrors(range(6))
    assert follower.subscriber.discarded == {"stray": 3, "undecodable": 1}
    assert follower.delivered() == list(range(6))
    assert (len(follower.of(Trouble)), follower.of(Gap | Restarted)) == (2, [])
