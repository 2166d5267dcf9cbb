"""A mirror is no more exact than the relay before it, or the consumer that feeds it."""

import time

from vllm.distributed import kv_events

from tests.server.helpers import eventually, relay
from tests.sockets.network import Follower, Publisher, loopback
from tests.sockets.router import Router
from vllm_kvevents import Health, Source, Subscriber


def relay_of(use, engine):
    """A function that starts a mirror behind a new relay, and the relay's endpoint."""
    output, snapshots = loopback(), loopback()
    words = ("--replay", engine.replay, "--serve-snapshots", snapshots)
    use(relay(engine.live, output, *words)).expect("in step")
    return lambda: Follower(use(Subscriber(Source(output, snapshot=snapshots)))), output


def test_a_partial_relay_makes_early_and_late_mirrors_partial(use, tmp_path):
    engine = use(Publisher(f"ipc://{tmp_path}/live"))
    engine.store(range(3))
    follow, _ = relay_of(use, engine)
    early = follow()
    early.until_mirrors(range(3))
    engine.publish(kv_events.BlockRemoved([99], "GPU"))  # whose store nobody saw
    early.until_mirrors(range(3), Health.PARTIAL)
    follow().until_mirrors(range(3), Health.PARTIAL)
    engine.restart()
    engine.store([7])
    early.until_mirrors([7])


def test_an_engine_that_is_gone_is_withdrawn_and_an_idle_one_is_not(use, tmp_path):
    idle = use(Publisher(f"ipc://{tmp_path}/idle"))
    gone = use(Publisher(f"ipc://{tmp_path}/gone"))
    followers, routers = {}, {}
    for engine in (idle, gone):
        engine.store(range(3))
        follow, output = relay_of(use, engine)
        followers[engine] = follow()
        routers[engine] = use(Router(output))
        followers[engine].until_mirrors(range(3))

    gone.stop()
    followers[gone].until_mirrors([], Health.STALE)
    eventually(routers[gone].read, set())
    followers[idle].settle(6)  # with the wait above, over twice the relay's timeout
    followers[idle].until_mirrors(range(3))
    assert routers[idle].read() == {0, 1, 2}

    gone.start()
    gone.store([7])
    followers[gone].until_mirrors([7])
    eventually(routers[gone].read, {7})


def test_a_consumer_that_falls_behind_is_stale_until_it_catches_up(use, tmp_path):
    engine = use(Publisher(f"ipc://{tmp_path}/live"))
    follower = Follower(use(Subscriber(Source(engine.live, replay=engine.replay), timeout=0.5)))
    engine.store([0])
    follower.until_mirrors([0])
    engine.store(range(1, 40))
    (stream,) = follower.mirror.streams()
    health_by_lag = {}
    started = time.monotonic()
    while len(follower.delivered()) < 39:
        time.sleep(0.05)  # a slow consumer, which is never silent for its timeout
        follower.take()
        health_by_lag[time.monotonic() - started] = follower.mirror.health(stream)
    assert {health for lag, health in health_by_lag.items() if lag > 1} == {Health.STALE}
    follower.until_mirrors(range(40))
