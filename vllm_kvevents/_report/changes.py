"""The sentences for each change: what it is, what it costs, and how to make it."""

import math
from collections import Counter
from collections.abc import Sequence

from .._analysis.advice.changes import (
    CacheAwareRouting,
    Change,
    IdealServing,
    KeepMoreStates,
    MoreRoom,
    NewTier,
    NoTier,
    RoutingWith,
    SpreadTheLoad,
    Together,
    TwiceTheMemory,
    TwiceTheServers,
    TwiceTheTier,
)
from .._analysis.advice.flags import (
    AdmissionWindow,
    EngineFlags,
    MatchUnit,
    RetentionInterval,
    SharedCheckpoint,
    TierOptions,
    flag_to_add_tier,
    flag_to_resize_tier,
    new_tier_config,
)
from .._analysis.advice.order import FewerSessions, SortByPrefix
from .._analysis.advice.prefix_calls import PrefixCalls
from .._analysis.advice.prompt_fixes import FixWith, PromptFix
from .._analysis.advice.ranking import Gain
from .._analysis.diagnosis.breaks import FoundBreak
from .._analysis.plan import tier_bytes_per_token
from .._analysis.replay.replayer import Scenario
from .._analysis.replay.schedulers import as_json
from .._cache.layout import OFFLOADING, EngineDescription
from .._requests.connectors import doubles_in_8_bits, has_no_connector, other_connectors
from .._requests.window import NEW_TIER_FACTOR
from .._requests.workload import Workload
from .breaks import best_fix, break_of, in_lower_case, name_of, retention_fix
from .numbers import count_of

LEAST_BYTES_OF_A_REAL_TOKEN = 64  # a sandbox's blocks take next to no memory
_NAMED_BREAKS = 3
_LEAST_SHARE_OF_A_FIX = 0.05
_TIER_COST = "CPU memory, and the time that a load takes"
_CAN_WAIT = "This is for traffic that can wait."
_PREFIX_CALLS = "Send each shared prefix once as a prompt of its own"
_NAMES: dict[type[Change], str] = {
    CacheAwareRouting: "cache-aware routing",
    SpreadTheLoad: "cache-aware routing that spreads the load",
    TwiceTheMemory: "twice the memory",
    NewTier: f"a CPU tier of {NEW_TIER_FACTOR} times the GPU cache",
    TwiceTheTier: "twice the offload tier",
    NoTier: "no offload tier",
    TwiceTheServers: "twice the servers, round-robin",
}
_COSTS: dict[type[Change], str] = {
    CacheAwareRouting: "a router that follows the caches, and a less even load",
    SpreadTheLoad: "a router that bounds each server's share of the requests",
    TwiceTheMemory: "GPU memory: larger GPUs",
    NewTier: _TIER_COST,
    TwiceTheTier: _TIER_COST,
    NoTier: "none",
    TwiceTheServers: "twice the GPUs",
    RetentionInterval: "none but cache space, which this figure includes",
    MatchUnit: "cache space for each prompt's tail, which this figure includes",
    SharedCheckpoint: "a further prefill step and Mamba state at each fork",
    AdmissionWindow: "fairness: a request with no cached prefix waits longer",
    TierOptions: "more copies from the GPU to the CPU",
}


def change_name(change: Change) -> str:
    """A change of setup in a few words, as a plan lists it."""
    match change:
        case EngineFlags(text):
            return text
        case RoutingWith(TwiceTheServers()):
            return "cache-aware routing and twice the servers"
        case RoutingWith(hardware):
            return f"cache-aware routing and {change_name(hardware)}"
    return _NAMES[type(change)]


def change_cost(change: Change, engines: Sequence[EngineDescription]) -> str:
    """What a change of setup costs. `engines` is empty if the servers gave no description."""
    if isinstance(change, RoutingWith):
        return f"a router, and {change_cost(change.hardware, engines)}"
    if isinstance(change, TwiceTheMemory) and doubles_in_8_bits(engines):
        return f"{_COSTS[TwiceTheMemory]}, or a cache in 8 bits"
    return _COSTS[type(change)]


