"""A summary as sentences and tables. `report` and `top` both show these."""

from collections.abc import Callable, Iterator, Sequence

from .._analysis.accounting import Group, Prompts
from .._text import printable
from ..updates import StreamId
from .breaks import App
from .document import Table
from .numbers import UNKNOWN, count_of, duration, moment, share
from .summary import Count, StreamSummary, Summary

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
    "cold": "new content, a reply or a changed prompt",
}
_ALWAYS_SHOWN = ("new", "reused", "loaded")
_MAX_GROUP_ROWS = 20


def recomputed(causes: dict[str, Count]) -> int:
    """The tokens that were computed for any cause but `cold`."""
    return sum(count.tokens for cause, count in causes.items() if cause != "cold")


def period(summary: Summary) -> str:
    """What the summary covers: how many streams or requests, for how long and from when."""
    if summary.read_as:
        seconds = (summary.end or 0) - (summary.start or 0)
        span = f" over {duration(seconds)}" if seconds else ""
        requests = count_of(summary.prompts.requests or 0, "request")
        return f"{requests}{span}. Read as {'; '.join(summary.read_as)}"
    count = len(summary.streams)
    if not count:
        return "No events, because no source was reached"
    streams = count_of(count, "stream")
    if summary.start is None or summary.end is None:
        return f"No events from {streams}"
    return (
        f"{streams}, {duration(summary.end - summary.start)} "
        f"from {moment(summary.start):%Y-%m-%d %H:%M:%S} UTC"
    )


def has_times(summary: Summary) -> bool:
    """False for a trace or a log whose rows do not say when they were sent."""
    return not summary.read_as or summary.start != summary.end


def hit_rate(summary: Summary) -> str:
    """The sentence that gives the hit rate as vLLM counts it: prompt tokens at first admission."""
    terms = summary.prompts.hit_rate_terms()
    if terms is None:
        return f"Hit rate: {UNKNOWN}."
    hit_tokens, tokens = terms
    if not tokens:
        return "No prompt looked in the cache, so there is no hit rate."
    what = "Hit rate in an unlimited cache" if summary.unlimited_cache else "Hit rate"
    what += ": at most" if summary.at_most else ":"
    return f"{what} {share(hit_tokens, tokens)}, {hit_tokens:,} of {tokens:,} prompt tokens."


def measured_hit_rate(summary: Summary) -> Iterator[str]:
    """A sentence on what the servers of a trace or a log reported, if they did."""
    if (measured := summary.measured) is not None:
        is_all = measured.requests == summary.prompts.requests
        some = "" if is_all else f" for {measured.requests:,} of the requests"
        yield (
            f"Its own servers reported {_hit_rate(measured)}{some}, {measured.hit_tokens:,} of "
            f"{measured.tokens:,} prompt tokens."
        )


def left_out(summary: Summary) -> Iterator[str]:
    """A sentence on hand-overs and one on readmissions, which the hit rate leaves out."""
    prompts = summary.prompts
    if prompts.handed_over_tokens:
        yield (
            f"Decode servers loaded {prompts.handed_over_tokens:,} tokens from their prefill "
            "servers. That is a hand-over, and no hit."
        )
    if not prompts.readmissions or prompts.readmitted_tokens is None:
        return
    times = "once" if prompts.readmissions == 1 else f"{prompts.readmissions:,} times"
    line = f"Preempted requests came back {times}, for {prompts.readmitted_tokens:,} tokens."
    if prompts.readmitted_hit_tokens is not None:
        again = prompts.readmitted_tokens - prompts.readmitted_hit_tokens
        line += f" They computed {again:,} of those again, and the rest count as reused or loaded."
    yield line


def remarks(summary: Summary) -> list[str]:
    """The lines that qualify the figures: why they are incomplete, and then any notes."""
    lines = [f"Incomplete: {reason}" for reason in summary.incomplete]
    lines += [*_before_start(summary), *summary.notes]
    lines += summary.diagnosis.notes if summary.diagnosis else []
    return list(map(printable, lines))


def _before_start(summary: Summary) -> Iterator[str]:
    before = summary.before_start
    if before.counted_tokens:
        total = sum(count.tokens for count in summary.origins.values())
        yield (
            f"{before.counted_tokens:,} of these {total:,} tokens "
            f"({share(before.counted_tokens, total)}) predate the recording's start: the engines "
            "replayed them."
        )


def origins(summary: Summary) -> Table:
    """Blocks and tokens by origin. The rarer origins are left out while they have none."""
    shown = {
        name: count
        for name, count in summary.origins.items()
        if count.blocks or name in _ALWAYS_SHOWN
    }
    table = _shares("Where tokens came from", "origin", shown if summary.streams else {})
    if summary.reports_reuse:
        return table
    rows = []
    for name, blocks, tokens, _, meaning in table.rows:  # the whole is unknown too
        is_missing = name == "reused" and not shown[name].blocks
        counts = (UNKNOWN, UNKNOWN) if is_missing else (blocks, tokens)
        rows.append((name, *counts, UNKNOWN, meaning))
    return table._replace(rows=rows)


