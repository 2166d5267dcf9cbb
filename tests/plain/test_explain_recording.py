import pytest

from tests.plain.made_up import (
    A,
    B,
    admission_of,
    batch,
    ended,
    every_cause,
    new,
    record,
    served,
    stored,
)
from vllm_kvevents.updates import Snapshot


@pytest.fixture
def explain(cli, tmp_path):
    return lambda updates, *words: cli.json("explain", record(tmp_path / "r", updates), *words)


def overlaps(request):
    return [(other["request_id"], other["blocks"]) for other in request["overlaps"]]


def test_the_timeline_the_hit_and_the_earlier_requests(cli, explain, tmp_path):
    (request,) = explain([*every_cause(), served(1, request="later")], "cmpl-x")["requests"]
    assert [(step["what"], step["cause"], step["tokens"]) for step in request["timeline"]] == [
        ("recomputed", "duplicate", 4),
        ("recomputed", "other_tier", 8),
        ("recomputed", "other_server", 12),
        ("recomputed", "evicted", 16),
        ("computed", "cold", 20),
    ]
    assert (request["hit"]["tokens"], request["hit"]["ended_by"]) == (0, "duplicate")
    assert overlaps(request) == [("first", 10), ("far", 6), ("short", 1)]
    assert "evicted 30 s before" in cli.text("explain", tmp_path / "r", "x")


def test_a_snapshot_supplies_the_prefix(explain):
    store = new(3, parent=2, request="x", admission=admission_of([1, 2, 3], 2))
    updates = [Snapshot(A, 3, [batch(new(1, 2)).batch]), batch(store, ended("x", 12))]
    (request,) = explain(updates, "x")["requests"]
    assert (request["hit"]["tokens"], request["overlaps"]) == (8, [])


def test_the_best_overlaps_survive_thousands_of_others(explain):
    crowd = [served(hit=[1], tail=1, request=f"n{number}") for number in range(3000)]
    updates = [served(1, 2, request="best"), *crowd, served(hit=[1, 2], tail=1)]
    (request,) = explain(updates, "r", "--top-k", 3)["requests"]
    assert overlaps(request) == [("best", 2), ("n2999", 1), ("n2998", 1)]


def test_one_client_id_finds_the_prefill_and_the_decode_server(explain):
    name = "cmpl-x-0-bbbbbbbb"
    admission = admission_of([1, 2], prompt_tokens=9, hit_tokens=8, loaded_tokens=8)
    load = stored("PROMOTED/LOADED", 1, 2, request=name, admission=admission, load_seconds=0.25)
    updates = [
        served(1, 2, tail=1, request="cmpl-x-0-aaaaaaaa"),
        batch(load, ended(name, 9, loaded_tokens=8), on=B),
    ]
    prefill, decode = explain(updates, "x")["requests"]
    assert (prefill["hit"]["tokens"], decode["hit"]["tokens"]) == (0, 8)
    assert decode["timeline"][0]["load_seconds"] == 0.25


def test_an_exact_id_wins_over_looser_readings(explain):
    updates = [served(1, request="a-1"), served(2, request="a"), served(3, request="a-2")]
    assert [request["request_id"] for request in explain(updates, "a")["requests"]] == ["a"]


@pytest.mark.parametrize(
    ("wanted", "engine_id", "matches"),
    [
        ("chatcmpl-a", "chatcmpl-a-0123abcd", True),
        ("a", "chatcmpl-a-0123abcd", True),
        ("cmpl-a", "1_cmpl-a-2-0123abcd", True),
        ("a", "cmpl-a-0", True),
        ("a", "embd-a-0-0123abcd", True),
        ("a", "chatcmpl-a-1-0123abcd", False),
        ("chatcmpl-a", "chatcmpl-a-1-0123abcd", False),
        ("a", "chatcmpl-ab-0123abcd", False),
        ("1", "chatcmpl-a-1-0123abcd", False),
        (".*", "a", False),
        ("x" * 200, f"chatcmpl-{'x' * 102}~{'0' * 16}", True),
        ("y" * 200, f"chatcmpl-{'x' * 102}~{'0' * 16}", False),
        ("x", f"chatcmpl-{'x' * 102}~{'0' * 16}", False),
    ],
)
def test_request_ids(cli, tmp_path, wanted, engine_id, matches):
    path = record(tmp_path / "r", [served(1, request=engine_id)])
    if matches:
        assert cli.json("explain", path, wanted)["requests"][0]["request_id"] == engine_id
    else:
        assert "names the request" in cli.error("explain", path, wanted)


def test_an_unknown_request_is_an_error(cli, tmp_path):
    assert "names the request 'y'" in cli.error(
        "explain", record(tmp_path / "r", every_cause()), "y"
    )
