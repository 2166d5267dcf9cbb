"""Today's figures of an input, what to change, and what is left unknown."""

import math
from collections.abc import Callable, Iterable, Iterator

from ..._requests.live import Watch
from ..._requests.servers import sum_of
from ..._requests.unlimited import UnlimitedEngine
from ..._subscribe.discovery import HOW_TO_TURN_EVENTS_ON
from ..plan.on_scheduler import Schedulers
from ..plan.planner import LEAST_GAIN_POINTS
from ..plan.results import Plan
from .evidence import Evidence
from .gains import LEAST_REQUESTS, Gains
from .gate import Standing
from .results import KINDS, Action, Check
from .unseen import missing_share, missing_share_of_counters, unseen_in

_LEAST_LOGGED_REQUESTS = 2  # a log is the same whenever it is read
_GOOD_REQUESTS = 100


def standing_of(evidence: Evidence) -> Standing:
    """Today's figures, from the engines' records or else from their /metrics."""
    summary = evidence.summary
    source = evidence.source
    hit_tokens, prompt_tokens = summary.prompts.hit_rate_terms() or (None, None)
    check = Check(
        read_as="",
        requests=summary.prompts.requests if evidence.requests else 0,
        seconds=(summary.end or 0) - (summary.start or 0),
        prompt_tokens=prompt_tokens,
        hit_tokens=hit_tokens,
        unseen=list(_sentences(unseen_in(evidence))),
    )
    least = LEAST_REQUESTS
    missing = missing_share(evidence)
    if isinstance(source, UnlimitedEngine):
        least = _LEAST_LOGGED_REQUESTS
        check.read_as = f"from {source.name}, in an unlimited cache"
        if not source.has_tokens and source.measured["requests"] == check.requests:
            check.read_as = f"from {source.name}, with the hits that it gives"
            check.hit_tokens = source.measured["hit_tokens"]
    else:
        servers = len(summary.streams)
        check.read_as = f"on {servers:,} server{'s' * (servers != 1)}"
    if isinstance(source, Watch):
        check.seconds = source.seconds
        if evidence.is_stock or not source.seconds or _events_fall_short(source):
            _take_counters(check, source)
            missing = missing_share_of_counters(source, evidence)
    breaks = (summary.diagnosis and summary.diagnosis.breaks) or []
    requests = evidence.requests if check.requests is None else check.requests
    return Standing(check, breaks, is_enough=requests >= least, missing_share=missing)


def _events_fall_short(watch: Watch) -> bool:
    with_counters = (server for server in watch.servers if server.first.counters)
    return any(server.disagrees or not server.first.sends_events for server in with_counters)


def _take_counters(check: Check, watch: Watch) -> None:
    counters = sum_of(server.served for server in watch.servers)
    check.read_as = "by the servers' /metrics"
    if not (counters and counters.prompt_tokens):
        counters = sum_of(server.last.counters for server in watch.servers)
        check.read_as = "since the servers started, by their /metrics"
        check.seconds = 0.0
    check.requests, check.prompt_tokens, check.hit_tokens = counters or (None, None, None)


def advise(
    evidence: Evidence,
    standing: Standing,
    schedulers: Schedulers | None,
    progress: Callable[[float], None],
    *,
    with_curves: bool = False,
) -> list[Plan]:
    """Fill in the standing's actions, verdict and notes. Returns the plans behind them."""
    check = standing.check
    source = evidence.source
    notes = list(_steps_that_tell_more(evidence))
    plans: list[Plan] = []
    if isinstance(source, Watch) and not source.seconds:
        check.notes = notes
        return plans
    is_a_server = not isinstance(source, UnlimitedEngine)
    lacks_requests = is_a_server and evidence.requests < LEAST_REQUESTS and not evidence.is_stock
    if check.unseen and lacks_requests and (standing.is_enough or not evidence.requests):
        check.verdict = "The events show too little of the traffic to rank changes."
    elif not standing.is_enough:
        check.verdict = _too_little(check, evidence)
    else:
        if is_a_server or source.has_tokens:
            gains = Gains(evidence, schedulers, progress, with_curves=with_curves)
            found, plans = gains.actions, gains.plans
            check.unseen += _sentences(gains.untried)
            notes += _doubts(gains, evidence)
        else:
            found = list(_of_a_trace(check, evidence))
        check.actions = _ranked(found, check, evidence)
        if not check.actions:
            check.verdict = _nothing_gains(check, evidence, was_replayed=bool(plans))
    summary = evidence.summary
    notes += _sentences([*summary.incomplete, *summary.notes])
    if summary.diagnosis and source.has_tokens:
        notes += summary.diagnosis.notes
    check.notes = list(dict.fromkeys([*check.unseen, *notes]))
    return plans


def _of_a_trace(check: Check, evidence: Evidence) -> Iterator[Action]:
    saved_tokens = (evidence.summary.prompts.hit_tokens or 0) - (check.hit_tokens or 0)
    if saved_tokens > 0:
        yield Action(
            kind="routing",
            what="Route each request to its prefix, and evict nothing",
            how="A trace does not show which of the two is missing. Check the servers themselves.",
            saved_tokens=saved_tokens,
            at_most=True,
        )