def causes(summary: Summary) -> Table:
    """Computed blocks and tokens by cause."""
    return _shares("Why tokens were computed", "cause", summary.causes if summary.streams else {})


def streams(summary: Summary, format_tokens: Callable[[int], str] = "{:,}".format) -> Table:
    """Each stream's health and tokens. `format_tokens` lets a narrow screen shorten the counts."""
    headers = (
        "stream",
        "health",
        ">gaps",
        ">restarts",
        ">hit rate",
        ">reused",
        ">loaded",
        ">new",
        ">recomputed",
    )
    rows = [
        (
            _name(stream),
            "left" if stream.left else stream.health,
            *_numbers(stream.gaps, stream.restarts),
            _hit_rate(stream.prompts),
            format_tokens(stream.origins["reused"].tokens) if stream.reports_reuse else UNKNOWN,
            *(format_tokens(stream.origins[name].tokens) for name in ("loaded", "new")),
            format_tokens(recomputed(stream.causes)),
        )
        for stream in summary.streams
    ]
    return Table("Tokens by stream", headers, rows)


def groups(summary: Summary) -> list[Table]:
    """The requests by what was asked for, and by model if there are several."""
    shown = {"model": summary.models} if len(summary.models) > 1 else {}
    if summary.by is not None:
        shown[summary.by] = summary.groups or []
    return [_groups(by, groups) for by, groups in shown.items()]


def _groups(by: str, groups: Sequence[Group]) -> Table:
    def count(number: int | None) -> str:
        return UNKNOWN if number is None else f"{number:,}"

    rows = []
    for group in groups[:_MAX_GROUP_ROWS]:
        computed = None if group.hit_tokens is None else (group.tokens or 0) - group.hit_tokens
        name = "(none)" if group.key is None else printable(group.key)
        rows.append((name, *map(count, (group.requests, group.tokens, computed)), _hit_rate(group)))
    title = f"Requests by {by}"
    if len(groups) > len(rows):
        title += f": the {len(rows)} of {len(groups):,} that computed most"
    return Table(title, (by, ">requests", ">prompt tokens", ">computed", ">hit rate"), rows)


def apps(apps: Sequence[App]) -> Table:
    """Each app's hit rate and repeated text."""
    rows = [
        (
            app.name,
            *_numbers(app.requests, app.prompt_tokens),
            share(app.hit_tokens, app.prompt_tokens),
            share(app.repeated_tokens, app.prompt_tokens),
        )
        for app in apps
    ]
    headers = ("app", ">requests", ">prompt tokens", ">hit rate", ">computed again")
    return Table("Apps", headers, rows)


def details(summary: Summary) -> list[Table]:
    """The tables of eviction ages, prefixes and tiers, except those that have no rows."""
    tables = (_ages(summary), _prefixes(summary), _tiers(summary))
    return [table for table in tables if table.rows]


def _shares(title: str, kind: str, counts: dict[str, Count]) -> Table:
    total = sum(count.tokens for count in counts.values())
    rows = [
        (name, *_numbers(count.blocks, count.tokens), share(count.tokens, total), MEANINGS[name])
        for name, count in counts.items()
    ]
    return Table(title, (kind, ">blocks", ">tokens", ">share", "meaning"), rows, ends_in_prose=True)


def _ages(summary: Summary) -> Table:
    ages = summary.eviction_ages
    rows = []
    so_far = 0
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
    tiers = [tier for stream in summary.streams for tier in stream.tiers]
    shown = [name for name in summary.origins if any(tier.origins[name].blocks for tier in tiers)]
    headers = (
        "stream",
        "medium",
        "group",
        *(f">{name}" for name in shown),
        ">removed",
        ">resident",
    )
    rows = []
    for stream in summary.streams:
        for tier in stream.tiers:
            group = str(tier.group)
            if tier.counted and len(stream.tiers) > 1:
                group += " (counted)"
            stored = [tier.origins[name].blocks for name in shown]
            numbers = _numbers(*stored, tier.removed_blocks, tier.resident_blocks)
            if "reused" in shown and not stream.knows_reuse_in(tier):
                numbers[shown.index("reused")] = UNKNOWN
            rows.append((_name(stream), printable(tier.medium), group, *numbers))
    return Table("Blocks by medium and group", headers, rows)


def _hit_rate(prompts: Prompts) -> str:
    terms = prompts.hit_rate_terms()
    return UNKNOWN if terms is None else share(*terms)


def _name(stream: StreamSummary) -> str:
    return printable(str(StreamId(stream.source, stream.rank, stream.topic)))


def _numbers(*numbers: int) -> list[str]:
    return [f"{number:,}" for number in numbers]
