"""A run's sums, and the sentences that qualify them. `report --json` prints these structs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy

import msgspec

from .._analysis.accounting import (
    AGE_BOUNDS,
    MAX_GROUPS,
    Accounts,
    BeforeStart,
    Group,
    Prefix,
    Prompts,
    Tally,
    unknown_prompts,
)
from .._analysis.diagnosis.diagnoser import Diagnosed
from .._cache.health import Health
from .._cache.layout import EngineDescription
from .._requests.run import CAUSES, MAX_STREAMS, ORIGINS, Run, Stream
from ..schema import BlockHash
from .breaks import HASHING_BLINDS, Diagnosis, diagnosis_of

TOP_PREFIXES = 10
UPGRADE = "Upgrade the plugin in its engine."
_ENOUGH_STORES = 3  # a single store may be of blocks from before the recording
_MAX_HASH_BYTES = 64


class Count(msgspec.Struct):
    """The amount under one origin or cause."""

    blocks: int
    tokens: int


class TierSummary(msgspec.Struct):
    """One medium and group. If the tier is `counted`, its figures are the stream's."""

    medium: str
    group: int
    counted: bool
    resident_blocks: int
    removed_blocks: int
    origins: dict[str, Count]
    causes: dict[str, Count]


class EvictionAges(msgspec.Struct):
    """`blocks[i]` came back within `up_to_seconds[i]`, and no sooner bound. None is no bound."""

    up_to_seconds: list[int | None]
    blocks: list[int]
    total_seconds: float


class StreamSummary(msgspec.Struct):
    """One engine.

    Attributes:
        reports_reuse: if False, the figures under `reused` lack some or all hits.
        left: the engine has left the fleet.
        engine: the engine's description of itself.
    """

    source: str
    rank: int
    topic: str
    health: str
    batches: int
    gaps: int
    restarts: int
    origins: dict[str, Count]
    causes: dict[str, Count]
    eviction_ages: EvictionAges
    tiers: list[TierSummary]
    prompts: Prompts
    reports_reuse: bool
    left: bool = False
    engine: EngineDescription | None = None

    def knows_reuse_in(self, tier: TierSummary) -> bool:
        """Records give the hits of the counted group. Other groups' hits need reuse reports."""
        is_other_group = tier.origins["new"].blocks and not tier.counted
        return bool(tier.origins["reused"].blocks) or (self.reports_reuse and not is_other_group)


class PrefixSummary(msgspec.Struct):
    """All recomputation that starts at `first_block`."""

    first_block: str
    times: int
    blocks: int
    tokens: int
    main_cause: str
    last_request_id: str | None


class Summary(msgspec.Struct):
    """The whole fleet.

    Only stored blocks count in `origins` and `causes`, once for each admission of their request. A
    hybrid model stores the same tokens in every group, so the totals come from one group, which has
    full attention if any group has.

    Attributes:
        start: the Unix time of the first batch that counts.
        end: the Unix time of the last batch that counts.
        origins: the blocks and tokens that were `new`, `reused`, `loaded`, `in_place` (cached
            before under another hash) or `unlabelled`.
        causes: why the new blocks were computed. docs/record.md defines the keys.
        eviction_ages: how soon evicted blocks were computed again.
        streams: the same figures for each engine.
        prefixes: the prefixes that were computed again most.
        before_start: what the engines replayed from before the recording began.
        prompts: the requests and tokens of the hit rate.
        diagnosis: why prompts missed. None if the diagnosis was not run.
        models: `prompts` for each model.
        by: what `groups` are grouped by.
        incomplete: why the figures may be wrong.
        notes: what else qualifies the figures.
        baseline: the input that this input is compared with.
        reports_reuse: whether every stream does.
        groups: the requests by `by`. The group that computed the most prompt tokens comes first.
        read_as: how a trace or a log was understood.
        unlimited_cache: the figures are those of an unlimited cache with full attention.
        at_most: the hits are a bound, because the log's model is a hybrid.
        measured: in a trace or a log, the requests whose own servers reported their hits.
    """

    start: float | None
    end: float | None
    origins: dict[str, Count]
    causes: dict[str, Count]
    eviction_ages: EvictionAges
    streams: list[StreamSummary]
    prefixes: list[PrefixSummary]
    incomplete: list[str]
    notes: list[str]
    before_start: BeforeStart = msgspec.field(default_factory=BeforeStart)
    baseline: "Summary | None" = None
    prompts: Prompts = msgspec.field(default_factory=unknown_prompts)
    reports_reuse: bool = False
    diagnosis: Diagnosis | None = None
    models: list[Group] = []
    by: str | None = None
    groups: list[Group] | None = None
    read_as: list[str] = []
    unlimited_cache: bool = False
    at_most: bool = False
    measured: Prompts | None = None


