"""`plan` on traces and on made-up recordings. tests/accounting holds it against vLLM."""

import itertools
import json
import random
import re
import time
from collections import OrderedDict
from importlib import metadata

import pytest

from tests import internals
from tests.plain.made_up import (
    HOSTILE,
    A,
    B,
    admission_of,
    batch,
    ended,
    new,
    record,
    removed,
    served,
    with_capacity,
)
from tests.plain.traces import rewriting_sessions
from vllm_kvevents._recording.records import Capacity
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents.schema import AllBlocksCleared, BlockRemoved
from vllm_kvevents.updates import Gap, Restarted, Snapshot, StreamId, Synced

SIZE = 4


@pytest.fixture
def trace(tmp_path):
    def write(prompts, tail=1, **fields):
        rows = (
            dict(block_size=SIZE, input_length=SIZE * len(ids) + tail, hash_ids=ids, **fields)
            for ids in prompts
        )
        (tmp_path / "t").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / "t"

    return write


def random_prompts(seed, count=300):
    pick = random.Random(seed)
    prompts = [[1]]
    for _ in range(count):
        earlier = pick.choice(prompts[-40:])
        kept = pick.choice((earlier, earlier[: pick.randint(0, len(earlier))]))
        prompts.append((kept + pick.choices(range(4), k=pick.randint(1, 4)))[:20])
    return prompts


def hits_block_by_block(prompts, servers, blocks, tier_blocks):
    """Round-robin over plain LRU caches. vLLM keeps back a null block and a partial one."""
    caches = [(OrderedDict(), OrderedDict()) for _ in range(servers)]
    hits = 0
    for number, ids in enumerate(prompts):
        prefixes = [tuple(ids[:end]) for end in range(1, len(ids) + 1)]
        gpu, tier = caches[number % servers]
        hits += sum(prefix in gpu or prefix in tier for prefix in prefixes)
        for cache, room in ((gpu, blocks - 2), (tier, tier_blocks)):
            for prefix in reversed(prefixes):
                cache[prefix] = None
                cache.move_to_end(prefix)
            while len(cache) > room:
                cache.popitem(last=False)
    return hits * SIZE


def hits(plan):
    return [scenario["hit_tokens"] for scenario in plan["scenarios"]]


@pytest.mark.parametrize("seed", range(3))
def test_every_scenario_matches_a_plain_lru(cli, trace, seed):
    prompts = random_prompts(seed)
    lists = ("--servers", "1,3", "--blocks", "23,40,90", "--offload-blocks", "0,30,120")
    plan = cli.json("plan", trace(prompts), *lists)
    asked = [(n, size, tier) for n in (1, 3) for size in (23, 40, 90) for tier in (0, 30, 120)]
    assert [(s["servers"], s["blocks"], s["offload_blocks"]) for s in plan["scenarios"]] == asked
    assert hits(plan) == [hits_block_by_block(prompts, *each) for each in asked]
    assert plan["ceiling_hit_tokens"] == hits_block_by_block(prompts, 1, 10**6, 0)


def test_distances_stay_right_over_many_requests(cli, trace):
    pick = random.Random(0)
    prompts = [[pick.randrange(4000)] for _ in range(9000)]
    plan = cli.json("plan", trace(prompts), "--blocks", "100,3000")
    assert hits(plan) == [hits_block_by_block(prompts, 1, size, 0) for size in (100, 3000)]


@pytest.mark.parametrize("seed", range(4))
def test_turns_that_rewrite_their_last_blocks_match_a_plain_lru(cli, trace, seed):
    prompts = rewriting_sessions(seed)
    plan = cli.json("plan", trace(prompts), "--servers", "1,2", "--blocks", "150,220")
    sizes = itertools.product((1, 2), (150, 220))
    assert hits(plan) == [hits_block_by_block(prompts, *each, 0) for each in sizes]


