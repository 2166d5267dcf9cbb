"""What `report` shows: one summary, or a summary beside its baseline."""

from collections.abc import Iterator

from .._analysis.accounting import Timeline
from . import reasons, tables
from .breaks import KINDS, Break, in_lower_case
from .charts import COLOURS, Layer, hit_rate_line, stacked_bars
from .document import Chart, Document, Headline, OnlyOnPage, Paragraph, Part, Remark, Table
from .numbers import UNKNOWN, count_of, is_a_date, moment, short
from .summary import Summary

_ORIGINS_BOTTOM_UP = ("reused", "loaded", "in_place", "unlabelled", "new")
_REAL_GAIN = "A small cache can gain less: vllm-kvevents check gives the gain in yours."


def summary_document(summary: Summary, timeline: Timeline | None = None) -> Document:
    """The headline, and each table that has rows. `timeline` feeds a page's charts."""
    head = Paragraph(
        [
            f"{tables.period(summary)}.",
            Headline(tables.hit_rate(summary)),
            *tables.measured_hit_rate(summary),
            *reasons.findings(summary),
            *_costliest_break(summary),
            *tables.left_out(summary),
            *map(Remark, tables.remarks(summary)),
        ]
    )
    breaks = (summary.diagnosis and summary.diagnosis.breaks) or []
    details: list[Part] = [
        reasons.table(summary, timeline),
        _break_table(breaks, summary),
        _fix_table(breaks),
    ]
    if not summary.unlimited_cache:  # these tables are about real caches
        details += [_origins(summary, timeline), tables.streams(summary), *tables.details(summary)]
    apps = tables.apps(summary.diagnosis.apps if summary.diagnosis else [])
    overview = OnlyOnPage([apps, *_hit_rate_over_time(summary, timeline)])
    before = summary.baseline
    if before is None:
        return [head, overview, *tables.groups(summary), *details]
    return [
        OnlyOnPage([head, overview]),
        Paragraph([_change_of_hit_rate(before, summary), *_sides(before, summary)]),
        _comparison_table(before, summary),
        *tables.groups(summary),
        OnlyOnPage(details),
    ]


def _hit_rate_over_time(summary: Summary, timeline: Timeline | None) -> list[Chart]:
    """The chart, or nothing if the input has no times or no known hit rate."""
    if timeline is None or not tables.has_times(summary) or _hit_rate(summary) is None:
        return []
    return [Chart("Hit rate over time", hit_rate_line(timeline.hit_rate_terms(), timeline.seconds))]


def _origins(summary: Summary, timeline: Timeline | None) -> Table:
    table = tables.origins(summary)
    if timeline is None:
        return table
    layers = {name: Layer(name, COLOURS[name]) for name in _ORIGINS_BOTTOM_UP}
    chart = stacked_bars(timeline.intervals(), timeline.seconds, layers, table.title)
    return table._replace(chart=chart, colours=[COLOURS[name] for name, *_ in table.rows])


# The diagnosis


def _costliest_break(summary: Summary) -> list[str]:
    """The sentences on the costliest break and on the breaks that it needs, if there is one."""
    if summary.diagnosis is None or not summary.diagnosis.breaks:
        return []
    breaks = summary.diagnosis.breaks
    top = breaks[0]
    together = [*(found for found in breaks if found.id in top.needs), top]
    lost = sum(found.most_tokens for found in together)
    cost = f"{count_of(top.requests, 'request')} at most {short(lost)} tokens"
    if summary.prompts.tokens:
        cost += f", {_lost_points(lost, summary)} points of hit rate"
    if len(together) == 1:
        return [f"{_break_name(top)} costs {cost}.", top.fix, _REAL_GAIN]
    names = "; ".join(in_lower_case(_break_name(found)) for found in together)
    return [f"{len(together)} breaks gain only together, and cost {cost}: {names}.", _REAL_GAIN]


def _break_name(found: Break) -> str:
    what = KINDS[found.kind].what
    if found.group is not None:
        return f"{what} (group {found.group})"
    if found.where is not None:
        return f"{what} (in {found.where})"
    return what if found.token is None else f"{what} (token {found.token:,})"


def _lost_points(lost_tokens: int, summary: Summary) -> str:
    prompts = summary.prompts
    tokens = (prompts.tokens or 0) - (prompts.decode_tokens or 0)
    return f"{100 * lost_tokens / tokens:.1f}" if tokens else UNKNOWN


