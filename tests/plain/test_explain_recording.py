import pytest

from tests.plain.made_up import A, B, batch, every_cause, new, record, stored
from vllm_kvevents.updates import Snapshot, Synced


@pytest.fixture
def explain(cli, tmp_path):
    return lambda updates, *words: cli.json("explain", record(tmp_path / "r", updates), *words)


def overlaps(request):
    return [(other["request_id"], other["blocks"]) for other in request["overlaps"]]


def test_the_timeline_the_hit_and_the_earlier_requests(cli, explain, tmp_path):
    (request,) = explain([*every_cause(), batch(new(1, request="later"))], "cmpl-x")["requests"]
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


def test_a_hit_that_was_not_reported_is_found_through_parents(explain):
    updates = [
        batch(new(1, 2, request="p"), new(3, 4, parent=2, request="q")),
        batch(new(8, parent=2, request="branch"), new(7, request="unrelated")),
        batch(new(5, parent=3, request="x"), new(6, parent=5, request="same step, later")),
    ]
    (request,) = explain(updates, "x")["requests"]
    assert (request["hit"]["blocks"], request["hit"]["ended_by"]) == (3, "cold")
    assert [(s["what"], s["inferred"]) for s in request["timeline"]] == [
        ("reused", True),
        ("computed", False),
    ]
    assert overlaps(request) == [("q", 3), ("branch", 2), ("p", 2)]


def test_a_snapshot_supplies_the_prefix(explain):
    updates = [Snapshot(A, 3, [batch(new(1, 2)).batch]), batch(new(3, parent=2, request="x"))]
    (request,) = explain(updates, "x")["requests"]
    assert (request["hit"]["tokens"], request["overlaps"]) == (8, [])


def test_an_unknown_prefix_is_not_guessed(explain):
    found = explain([Synced(A), batch(new(3, parent=2))], "r")
    assert found["requests"][0]["hit"]["tokens"] is None
    assert "start of its prefix is not known" in found["incomplete"][0]


def test_the_best_overlaps_survive_thousands_of_others(explain):
    crowd = [batch(stored("REUSED", 1, request=f"n{number}")) for number in range(3000)]
    updates = [batch(new(1, 2, request="best")), *crowd, batch(stored("REUSED", 1, 2))]
    (request,) = explain(updates, "r", "--top-k", 3)["requests"]
    assert overlaps(request) == [("best", 2), ("n2999", 1), ("n2998", 1)]


def test_one_client_id_finds_the_prefill_and_the_decode_server(explain):
    load = stored("PROMOTED/LOADED", 1, 2, request="cmpl-x-0-bbbbbbbb", load_seconds=0.25)
    updates = [batch(new(1, 2, request="cmpl-x-0-aaaaaaaa")), batch(load, on=B)]
    prefill, decode = explain(updates, "x")["requests"]
    assert (prefill["hit"]["tokens"], decode["hit"]["tokens"]) == (0, 8)
    assert decode["timeline"][0]["load_seconds"] == 0.25


def test_an_exact_id_wins_over_looser_readings(explain):
    updates = [batch(new(1, request="a-1"), new(2, request="a"), new(3, request="a-2"))]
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
    path = record(tmp_path / "r", [batch(new(1, request=engine_id))])
    if matches:
        assert cli.json("explain", path, wanted)["requests"][0]["request_id"] == engine_id
    else:
        assert "names the request" in cli.error("explain", path, wanted)


def test_an_unknown_request_is_an_error(cli, tmp_path):
    assert "names the request 'y'" in cli.error(
        "explain", record(tmp_path / "r", every_cause()), "y"
    )
