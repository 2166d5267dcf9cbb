"""Compares a vLLM package with its stock and patched forms, and applies or reverts the patch."""

import contextlib
import difflib
import io
import shutil
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from .._errors import UserError
from . import files, marks, modules, tree
from .edits import EDITED_FILES, edited

# The contents of the files that the patch edits or adds, by their paths inside the package.
_Contents = dict[str, bytes]


class State(StrEnum):
    """How much of the patch a tree has. `patch status` prints these values."""

    NOT_APPLIED = "not applied"
    APPLIED = "applied"
    PARTLY_APPLIED = "partly applied"
    OUTDATED = "applied by another version of vllm-kvevents"
    EDITED = "applied, and edited since"


class Status(NamedTuple):
    """A tree's state. For `EDITED`, also each file or `file:line` that was edited."""

    state: State
    edited_places: tuple[str, ...] = ()


def status(package: Path) -> Status:
    """Find out how much of the patch `package`, a `vllm` folder, has. Changes nothing."""
    found = _read(package)
    places = _local_edits(found)
    if places:
        return Status(State.EDITED, tuple(places))
    stock = _stock(found)
    if found == stock:
        return Status(State.NOT_APPLIED)
    try:
        patched = _patched(stock)
    except UserError:  # vLLM was replaced by a release that the patch does not fit
        return Status(State.PARTLY_APPLIED)
    if not _changes(found, patched):
        return Status(State.APPLIED)
    for path, content in found.items():
        is_stock = content == stock.get(path)
        if not is_stock and not _same(content, patched.get(path)):
            return Status(State.OUTDATED)
    return Status(State.PARTLY_APPLIED)


def apply(package: Path) -> bool:
    """Apply, complete or update the patch. Returns whether any file changed."""
    with files.locked(package):
        found = _read_unedited(package)
        patched = _patched(_stock(found))
        tree.check_fit(package)
        return _write(package, _changes(found, patched))


def revert(package: Path) -> bool:
    """Remove the patch, or any part of it. Returns whether any file changed."""
    with files.locked(package):
        found = _read_unedited(package)
        # In the opposite order to `apply`, so that vLLM still runs after an interruption.
        stock = dict(reversed(_stock(found).items()))
        return _write(package, _changes(found, stock))


def diff(package: Path) -> bytes:
    """The patch for `git apply` on a stock tree, whether or not `package` is patched now."""
    stock = _stock(_read_unedited(package))
    patched = _patched(stock)
    tree.check_fit(package)
    paths = sorted(patched, key=lambda path: path not in stock)  # vLLM's own files come first
    return b"".join(_file_diff(f"vllm/{path}", stock.get(path), patched[path]) for path in paths)


def _read(package: Path) -> _Contents:
    """The files that the patch edits, and the files that any version of the patch has added."""
    added = (
        path
        for path in sorted((package / modules.PACKAGE).rglob("*"))
        if path.parent.name != "__pycache__" and path.suffix != files.DRAFT_SUFFIX
    )
    return {
        path.relative_to(package).as_posix(): path.read_bytes()
        for path in (*added, *(package / name for name in EDITED_FILES))
        if path.is_file()
    }


def _read_unedited(package: Path) -> _Contents:
    found = _read(package)
    places = _local_edits(found)
    if places:
        raise UserError(
            f"the patch has local edits, which would be lost: {', '.join(places)}. "
            "Undo them, or move those files and marked lines out of the tree. Nothing was changed."
        )
    return found


def _local_edits(found: _Contents) -> list[str]:
    places = []
    for path, content in found.items():
        if path not in EDITED_FILES:
            if not marks.file_is_intact(content):
                places.append(f"vllm/{path}")
            continue
        line = marks.first_changed_line(content)
        if line is not None:
            places.append(f"vllm/{path}:{line}")
    return places


def _stock(found: _Contents) -> _Contents:
    return {path: marks.without_blocks(found[path]) for path in EDITED_FILES if path in found}


def _patched(stock: _Contents) -> _Contents:
    for path in EDITED_FILES:
        if path not in stock:
            raise UserError(f"the patch does not fit this vLLM, which has no vllm/{path}")
    return modules.copied_modules() | {path: edited(path, stock[path]) for path in EDITED_FILES}


def _same(one: bytes | None, other: bytes | None) -> bool:
    return (
        one is not None
        and other is not None
        and marks.with_unix_newlines(one) == marks.with_unix_newlines(other)
    )


def _changes(found: _Contents, wanted: _Contents) -> dict[str, bytes | None]:
    """The writes in the order of `wanted`, then the removals, so no import is ever left broken."""
    writes = {path: new for path, new in wanted.items() if not _same(found.get(path), new)}
    removals = {path: None for path in found if path not in wanted}
    return {**writes, **removals}


def _write(package: Path, changes: dict[str, bytes | None]) -> bool:
    try:
        files.change(package, {package / path: new for path, new in changes.items()})
    finally:
        with contextlib.suppress(OSError):  # leftover drafts and folders are harmless
            _tidy(package)
    return bool(changes)


def _tidy(package: Path) -> None:
    """Remove the drafts of a killed command, and the patch's folders that hold only bytecode."""
    files.remove_drafts(package / path for path in EDITED_FILES)
    ours = package / modules.PACKAGE
    if ours.is_symlink():
        return
    for draft in list(ours.rglob(f"*{files.DRAFT_SUFFIX}")):
        draft.unlink()
    for folder in sorted(ours.glob("**/"), reverse=True):
        if folder.name == "__pycache__":
            continue
        if all(child.name == "__pycache__" for child in folder.iterdir()):
            shutil.rmtree(folder)


def _file_diff(path: str, old: bytes | None, new: bytes) -> bytes:
    """One file's change in the format of `git diff`. `old` is None for a new file."""
    name = path.encode()
    header = b"diff --git a/%s b/%s\n" % (name, name)
    if old is None:
        header += b"new file mode 100644\n"
    lines = difflib.diff_bytes(
        difflib.unified_diff,
        io.BytesIO(old or b"").readlines(),
        io.BytesIO(new).readlines(),
        b"/dev/null" if old is None else b"a/" + name,
        b"b/" + name,
    )
    return header + b"".join(
        line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
        for line in lines
    )
