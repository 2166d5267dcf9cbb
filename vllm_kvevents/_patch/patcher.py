"""Compares a vLLM package with its stock and patched forms, and moves it to either."""

import contextlib
import shutil
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from .._errors import UserError
from . import files, marks, modules, tree
from .edits import EDITED_FILES, edited
from .unified import file_diff

# By path inside the package: the files that the patch edits or adds.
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
    """Remove whatever there is of the patch. Returns whether any file changed."""
    with files.locked(package):
        found = _read_unedited(package)
        # In the opposite order to `apply`, so that vLLM still runs at every stage.
        stock = dict(reversed(_stock(found).items()))
        return _write(package, _changes(found, stock))


def diff(package: Path) -> bytes:
    """The patch for `git apply` on a stock tree, whether or not `package` is patched now."""
    stock = _stock(_read_unedited(package))
    patched = _patched(stock)
    tree.check_fit(package)
    paths = sorted(patched, key=lambda path: path not in stock)  # what needs review comes first
    return b"".join(file_diff(f"vllm/{path}", stock.get(path), patched[path]) for path in paths)


def _read(package: Path) -> _Contents:
    """The files that the patch edits, and those that any version of it has added."""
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
    return modules.copies() | {path: edited(path, stock[path]) for path in EDITED_FILES}


def _same(one: bytes | None, other: bytes | None) -> bool:
    return (
        one is not None
        and other is not None
        and marks.with_unix_newlines(one) == marks.with_unix_newlines(other)
    )


def _changes(found: _Contents, wanted: _Contents) -> dict[str, bytes | None]:
    """Writes in the order of `wanted`, then removals: nothing goes while it is imported."""
    writes = {path: new for path, new in wanted.items() if not _same(found.get(path), new)}
    removals = {path: None for path in found if path not in wanted}
    return {**writes, **removals}


def _write(package: Path, changes: dict[str, bytes | None]) -> bool:
    try:
        files.change(package, {package / path: new for path, new in changes.items()})
    finally:
        with contextlib.suppress(OSError):  # what stays behind is harmless
            _tidy(package)
    return bool(changes)


def _tidy(package: Path) -> None:
    """Remove a killed run's drafts, and those of our folders that hold only bytecode."""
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
