"""An accountant's figures at one moment, and what qualifies them. `report --json` prints these."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from ..._cache.health import Health
from ..._cache.layout import EngineDescription
from ..._requests.bounded import clip
from ...schema import BlockHash
from ..diagnosis.breaks import Diagnosis
from .accountant import MAX_STREAMS, Accountant, Departed
from .entries import AGE_BOUNDS, CAUSES, ORIGINS, Entry, Prefix, Prefixes, Tally
from .prompts import Group, Prompts, total_of, unknown_prompts
from .stream_account import StreamAccount

TOP_PREFIXES = 10
UPGRADE = "Upgrade the plugin in its engine."
HASHING_BLINDS = "`other_server`, `other_tier` and `plan` cannot see across them."
_ENOUGH_STORES = 3  # a single one may be of blocks from before the recording


class Count(msgspec.Struct):
    """The amount under one origin or cause."""

    blocks: int
    tokens: int


class TierSummary(msgspec.Struct):
    """One medium and group. If it is `counted`, its figures are the stream's."""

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
    """One engine."""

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
    reports_reuse: bool  # if not, the figures under `reused` are missing some or all hits
    left: bool = False  # it has left the fleet
    engine: EngineDescription | None = None

    def knows_reuse_in(self, tier: TierSummary) -> bool:
        """Records give the hits of the counted group. Those of others need reuse reports."""
        is_other_group = tier.origins["new"].blocks and not tier.counted
        return bool(tier.origins["reused"].blocks) or (self.reports_reuse and not is_other_group)


class PrefixSummary(msgspec.Struct):
    """Every run of recomputed blocks that starts at `first_block`."""

    first_block: str
    times: int
    blocks: int
    tokens: int
    main_cause: str
    last_request_id: str | None


class BeforeStart(msgspec.Struct):
    """What engines replayed from before the recording began, and how much of it is in the sums."""

    batches: int = 0
    tokens: int = 0
    counted_tokens: int = 0

    def add(self, entries: list[Entry], counts: bool) -> None:
        """Take the entries of one such batch."""
        tokens = sum(entry.tokens for entry in entries if entry.counted)
        self.batches += 1
        self.tokens += tokens
        if counts:
            self.counted_tokens += tokens


class Summary(msgspec.Struct):
    """The whole fleet. `incomplete` lists why its figures may be wrong."""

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
    baseline: "Summary | None" = None  # the recording that this one is compared with
    prompts: Prompts = msgspec.field(default_factory=unknown_prompts)
    reports_reuse: bool = False  # whether every stream does
    diagnosis: Diagnosis | None = None
    models: list[Group] = []
    by: str | None = None
    groups: list[Group] | None = None  # by that, with the most computed prompt tokens first
    # Set only for a trace or a log, whose figures are those of an unlimited cache.
    read_as: list[str] = []
    measured: Prompts | None = None  # of the requests whose hits their own servers reported


def summarize(
    accountant: Accountant, prefixes: Prefixes | None = None, flaws: Iterable[str] = ()
) -> Summary:
    """The figures so far. `flaws` are those that only the caller knows, such as a recording's."""
    accounts = [accountant.accounts[stream] for stream in sorted(accountant.accounts)]
    departed = accountant.departed
    total = Tally()
    total.merge(departed.tally)
    for account in accounts:
        total.merge(account.tally)
    notes = [note for account in accounts for note in _notes(account)]
    notes += hashing_warnings(accounts)
    notes += unknown_past(accountant)
    if departed.streams:
        notes.append(f"Streams that have left, and count only in the totals: {departed.streams:,}.")
    spans = (time for account in accounts for time in (account.start, account.end))
    times = [time for time in spans if time is not None] + departed.times
    for source, reason in accountant.troubles.items():
        if source not in accountant.troubled:  # if it cost any batch, a gap says so
            notes.append(f"Earlier, {source}: {reason}")
    if prefixes is not None and prefixes.pruned:
        notes.append(
            f"Only the {prefixes.kept:,} costliest prefixes were kept: their figures may be low."
        )
    counted: list[StreamAccount | Departed] = (
        [*accounts, departed] if departed.streams else [*accounts]
    )
    return Summary(
        min(times, default=None),
        max(times, default=None),
        _counts(total, ORIGINS),
        _counts(total, CAUSES),
        _ages(total),
        [_stream(account) for account in accounts],
        [_prefix(prefix) for prefix in prefixes.top(TOP_PREFIXES)] if prefixes else [],
        [*flaws, *incomplete(accountant)],
        notes,
        prompts=total_of([each.prompts for each in counted]),
        reports_reuse=all(each.reports_reuse for each in counted),
    )


def incomplete(accountant: Accountant) -> list[str]:
    """Every reason why work may be missing, or have the wrong cause."""
    reasons = missing_work(accountant)
    if accountant.forgotten:
        reasons.append(
            f"{accountant.forgotten:,} evictions fell out of the history, so some blocks shown as "
            f"cold may have been evicted. Raise --history from {accountant.history}"
        )
    return reasons


