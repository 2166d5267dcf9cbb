"""The replays' processes, when one of them is killed or memory is short."""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import time

import psutil
import pytest

from tests.accounting import one_child
from tests.plain.cgroups import run_in_cgroups
from vllm_kvevents import analysis
from vllm_kvevents._analysis.replay.schedulers import ReplayError
from vllm_kvevents._sandbox.replay.schedulers import LocalSchedulers


@pytest.fixture
def trace(tmp_path):
    """Writes this many requests. A replay of 10,000 takes seconds."""

    def write(requests):
        rows = (
            dict(input_length=161, block_size=16, hash_ids=[*range(9), 9 + n])
            for n in range(requests)
        )
        path = tmp_path / str(requests)
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


def replayed(path, **options):
    return analysis.plan(path, layout="mamba", blocks="500,600,700,800", **options).scenarios


def replay_processes(command):
    """The command's child that runs vLLM, and then that child's workers."""
    found = []
    for each in psutil.Process(command).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [each] if "vllm_kvevents._sandbox.replay.child" in each.cmdline() else []
    return found


def wait_until_gone(processes):
    for each in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while each.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)


def test_a_killed_child_is_named_and_the_next_call_works(trace):
    seen = []

    def kill_the_child(done):
        if not seen and len(processes := replay_processes(os.getpid())) > 1:
            seen.extend(processes)
            seen[0].kill()

    with pytest.raises(ReplayError, match="scheduler was killed"):
        replayed(trace(10_000), progress=kill_the_child)
    wait_until_gone(seen)
    assert replayed(trace(3))[0].hit_tokens == 144


def test_a_killed_worker_is_named(trace):
    others = set(multiprocessing.active_children())

    def kill_a_worker(done):
        for worker in list(set(multiprocessing.active_children()) - others)[:1]:
            worker.kill()

    with one_child.using(LocalSchedulers()), pytest.raises(ReplayError, match="worker was killed"):
        replayed(trace(10_000), progress=kill_a_worker)
    assert set(multiprocessing.active_children()) <= others


def test_no_worker_outlives_a_command_that_is_killed(trace, tmp_path):
    words = ["plan", trace(10_000), "--layout=mamba", "--blocks=500,600,700,800"]
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [sys.executable, "-m", "vllm_kvevents", *words], env=variables
    ) as command:
        while len(processes := replay_processes(command.pid)) < 2:
            assert command.poll() is None
            time.sleep(0.05)
        processes[0].suspend()  # so each worker has to learn of the command's end by itself
        command.kill()
    wait_until_gone(processes)


def test_replays_keep_to_the_containers_limits(trace, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)), raising=False)
    forks = []
    fork = os.fork
    monkeypatch.setattr(os, "fork", lambda: forks.append(1) or fork())

    def workers(cores, free_megabytes):
        memory = {"pod/memory.max": 10**10, "pod/memory.current": 10**10 - free_megabytes * 10**6}
        run_in_cgroups(monkeypatch, tmp_path, {"pod/cpu.max": f"{cores}000 1000", **memory})
        forks.clear()
        with one_child.using(LocalSchedulers()):
            replayed(trace(3))
        return len(forks)

    assert [workers(3, 9000), workers(1, 9000), workers(3, 300)] == [3, 1, 2]
    with pytest.raises(ReplayError, match=r"a replay needs .* has 50 MB"):
        workers(3, 50)
    assert not forks
