"""Two summaries side by side. They are compared by shares, since their lengths may differ."""

from collections.abc import Iterator

from . import tables
from .summary import Summary

_UNKNOWN = tables.UNKNOWN


def headline(before: Summary, after: Summary) -> str:
    """The sentence that says how the hit rate changed, or else the share of cached tokens."""
    what = "Hit rate"
    old, new = _hit_rate(before), _hit_rate(after)
    if before.prompts.tokens is None or after.prompts.tokens is None:
        what = "Tokens reused or loaded"
        old, new = (_share(summary, "reused", "loaded") for summary in (before, after))
    line = f"{what}: {_percent(old)} before, {_percent(new)} after"
    return f"{line}." if old is None or new is None else f"{line} ({_points(old, new)} points)."


def remarks(before: Summary, after: Summary) -> Iterator[str]:
    """What each side covers, and what qualifies its figures."""
    for side, summary in (("Before", before), ("After", after)):
        yield f"{side}: {tables.period(summary)}."
        yield from (f"{side}: {line}" for line in tables.remarks(summary))


def table(before: Summary, after: Summary) -> tables.Table:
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
    return tables.Table("Tokens before and after", headers, rows)


def _cells(before: Summary, after: Summary, name: str) -> tuple[str, ...]:
    old, new = _share(before, name), _share(after, name)
    counts = [
        _UNKNOWN if name == "reused" and share is None else f"{_tokens(summary, name):,}"
        for summary, share in ((before, old), (after, new))
    ]
    change = _UNKNOWN if old is None or new is None else _points(old, new)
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
    return _UNKNOWN if share is None else f"{share:.1%}"


def _points(old: float, new: float) -> str:
    return f"{100 * (new - old):+.1f}"
