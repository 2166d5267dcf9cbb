"""How a server's URL becomes the endpoints of its ranks."""

import http.client
import socket
import urllib.error
import urllib.request
from dataclasses import replace
from urllib.parse import urlsplit

import msgspec

from .._wire.frames import for_rank
from .source import Source

_MAX_REPLY_BYTES = 1 << 20
_WILDCARDS = ("*", "0.0.0.0", "[::]", "::")
# The event sockets cannot go through an HTTP proxy, so discovery does not either.
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class DiscoveryError(Exception):
    """The server cannot be followed. The message names the likely cause."""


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
        for number, rank in _fetch_ranks(server.address, timeout).items()
        if rank.enable_kv_cache_events and rank.publisher == "zmq"
    }
    if not ranks:
        raise DiscoveryError(
            "KV cache events are off: start vLLM with "
            "--kv-events-config '{\"enable_kv_cache_events\": true}'"
        )
    host = urlsplit(server.address).hostname or ""
    found = {}
    for number, rank in ranks.items():
        if not rank.topic.startswith(server.topic):
            raise DiscoveryError(f"wrong topic: it sends {rank.topic!r}, not {server.topic!r}")
        replay = for_rank(server.replay, number) if server.replay else rank.replay_endpoint
        snapshot = for_rank(server.snapshot, number) if server.snapshot else rank.snapshot_endpoint
        try:
            found[number] = replace(
                server,
                address=rank.endpoint if server.bind else _resolve(rank.endpoint, host),
                replay=replay and _resolve(replay, host),
                snapshot=snapshot and _resolve(snapshot, host),
                topic=rank.topic,
            )
        except (OSError, ValueError) as error:
            raise DiscoveryError(f"rank {number} has an unusable endpoint: {error}") from None
    return found


def _fetch_ranks(url: str, timeout: float) -> dict[int, _Rank]:
    url = url.rstrip("/").removesuffix("/v1") + "/kv_event_sources"
    try:
        with _direct.open(url, timeout=timeout) as response:
            return msgspec.json.decode(response.read(_MAX_REPLY_BYTES), type=dict[int, _Rank])
    except urllib.error.HTTPError as error:
        raise DiscoveryError(
            f"/kv_event_sources gives HTTP {error.code}. It needs vLLM 0.32 or later: "
            "for other servers, give the ZMQ endpoint"
        ) from None
    except (OSError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", error)
        raise DiscoveryError(f"the server cannot be reached: {cause}") from None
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
    family, *_, address = min(found, key=lambda info: (info[0] != preferred, info[4]))
    return (
        f"tcp://[{address[0]}]:{port}"
        if family == socket.AF_INET6
        else f"tcp://{address[0]}:{port}"
    )