def summarize(
    run: Run, accounts: Accounts, by: str | None = None, diagnosed: Diagnosed | None = None
) -> Summary:
    """The figures so far. A request that loads is in the figures once the request has ended."""
    streams = _sorted_streams(run)
    total = accounts.total_tally()
    prefixes = accounts.prefixes
    summary = Summary(
        *accounts.period(streams),
        origins=_counts(total, ORIGINS),
        causes=_counts(total, CAUSES),
        eviction_ages=_ages(total),
        streams=[_stream_summary(stream, accounts) for stream in streams],
        prefixes=list(map(_prefix_summary, prefixes.top(TOP_PREFIXES))) if prefixes else [],
        incomplete=incomplete(run),
        notes=notes_on(run),
        before_start=copy(accounts.before_start),
        prompts=accounts.total_prompts(streams),
        reports_reuse=accounts.departed.reports_reuse and all(s.reports_reuse for s in streams),
        diagnosis=diagnosis_of(diagnosed) if diagnosed else None,
        read_as=run.read_as,
        unlimited_cache=not run.has_caches,
        at_most=run.overstates_hits,
    )
    if prefixes and prefixes.was_pruned:
        summary.notes.append(
            f"Only the {prefixes.kept:,} costliest prefixes were kept: their figures may be low."
        )
    if not run.has_prompts:
        summary.notes.append("A trace has no tokens, so it cannot show where prompts break.")
    if "model" in accounts.groups:
        summary.models = accounts.groups["model"].ranked()
    if by is not None:
        summary.by = by
        summary.groups = accounts.groups[by].ranked()
        if left_out := accounts.groups[by].left_out:
            summary.incomplete.append(
                f"{left_out:,} requests are in no group, since there are {MAX_GROUPS:,} already"
            )
    if run.reported is not None:
        requests, tokens, hit_tokens = run.reported
        summary.measured = Prompts(tokens, hit_tokens, requests=requests)
    return summary


def hash_text(block_hash: BlockHash) -> str:
    """A hash as text, because JSON readers round 64-bit integers."""
    return block_hash[:_MAX_HASH_BYTES].hex() if isinstance(block_hash, bytes) else str(block_hash)


def incomplete(run: Run) -> list[str]:
    """Every reason why work may be missing, or may have the wrong cause."""
    reasons = [*run.flaws, *missing_work(run)]
    if run.forgotten_evictions:
        reasons.append(
            f"{run.forgotten_evictions:,} evictions fell out of the history, so some blocks shown "
            f"as cold may have been evicted. Raise --history from {run.history}"
        )
    return reasons


def missing_work(run: Run) -> list[str]:
    """Every reason why the streams may not show all that their engines did."""
    losses = run.losses
    reasons = [f"{source}: {losses.troubles[source]}" for source in sorted(losses.troubled)]
    for stream in _sorted_streams(run):
        for flaw, times in stream.flaws.items():
            reasons.append(f"{stream.id}: {flaw}" + (f", {times:,} times" if times > 1 else ""))
        if stream.has_left:
            continue
        if not stream.is_in_step:
            reasons.append(f"{stream.id}: stale ({stream.stale_reason or 'it has not caught up'})")
        elif stream.health is Health.STALE:
            reasons.append(f"{stream.id}: stale (its publisher says so)")
    if run.has_caches and not (run.streams or losses.closed_streams or reasons):
        reasons.append("no engine was heard from. Check the sources, and that their events are on")
    if losses.left_stale:
        reasons.append(
            f"{losses.left_stale:,} of the streams that left were stale by then, so their last "
            "batches may be missing"
        )
    if losses.flawed_closed_streams:
        reasons.append(f"{losses.flawed_closed_streams:,} unlisted streams were incomplete")
    if losses.too_many_streams:
        reasons.append(f"streams after the first {MAX_STREAMS} were left out")
    return reasons


