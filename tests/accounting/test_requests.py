"""Every command sees the requests that vLLM served, from an engine with no settings."""

import copy
import time

import duckdb
import msgspec
import pytest

from tests.accounting.fleet import Settings, chats, serve
from tests.accounting.published import recording, text, updates
from tests.harness.connectors import Load, scripted
from tests.harness.engine import Engine
from tests.harness.groups import full, mamba
from tests.harness.scenarios import MAY_OVERDRAW, SCENARIOS
from tests.harness.workload import Alone, Workload
from tests.plain.made_up import A, record
from vllm_kvevents import CacheMirror, Health, analysis
from vllm_kvevents._recording.folder import FolderLimits, FolderWriter
from vllm_kvevents._recording.keys import HashKey
from vllm_kvevents.updates import Batch, Gap, Synced

KEY = HashKey("a secret of some length")


def watch_hits(engine):
    """Each request's length and hit, as vLLM counts them when it first looks the request up."""
    counted = {}
    manager = engine.scheduler.kv_cache_manager
    count = manager.record_prefix_cache_stats

    def count_and_note(request, num_hits):
        hit = request.prefill_stats and request.prefill_stats.num_cached_tokens
        if not request.num_preemptions:
            counted[request.request_id] = (request.num_tokens, hit)
        count(request, num_hits)

    manager.record_prefix_cache_stats = count_and_note
    return counted


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name not in MAY_OVERDRAW])
def test_report_explain_plan_and_vllm_agree(tmp_path, name):
    groups, _, traffic, options = SCENARIOS[name]
    with Engine(groups, **options) as engine:
        truth = watch_hits(engine)
        alone = Alone(engine)
        Workload(alone, 0, asks=False, **traffic).run(steps=200)
    path = recording(tmp_path / "r", engine, key=KEY)
    requests = analysis.requests(path)
    assert [each.request_id for each in requests] == list(truth)
    for each in requests:
        length, hit = truth[each.request_id]
        served = alone.requests[each.request_id]
        assert (each.prompt_tokens, each.readmissions <= served.num_preemptions) == (length, True)
        # vLLM counts a load when it starts, whatever comes of it.
        may_fail = traffic["loads"] or each.finish_reason == "abort"
        assert each.hit_tokens == hit or (may_fail and each.hit_tokens < hit)
        assert served.resumable or each.output_tokens == served.num_output_tokens

    totals = len(truth), sum(r.prompt_tokens for r in requests), sum(r.hit_tokens for r in requests)
    report, plan = analysis.report(path), analysis.plan(path, servers=1)
    assert (report.prompts.requests, report.prompts.tokens, report.prompts.hit_tokens) == totals
    assert (plan.requests, plan.prompt_tokens, plan.observed_hit_tokens) == totals
    assert totals[2] > 0
    assert (plan.today is None) == name.startswith("hisparse"), plan.doubts
    assert report.incomplete == []
    for each in requests[::10]:
        (explained,) = analysis.explain(path, each.request_id).requests
        assert (explained.facts, explained.hit.tokens) == (each, each.hit_tokens)

    mirror = CacheMirror()
    for update in updates(engine.payloads):
        mirror.apply(update)
        assert mirror.health(A) is Health.EXACT, "the pool's count never differs"


def test_prompts_that_repeat_are_all_seen(cli, tmp_path):
    with Engine([full(16)], blocks=400) as engine:
        for number in [*range(5)] * 5:
            engine.run(text(number, 490))
    path = recording(tmp_path / "r", engine)
    plan = cli.json("plan", path)
    assert (plan["requests"], plan["today"]["hit_tokens"]) == (25, 20 * 480)
    assert (plan["today"]["blocks"], plan["warnings"][1:]) == (400, [])
    for command in ("report", "top"):
        assert "Hit rate: 78.4%, 9,600 of 12,250 prompt tokens." in cli.text(command, path)
    assert cli.json("report", path)["origins"]["reused"] == {"blocks": 600, "tokens": 9600}


def test_an_id_that_is_used_again_is_another_request(tmp_path):
    with Engine([full(4)]) as engine:
        for _ in range(2):
            engine.run(range(9), name="again")
    path = recording(tmp_path / "r", engine)
    assert [each.hit.tokens for each in analysis.explain(path, "again").requests] == [0, 8]
    assert analysis.plan(path).requests == analysis.report(path).prompts.requests == 2


