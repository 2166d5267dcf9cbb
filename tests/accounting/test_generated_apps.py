"""Generated apps on warm servers of vLLM's scheduler. `benchmarks.generated_apps` has many more."""

import pytest

from benchmarks.generated_apps import record
from tests.plain.generated_apps import App
from vllm_kvevents import analysis


def prompt_gains(app, path):
    """In points: the real gain of the best order, and that of each line about the prompts."""
    real = record(app, path)
    check = analysis.check(path)
    lines = (action for action in check.actions if action.kind == "prompt")
    return real, [100 * line.saved_tokens / check.prompt_tokens for line in lines]


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(50, id="chats from before the join"),
        pytest.param(68, id="shared text in the last block"),
        pytest.param(1021, id="a session id first"),
        pytest.param(24, id="a few users whose openings always hit"),
        pytest.param(4034, id="many users whose openings are seen late"),
    ],
)
def test_a_shuffled_app_gets_one_line_with_the_real_gain(tmp_path, seed):
    real, promised = prompt_gains(App(seed), tmp_path / "r")
    assert promised == [pytest.approx(real, abs=2)]


def test_a_sound_app_that_retrieves_gets_no_line(tmp_path):
    app = next(app for seed in range(9) if (app := App(seed, is_sound=True)).passages == 30)
    assert prompt_gains(app, tmp_path / "r") == (0, [])
