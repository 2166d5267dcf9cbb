"""`check`'s gains against vLLM's real scheduler, serving the prompts fixed."""

import os
import subprocess
import sys
import tempfile
from importlib import metadata

import pytest

from tests.accounting import fixes, one_child
from tests.accounting.served_traffic import WINDOWED, run
from vllm_kvevents import analysis
from vllm_kvevents._sandbox.replay.process import SchedulerProcess


@pytest.mark.parametrize(
    ("fault", "model", "blocks"),
    [
        ("a clock", "full", 400),
        ("a name of any length", "mamba", 150),
        ("a counter", "window", 800),
        ("retrieved text", "full", 400),
        ("a memory", "full", 3000),
        ("shuffled tools", "mamba", 150),
    ],
)
def test_a_fix_is_replayed_on_the_recorded_caches(tmp_path, fault, model, blocks):
    tokens, computed = fixes.serve(fault, model, blocks, faulty=True, path=tmp_path / "r")
    gain = computed - fixes.serve(fault, model, blocks, faulty=False)[1]
    check = analysis.check(tmp_path / "r")
    action = next(each for each in check.actions if each.kind == "prompt")
    assert (check.prompt_tokens, check.hit_tokens) == (tokens, tokens - computed)
    assert (action.at_most, action.with_setup) == (False, False)
    assert action.saved_tokens == pytest.approx(gain, abs=0.01 * tokens)


def test_a_fix_that_overfills_the_cache_is_not_advised_alone(tmp_path):
    _, computed = fixes.serve("a memory", "full", 400, faulty=True, path=tmp_path / "r")
    assert fixes.serve("a memory", "full", 400, faulty=False)[1] > computed
    (action,) = (each for each in analysis.check(tmp_path / "r").actions if each.breaks)
    assert action.with_setup


def test_a_replay_on_vllm_leaves_no_file(tmp_path):
    path = run(WINDOWED).record(tmp_path / "r")
    empty = tmp_path / "empty"
    empty.mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(empty), "TMPDIR": str(empty)}
    command = [sys.executable, "-m", "vllm_kvevents", "check", path]
    answer = subprocess.check_output(command, cwd=empty, env=env, text=True)
    assert "--prefix-cache-retention-interval" in answer
    assert list(empty.iterdir()) == []


def test_a_flag_is_ranked_with_the_hardware_and_is_a_bound_without_vllm(cli, tmp_path, monkeypatch):
    path = run(WINDOWED).record(tmp_path / "r")
    real = run(WINDOWED._replace(retention=256))
    actions = cli.json("check", path, "--html", tmp_path / "page")["actions"]
    (flag,) = (each for each in actions if each["kind"] == "engine")
    assert flag["what"] == "Start vLLM with --prefix-cache-retention-interval 256"
    assert flag["hit_tokens"] == pytest.approx(real.hit_tokens, abs=0.01 * real.prompt_tokens)
    assert "hardware" in {each["kind"] for each in actions}
    assert "<polyline" in (tmp_path / "page").read_text()

    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", missing)
    check = analysis.check(path)
    assert {(each.kind, each.at_most) for each in check.actions} == {
        ("engine", True),
        ("hardware", True),
    }
    for bound in check.actions:
        assert bound.hit_tokens >= max(
            each["hit_tokens"] for each in actions if each["kind"] == bound.kind
        )
    assert "pip install vllm" in check.notes[-1]


def test_the_hit_rate_outlives_a_replay_that_cannot_start(tmp_path, monkeypatch):
    served = run(WINDOWED)
    path = served.record(tmp_path / "r")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with one_child.using(SchedulerProcess()):
        check = analysis.check(path)
    assert (check.hit_tokens, check.healthy) == (served.hit_tokens, False)
    assert "temporary folder" in check.unseen[0]
    assert {action.at_most for action in check.actions} == {True}


def test_the_hit_rate_outlives_ctrl_c_during_the_replays(tmp_path):
    def press_ctrl_c(done):
        if 0.7 < done < 1:  # reading takes the first 70%
            raise KeyboardInterrupt

    served = run(WINDOWED)
    check = analysis.check(served.record(tmp_path / "r"), progress=press_ctrl_c)
    assert (check.hit_tokens, check.healthy) == (served.hit_tokens, False)
    assert "interrupted" in check.unseen[0]
    assert {action.at_most for action in check.actions} == {True}
