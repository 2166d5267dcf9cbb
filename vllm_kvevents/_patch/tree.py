"""Finds a vLLM package on disk, and checks that the labelling can run in it."""

import re
from importlib.util import find_spec
from pathlib import Path

from .._engine.releases import release_of, too_old
from .._errors import UserError
from .modules import required_vllm_names


def find_package(root: Path | None) -> Path:
    """The `vllm` folder in or at `root`, or else the installed one."""
    if root is None:
        spec = find_spec("vllm")
        if spec is None or spec.origin is None:
            raise UserError("vLLM is not installed here. Name a checkout with --vllm-root.")
        return Path(spec.origin).parent.resolve()
    for folder in (root / "vllm", root):
        if (folder / "__init__.py").is_file() and (folder / "version.py").is_file():
            return folder.resolve()
    raise UserError(f"{root} is neither a vLLM checkout nor a vllm package")


def version_of(package: Path) -> str | None:
    """vLLM's version, or None if the checkout was not built, or built without its git tags."""
    path = package / "_version.py"
    source = path.read_text(errors="replace") if path.exists() else ""
    match = re.search(r"""^__version__ = .*?['"](.+?)['"]""", source, re.MULTILINE)
    if match is None or release_of(match[1]) is None:
        return None
    return match[1]


def check_fit(package: Path) -> None:
    """Raise a `UserError` if the release is too old, or lacks a name that the patch needs."""
    version = version_of(package)
    reason = too_old(version) if version else None
    if reason:
        raise UserError(reason)
    for module, name in required_vllm_names():
        if not _provides(package.joinpath(*module.split(".")[1:]), name):
            raise UserError(f"the patch does not fit this vLLM, which has no {module}.{name}")


def _provides(module: Path, name: str) -> bool:
    """Whether `name` is a submodule of `module`, or a word in its source."""
    if (module / name).is_dir() or (module / f"{name}.py").is_file():
        return True
    source = module / "__init__.py" if module.is_dir() else module.with_suffix(".py")
    if not source.is_file():
        return False
    return re.search(rb"\b%s\b" % name.encode(), source.read_bytes()) is not None
