"""Keeps a link to each rank of a server, through restarts that move its endpoints."""

import threading
from concurrent.futures import Future

from ..updates import Gap, Restarted, Stale, StreamId, Trouble
from .discovery import DiscoveryError, discover
from .link import Link, Shared
from .source import Source

# In timeouts. A connected server is still asked now and then, since ranks can be added.
_WHILE_BROKEN = 0.2
_WHILE_CONNECTED = 6


class ServerWatch:
    """Asks a server for its ranks now and then, and opens, moves and closes `links` to match."""

    def __init__(self, server: Source, shared: Shared) -> None:
        self.links: dict[StreamId, Link] = {}
        self._server = server
        self._shared = shared
        self._dropped: set[StreamId] = set()
        self._lookup: Future[dict[int, Source]] | None = None
        self._looked_at = float("-inf")
        self._last_trouble: str | None = None

    def pump(self, now: float) -> None:
        """Start a look-up if one is due, or act on one that has ended."""
        if self._lookup is None:
            whole = self.links and all(link.connected for link in self.links.values())
            wait = _WHILE_CONNECTED if whole and not self._last_trouble else _WHILE_BROKEN
            if now - self._looked_at >= wait * self._shared.timeout:
                self._lookup = Future()
                # Not an executor, whose threads would hold up the interpreter's exit.
                threading.Thread(target=self._look, args=(self._lookup,), daemon=True).start()
        elif self._lookup.done():
            lookup = self._lookup
            self._lookup = None
            self._looked_at = now
            try:
                self._follow(lookup.result(), now)
                self._last_trouble = None
            except (DiscoveryError, OSError) as error:
                if str(error) != self._last_trouble:
                    self._last_trouble = str(error)
                    self._shared.emit(Trouble(self._server.address, str(error)))

    def _look(self, lookup: Future[dict[int, Source]]) -> None:
        try:
            lookup.set_result(discover(self._server, self._shared.timeout))
        except Exception as error:
            lookup.set_exception(error)

    def _follow(self, ranks: dict[int, Source], now: float) -> None:
        name = self._server.address
        wanted = {StreamId(name, rank, source.topic): source for rank, source in ranks.items()}
        for stream in self.links.keys() - wanted.keys():
            self._drop(stream, "the server no longer has this rank")
        for stream, source in wanted.items():
            link = self.links.get(stream)
            if link is None:
                self.links[stream] = Link(name, source, self._shared, now, stream)
                if stream in self._dropped:  # it is followed from its start again
                    self._dropped.remove(stream)
                    self._shared.emit(Restarted(stream))
            elif link.source != source:
                try:
                    link.move(source, now)
                except OSError as error:
                    self._drop(stream, str(error))
                    raise

    def _drop(self, stream: StreamId, reason: str) -> None:
        self.links.pop(stream).close()
        self._dropped.add(stream)
        self._shared.emit(Stale(stream, reason))
        self._shared.emit(Gap(stream, None, reason))
