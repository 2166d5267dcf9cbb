"""Reads a list of servers again and again, and passes on who is in it."""

import math
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from .lists import ListError, NoAddressError, read_list
from .shared import Shared
from .source import Source

_INTERVAL_TIMEOUTS = 0.4
_MAX_INTERVAL_SECONDS = 2.0


class ListWatch:
    """A server joins when a reading has it, and leaves when two readings in a row lack it.

    Args:
        source: the `dns+http://` or `file:` source.
        shared: what the subscriber's links and watches have in common.
        set_members: is given the servers to follow. It may raise OSError or ValueError.
        is_gone: tells whether a server that is followed no longer answers.
    """

    def __init__(
        self,
        source: Source,
        shared: Shared,
        set_members: Callable[[list[Source]], None],
        is_gone: Callable[[Source], bool],
    ) -> None:
        self.has_been_read = False
        self._source = source
        self._shared = shared
        self._set_members = set_members
        self._is_gone = is_gone
        self._interval = min(_INTERVAL_TIMEOUTS * shared.timeout, _MAX_INTERVAL_SECONDS)
        self._last_reading: list[Source] = []
        self._members: list[Source] | None = None  # as last passed on without an error
        self._reading: Future[list[Source]] | None = None
        self._started_at = -math.inf
        self._last_trouble: str | None = None
        shared.agenda.add(self)

    def pump(self, signalled: object, now: float) -> None:
        """Act on a reading that has ended, and start one if it is due."""
        agenda = self._shared.agenda
        if self._reading is not None and self._reading.done():
            reading = self._reading
            self._reading = None
            self._take(reading)
        if self._reading is None and now >= self._started_at + self._interval:
            known = {member.address for member in self._last_reading}
            self._reading = agenda.run_after(self, partial(read_list, self._source, known))
            self._started_at = now
        if self._reading is None:
            agenda.run_by(self, self._started_at + self._interval)
        elif now < self._started_at + self._shared.timeout:
            agenda.run_by(self, self._started_at + self._shared.timeout)
        else:
            self._keep_list(f"reading it takes over {self._shared.timeout:g} s")

    def leave(self, reason: str) -> None:
        """Stop for good. The servers that no other source names leave too."""
        self._shared.agenda.remove(self)
        self._set_members([])

    def _take(self, reading: Future[list[Source]]) -> None:
        try:
            listed = reading.result()
        except NoAddressError as error:
            # A service that is scaled to zero has no address either, and its servers must go.
            self._last_reading = [each for each in self._last_reading if not self._is_gone(each)]
            self._pass_on(self._last_reading)
            self._keep_list(str(error))
            return
        except (ListError, OSError) as error:
            self._keep_list(str(error))
            return
        self.has_been_read = True
        members = list(dict.fromkeys([*listed, *self._last_reading]))
        self._last_reading = listed
        trouble = self._pass_on(members)
        if trouble is not None:
            self._report(trouble)
        else:
            self._last_trouble = None
            self._shared.settle(self._source.address, f"it lists {_sources(len(listed))} now")

    def _pass_on(self, members: list[Source]) -> str | None:
        """Returns why some of them cannot be followed, if that is so."""
        if members != self._members:
            self._members = None
            try:
                self._set_members(members)
            except (OSError, ValueError) as error:
                return f"not all of its servers are followed: {error}"
            self._members = members
        return None

    def _keep_list(self, cause: str) -> None:
        count = len(self._last_reading)
        outcome = f"Keeping the last list, of {_sources(count)}" if count else "Trying again"
        self._report(f"{cause}. {outcome}")

    def _report(self, trouble: str) -> None:
        if trouble != self._last_trouble:
            self._last_trouble = trouble
            self._shared.report(self._source.address, trouble)


def _sources(count: int) -> str:
    return "1 source" if count == 1 else f"{count:,} sources"
