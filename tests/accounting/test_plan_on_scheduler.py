"""`plan`'s replays on vLLM's scheduler, against that scheduler serving the real tokens."""

import json
import mmap
import shlex
from importlib import metadata

import pytest
import vllm

from tests import internals
from tests.accounting import one_child
from tests.accounting.fleet import Call, Settings, serve
from tests.accounting.served_traffic import QUEUED, TRAFFIC, WINDOWED, run
from tests.harness.connectors import OFFLOAD_CONNECTORS
from tests.harness.engine import Engine
from tests.harness.groups import full, mamba, sliding
from tests.plain.made_up import A, record
from vllm_kvevents import analysis
from vllm_kvevents._sandbox.replay.schedulers import LocalSchedulers
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, Synced

MAMBA = Settings(1, 300, model="mamba")
PICKY = Settings(1, 300, 350, tier_options=(("store_threshold", 2),))


@pytest.fixture
def recorded(tmp_path):
    return lambda settings: run(settings).record(tmp_path / str(hash(settings)))


def recording_of(engine, path):
    batches = [Batch(A, seq, decode(payload)) for seq, payload in enumerate(engine.payloads)]
    return record(path, [Synced(A), *batches])


@pytest.mark.parametrize(
    ("today", "change", "bound"),
    [
        (WINDOWED, dict(retention=256), 1),
        (WINDOWED, dict(blocks=1800), 1),
        (WINDOWED, dict(servers=2, routing="cache-aware"), 3),
        (MAMBA, dict(offload_blocks=1000), 1.5),
        (MAMBA._replace(model="mamba, match unit", blocks=70), dict(blocks=140), 2),
        (WINDOWED._replace(model="speculative"), dict(retention=256), 1),
        (QUEUED, dict(admission_window=32), 3),
        (PICKY, dict(offload_blocks=2000, tier_options=()), 1.5),
    ],
    ids=lambda value: value.model if isinstance(value, Settings) else str(value),
)
def test_predictions(recorded, today, change, bound):
    real = run(today._replace(**change))
    plan = analysis.plan(recorded(today), **real.settings.question(today))
    point = real.prompt_tokens / 100
    (scenario,) = plan.scenarios
    assert (plan.doubts, scenario.replayed_on) == ([], "vllm")
    assert abs(real.hit_tokens - run(today).hit_tokens) > 2 * bound * point
    assert scenario.hit_tokens == pytest.approx(real.hit_tokens, abs=bound * point)
    assert plan.today.hit_tokens == pytest.approx(run(today).hit_tokens, abs=bound * point)
    assert scenario.hit_tokens <= plan.ceiling_hit_tokens


@pytest.mark.parametrize("model", ["gpt-oss", "mamba"])
def test_routing_follows_a_document_whose_state_was_not_retained(tmp_path, model):
    """Its second question misses anywhere, but only on its server does the third then hit."""
    documents = [list(range(1000 * number, 1000 * number + 640)) for number in range(1, 13)]
    asked = [*documents, *documents[1:], documents[0], *documents]
    calls = [Call(10 * n, [*text, *[50 + n] * 150], 2) for n, text in enumerate(asked)]
    path = serve(calls, Settings(2, 5000, model=model)).record(tmp_path / "r")
    together = serve(calls, Settings(1, 10_000, model=model))
    plan = analysis.plan(path, routing="cache-aware")
    assert plan.today.hit_tokens < plan.scenarios[0].hit_tokens == together.hit_tokens


def test_a_larger_tier_keeps_todays_options(recorded):
    picky, usual = (
        run(PICKY._replace(offload_blocks=2000, tier_options=each))
        for each in (PICKY.tier_options, ())
    )
    (scenario,) = analysis.plan(recorded(PICKY), offload_blocks=2000).scenarios
    assert usual.hit_tokens - picky.hit_tokens > 0.05 * picky.prompt_tokens
    assert scenario.hit_tokens == pytest.approx(picky.hit_tokens, abs=0.015 * picky.prompt_tokens)


