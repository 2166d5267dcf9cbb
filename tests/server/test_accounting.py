"""One scripted run on two servers with no settings, as each command sees it."""

import contextlib
import json
import re
import signal
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import duckdb
import pytest

from tests.plain.made_up import COMMAND, summary_of
from tests.plain.scraping import eventually, sums
from tests.server.helpers import Process, complete, flags
from tests.server.terminal import Terminal
from vllm_kvevents._recording.reader import RecordingFile
from vllm_kvevents._sandbox.server import SandboxServer
from vllm_kvevents.updates import Batch

BLOCK = 16
MARKUP = "<b>[red]\x1b[2J"
# (server, request id, first token, tokens, blocks by origin or cause). A cache has 32 blocks.
SCRIPT = [
    (0, "first", 0, 65, dict(cold=4)),
    (0, "whole-blocks", 0, 64, dict(reused=3, duplicate=1)),
    (1, "misrouted", 0, 49, dict(other_server=3)),
    (0, "q", 1000, 33, dict(cold=2)),
    (0, "r", 2000, 33, dict(cold=2)),
    (0, "flood-0", 3000, 511, dict(cold=31)),
    (0, "q-again", 1000, 32, dict(loaded=1, other_tier=1)),
    (0, "r-again", 2000, 32, dict(loaded=1, other_tier=1)),
    (1, "s", 4000, 81, dict(cold=5)),
    (1, "flood-1", 5000, 511, dict(cold=31)),
    (1, MARKUP, 4000, 81, dict(evicted=5)),
]
CAUSES = dict(duplicate=1, other_tier=2, other_server=3, evicted=5, cold=75)
ORIGINS = dict(new=86, reused=3, loaded=2)
EXPECTED = {name: (blocks, blocks * BLOCK) for name, blocks in (ORIGINS | CAUSES).items()}


def figures(text):
    rows = re.findall(r"^ *([a-z_]+) +([\d,]+) +([\d,]+) +[\d.]+%", text, re.MULTILINE)
    return {name: tuple(int(n.replace(",", "")) for n in numbers) for name, *numbers in rows}


def assert_is_the_report(text, cold="not seen before"):
    """It has the origins, and each cause's tokens in the user's words."""
    labels = ("cached but not hit", "in another tier", "on another server", "evicted", cold)
    for label, blocks in zip(labels, CAUSES.values(), strict=True):
        assert re.search(rf"^ *{label} +{blocks * BLOCK:,} +[\d.]+%", text, re.MULTILINE)
    assert figures(text) == {name: EXPECTED[name] for name in ORIGINS}


def start_servers(stack):
    offload = {
        "kv_connector": "AnnouncingOffloadConnector",
        "kv_connector_module_path": "tests.server.announcing_offload",
        "kv_role": "kv_both",
    }
    options = dict(blocks=33, replay_endpoint="tcp://*:0")
    env = {"PYTHONPATH": str(Path(__file__).parents[2])}
    servers = [
        stack.enter_context(SandboxServer(flags(connector=connector, **options), env=env))
        for connector in (offload, None)
    ]
    return [server.wait_until_ready() for server in servers]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    file, killed = folder / "run.kvev", folder / "killed.kvev"
    with contextlib.ExitStack() as stack:
        servers = start_servers(stack)
        urls = [server.url for server in servers]
        recorder, victim, exporter = (
            stack.enter_context(Process([*COMMAND, *words, *urls]))
            for words in (
                ("record", "-o", file),
                ("record", "--tokens", "-o", killed),
                ("export", "--port", "0"),
            )
        )
        top = stack.enter_context(Terminal([*COMMAND, "top", *urls]))
        metrics = exporter.expect("serving").split()[-1]
        for process in (recorder, victim, exporter) * 2:
            process.expect("in step")
        eventually(lambda: top.screen().count(" exact "), 2)

        def new_blocks():
            return {
                *(
                    summary_of(*RecordingFile(path)).origins["new"].blocks
                    for path in (file, killed)
                ),
                sums(metrics, "kvevents_blocks_total", "origin")["new"],
                figures(top.screen()).get("new", [0])[0],
            }

        so_far = 0
        for server, name, first, length, blocks in SCRIPT:
            who = dict(request_id=name, vllm_xargs={"kvevents_tag": f"app{server}"})
            complete(servers[server], range(first, first + length), **who)
            so_far += sum(count for what, count in blocks.items() if what in CAUSES)
            eventually(new_blocks, {so_far})  # so that all see the two streams in one order
        recorder.terminate()
        victim.kill()
        assert (recorder.wait(30), victim.wait(30)) == (0, -signal.SIGKILL)
        yield SimpleNamespace(**locals())


def test_report(cli, run):
    assert_is_the_report(cli.text("report", run.file))
    report = cli.json("report", run.file)
    counts = report["origins"] | report["causes"]
    assert {n: (c["blocks"], c["tokens"]) for n, c in counts.items() if c["blocks"]} == EXPECTED
    assert report["incomplete"] == []
    hits = sum(server.counter("vllm:prefix_cache_hits") for server in run.servers)
    assert counts["reused"]["tokens"] == hits


