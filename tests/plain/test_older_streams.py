"""Streams of stock vLLM and of the plugin up to 0.1, whose requests have to be guessed."""

import time

import msgspec
import pytest

from tests import internals
from tests.plain.agents import stamped_questions
from tests.plain.made_up import (
    A,
    B,
    batch,
    new,
    nonzero,
    offloaded,
    record,
    stored,
    summary_of,
    with_capacity,
)
from tests.plain.prompts import CHAT, request_of_plugin_0_1, stamped
from vllm_kvevents import analysis
from vllm_kvevents.schema import Admission, BlockStored
from vllm_kvevents.updates import Batch, Gap, Snapshot, Synced

SIZE = 4


# The diagnosis


def test_an_edit_is_found_without_endings(cli, tmp_path):
    requests = request_of_plugin_0_1("first", CHAT), request_of_plugin_0_1("second", stamped(1))
    path = record(tmp_path / "r", [Synced(A), *requests], tokens=True)
    found = cli.json("explain", path, "second")["requests"][0]["divergence"]
    assert (found["reason"], found["request_id"], found["token"]) == ("edited", "first", 9)
    assert cli.json("report", path)["diagnosis"]["cold"]["edited"] == 192


def test_export_has_no_series_for_what_is_unknown():
    exporter = internals.exporter()
    unreported = request_of_plugin_0_1("first", CHAT, on=B)
    unreported.batch.events[0].admission = Admission(200)
    for update in (
        request_of_plugin_0_1("first", CHAT),
        request_of_plugin_0_1("second", CHAT, hit=96),
        unreported,
    ):
        exporter.apply(update)
    samples = {
        (sample.name, sample.labels["source"]): sample.value
        for metric in exporter.collect()
        for sample in metric.samples
        if sample.labels.get("origin", "reused") == "reused" and "source" in sample.labels
    }
    for name, on_a, on_b in (
        ("kvevents_prompt_tokens_total", 400, 200),
        ("kvevents_prompt_hit_tokens_total", 96, None),
        ("kvevents_tokens_total", 96, None),
        ("kvevents_reuse_reported", 1, 0),
    ):
        assert (samples[name, "a"], samples.get((name, "b"))) == (on_a, on_b)


def test_long_prompts_are_let_go_with_the_history():
    updates = [
        request_of_plugin_0_1(f"r{n}", list(range(n << 12, (n + 1) << 12))) for n in range(60)
    ]
    ended = internals.ended_before_the_input_ends(updates, history_blocks=8192)
    assert ended[:30] == [f"r{n}" for n in range(30)]
    assert "r59" not in ended


# The accounting


@pytest.mark.parametrize("label", [None, "FUTURE", "PROMOTED/FUTURE"])
def test_an_absent_or_unknown_label_is_never_new(label):
    summary = summary_of(batch(stored(label, 1, 2), offloaded(1, 2)))
    assert nonzero(summary.origins, "tokens") == {"unlabelled": 8}
    assert nonzero(summary.causes) == {}
    assert "sends no origins" in summary.notes[0]


def test_tokens_are_not_counted_again_when_a_better_group_appears():
    window = dict(kv_cache_spec_kind="sliding_window")
    whole = dict(kv_cache_spec_kind="full_attention", group_idx=1, size=8)
    summary = summary_of(
        batch(new(1, **window)),
        batch(new(2, parent=1, **window), new(2, **whole)),
        batch(new(4, parent=2, **whole)),
    )
    assert summary.origins["new"].tokens == 16
    assert [tier.counted for tier in summary.streams[0].tiers] == [False, True]


def test_a_baseline_with_no_admissions_is_compared_by_its_stores(cli, tmp_path):
    def saved(name, *events):
        return record(tmp_path / name, [Synced(A), batch(*events, at=time.time() + 9)])

    before = saved("before", new(1, 2), stored("REUSED", 1))
    after = saved("after", new(1, 2), stored("REUSED", 1, 2), stored("REUSED", 1, 2))
    text = cli.text("report", after, "--baseline", before)
    assert text.startswith("Tokens reused or loaded: 33.3% before, 66.7% after (+33.3 points).")
    assert "unknown before" in cli.text("report", after, "--baseline", saved("silent", new(1)))


# `explain`


@pytest.fixture
def explain(cli, tmp_path):
    return lambda updates, *words: cli.json("explain", record(tmp_path / "r", updates), *words)


def overlaps(request):
    return [(other["request_id"], other["blocks"]) for other in request["overlaps"]]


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


# `plan`


def first_step(name, hit, computed, **where):
    """A request's first step, on an engine that reports hits."""
    events = [stored("REUSED", *hit, request=name)] if hit else []
    events.append(new(*computed, parent=hit[-1] if hit else None, request=name))
    return batch(*events, **where)


