"""Progress on standard error, for work that turns out to take long."""

import sys
import time
from typing import Self

_QUIET_SECONDS = 1.0  # work that ends sooner shows nothing
_TERMINAL_INTERVAL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 5
_ERASE_REST_OF_LINE = "\x1b[K"


class Progress:
    """Call it with the fraction done. A fraction below the last one starts another pass.

    On a terminal it rewrites one line, and erases it at the end. Elsewhere it adds a line each
    time.

    Args:
        activity: The word that the line starts with, such as "reading".
    """

    def __init__(self, activity: str) -> None:
        self._activity = activity
        self._on_terminal = sys.stderr.isatty()
        self._next_print_at = time.monotonic() + _QUIET_SECONDS
        self._fraction_done = 0.0
        self._pass_number = 1
        self._has_printed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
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
        which_pass = f", pass {self._pass_number}" if self._pass_number > 1 else ""
        line = f"{self._activity}{which_pass}: {fraction_done:.0%}"
        if self._on_terminal:
            self._next_print_at = now + _TERMINAL_INTERVAL_SECONDS
            print(f"\r{line}{_ERASE_REST_OF_LINE}", end="", file=sys.stderr, flush=True)
        else:
            self._next_print_at = now + _LOG_INTERVAL_SECONDS
            print(line, file=sys.stderr, flush=True)