def _ranked(found: list[Action], check: Check, evidence: Evidence) -> list[Action]:
    computed = evidence.summary.origins["new"].tokens
    if check.prompt_tokens is not None and check.hit_tokens is not None:
        computed = check.prompt_tokens - check.hit_tokens
    for action in (*found, *(each.then for each in found if each.then)):
        action.saved_tokens = min(action.saved_tokens, computed)
        action.saved_share = action.saved_tokens / max(1, computed)
        if check.hit_tokens is not None:
            action.hit_tokens = check.hit_tokens + action.saved_tokens
    least_gain = max(1, LEAST_GAIN_POINTS * (check.prompt_tokens or computed) / 100)
    good = [each for each in found if each.saved_tokens >= least_gain]
    return sorted(good, key=lambda each: (-each.saved_tokens, KINDS.index(each.kind)))


def _too_little(check: Check, evidence: Evidence) -> str:
    requests = evidence.requests if check.requests is None else check.requests
    came = f"{requests} request{' is' if requests == 1 else 's are'} too few to rank changes."
    came = came if requests else "No request came, so nothing is ranked."
    if isinstance(evidence.source, UnlimitedEngine):
        return f"{came} Give a longer log or trace."
    flag = "--for" if isinstance(evidence.source, Watch) else "record --for"
    if requests < 2 or check.seconds < 1:
        return f"{came} Watch while the servers have about {_GOOD_REQUESTS} requests: {flag} 10m."
    minutes = math.ceil(check.seconds * _GOOD_REQUESTS / requests / 60)
    return f"{came} At this pace, {_GOOD_REQUESTS} would take {minutes} min: {flag} {minutes}m."


def _nothing_gains(check: Check, evidence: Evidence, *, was_replayed: bool) -> str:
    source = evidence.source
    if check.unseen:
        return "No verdict, since a part was not seen. In the rest, nothing gains half a point."
    if isinstance(source, UnlimitedEngine) and source.has_tokens:
        return "These prompts are healthy: no change to them gains half a point."
    if isinstance(source, UnlimitedEngine):
        return "A trace has no prompts and no setup to change. `plan` shows what cache it needs."
    if was_replayed and source.has_tokens:
        return (
            "This is healthy: no change to prompts, flags, routing or hardware gains half a point."
        )
    if was_replayed:
        return "The setup is healthy: no change to flags, routing or hardware gains half a point."
    return "Nothing that can be seen here would gain half a point."


def _steps_that_tell_more(evidence: Evidence) -> Iterator[str]:
    source = evidence.source
    watched = source.servers if isinstance(source, Watch) else []
    servers = {server.address: server.first for server in watched}
    if off := [address for address, each in servers.items() if each.has_caching_off]:
        yield f"Prefix caching is off on {_some(off)}. Start vLLM with --enable-prefix-caching."
    elif off := [address for address, each in servers.items() if each.has_events_off]:
        yield (
            f"KV cache events are off on {_some(off)}. To learn what to change, install this "
            f"package beside vLLM, and {HOW_TO_TURN_EVENTS_ON}."
        )
    elif evidence.is_stock:
        yield (
            "These are stock vLLM's events, which show no requests, so each gain is only a bound. "
            "For replays, install this package beside vLLM and restart it."
        )
    elif isinstance(source, Watch) and not source.seconds:
        yield from _sentences(f"{address}: {each.trouble}" for address, each in servers.items())
    elif not isinstance(source, UnlimitedEngine) and not source.has_tokens:
        yield (
            "The recording has no tokens, so its prompts were not compared. For that, check the "
            "live servers, or record with --tokens."
        )
    if isinstance(source, UnlimitedEngine) and source.has_tokens:
        yield from _sentences(source.read_as[1:])  # what is left out
    if isinstance(source, UnlimitedEngine) and source.has_tokens and source.measured["tokens"]:
        rate = source.measured["hit_tokens"] / source.measured["tokens"]
        yield f"The log's own servers reported {rate:.1%}. Check them to learn what they lose."


def _doubts(gains: Gains, evidence: Evidence) -> Iterator[str]:
    if gains.doubt and not evidence.is_stock:
        yield f"Each gain is only a bound, because {gains.doubt}."
    with_a_setup = (
        plan for plan in gains.plans if not isinstance(evidence.source, UnlimitedEngine)
    )
    yield from _sentences(warning for plan in with_a_setup for warning in plan.warnings)


def _some(addresses: list[str]) -> str:
    return addresses[0] + (f" and {len(addresses) - 1:,} more" if len(addresses) > 1 else "")


def _sentences(clauses: Iterable[str]) -> Iterator[str]:
    for clause in clauses:
        is_a_word = clause.partition(" ")[0].isalpha()
        yield (clause[0].upper() + clause[1:] if is_a_word else clause).removesuffix(".") + "."
