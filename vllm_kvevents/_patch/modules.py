"""What the patch takes from the plugin's own source."""

import ast
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from .marks import marked_file

PACKAGE = "_kvevents"  # inside vllm/

_SOURCE = Path(__file__).parents[1]
_ENTRY = PurePosixPath("_engine/attach.py")
_POOL = PurePosixPath("block_pool_ext.py")
_STORE_CLASS = "OriginBlockStored"


def copied_modules() -> dict[str, bytes]:
    """The files that the patch adds, by their paths inside vLLM's package.

    The files are `_engine/attach.py` and every module of ours that it imports, directly or not.
    """
    files: dict[PurePosixPath, bytes] = {}
    pending = [_ENTRY]
    while pending:
        path = pending.pop()
        if path in files:
            continue
        source = _pool_source() if path == _POOL else _read(path)
        files[path] = marked_file(source.encode())
        pending += _imported_modules(path, source)
    # Our own __init__ files would pull in the subscriber and the rest of the library.
    files |= {folder / "__init__.py": b"" for path in files for folder in path.parents}
    return {f"{PACKAGE}/{path}": files[path] for path in sorted(files)}


def required_vllm_names() -> Iterator[tuple[str, str]]:
    """The (module, name) pairs that the copied modules import from vLLM at their top level.

    An import inside a function is not required, because the function's caller handles a failure.
    """
    for source in copied_modules().values():
        for node in ast.parse(source).body:
            if isinstance(node, ast.ImportFrom) and not node.level:
                module = node.module or ""
                if module.partition(".")[0] == "vllm":
                    yield from ((module, alias.name) for alias in node.names)


def added_fields() -> dict[str, list[str]]:
    """The source lines of each field that `OriginBlockStored` declares, including its comment."""
    source = _read(_POOL)
    lines = [line.strip() for line in source.splitlines()]
    fields = {}
    for node in _store_class(source).body:
        if isinstance(node, ast.AnnAssign):
            first = node.lineno - 1
            while lines[first - 1].startswith("#"):
                first -= 1
            comments = lines[first : node.lineno - 1]
            fields[ast.unparse(node.target)] = [*comments, ast.unparse(node)]
    return fields


def hashed_fields() -> list[str]:
    """The added fields that `OriginBlockStored.__hash__` reads."""
    body = _store_class(_read(_POOL)).body
    (method,) = (node for node in body if getattr(node, "name", None) == "__hash__")
    used = {node.attr for node in ast.walk(method) if isinstance(node, ast.Attribute)}
    return [name for name in added_fields() if name in used]


def _read(path: PurePosixPath) -> str:
    return (_SOURCE / path).read_text(encoding="utf-8")


def _store_class(source: str) -> ast.ClassDef:
    classes = (node for node in ast.parse(source).body if isinstance(node, ast.ClassDef))
    return next(node for node in classes if node.name == _STORE_CLASS)


def _pool_source() -> str:
    """The source of `block_pool_ext.py`, changed to send vLLM's own `BlockStored`."""
    source = _read(_POOL)
    lines = source.splitlines(keepends=True)
    node = _store_class(source)
    lines[node.lineno - 1 : node.end_lineno] = [
        f"{_STORE_CLASS} = BlockStored  # the patch adds the fields to vLLM's class\n"
    ]
    return "".join(lines)


def _imported_modules(path: PurePosixPath, source: str) -> Iterator[PurePosixPath]:
    """The files that a module imports relatively, at its top or inside a function."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            target = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            if (_SOURCE / target / "__init__.py").exists():  # from . import a_module
                yield from (target / f"{alias.name}.py" for alias in node.names)
            else:
                yield target.with_suffix(".py")
