"""The engine's publisher with `snapshot_endpoint` set."""

import itertools
import subprocess
import sys
import time

import psutil
import pytest
import zmq
from msgspec import msgpack
from vllm.distributed.kv_events import KVEventBatch, ZmqEventPublisher

from tests.harness.connectors import OFFLOAD_CONNECTORS, connector
from tests.harness.groups import full, hisparse, mamba, sliding
from tests.harness.laws import Twins
from tests.harness.producer import vllm_is_before
from tests.harness.snapshot_client import ask, connect, count
from tests.harness.workload import Workload
from tests.server.helpers import Process, eventually
from vllm_kvevents._publish.request_server import due_again_at
from vllm_kvevents.schema import BlockStored, decode

_addresses = (f"inproc://snapshots{number}" for number in itertools.count())


@pytest.fixture
def address():
    return next(_addresses)


@pytest.mark.skipif(vllm_is_before("0.36"), reason="the Rust frontend has no feed yet")
@pytest.mark.parametrize("replay", [None, "inproc://replay-beside-the-frontend"])
def test_vllms_publisher_still_feeds_the_rust_frontend(start, address, tmp_path, replay):
    options = {"_frontend_endpoint": f"ipc://{tmp_path}/feed", "replay_endpoint": replay}
    engine = start([full(4)], settings={"snapshot_endpoint": address}, publisher=options)
    assert type(engine.scheduler.kv_event_publisher) is ZmqEventPublisher
    config = engine.scheduler.get_kv_event_publisher_config()
    with connect(zmq.SUB, config._frontend_endpoint) as feed:
        feed.subscribe(b"")
        feed.recv_multipart()  # a heartbeat
        engine.run(range(9))
        while not (events := decode(feed.recv_multipart()[2]).events):
            pass
    assert count(events) == count(ask(config.replay_endpoint)[2]) == engine.resident()


def test_the_frames(start, address):
    engine = start([full(4)], settings={"snapshot_endpoint": address}, publisher={"topic": "kv"})
    config = engine.scheduler.get_kv_event_publisher_config()
    with connect(zmq.SUB, config.endpoint) as live, connect(zmq.DEALER, address) as replay:
        live.subscribe(b"")
        seq, publisher_id, events = ask(address)
        assert (seq >= -1, len(publisher_id), events) == (True, 16, [])

        topic, heartbeat_seq, heartbeat = live.recv_multipart()
        assert (topic, msgpack.decode(heartbeat)[1:]) == (b"kv", [[], 0, publisher_id])
        replay.send_multipart([b"", heartbeat_seq])
        assert replay.recv_multipart() == [b"", b"kv", heartbeat_seq, heartbeat]
        while (reply := replay.recv_multipart())[3]:
            pass
        assert reply == [b"", b"", b"\xff" * 8, b""]
    assert config.replay_endpoint == address
    assert ask(address)[0] >= int.from_bytes(heartbeat_seq)


