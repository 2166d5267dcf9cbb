"""What `check` did not see or did not try. With any of that, `check` calls nothing healthy."""

from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from .._analysis.check import Advice
from .._requests.run import Run, WatchedTime
from .plan import left_out_changes
from .summary import missing_work

if TYPE_CHECKING:
    from .._requests.servers import WatchedServer

_NAMED_SERVERS = 5


def unseen_traffic(run: Run) -> Iterator[str]:
    """A clause for each part of the traffic that the run lacks."""
    if run.watched and run.watched.seconds:
        yield from _early_end(run.watched)
        clauses = list(filter(None, (_unseen_of(server, run) for server in run.servers)))
        yield from clauses[:_NAMED_SERVERS]
        if len(clauses) > _NAMED_SERVERS:
            yield f"{len(clauses) - _NAMED_SERVERS:,} more servers were not seen in full"
    for stream in run.losses.unheard_ranks:
        yield f"no events came from {stream}"
    yield from (flaw for flaw in run.flaws if flaw not in run.harmless_flaws)
    yield from missing_work(run)


def untried_changes(advice: Advice) -> Iterator[str]:
    """A clause for each change that the replays left out."""
    if advice.failure is not None:
        yield f"the replays on vLLM's scheduler failed: {advice.failure}"
    if advice.was_interrupted:
        yield "no change was replayed, since the replays were interrupted"
    for study in advice.studies:
        yield from left_out_changes(study)
        if not study.replayer.knows_tier and study.could_use_more_room:
            yield "the offload tier's rules are not known, so other sizes of it were not tried"


def _early_end(watched: WatchedTime) -> Iterator[str]:
    if watched.share < 1:
        times = f"{watched.seconds:,.0f} of {watched.planned_seconds:,.0f} s"
        yield f"the watch ended early, after {times}, since it was interrupted"


def _unseen_of(server: "WatchedServer", run: Run) -> str | None:
    address = server.address
    served = server.served
    if not server.first.sends_events:
        return f"{address} sends no events"
    if server.unheard_endpoints:
        clause = f"no events of {address} came from {', '.join(server.unheard_endpoints)}"
        if served and served.requests:
            clause += f", while its /metrics counted {served.requests:,} requests"
        return f"{clause}. {_how_to_reach(server, run)}"
    if server.is_a_stranger:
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


def _how_to_reach(server: "WatchedServer", run: Run) -> str:
    for other in run.servers:
        if other is not server and other.events.ranks and server.shares_an_endpoint_with(other):
            return f"{other.address} advertises the same port. Give each server ports of its own"
    port = urlsplit(server.unheard_endpoints[0]).port
    if port is None:
        return "That socket can be reached only on the server's own host"
    return (
        f"Open port {port} to this machine, as with `docker -p {port}:{port}`, or run this beside "
        "the server. If its address is a proxy, give the servers behind it"
    )
