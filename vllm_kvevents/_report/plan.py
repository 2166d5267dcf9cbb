"""A study as a plan, with the sentences that qualify it. `plan --json` prints these structs."""

from collections.abc import Iterator

import msgspec

from .._analysis.advice.curves import SizeCurve
from .._analysis.advice.flags import lacks_tails
from .._analysis.advice.ranking import (
    DifferentKeys,
    Doubt,
    DoubtAboutVllm,
    Gain,
    Study,
    UnknownTierSize,
    UnplacedRequests,
    unplaced_are_few,
)
from .._analysis.plan import (
    ceiling_of,
    guesses_tier_bytes,
    replaced_connectors,
    tier_bytes_per_token,
)
from .._analysis.questions import Question
from .._analysis.replay.replayer import (
    MAX_MISMATCH_POINTS,
    Feature,
    Mismatch,
    NeedsVllm,
    RefusedByVllm,
    Scenario,
    TooSmall,
    UnseenTails,
)
from .._requests.run import Run
from .._requests.workload import RealServers, Workload
from .changes import LEAST_BYTES_OF_A_REAL_TOKEN, change_cost, change_name, in_gibibytes
from .numbers import duration, share
from .summary import UPGRADE, hashing_warnings, missing_work

_FEATURES = {
    "hybrid": "a hybrid or sliding-window model is",
    "speculation": "speculative decoding is",
    "admission": "cache-aware admission is",
    "connector": "{name} is",
    "tier_option": "a CPU tier with {name} is",
    "flags": "flags are",
}
_SIZE_SOURCES = {
    "stated": "as the servers give it",
    "inferred": "inferred from evictions",
    "unknown": "unknown",
}


class PlanChange(msgspec.Struct):
    """One thing to do, and how many fewer tokens are then computed."""

    name: str
    scenario: Scenario
    saved_tokens: int
    saved_tokens_per_hour: int | None  # None if the input has no duration
    cost: str = ""


class Plan(msgspec.Struct):
    """All that is said of one trace, or of one model's servers.

    `Scenario` and `SizeCurve` have their keys in their own docstrings.

    Attributes:
        read_as: how the input was understood.
        seconds: the time over which the requests came.
        prompt_tokens: the tokens of the prompts that count.
        ceiling_hit_tokens: the hits with one unlimited cache.
        scenarios: every setup that was replayed.
        curves: the hits against each size. If scenarios were asked for, curves need `--html`.
        requests: the requests that count. `warm_up_requests` only fill the caches.
        bytes_per_token: what a token takes on one GPU.
        observed_hit_tokens: what the servers hit. None for a trace.
        today: the recorded setup, replayed. None for a trace, or if it cannot be replayed.
        began_warm: the servers had blocks before these requests, so the ceiling may be higher.
        doubts: why the replay cannot be believed. If there is any, nothing is ranked.
        changes: the changes that gain, best first.
        warnings: what else qualifies the figures.
        model: whose servers the plan is about.
        cache_groups: a request takes blocks in each group. A hybrid model has several.
        other_models: no cache serves two models, so each further model has a plan of its own.
        tier_bytes_per_token: what a token takes in one engine's CPU tier, for all of its GPUs.
    """

    read_as: list[str]
    requests: int
    warm_up_requests: int
    seconds: float
    block_size: int
    bytes_per_token: float | None
    prompt_tokens: int
    ceiling_hit_tokens: int
    observed_hit_tokens: int | None
    today: Scenario | None
    doubts: list[str]
    changes: list[PlanChange]
    scenarios: list[Scenario]
    curves: list[SizeCurve]
    warnings: list[str]
    model: str | None = None
    cache_groups: int = 1
    other_models: "list[Plan]" = []
    tier_bytes_per_token: float | None = None
    began_warm: bool = False

    @property
    def shows_memory(self) -> bool:
        """Whether sizes are worth giving in GiB. A sandbox's blocks take next to no memory."""
        return (self.bytes_per_token or 0) >= LEAST_BYTES_OF_A_REAL_TOKEN

    @property
    def shows_tokens(self) -> bool:
        """Whether sizes can be given in tokens. For a hybrid, that depends on what is kept."""
        return self.cache_groups == 1

    def gibibytes(self, blocks: int, *, in_tier: bool = False) -> str:
        """The GiB of this many blocks, as a number of a few digits."""
        token_bytes = (in_tier and self.tier_bytes_per_token) or self.bytes_per_token
        return in_gibibytes(blocks * self.block_size * (token_bytes or 0))

    def rate(self, hit_tokens: int, at_least: bool = False) -> str:
        """Hits as a percentage of the prompt tokens."""
        return ("at least " if at_least else "") + share(hit_tokens, self.prompt_tokens)


