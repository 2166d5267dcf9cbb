"""The relay as a process, between real publishers and plain sockets."""

import signal
import time

import psutil
import pytest
from msgspec import msgpack
from vllm.distributed import kv_events

from tests.server.helpers import eventually, relay
from tests.sockets.network import Follower, Proxy, Publisher, loopback
from tests.sockets.router import Router
from vllm_kvevents import Source, Subscriber
from vllm_kvevents._sandbox.server import free_port
from vllm_kvevents.block_pool_ext import OriginBlockStored


@pytest.fixture
def engine(use, tmp_path):
    return use(Publisher(f"ipc://{tmp_path}/live", topic="kv@pod"))


@pytest.mark.parametrize("connect", [False, True], ids=["binds", "connects"])
def test_the_output_is_stock_gapless_and_keeps_topic_and_rank(use, connect):
    live, port = f"tcp://127.0.0.1:{free_port() - 1}", free_port()
    engine = use(Publisher(live, replay=False, rank=1, topic="kv@pod"))
    source = kv_events.ZmqEventPublisher.offset_endpoint_port(live, 1)
    router = use(Router(f"tcp://127.0.0.1:{port}", bind=connect))
    process = use(relay(source, f"tcp://127.0.0.1:{port - 1}", "--bind", *["--connect"] * connect))
    eventually(lambda: engine.store([0]) or router.read(), {0})
    router.messages.clear()
    for origin, block_hash in (("NEW", 1), ("REUSED", 1), ("NEW", 1), ("PROMOTED", 2)):
        fields = dict(origin=origin, request_id="r")
        engine.publish(OriginBlockStored([block_hash], None, [7], 1, None, "GPU", None, **fields))
    engine.publish(kv_events.BlockRemoved([1, 2], "GPU"))
    engine.store([3])
    eventually(router.read, {0, 1, 3})

    topics, numbers, payloads = zip(*router.messages, strict=True)
    assert set(topics) == {b"kv@pod"}
    assert list(numbers) == list(range(numbers[0], numbers[0] + len(numbers)))
    for _, events, rank in map(msgpack.decode, payloads):
        assert rank == 1
        assert set().union(*events) <= {"type", *kv_events.BlockStored.__struct_fields__}
    process.send_signal(signal.SIGTERM)
    assert process.wait(10) == 0


def test_gaps_are_repaired_or_what_was_announced_is_taken_back(use):
    proxy, output = use(Proxy()), loopback()
    engine = use(Publisher(proxy.upstream, buffer_steps=10))
    router, direct = use(Router(output)), use(Router(proxy.downstream))
    use(relay(proxy.downstream, output, "--replay", engine.replay))
    engine.store([0])
    eventually(router.read, {0})
    proxy.set_open(False)
    engine.store(range(1, 6))
    eventually(router.read, set(range(6)))
    assert direct.read() <= {0}
    engine.store(range(6, 100))
    eventually(lambda: (0 in router.read(), 99 in router.blocks), (False, True))


def test_a_late_router_gets_the_state_and_snapshots_are_served_on_request(use, engine):
    engine.store(range(20))
    output, snapshots = loopback(), loopback()
    process = relay(engine.live, output, "--replay", engine.replay, "--serve-snapshots", snapshots)
    use(process).expect("in step")
    eventually(use(Router(output)).read, set(range(20)))
    Follower(use(Subscriber(Source(output, snapshot=snapshots)))).until_mirrors(range(20))


def test_a_stuck_router_costs_bounded_memory_and_ends_exact(use, engine):
    output = loopback()
    router = use(Router(output))
    process = use(relay(engine.live, output, "--replay", engine.replay))
    engine.store([0])
    eventually(router.read, {0})
    before = psutil.Process(process.pid).memory_info().rss
    for first in range(1000, 12_001_000, 1000):  # 600 MB. Of each store one block stays, or none
        hashes = list(range(first, first + 500))
        event = kv_events.BlockStored(hashes, None, [70_000] * 9000, 18, None, "GPU", None)
        engine.publish(event, kv_events.BlockRemoved(hashes[first <= 100_000 :], "GPU"))
        if first % 50_000 == 0:
            time.sleep(0.04)
    engine.store([-1])
    process.expect("a router fell behind")
    eventually(router.read, {-1, *range(0, 100_001, 1000)}, seconds=120)
    assert psutil.Process(process.pid).memory_info().rss - before < 300e6


@pytest.mark.parametrize(
    ("publish", "cause"), [("nowhere", "is not a ZMQ endpoint"), (None, "Address already in use")]
)
def test_a_bad_output_ends_it_with_the_cause(use, engine, publish, cause):
    engine.store([0])
    process = use(relay(engine.live, publish or engine.replay, "--replay", engine.replay))
    process.expect(cause)
    assert process.wait(10) == 1
