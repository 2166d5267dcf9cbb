"""The diagnosis of agent sessions in real text. `benchmarks.diagnosis_corpus` prints its table."""

import os

import pytest

from tests.accounting.corpus.score import score
from tests.accounting.corpus.sessions import FAULTY, HEALTHY


@pytest.fixture(scope="module")
def result():
    return score(int(os.environ.get("KVEVENTS_SEED", "0")), sessions=4)


def test_faulty_requests_get_their_cause_and_place(result):
    assert result.total("right") >= 0.95 * result.total("faulty") > 500, result.wrong


def test_healthy_requests_get_none(result):
    assert sum(result.counts[app]["healthy"] for app in HEALTHY) > 300
    assert result.total("blamed") <= 0.01 * result.total("healthy"), result.wrong


@pytest.mark.parametrize("app", FAULTY)
def test_the_lost_tokens_are_what_fixing_gains(result, app):
    counts = result.counts[app]
    assert counts["lost"] == pytest.approx(counts["gain"], rel=0.1)
    assert counts["right"] >= 0.8 * counts["faulty"] > 0


def test_a_fault_is_one_break_across_sessions(result):
    expected = dict.fromkeys(FAULTY, 1) | {"a clock and a trace id": 2}
    del expected["a summary that is rewritten each turn"]  # some of its sentences recur
    assert {app: len(result.breaks[app]) for app in expected} == expected
