"""Whatever goes wrong, there is a clear message and the tree is whole or revertible."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from unittest import mock

import pytest

from tests.patch.trees import CONFIG, EVENTS, POOL_COPY, SCHEDULER, picture, replace
from vllm_kvevents._patch import files


def refused(root, patch, action, message):
    before = picture(root)
    code, out, err = patch(action)
    assert (code, out) == (1, "")
    assert message in err
    assert picture(root) == before


@pytest.mark.parametrize(
    ("path", "old", "new", "message"),
    [
        (SCHEDULER, "class Scheduler(", "class Planner(", "there is no class Scheduler"),
        (SCHEDULER, "class Scheduler(", "<<<<<<< HEAD\nclass Scheduler(", f"not fit {SCHEDULER}"),
        (CONFIG, "def __post_init__", "def check", "there is no VllmConfig.__post_init__"),
        (EVENTS, "return hash(", "return id(", "BlockStored.__hash__ does not hash a tuple"),
        (EVENTS, ",\n            )\n        )", "\n            )\n        )", "has no comma"),
        (EVENTS, "    block_size: int\n", "    origin: int\n", "BlockStored already has `origin`"),
        ("vllm/_version.py", "version = '0.", "version = '0.2.", "is older than"),
        (
            "vllm/v1/core/kv_cache_utils.py",
            "to_event_extra_keys",
            "renamed",
            "has no vllm.v1.core.kv_cache_utils.to_event_extra_keys",
        ),
    ],
)
def test_a_tree_that_does_not_fit_is_left_alone(root, patch, path, old, new, message):
    replace(root / path, old, new)
    refused(root, patch, "apply", message)
    refused(root, patch, "diff", message)


def test_a_missing_file_is_named(root, patch):
    (root / SCHEDULER).unlink()
    refused(root, patch, "apply", f"has no {SCHEDULER}")


def test_revert_works_after_an_upgrade_to_a_release_that_the_patch_does_not_fit(root, patch):
    patch("apply")
    replace(root / "vllm/_version.py", "version = '0.", "version = '7.")
    (root / SCHEDULER).write_text("class Planner: ...\n")
    assert patch("status").out.startswith("partly applied")
    assert patch("revert").code == 0
    assert patch("status").out.startswith("not applied")


def test_a_read_only_folder(root, patch):
    folder = (root / SCHEDULER).parent
    for action in ("apply", "revert"):
        folder.chmod(0o555)
        refused(root, patch, action, f"{folder} is read-only")
        folder.chmod(0o755)
        assert patch(action).code == 0


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        (SCHEDULER, "attach_kvevents(self)", "attach_kvevents(self); mine()"),
        (SCHEDULER, "        # kvevents: end\n", ""),
        (EVENTS, "    # kvevents: begin", "    # mine"),
        (POOL_COPY, "def take_events", "def mine"),
    ],
)
def test_an_edit_of_the_patch_is_never_overwritten(root, patch, path, old, new):
    stock = picture(root)
    patch("apply")
    patched = (root / path).read_bytes()
    replace(root / path, old, new)
    for action in ("apply", "revert"):
        refused(root, patch, action, f"local edits, which would be lost: {path}")
    code, out, _ = patch("status")
    assert (code, out.split(":")[0]) == (1, "applied, and edited since")
    assert path in out
    (root / path).write_bytes(patched)
    patch("revert")
    assert picture(root) == stock


def test_a_file_among_the_copies_is_not_deleted(root, patch):
    patch("apply")
    (root / "vllm/_kvevents/notes.txt").write_text("mine")
    refused(root, patch, "revert", "vllm/_kvevents/notes.txt")


def test_an_edit_outside_the_marks_survives_revert(root, patch):
    stock = (root / SCHEDULER).read_text()
    patch("apply")
    edit = ("class Scheduler(", "MINE = 1\nclass Scheduler(")
    replace(root / SCHEDULER, *edit)
    assert "Any edit outside its marked lines is kept" in patch("revert").out
    assert (root / SCHEDULER).read_text() == stock.replace(*edit)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_installers_cache_is_never_written(root, patch, tmp_path, link):
    cache, installed = picture(root), tmp_path / "site-packages"
    shutil.copytree(root, installed, copy_function=link)
    for action in ("apply", "revert"):
        assert patch(action, installed).code == 0
        assert picture(root) == cache
    assert picture(installed) == cache


def test_a_folder_that_links_elsewhere_is_not_written(root, patch, tmp_path):
    (root / "vllm/config").rename(tmp_path / "shared")
    (root / "vllm/config").symlink_to(tmp_path / "shared")
    refused(root, patch, "apply", "is a link that leaves the package")
    assert "kvevents" not in (tmp_path / "shared/vllm.py").read_text()


def test_one_command_at_a_time(root, patch):
    with files.locked(root / "vllm"):
        refused(root, patch, "apply", "another patch command is at work")


@pytest.mark.parametrize(
    ("action", "call", "error", "message"),
    [
        ("apply", "fsync", OSError(errno.ENOSPC, "No space left"), "No space left"),
        ("apply", "replace", KeyboardInterrupt(), "interrupted"),
        ("revert", "replace", KeyboardInterrupt(), "interrupted"),
        ("revert", "unlink", OSError(errno.EIO, "I/O error"), "I/O error"),
    ],
)
def test_a_failure_is_rolled_back(root, patch, monkeypatch, action, call, error, message):
    undo = "apply" if action == "revert" else "revert"
    real = getattr(os, call)
    patch(undo)
    with mock.patch.object(os, call, wraps=real) as clean_run:
        assert patch(action).code == 0
    patch(undo)
    for failing in (0, 1, clean_run.call_count - 1):
        calls = itertools.count()

        def fail_once(*args, failing=failing, calls=calls, **kwargs):
            real(*args, **kwargs)
            if next(calls) == failing:
                raise error

        monkeypatch.setattr(os, call, fail_once)
        refused(root, patch, action, f"{message}. Nothing was changed.")


SIGNAL_ITSELF = """
import os, sys
from vllm_kvevents._cli.main import main
signum, victim, *words = sys.argv[1:]
def replace(draft, path, real=os.replace):
    if str(path).endswith(victim):
        os.replace = real
        os.kill(os.getpid(), int(signum))
    real(draft, path)
os.replace = replace
sys.exit(main(words))
"""


def signalled(root, action, signum, path):
    """Run the command, and have it get a signal just before it replaces `path`."""
    words = [str(int(signum)), path, "patch", action, "--vllm-root", root]
    command = [sys.executable, "-c", SIGNAL_ITSELF, *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_sigterm_is_rolled_back(root):
    stock = picture(root)
    result = signalled(root, "apply", signal.SIGTERM, SCHEDULER)
    assert result.stderr == "vllm-kvevents patch: interrupted. Nothing was changed.\n"
    assert picture(root) == stock


@pytest.mark.parametrize(
    ("action", "path"), [("apply", POOL_COPY), ("apply", SCHEDULER), ("revert", CONFIG)]
)
def test_after_sigkill_either_command_finishes_the_job(root, patch, action, path):
    stock = picture(root)
    patch("apply")
    patched = picture(root)
    for recovery, expected in (("revert", stock), ("apply", patched)):
        patch("apply" if action == "revert" else "revert")
        assert signalled(root, action, signal.SIGKILL, path).returncode == -signal.SIGKILL
        assert patch("status").out.startswith("partly applied")
        assert patch(recovery).code == 0
        assert picture(root) == expected