def plan_of(run: Run, study: Study, question: Question, layout: str | None = None) -> Plan:
    """The plan for one model. `layout` is the layout that the user chose for a trace."""
    workload = study.workload
    counted = workload.counted_requests()
    read_as = [*run.read_as, *(() if run.modelled_as else _how_recorded(study.replayer.whole))]
    if layout:
        read_as.append(f"served one at a time by the {layout} layout")
    if not study.replayer.obstacle:
        read_as += _how_replayed(study)
    return Plan(
        read_as=read_as,
        requests=counted,
        warm_up_requests=sum(request.is_routed for request in workload.requests) - counted,
        seconds=workload.seconds,
        block_size=workload.block_size,
        bytes_per_token=workload.bytes_per_token,
        prompt_tokens=workload.prompt_tokens,
        ceiling_hit_tokens=ceiling_of(study),
        observed_hit_tokens=workload.observed_hit_tokens,
        today=study.today,
        doubts=list(map(refusal_of, study.doubts)),
        changes=[_change_of(gain, workload) for gain in study.gains],
        scenarios=study.scenarios,
        curves=study.curves,
        warnings=list(warnings_on(run, study, question)),
        model=workload.model,
        cache_groups=len(workload.engines[-1].managers) if workload.engines else 1,
        tier_bytes_per_token=tier_bytes_per_token(workload),
        began_warm=bool(workload.warm_servers),
    )


def why_no_requests(run: Run, error: Exception) -> str:
    """The error of a run with no requests, with the first reason why work may be missing."""
    reasons = [*run.flaws, *missing_work(run)]
    return f"{error}: {reasons[0]!r}" if reasons else str(error)


def refusal_of(doubt: Doubt) -> str:
    """Why a replay gives no figure, or none to believe, as a clause."""
    match doubt:
        case NeedsVllm(Feature(kind, name)):
            subject = _FEATURES[kind].format(name=name)
            return f"{subject} replayed on vLLM's own scheduler, and {_why_no_vllm(doubt)}"
        case Mismatch(points):
            return (
                f"the replay of the recorded setup is {points:.1f} points from what was observed, "
                f"and it has to be within {MAX_MISMATCH_POINTS}"
            )
        case TooSmall(blocks):
            return (
                f"a cache of {blocks:,} blocks cannot hold the longest requests even one at a "
                "time, so vLLM would not start with it"
            )
        case RefusedByVllm(message):
            return message
        case UnseenTails():
            return (
                "it could gain, but the input does not show the tokens after each prompt's last "
                "full block. It is worth a live check, once the engines have the latest plugin"
            )
        case UnplacedRequests(requests):
            return (
                f"{requests:,} requests are left out, because their hits were not reported and "
                "the recording does not show the blocks that they hit"
            )
        case DifferentKeys():
            return "its files store their hashes under different keys"
        case UnknownTierSize():
            return "the offload tier's rules are not known, so neither is another size"
        case DoubtAboutVllm(problem):
            return f"on vLLM's scheduler, {refusal_of(problem)}"


def warnings_on(run: Run, study: Study, question: Question) -> Iterator[str]:
    """All that qualifies a study's figures, as clauses."""
    whole = study.replayer.whole
    yield from run.flaws
    if whole.servers is not None:
        yield from missing_work(run)
        yield from _warnings_on_servers(whole, whole.servers)
    yield from _warnings_on_question(question, whole)
    yield from left_out_changes(study)
    yield from _warnings_on_replays(study)


def replayed_part(workload: Workload) -> str:
    """Which of the input's requests a workload has, if it does not have all."""
    requests = workload.counted_requests()
    end = "latest" if workload.today else "first"
    words = f"the {end} {requests:,} of {requests + workload.requests_left_out:,} requests"
    if workload.sample == 1:
        return words
    return (
        f"{requests:,} of {requests + workload.requests_left_out:,} requests: one conversation in "
        f"{workload.sample} over the last {duration(workload.seconds)}, in caches scaled to match"
    )


def left_out_changes(study: Study) -> Iterator[str]:
    """A clause for each likely change that could not be replayed."""
    for change, problem in study.left_out:
        name = change_name(change)
        if isinstance(problem, NeedsVllm):
            yield f"{name} could gain, but that takes vLLM's scheduler, and {_why_no_vllm(problem)}"
        else:
            yield f"{name} is left out: {refusal_of(problem)}"


