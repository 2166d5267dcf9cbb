"""The diagnosis and the hit rate, on the streams of vLLM's real scheduler."""

import os
from collections import Counter

import pytest

from tests import internals
from tests.accounting.published import updates
from tests.accounting.seeded_changes import play
from tests.harness.engine import Engine
from tests.harness.groups import full
from tests.plain.made_up import record

CHANGES = 1000
SEED = int(os.environ.get("KVEVENTS_SEED", "0"))


@pytest.fixture(scope="module")
def fleet():
    return play(CHANGES, SEED)


def test_seeded_changes_get_their_reason_request_and_token(fleet):
    found = dict.fromkeys(fleet.expected)
    for name, (divergence, _) in internals.diagnose_each(fleet.updates).items():
        found[name] = divergence.reason, divergence.request_id, divergence.token
    wrong = {
        name: (each, found[name]) for name, each in fleet.expected.items() if found[name] != each
    }
    missed = [pair for pair in wrong.values() if pair[0] is not None]
    ordinary = len(found) - CHANGES
    blamed = len(wrong) - len(missed)
    print(
        f"{CHANGES - len(missed)} of {CHANGES} right, {blamed} of {ordinary} ordinary ones blamed"
    )
    assert len(missed) <= CHANGES / 100, missed
    assert blamed <= ordinary / 100, wrong


def test_the_report_accounts_for_every_cold_token_and_warns_of_other_hashes(fleet, cli, tmp_path):
    report = cli.json("report", record(tmp_path / "r", fleet.updates, tokens=True))
    cold = report["diagnosis"]["cold"]
    assert sum(cold.values()) == report["causes"]["cold"]["tokens"]
    never_cold = {"unexplained", "skipped_cache", "not_retained"}
    assert {kind for kind, tokens in cold.items() if not tokens} <= never_cold
    changes = Counter(each.reason for each in fleet.expected.values() if each)
    ranked = {place["reason"]: place["requests"] for place in report["diagnosis"]["breaks"]}
    assert ranked["salt"] == changes["salt"]
    assert any("hash differently" in note for note in report["notes"])


def test_the_hit_rate_leaves_out_what_preempted_requests_find_of_their_own(cli, tmp_path):
    with Engine([full(4)], blocks=40, max_len=128) as engine:
        for first in range(1000, 9000, 1000):
            engine.add(range(first, first + 33), outputs=40)
        engine.drain()
    path = record(tmp_path / "r", updates(engine.payloads))
    report = cli.json("report", path)
    prompts = report["prompts"]
    assert (prompts["tokens"], prompts["hit_tokens"]) == (8 * 33, 0)
    assert prompts["readmitted_hit_tokens"] == report["origins"]["reused"]["tokens"] > 0
    text = cli.text("report", path)
    assert "Hit rate: 0.0%, 0 of 264 prompt tokens." in text
    assert f"Preempted requests came back {prompts['readmissions']} times" in text
