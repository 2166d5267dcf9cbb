"""Asks a server for the endpoints of its ranks, and keeps a link to each rank."""

import contextlib
import http.client
import math
import random
import socket
from concurrent.futures import Future
from functools import partial
from http import HTTPStatus
from urllib.parse import urlsplit

import msgspec

from .._text import HOW_TO_TURN_EVENTS_ON
from .._wire import for_rank
from ..updates import Restarted, StreamId, Trouble
from .addresses import identity, server_root, with_brackets
from .http_client import authorization, cause_of_status, fetch
from .link import EndpointLink
from .shared import PER_STREAM, SharedState
from .source import Source, check_endpoint

_MAX_REPLY_BYTES = 1 << 20
_MAX_METRICS_BYTES = 16 << 20
_WILDCARDS = ("*", "0.0.0.0", "[::]", "::")
_NO_DISCOVERY = (
    "It needs vLLM 0.32 or later, and any gateway must pass that path on: "
    "for other servers, give the ZMQ endpoint"
)


class DiscoveryError(Exception):
    """The server cannot be followed. The message names the likely cause."""


class EventsOffError(DiscoveryError):
    """The server publishes no KV cache events."""


class _Rank(msgspec.Struct):
    """One rank in the reply of /kv_event_sources."""

    endpoint: str
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"
    replay_endpoint: str | None = None
    snapshot_endpoint: str | None = None
    topic: str = ""


def discover(server: Source, timeout: float) -> dict[int, Source]:
    """Each rank's endpoints and exact topic. This call blocks, so make it on another thread."""
    ranks = {
        number: rank
        for number, rank in _fetch_ranks(server, timeout).items()
        if rank.enable_kv_cache_events and rank.publisher == "zmq"
    }
    if not ranks:
        raise EventsOffError(f"KV cache events are off: {HOW_TO_TURN_EVENTS_ON}")
    host = urlsplit(server.address).hostname or ""
    found = {}
    for number, rank in ranks.items():
        if not rank.topic.startswith(server.topic):
            raise DiscoveryError(f"wrong topic: it sends {rank.topic!r}, not {server.topic!r}")
        replay = for_rank(server.replay, number) if server.replay else rank.replay_endpoint
        snapshot = for_rank(server.snapshot, number) if server.snapshot else rank.snapshot_endpoint
        try:
            address = rank.endpoint if server.bind else _resolve(rank.endpoint, host)
            check_endpoint(address, binding=server.bind)
            found[number] = Source(
                address,
                replay=replay and _resolve(replay, host),
                snapshot=snapshot and _resolve(snapshot, host),
                topic=rank.topic,
                bind=server.bind,
            )
        except (OSError, ValueError) as error:
            raise DiscoveryError(f"rank {number} has an unusable endpoint: {error}") from None
    return found


def fetch_metrics(server: Source, timeout: float) -> str | None:
    """The text of the server's /metrics, if it can be had. Blocks, like `discover`."""
    url = server_root(server.address) + "/metrics"
    with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
        reply = fetch(url, authorization(server), timeout, _MAX_METRICS_BYTES)
        if reply.status == HTTPStatus.OK:
            return reply.body.decode(errors="replace")
    return None


def _fetch_ranks(server: Source, timeout: float) -> dict[int, _Rank]:
    url = server_root(server.address) + "/kv_event_sources"
    try:
        credentials = authorization(server)
    except ValueError as error:
        raise DiscoveryError(str(error)) from None
    # No error message quotes the reply, since a gateway's reply may repeat the credentials.
    try:
        reply = fetch(url, credentials, timeout, _MAX_REPLY_BYTES)
    except TimeoutError:
        raise DiscoveryError(
            f"the server cannot be reached: timed out, with no whole reply in {timeout:g} s"
        ) from None
    except OSError as error:
        raise DiscoveryError(f"the server cannot be reached: {error}") from None
    except (http.client.HTTPException, ValueError):
        raise DiscoveryError(
            "the reply is not HTTP. If this is a ZMQ port, write the source as tcp://HOST:PORT"
        ) from None
    if reply.status != HTTPStatus.OK:
        cause = cause_of_status(reply.status, sent_credentials=credentials is not None)
        if reply.status == HTTPStatus.NOT_FOUND:
            cause = _NO_DISCOVERY
        raise DiscoveryError(f"/kv_event_sources gives HTTP {reply.status}. {cause}")
    try:
        return msgspec.json.decode(reply.body, type=dict[int, _Rank])
    except (msgspec.DecodeError, RecursionError, ValueError) as error:
        raise DiscoveryError(f"/kv_event_sources is not vLLM's: {error}") from None


def _resolve(endpoint: str, server_host: str) -> str:
    """Replace a wildcard in the endpoint with the IP address of the server's host.

    Given a host name, ZMQ would look it up on the one thread that carries every source's messages.
    """
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    if not endpoint.startswith("tcp://") or host not in _WILDCARDS:
        return endpoint
    found = socket.getaddrinfo(server_host, None, type=socket.SOCK_STREAM)
    # vLLM's `*` is IPv4 only.
    preferred = socket.AF_INET6 if "::" in host else socket.AF_INET
    in_preferred = [info for info in found if info[0] == preferred]
    socket_address = min(info[4] for info in in_preferred or found)
    return f"tcp://{with_brackets(str(socket_address[0]))}:{port}"


