"""The limits that replays keep to, and the failures of their start. No test here needs vLLM."""

import os
import sys
import tempfile

import pytest

from tests.plain.cgroups import VERSION_2, run_in_cgroups
from vllm_kvevents._analysis.replay.schedulers import ReplayError, sandbox_engine
from vllm_kvevents._sandbox.replay import limits
from vllm_kvevents._sandbox.replay.process import SchedulerProcess

GB = 10**9
V1_MOUNTS = (
    "31 1 0:27 ROOT {top}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 1 0:28 ROOT {top}/memory rw - cgroup cgroup rw,memory\n"
    "33 1 0:29 / {top}/unified rw - cgroup2 cgroup2 rw"
)
V1_GROUPS = "4:memory:/pod/engine\n3:cpuset:/\n2:cpu,cpuacct:/pod/engine\n0::/"
VERSION_1 = (V1_GROUPS, V1_MOUNTS.replace("ROOT", "/"))
V1_CONTAINER = (V1_GROUPS, V1_MOUNTS.replace("ROOT", "/pod/engine"))
V2_CONTAINER = ("0::/", VERSION_2[1])


def quota_v1(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (VERSION_2, {"pod/engine/cpu.max": "max 100000"}, 12),
        (VERSION_2, {"pod/engine/cpu.max": "50000 100000"}, 1),
        (VERSION_2, {"pod/engine/cpu.max": "800000 100000", "pod/cpu.max": "175000 50000"}, 3),
        (VERSION_2, {"pod/other/cpu.max": "100000 100000"}, 12),
        (V2_CONTAINER, {"cpu.max": "200000 100000"}, 2),
        (V2_CONTAINER, {"cpu.max": "6400000 100000"}, 12),
        (VERSION_1, quota_v1("cpu/pod/engine", -1) | quota_v1("cpu/pod", 400_000), 4),
        (V1_CONTAINER, quota_v1("cpu", 100_000), 1),
    ],
)
def test_cores_are_those_of_the_tightest_quota(monkeypatch, tmp_path, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(12)), raising=False)
    run_in_cgroups(monkeypatch, tmp_path, files, membership)
    assert limits.usable_cores() == cores


def memory_v2(folder, limit, used, stat=""):
    files = {"memory.max": limit, "memory.current": used, "memory.stat": f"{stat}anon 1"}
    return {f"{folder}/{name}": text for name, text in files.items()}


def memory_v1(folder, limit, used, stat):
    files = {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}
    return {f"{folder}/{name}": text for name, text in files.items()}


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        (VERSION_2, memory_v2("pod/engine", "max", GB), None),
        (VERSION_2, memory_v2("pod/engine", 64 * GB, 62 * GB, f"shmem {50 * GB}\n"), 2 * GB),
        (VERSION_2, memory_v2("pod/engine", 8 * GB, GB) | memory_v2("pod", 9 * GB, 8 * GB), GB),
        (
            V2_CONTAINER,
            memory_v2(".", 8 * GB, 8 * GB, f"active_file {GB}\ninactive_file {GB}\n"),
            2 * GB,
        ),
        (V2_CONTAINER, memory_v2(".", "max", 5 * GB) | {"memory.high": 4 * GB}, 0),
        (VERSION_1, memory_v1("memory/pod", 8 * GB, 7 * GB, f"total_inactive_file {GB}"), 2 * GB),
        (
            V1_CONTAINER,
            memory_v1("memory", 1 << 62, GB, f"hierarchical_memory_limit {4 * GB}"),
            3 * GB,
        ),
    ],
)
def test_free_memory_is_what_the_tightest_limit_leaves(
    monkeypatch, tmp_path, membership, files, free
):
    run_in_cgroups(monkeypatch, tmp_path, files, membership)
    assert limits.free_memory() == free


def test_the_machines_own_memory_is_a_limit_too(monkeypatch, tmp_path):
    run_in_cgroups(monkeypatch, tmp_path, memory_v2("pod", 64 * GB, GB))
    (limits.PROC / "meminfo").write_text("MemFree:  7 kB\nMemAvailable:    4000000 kB\n")
    assert limits.count_that_fits(12, GB, "a replay") == 3


def first_call():
    with SchedulerProcess() as schedulers:
        schedulers.read_flags("--max-num-seqs 4", sandbox_engine("full", 16, 0), 16)


def test_vllm_is_not_started_beside_an_engine_that_leaves_no_room(monkeypatch, tmp_path):
    run_in_cgroups(monkeypatch, tmp_path, memory_v2("pod", 64 * GB, 64 * GB - GB // 2))
    with pytest.raises(ReplayError, match=r"MB of free memory.* has 500 MB"):
        first_call()


def test_an_unusable_temporary_folder_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(ReplayError, match=r"needs a temporary folder.*TMPDIR"):
        first_call()


def test_a_child_that_does_not_start_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "missing"))
    with pytest.raises(ReplayError, match=r"did not start.*missing"):
        first_call()


def test_a_child_that_cannot_import_says_why(monkeypatch, tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('a broken install')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(ReplayError, match="ended: ImportError: a broken install"):
        first_call()
