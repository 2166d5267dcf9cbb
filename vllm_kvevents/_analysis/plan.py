"""`plan`: replays the setups that the user asks for, or else ranks the likely changes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import msgspec

from .._errors import UserError
from .._requests.connectors import other_connectors, tier_block_bytes
from .._requests.workload import CACHE_AWARE, RECORDED, ROUND_ROBIN, UNLIMITED, Setup, Workload
from .advice.curves import curves_through, round_sizes
from .advice.ranking import DoubtAboutVllm, Study, UnknownTierSize, try_likely_changes
from .questions import Question, Size
from .replay.quick import ceiling_hit_tokens
from .replay.replayer import Feature, Replayer, Scenario
from .replay.schedulers import ParsedFlags, Schedulers, sandbox_engine

T = TypeVar("T")

_MAX_BLOCKS = 1 << 40
_LEAST_BLOCKS = 2  # vLLM keeps one block back


def guesses_tier_bytes(question: Question, workload: Workload) -> bool:
    """Whether a tier's size is in bytes, and a block's bytes in that tier are not known."""
    has_bytes = any(size.unit == "bytes" for size in question.offload_blocks)
    return has_bytes and tier_bytes_per_token(workload) is None


def replaced_connectors(question: Question, workload: Workload) -> list[str]:
    """The servers' connectors that the question's flags would take away."""
    flags = " ".join(question.flags).replace("_", "-")
    sets_a_connector = "--kv-offloading-size" in flags or "--kv-transfer-config" in flags
    return other_connectors(workload.engines) if sets_a_connector else []


def with_engines(
    workload: Workload, layout: str | None = None, bytes_per_token: float | None = None
) -> Workload:
    """The workload with all that is known of its engines.

    Args:
        workload: the requests.
        layout: for requests that no real engine served, one of `SANDBOX_LAYOUTS`.
        bytes_per_token: takes the place of what the input says.
    """
    if layout and workload.today:
        raise UserError("--layout is for a trace. A recording's engines have described their own")
    bytes_per_token = bytes_per_token or workload.bytes_per_token
    block_bytes = round((bytes_per_token or 0) * workload.block_size)
    engines = [
        msgspec.structs.replace(engine, block_bytes=engine.block_bytes or block_bytes)
        for engine in workload.engines
    ]
    if workload.today is None:
        engines = [sandbox_engine(layout or "full", workload.block_size, block_bytes)]
    return replace(workload, engines=engines, bytes_per_token=bytes_per_token)


def tier_bytes_per_token(workload: Workload) -> float | None:
    """The memory that a token takes in one engine's CPU tier. None if that cannot be known."""
    sizes = [tier_block_bytes(engine) or 0 for engine in workload.engines]
    return max(sizes) / workload.block_size if sizes and all(sizes) else None


def plan(
    workload: Workload,
    question: Question,
    schedulers: Schedulers,
    progress: Callable[[float], None],
    *,
    all_curves: bool,
) -> Study:
    """Answer the question. For an empty question, find what is worth doing.

    Args:
        workload: the requests, from `with_engines`.
        question: the setups to replay.
        schedulers: vLLM's, for all that the quick model does not know.
        progress: is given the fraction of each replay that is done.
        all_curves: give every curve that a page shows, though those take further replays.

    Raises:
        UserError: the question does not fit the workload.
    """
    wants_curves = all_curves or not any(question)
    replayer = Replayer(workload, schedulers, progress, wants_curves=wants_curves)
    study = Study(replayer)
    if question.flags:
        study.refusal = replayer.lacks_vllm_for(Feature("flags"))
    if study.refusal:
        return study
    asked = _asked_setups(question, replayer) if any(question) else []
    if replayer.obstacle:
        return study
    if asked:
        _replay_setups(study, asked)
    elif workload.today:
        try_likely_changes(study)
    # The quick model's curves cost nothing. On vLLM, each point of a curve takes a replay.
    if (all_curves or (wants_curves and replayer.quick)) and not (study.doubts or study.refusal):
        base = asked[0] if asked and not workload.today else replayer.base
        add_curves(study, base, with_routing=all_curves)
    if not (asked or workload.today):
        curve = study.curves[0] if replayer.quick else None
        _replay_setups(study, round_sizes(replayer.workload, curve))
    return study


