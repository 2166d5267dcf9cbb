"""Turn the patch series into commits on vLLM's source package, and back.

`make series-edit` and `make series` run this. It needs git and uv, and builds nothing.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import urllib.request
from pathlib import Path

from vllm_kvevents._engine.releases import TESTED

VERSION = f"{TESTED[-1]}.0"
SOURCE_SHA256 = "bed160ade6d9683b1001be352e5c8f23a32173185044aca96a8d0f23223f369a"
STOCK_TAG = "stock"

SERIES_DIR = Path(__file__).resolve().parent
WORK_DIR = SERIES_DIR.parent / ".upstream"


class SeriesError(Exception):
    """A problem that the message tells the maintainer how to solve."""


def patches(folder: Path = SERIES_DIR) -> list[Path]:
    """The series, in the order in which it applies."""
    return sorted(folder.glob("*.patch"))


def fixes() -> list[Path]:
    """The patches that fix a bug. They come first, and each also applies to stock vLLM alone."""
    return [patch for patch in patches() if "-Bugfix-" in patch.name]


def git(tree: Path, *words: str | Path) -> str:
    """Run git in `tree`, without the user's settings, which could change the patches' bytes."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    environment["GIT_CONFIG_GLOBAL"] = os.devnull
    environment["GIT_CONFIG_NOSYSTEM"] = "1"
    # Otherwise git would take a plain folder for a part of the repository around it.
    environment["GIT_CEILING_DIRECTORIES"] = str(tree.resolve().parent)
    # Each patch names its own author. This name is on nothing that is exported.
    identity = ["-c", "user.name=series.py", "-c", "user.email="]
    command = ["git", "-C", tree, *identity, *words]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode:
        raise SeriesError(f"git {words[0]} failed in {tree}:\n{result.stdout}{result.stderr}")
    return result.stdout


def source_package() -> Path:
    """vLLM's source package, downloaded once from the index that uv is set up for."""
    archive = WORK_DIR / f"vllm-{VERSION}.tar.gz"
    if archive.exists() and _is_source_package(archive.read_bytes()):
        return archive
    url = _source_url()
    with urllib.request.urlopen(url, timeout=180) as response:
        content = response.read()
    if not _is_source_package(content):
        raise SeriesError(f"the index's {archive.name} does not have the expected SHA-256")
    WORK_DIR.mkdir(exist_ok=True)
    archive.write_bytes(content)
    return archive


def _is_source_package(content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == SOURCE_SHA256


def _source_url() -> str:
    """Ask uv for a lock file, since `pip download` would run vLLM's build script."""
    uv = [sys.executable, "-m", "uv"]
    command = [*uv, "pip", "compile", "--quiet", "--no-deps", "--format", "pylock.toml", "-"]
    lock = subprocess.check_output(command, input=f"vllm=={VERSION}", text=True)
    (package,) = tomllib.loads(lock)["packages"]
    url = package.get("sdist", {}).get("url")
    if url is None:
        raise SeriesError(f"the index has no vllm-{VERSION}.tar.gz. Put a copy in {WORK_DIR}")
    return str(url)


def check_out(tree: Path) -> None:
    """Make `tree` a repository of the source package, with one commit for each patch."""
    if tree.exists():
        raise SeriesError(f"{tree} exists and may hold your edits. Remove it to start again")
    with tarfile.open(source_package()) as archive:
        tree.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=tree.parent) as unpacked:
            archive.extractall(unpacked, filter="data")
            Path(unpacked, f"vllm-{VERSION}").rename(tree)
    git(tree, "init", "--initial-branch", "series")
    git(tree, "add", "--force", "--all")
    git(tree, "commit", "--quiet", "--message", f"vLLM {VERSION}")
    git(tree, "tag", STOCK_TAG)
    apply(tree, *patches())


def apply(tree: Path, *files: Path) -> None:
    """Commit each patch on top of what `tree` has checked out."""
    # Without this option, git drops the "[Core]" or "[Bugfix]" that vLLM wants in a subject.
    git(tree, "am", "--keep-non-patch", *files)


def export(tree: Path, folder: Path = SERIES_DIR) -> None:
    """Replace the patches in `folder` with the commits of `tree`."""
    if not (tree / ".git").is_dir():
        raise SeriesError(f"there is no checkout in {tree}. Run `make series-edit` first")
    if not git(tree, "branch", "--show-current") or (tree / ".git/rebase-apply").exists():
        raise SeriesError(f"{tree} is not at the end of a branch. Finish the rebase or `git am`")
    if git(tree, "status", "--porcelain"):
        raise SeriesError(f"{tree} has changes that are not committed")
    # Commit ids, git's version and the length of a short hash differ between machines.
    stable = ["--zero-commit", "--no-signature", "--full-index"]
    with tempfile.TemporaryDirectory() as scratch:
        git(tree, "format-patch", *stable, "--output-directory", scratch, STOCK_TAG)
        exported = patches(Path(scratch))
        if not exported:
            raise SeriesError(f"{tree} has no commit after the tag `{STOCK_TAG}`")
        for patch in patches(folder):
            patch.unlink()
        for patch in exported:
            (folder / patch.name).write_bytes(patch.read_bytes())


def main() -> None:
    """Run the action that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["edit", "export"])
    action = parser.parse_args().action
    tree = WORK_DIR / "vllm"
    try:
        if action == "edit":
            check_out(tree)
            print(f"Edit the commits after `{STOCK_TAG}` in {tree}, then run `make series`.")
        else:
            export(tree)
            print(*(patch.name for patch in patches()), sep="\n")
    except (SeriesError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"series.py: {error}")


if __name__ == "__main__":
    main()
