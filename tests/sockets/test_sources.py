"""Many sources, binding, discovery and asyncio."""

import asyncio
import resource
import socket

import pytest

from tests.plain.gateway import answering
from tests.sockets.network import Follower, Publisher, loopback
from vllm_kvevents import AsyncSubscriber, Source, Subscriber
from vllm_kvevents.updates import Batch, Gap, Restarted, StreamId, Synced, Trouble


def test_dead_and_hanging_sources_do_not_hold_up_a_live_one(use, tmp_path):
    hanging = use(socket.create_server(("127.0.0.1", 0)))
    publisher = use(Publisher(f"ipc://{tmp_path}/live"))
    sources = [
        f"http://127.0.0.1:{hanging.getsockname()[1]}",
        Source(loopback(), replay=loopback()),
        Source(publisher.live, replay=publisher.replay),
    ]
    publisher.store(range(5))
    Follower(use(Subscriber(sources, timeout=3600))).until_mirrors(range(5))


def test_engines_that_connect_to_one_bound_endpoint_are_kept_apart(use):
    address = loopback()
    follower = Follower(use(Subscriber(Source(address, bind=True, topic="kv@"))))
    publishers = [use(Publisher(address, replay=False, topic=t)) for t in ("kv@a", "kv@b", "ec")]
    follower.settle(1)
    for number, publisher in enumerate(publishers):
        publisher.store(range(10 * number, 10 * number + 3))
    follower.until(lambda: len(follower.of(Batch)) == 6 and follower.subscriber.discarded)
    assert follower.mirror.longest_prefix([10, 11, 12]) == {
        StreamId(address, 0, "kv@a"): 0,
        StreamId(address, 0, "kv@b"): 3,
    }
    assert (follower.of(Gap), set(follower.subscriber.discarded)) == ([], {"other topic"})


def test_discovery_resolves_wildcards_and_follows_ranks_that_move_or_go(use, tmp_path):
    def rank(name):
        publisher = use(Publisher(f"ipc://{tmp_path}/{name}"))
        replay = publisher.replay.replace("127.0.0.1", "*")
        return publisher, {"endpoint": publisher.live, "replay_endpoint": replay}

    (first, ranks), (second, moved) = rank("first"), rank("second")
    reply = {"0": ranks, "1": {"endpoint": loopback()}}
    url = use(answering(lambda: reply))
    first.store(range(5))
    follower = Follower(use(Subscriber(url + "/v1", timeout=1)))
    follower.until_mirrors(range(5))
    second.store(range(10, 30))
    reply = {"0": moved}
    follower.until_mirrors(range(10, 30))
    assert [(gap.stream.rank, gap.reason) for gap in follower.of(Gap)] == [
        (1, "the server no longer has this rank")
    ]
    reply = {"0": moved, "1": {"endpoint": loopback()}}
    follower.until(lambda: StreamId(url + "/v1", 1) in {n.stream for n in follower.of(Restarted)})


def test_more_streams_than_zmqs_default_allows(use, tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    publisher = use(Publisher(f"ipc://{tmp_path}/live"))
    publisher.store(range(5))
    absent = [Source(f"ipc://{tmp_path}/{n}", replay=f"ipc://{tmp_path}/r{n}") for n in range(300)]
    sources = [*absent, Source(publisher.live, replay=publisher.replay)]
    Follower(use(Subscriber(sources))).until_mirrors(range(5))


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({}, "events are off"),
        (404, "needs vLLM 0.32"),
        (b"<html>", "is not vLLM's"),
        ({"0": {"endpoint": "tcp://127.0.0.1:1", "topic": "other"}}, "wrong topic"),
        ({"0": {"endpoint": "smoke://signals", "topic": "kv"}}, "unusable endpoint"),
    ],
)
def test_a_server_that_cannot_be_followed_says_why(use, reply, cause):
    follower = Follower(use(Subscriber(Source(use(answering(lambda: reply)), topic="kv"))))
    follower.until(lambda: follower.updates)
    assert cause in follower.of(Trouble)[0].reason


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        ("localhost", "is not an http"),
        ("tcp://localhost", "needs a host and a port"),
        ("tcp://*:5557", "in place of"),
        ([], "one or more"),
        (["ipc://a", Source("ipc://a", topic="kv")], "each address once"),
    ],
)
def test_a_bad_address_is_refused(sources, cause):
    with pytest.raises(ValueError, match=cause):
        Subscriber(sources)


def test_the_async_subscriber_serves_one_loop_after_another(use, tmp_path):
    publisher = use(Publisher(f"ipc://{tmp_path}/live"))
    subscriber = AsyncSubscriber(Source(publisher.live, replay=publisher.replay))

    async def next_batch():
        async for update in subscriber:
            if isinstance(update, Batch):
                return update.seq

    for seq in range(3):
        publisher.store([seq])
        assert asyncio.run(asyncio.wait_for(next_batch(), 30)) == seq
    subscriber.close()


def test_a_taken_address_is_refused(use):
    source = Source(loopback(), bind=True)
    use(Subscriber(source))
    with pytest.raises(OSError, match="Address already in use"):
        Subscriber(source)


def test_the_async_subscriber_repairs_times_out_and_ends_when_closed(use, tmp_path):
    publisher = use(Publisher(f"ipc://{tmp_path}/live"))
    publisher.store(range(5))

    async def follow():
        stores = []
        source = Source(publisher.live, replay=publisher.replay)
        async with AsyncSubscriber(source, tokens=False) as subscriber:
            while not isinstance(update := await subscriber.receive(), Synced):
                stores += update.batch.events
            assert await subscriber.receive(0.05) is None
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(subscriber.receive(), 0.1)
            publisher.store(range(5, 8))
            async for update in subscriber:
                if isinstance(update, Batch):
                    stores.append(update.batch.events[0])
                    if update.seq == 7:
                        asyncio.get_running_loop().call_later(0.1, subscriber.close)
        return stores

    stores = asyncio.run(asyncio.wait_for(follow(), 60))
    assert [(store.block_hashes, store.token_ids) for store in stores] == [
        ([n], []) for n in range(8)
    ]
