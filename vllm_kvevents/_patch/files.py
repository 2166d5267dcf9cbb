"""Changes several files together, or none of them.

A file is replaced by renaming a draft over it. Installers hard-link their files to a shared cache,
so writing to a file in place would change every environment that was made from that cache.
"""

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from .._errors import UserError

DRAFT_SUFFIX = ".kvevents-draft"
_UNCHECKED_BYTECODE = b"\x01\0\0\0"  # the flags of a .pyc that ignores its source (PEP 552)


@contextlib.contextmanager
def locked(package: Path) -> Iterator[None]:
    """Keep other patch commands away from `package`. Fails at once if another is running."""
    descriptor = os.open(package, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another patch command is at work on {package}") from None
        except OSError:
            pass  # some network file systems cannot lock a folder
        yield
    finally:
        os.close(descriptor)


def change(package: Path, contents: Mapping[Path, bytes | None]) -> None:
    """Give the files their new contents, or restore every file if anything fails.

    Every new content is first written to a draft beside its file, and then renamed over the file.

    Args:
        package: vLLM's folder. Nothing outside it is written.
        contents: The new content of each file, in the order of writing. None removes the file.
    """
    for path in contents:
        _check_writable(package, path)
    before = {path: _content(path) for path in contents}
    started: list[Path] = []
    try:
        # A full disk shows here, before any of vLLM's files has changed.
        for path, content in contents.items():
            _write_draft(package, path, content)
        for path, content in contents.items():
            started.append(path)
            _install(path, content)
    except (OSError, KeyboardInterrupt) as error:
        cause = "interrupted" if isinstance(error, KeyboardInterrupt) else str(error)
        try:
            remove_drafts(contents)
            for path in reversed(started):
                if _content(path) != before[path]:
                    _write_draft(package, path, before[path])
                    _install(path, before[path])
        except (OSError, KeyboardInterrupt):
            raise UserError(
                f"{cause}. The patch is partly applied: run `patch apply` or `patch revert`."
            ) from None
        raise UserError(f"{cause}. Nothing was changed.") from None


def remove_drafts(paths: Iterable[Path]) -> None:
    """Remove the draft of each of `paths` that has one."""
    for path in paths:
        if _draft(path).exists():
            _draft(path).unlink()


def _content(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _check_writable(package: Path, path: Path) -> None:
    folder = next(parent for parent in path.parents if parent.exists())
    if not folder.resolve().is_relative_to(package):
        raise UserError(f"{folder} is a link that leaves the package. Nothing was changed.")
    # root may write anywhere, but a folder without write bits is meant to stay unchanged.
    if not os.access(folder, os.W_OK) or not folder.stat().st_mode & 0o222:
        raise UserError(f"{folder} is read-only. Nothing was changed.")


def _draft(path: Path) -> Path:
    return path.with_name(path.name + DRAFT_SUFFIX)


def _write_draft(package: Path, path: Path, content: bytes | None) -> None:
    if content is None:
        return
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir()
            _copy_access(package, folder)
    remove_drafts([path])
    with _draft(path).open("xb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    _copy_access(path if path.exists() else package / "__init__.py", _draft(path))


def _copy_access(model: Path, path: Path) -> None:
    """Give `path` the owner and mode of `model`, whatever this process's user and umask are."""
    status = model.stat()
    with contextlib.suppress(OSError):  # only root can give a file away
        os.chown(path, status.st_uid, status.st_gid)
    path.chmod(stat.S_IMODE(status.st_mode))


def _install(path: Path, content: bytes | None) -> None:
    """Move the draft of `path` into place, or remove the file if `content` is None."""
    for bytecode in (path.parent / "__pycache__").glob(f"{path.stem}.*.pyc"):
        if bytecode.read_bytes()[4:8] == _UNCHECKED_BYTECODE:
            bytecode.unlink()
    if content is None:
        path.unlink()
    else:
        os.replace(_draft(path), path)
