"""`plan` against vLLM's real scheduler, run again with the other settings."""

import functools
import random

import duckdb
import pytest

from tests import internals
from tests.accounting.fleet import Call, Settings, chats, serve
from vllm_kvevents import analysis
from vllm_kvevents._recording.reader import RecordingFile

CALLS = chats(0, 70, steps_between=6, pause=120)
TODAY = Settings(servers=2, blocks=500)
TIERED = TODAY._replace(offload_blocks=1000)


@functools.cache
def run(settings, report_reuse="requested"):
    return serve(CALLS, settings, report_reuse=report_reuse)


def error_in_points(recording, real):
    (scenario,) = analysis.plan(recording, **real.settings.question(TODAY)).scenarios
    return 100 * abs(scenario.hit_tokens - real.hit_tokens) / real.prompt_tokens


@pytest.mark.parametrize(
    ("change", "bound"),
    [
        (dict(blocks=330), 1),
        (dict(blocks=1000), 1),
        (dict(offload_blocks=1000), 1.5),
        (dict(servers=1, blocks=1000), 2.5),
        (dict(routing="cache-aware"), 2.5),
    ],
    ids=str,
)
def test_predictions(tmp_path, change, bound):
    today, real = run(TODAY), run(TODAY._replace(**change))
    assert real.most_running >= 8
    assert abs(real.hit_tokens - today.hit_tokens) > 2 * bound / 100 * real.prompt_tokens
    assert error_in_points(today.record(tmp_path / "r"), real) <= bound


@pytest.mark.parametrize("settings", [TODAY, TIERED], ids=["gpu", "tier"])
@pytest.mark.parametrize("is_older", [False, True], ids=["described", "inferred"])
def test_the_recorded_setup_is_found_with_no_metrics(cli, tmp_path, settings, is_older):
    real = run(settings, "hashes").without_records(admissions=True) if is_older else run(settings)
    path = real.record(tmp_path / "r", with_capacity=False)
    plan = cli.json("plan", path)
    assert plan["observed_hit_tokens"] == real.hit_tokens
    assert plan["prompt_tokens"] == real.prompt_tokens
    assert plan["today"]["blocks"] == pytest.approx(settings.blocks, rel=0.02)
    assert plan["today"]["offload_blocks"] == pytest.approx(settings.offload_blocks, rel=0.02)
    assert abs(plan["today"]["hit_tokens"] - real.hit_tokens) < 0.01 * real.prompt_tokens
    assert plan["doubts"] == []
    assert error_in_points(path, run(TODAY)) <= 1


def test_a_recording_with_preemptions_counts_first_admissions(cli, tmp_path):
    real = run(TODAY._replace(blocks=170))
    plan = cli.json("plan", real.record(tmp_path / "r"))
    assert real.preemptions > 0
    assert (plan["requests"], plan["observed_hit_tokens"]) == (len(CALLS), real.hit_tokens)
    assert error_in_points(tmp_path / "r", real) <= 1


def test_requests_wait_in_a_cache_that_cannot_hold_them_all(cli, tmp_path):
    pick = random.Random(0)
    documents = [pick.choices(range(10, 5000), k=pick.randint(64, 400)) for _ in range(30)]
    burst = [Call(0, [*pick.choice(documents), n], pick.randint(1, 60)) for n in range(200)]
    roomy = serve(burst, Settings(1, 600), report_reuse="hashes")
    crowded = [serve(burst, Settings(1, blocks)) for blocks in (350, 250, 150)]
    assert crowded[1].preemptions > roomy.preemptions == 0
    path = roomy.record(tmp_path / "r")
    assert max(error_in_points(path, each) for each in crowded) <= 1
    older = roomy.without_records(admissions=True).record(tmp_path / "older")
    assert "less certain" in cli.text("plan", older, "--blocks", 250)


def test_an_older_recording_with_no_reuse_reports_says_so(cli, tmp_path):
    path = run(TODAY).without_records(admissions=False).record(tmp_path / "r")
    assert "lacks reuse reports" in cli.text("plan", path)
    assert error_in_points(path, run(TODAY._replace(blocks=1000))) <= 1


def test_a_recording_with_no_prompt_lengths_counts_full_blocks(cli, tmp_path):
    older = run(TODAY, "hashes").without_records(admissions=False)
    plan = cli.json("plan", older.record(tmp_path / "r"))
    assert 0.98 < plan["prompt_tokens"] / older.prompt_tokens < 1
    assert "prompt lengths unknown" in plan["read_as"][-1]
    assert error_in_points(tmp_path / "r", run(TODAY._replace(blocks=1000))) <= 1


def test_reuse_reports_change_no_answer(cli, tmp_path):
    def answers(report_reuse):
        path = run(TIERED, report_reuse).record(tmp_path / report_reuse)
        exporter = internals.exporter()
        for update in RecordingFile(path):
            exporter.apply(update)
        return [
            cli.json("report", path, "--parquet", tmp_path / "table"),
            duckdb.read_parquet(str(tmp_path / "table")).project("* EXCLUDE time").fetchall(),
            *(cli.json("explain", path, f"r{number}") for number in (50, 200)),
            cli.text("top", path),
            list(exporter.collect()),
            cli.json("plan", path),
        ]

    def reused_tokens(report_reuse):
        events = (
            event for each in run(TIERED, report_reuse).batches for event in each.batch.events
        )
        return sum(len(e.token_ids) for e in events if getattr(e, "origin", None) == "REUSED")

    assert reused_tokens("hashes") == 0 < reused_tokens("all")
    assert answers("requested") == answers("hashes") == answers("all")
