"""Replays with `--prefix-match-unit`, against vLLM's scheduler serving the real tokens."""

import pytest

from tests.accounting.fleet import Settings, serve
from tests.accounting.tail_traffic import as_calls, rounds, single_questions
from vllm_kvevents import analysis
from vllm_kvevents._recording.keys import HashKey

SMALL_TIER = Settings(1, 24, 40, model="mamba of 256, unit 64")
EVEN_CHATS = rounds(system=280, message=(150, 150))
UNEVEN_CHATS = rounds(system=280, message=(70, 200))


@pytest.mark.parametrize(
    ("prompts", "tokens"),
    [
        (EVEN_CHATS, False),
        (UNEVEN_CHATS, False),
        (UNEVEN_CHATS, True),
        (rounds(system=20, message=(50, 50)), False),
        (rounds(system=280, message=(90, 200), reminder=80), False),
        (single_questions(prefixes=12, prefix=(300, 900), question=(20, 200)), True),
    ],
    ids=["even chats", "uneven chats", "with tokens", "no full block", "reminders", "documents"],
)
def test_a_larger_tier_is_replayed(tmp_path, prompts, tokens):
    calls = as_calls(prompts)
    today, larger = (serve(calls, SMALL_TIER._replace(offload_blocks=size)) for size in (40, 600))
    plan = analysis.plan(today.record(tmp_path / "r", tokens=tokens), offload_blocks=600)
    point = today.prompt_tokens / 100
    assert larger.hit_tokens - today.hit_tokens > 5 * point
    assert plan.doubts == []
    assert plan.scenarios[0].hit_tokens == pytest.approx(larger.hit_tokens, abs=1.5 * point)


def test_a_match_unit_also_moves_the_checkpoints_of_a_kernel(tmp_path):
    calls = as_calls(rounds(system=0, message=(280, 420), sessions=12))
    today, finer = (
        serve(calls, Settings(1, 140, model=model)) for model in ("qwen3.5", "qwen3.5, unit 64")
    )
    path = today.record(tmp_path / "r", tokens=True)
    (scenario,) = analysis.plan(path, try_flags="--prefix-match-unit 64").scenarios
    assert scenario.hit_tokens == pytest.approx(finer.hit_tokens, abs=0.015 * today.prompt_tokens)


@pytest.mark.parametrize(
    ("system", "message"),
    [(20, (20, 45)), (100, (30, 250))],
    ids=["no full block", "across blocks"],
)
def test_a_match_unit_is_replayed_after_a_late_join_and_without_tokens(tmp_path, system, message):
    """Waves of chats follow each other, and the recording begins in the middle of the first."""
    chats = rounds(system=system, message=message, sessions=64)
    openings = list(dict.fromkeys(prompt[system] for prompt in chats))
    calls = as_calls(sorted(chats, key=lambda prompt: openings.index(prompt[system]) // 8))
    today, finer = (
        serve(calls, Settings(1, 2000, model=model)).from_step(calls[16].step)
        for model in ("qwen3.5", "qwen3.5, unit 64")
    )
    answer = analysis.check(today.record(tmp_path / "r", key=HashKey("a secret of some length")))
    (action,) = (each for each in answer.actions if each.what.endswith("--prefix-match-unit 64"))
    assert action.at_least
    assert action.hit_tokens == pytest.approx(finer.hit_tokens, abs=0.015 * today.prompt_tokens)
