"""Writes a document as one HTML page. The page has no script and loads nothing."""

from collections.abc import Iterator
from html import escape

from .._analysis.diagnosis.places import Diff
from .._text import printable
from .document import Chart, Document, Headline, Paragraph, RankedItem, Ranking, Remark, Table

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
body > p:first-of-type, figcaption, th { color: var(--soft); font-weight: normal; margin: 0 }
p { margin: 6px 0 }
.remark { background: var(--warn); padding: 6px 10px; margin: 6px 0; overflow-wrap: anywhere }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr));
  gap: 0 40px; align-items: start }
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


def as_html(document: Document, title: str) -> str:
    """The whole page."""
    lines = (
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_text(title)}</title><style>{_STYLE}</style>",
        f"<p>{_text(title)}</p>",
        *_markup(document),
        "</html>\n",
    )
    return "\n".join(lines)


def _markup(document: Document) -> Iterator[str]:
    for part in document:
        if isinstance(part, Paragraph):
            yield from map(_line, part.lines)
        elif isinstance(part, Table):
            yield _table(part) if part.rows else ""
        elif isinstance(part, Chart):
            yield f"<section><h2>{_text(part.title)}</h2>{part.figure}</section>"
        elif isinstance(part, Ranking):
            yield f"<h2>{_text(part.title)}</h2>" if part.title and part.items else ""
            yield from (_item(number, item) for number, item in enumerate(part.items, 1))
        else:
            yield from _markup(part.parts)


def _line(line: str | Headline | Remark | Diff) -> str:
    if isinstance(line, Headline):
        return f"<h1>{_text(line.text)}</h1>"
    if isinstance(line, Remark):
        return f'<p class="remark">{_text(line.text)}</p>'
    if isinstance(line, Diff):
        change = f"<del>{_text(line.earlier)}</del><ins>{_text(line.this)}</ins>"
        return f"<p><code>{_text(line.before)}{change}{_text(line.after)}</code></p>"
    return f"<p>{_text(line)}</p>"


def _item(number: int, item: RankedItem) -> str:
    summary = f"<b>{number}. {_text(item.head)}</b><br>{_text(item.gist)}"
    inside = "".join((*map(_line, item.details), *_markup(item.evidence)))
    if not inside:
        return f"<p>{summary}</p>"
    return f"<details><summary>{summary}</summary>{inside}</details>"


def _table(table: Table) -> str:
    classes = [' class="number"' if header.startswith(">") else "" for header in table.headers]

    def row(tag: str, cells: list[str]) -> str:
        pairs = zip(classes, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{kind}>{cell}</{tag}>" for kind, cell in pairs) + "</tr>"

    rows = [row("th", [_text(header.lstrip(">")) for header in table.headers])]
    for index, cells in enumerate(table.rows):
        first, *rest = map(_text, cells)
        if table.colours:
            first = f'<span class="key" style="background:{table.colours[index]}"></span>{first}'
        rows.append(row("td", [first, *rest]))
    start = '<table class="prose">' if table.ends_in_prose else "<table>"
    body = f"{start}{''.join(rows)}</table>"
    if table.chart:
        body = f'<div class="pair">{table.chart}{body}</div>'
    return f"<section><h2>{_text(table.title)}</h2>{body}</section>"


def _text(words: str) -> str:
    return escape(printable(words))
