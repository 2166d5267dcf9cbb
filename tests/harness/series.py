"""A runnable copy of the installed vLLM with the patches of upstream/. Imports no vLLM."""

import os
import shutil
from importlib.util import find_spec
from pathlib import Path

from upstream.series import git, patches

PROJECT = Path(__file__).parents[2]


def copy_with_series(root):
    """Make `root / "vllm"`, and return `root`. The installed vLLM is never changed."""
    installed = Path(find_spec("vllm").origin).parent
    shutil.copytree(installed, root / "vllm", copy_function=os.symlink)
    only_the_package = ["--include", "vllm/*"]
    for line in git(root, "apply", "--numstat", *only_the_package, *patches()).splitlines():
        name = Path(line.split("\t")[2]).relative_to("vllm")
        (root / "vllm" / name).unlink()  # git does not patch a link
        shutil.copyfile(installed / name, root / "vllm" / name)
    for patch in patches():
        git(root, "apply", *only_the_package, patch)
    return root


def environment(root=None, *, plugins):
    """Variables for a child process that runs the vLLM in `root`, or else the installed one."""
    paths = [root, PROJECT] if root else [PROJECT]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "VLLM_PLUGINS": "kvevents" if plugins else "",
    }