# The time between two look-ups of a server, as a multiple of the subscriber's timeout. A connected
# server is still asked now and then, since ranks can be added.
_WHILE_BROKEN = 0.2
_WHILE_CONNECTED = 6
# In a fleet of more streams than this, each server is asked more rarely, so the total cost is flat.
_STREAMS_AT_FULL_RATE = 64
# Each server waits a random share of the time, so that a fleet is not asked all at once.
_LEAST_SHARE_OF_WAIT = 0.8


class ServerWatch:
    """Asks a server for its ranks now and then, and opens, moves and closes links to match.

    The caller reserves the file descriptors of the first rank, and the watch those of any further
    rank. The caller may replace `server` to change the login.
    """

    def __init__(self, server: Source, shared: SharedState) -> None:
        self.server = server
        self._shared = shared
        self._links: dict[StreamId, EndpointLink] = {}
        self._dropped: set[StreamId] = set()
        self._further_ranks = 0  # the ranks for which this watch has reserved descriptors
        self._lookup: Future[dict[int, Source]] | None = None
        self._looked_at = -math.inf
        self._while_connected = _WHILE_CONNECTED * random.uniform(_LEAST_SHARE_OF_WAIT, 1)
        # The streams whose connections broke since the last successful look-up.
        self._broken: set[StreamId] = set()
        self._last_trouble: str | None = None
        self._repeated_source: str | None = None
        shared.agenda.add(self)

    def pump(self, signalled: object, now: float) -> None:
        """Act on a look-up that has ended, and start one if it is due."""
        if self._lookup is not None:
            if not self._lookup.done():
                return
            lookup = self._lookup
            self._lookup = None
            self._looked_at = now
            self._take(lookup, now)
        connected = self._links and all(link.connected for link in self._links.values())
        if connected and not self._broken and not self._last_trouble:
            stretch = max(1, len(self._shared.links) / _STREAMS_AT_FULL_RATE)
            wait = stretch * self._while_connected
        else:
            wait = _WHILE_BROKEN
        due_at = self._looked_at + wait * self._shared.timeout
        if now < due_at:
            self._shared.agenda.run_by(self, due_at)
        else:
            look_up = partial(discover, self.server, self._shared.timeout)
            self._lookup = self._shared.agenda.run_after(self, look_up)

    def is_gone(self, now: float) -> bool:
        """Whether the last look-up failed, and every engine of the server is gone too."""
        if self._last_trouble is None:
            return False
        return all(link.is_gone(now) for link in self._links.values())

    def leave(self, reason: str) -> None:
        """Stop for good, and say that each stream has left."""
        self._shared.agenda.remove(self)
        for stream in list(self._links):
            self._drop(stream, reason)
        self._reserve_for(0)

    def _take(self, lookup: Future[dict[int, Source]], now: float) -> None:
        try:
            self._follow(lookup.result(), now)
            self._last_trouble = None
        except (DiscoveryError, OSError) as error:
            if str(error) != self._last_trouble:
                self._last_trouble = str(error)
                self._shared.report(self.server.address, str(error))
            self._doubt_broken_links()

    def _follow(self, ranks: dict[int, Source], now: float) -> None:
        """Open, move and close links to match the ranks that a look-up found."""
        name = self.server.address
        wanted = {}
        repeated_source = None
        for rank, source in ranks.items():
            stream = StreamId(name, rank, source.topic)
            other = self._other_source_at(source)
            if other is None:
                wanted[stream] = source
                continue
            repeated_source = other
            if stream in self._links:
                self._drop(stream, f"{other} has the same endpoint")
        if repeated_source not in (None, self._repeated_source):
            reason = f"it has the same endpoints as {repeated_source}, so they are followed once"
            self._shared.emit(Trouble(name, reason, settled=True))
        self._repeated_source = repeated_source
        for stream in self._links.keys() - wanted.keys():
            self._drop(stream, "the server no longer has this rank")
        self._reserve_for(len(wanted))
        for stream, source in wanted.items():
            self._follow_rank(stream, source, now)
        self._broken.clear()

    def _follow_rank(self, stream: StreamId, source: Source, now: float) -> None:
        link = self._links.get(stream)
        if link is None:
            on_break = partial(self._note_break, stream)
            self._links[stream] = EndpointLink(
                stream.source, source, self._shared, now, stream, on_break
            )
            if stream in self._dropped:  # the new link follows the stream from its start
                self._dropped.remove(stream)
                self._shared.emit(Restarted(stream))
            return
        link.is_doubted = False
        if link.source != source:
            try:
                link.move(source, now)
            except OSError as error:
                self._drop(stream, str(error))
                raise

    def _other_source_at(self, source: Source) -> str | None:
        """The name of another source that already follows this endpoint and topic, if any.

        That happens when one server is given under two names.
        """
        for link in self._shared.links.get(identity(source.address), ()):
            is_other = link.name != self.server.address and not link.is_doubted
            if is_other and source.topic.startswith(link.source.topic):
                return link.name
        return None

    def _doubt_broken_links(self) -> None:
        """After a failed look-up, drop each broken link whose endpoint another server now has."""
        for stream in self._broken & self._links.keys():
            link = self._links[stream]
            link.is_doubted = True
            other = self._other_source_at(link.source)
            if other is not None:
                self._drop(stream, f"its endpoint now belongs to {other}")

    def _note_break(self, stream: StreamId) -> None:
        self._broken.add(stream)
        self._shared.agenda.run_next_turn(self)

    def _reserve_for(self, ranks: int) -> None:
        further = max(0, ranks - 1)
        self._shared.descriptors.reserve(PER_STREAM * (further - self._further_ranks))
        self._further_ranks = further

    def _drop(self, stream: StreamId, reason: str) -> None:
        self._links.pop(stream).leave(reason)
        self._dropped.add(stream)
