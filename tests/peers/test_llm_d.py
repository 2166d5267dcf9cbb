"""llm-d indexes a pod only from batch 0 on, if it is told of a replay socket."""

import pytest

from tests.peers.llm_d import LlmD
from tests.server.helpers import eventually, relay
from tests.sockets.network import Publisher, loopback


class Pod:
    """An engine, and the endpoints of its relay."""

    def __init__(self, engine):
        self.engine = engine
        self.endpoints = loopback(), loopback()

    def relay(self, *words):
        output, replay = self.endpoints
        source = (self.engine.live, output, "--replay", self.engine.replay)
        process = relay(*source, "--serve-replay", replay, *words)
        process.expect("publishing on")
        return process


@pytest.fixture
def pod(use, tmp_path):
    pod = Pod(use(Publisher(f"ipc://{tmp_path}/live", topic="kv@pod", buffer_steps=20_000)))
    pod.engine.store(range(5))
    return pod


def test_numbers_from_the_clock_leave_it_with_nothing(use, pod):
    use(pod.relay())
    router = use(LlmD(*pod.endpoints))
    pod.engine.store([5])
    eventually(lambda: (router.read(), router.failed_replays), (set(), 1))


def test_it_follows_through_restarts_of_the_relay_and_the_engine(use, pod):
    with pod.relay("--router", "llm-d") as first:
        router = use(LlmD(*pod.endpoints))
        eventually(router.read, set(range(5)))
        first.kill()
    pod.engine.store([5])
    use(pod.relay("--router", "llm-d"))
    eventually(router.read, set(range(6)))
    pod.engine.restart()
    pod.engine.store([100])
    eventually(router.read, {100})
    assert set(router.copies.values()) == {1}


def test_a_router_can_join_after_batch_0_has_left_the_relays_buffer(use, pod):
    use(pod.relay("--router", "llm-d"))
    early = use(LlmD(*pod.endpoints))
    eventually(early.read, set(range(5)))
    for block_hash in range(5, 10_100):  # one at a time, or the relay would merge them
        pod.engine.store([block_hash])
        early.take_one()
    late = use(LlmD(*pod.endpoints))
    assert late.failed_replays == 1
    for router in (early, late):
        eventually(router.read, pod.engine.held, seconds=10)  # well within its cooldown
