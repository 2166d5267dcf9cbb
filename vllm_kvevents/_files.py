"""Opening the files that users name, with errors that they can act on."""

import contextlib
import os
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from ._errors import UserError


def open_input(path: Path) -> BinaryIO:
    """Open a file to read. A pipe is refused, because callers read their input more than once."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise UserError(f"{path} is not a regular file, and it has to be read more than once")
        return path.open("rb")
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Yield a new file, which replaces `path` when the block ends without an error.

    Until then, `path` is untouched. If it is a symbolic link, its target is replaced.
    """
    if os.path.exists(path) and not os.path.isfile(path):
        raise UserError(f"cannot write {path}: it is not a regular file")
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".kvevents-{os.urandom(6).hex()}.part")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=mode)) as file:
            yield file
        draft.replace(target)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