def notes_on(run: Run) -> list[str]:
    """What qualifies a run's figures, though no work is missing."""
    streams = _sorted_streams(run)
    notes = [*filter(None, map(_note_on_plugin, streams)), *hashing_warnings(streams)]
    notes += unknown_past(run)
    if closed := run.losses.closed_streams:
        notes.append(f"Streams that have left, and count only in the totals: {closed:,}.")
    for source, reason in run.losses.troubles.items():
        if source not in run.losses.troubled:  # if the trouble cost any batch, a gap says so
            notes.append(f"Earlier, {source}: {reason}")
    return notes


def unknown_past(run: Run) -> list[str]:
    """One remark on the causes, if reading began while the engines were at work."""
    if any(stream.was_carried for stream in run.streams.values()):
        cause = "Earlier files of this recording were not read"
    elif any(stream.was_running for stream in run.streams.values()):
        cause = "Servers were already running when they were first followed"
    else:
        return []
    return [f"{cause}, so a block that was last seen before then shows as cold."]


def hashing_warnings(streams: Sequence[Stream]) -> Iterator[str]:
    """A sentence for each pair of engines, and each engine and tier, that hash differently."""
    by_model: defaultdict[str | None, dict[object, Stream]] = defaultdict(dict)
    for stream in streams:
        if layout := stream.engine.layout:
            scheme = (layout.root_hash, layout.hash_unit, layout.lookahead)
            by_model[stream.engine.model].setdefault(scheme, stream)
    for by_scheme in by_model.values():
        if len(by_scheme) > 1:
            one, other, *_ = by_scheme.values()
            yield (
                f"{one.id} and {other.id} hash differently: they differ in the algorithm, the "
                f"seed, the block size or speculative decoding. {HASHING_BLINDS}"
            )
    for stream in streams:
        if "new" not in stream.origins:
            continue
        tiers = stream.tiers.values()
        foreign = {tier.medium for tier in tiers if tier.foreign_stores >= _ENOUGH_STORES}
        foreign -= {tier.medium for tier in tiers if tier.shares_hashes}
        for medium in sorted(foreign):
            yield (
                f"{stream.id} and its {medium} tier seem to hash differently: the tier has named "
                f"none of the engine's blocks. {HASHING_BLINDS}"
            )


def _note_on_plugin(stream: Stream) -> str | None:
    if "unlabelled" in stream.origins and "new" not in stream.origins:
        return f"{stream.id} sends no origins, so its work has no causes. Is the plugin active?"
    if not stream.gives_prompt_lengths:
        return f"{stream.id} gives no prompt lengths, so its hit rate is unknown. {UPGRADE}"
    if not stream.reports_reuse:
        return f"{stream.id} does not report every hit, so its reuse is unknown. {UPGRADE}"
    return None


def _sorted_streams(run: Run) -> list[Stream]:
    return [run.streams[stream_id] for stream_id in sorted(run.streams)]


def _stream_summary(stream: Stream, accounts: Accounts) -> StreamSummary:
    account = accounts.of(stream)
    resident_blocks = stream.resident_blocks()
    tiers = []
    for tier in sorted(stream.tiers.values(), key=lambda tier: (tier.group, tier.medium)):
        key = (tier.medium, tier.group)
        tiers.append(
            TierSummary(
                *key,
                counted=key == stream.engine.counted,
                resident_blocks=resident_blocks.get(key, 0),
                removed_blocks=tier.removed_blocks,
                origins=_counts(account.tiers[key], ORIGINS),
                causes=_counts(account.tiers[key], CAUSES),
            )
        )
    return StreamSummary(
        *stream.id,
        health=stream.health.value,
        batches=stream.batches,
        gaps=stream.gaps,
        restarts=stream.restarts,
        origins=_counts(account.tally, ORIGINS),
        causes=_counts(account.tally, CAUSES),
        eviction_ages=_ages(account.tally),
        tiers=tiers,
        prompts=accounts.prompts_of(stream),
        reports_reuse=stream.reports_reuse,
        left=stream.has_left,
        engine=stream.engine.description,
    )


def _prefix_summary(prefix: Prefix) -> PrefixSummary:
    return PrefixSummary(
        hash_text(prefix.first_block),
        prefix.times,
        prefix.blocks,
        prefix.tokens,
        prefix.main_cause,
        prefix.request_id,
    )


def _counts(tally: Tally, names: Iterable[str]) -> dict[str, Count]:
    return {name: Count(tally.blocks[name], tally.tokens[name]) for name in names}


def _ages(tally: Tally) -> EvictionAges:
    return EvictionAges([*AGE_BOUNDS, None], list(tally.ages), tally.age_sum)