def _break_table(breaks: list[Break], summary: Summary) -> Table:
    row_of = {found.id: str(row) for row, found in enumerate(breaks, 1)}
    columns = {
        ">#": list(row_of.values()),
        "kind": [found.kind for found in breaks],
        ">requests": [f"{found.requests:,}" for found in breaks],
        ">at token": ["-" if found.token is None else f"{found.token:,}" for found in breaks],
        "in": [_where(found) for found in breaks],
        ">tokens at most": [f"{found.most_tokens:,}" for found in breaks],
        ">points": [_lost_points(found.most_tokens, summary) for found in breaks],
        "only with": [
            ", ".join(f"#{row_of[needed]}" for needed in found.needs) for found in breaks
        ],
        "first seen": [_first_seen(found) for found in breaks],
        "explain": [found.request_id for found in breaks],
    }
    columns = {header: cells for header, cells in columns.items() if any(cells)}
    return Table("Where prompts break", tuple(columns), list(zip(*columns.values(), strict=True)))


def _first_seen(found: Break) -> str:
    return f"{moment(found.first_seen):%m-%d %H:%M:%S}" if is_a_date(found.first_seen) else ""


def _where(found: Break) -> str:
    return (found.where or "") if found.group is None else f"group {found.group}"


def _fix_table(breaks: list[Break]) -> Table:
    rows = dict.fromkeys((found.kind, found.fix) for found in breaks)
    return Table("How to fix them", ("kind", "fix"), list(rows), ends_in_prose=True)


# The baseline. Two summaries are compared by shares, since their lengths may differ.


def _change_of_hit_rate(before: Summary, after: Summary) -> str:
    """The sentence that says how the hit rate changed, or else the share of cached tokens."""
    what = "Hit rate"
    old, new = _hit_rate(before), _hit_rate(after)
    if before.prompts.tokens is None or after.prompts.tokens is None:
        what = "Tokens reused or loaded"
        old, new = (_share(summary, "reused", "loaded") for summary in (before, after))
    line = f"{what}: {_percent(old)} before, {_percent(new)} after"
    return f"{line}." if old is None or new is None else f"{line} ({_points(old, new)} points)."


def _sides(before: Summary, after: Summary) -> Iterator[str]:
    """What each side covers, and what qualifies its figures."""
    for side, summary in (("Before", before), ("After", after)):
        yield f"{side}: {tables.period(summary)}."
        yield from (f"{side}: {line}" for line in tables.remarks(summary))


def _comparison_table(before: Summary, after: Summary) -> Table:
    """Each origin, and under `new` each cause, as tokens and as a share of all tokens."""
    rows = []
    for origin in after.origins:
        if (
            origin in ("new", "reused", "loaded")
            or _tokens(before, origin)
            or _tokens(after, origin)
        ):
            rows.append((origin, *_cells(before, after, origin)))
        if origin == "new":
            rows += [(f"new: {cause}", *_cells(before, after, cause)) for cause in after.causes]
    headers = ("origin", ">before", ">share", ">after", ">share", ">points")
    return Table("Tokens before and after", headers, rows)


def _cells(before: Summary, after: Summary, name: str) -> tuple[str, ...]:
    old, new = _share(before, name), _share(after, name)
    counts = [
        UNKNOWN if name == "reused" and share is None else f"{_tokens(summary, name):,}"
        for summary, share in ((before, old), (after, new))
    ]
    change = UNKNOWN if old is None or new is None else _points(old, new)
    return counts[0], _percent(old), counts[1], _percent(new), change


def _tokens(summary: Summary, name: str) -> int:
    return (summary.origins | summary.causes)[name].tokens


def _share(summary: Summary, *names: str) -> float | None:
    """None without reuse reports, since those hits are then missing from the whole."""
    total = sum(count.tokens for count in summary.origins.values())
    if not summary.reports_reuse or not total:
        return None
    return sum(_tokens(summary, name) for name in names) / total


def _hit_rate(summary: Summary) -> float | None:
    hit_tokens, tokens = summary.prompts.hit_rate_terms() or (0, 0)
    return hit_tokens / tokens if tokens else None


def _percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.1%}"


def _points(old: float, new: float) -> str:
    return f"{100 * (new - old):+.1f}"
