"""A break or a plan's change as an action, in the user's words."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from ..._cache.layout import OFFLOADING, EngineDescription
from ..accounting.summary import Summary
from ..diagnosis.breaks import Break
from ..diagnosis.kinds import KINDS
from ..plan.engines import has_no_connector, other_connectors
from ..plan.flags import as_json, flag_to_add_tier, new_tier
from ..plan.results import Change, Plan
from .evidence import Evidence
from .mending import Link
from .results import Action, Traffic

_ENGINE_KINDS = ("below_one_block", "hashing")
_LISTED_TRAFFIC = 8
_NAMED_TRAFFIC = 2
_ROUTE = "Route each request to the server that has its prefix"
_ROUTERS = "Use a cache-aware router, or send prompts that start alike to one server."


def name_of(place: Break) -> str:
    """What the break is and where, to go on a sentence with."""
    what = KINDS[place.kind].what
    what = what[0].lower() + what[1:]
    if place.where is not None:
        return f"{what} in {place.where}"
    return what if place.token is None else f"{what} at token {place.token:,}"


def of_breaks(breaks: Sequence[Break], saved_tokens: int, evidence: Evidence) -> Action:
    """Mending all of these."""
    ids = {each.id for each in breaks}
    links = [
        link
        for link in evidence.links.values()
        if any(each.break_id in ids for each in link.faults)
    ]
    traffic = list(_traffic(links, ids))
    is_engines = all(each.kind in _ENGINE_KINDS for each in breaks)
    together = ", which gain only together" * (len(breaks) > 1)
    return Action(
        kind="engine" if is_engines else "prompt",
        what=f"Mend {' and '.join(map(name_of, breaks))}{together}",
        how=" ".join(dict.fromkeys(each.fix for each in breaks)),
        whose=_whose(links, traffic, evidence.summary),
        saved_tokens=saved_tokens,
        breaks=list(breaks),
        diffs=evidence.diffs_at(each.id for each in breaks),
        traffic=traffic,
    )


def of_change(
    change: Change, plan: Plan, saved_tokens: int, engines: Sequence[EngineDescription]
) -> Action:
    """Making a plan's change. `engines` is empty if the servers did not describe themselves."""
    scenario, today = change.scenario, plan.today
    assert today is not None
    sizes = [(each.servers, each.blocks, each.offload_blocks) for each in (scenario, today)]
    how = f"Cost: {change.cost}."
    if scenario.engine_flags:
        kind, what = "engine", f"Start vLLM with {change.name}"
    elif sizes[0] == sizes[1]:
        kind, what, how = "routing", _ROUTE, _ROUTERS
    else:
        kind, what = "hardware", change.name[0].upper() + change.name[1:]
    if scenario.offload_blocks and not today.offload_blocks:
        how = f"{_how_to_add_tier(scenario.offload_blocks, plan, engines)} {how}"
    flags = scenario.engine_flags
    return Action(kind=kind, what=what, how=how, saved_tokens=saved_tokens, engine_flags=flags)


def _how_to_add_tier(blocks: int, plan: Plan, engines: Sequence[EngineDescription]) -> str:
    """Gives no flag that could replace a connector, which vLLM does with no error."""
    if plan.tier_bytes_per_token is None:
        size = (
            f"The tier has {blocks:,} blocks for each data-parallel rank, and has to fit in "
            "/dev/shm. The engines do not say how many GiB that is, so upgrade their plugin."
        )
        return size if has_no_connector(engines) else f"{_keep(engines, OFFLOADING)} {size}"
    gibibytes = math.ceil(blocks * plan.block_size * plan.tier_bytes_per_token / (1 << 30))
    size = f"The {gibibytes:,} GiB are for each data-parallel rank, and have to fit in /dev/shm."
    flag = flag_to_add_tier(engines, gibibytes)
    if flag is None:
        return f"{_keep(engines, as_json(new_tier(gibibytes)))} {size}"
    in_place = "" if has_no_connector(engines) else " in place of today's"
    return f"Start vLLM with {flag}{in_place}. {size}"


def _keep(engines: Sequence[EngineDescription], tier: str) -> str:
    kept = " and ".join(other_connectors(engines)) or "any connector that a server has"
    return (
        f"To keep {kept}, use a MultiConnector. Its `connectors` are today's, with all of their "
        f"settings, and then {tier}."
    )


def bounds(summary: Summary) -> Iterator[Action]:
    """What a change of setup gains at most: all that some cache had, and that it might have kept.

    Routing leaves more room in each cache, and so does keeping fewer windows. So each bound is
    more than the tokens that have its own cause.
    """
    tokens = {cause: count.tokens for cause, count in summary.causes.items()}
    diagnosis = summary.diagnosis
    cold = {kind: count or 0 for kind, count in diagnosis.cold.items()} if diagnosis else {}
    unretained = [each for each in (diagnosis and diagnosis.breaks) or () if each.group is not None]
    lost = tokens["evicted"] + tokens["other_tier"] + tokens["duplicate"] * bool(unretained)

    def bound(kind: str, what: str, how: str, saved_tokens: int) -> Action:
        return Action(kind=kind, what=what, how=how, saved_tokens=saved_tokens, at_most=True)

    if scattered := tokens["other_server"] + cold.get("evicted_elsewhere", 0):
        yield bound("routing", _ROUTE, _ROUTERS, lost + scattered)
    if with_flags := [each.fix for each in unretained if "--" in each.fix]:
        never_kept = cold.get("not_retained", 0)
        yield bound("engine", "Keep more windows or Mamba states", with_flags[0], lost + never_kept)
    if tokens["evicted"]:
        how = "Blocks were evicted, and then computed again."
        yield bound("hardware", "More memory, or a CPU tier", how, lost)


def _traffic(links: list[Link], ids: set[int]) -> Iterator[Traffic]:
    for by in ("tag", "session", "model"):
        requests: Counter[str] = Counter()
        lost: Counter[str] = Counter()
        for link in links:
            if (key := getattr(link, by)) is not None:
                requests[key] += 1
                lost[key] += sum(each.lost_tokens for each in link.faults if each.break_id in ids)
        for key, tokens in lost.most_common(_LISTED_TRAFFIC):
            yield Traffic(by, key, requests[key], tokens)


def _whose(links: list[Link], traffic: list[Traffic], summary: Summary) -> str:
    total = summary.prompts.requests
    count = f"{len(links):,}" + (f" of {total:,}" if total and total >= len(links) else "")
    for by in ("tag", "session", "model")[: 2 + (len(summary.models) > 1)]:
        keys = [each.key for each in traffic if each.by == by]
        distinct = len({getattr(link, by) for link in links} - {None})
        if 0 < distinct <= _NAMED_TRAFFIC:
            return f"{count} requests, of the {by}{'s' * (distinct > 1)} {' and '.join(keys)}"
        if distinct:
            return f"{count} requests, of {distinct:,} {by}s such as {keys[0]}"
    return f"{count} requests"
