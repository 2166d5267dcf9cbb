"""Today's figures of an input, what to change, and what is left unknown."""

import math
from collections.abc import Callable, Iterable, Iterator

from ..._requests.live import Counters, Server, Watch
from ..._requests.unlimited import UnlimitedEngine
from ..plan.on_scheduler import Schedulers
from ..plan.planner import LEAST_GAIN_POINTS
from ..plan.results import Plan
from .evidence import Evidence
from .gains import LEAST_REQUESTS, Gains
from .gate import Standing
from .results import KINDS, Action, Check

_LEAST_LOGGED_REQUESTS = 2  # a log is the same whenever it is read
_GOOD_REQUESTS = 100
_HIGH_HIT_RATE = 0.8
_EVENTS_ON = "--kv-events-config '{\"enable_kv_cache_events\": true}'"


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
    )
    least = LEAST_REQUESTS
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
        if (
            evidence.is_stock
            or not source.seconds
            or any(map(_lacks_events, source.servers.values()))
        ):
            _take_counters(check, source)
    breaks = (summary.diagnosis and summary.diagnosis.breaks) or []
    requests = evidence.requests if check.requests is None else check.requests
    return Standing(check, breaks, is_enough=requests >= least)


def _lacks_events(server: Server) -> bool:
    return server.counters is not None and (server.has_caching_off or server.trouble is not None)


def _take_counters(check: Check, watch: Watch) -> None:
    counters: Counters | None = watch.counters
    check.read_as = "by the servers' /metrics"
    if not (counters and counters.prompt_tokens):
        counters = watch.lifetime_counters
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
    check.notes += _steps_that_tell_more(evidence)
    if isinstance(source, Watch) and not source.seconds:
        return []
    if not standing.is_enough:
        check.verdict = _too_little(check, evidence)
        check.notes += _sentences(evidence.summary.incomplete)
        return []
    plans: list[Plan] = []
    if isinstance(source, UnlimitedEngine) and not source.has_tokens:
        found = list(_of_a_trace(check, evidence))
    else:
        gains = Gains(evidence, schedulers, progress, with_curves=with_curves)
        found, plans = gains.actions, gains.plans
        check.notes += _doubts(gains, evidence, check)
    check.actions = _ranked(found, check, evidence)
    check.notes += _sentences(evidence.summary.incomplete)
    if not check.actions:
        check.verdict = _nothing_gains(evidence, was_replayed=bool(plans))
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


def _nothing_gains(evidence: Evidence, *, was_replayed: bool) -> str:
    source = evidence.source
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
    servers = source.servers if isinstance(source, Watch) else {}
    if off := [address for address, each in servers.items() if each.has_caching_off]:
        yield f"Prefix caching is off on {_some(off)}. Start vLLM with --enable-prefix-caching."
    elif off := [address for address, each in servers.items() if each.has_events_off]:
        yield (
            f"KV cache events are off on {_some(off)}. To learn what to change, install this "
            f"package beside vLLM, and start that with {_EVENTS_ON}."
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
    if evidence.was_cut_short:
        yield "The watch ended early, since it had as much traffic as it keeps in memory."
    if isinstance(source, UnlimitedEngine) and source.has_tokens:
        yield from _sentences(source.read_as[1:])  # what is left out
    if isinstance(source, UnlimitedEngine) and source.has_tokens and source.measured["tokens"]:
        rate = source.measured["hit_tokens"] / source.measured["tokens"]
        yield f"The log's own servers reported {rate:.1%}. Check them to learn what they lose."


def _doubts(gains: Gains, evidence: Evidence, check: Check) -> Iterator[str]:
    if gains.doubt and not evidence.is_stock:
        yield f"Each gain is only a bound, because {gains.doubt}."
    yield from _sentences(each for plan in gains.plans for each in plan.warnings if "vLLM" in each)
    began_warm = any(not each.is_routed for some in evidence.workloads for each in some.requests)
    is_unfilled = any(plan.today and not plan.today.filled for plan in gains.plans)
    is_low = (check.hit_tokens or 0) < _HIGH_HIT_RATE * (check.prompt_tokens or 0)
    if began_warm and is_unfilled and is_low:
        yield "The caches did not turn over in this time. To see what evictions cost, watch longer."


def _some(addresses: list[str]) -> str:
    return addresses[0] + (f" and {len(addresses) - 1:,} more" if len(addresses) > 1 else "")


def _sentences(clauses: Iterable[str]) -> Iterator[str]:
    for clause in clauses:
        is_a_word = clause.partition(" ")[0].isalpha()
        yield (clause[0].upper() + clause[1:] if is_a_word else clause).removesuffix(".") + "."
