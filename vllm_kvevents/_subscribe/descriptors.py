"""Makes sure that the process may open the files that its sockets will need."""

import contextlib
import os
import resource

# ZMQ takes one for each socket and one for each connection. The monitor is a pair of sockets.
# So the live connection takes four, and pings take as many again. Replays take fewer.
PER_STREAM = 8
_SPARE = 48  # for ZMQ's threads, look-ups, and the program's own files


class Descriptors:
    """Counts what one subscriber has reserved, and raises the soft limit to fit."""

    def __init__(self) -> None:
        self._needed = _SPARE
        with contextlib.suppress(OSError):
            self._needed += len(os.listdir("/dev/fd"))

    def check(self, count: int) -> None:
        """Raise OSError, with the number needed, unless `count` more can be reserved."""
        needed = self._needed + count
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        # With twice the need, every server can be looked up and reconnected at once.
        wanted = 2 * needed if hard == resource.RLIM_INFINITY else min(2 * needed, hard)
        if soft == resource.RLIM_INFINITY:
            return
        if soft < wanted:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                soft = wanted
        if soft < needed:
            raise OSError(
                f"following these sources takes {needed} open files, and the limit is {soft}. "
                "Raise the hard limit (ulimit -Hn), or share the sources among several processes"
            )

    def reserve(self, count: int) -> None:
        """Count `count` more, or raise OSError as `check` does. A negative count gives back."""
        if count > 0:
            self.check(count)
        self._needed += count
