"""Progress on standard error, for work that turns out to take long."""

import sys
import time
from typing import Self

_QUIET_SECONDS = 1.0


class Progress:
    """Call it with the fraction done. A fraction below the last one starts another pass."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._terminal = sys.stderr.isatty()
        self._due = time.monotonic() + _QUIET_SECONDS
        self._done, self._pass = 0.0, 1
        self._shown = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._shown and self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def __call__(self, done: float) -> None:
        self._pass += done < self._done
        self._done = done
        if (now := time.monotonic()) < self._due:
            return
        self._due, self._shown = now + (0.2 if self._terminal else 5), True
        line = f"{self._what}{f', pass {self._pass}' if self._pass > 1 else ''}: {done:.0%}"
        if self._terminal:
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)