def what_to_do(change: Change) -> str:
    """Any change as the first line of one of `check`'s actions."""
    match change:
        case PromptFix(breaks):
            return f"Fix {_names_of(breaks)}"
        case FixWith(fix, setup_change):
            return f"{what_to_do(fix)}, and {in_lower_case(what_to_do(setup_change))}"
        case Together():
            return "All of these prompt, engine and routing changes together"
        case EngineFlags(text):
            return f"Start vLLM with {text}"
        case PrefixCalls(match_unit=MatchUnit(text)):
            return f"Start vLLM with {text}, and {in_lower_case(_PREFIX_CALLS)}"
        case PrefixCalls():
            return _PREFIX_CALLS
        case SortByPrefix():
            return "Sort the requests by their prompts"
        case FewerSessions(sessions):
            return f"Run at most {count_of(sessions, 'session')} at once"
        case SpreadTheLoad():
            return "Spread the sessions over all servers"
        case CacheAwareRouting():
            return "Route each request to the server that has its prefix"
        case KeepMoreStates():
            return "Keep more windows or Mamba states"
        case MoreRoom():
            return "More memory, or a CPU tier"
        case IdealServing():
            return "Route each request to its prefix, and evict nothing"
    name = change_name(change)
    return name[0].upper() + name[1:]


def main_breaks(breaks: Sequence[FoundBreak]) -> list[FoundBreak]:
    """The few breaks of a fix that cost most, or that those need, in the order of the prompt."""
    costs = _costs_of_examples(breaks)
    least_tokens = _LEAST_SHARE_OF_A_FIX * costs.total()
    by_cost = costs.most_common(_NAMED_BREAKS)
    costly = [found for found, tokens in by_cost if tokens >= least_tokens]
    costly = costly or [found for found, _ in by_cost[:1]]
    ids = {break_id for found in costly for break_id in (found.id, *found.needs)}
    return [found for found in breaks if found.id in ids]


def _costs_of_examples(breaks: Sequence[FoundBreak]) -> Counter[FoundBreak]:
    """What each break costs. The costliest of a kind stands for that kind's breaks in other apps.

    The apps of one fix are the users of one real app, in whose prompts a break lies at many places.
    """
    costliest_of_kind: dict[str, FoundBreak] = {}
    costs: Counter[FoundBreak] = Counter()
    for found in sorted(breaks, key=lambda found: -found.most_tokens):
        costliest = costliest_of_kind.setdefault(found.kind, found)
        costs[found if found.owner is costliest.owner else costliest] += found.most_tokens
    return costs


def _names_of(breaks: Sequence[FoundBreak]) -> str:
    main = main_breaks(breaks)
    names = " and ".join(dict.fromkeys(name_of(break_of(found)) for found in main))
    return f"{names}, which gain only together" if any(found.needs for found in main) else names


def how_to(change: Change, gain: Gain) -> str:
    """How to make a change, or what the change costs. The change is `gain`'s, or a part of it."""
    match change:
        case PromptFix(breaks):
            return " ".join(dict.fromkeys(map(best_fix, main_breaks(breaks))))
        case FixWith(fix, setup_change):
            return f"They gain only together. {how_to(fix, gain)} {how_to(setup_change, gain)}"
        case Together():
            return "Their gains do not add up."
        case PrefixCalls(prefixes):
            return (
                "A Mamba state is kept where a prompt ends. Send the call before the first request "
                "with that prefix, on each server. This figure includes "
                f"{count_of(len(prefixes), 'such call')}."
            )
        case SortByPrefix():
            return f"Requests that share a prefix then come before it is evicted. {_CAN_WAIT}"
        case FewerSessions(_, today):
            return (
                f"Up to {today:,} were open, and they evicted each other between their turns. "
                f"Start a session only once another has ended. {_CAN_WAIT}"
            )
        case SpreadTheLoad(busiest_share, idle_servers):
            idle = f", and {count_of(idle_servers, 'server')} got none" if idle_servers else ""
            return (
                f"One server got {busiest_share:.0%} of the requests{idle}. Keep each session on "
                "one server, but bound each server's load, so that a shared system prompt does not "
                "draw every session."
            )
        case CacheAwareRouting():
            return "Use a cache-aware router, or send prompts that start alike to one server."
        case KeepMoreStates(unretained):
            return retention_fix(unretained)
        case MoreRoom():
            return "Blocks were evicted, and then computed again."
        case IdealServing():
            return (
                "A trace does not show which of the two is missing. Check the servers themselves."
            )
    assert gain.study is not None and gain.scenario is not None
    workload = gain.study.workload
    cost = f"Cost: {change_cost(change, workload.engines)}."
    return " ".join(filter(None, [_details_of(change, gain.scenario, workload), cost]))


