"""The cores and the memory that replays may use. Imports nothing from vLLM.

Replays often run in an engine's container. If replays went over the container's memory limit, the
kernel could kill the engine. A limit can be on the process's cgroup or on a parent, in v1 or v2.
"""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from ..._analysis.replay.schedulers import ReplayError

PROC = Path("/proc")
_USABLE_SHARE = 0.8  # of the free memory. The engine's own use varies too
_CORES_IF_UNKNOWN = 2


def usable_cores() -> int:
    """The whole cores that the process's affinity and its CPU quotas allow, and at least one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _CORES_IF_UNKNOWN
    quotas = [math.floor(quota) for folder in _cgroups("cpu") for quota in _cpu_quota(folder)]
    return max(1, min([cores, *quotas]))


def count_that_fits(wanted: int, bytes_per_process: int, purpose: str) -> int:
    """How many of `wanted` processes fit into the memory that is free now.

    Raises:
        ReplayError: not even one process fits. `purpose` names the process in the message.
    """
    free = free_memory()
    if free is None:
        return wanted
    fitting = int(free * _USABLE_SHARE / bytes_per_process)
    if fitting < 1:
        raise ReplayError(
            f"{purpose} needs {bytes_per_process / _USABLE_SHARE / 1e6:,.0f} MB of free memory, "
            f"and this container or machine has {free / 1e6:,.0f} MB. Record here, and read the "
            "recording where there is more"
        )
    return min(wanted, fitting)


def free_memory() -> int | None:
    """The bytes that are left under the tightest limit, or on the machine. None if unknown."""
    free = [left for folder in _cgroups("memory") for left in _free_in_cgroup(folder)]
    if (kibibytes := _figures(PROC / "meminfo").get("MemAvailable:")) is not None:
        free.append(kibibytes * 1024)
    return max(0, min(free)) if free else None


def _cpu_quota(folder: Path) -> Iterator[float]:
    """The cgroup's quota in cores, if it has one. "max" and -1 stand for none."""
    version_1 = (
        _text(folder / "cpu.cfs_quota_us").split() + _text(folder / "cpu.cfs_period_us").split()
    )
    words = _text(folder / "cpu.max").split() or version_1
    if len(words) == 2 and all(word.isdigit() for word in words):
        yield int(words[0]) / int(words[1])


def _free_in_cgroup(folder: Path) -> Iterator[int]:
    """What is left under each of the cgroup's limits.

    Cached files, such as a model's weights, count as free, because the kernel drops them before
    killing a process. Files in /dev/shm, such as a CPU tier, count as used.
    """
    stat = _figures(folder / "memory.stat")
    used = _number(folder / "memory.current")
    if used is not None:
        limits = [_number(folder / "memory.max"), _number(folder / "memory.high")]
        cached_files = stat.get("active_file", 0) + stat.get("inactive_file", 0)
    else:
        used = _number(folder / "memory.usage_in_bytes") or 0
        # The second limit includes the limits of parents that a container cannot see.
        limits = [_number(folder / "memory.limit_in_bytes"), stat.get("hierarchical_memory_limit")]
        cached_files = stat.get("total_active_file", 0) + stat.get("total_inactive_file", 0)
    for limit in limits:
        if limit is not None:
            yield limit - max(0, used - cached_files)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and of its parents, as far as they are mounted."""
    paths = {}  # by a controller of v1, or by "" for v2
    for line in _text(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    for line in _text(PROC / "self/mountinfo").splitlines():
        fields = line.split(" ")
        kind, options = fields[-3], fields[-1].split(",")
        if kind == "cgroup2":
            own = paths.get("")
        elif kind == "cgroup" and controller in options:
            own = paths.get(controller)
        else:
            continue
        root, mount_point = map(_unescaped, fields[3:5])
        yield Path(mount_point)
        if own is not None and own.is_relative_to(root) and ".." not in own.parts:
            below = own.relative_to(root).parts
            yield from (Path(mount_point, *below[: depth + 1]) for depth in range(len(below)))


def _unescaped(path: str) -> str:
    """mountinfo writes a space or a backslash as three octal digits."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _figures(path: Path) -> dict[str, int]:
    """The number after the name on each line."""
    return {words[0]: int(words[1]) for words in map(str.split, _text(path).splitlines())}


def _number(path: Path) -> int | None:
    text = _text(path).strip()
    return int(text) if text.isdigit() else None


def _text(path: Path) -> str:
    """Empty if the file cannot be read: each cgroup has only the files of its own controllers."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
