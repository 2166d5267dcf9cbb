"""What a large fleet takes. `benchmarks.fleet` has the times."""

import re
import resource
import subprocess
import time
import tracemalloc
from collections import Counter

import pytest

from tests.plain.made_up import COMMAND
from tests.plain.servers import Servers
from tests.server.helpers import Process
from vllm_kvevents import Subscriber
from vllm_kvevents._subscribe.link import EndpointLink
from vllm_kvevents._subscribe.tracker import Tracker
from vllm_kvevents._subscribe.tracker_state import Message
from vllm_kvevents.schema import KVEventBatch
from vllm_kvevents.updates import Batch, Synced

COUNT = 40


@pytest.fixture(scope="module")
def servers():
    with Servers(COUNT) as servers:
        yield servers


def take(subscriber, kind, count):
    deadline = time.monotonic() + 30
    while count:
        assert time.monotonic() < deadline
        count -= isinstance(subscriber.receive(0.1), kind)


def limited(soft, hard):
    return dict(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard)))


def until_all_are_in_step(process):
    for _ in range(COUNT):
        process.expect("in step", timeout=30)


def test_a_batch_wakes_only_its_own_link(servers, monkeypatch):
    calls = Counter()
    pump = EndpointLink.pump

    def counted(link, *args):
        calls["pump"] += 1
        pump(link, *args)

    with Subscriber(servers.urls) as subscriber:
        take(subscriber, Synced, COUNT)
        monkeypatch.setattr(EndpointLink, "pump", counted)
        servers.set_rate(500)
        take(subscriber, Batch, 200)
        servers.set_rate(0)
    assert COUNT <= calls["pump"] < 3 * 200


def test_hours_of_heartbeats_leave_little_behind():
    tracker = Tracker("a", print, 0, timeout=5, has_replay=True, has_snapshot=True)
    heartbeat = KVEventBatch(0.0, [], 0, bytes(16))
    tracemalloc.start()
    try:
        for seq in range(20_000):
            tracker.live(Message(seq, heartbeat, seq * 99_991, 30), seq)
        assert tracemalloc.get_traced_memory()[0] < 100_000
    finally:
        tracemalloc.stop()


def test_a_low_soft_limit_is_raised(servers):
    with Process([*COMMAND, "tail", *servers.urls], **limited(64, 1024)) as tail:
        until_all_are_in_step(tail)


def test_a_low_hard_limit_is_refused_with_a_number_that_is_enough(servers):
    command = [*COMMAND, "tail", *servers.urls]
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=30, **limited(64, 64))
    assert refusal.returncode == 1
    needed = int(re.search(r"takes (\d+) open files, and the limit is 64", refusal.stderr)[1])
    with Process(command, **limited(needed, needed)) as tail:
        until_all_are_in_step(tail)


def test_a_list_that_outgrows_the_hard_limit_says_so(servers, tmp_path):
    (tmp_path / "list").write_text("\n".join(servers.urls))
    with Process([*COMMAND, "tail", f"file:{tmp_path}/list"], **limited(128, 128)) as tail:
        assert "the limit is 128" in tail.expect("not all of its servers are followed", timeout=30)
        tail.expect("in step", timeout=30)