def test_prompts_that_fill_no_block_count(cli, tmp_path):
    with Engine([mamba(528), full(528)]) as engine:
        for number in range(5):
            engine.run(text(1, 300), name=f"short{number}")
    path = recording(tmp_path / "r", engine, tokens=True)
    assert "Hit rate: 0.0%, 0 of 1,500 prompt tokens." in cli.text("report", path)
    assert "its prompt fills no block" in cli.text("explain", path, "short3")


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_hand_over_is_no_hit(cli, tmp_path, is_marked):
    with Engine([full(16)]) as prefiller, Engine([full(16)], connector=scripted()) as decoder:
        for number in range(4):
            prompt = text(0, 64) + text(number + 1, 65)
            prefiller.run(prompt, name=f"cmpl-{number}x-0-0123abcd")
            name = f"cmpl-{number}x-0-89abcdef"
            request = decoder.request(prompt, name=name, outputs=9, loads=[Load(128, steps=0)])
            request.kv_transfer_params["do_remote_prefill"] = is_marked
            decoder.scheduler.add_request(request)
            decoder.drain()
    path = recording(tmp_path / "r", prefiller, decoder)
    report = analysis.report(path)
    assert report.prompts.handed_over_tokens == 128 + 3 * 64
    assert report.prompts.hit_tokens == 3 * 64 + 4 * 128
    assert "Hit rate: 37.2%, 192 of 516 prompt tokens." in cli.text("report", path)
    plan = analysis.plan(path)
    assert (plan.today.servers, plan.ceiling_hit_tokens, plan.changes) == (1, 192, [])
    assert [each.hit.handed_over_tokens for each in analysis.explain(path, "1x").requests] == [
        0,
        64,
    ]
    if is_marked:
        alone = recording(tmp_path / "decoder", decoder)
        assert "Hit rate: 37.2%" in cli.text("report", alone)
        assert "Record the prefill servers" in cli.error("plan", alone)


def test_two_models_share_nothing(cli, tmp_path, use):
    one, other = (use(Engine([full(16)], model_name=name)) for name in ("small", "large"))
    larger_blocks = use(Engine([full(32)]))
    for number in range(6):
        for engine in (one, other, larger_blocks):
            engine.run([number * (engine is not one), *text(1, 200)])
    path = recording(tmp_path / "r", one, other, tokens=True)
    report = analysis.report(path)
    assert report.causes["other_server"].tokens == report.diagnosis.cold["evicted_elsewhere"] == 0
    assert [(each.key, each.hit_tokens) for each in report.models] == [("large", 0), ("small", 960)]
    assert "Requests by model" in cli.text("report", path)
    plan = analysis.plan(path, html=tmp_path / "page")
    plans = [(each.model, each.ceiling_hit_tokens) for each in (plan, *plan.other_models)]
    assert (plans, plan.changes) == ([("large", 0), ("small", 960)], [])
    assert "Model small" in cli.text("plan", path)
    assert "Model small" in (tmp_path / "page").read_text()
    mixed = recording(tmp_path / "mixed", one, larger_blocks)
    assert analysis.plan(mixed).other_models[0].block_size == 16
    assert analysis.report(mixed).notes == []


def test_by_shows_who_is_at_fault(cli, tmp_path):
    with Engine([full(16)], blocks=600) as engine:
        for turn in range(4):
            for number, name in enumerate(("first", "careless\x1b", None)):
                stamp = [turn] * (number == 1)
                engine.run(stamp + text(number + 1, 321), session_id=name, tag=f"app{number % 2}")
    path = recording(tmp_path / "r", engine)
    groups = cli.json("report", path, "--by", "session")["groups"]
    assert [
        [each[key] for key in ("key", "requests", "tokens", "hit_tokens")] for each in groups
    ] == [
        ["careless\x1b", 4, 1288, 0],
        ["first", 4, 1284, 960],
        [None, 4, 1284, 960],
    ]
    assert "careless\\x1b         4          1,288     1,288      0.0%" in cli.text(
        "report", path, "--by", "session"
    )
    for by, keys in dict(tag=["app1", "app0"], server=["a rank 0"], adapter=[None]).items():
        assert [each.key for each in analysis.report(path, by=by).groups] == keys
    analysis.report(path, parquet=tmp_path / "table")
    table = duckdb.read_parquet(str(tmp_path / "table")).filter("origin = 'reused'")
    sums = table.aggregate("session, tag, server, model IS NULL, sum(tokens)").order("session")
    assert sums.fetchall() == [(name, "app0", "a rank 0", False, 960) for name in ("first", None)]