def add_curves(study: Study, base: Setup, *, with_routing: bool) -> None:
    """Add the curves through `base`. On vLLM, also add those of routing and of the best flags."""
    replayer = study.replayer
    study.curves = curves_through(base, replayer, with_routing=with_routing)
    if replayer.quick:
        return
    if base.servers > 1 and base.routing != CACHE_AWARE:
        routed = base.changed(routing=CACHE_AWARE)
        study.curves += curves_through(routed, replayer, with_routing=False)
    all_flags = (gain.scenario.engine_flags for gain in study.gains if gain.scenario)
    if best_flags := next(filter(None, all_flags), None):
        flagged = base._replace(flags=tuple(best_flags.items()))
        study.curves += curves_through(flagged, replayer, with_routing=False)


def ceiling_of(study: Study) -> int:
    """The most that any setup hits. A CPU tier also supplies a prompt's last, full block."""
    hits = [scenario.hit_tokens for scenario in (study.today, *study.scenarios) if scenario]
    hits += [point.hit_tokens for curve in study.curves for point in curve.points]
    best = max(hits, default=0)
    if best <= study.gpu_ceiling:
        return study.gpu_ceiling
    return max(best, ceiling_hit_tokens(study.workload, with_tier=True))


def _replay_setups(study: Study, setups: list[Setup]) -> None:
    replayer = study.replayer
    today = study.workload.today
    replayed = replayer.replay([today, *setups] if today else setups)
    if today:
        study.take_today(replayed[today])
        known_sizes = {0, *today.offload_blocks}
        resizes_tier = any(set(setup.offload_blocks) - known_sizes for setup in setups)
        if resizes_tier and not replayer.knows_tier:
            study.doubts.append(UnknownTierSize())
        if study.today is None:
            return
    for setup in setups:
        scenario = replayed[setup]
        if not isinstance(scenario, Scenario):
            study.refusal = scenario
            return
        study.scenarios.append(scenario)
    if replayer.quick and (problem := replayer.doubt_about_vllm()):
        study.doubts.append(DoubtAboutVllm(problem))


def _asked_setups(question: Question, replayer: Replayer) -> list[Setup]:
    """Every combination of the question's values, in the question's order."""
    workload = replayer.workload
    base = replayer.base
    all_flags = [replayer.read_flags(text) for text in question.flags]
    combinations = itertools.product(
        _or_todays(question.servers),
        _or_todays([_in_blocks(size, workload, is_tier=False) for size in question.blocks]),
        _or_todays([_in_blocks(size, workload, is_tier=True) for size in question.offload_blocks]),
        _or_todays(question.routing),
        all_flags or [ParsedFlags()],
    )
    setups = []
    for servers, blocks, tier, routing, flags in combinations:
        setup = base.changed(servers=servers, blocks=blocks, offload_blocks=tier, routing=routing)
        setups.append(flags.applied_to(setup))
    if any(setup.routing == RECORDED and setup.servers != base.servers for setup in setups):
        known = f"this recording has {base.servers}" if workload.today else "a trace names none"
        raise UserError(
            f"recorded routing needs the recorded servers, and {known}. For another number, "
            f"give --routing {ROUND_ROBIN},{CACHE_AWARE}"
        )
    return setups


def _or_todays(values: Sequence[T]) -> Sequence[T | None]:
    return values or [None]


def _in_blocks(size: Size, workload: Workload, *, is_tier: bool) -> int:
    """The whole blocks that fit into the size."""
    if size.amount == UNLIMITED:
        return UNLIMITED
    per_block: float = 1 if size.unit == "blocks" else workload.block_size
    if size.unit == "bytes":
        token_bytes = (is_tier and tier_bytes_per_token(workload)) or workload.bytes_per_token
        if token_bytes is None:
            raise UserError(
                f"{size.text} needs the bytes that a token takes, and the input does not say. "
                "Give --bytes-per-token, such as 128KiB for Llama 3.1 8B in 16 bits"
            )
        per_block *= token_bytes
    blocks = int(size.amount / per_block)
    if blocks > _MAX_BLOCKS:
        raise UserError(f"{size.text} is over {_MAX_BLOCKS:,} blocks. Give `unlimited`")
    if blocks < _LEAST_BLOCKS and not (is_tier and size.amount == 0):
        raise UserError(
            f"{size.text} is less than {_LEAST_BLOCKS} blocks of {workload.block_size} tokens. "
            "A comma separates sizes, so write 1200 and not 1,200"
        )
    return blocks
