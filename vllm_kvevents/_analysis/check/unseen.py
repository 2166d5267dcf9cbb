"""What an input does not show. With any of that missing, `check` calls nothing healthy."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from ..._requests.live import Watch
from ..._requests.servers import WatchedServer
from ..._requests.unlimited import UnlimitedEngine
from .evidence import Evidence

_NAMED_SERVERS = 5


def unseen_in(evidence: Evidence) -> Iterator[str]:
    """A clause for each part of the traffic that the input lacks."""
    source = evidence.source
    if isinstance(source, Watch):
        yield from _unseen_by_watch(source, evidence.was_cut_short)
    else:
        for stream in evidence.coverage.unheard_ranks(getattr(source, "capacities", ())):
            yield f"no events came from {stream}"
    yield from evidence.missing_work


def missing_share(evidence: Evidence) -> float:
    """The share of the traffic that a hit rate from the input's requests leaves out."""
    source = evidence.source
    if isinstance(source, UnlimitedEngine):
        unread = source.unread_rows / max(1, source.rows)
        misrendered = source.rows_of_other_length / max(1, source.rows_with_usage)
        return 1 - (1 - unread) * (1 - misrendered)
    if isinstance(source, Watch):
        ranks = [(each.address, rank) for each in source.servers for rank in each.first.endpoints]
        lost = evidence.coverage.missing_share(ranks, source.ended_at)
        return 1 - (1 - lost) * _watched_share(source)
    return max(evidence.coverage.missing_share(source.capacities), source.unread_share)


def missing_share_of_counters(watch: Watch, evidence: Evidence) -> float:
    """The share of the traffic that a hit rate from the servers' /metrics leaves out."""
    sources = {server.address for server in watch.servers}
    sources |= {stream.source for stream in evidence.summary.streams}
    counted = sum(
        server.served is not None and not _is_inexplicable(server) for server in watch.servers
    )
    return 1 - counted / len(sources) * _watched_share(watch)


def _watched_share(watch: Watch) -> float:
    """A watch that did not start, since no server has events, misses no time."""
    return min(1.0, watch.seconds / watch.planned_seconds) if watch.seconds else 1.0


def _unseen_by_watch(watch: Watch, is_full: bool) -> Iterator[str]:
    if not watch.seconds:
        return
    if _watched_share(watch) < 1:
        cause = "it had as much traffic as it keeps in memory" if is_full else "it was interrupted"
        yield (
            f"the watch ended early, after {watch.seconds:,.0f} of {watch.planned_seconds:,.0f} s, "
            f"since {cause}"
        )
    clauses = list(filter(None, (_unseen_of(server, watch) for server in watch.servers)))
    yield from clauses[:_NAMED_SERVERS]
    if len(clauses) > _NAMED_SERVERS:
        yield f"{len(clauses) - _NAMED_SERVERS:,} more servers were not seen in full"


def _unseen_of(server: WatchedServer, watch: Watch) -> str | None:
    address = server.address
    served = server.served
    if not server.first.sends_events:
        return f"{address} sends no events"
    if server.unheard_endpoints:
        endpoints = ", ".join(server.unheard_endpoints)
        start = f"no events of {address} came from {endpoints}"
        if served and served.requests:
            start += f", while its /metrics counted {served.requests:,} requests"
        return f"{start}. {_how_to_reach(server, watch)}"
    if _is_inexplicable(server):
        return (
            f"the /metrics of {address} do not match the events from "
            f"{', '.join(server.first.endpoints.values())}. If that address is a proxy or a load "
            "balancer, give the servers behind it. Otherwise that port leads to another engine"
        )
    if server.disagrees and served:
        return (
            f"the events of {address} show {server.events.prompt_tokens:,} prompt tokens, and its "
            f"/metrics {served.prompt_tokens:,}"
        )
    return None


def _how_to_reach(server: WatchedServer, watch: Watch) -> str:
    for other in watch.servers:
        if other is not server and other.events.ranks and server.shares_an_endpoint_with(other):
            return f"{other.address} advertises the same port. Give each server ports of its own"
    port = urlsplit(server.unheard_endpoints[0]).port
    if port is None:
        return "That socket can be reached only on the server's own host"
    return (
        f"Open port {port} to this machine, as with `docker -p {port}:{port}`, or run this beside "
        "the server. If its address is a proxy, give the servers behind it"
    )


def _is_inexplicable(server: WatchedServer) -> bool:
    """Every rank was heard with no loss, and yet the events are not those that /metrics counts."""
    is_whole = not (server.unheard_endpoints or server.events.has_losses)
    return server.is_a_proxy or (server.first.sends_events and is_whole and server.disagrees)
