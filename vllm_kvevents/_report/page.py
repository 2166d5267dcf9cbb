"""The report as one HTML page. It has no script and loads nothing."""

from collections.abc import Iterable, Iterator
from html import escape

from .._analysis.accounting import Timeline
from .._text import printable
from . import comparison, markup, reasons, tables
from .charts import COLOURS, Layer, stacked_bars
from .diagnosis_tables import costliest_break, diagnosis_tables
from .summary import Summary

_ORIGINS_BOTTOM_UP = ("reused", "loaded", "in_place", "unlabelled", "new")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --soft: #5c6672; --line: #d9dee4; --warn: #fff3d6;
  --code: #eef1f4; --del: #ffd9d4; --ins: #cdf0d8 }
@media (prefers-color-scheme: dark) { :root { --soft: #9ba6b2; --line: #39414a; --warn: #4a3a10;
  --code: #242a31; --del: #66261f; --ins: #17502d } }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1120px; margin: 24px auto;
  padding: 0 20px }
h1 { font-size: 22px; margin: 4px 0 12px }
h2 { font-size: 16px; margin: 22px 0 6px }
header p, figcaption, th { color: var(--soft); font-weight: normal; margin: 0 }
.remark { background: var(--warn); padding: 6px 10px; margin: 6px 0; overflow-wrap: anywhere }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr));
  gap: 0 40px }
section { overflow-x: auto }
figure { margin: 0 0 8px; max-width: 640px }
details { border-bottom: 1px solid var(--line); padding: 8px 0 }
details > :not(summary) { margin-left: 16px }
summary { cursor: pointer }
code { font: 13px ui-monospace, monospace; background: var(--code); padding: 1px 4px;
  border-radius: 3px; white-space: pre-wrap; overflow-wrap: anywhere }
del { background: var(--del) }
ins { background: var(--ins) }
svg text { font-size: 11px; fill: var(--soft) }
.grid { stroke: var(--line) }
svg text.mark { font-weight: 600; fill: currentColor; stroke: Canvas; stroke-width: 3px;
  paint-order: stroke }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
.prose { width: 100%; max-width: 640px }
.prose td:last-child { white-space: normal; padding-right: 0 }
th, td { text-align: left; padding: 3px 16px 3px 0; border-bottom: 1px solid var(--line);
  white-space: nowrap; vertical-align: top }
@media (max-width: 480px) { figure + .prose :is(th, td):last-child { display: none } }
.number { text-align: right }
.key { display: inline-block; width: 10px; height: 10px; margin-right: 6px }
"""


def render(summary: Summary, timeline: Timeline, name: str) -> str:
    """The whole page. `timeline` feeds the charts, and `name` is the recording's file name."""
    title = escape(printable(name))
    findings = [*tables.measured_hit_rate(summary), *reasons.findings(summary)]
    findings.append(" ".join(costliest_break(summary)))
    findings += tables.left_out(summary)
    body = [
        f"<header><p>KV cache report of {title}. {escape(tables.period(summary))}.</p>",
        f"<h1>{tables.hit_rate(summary)}</h1></header>",
        *(f"<p>{escape(line)}</p>" for line in findings if line),
        *map(remark, tables.remarks(summary)),
        *(_comparison(summary.baseline, summary) if summary.baseline else ()),
        '<div class="pair">',
        _origins(summary, timeline),
        reasons.section(summary, timeline),
        "</div>",
        *map(section, (*diagnosis_tables(summary), *tables.groups(summary))),
    ]
    if not summary.read_as:  # the rest is about real caches
        body += map(section, (tables.streams(summary), *tables.details(summary)))
    return document(f"KV cache report: {title}", body)


def document(title: str, body: Iterable[str]) -> str:
    """A whole page in the reports' style. Both arguments are markup."""
    return "\n".join(
        (
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title><style>{_STYLE}</style>",
            *body,
            "</html>\n",
        )
    )


def remark(line: str) -> str:
    """A line of text that qualifies the figures."""
    return f'<p class="remark">{escape(line)}</p>'


def _comparison(before: Summary, after: Summary) -> Iterator[str]:
    yield section(comparison.table(before, after))
    for line in (comparison.headline(before, after), *comparison.remarks(before, after)):
        yield f"<p>{escape(line)}</p>"


def _origins(summary: Summary, timeline: Timeline) -> str:
    table = tables.origins(summary)
    layers = {name: Layer(name, COLOURS[name]) for name in _ORIGINS_BOTTOM_UP}
    chart = stacked_bars(timeline.intervals(), timeline.seconds, layers, table.title)
    colours = [COLOURS[name] for name, *_ in table.rows]
    return markup.section(table, chart if tables.has_times(summary) else "", colours)


def section(table: tables.Table, chart: str = "") -> str:
    """A table under its title and chart."""
    return markup.section(table, chart)
