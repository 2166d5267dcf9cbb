"""A summary as tables of text. The terminal, the page and `top` all show these."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from .._analysis.accounting.summary import Count, StreamSummary, Summary
from .._text import printable
from ..updates import StreamId

MEANINGS = {
    "new": "computed by the engine",
    "reused": "found in its own cache",
    "loaded": "supplied by a connector",
    "in_place": "added to a cached block",
    "unlabelled": "stored with no origin",
    "duplicate": "a copy was resident",
    "other_tier": "held by another tier",
    "other_server": "held by another engine",
    "evicted": "evicted here earlier",
    "cold": "none of the above",
}
_ALWAYS_SHOWN = ("new", "reused", "loaded")


class Table(NamedTuple):
    title: str
    # A header that starts with ">" is that of a column of numbers.
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


def share(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def short(number: int) -> str:
    for suffix, size in (("T", 10**12), ("G", 10**9), ("M", 10**6), ("k", 10**3)):
        if number >= size:
            return f"{round(number / size, 1):g}{suffix}"
    return str(number)


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:,.1f}".removesuffix(".0") + f" {unit}"
    return f"{seconds * 1000:.1f}".removesuffix(".0") + " ms"


def moment(time: float) -> datetime:
    return datetime.fromtimestamp(min(time, 253_402_300_799), UTC)


def recomputed(causes: dict[str, Count]) -> int:
    return sum(count.tokens for cause, count in causes.items() if cause != "cold")


def period(summary: Summary) -> str:
    if summary.start is None or summary.end is None:
        return "No events"
    count = len(summary.streams)
    return (
        f"{count} stream{'' if count == 1 else 's'}, {duration(summary.end - summary.start)} "
        f"from {moment(summary.start):%Y-%m-%d %H:%M:%S} UTC"
    )


def headline(summary: Summary) -> str:
    again, computed = recomputed(summary.causes), summary.origins["new"].tokens
    if not computed:
        return "No tokens were labelled as computed."
    return f"{again:,} of {computed:,} computed tokens were recomputed ({share(again, computed)})."


def remarks(summary: Summary) -> list[str]:
    lines = [f"Incomplete: {reason}" for reason in summary.incomplete]
    return [printable(line) for line in (*lines, *summary.notes)]


def origins(summary: Summary) -> Table:
    shown = {n: c for n, c in summary.origins.items() if c.blocks or n in _ALWAYS_SHOWN}
    return _shares("Where tokens came from", "origin", shown)


def causes(summary: Summary) -> Table:
    return _shares("Why tokens were computed", "cause", summary.causes)


def streams(summary: Summary, number: Callable[[int], str] = "{:,}".format) -> Table:
    headers = (
        "stream",
        "health",
        ">gaps",
        ">restarts",
        ">reused",
        ">loaded",
        ">new",
        ">recomputed",
    )
    rows = [
        (
            _name(stream),
            stream.health,
            *_numbers(stream.gaps, stream.restarts),
            *(number(stream.origins[name].tokens) for name in ("reused", "loaded", "new")),
            number(recomputed(stream.causes)),
        )
        for stream in summary.streams
    ]
    return Table("Tokens by stream", headers, rows)


def details(summary: Summary) -> list[Table]:
    tables = (_ages(summary), _prefixes(summary), _tiers(summary))
    return [table for table in tables if table.rows]


def _shares(title: str, kind: str, counts: dict[str, Count]) -> Table:
    total = sum(count.tokens for count in counts.values())
    rows = [
        (name, *_numbers(count.blocks, count.tokens), share(count.tokens, total), MEANINGS[name])
        for name, count in counts.items()
    ]
    return Table(title, (kind, ">blocks", ">tokens", ">share", "meaning"), rows)


def _ages(summary: Summary) -> Table:
    ages, rows, so_far = summary.eviction_ages, [], 0
    for bound, blocks in zip(ages.up_to_seconds, ages.blocks, strict=True):
        so_far += blocks
        if blocks:
            within = "later" if bound is None else f"within {duration(bound)}"
            rows.append((within, f"{blocks:,}", share(so_far, sum(ages.blocks))))
    return Table("How soon evicted blocks came back", ("time", ">blocks", ">cumulative"), rows)


def _prefixes(summary: Summary) -> Table:
    headers = ("from block", ">times", ">blocks", ">tokens", "main cause", "last request")
    rows = [
        (
            prefix.first_block[:20],
            *_numbers(prefix.times, prefix.blocks, prefix.tokens),
            prefix.main_cause,
            printable(prefix.last_request_id or "-"),
        )
        for prefix in summary.prefixes
    ]
    return Table("Most recomputed prefixes", headers, rows)


def _tiers(summary: Summary) -> Table:
    tiers = [(stream, tier) for stream in summary.streams for tier in stream.tiers]
    shown = [name for name in summary.origins if any(t.origins[name].blocks for _, t in tiers)]
    headers = ("stream", "medium", "group", *(f">{n}" for n in (*shown, "removed", "resident")))
    rows = [
        (
            _name(stream),
            printable(tier.medium),
            f"{tier.group}" + (" (counted)" if tier.counted and len(stream.tiers) > 1 else ""),
            *_numbers(*(tier.origins[name].blocks for name in shown)),
            *_numbers(tier.removed_blocks, tier.resident_blocks),
        )
        for stream, tier in tiers
    ]
    return Table("Blocks by medium and group", headers, rows)


def _name(stream: StreamSummary) -> str:
    return printable(str(StreamId(stream.source, stream.rank, stream.topic)))


def _numbers(*numbers: int) -> list[str]:
    return [f"{number:,}" for number in numbers]