def test_an_admission_gives_the_prompts_length(cli, tmp_path):
    def admitted(name, origin, *hashes, **facts):
        return batch(stored(origin, *hashes, request=name, admission=Admission(**facts)))

    updates = [
        Synced(A),
        admitted("short", "NEW", 9, prompt_tokens=3, hit_tokens=0),  # its block is of its reply
        admitted("long", "NEW", 1, prompt_tokens=11, hit_tokens=0, unstored_prompt_tokens=2),
        batch(new(2, parent=1, request="long")),
        admitted("again", "REUSED", 1, 2, prompt_tokens=10, hit_tokens=8),
        admitted("logprobs", "NEW", 1, 2, prompt_tokens=10, hit_tokens=0, reads_cache=False),
        admitted("preempted", "REUSED", 1, 2, prompt_tokens=9, hit_tokens=8, readmitted=True),
    ]
    plan = cli.json("plan", record(tmp_path / "r", updates))
    assert (plan["prompt_tokens"], plan["observed_hit_tokens"]) == (3 + 11 + 2 + 10, 8)
    assert plan["today"]["hit_tokens"] == plan["ceiling_hit_tokens"] == 8


def test_hits_that_were_not_reported_are_inferred_or_left_out(cli, tmp_path):
    updates = [
        Synced(A),
        first_step("1", [], [b"a", b"b"]),
        batch(new(b"c", parent=b"b", request="2")),
    ]
    plan = cli.json("plan", with_capacity(tmp_path / "r", updates))
    assert plan["observed_hit_tokens"] == plan["today"]["hit_tokens"] == 2 * SIZE
    assert "Upgrade the plugin" in plan["warnings"][0]
    unknown = batch(new(b"y", parent=b"x", request="3"))
    plan = cli.json("plan", with_capacity(tmp_path / "late", [*updates, unknown]))
    assert "1 requests are left out" in plan["doubts"][0]


def test_replies_are_no_part_of_the_prompt_but_can_be_hit(cli, tmp_path):
    updates = [
        Synced(A),
        first_step("one", [], [1, 2]),
        batch(new(3, 4, parent=2, request="one")),  # the rest of its prefill
        batch(new(5, parent=4, request="one")),
        first_step("one", [1, 2, 3], [4, 5]),  # after a preemption
        batch(new(6, parent=5, request="one")),
        first_step("two", [1, 2, 3, 4, 5, 6], [7]),
    ]
    plan = cli.json("plan", record(tmp_path / "r", updates))
    assert (plan["requests"], plan["prompt_tokens"]) == (2, 11 * SIZE)
    assert plan["observed_hit_tokens"] == plan["today"]["hit_tokens"] == 6 * SIZE
    assert plan["today"]["blocks"] is None
    assert "size is unknown" in plan["warnings"][0]


def test_a_prompt_of_whole_blocks_never_hits_its_last(cli, tmp_path):
    updates = [Synced(A), Synced(B), first_step("1", [], [1, 2]), first_step("2", [1], [2])]
    plan = cli.json("plan", record(tmp_path / "r", [*updates, first_step("3", [], [1, 2], on=B)]))
    assert (plan["today"]["hit_tokens"], plan["ceiling_hit_tokens"]) == (SIZE, 2 * SIZE)


@pytest.mark.parametrize(
    "start", [Gap(A, 5, "joined late"), Snapshot(A, 4, [batch(new(1, 2), new(8, parent=2)).batch])]
)
def test_a_recording_that_joins_late_starts_warm_and_says_so(cli, tmp_path, start):
    under_way = batch(new(9, parent=8, request="under way"))
    updates = [
        start,
        Synced(A),
        under_way,
        first_step("1", [1, 2], [3]),
        first_step("2", [], [4, 5]),
    ]
    plan = cli.json("plan", with_capacity(tmp_path / "r", updates))
    assert plan["requests"] == 2
    assert plan["observed_hit_tokens"] == plan["today"]["hit_tokens"] == 2 * SIZE
    warnings = " ".join(plan["warnings"])
    assert plan["began_warm"]
    assert "batches" in warnings
    assert "reuse reports" not in warnings


def test_stock_events_cannot_be_planned(cli, tmp_path):
    unlabelled = record(tmp_path / "stock", [Synced(A), batch(stored(None, 1, request=None))])
    assert "Is the plugin active" in cli.error("plan", unlabelled)


# `check`


def test_stock_events_give_bounds_and_the_step_that_tells_more(tmp_path):
    cache = stamped_questions(20)
    for step in (each.batch for each in cache.updates if isinstance(each, Batch)):
        stores = (each for each in step.events if isinstance(each, BlockStored))
        step.events = [
            msgspec.structs.replace(each, origin=None, request_id=None) for each in stores
        ]
    check = analysis.check(record(tmp_path / "r", cache.updates, tokens=True), since="all")
    (action,) = check.actions
    assert (check.hit_tokens, action.hit_tokens, action.at_most) == (None, None, True)
    assert action.saved_tokens == pytest.approx(19 * 700, rel=0.03)
    assert "install this package" in check.notes[0]
