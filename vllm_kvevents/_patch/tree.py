"""Finds a vLLM package on disk, and checks that the labelling can run in it."""

import re
from importlib.util import find_spec
from pathlib import Path

from .._engine.releases import unsupported
from .._errors import UserError
from .modules import vllm_imports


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
    """None for a checkout that has not been built, or was built without vLLM's git tags."""
    path = package / "_version.py"
    source = path.read_text(errors="replace") if path.exists() else ""
    match = re.search(r"""^__version__ = .*?['"](.+?)['"]""", source, re.MULTILINE)
    return match[1] if match and not match[1].startswith("0.1.dev") else None


def check_fit(package: Path) -> None:
    """The patched scheduler imports the copies, so a name that they miss would stop vLLM."""
    version = version_of(package)
    if version and (reason := unsupported(version)):
        raise UserError(reason)
    for module, name in vllm_imports():
        if not _provides(package.joinpath(*module.split(".")[1:]), name):
            raise UserError(f"the patch does not fit this vLLM, which has no {module}.{name}")


def _provides(module: Path, name: str) -> bool:
    source = module / "__init__.py" if module.is_dir() else module.with_suffix(".py")
    return (
        (module / name).is_dir()
        or (module / f"{name}.py").is_file()
        or (source.is_file() and bool(re.search(rb"\b%s\b" % name.encode(), source.read_bytes())))
    )
