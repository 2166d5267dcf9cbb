"""Copies of the installed vLLM to patch. The installed one is never changed."""

import os
import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path

INSTALLED = Path(find_spec("vllm").origin).parent
CONFIG = "vllm/config/vllm.py"
EVENTS = "vllm/distributed/kv_events.py"
SCHEDULER = "vllm/v1/core/sched/scheduler.py"
POOL_COPY = "vllm/_kvevents/block_pool_ext.py"

# All that the patcher reads, and little enough to copy for every test.
_PARTS = ("", "config", "distributed", "utils", "v1", "v1/core", "v1/core/sched", "v1/hisparse")


def copy_sources(root):
    for part in _PARTS:
        (root / "vllm" / part).mkdir(parents=True)
        for source in (INSTALLED / part).glob("*.py"):
            shutil.copyfile(source, root / "vllm" / part / source.name)
    return root


def copy_runnable(root):
    """The whole package, linked as an installer links it to its cache."""
    shutil.copytree(INSTALLED, root / "vllm", copy_function=os.symlink)
    return root


def picture(root):
    """Every file and folder, with its mode and bytes."""
    return {
        str(path.relative_to(root)): (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in (root / "vllm").rglob("*")
    }


def replace(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def git(root, *words, stdin=None):
    command = ["git", "-C", root, *words]
    return subprocess.run(command, input=stdin, check=True, capture_output=True, text=True).stdout