@pytest.mark.parametrize(
    ("today", "tried", "ranked"),
    [
        (WINDOWED, {"prefix-cache-retention-interval": {"256", "1024", "None"}}, "retention"),
        (MAMBA, {"prefix-cache-retention-interval": {"None"}}, "retention"),
        (
            QUEUED,
            {"cache-aware-admission-window": {"64"}, "cache-aware-admission-threshold": {"0"}},
            "admission-window",
        ),
    ],
    ids=["window", "mamba", "queue"],
)
def test_a_default_plan_ranks_the_flags_that_could_matter(cli, recorded, today, tried, ranked):
    path = recorded(today)
    plan = analysis.plan(path)
    flags = {}
    for name, value in (pair for each in plan.scenarios for pair in each.engine_flags.items()):
        flags.setdefault(name, set()).add(value)
    assert flags == tried
    (change,) = (each for each in plan.changes if each.scenario.engine_flags)
    assert ranked in change.name
    assert all(each.cost for each in plan.changes)
    assert analysis.plan(path, try_flags=change.name).scenarios == [change.scenario]
    assert plan.today.replayed_on == ("model" if today == QUEUED else "vllm")


def test_no_flag_is_advised_that_the_recorded_release_lacks(cli, tmp_path):
    older = run(QUEUED).as_of_release("0.32.0", without="cache_aware_admission_window")
    path = older.record(tmp_path / "r")
    assert not any(each.engine_flags for each in analysis.plan(path).scenarios)
    text = cli.text("plan", path, "--try=--cache-aware-admission-window 32")
    assert f"the servers ran vLLM 0.32.0, and the replay is on {vllm.__version__}" in text


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--no-such-flag 1", "vLLM refuses --no-such-flag 1: unrecognized"),
        ("--max-num-seqs many", "vLLM refuses --max-num-seqs many"),
        ("--watermark 2", "vLLM refuses --watermark 2: Input should be less than 1"),
        ("--prefix-cache-retention-interval 1024", "must be 0 or None"),
        ("--max-num-seqs 'a", "No closing quotation"),
        ("--max-num-seqs 4 --port 1", "--port cannot affect the replay"),
        ("--gpu-memory-utilization 0.5", "--gpu-memory-utilization cannot affect the replay"),
        ("--stream-interval 4", "--stream-interval cannot affect the replay"),
        ("--block-size 128", "the size of a Mamba state decides it"),
        ("--prefix-match-unit 16", "only every 64 tokens"),
        ("--max-model-len 100", "--max-model-len would refuse"),
        ("--num-gpu-blocks-override 9", "cannot hold the longest requests"),
        (
            '--kv-transfer-config \'{"kv_connector": "NixlConnector", "kv_role": "kv_both"}\'',
            "cannot be replayed",
        ),
        ("a-model", "and no model"),
    ],
)
def test_a_flag_that_cannot_be_replayed_is_named(cli, recorded, flags, said):
    assert said in cli.error("plan", recorded(MAMBA), f"--try={flags}")


def test_flags_are_read_as_vllm_reads_them_and_crossed_with_the_lists(recorded):
    tried = ["--max_num_seqs=32 --no-async-scheduling", "--max-num-batched-tokens 1k"]
    plan = analysis.plan(recorded(WINDOWED), blocks="900,1000", try_flags=tried)
    flags = [{"async-scheduling": "false"}, {"max-num-batched-tokens": "1000"}]
    expected = [(blocks, each) for blocks in (900, 1000) for each in flags]
    assert [(each.blocks, each.engine_flags) for each in plan.scenarios] == expected


def test_a_flag_that_is_read_only_under_load_is_replayed(recorded):
    pasted = "--long-prefill-token-threshold 64 \\\n  --max-num-inflight-kv-loads 2"
    (scenario,) = analysis.plan(recorded(MAMBA), try_flags=pasted).scenarios
    flags = {"long-prefill-token-threshold": "64", "max-num-inflight-kv-loads": "2"}
    assert (scenario.engine_flags, scenario.replayed_on) == (flags, "vllm")


def test_flags_that_change_sizes_and_groups(tmp_path):
    def served(groups, **options):
        with Engine(groups, max_len=2304, budget=512, **options) as engine:
            for call in TRAFFIC["queue"][:30]:
                engine.run(call.prompt, outputs=2)
        path = recording_of(engine, tmp_path / str(len(list(tmp_path.iterdir()))))
        return path, analysis.report(path, diagnosis=False).prompts.hit_tokens

    tier = OFFLOAD_CONNECTORS["SimpleCPUOffloadConnector"]
    tier = tier | {"kv_connector_extra_config": {"cpu_bytes_to_use": 64 * 2000}}
    today = [sliding(16, 128), full(16)]
    path, hit_tokens = served(today, blocks=400)
    truths = {
        "--block-size 64": served([sliding(64, 128), full(64)], blocks=100),
        "--disable-hybrid-kv-cache-manager": served([full(16)], blocks=200),
        f"--kv-cache-memory-bytes {64 * 800}": served(today, blocks=800),
        f"--kv-transfer-config {shlex.quote(json.dumps(tier))}": served(
            today, blocks=400, connector=tier
        ),
    }
    plan = analysis.plan(path, try_flags=list(truths))
    real = [hits for _, hits in truths.values()]
    assert [each.hit_tokens for each in plan.scenarios] == real
    assert hit_tokens not in real
    (gibibytes,) = analysis.plan(path, try_flags="--kv-offloading-size 0.01").scenarios
    assert gibibytes.offload_blocks == int(0.01 * (1 << 30)) // mmap.PAGESIZE


