import signal
import sys

import pytest

from tests.server.helpers import Process, complete, flags, serve
from tests.sockets.network import Follower
from vllm_kvevents import Health, Subscriber
from vllm_kvevents.updates import Gap, Restarted, Snapshot, StreamId

PUBLISHERS = {
    "stock": dict(replay_endpoint="tcp://*:0"),
    "snapshots": dict(settings={"snapshot_endpoint": "tcp://*:0"}, buffer_steps=2),
}


def fill(server, blocks_by_rank):
    """One batch for each block, on the rank that is named."""
    for rank, blocks in enumerate(blocks_by_rank):
        for block in range(blocks):
            complete(server, [block] * 17, headers={"X-data-parallel-rank": str(rank)})


@pytest.mark.parametrize("publisher", PUBLISHERS)
def test_two_ranks_through_a_late_start_a_kill_and_a_restart(publisher):
    def mirrors(*blocks_by_rank):
        return lambda: (
            [(follower.mirror.health(stream), follower.mirror.blocks(stream)) for stream in streams]
            == [(Health.EXACT, {("GPU", 0): blocks}) for blocks in blocks_by_rank]
        )

    words = [*flags(**PUBLISHERS[publisher]), "-dp", "2", "--api-server-count", "1"]
    with serve(words) as server, Subscriber(server.url) as subscriber:
        streams = [StreamId(server.url, rank) for rank in range(2)]
        follower = Follower(subscriber)
        fill(server, (4, 6))
        follower.until(mirrors(4, 6))
        server.stop(signal.SIGKILL)
        follower.until(lambda: set(map(follower.mirror.health, streams)) == {Health.STALE})
        with serve(words, port=server.port) as again:
            fill(again, (9, 3))  # one rank is past its old sequence number, and one short of it
            follower.until(mirrors(9, 3))
    assert sorted(notice.stream for notice in follower.of(Restarted)) == streams
    assert follower.of(Gap) == []
    assert bool(follower.of(Snapshot)) == (publisher == "snapshots")


def test_tail_says_that_events_are_off():
    with (
        serve(["--max-model-len", "512"]) as server,
        Process([sys.executable, "-m", "vllm_kvevents", "tail", server.url]) as tail,
    ):
        assert "--kv-events-config" in tail.expect("KV cache events are off")