LAYOUTS = {
    "full": dict(groups=[full(4)], blocks=24),
    "sliding": dict(groups=[full(4), sliding(4, 8)], blocks=40),
    "partial entries": dict(groups=[full(8), mamba(8)], hash_size=2, blocks=24),
    "hisparse": dict(
        groups=hisparse(4), connector=connector("HiSparseConnector"), host_blocks=40, blocks=48
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_snapshot_is_exact_with_reuse_reports_on(start, address, layout):
    options = dict(LAYOUTS[layout], seqs=4, max_len=128)
    ours = start(**options, settings={"snapshot_endpoint": address, "report_reuse": "all"})
    twins = Twins(ours, start(**options, stock=True), report_all=True)
    workload = Workload(twins, seed=1)
    for _ in range(4):
        workload.run(steps=150)
        _, _, events = ask(address)
        assert count(events) == ours.resident()
        known = {None}
        for event in events:
            if isinstance(event, BlockStored):
                assert len(event.token_ids) == len(event.block_hashes) * event.block_size
                assert event.parent_block_hash in known, "parents come first"
                known.update(event.block_hashes)
    assert twins.seen["REUSED"] and twins.seen["REMOVED"]


def test_an_offloaded_block_keeps_its_tokens_after_the_gpu_drops_it(start, address):
    offload = OFFLOAD_CONNECTORS["OffloadingConnector"]
    engine = start([full(4)], blocks=5, connector=offload, settings={"snapshot_endpoint": address})
    request = engine.add(range(9), outputs=3)
    engine.drain()
    engine.run(range(100, 116))
    _, _, events = ask(address)
    first = engine.hash_at(request, 4)
    assert [medium for medium, _, block_hash in count(events) if block_hash == first] == ["CPU"]
    assert (events[0].block_hashes[0], events[0].token_ids[:4]) == (first, [0, 1, 2, 3])


def snapshot_process(start, address, **options):
    """An engine, and the process that keeps its snapshots."""
    before = set(psutil.Process().children())
    engine = start([full(4)], settings={"snapshot_endpoint": address}, **options)
    (process,) = set(psutil.Process().children()) - before
    return engine, process


def test_publishing_and_replays_go_on_while_the_snapshot_process_hangs(start, address):
    engine, process = snapshot_process(start, address, publisher={"max_queue_size": 1})
    process.suspend()
    with connect(zmq.REQ, address) as client:
        client.send(b"snapshot")
        for first in range(300):  # more than a socket's buffer holds
            assert engine.run(range(first, first + 200))
        with connect(zmq.DEALER, address) as replay:
            replay.send_multipart([b"", bytes(8)])
            assert replay.recv_multipart()[2] == bytes(8)
        assert not client.poll(0)
        process.resume()
        assert client.recv_multipart()
    assert count(ask(address)[2]) == engine.resident()


def test_the_pause_after_a_stalled_snapshot_has_a_cap():
    now = time.monotonic()
    assert due_again_at(now - 27, least_spacing=0.25) < now + 6


def test_the_snapshot_process_is_small_and_its_death_costs_only_snapshots(start, address, log):
    engine, process = snapshot_process(start, address)
    engine.run(range(9))
    assert count(ask(address)[2]) == engine.resident()
    assert not any("torch" in library.path for library in process.memory_maps())
    process.kill()
    assert ask(address)[0] == -2
    assert [event.origin for event in engine.run(range(100, 109))] == ["NEW"]
    with connect(zmq.DEALER, address) as replay:
        replay.send_multipart([b"", bytes(8)])
        assert replay.recv_multipart()[2] == bytes(8)
    eventually(process.is_running, False)
    assert [line.partition(":")[0] for line in log[1:]] == [
        "ERROR kvevents serves no more snapshots"
    ]


def test_the_snapshot_process_ends_with_the_engine(start, address, log):
    engine, process = snapshot_process(start, address)
    engine.scheduler.shutdown()
    assert (process.is_running(), log[1:]) == (False, [])


def test_after_a_batch_that_cannot_be_encoded_there_is_no_snapshot(start, address):
    engine = start([full(4)], settings={"snapshot_endpoint": address}, listen=False)
    publisher = engine.scheduler.kv_event_publisher
    publisher.publish(KVEventBatch(0.0, [object()]))
    assert ask(address)[0] == -2


def test_a_malformed_address_stops_start_up(start):
    with pytest.raises(ValueError, match="snapshot_endpoint 5757 is not a ZMQ endpoint"):
        start([full(4)], settings={"snapshot_endpoint": 5757})


@pytest.mark.parametrize("taken_by", ["another engine", "its own replay socket"])
def test_a_taken_address_costs_only_the_snapshots(start, address, log, taken_by):
    replay = f"{address}-replay"
    if taken_by == "another engine":
        start([full(4)], settings={"snapshot_endpoint": address})
    else:
        replay = address
    options = dict(settings={"snapshot_endpoint": address}, publisher={"replay_endpoint": replay})
    engine = start([full(4)], **options)
    assert [event.origin for event in engine.run(range(9))] == ["NEW"]
    assert f"ERROR kvevents serves no snapshots: cannot bind {address}: Address" in log[-2]
    with connect(zmq.DEALER, replay) as client:
        client.send_multipart([b"", bytes(8)])
        assert client.recv_multipart()[3] == engine.payloads[0]


def test_the_snapshot_process_ends_when_the_engine_is_killed():
    script = (
        "from vllm_kvevents._publish.snapshot_process import SnapshotProcess;"
        "SnapshotProcess(); print('started', flush=True); input()"
    )
    with Process([sys.executable, "-c", script], stdin=subprocess.PIPE) as engine:
        engine.expect("started")
        (process,) = psutil.Process(engine.pid).children()
        engine.kill()
        eventually(lambda: has_ended(process), True)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_snapshot_after_the_reset_of_an_idle_engine_is_empty(start, address):
    engine = start([full(4)], settings={"snapshot_endpoint": address})
    engine.run(range(9))
    engine.scheduler.reset_prefix_cache()
    engine.wait_for_publisher()
    assert ask(address)[2] == []
