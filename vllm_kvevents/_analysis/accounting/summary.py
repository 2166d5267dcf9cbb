"""An accountant's figures at one moment. `report --json` prints exactly these structs."""

from collections.abc import Iterable

import msgspec

from ...schema import BlockHash
from .accountant import MAX_STREAMS, Accountant
from .books import StreamBook
from .entries import AGE_BOUNDS, CAUSES, ORIGINS, Tally
from .prefixes import KEPT, Prefixes

TOP_PREFIXES = 10


class Count(msgspec.Struct):
    blocks: int
    tokens: int


class TierSummary(msgspec.Struct):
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


class PrefixSummary(msgspec.Struct):
    first_block: str
    times: int
    blocks: int
    tokens: int
    main_cause: str
    last_request_id: str | None


class Summary(msgspec.Struct):
    start: float | None
    end: float | None
    origins: dict[str, Count]
    causes: dict[str, Count]
    eviction_ages: EvictionAges
    streams: list[StreamSummary]
    prefixes: list[PrefixSummary]
    incomplete: list[str]
    notes: list[str]


def summarize(
    accountant: Accountant, prefixes: Prefixes | None = None, flaws: Iterable[str] = ()
) -> Summary:
    """`flaws` are those that the accountant cannot know of, such as a recording's."""
    books = [accountant.books[stream] for stream in sorted(accountant.books)]
    total = Tally()
    for book in books:
        total.merge(book.tally)
    notes = [note for book in books for note in _notes(book)]
    for source, reason in accountant.troubles.items():
        if source not in accountant.troubled:  # if it cost any batch, a gap says so
            notes.append(f"Earlier, {source}: {reason}")
    if prefixes is not None and prefixes.pruned:
        notes.append(f"Only the {KEPT:,} costliest prefixes were kept: their figures may be low.")
    return Summary(
        accountant.start,
        accountant.end,
        _counts(total, ORIGINS),
        _counts(total, CAUSES),
        _ages(total),
        [_stream(book) for book in books],
        [
            PrefixSummary(
                hash_text(p.first_block), p.times, p.blocks, p.tokens, p.main_cause, p.request_id
            )
            for p in (prefixes.top(TOP_PREFIXES) if prefixes else ())
        ],
        [*flaws, *incomplete(accountant)],
        notes,
    )


def incomplete(accountant: Accountant) -> list[str]:
    """Every reason why work may be missing, or have the wrong cause."""
    reasons = [f"{source}: {accountant.troubles[source]}" for source in sorted(accountant.troubled)]
    for stream, book in sorted(accountant.books.items()):
        for flaw, times in book.flaws.items():
            reasons.append(f"{stream}: {flaw}" + (f", {times:,} times" if times > 1 else ""))
        if not book.synced:
            reasons.append(f"{stream}: stale ({book.stale_reason or 'it has not caught up'})")
    if accountant.too_many_streams:
        reasons.append(f"streams after the first {MAX_STREAMS} were left out")
    if accountant.forgotten:
        reasons.append(
            f"{accountant.forgotten:,} evictions fell out of the history, so some blocks shown as "
            f"cold may have been evicted. Raise --history from {accountant.history}"
        )
    return reasons


def hash_text(block_hash: BlockHash) -> str:
    """As text, because JSON readers round 64-bit integers."""
    return block_hash[:64].hex() if isinstance(block_hash, bytes) else str(block_hash)


def _notes(book: StreamBook) -> Iterable[str]:
    blocks = book.tally.blocks
    if blocks["unlabelled"] and not blocks["new"]:
        yield f"{book.stream} sends no origins, so its work has no causes. Is the plugin active?"
    elif blocks["new"] and not blocks["reused"]:
        yield f'{book.stream} shows no reuse: it had no hit, or its report_reuse is not "all".'


def _stream(book: StreamBook) -> StreamSummary:
    tiers = [
        TierSummary(
            tier.medium,
            tier.group,
            tier is book.lead,
            len(tier.copies.hashes),
            tier.removed,
            _counts(tier.tally, ORIGINS),
            _counts(tier.tally, CAUSES),
        )
        for tier in sorted(book.tiers.values(), key=lambda tier: (tier.group, tier.medium))
    ]
    return StreamSummary(
        *book.stream,
        book.health.value,
        book.batches,
        book.gaps,
        book.restarts,
        _counts(book.tally, ORIGINS),
        _counts(book.tally, CAUSES),
        _ages(book.tally),
        tiers,
    )


def _counts(tally: Tally, names: Iterable[str]) -> dict[str, Count]:
    return {name: Count(tally.blocks[name], tally.tokens[name]) for name in names}


def _ages(tally: Tally) -> EvictionAges:
    return EvictionAges([*AGE_BOUNDS, None], list(tally.ages), tally.age_sum)
