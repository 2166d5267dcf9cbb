import json
import sys

import pytest

from tests.server.helpers import Process
from tests.sockets.network import Publisher, loopback
from vllm_kvevents.block_pool_ext import OriginBlockStored

TAIL = [sys.executable, "-m", "vllm_kvevents", "tail"]


def labelled(block_hash, origin, request_id):
    fields = dict(origin=origin, request_id=request_id, extra_keys=[("salt",)])
    return OriginBlockStored([block_hash], None, [4242], 1, None, "GPU", None, **fields)


@pytest.fixture
def publisher(use, tmp_path):
    publisher = use(Publisher(f"ipc://{tmp_path}/live", topic="kv"))
    publisher.publish(
        labelled(b"\x01", "NEW", "one"),
        labelled(2, "REUSED", "two"),
        labelled(3, "NEW", "two\x1b[2J\x9b"),
    )
    return publisher


def tail(publisher, *flags):
    with Process([*TAIL, publisher.live, "--replay", publisher.replay, *flags]) as process:
        process.expect('"Synced"' if "--json" in flags else "in step")
    return process.lines


def test_lines_are_readable_and_ids_stay_text(publisher):
    *events, _ = tail(publisher)
    assert [line.split()[6] for line in events] == ["NEW", "REUSED", "NEW"]
    assert events[2].endswith("two\\x1b[2J\\x9b\n")


@pytest.mark.parametrize(
    ("flags", "hashes"),
    [
        ([], ["01", 2, 3]),
        (["--origin", "new"], ["01", 3]),
        (["--request", "two"], [2, 3]),
        (["--request", "two", "--origin", "REUSED", "--tokens"], [2]),
    ],
)
def test_json_filters_and_privacy(publisher, flags, hashes):
    lines = [line for line in tail(publisher, "--json", *flags) if '"BlockStored"' in line]
    events = list(map(json.loads, lines))
    assert [event["block_hashes"][0] for event in events] == hashes
    assert (events[0]["topic"], events[0]["seq"]) == ("kv", 0)
    assert all(line.isascii() for line in lines)
    assert {("token_ids" in event, "extra_keys" in event) for event in events} == {
        ("--tokens" in flags,) * 2
    }


def test_it_names_the_likely_cause(use, publisher):
    publisher.store([1])
    source = [publisher.live, "--replay", publisher.replay]
    causes = {
        "the plugin is not loaded": source,
        "wrong topic? 'kv' is not 'other'": [*source, "--topic", "other"],
        "it connects, and this side must bind": [loopback()],
        "it binds, and this side must not": [loopback(), "--bind"],
        "the engine is idle": [publisher.live],
        "cannot be reached": [loopback().replace("tcp", "http")],
        "once for each of the 2 sources": [loopback(), *source],
    }
    processes = {cause: use(Process([*TAIL, *words])) for cause, words in causes.items()}
    for cause, process in processes.items():
        assert cause in process.expect(cause, timeout=30)
