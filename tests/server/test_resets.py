"""Every way to empty an idle server's cache reaches mirrors at once."""

import pytest

from tests.server.helpers import complete, flags, relay, serve
from tests.sockets.network import Follower, loopback
from vllm_kvevents import Health, Source, Subscriber
from vllm_kvevents.updates import Snapshot

VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",
    "KVEVENTS_REPORT_REUSE": "hashes",
    "KVEVENTS_SNAPSHOT_ENDPOINT": "tcp://*:0",
}


@pytest.fixture(scope="module")
def server():
    with serve(flags(buffer_steps=1), env=VARIABLES) as server:
        yield server


def until_it_holds(follower, blocks):
    def state():
        mirror = follower.mirror
        return [(mirror.health(each), mirror.blocks(each)) for each in mirror.streams()]

    follower.until(lambda: state() == [(Health.EXACT, blocks)])


@pytest.mark.parametrize(
    ("reset", "undo"),
    [("/reset_prefix_cache", None), ("/pause", "/resume"), ("/sleep", "/wake_up")],
)
def test_mirrors_the_relay_and_snapshots_are_empty_with_no_further_request(
    use, server, reset, undo
):
    output, snapshots = loopback(), loopback()
    use(relay(server.url, output, "--serve-snapshots", snapshots))
    direct = Follower(use(Subscriber(server.url)))
    relayed = Follower(use(Subscriber(Source(output, snapshot=snapshots))))
    complete(server, range(100))
    for follower in (direct, relayed):
        until_it_holds(follower, {("GPU", 0): 6})

    server.post(reset, None)
    for follower in (direct, relayed):
        until_it_holds(follower, {})
    direct.settle(1.5)  # a heartbeat pushes the clear out of the replay buffer
    late = Follower(use(Subscriber(server.url)))
    until_it_holds(late, {})
    assert late.of(Snapshot)
    if undo:
        server.post(undo, None)