def test_the_hit_rate_is_that_of_the_servers_metrics(cli, run):
    tokens, hits, loads = (
        [round(server.counter(f"vllm:{name}")) for server in run.servers]
        for name in ("prefix_cache_queries", "prefix_cache_hits", "external_prefix_cache_hits")
    )
    figure = f"{sum(hits) + sum(loads):,} of {sum(tokens):,} prompt tokens."
    assert figure in cli.text("report", run.file)
    eventually(lambda: figure in run.top.screen(), True)
    assert sums(run.metrics, "kvevents_prompt_tokens_total", "source") == dict(
        zip(run.urls, tokens, strict=True)
    )
    assert sums(run.metrics, "kvevents_prompt_hit_tokens_total", "source").total() == sum(
        hits + loads
    )
    groups = cli.json("report", run.file, "--by", "tag")["groups"]
    assert {group["key"]: group["tokens"] for group in groups} == {
        "app0": tokens[0],
        "app1": tokens[1],
    }


def test_page_and_parquet(cli, run, tmp_path):
    cli.run("report", run.file, "--html", tmp_path / "page", "--parquet", tmp_path / "table")
    page = (tmp_path / "page").read_text()
    assert_is_the_report(re.sub("<[^>]*>", " ", page.replace("<tr>", "\n")))
    assert r"cmpl-&lt;b&gt;[red]\x1b[2J-0-" in page
    table = duckdb.read_parquet(str(tmp_path / "table")).filter("counted")
    rows = [
        row
        for column in ("origin", "cause")
        for row in table.aggregate(f"{column}, sum(blocks), sum(tokens)").fetchall()
    ]
    assert {name: tuple(numbers) for name, *numbers in rows if name} == EXPECTED


def test_explain(cli, run):
    for server, name, _, _, blocks in SCRIPT:
        (request,) = cli.json("explain", run.file, f"cmpl-{name}")["requests"]
        assert request["source"] == run.urls[server]
        assert {s["cause"] or s["what"]: s["blocks"] for s in request["timeline"]} == blocks
        assert request["hit"]["ended_by"] == list(blocks)[-1]
    assert f"was resident on `{run.urls[0]} rank 0`" in cli.text("explain", run.file, "misrouted")


def test_plan_knows_the_servers_sizes(cli, run):
    plan = cli.json("plan", run.file)
    assert (plan["today"]["servers"], plan["today"]["blocks"]) == (2, 33)
    assert "cache size as the servers give it" in plan["read_as"]
    assert plan["observed_hit_tokens"] == (ORIGINS["reused"] + ORIGINS["loaded"]) * BLOCK


def test_a_late_recorder_merges_and_marks_the_servers_replays(cli, run, tmp_path):
    with Process([*COMMAND, "record", *run.urls, "-o", tmp_path / "late"]) as recorder:
        for _ in run.urls:
            recorder.expect("in step")
    text = cli.text("report", tmp_path / "late", "--since", "all")
    assert_is_the_report(text)
    assert "(100.0%) predate the recording's start" in text
    assert cli.json("report", tmp_path / "late")["origins"]["new"]["tokens"] == 0


def test_tail(cli, run):
    found = Counter()
    for label, blocks in re.findall(r"  ([A-Z/]+) +(\d+) block", cli.text("tail", run.file)):
        found[label] += int(blocks)
    assert (found["NEW"], found["PROMOTED/LOADED"]) == (ORIGINS["new"], ORIGINS["loaded"])
    lines = cli.text("tail", run.file, "--json", "--request", "whole-blocks").splitlines()
    store, end = (each for each in map(json.loads, lines) if "seq" in each)
    assert (store["admission"]["hit_tokens"], end["ending"]["output_tokens"]) == (48, 1)


def test_top(cli, run):
    eventually(lambda: figures(run.top.screen()), EXPECTED)
    eventually(lambda: r"cmpl-<b>[red]\x1b[2J-0-" in run.top.screen(), True)
    assert figures(cli.text("top", run.file)) == EXPECTED


def test_export(run):
    for unit, size in (("blocks", 1), ("tokens", BLOCK)):
        for name, label, expected in ((unit, "origin", ORIGINS), (f"new_{unit}", "cause", CAUSES)):
            found = sums(run.metrics, f"kvevents_{name}_total", label)
            assert found == {key: blocks * size for key, blocks in expected.items()}
    recomputed = sum(CAUSES.values()) - CAUSES["cold"]
    repeated = sums(run.metrics, "kvevents_app_repeated_tokens_total", "tag")
    assert repeated.total() == pytest.approx(recomputed * BLOCK, abs=2 * BLOCK)


def test_a_killed_recorder_loses_nothing(cli, run):
    text = cli.text("report", run.killed)
    assert_is_the_report(text, cold="new content")  # it has tokens
    assert "no end mark" in text


def test_only_the_recording_that_asked_has_tokens(run):
    def first_tokens(path):
        return (
            next(u for u in RecordingFile(path) if isinstance(u, Batch)).batch.events[0].token_ids
        )

    assert (first_tokens(run.file), first_tokens(run.killed)) == ([], list(range(64)))


def test_last_of_all_a_dead_server_shows_as_stale_and_top_gives_the_screen_back(run):
    run.servers[1].stop(signal.SIGKILL)
    eventually(lambda: sums(run.metrics, "kvevents_source_up", "source"), {run.urls[0]: 1})
    eventually(lambda: bool(re.search(r"rank 0 +stale ", run.top.screen())), True)
    run.top.terminate()
    eventually(lambda: run.top.screen() and run.top.poll(), 0)
    run.top.screen()
    assert b"\x1b[?1049l" in run.top.output[-40:]