def in_gibibytes(size: float) -> str:
    """Bytes as GiB, in a few digits."""
    amount = size / (1 << 30)
    return f"{amount:,.0f}" if amount >= 100 else f"{amount:.3g}"


def _details_of(change: Change, scenario: Scenario, workload: Workload) -> str | None:
    """The sizes of a change of setup, or what its figure rests on."""
    token_bytes = workload.bytes_per_token or 0
    match change:
        case NewTier() | TwiceTheTier() if scenario.offload_blocks:
            if workload.today and any(workload.today.offload_blocks):
                return _how_to_resize_tier(scenario.offload_blocks, workload)
            return _how_to_add_tier(scenario.offload_blocks, workload)
        case TwiceTheMemory() if scenario.blocks and token_bytes >= LEAST_BYTES_OF_A_REAL_TOKEN:
            size = scenario.blocks * workload.block_size * token_bytes
            before, after = in_gibibytes(size / 2), in_gibibytes(size)
            return f"The KV cache of each GPU grows from {before} to {after} GiB."
    return None


def _tier_gibibytes(blocks: int, workload: Workload) -> int | None:
    token_bytes = tier_bytes_per_token(workload)
    size = blocks * workload.block_size * (token_bytes or 0)
    return math.ceil(size / (1 << 30)) or None


def _how_to_resize_tier(blocks: int, workload: Workload) -> str:
    gibibytes = _tier_gibibytes(blocks, workload)
    if gibibytes is None:
        return f"The tier then has {blocks:,} blocks for each data-parallel rank."
    flag = flag_to_resize_tier(workload.engines, gibibytes)
    how = f"Start vLLM with {flag} in place of today's"
    if flag is None:
        how = f"Set the tier's `cpu_bytes_to_use` to {gibibytes << 30}"
    return f"{how}. {_where_a_tier_is(gibibytes)}"


def _where_a_tier_is(gibibytes: int) -> str:
    return f"That is {gibibytes:,} GiB for each data-parallel rank, and has to fit in /dev/shm."


def _how_to_add_tier(blocks: int, workload: Workload) -> str:
    """This gives no flag that could replace a connector, which vLLM does with no error."""
    engines = workload.engines
    gibibytes = _tier_gibibytes(blocks, workload)
    if gibibytes is None:
        size = (
            f"The tier has {blocks:,} blocks for each data-parallel rank, and has to fit in "
            "/dev/shm. The engines do not say how many GiB that is, so upgrade their plugin."
        )
        return size if has_no_connector(engines) else f"{_how_to_keep(engines, OFFLOADING)} {size}"
    size = _where_a_tier_is(gibibytes)
    flag = flag_to_add_tier(engines, gibibytes)
    if flag is None:
        return f"{_how_to_keep(engines, as_json(new_tier_config(gibibytes)))} {size}"
    in_place = "" if has_no_connector(engines) else " in place of today's"
    return f"Start vLLM with {flag}{in_place}. {size}"


def _how_to_keep(engines: Sequence[EngineDescription], tier: str) -> str:
    kept = " and ".join(other_connectors(engines)) or "any connector that a server has"
    return (
        f"To keep {kept}, use a MultiConnector. Its `connectors` are today's, with all of their "
        f"settings, and then {tier}."
    )
