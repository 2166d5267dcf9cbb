"""Messages and progress on standard error. A message that cannot be written is dropped."""

import contextlib
import io
import os
import select
import sys
import time
from typing import Self

from .._text import printable

_PATIENCE_MS = 1000
_QUIET_SECONDS = 1.0  # work that ends sooner shows nothing
_TERMINAL_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 5
_ERASE_REST_OF_LINE = "\x1b[K"


def note(text: str) -> None:
    """Print `text` on standard error with control characters escaped, as it may be untrusted."""
    _write(printable(text) + "\n")


class _NonBlockingLog:
    """Like `note`, for a command that has to keep up with its engines.

    If nobody reads standard error, the log waits once, for `_PATIENCE_MS`. After that it drops
    lines without waiting. The next line that gets through says how many were dropped.
    """

    def __init__(self) -> None:
        self._lost = 0

    def __call__(self, text: str) -> None:
        lost = f"{self._lost:,} lines of this log could not be written\n" if self._lost else ""
        # A pipe that has any room takes PIPE_BUF bytes without blocking.
        max_bytes = select.PIPE_BUF - len(lost) - 1
        line = printable(text).encode()[:max_bytes].decode(errors="ignore")
        patience_ms = 0 if self._lost else _PATIENCE_MS
        if _has_room(patience_ms) and _write(f"{lost}{line}\n"):
            self._lost = 0
        else:
            self._lost += 1


log = _NonBlockingLog()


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
    """Write to standard error, and return whether that worked."""
    if sys.stderr is None:  # the process was started with standard error closed
        return False
    descriptor = _descriptor()
    try:
        if descriptor is None:
            sys.stderr.write(text)
            return True
        # Bypass Python's buffer. If flushing the buffer failed, the exit status would change.
        rest = text.encode(sys.stderr.encoding, errors="backslashreplace")
        while rest:
            written = os.write(descriptor, rest)
            rest = rest[written:]
    except (OSError, ValueError):
        return False
    return True


class ProgressLine:
    """Shows progress. Call the object with the fraction done. A lower fraction starts another pass.

    On a terminal, one line is rewritten and at the end erased. Elsewhere each report is a line.

    Args:
        activity: The word that the line starts with, such as "reading".
        later: The word for the passes after the first, if it differs.
    """

    def __init__(self, activity: str, later: str | None = None) -> None:
        self._activity = activity
        self._later = later
        self._on_terminal = sys.stderr.isatty()
        self._next_print_at = time.monotonic() + _QUIET_SECONDS
        self._fraction_done = 0.0
        self._pass_number = 1
        self._has_printed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.erase()

    def erase(self) -> None:
        """Take the line off a terminal, to make room for other output."""
        if self._has_printed and self._on_terminal:
            print(f"\r{_ERASE_REST_OF_LINE}", end="", file=sys.stderr, flush=True)

    def __call__(self, fraction_done: float) -> None:
        if fraction_done < self._fraction_done:
            self._pass_number += 1
        self._fraction_done = fraction_done
        now = time.monotonic()
        if now < self._next_print_at:
            return
        self._has_printed = True
        if self._pass_number == 1:
            activity = self._activity
        else:
            activity = self._later or f"{self._activity}, pass {self._pass_number}"
        line = f"{activity}: {fraction_done:.0%}"
        if self._on_terminal:
            self._next_print_at = now + _TERMINAL_INTERVAL_SECONDS
            print(f"\r{line}{_ERASE_REST_OF_LINE}", end="", file=sys.stderr, flush=True)
        else:
            self._next_print_at = now + _LOG_INTERVAL_SECONDS
            print(line, file=sys.stderr, flush=True)
