"""Messages for the user on standard error. One that cannot be written is lost, and ends nothing."""

import contextlib
import io
import os
import select
import sys

from .._text import printable

_PATIENCE_MS = 1000


def note(text: str) -> None:
    """Print `text` on standard error with control characters escaped, as it may be untrusted."""
    _write(printable(text) + "\n")


class _Log:
    """`note` for a command that has to keep up with its engines.

    If nobody reads the log, it waits once. Then it drops lines, and later says how many.
    """

    def __init__(self) -> None:
        self._lost = 0

    def __call__(self, text: str) -> None:
        lost = f"{self._lost:,} lines of this log could not be written\n" if self._lost else ""
        # A pipe that has any room takes this many bytes without blocking.
        line = printable(text).encode()[: select.PIPE_BUF - len(lost) - 1].decode(errors="ignore")
        if _has_room(0 if self._lost else _PATIENCE_MS) and _write(f"{lost}{line}\n"):
            self._lost = 0
        else:
            self._lost += 1


log = _Log()


def _descriptor() -> int | None:
    with contextlib.suppress(AttributeError, io.UnsupportedOperation, ValueError):
        return sys.stderr.fileno()
    return None


def _has_room(patience_ms: int) -> bool:
    descriptor = _descriptor()
    if descriptor is None:
        return True
    poll = select.poll()
    poll.register(descriptor, select.POLLOUT)
    return bool(poll.poll(patience_ms))


def _write(text: str) -> bool:
    """Returns whether it was written."""
    if sys.stderr is None:  # the process was started with it closed
        return False
    descriptor = _descriptor()
    try:
        if descriptor is None:
            sys.stderr.write(text)
            return True
        # Past Python's buffer, whose failure to flush would spoil the exit status.
        rest = text.encode(sys.stderr.encoding, errors="backslashreplace")
        while rest:
            rest = rest[os.write(descriptor, rest) :]
    except (OSError, ValueError):
        return False
    return True