def missing_work(accountant: Accountant) -> list[str]:
    """Every reason why the streams may not show all that their engines did."""
    reasons = [f"{source}: {accountant.troubles[source]}" for source in sorted(accountant.troubled)]
    for stream, account in sorted(accountant.accounts.items()):
        for flaw, times in account.flaws.items():
            reasons.append(f"{stream}: {flaw}" + (f", {times:,} times" if times > 1 else ""))
        if account.has_left:
            continue
        if not account.cache.synced:
            reasons.append(f"{stream}: stale ({account.stale_reason or 'it has not caught up'})")
        elif account.cache.health is Health.STALE:
            reasons.append(f"{stream}: stale (its publisher says so)")
    if not (accountant.accounts or accountant.departed.streams or reasons):
        reasons.append("no engine was heard from. Check the sources, and that their events are on")
    if accountant.left_stale:
        reasons.append(
            f"{accountant.left_stale:,} of the streams that left were stale by then, so their "
            "last batches may be missing"
        )
    if accountant.departed.flawed_streams:
        reasons.append(f"{accountant.departed.flawed_streams:,} unlisted streams were incomplete")
    if accountant.too_many_streams:
        reasons.append(f"streams after the first {MAX_STREAMS} were left out")
    return reasons


def unknown_past(accountant: Accountant) -> list[str]:
    """One remark on the causes, if reading began while the engines were at work."""
    accounts = accountant.accounts.values()
    if any(account.was_carried for account in accounts):
        cause = "Earlier files of this recording were not read"
    elif any(account.was_running for account in accounts):
        cause = "Servers were already running when they were first followed"
    else:
        return []
    return [f"{cause}, so a block that was last seen before then shows as cold."]


def hash_text(block_hash: BlockHash) -> str:
    """As text, because JSON readers round 64-bit integers."""
    return block_hash[:64].hex() if isinstance(block_hash, bytes) else str(block_hash)


def _notes(account: StreamAccount) -> Iterable[str]:
    blocks = account.tally.blocks
    if blocks["unlabelled"] and not blocks["new"]:
        yield f"{account.stream} sends no origins, so its work has no causes. Is the plugin active?"
    elif account.prompts.tokens is None:
        yield f"{account.stream} gives no prompt lengths, so its hit rate is unknown. {UPGRADE}"
    elif not account.reports_reuse:
        yield f"{account.stream} does not report every hit, so its reuse is unknown. {UPGRADE}"


def _stream(account: StreamAccount) -> StreamSummary:
    resident = {
        (clip(medium), group): blocks
        for (medium, group), blocks in account.cache.blocks_by_medium_and_group().items()
    }
    tiers = [
        TierSummary(
            tier.medium,
            tier.group,
            (tier.medium, tier.group) == account.engine.counted,
            resident.get((tier.medium, tier.group), 0),
            tier.removed,
            _counts(tier.tally, ORIGINS),
            _counts(tier.tally, CAUSES),
        )
        for tier in sorted(account.tiers.values(), key=lambda tier: (tier.group, tier.medium))
    ]
    return StreamSummary(
        *account.stream,
        account.cache.health.value,
        account.batches,
        account.gaps,
        account.restarts,
        _counts(account.tally, ORIGINS),
        _counts(account.tally, CAUSES),
        _ages(account.tally),
        tiers,
        account.prompts,
        account.reports_reuse,
        account.has_left,
        account.engine.description,
    )


def _prefix(prefix: Prefix) -> PrefixSummary:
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


def hashing_warnings(accounts: Sequence[StreamAccount]) -> Iterator[str]:
    """A sentence for each difference."""
    by_model: defaultdict[str | None, dict[object, StreamAccount]] = defaultdict(dict)
    for account in accounts:
        if layout := account.engine.layout:
            scheme = (layout.root_hash, layout.hash_unit, layout.lookahead)
            by_model[account.engine.model].setdefault(scheme, account)
    for by_scheme in (each for each in by_model.values() if len(each) > 1):
        one, other, *_ = by_scheme.values()
        yield (
            f"{one.stream} and {other.stream} hash differently: they differ in the algorithm, the "
            f"seed, the block size or speculative decoding. {HASHING_BLINDS}"
        )
    for account in accounts:
        foreign = {
            tier.medium for tier in account.tiers.values() if tier.foreign_stores >= _ENOUGH_STORES
        }
        foreign -= {tier.medium for tier in account.tiers.values() if tier.shares_hashes}
        if account.tally.blocks["new"]:
            for medium in sorted(foreign):
                yield (
                    f"{account.stream} and its {medium} tier seem to hash differently: the tier "
                    f"has named none of the engine's blocks. {HASHING_BLINDS}"
                )
