"""The accounting on the streams of vLLM's real scheduler."""

from collections import Counter

import pytest

from tests.accounting.published import updates
from tests.harness.connectors import Load, connector, scripted
from tests.harness.engine import Engine
from tests.harness.groups import full, mamba, sliding
from tests.harness.laws import Twins
from tests.harness.scenarios import SCENARIOS
from tests.harness.spans import span
from tests.harness.workload import Workload
from tests.plain.made_up import nonzero, record, report_with_rows, summary_of
from vllm_kvevents.schema import AllBlocksCleared, BlockRemoved, BlockStored

ALL = {"report_reuse": "all"}


def causes_block_by_block(events):
    copies, gone, found = Counter(), set(), Counter()
    media = {event.medium for event in events if isinstance(event, BlockStored)}
    for event in events:
        if isinstance(event, AllBlocksCleared):
            gone.update(key for key in copies if key[0] == "GPU")
            copies = Counter({key: count for key, count in copies.items() if key[0] != "GPU"})
            continue
        for key in ((event.medium, event.group_idx, each) for each in event.block_hashes):
            if isinstance(event, BlockRemoved):
                copies[key] = max(0, copies[key] - 1)
                gone.add(key)
                continue
            if event.origin == "NEW":
                elsewhere = any(copies.get((medium, *key[1:])) for medium in media)
                applies = dict(duplicate=copies.get(key), other_tier=elsewhere, evicted=key in gone)
                found[*key[:2], next((c for c in applies if applies[c]), "cold")] += 1
            copies[key] += event.origin != "REUSED"
    return found


@pytest.mark.parametrize("name", SCENARIOS)
def test_random_traffic(name):
    groups, _, traffic, options = SCENARIOS[name]
    options = {"blocks": 32, "seqs": 4, "max_len": 128, **options}
    with (
        Engine(groups, settings=ALL, **options) as ours,
        Engine(groups, stock=True, **options) as stock,
    ):
        payloads, receive = [], ours.receive
        ours.receive = lambda: payloads.extend(taken := receive()) or taken
        failing, add = set(), ours.add

        def add_and_note_failures(tokens, **options):
            request = add(tokens, **options)
            if any(load.fails_at is not None for load in options.get("loads", ())):
                failing.add(request.request_id)  # it may be admitted twice
            return request

        ours.add = add_and_note_failures
        twins = Twins(ours, stock, report_all=True)
        Workload(twins, 0, **{**traffic, "resumable": False}).run(steps=300)

    stream = updates(payloads)
    summary, rows = report_with_rows(*stream)
    events = [event for update in stream[1:] for event in update.batch.events]
    assert summary.incomplete == []
    tiers = summary.streams[0].tiers
    assert causes_block_by_block(events) == {
        (tier.medium, tier.group, cause): blocks
        for tier in tiers
        for cause, blocks in nonzero(tier.causes).items()
    }

    # A request that ran once is charged exactly the tokens that its counted group stored.
    (lead,) = [(tier.medium, tier.group) for tier in tiers if tier.counted]
    covered, charged = {}, Counter()
    admitted = [event for event in events if getattr(event, "admission", None)]
    hits = {e.request_id: e.admission.hit_tokens - e.admission.loaded_tokens for e in admitted}
    for event in events:
        if isinstance(event, BlockStored) and (event.medium, event.group_idx) == lead:
            start, end = span(ours, twins.requests[event.request_id], event)
            covered.setdefault(event.request_id, set()).update(range(start, end))
    for request, hit in hits.items():  # a window's reuse report names only a part of it
        covered.setdefault(request, set()).update(range(hit))
    for row in rows:
        charged[row.request_id] += row.tokens * row.counted
    once = [
        request
        for request in covered.keys() - failing
        if not twins.requests[request].num_preemptions
    ]
    assert len(once) > 10
    assert {r: charged[r] for r in once} == {r: len(covered[r]) for r in once}


@pytest.mark.parametrize(
    "groups",
    [[full(4)], [sliding(4, 8), full(4)], [full(4), mamba(4)], [full(8), full(4), sliding(4, 8)]],
    ids=["plain", "sliding first", "mamba", "mixed sizes"],
)
def test_a_hybrid_model_has_the_totals_of_a_plain_one(groups):
    with Engine(groups, settings=ALL) as engine:
        engine.run(range(17))
        engine.run(range(33))
    totals = nonzero(summary_of(*updates(engine.payloads)).origins, "tokens")
    assert totals == {"new": 32, "reused": 16}


def test_a_growing_entry_adds_only_its_growth():
    with Engine([full(4), mamba(4)], hash_size=2) as engine:
        engine.run(range(7), outputs=2)
    totals = nonzero(summary_of(*updates(engine.payloads)).origins, "tokens")
    assert totals == {"new": 6, "in_place": 2}


# Only the first loads the block that holds a prompt's last token.
@pytest.mark.parametrize(
    ("name", "loaded"), [("OffloadingConnector", 4), ("SimpleCPUOffloadConnector", 3)]
)
def test_an_offload_tier_is_seen_but_not_counted(name, loaded):
    roomy = connector(name, cpu_bytes_to_use=1 << 20)
    with Engine([full(4)], connector=roomy, blocks=8, settings=ALL) as engine:
        for prompt in (range(17), range(100, 127), range(16)):
            engine.run(prompt, outputs=2)
            engine.step()
    summary = summary_of(*updates(engine.payloads))
    assert summary.causes["other_tier"].blocks == 4 - loaded
    assert summary.origins["loaded"].blocks == loaded
    assert summary.streams[0].tiers[0].origins["unlabelled"].blocks >= 10
    assert summary.origins["unlabelled"].blocks == 0


@pytest.mark.parametrize("settings", [ALL, None], ids=["reuse reported", "not reported"])
def test_explain_follows_a_request_through_a_hit_and_a_load(cli, tmp_path, settings):
    with Engine([full(4)], connector=scripted(), settings=settings) as engine:
        engine.run(range(5), name="earlier")
        engine.run(range(17), name="cmpl-" + "é" * 99 + "-0-0123abcd", loads=[Load(12, steps=1)])
    found = cli.json("explain", record(tmp_path / "r", updates(engine.payloads)), "é" * 99)
    (request,) = found["requests"]
    steps = request["timeline"]
    assert [(s["what"], s["tokens"]) for s in steps] == [
        ("reused", 4),
        ("loaded", 8),
        ("computed", 4),
    ]
    assert steps[1]["load_seconds"] > 0
    assert request["hit"]["tokens"] == 12
    assert request["overlaps"][0]["request_id"] == "earlier"


def test_explain_shows_the_work_after_a_preemption(cli, tmp_path):
    with Engine([full(4)], blocks=9, settings=ALL) as engine:
        engine.add(range(9), outputs=16)
        victim = engine.add(range(100, 109), outputs=12, name="victim")
        engine.drain()
    assert victim.num_preemptions == 1
    found = cli.json("explain", record(tmp_path / "r", updates(engine.payloads)), "victim")
    steps = [(s["what"], s["blocks"], s["own_blocks"]) for s in found["requests"][0]["timeline"]]
    assert steps == [
        ("computed", 4, False),
        ("reused", 2, True),
        ("recomputed", 2, True),
        ("computed", 1, False),
    ]