@pytest.mark.parametrize("blocks", [23, 60, 100, 400])
@pytest.mark.parametrize("prompts", [random_prompts(5, 120), [[1, 2, 3], [4], [1, 2, 3]] * 5])
def test_no_two_labels_of_a_chart_overlap(cli, trace, tmp_path, prompts, blocks):
    cli.text("plan", trace(prompts), "--blocks", blocks, "--html", tmp_path / "page")
    label = r'x="([\d.]+)" y="([\d.]+)" text-anchor="start">((?:ceiling|knee|never|no |\d+ b)[^<]*)'
    charts = [re.findall(label, each) for each in (tmp_path / "page").read_text().split("<svg")]
    assert any("knee" in words for chart in charts for _, _, words in chart)
    for chart in charts:
        boxes = sorted((float(x), float(y), 6 * len(words)) for x, y, words in chart)
        for (x, y, width), (next_x, next_y, _) in itertools.combinations(boxes, 2):
            assert x + width < next_x or abs(y - next_y) >= 12


def test_what_needs_vllm_says_how_to_get_it(cli, trace, monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", missing)
    for option in ("--layout=mamba", "--try=--max-num-seqs 4"):
        assert "pip install vllm" in cli.error("plan", trace([[1]]), option)
    assert cli.json("plan", trace([[1]] * 2), "--layout=full")["ceiling_hit_tokens"] == SIZE


def test_the_curves_and_their_knees_match_a_plain_lru(cli, trace, tmp_path):
    prompts = random_prompts(5, 120)
    plan = cli.json("plan", trace(prompts), "--blocks", 24, "--html", tmp_path / "page")
    oracles = {
        "blocks": lambda size: hits_block_by_block(prompts, 1, size, 0),
        "offload_blocks": lambda size: hits_block_by_block(prompts, 1, 24, size),
    }
    assert [curve["varies"] for curve in plan["curves"]] == list(oracles)
    for curve, oracle in zip(plan["curves"], oracles.values(), strict=True):
        assert all(point["hit_tokens"] == oracle(point["blocks"]) for point in curve["points"][::4])
        low, knee = curve["points"][0]["hit_tokens"], curve["knee"]["blocks"]
        assert oracle(knee - 1) < low + 0.9 * (plan["ceiling_hit_tokens"] - low) <= oracle(knee)


def test_a_prompts_last_token_is_always_computed(cli, trace):
    assert cli.json("plan", trace([[1, 2]] * 2, tail=1))["ceiling_hit_tokens"] == 8
    assert cli.json("plan", trace([[1, 2]] * 2, tail=0))["ceiling_hit_tokens"] == 4
    tiered = cli.json("plan", trace([[1, 2]] * 2, tail=0), "--offload-blocks", 9)
    assert hits(tiered) == [8] == [tiered["ceiling_hit_tokens"]]


def test_replies_take_room(cli, trace):
    prompts = [[1, 2], [3], [1, 2]]
    assert hits(cli.json("plan", trace(prompts, output_length=13), "--blocks", 9)) == [8]
    assert hits(cli.json("plan", trace(prompts, output_length=25), "--blocks", 9)) == [0]


def test_cache_aware_routing_follows_prefixes_within_its_load_bound(cli, trace):
    chats = [[chat] * turn for turn in range(1, 11) for chat in range(9)]
    plan = cli.json("plan", trace(chats), "--servers", 3, "--routing", "cache-aware")
    assert hits(plan) == [plan["ceiling_hit_tokens"]]
    (hot,) = cli.json("plan", trace([[1, 2]] * 400), "--servers", 8, "--routing", "cache-aware")[
        "scenarios"
    ]
    assert 1 <= hot["imbalance"] <= 1.25
    assert "Real routers can fall short" in cli.text(
        "plan", trace(chats), "--servers", 3, "--routing", "cache-aware"
    )


def test_sizes_in_tokens_and_bytes(cli, trace):
    path = trace([[1]])
    sizes = "10, 2k,400 tokens,1Mtok,1GiB,0.5 GB,unlimited"
    plan = cli.json("plan", path, "--blocks", sizes, "--bytes-per-token", "128KiB")
    assert [s["blocks"] for s in plan["scenarios"]] == [10, 2000, 100, 250_000, 2048, 953, None]
    assert "--bytes-per-token" in cli.error("plan", path, "--blocks", "1GiB")
    assert "not 1,200" in cli.error("plan", path, "--blocks", "1,200")


@pytest.mark.parametrize(
    "words", ["--blocks 4,000", "--blocks 1.5", "--blocks 4G", "--servers 0", "--routing best"]
)
def test_bad_lists_are_refused(cli, capsys, trace, words):
    with pytest.raises(SystemExit):
        cli.run("plan", trace([[1]]), *words.split())
    assert " is not " in capsys.readouterr().err


def test_questions_that_have_no_answer(cli, trace, tmp_path, monkeypatch):
    path = trace([[1, 2, 3], [4]])
    assert "a trace names none" in cli.error("plan", path, "--servers", 2, "--routing", "recorded")
    many = ",".join(map(str, range(2, 20)))
    assert "324 scenarios" in cli.error("plan", path, "--servers", many, "--blocks", many)
    assert "is an input" in cli.error("plan", path, "--html", path)
    assert "Give one kind" in cli.error("plan", path, record(tmp_path / "r", []))
    assert "holds no requests" in cli.error("plan", tmp_path / "r")
    assert "has over 100,000,000 blocks" in cli.error("plan", trace([[1]], tail=1 << 50))
    path = trace([[1, 2, 3], [4]])
    internals.set_limit(monkeypatch, "distinct blocks of a plan", 3)
    assert "over 3 distinct blocks" in cli.error("plan", path)
    internals.set_limit(monkeypatch, "requests of a plan", 0)
    assert "over 0 requests" in cli.error("plan", path)


@pytest.mark.parametrize("prompts", [[[]], [[1]], [[1], [1]], [[-1, 1 << 70], [-1, 1 << 70]]])
def test_the_smallest_inputs_get_a_page(cli, trace, tmp_path, prompts):
    for lists in ((), ("--servers", 2, "--blocks", 2, "--offload-blocks", 2)):
        assert "Ceiling" in cli.text("plan", trace(prompts), *lists, "--html", tmp_path / "page")
        assert "<polyline" in (tmp_path / "page").read_text()


def test_it_says_when_a_cache_is_never_full_or_too_small(cli, trace):
    plan = cli.json("plan", trace([[1, 2, 3], [4, 5, 6]]), "--blocks", "2,8,9")
    assert [scenario["filled"] for scenario in plan["scenarios"]] == [True, True, False]
    assert "too short to fill" in plan["warnings"][0]
    assert "a cache of 2 blocks cannot always hold" in plan["warnings"][1]


# Recordings


MISROUTED = [
    Synced(A),
    Synced(B),
    served(1, 2, 3, request="a1", at=0),
    served(11, 12, 13, request="b1", on=B, at=600),
    served(1, 2, 3, 4, 5, request="a2", on=B, at=1200),
    served(11, 12, 13, 14, 15, request="b2", at=1500),
    served(4, 5, 6, 7, hit=[1, 2, 3], request="a3", at=1800),
]


def test_changes_are_ranked_in_plain_words(cli, tmp_path):
    path = with_capacity(tmp_path / "r", MISROUTED, memory=100 << 30)
    text = cli.text("plan", path, "--html", tmp_path / "page")
    assert "Today: 2 servers of 100 blocks (400 tokens, 100 GiB)." in text
    assert "13.0% observed, 13.0% predicted" in text
    assert "Ceiling: 47.8%" in text
    assert "1. cache-aware routing: 13.0% to 47.8%, 64 fewer tokens computed an hour" in text
    page = (tmp_path / "page").read_text()
    assert "and twice" not in text  # no pair does better
    assert page.count("<polyline") == 3
    assert re.findall(r">(today[^<]*%)<", page) == ["today: 13.0%", "today, no tier: 13.0%"]
    assert cli.json("plan", path, "--blocks", "50GiB")["scenarios"][0]["blocks"] == 50
    assert "has 2" in cli.error("plan", path, "--servers", 3, "--routing", "recorded")


def test_a_replay_that_misses_the_observed_rate_ranks_nothing(cli, tmp_path):
    path = with_capacity(tmp_path / "r", MISROUTED, blocks=7)  # but it hit as a larger one would
    plan = cli.json("plan", path, "--html", tmp_path / "page")
    assert (plan["changes"], plan["curves"], plan["scenarios"]) == ([], [], [plan["today"]])
    assert "13.0 points from what was observed" in plan["doubts"][0]
    assert "nothing is ranked" in cli.text("plan", path, "--blocks", 50)
    assert "nothing is ranked" in (tmp_path / "page").read_text()


def test_replies_are_no_part_of_the_prompt_but_can_be_hit(cli, tmp_path):
    after_a_preemption = admission_of([1, 2, 3, 4, 5], 3, prompt_tokens=21, readmitted=True)
    updates = [
        Synced(A),
        batch(new(1, 2, request="one", admission=admission_of([1, 2, 3, 4]))),
        batch(new(3, 4, parent=2, request="one")),  # the rest of its prefill
        batch(new(5, parent=4, request="one")),
        batch(new(4, 5, parent=3, request="one", admission=after_a_preemption)),
        batch(new(6, parent=5, request="one"), ended("one", 16, 9)),
        served(7, hit=[1, 2, 3, 4, 5, 6], request="two"),
    ]
    plan = cli.json("plan", record(tmp_path / "r", updates))
    assert (plan["requests"], plan["prompt_tokens"]) == (2, 11 * SIZE)
    assert plan["observed_hit_tokens"] == plan["today"]["hit_tokens"] == 6 * SIZE
    assert plan["today"]["blocks"] is None
    assert "size is unknown" in plan["warnings"][0]


def test_an_admission_gives_the_prompts_length(cli, tmp_path):
    too_short = admission_of([], prompt_tokens=3)
    skipping = admission_of([1, 2], prompt_tokens=10, reads_cache=False)
    updates = [
        Synced(A),
        batch(BlockRemoved([], request_id="short", admission=too_short), ended("short", 3)),
        served(1, 2, tail=3, request="long"),
        served(hit=[1, 2], tail=2, request="again"),
        batch(new(1, 2, request="logprobs", admission=skipping), ended("logprobs", 10)),
    ]
    plan = cli.json("plan", record(tmp_path / "r", updates))
    assert (plan["prompt_tokens"], plan["observed_hit_tokens"]) == (3 + 11 + 10, 8)
    assert plan["today"]["hit_tokens"] == plan["ceiling_hit_tokens"] == 8


def test_a_prompt_of_whole_blocks_never_hits_its_last(cli, tmp_path):
    updates = [Synced(A), Synced(B), served(1, 2, request="1"), served(2, hit=[1], request="2")]
    plan = cli.json("plan", record(tmp_path / "r", [*updates, served(1, 2, request="3", on=B)]))
    assert (plan["today"]["hit_tokens"], plan["ceiling_hit_tokens"]) == (SIZE, 2 * SIZE)


@pytest.mark.parametrize("reset", [batch(AllBlocksCleared()), Restarted(A)])
def test_resets_empty_the_simulated_cache_too(cli, tmp_path, reset):
    updates = [Synced(A), served(1, 2, request="1"), reset, served(1, 2, 3, request="2")]
    plan = cli.json("plan", record(tmp_path / "r", updates))
    assert (plan["today"]["hit_tokens"], plan["ceiling_hit_tokens"]) == (0, 2 * SIZE)


def test_a_reset_of_every_engine_reaches_added_servers_and_tiers(cli, tmp_path):
    def turns(name):
        return [served(n, 10 + n, request=f"{name}{n}", on=(A, B)[n % 2]) for n in range(4)]

    def hits_on_four(*streams):
        resets = [batch(AllBlocksCleared(), on=each) for each in streams]
        updates = [Synced(A), Synced(B), *turns("a"), *resets, *turns("b")]
        path = with_capacity(tmp_path / str(len(streams)), updates)
        return hits(cli.json("plan", path, "--servers", 4, "--offload-blocks", 50))

    assert [hits_on_four(), hits_on_four(A), hits_on_four(A, B)] == [[32], [24], [0]]


def test_the_requests_of_one_call_stay_on_one_server(cli, tmp_path):
    def hits_on_four(*names):
        first, *rest = names
        updates = [served(1, 2, 3, request=first)]
        updates += [served(10 + n, hit=[1, 2, 3], request=name) for n, name in enumerate(rest)]
        path = with_capacity(tmp_path / first, [Synced(A), *updates])
        return hits(cli.json("plan", path, "--servers", 4, "--routing", "round-robin,cache-aware"))

    assert hits_on_four("0_cmpl-a-0", "1_cmpl-a-0", "0_cmpl-a-1") == [24, 24]
    assert hits_on_four("chat-0000000a", "chat-0000000b", "chat-0000000c")[0] == 0  # an id reused


def test_requests_are_routed_among_the_servers_that_were_there(cli, tmp_path):
    old, new_pods = (A, B), (StreamId("c"), StreamId("d"))
    updates = list(map(Synced, (*old, *new_pods)))
    for pods in (old, new_pods):
        for number in range(4):
            name = f"{pods[0].source}{number}"
            hit, computed = ([1, 2], [number + 3]) if number >= 2 else ([], [1, 2, number + 3])
            updates.append(served(*computed, hit=hit, request=name, on=pods[number % 2]))
        updates += [Gap(pod, None, "it left", left=True) for pod in pods if pods is old]
    path = record(tmp_path / "r", updates)
    plan = cli.json("plan", path, "--routing", "round-robin")
    assert (plan["today"]["servers"], plan["observed_hit_tokens"]) == (2, 8 * SIZE)
    assert hits(plan) == [8 * SIZE]
    assert hits(cli.json("plan", path, "--servers", "1,4")) == [12 * SIZE, 0]
    assert "4 servers in all" in cli.text("plan", path)


def test_a_tier_with_unknown_rules_is_not_tried_in_other_sizes(cli, tmp_path):
    with RecordingWriter(tmp_path / "r") as writer:
        writer.write_capacity(A.source, 0, Capacity(100, SIZE, 0, 50))
        for update in (Synced(A), served(1, 2, request="1"), served(3, hit=[1, 2], request="2")):
            writer.write(update)
    plan = cli.json("plan", tmp_path / "r")
    assert {each["offload_blocks"] for each in plan["scenarios"]} == {0, 50}
    assert [curve["varies"] for curve in plan["curves"]] == ["blocks"]
    (doubt,) = cli.json("plan", tmp_path / "r", "--offload-blocks", 500)["doubts"]
    assert "rules are not known" in doubt


def test_what_predates_the_start_only_warms_the_cache(cli, tmp_path):
    past = [
        served(1, 2, request="old", at=100),
        served(5, 6, hit=[1], request="older", at=101),
        Synced(A),
    ]
    path = record(tmp_path / "r", [*past, served(3, hit=[1, 2], request="new", at=time.time() + 9)])
    plan = cli.json("plan", path)
    assert (plan["requests"], plan["warm_up_requests"]) == (1, 2)
    assert (plan["prompt_tokens"], plan["today"]["hit_tokens"]) == (3 * SIZE, 2 * SIZE)
    assert cli.json("plan", path, "--since", 101)["requests"] == 2
    only_past = record(tmp_path / "past", past)
    assert "--since all" in cli.error("plan", only_past)


@pytest.mark.parametrize(
    "start", [Gap(A, 5, "joined late"), Snapshot(A, 4, [batch(new(1, 2), new(8, parent=2)).batch])]
)
def test_a_recording_that_joins_late_starts_warm_and_says_so(cli, tmp_path, start):
    under_way = batch(new(9, parent=8, request="under way"))
    updates = [
        start,
        Synced(A),
        under_way,
        served(3, hit=[1, 2], request="1"),
        served(4, 5, request="2"),
    ]
    plan = cli.json("plan", with_capacity(tmp_path / "r", updates))
    assert plan["requests"] == 2
    assert plan["observed_hit_tokens"] == plan["today"]["hit_tokens"] == 2 * SIZE
    warnings = " ".join(plan["warnings"])
    assert plan["began_warm"]
    assert "batches" in warnings
    assert "reuse reports" not in warnings


def test_servers_with_different_block_sizes_are_refused(cli, tmp_path):
    updates = [Synced(A), Synced(B), served(1), served(2, size=8, on=B)]
    assert "blocks of 4 and 8 tokens" in cli.error("plan", record(tmp_path / "r", updates))


def test_text_from_a_recording_stays_text(cli, tmp_path):
    stream = StreamId(HOSTILE)
    updates = [
        Gap(stream, 1, HOSTILE),
        Synced(stream),
        served(1, on=stream),
        batch(removed(1), on=stream),
    ]
    path = record(tmp_path / "<img src=x>", updates)
    assert "\x1b" not in cli.text("plan", path, "--html", tmp_path / "page")
    page = (tmp_path / "page").read_text()
    assert "&lt;img" in page
    assert "<img" not in page
