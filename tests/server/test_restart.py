import signal
import sys

import grpc
import pytest

from tests.server.helpers import Process, complete, flags, serve
from tests.sockets.network import Follower
from vllm_kvevents import Health, Subscriber
from vllm_kvevents._recording.reader import RecordingFile
from vllm_kvevents._sandbox.server import free_port
from vllm_kvevents.updates import Gap, Restarted, Snapshot, StreamId

SETUPS = {
    "python frontend": dict(replay_endpoint="tcp://*:0"),
    "rust frontend, snapshots": dict(settings={"snapshot_endpoint": "tcp://*:0"}, buffer_steps=2),
}
CACHE_BYTES = 200 * 512  # 200 of the sandbox's blocks


def fill(server, blocks_by_rank):
    """One batch for each block, on the rank that is named."""
    for rank, blocks in enumerate(blocks_by_rank):
        for block in range(blocks):
            complete(server, [block] * 17, headers={"X-data-parallel-rank": str(rank)})


def recorded_sizes(server, path):
    with Process([sys.executable, "-m", "vllm_kvevents", "record", server.url, "-o", path]) as run:
        run.expect("in step")
        run.expect("in step")
    recording = RecordingFile(path)
    list(recording)
    return {rank: capacity.blocks for (_, rank), capacity in recording.capacities.items()}


def assert_the_grpc_feed_has_a_new_block(server, port):
    """The messages stay encoded, since vLLM's wheel has no stubs for them."""
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        feed = channel.unary_stream("/vllm.KvEvents/SubscribeKvEvents")(b"", timeout=60)
        next(feed)  # a heartbeat of rank 0
        complete(server, [99] * 17, headers={"X-data-parallel-rank": "0"})
        assert any(bytes([99] * 16) in message for message in feed)


@pytest.mark.parametrize("setup", SETUPS)
def test_two_ranks_through_a_late_start_a_kill_and_a_restart(setup, tmp_path):
    def mirrors(*blocks_by_rank):
        return lambda: (
            [(follower.mirror.health(stream), follower.mirror.blocks(stream)) for stream in streams]
            == [(Health.EXACT, {("GPU", 0): blocks}) for blocks in blocks_by_rank]
        )

    is_rust = "rust" in setup
    env = {"VLLM_USE_RUST_FRONTEND": str(int(is_rust))}
    words = [*flags(**SETUPS[setup]), "-dp", "2", "--kv-cache-memory-bytes", str(CACHE_BYTES)]
    grpc_port = free_port()
    words += ["--grpc-port", str(grpc_port)] if is_rust else ["--api-server-count", "1"]
    with serve(words, env=env) as server, Subscriber(server.url) as subscriber:
        streams = [StreamId(server.url, rank) for rank in range(2)]
        follower = Follower(subscriber)
        fill(server, (4, 6))
        follower.until(mirrors(4, 6))
        server.stop(signal.SIGKILL)
        follower.until(lambda: set(map(follower.mirror.health, streams)) == {Health.STALE})
        with serve(words, env=env, port=server.port) as again:
            fill(again, (9, 3))  # one rank is past its old sequence number, and one short of it
            follower.until(mirrors(9, 3))
            assert recorded_sizes(again, tmp_path / "run.kvev") == {0: 200, 1: 200}
            if is_rust:
                assert_the_grpc_feed_has_a_new_block(again, grpc_port)
    assert sorted(notice.stream for notice in follower.of(Restarted)) == streams
    assert follower.of(Gap) == []
    assert bool(follower.of(Snapshot)) == ("snapshots" in setup)


def test_tail_says_that_events_are_off():
    with (
        serve(["--max-model-len", "512"]) as server,
        Process([sys.executable, "-m", "vllm_kvevents", "tail", server.url]) as tail,
    ):
        assert "--kv-events-config" in tail.expect("KV cache events are off")