def test_joining_a_busy_server_late(tmp_path):
    calls = chats(1, 120, steps_between=6, pause=120)
    today, larger = (serve(calls, Settings(1, blocks)) for blocks in (900, 1500))
    missed = len(today.batches) // 3
    joined_at = today.batches[missed].batch.ts
    stream = today.batches[0].stream
    late = [Gap(stream, missed, "", joined=True), Synced(stream), *today.batches[missed:]]
    path = record(tmp_path / "late", copy.deepcopy(late), key=KEY)
    whole = today.record(tmp_path / "whole")
    assert analysis.report(path).prompts == analysis.report(whole, since=joined_at).prompts
    plan = analysis.plan(path)
    assert (plan.doubts, plan.today.blocks) == ([], 900)
    assert abs(plan.today.hit_tokens - plan.observed_hit_tokens) < 0.01 * plan.prompt_tokens
    # A larger cache would still have held blocks from before the recording, for a while.
    plan = analysis.plan(path, blocks=1500, since=joined_at + 6)
    real = analysis.report(larger.record(tmp_path / "larger"), since=joined_at + 6).prompts
    assert real.hit_tokens - plan.observed_hit_tokens > 0.06 * plan.prompt_tokens
    assert plan.scenarios[0].hit_rate == pytest.approx(real.hit_tokens / real.tokens, abs=0.02)


def test_a_break_after_a_prefix_from_before_the_recording(tmp_path):
    with Engine([full(16)], blocks=600) as engine:
        for number in range(6):
            engine.run([*text(1, 1000), number, *text(2, 500)], name=f"r{number}")
            if not number:
                engine.payloads.clear()
    path = recording(tmp_path / "r", engine, tokens=True)
    (found,) = analysis.report(path).diagnosis.breaks
    assert (found.reason, found.token, found.requests) == ("edited", 1000, 4)
    (overlap,) = analysis.explain(path, "r2").requests[0].overlaps
    assert (overlap.request_id, overlap.tokens) == ("r1", 992)


def test_a_prefix_that_is_computed_again_is_known_from_then_on(tmp_path):
    with Engine([full(16)], blocks=60) as engine:
        engine.run(text(1, 801))
        engine.payloads.clear()
        for number in (1, 2, 1):
            engine.run(text(number, 801))
    plan = analysis.plan(recording(tmp_path / "r", engine), blocks=200)
    assert plan.observed_hit_tokens < plan.scenarios[0].hit_tokens == 1600


@pytest.mark.parametrize("tokens", [False, True])
def test_an_hour_of_a_folder_is_that_hour_of_one_file(tmp_path, monkeypatch, tokens):
    now = [1.8e9]
    for name in ("time", "monotonic"):
        monkeypatch.setattr(time, name, lambda: now[0])
    with Engine([full(16)], blocks=300) as engine:
        for number in range(60):
            now[0] += 200
            engine.run([*text(1, 300), number % 7, *text(2 + number % 3, 400)], name=f"r{number}")
    now[0] = 1.8e9
    everything = updates(engine.payloads)
    file = record(tmp_path / "file", copy.deepcopy(everything), tokens=tokens)
    with FolderWriter(tmp_path / "folder", FolderLimits(), tokens=tokens) as writer:
        for update in everything:
            now[0] = update.batch.ts if isinstance(update, Batch) else now[0]
            writer.write(update)
    assert len(list((tmp_path / "folder").iterdir())) > 10

    def answers(path):
        plan = analysis.plan(path, since="1h")
        assert plan.changes
        explained = analysis.explain(path, "r45", since="1h")
        return msgspec.to_builtins([analysis.report(path, since="1h"), plan, explained])

    assert answers(tmp_path / "folder") == answers(file)


def test_the_functions_give_what_the_commands_print(cli, tmp_path):
    path = serve(chats(2, 10), Settings(2, 200)).record(tmp_path / "r")
    pairs = [
        (analysis.report([path], by="server"), ("report", path, "--by", "server")),
        (analysis.explain(str(path), "r3", top_k=2), ("explain", path, "r3", "--top-k", 2)),
        (analysis.plan(path, blocks=[90, "2k"]), ("plan", path, "--blocks", "90,2k")),
    ]
    for result, words in pairs:
        assert msgspec.json.decode(msgspec.json.encode(result)) == cli.json(*words)
    for options in (dict(by="user"), dict(since="soon")):
        with pytest.raises(analysis.UserError, match="is not"):
            analysis.report(path, **options)
