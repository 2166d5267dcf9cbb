"""The lines that the patch adds to vLLM's own files. No existing line is changed or removed.

Anchors are found in the syntax tree, so reworded code in a release or a fork still fits.
"""

import ast
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._errors import UserError
from . import modules
from .marks import marked_block

_ENGINE = f"vllm.{modules.PACKAGE}._engine"


class _Insertion(NamedTuple):
    """New lines that follow `anchor`, with the anchor's indentation."""

    anchor: ast.stmt | ast.expr
    lines: list[str]


class _DoesNotFitError(Exception):
    """vLLM's source does not have the shape that an edit needs."""


def _edit_config(module: ast.Module) -> Iterator[_Insertion]:
    lines = [
        f"from {_ENGINE}.settings import check_settings",
        "",
        "check_settings(self)",
    ]
    yield _Insertion(_last_statement(module, "VllmConfig", "__post_init__"), lines)


def _edit_events(module: ast.Module) -> Iterator[_Insertion]:
    fields = modules.added_fields()
    body = _class(module, "BlockStored").body
    declared = [node for node in body if isinstance(node, ast.AnnAssign)]
    for node in declared:
        name = ast.unparse(node.target)
        if name in fields:
            raise _DoesNotFitError(f"BlockStored already has `{name}`")
    if not declared:
        raise _DoesNotFitError("BlockStored declares no fields")
    yield _Insertion(declared[-1], [line for lines in fields.values() for line in lines])

    # `__hash__` must end in `return hash((...))`, with the closing bracket on a line of its own.
    match _method(module, "BlockStored", "__hash__").body[-1]:
        case ast.Return(ast.Call(ast.Name("hash"), [ast.Tuple([*_, last]) as items])) if (
            items.end_lineno != last.end_lineno
        ):
            yield _Insertion(last, [f"self.{name}," for name in modules.hashed_fields()])
        case _:
            raise _DoesNotFitError("BlockStored.__hash__ does not hash a tuple of one item a line")


def _edit_scheduler(module: ast.Module) -> Iterator[_Insertion]:
    last = _last_statement(module, "Scheduler", "__init__")
    above = module.body[: module.body.index(_class(module, "Scheduler"))]
    imports = [node for node in above if isinstance(node, ast.Import | ast.ImportFrom)]
    if not imports:
        raise _DoesNotFitError("there is no import above Scheduler")
    yield _Insertion(imports[-1], [f"from {_ENGINE}.attach import attach as attach_kvevents"])
    yield _Insertion(last, ["attach_kvevents(self)"])


# The files are written in this order. Each edit needs only the earlier edits, so vLLM still runs if
# the command is interrupted.
_EDITS: dict[str, Callable[[ast.Module], Iterator[_Insertion]]] = {
    "config/vllm.py": _edit_config,
    "distributed/kv_events.py": _edit_events,
    "v1/core/sched/scheduler.py": _edit_scheduler,
}
EDITED_FILES = tuple(_EDITS)


def edited(path: str, stock: bytes) -> bytes:
    """The content of one of vLLM's files with the marked lines added.

    Args:
        path: One of `EDITED_FILES`.
        stock: The file's content without the patch.

    Raises:
        UserError: The patch does not fit the file.
    """
    lines = stock.splitlines(keepends=True)
    newline = b"\r\n" if b"\r\n" in stock else b"\n"
    try:
        insertions = list(_EDITS[path](ast.parse(stock)))
        for anchor, added in insertions:
            assert anchor.end_lineno is not None
            first_line = lines[anchor.lineno - 1]
            last_line = lines[anchor.end_lineno - 1]
            starts_its_line = not first_line[: anchor.col_offset].strip(b" ")
            if not starts_its_line or not last_line.endswith(b"\n"):
                raise _DoesNotFitError(f"no line can be added after line {anchor.end_lineno}")
            after_anchor = last_line[anchor.end_col_offset :]
            if isinstance(anchor, ast.expr) and not after_anchor.startswith(b","):
                raise _DoesNotFitError(f"line {anchor.end_lineno} has no comma after its item")
            lines[anchor.end_lineno - 1] += marked_block(added, anchor.col_offset, newline)
    except (_DoesNotFitError, SyntaxError, ValueError) as error:
        raise UserError(f"the patch does not fit vllm/{path}: {error}") from None
    return b"".join(lines)


def _class(module: ast.Module, name: str) -> ast.ClassDef:
    for node in reversed(module.body):
        if isinstance(node, ast.ClassDef) and node.name == name:
            return node
    raise _DoesNotFitError(f"there is no class {name}")


def _method(module: ast.Module, owner: str, name: str) -> ast.FunctionDef:
    for node in reversed(_class(module, owner).body):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return node
    raise _DoesNotFitError(f"there is no {owner}.{name}")


def _last_statement(module: ast.Module, owner: str, name: str) -> ast.stmt:
    last = _method(module, owner, name).body[-1]
    if isinstance(last, ast.Return | ast.Raise):
        raise _DoesNotFitError(f"a line at the end of {owner}.{name} would never run")
    return last
