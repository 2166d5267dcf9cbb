"""Engines with vLLM's default of no replay endpoint, which say nothing while they are idle."""

import signal
import sys

import pytest
from vllm.distributed import kv_events

from tests.plain.gateway import answering
from tests.plain.made_up import COMMAND, A, B, batch, new, nonzero, record, summary_of
from tests.plain.scraping import eventually, sums
from tests.server.helpers import Process
from tests.sockets.network import Follower, Publisher, loopback
from vllm_kvevents import Health, Source, Subscriber
from vllm_kvevents._text import describe_notice
from vllm_kvevents.recording import Recording
from vllm_kvevents.updates import Batch, Gap, Stale, StreamId, Synced

TIMEOUT = 0.5
# Binds, and sends an empty cache's first batch to the first subscriber.
ONE_BATCH = """
import signal, sys, msgspec, zmq
socket = zmq.Context().socket(zmq.XPUB)
socket.bind(sys.argv[1])
socket.recv()
batch = msgspec.msgpack.encode([1.0, [{"type": "AllBlocksCleared"}]])
socket.send_multipart([b"", bytes(8), batch])
signal.pause()
"""


@pytest.fixture
def engine(use, tmp_path):
    return use(Publisher(f"ipc://{tmp_path}/live", replay=False))


def follow(use, engine):
    url = use(answering(lambda: {0: {"endpoint": engine.live}}))
    follower = Follower(use(Subscriber(url, timeout=TIMEOUT)))
    follower.until(lambda: follower.of(Synced))
    return follower, StreamId(url)


def test_an_idle_engine_is_not_stale_and_its_blocks_stay(use, engine):
    follower, stream = follow(use, engine)
    assert follower.mirror.health(stream) is Health.PARTIAL  # it may hold anything
    engine.store(range(3))
    follower.until_mirrors(range(3))
    follower.settle(4 * TIMEOUT)
    assert follower.of(Stale | Gap) == []
    follower.until_mirrors(range(3))


def test_a_frozen_engine_is_stale_until_it_answers_again(use):
    address = loopback()
    process = use(Process([sys.executable, "-c", ONE_BATCH, address]))
    follower = Follower(use(Subscriber(address, timeout=TIMEOUT)))
    follower.until_mirrors([])
    process.send_signal(signal.SIGSTOP)
    follower.until_mirrors([], Health.STALE)
    process.send_signal(signal.SIGCONT)
    follower.until_mirrors([])


@pytest.mark.parametrize("kind", ["no replay", "a short replay", "snapshots"])
def test_joining_a_running_engine_loses_nothing(use, tmp_path, kind):
    options = dict(replay=kind == "a short replay", snapshots=kind == "snapshots", buffer_steps=2)
    engine = use(Publisher(f"ipc://{tmp_path}/live", **options))
    engine.store(range(9))
    source = Source(engine.live, replay=engine.replay, snapshot=engine.snapshot)
    follower = Follower(use(Subscriber(source)))
    follower.settle()
    engine.store([9])
    follower.until(lambda: 9 in follower.mirror and follower.of(Synced))
    summary = summary_of(*follower.updates)
    assert (summary.incomplete, summary.streams[0].gaps) == ([], 0)
    assert sum("already running" in note for note in summary.notes) == 1
    lines = [describe_notice(each) for each in follower.updates if not isinstance(each, Batch)]
    assert "LOST" not in "".join(lines)


def test_what_an_engine_that_comes_up_later_sends_unheard_is_lost(use, tmp_path):
    follower = Follower(use(Subscriber(f"ipc://{tmp_path}/live", timeout=TIMEOUT)))
    follower.settle(2 * TIMEOUT)
    engine = use(Publisher(f"ipc://{tmp_path}/live", replay=False))
    engine.publish(object())  # a hole in its sequence
    follower.settle()
    engine.publish(kv_events.AllBlocksCleared(), wait=False)
    follower.until(lambda: follower.of(Gap))
    assert not follower.of(Gap)[0].joined


def test_export_counts_from_its_start_and_an_idle_server_is_up(use, engine, tmp_path):
    busy = use(Publisher(f"ipc://{tmp_path}/busy"))
    busy.store(range(5))
    idle_url = use(answering(lambda: {0: {"endpoint": engine.live}}))
    busy_url = use(answering(lambda: {0: {"endpoint": busy.live, "replay_endpoint": busy.replay}}))
    exporter = use(Process([*COMMAND, "export", idle_url, busy_url, "--port", "0"]))
    url = exporter.expect("serving").split()[-1]
    eventually(lambda: sums(url, "kvevents_resident_blocks", "source"), {busy_url: 5})
    busy.store([5])
    eventually(lambda: sums(url, "kvevents_blocks_total", "source"), {busy_url: 1})
    eventually(lambda: sums(url, "kvevents_stream_health", "state"), {"exact": 1, "partial": 1})
    assert sums(url, "kvevents_source_up", "source") == {idle_url: 1, busy_url: 1}


def test_an_older_recorders_word_for_idle_evicts_nothing(tmp_path):
    quiet = "it is quiet, and with no replay endpoint a lost last batch would not show"
    updates = [Synced(A), Synced(B), batch(new(1)), Stale(A, quiet), batch(new(1), on=B, at=9)]
    summary = summary_of(*Recording(record(tmp_path / "old", updates)))
    assert nonzero(summary.causes) == {"cold": 1, "other_server": 1}