def test_sitting_steps_out_changes_no_hit(tmp_path):
    calls = [Call(30 * n, [n % 3 + 10] * 700 + [n + 20] * 90, 300) for n in range(12)]
    path = serve(calls, WINDOWED._replace(blocks=60_000, retention=None)).record(tmp_path / "r")
    hits = []
    for skips in (True, False):
        with one_child.using(LocalSchedulers(skips=skips)):
            hits.append(
                [each.hit_tokens for each in analysis.plan(path, blocks="700,60k").scenarios]
            )
    assert hits[0] == hits[1]


def test_a_reset_and_a_call_are_replayed_as_in_the_quick_model(tmp_path):
    with Engine([mamba(16), full(16)], blocks=400) as engine:
        for call in range(3):
            for sample in range(3):
                engine.run(range(100), name=f"{sample}_cmpl-{call}")
            engine.scheduler.reset_prefix_cache()
    plan = analysis.plan(
        recording_of(engine, tmp_path / "r"), servers="1,4", offload_blocks="0,900"
    )
    assert (
        [each.hit_tokens for each in plan.scenarios]
        == [plan.observed_hit_tokens] * 4
        == [6 * 96] * 4
    )


def test_a_long_input_is_planned_on_a_stated_part(cli, recorded, monkeypatch):
    whole = analysis.plan(recorded(QUEUED), try_flags="--cache-aware-admission-window 32")
    internals.set_limit(monkeypatch, "requests of a replay on vLLM", 60)
    path = run(WINDOWED).record(recorded(MAMBA).with_name("windowed"))
    plan = analysis.plan(path, blocks=1800)
    latest = analysis.requests(path)[-60:]
    assert (plan.requests, plan.doubts, plan.began_warm) == (60, [], True)
    assert plan.prompt_tokens == sum(each.prompt_tokens for each in latest)
    assert plan.observed_hit_tokens == sum(each.hit_tokens for each in latest)
    assert f"on the latest 60 of {len(TRAFFIC['mixed'])} requests" in plan.read_as[-1]
    # The quick model's figures stay those of the whole, and the part gives only a flag's gain.
    plan = analysis.plan(
        path.with_name(str(hash(QUEUED))), try_flags="--cache-aware-admission-window 32"
    )
    assert (plan.requests, plan.today) == (70, whole.today)
    assert plan.scenarios[0].hit_rate == pytest.approx(whole.scenarios[0].hit_rate, abs=0.05)


def test_a_trace_is_served_by_the_layout_that_is_named(cli, tmp_path):
    # Only the third request at a fork hits, since a window or a state is first kept for the second.
    rows = (
        dict(input_length=161, hash_ids=[*range(8), 10 + n, 20 + n], block_size=16)
        for n in range(3)
    )
    (tmp_path / "t").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def hits(*words):
        return [
            each["hit_tokens"] for each in cli.json("plan", tmp_path / "t", *words)["scenarios"]
        ]

    assert hits("--layout=full", "--blocks=99") == [256]
    assert hits("--layout=mamba", "--blocks=99") == [128]
    assert hits("--layout=sliding-first", "--html", tmp_path / "page")[-1] == 128
    assert "<polyline" in (tmp_path / "page").read_text()
    assert hits("--layout=sliding", "--try=--prefix-cache-retention-interval None") == [256]


def test_without_vllm_a_plan_makes_no_guess(cli, recorded, monkeypatch, tmp_path):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", missing)
    for today in (WINDOWED, PICKY):
        path = recorded(today)
        for words in ((), ("--blocks", 5000, "--html", tmp_path / "page")):
            plan = cli.json("plan", path, *words)
            assert (plan["today"], plan["scenarios"], plan["curves"]) == (None, [], [])
            assert plan["observed_hit_tokens"] == run(today).hit_tokens
        text = cli.text("plan", path)
        assert "pip install vllm" in text
        assert "predicted" not in text
    plan = cli.json("plan", recorded(QUEUED))
    assert "--cache-aware-admission-window 64 could gain" in plan["warnings"][0]
    assert plan["changes"]
