"""How a server's URL becomes the endpoints of its ranks."""

import contextlib
import http.client
import socket
from http import HTTPStatus
from urllib.parse import urlsplit

import msgspec

from .._wire.frames import for_rank
from . import http_client
from .addresses import server_root, with_brackets
from .credentials import authorization, cause_of_status
from .source import Source, check_endpoint

# vLLM's default endpoint would publish every prompt on all interfaces, at a port that only one
# server of a host can have. With port 0, vLLM binds a free port of VLLM_HOST_IP.
HOW_TO_TURN_EVENTS_ON = (
    "start vLLM with VLLM_HOST_IP=127.0.0.1 and --kv-events-config "
    """'{"enable_kv_cache_events": true, "endpoint": "tcp://*:0", """
    """"replay_endpoint": "tcp://*:0"}'"""
)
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
    endpoint: str
    enable_kv_cache_events: bool = True
    publisher: str | None = "zmq"
    replay_endpoint: str | None = None
    snapshot_endpoint: str | None = None
    topic: str = ""


def discover(server: Source, timeout: float) -> dict[int, Source]:
    """Each rank's endpoints and exact topic. Blocks, so it belongs on a thread."""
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
        reply = http_client.fetch(url, authorization(server), timeout, _MAX_METRICS_BYTES)
        if reply.status == HTTPStatus.OK:
            return reply.body.decode(errors="replace")
    return None


def _fetch_ranks(server: Source, timeout: float) -> dict[int, _Rank]:
    url = server_root(server.address) + "/kv_event_sources"
    try:
        credentials = authorization(server)
    except ValueError as error:
        raise DiscoveryError(str(error)) from None
    # No text of the reply goes into a message, since a gateway may repeat the credentials in it.
    try:
        reply = http_client.fetch(url, credentials, timeout, _MAX_REPLY_BYTES)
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
    """Put the server's host in place of a wildcard, as a number.

    ZMQ would look a name up on the one thread that carries every source's messages.
    """
    host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
    if not endpoint.startswith("tcp://") or host not in _WILDCARDS:
        return endpoint
    found = socket.getaddrinfo(server_host, None, type=socket.SOCK_STREAM)
    # vLLM's `*` is IPv4 only.
    preferred = socket.AF_INET6 if "::" in host else socket.AF_INET
    *_, address = min(found, key=lambda info: (info[0] != preferred, info[4]))
    return f"tcp://{with_brackets(str(address[0]))}:{port}"