def _why_no_vllm(need: NeedsVllm) -> str:
    no_description = (
        "the engines did not describe themselves. Upgrade their plugin, and record again"
    )
    return need.error or no_description


def _change_of(gain: Gain, workload: Workload) -> PlanChange:
    assert gain.scenario is not None
    saved_by_all = gain.saved_tokens * workload.sample
    hourly = round(saved_by_all * 3600 / workload.seconds) if workload.seconds >= 1 else None
    cost = change_cost(gain.change, workload.engines)
    return PlanChange(change_name(gain.change), gain.scenario, gain.saved_tokens, hourly, cost)


def _how_recorded(workload: Workload) -> Iterator[str]:
    servers, today = workload.servers, workload.today
    if servers is None or today is None:
        return
    yield f"a recording in blocks of {workload.block_size} tokens"
    yield f"cache size {_SIZE_SOURCES[servers.size_source]}"
    if len(servers.streams) > today.servers:
        yield f"{len(servers.streams)} servers in all, each only while it was there"
    if len(set(today.blocks)) > 1 or len(set(today.offload_blocks)) > 1:
        yield "the servers' sizes differ, and their mean is shown"
    if servers.lacks_prompt_lengths:
        yield "prompt lengths unknown, so only their full blocks count"
    if servers.decode_servers:
        yield f"{servers.decode_servers} left out that only decode"


def _how_replayed(study: Study) -> Iterator[str]:
    replayer = study.replayer
    part = replayer.part_on_vllm()
    if replayer.quick and replayer.whole.requests_left_out:
        yield f"replayed on {replayed_part(replayer.whole)}"
    if part is not None:
        what = "flags and crowded caches " if replayer.quick else ""
        which = f", on {replayed_part(part)}" if part.requests_left_out else ""
        yield f"{what}replayed on vLLM's scheduler{which}"
    if not replayer.knows_tier:
        yield "an offload tier whose rules are not known, so other sizes of it are not ranked"


def _warnings_on_servers(workload: Workload, servers: RealServers) -> Iterator[str]:
    if servers.size_source == "unknown":
        yield (
            "the recording has no size from /metrics and is too short to fill every cache, so "
            "today's size is unknown, and is replayed as no limit"
        )
    if servers.unplaced_requests and unplaced_are_few(workload):
        yield refusal_of(UnplacedRequests(servers.unplaced_requests))
    for stream in servers.streams:
        if "unlabelled" in stream.origins and not stream.engine.sends_records:
            yield f"{stream.id} sent stores with no origin, which were left out"
        elif not stream.reports_reuse:
            yield (
                f"{stream.id} lacks reuse reports, or had no hit. Its hits were inferred from its "
                f"stores, which misses any request that stored no block. {UPGRADE}"
            )
    yield from hashing_warnings(servers.streams)


def _warnings_on_question(question: Question, workload: Workload) -> Iterator[str]:
    if guesses_tier_bytes(question, workload):
        yield (
            "the engines do not say how many copies of a block their GPUs would keep in a CPU "
            "tier, so its bytes are read as those of one copy. Upgrade their plugin"
        )
    tries_a_unit = "--prefix-match-unit" in " ".join(question.flags).replace("_", "-")
    if tries_a_unit and lacks_tails(workload):
        yield (
            "the input does not show the tokens after each prompt's last full block, so "
            "--prefix-match-unit may gain much more than its figure"
        )
    if names := replaced_connectors(question, workload):
        yield (
            "--kv-offloading-size and --kv-transfer-config replace the servers' "
            f"{' and '.join(names)}, and vLLM gives no error. Two connectors need a MultiConnector"
        )


def _warnings_on_replays(study: Study) -> Iterator[str]:
    replayer = study.replayer
    are_cold = not study.workload.warm_servers
    if are_cold and not all(scenario.filled for scenario in study.scenarios):
        yield (
            "the input is too short to fill every cache that was tried, so a longer one may give "
            "the larger caches another hit rate"
        )
    if replayer.crowded_blocks:
        yield (
            f"a cache of {replayer.crowded_blocks:,} blocks cannot always hold the requests that "
            "run on it. vLLM would queue, preempt or refuse some, so its figure is less certain"
        )
    installed, others = replayer.other_releases()
    for other in others:
        yield f"the servers ran vLLM {other}, and the replay is on {installed}, which may differ"
