"""A summary's diagnosis as tables of text."""

from .._text import printable
from .breaks import KINDS, Break
from .summary import Summary
from .tables import UNKNOWN, Table, short

_REAL_GAIN = "A small cache can gain less: vllm-kvevents check gives the gain in yours."


def diagnosis_tables(summary: Summary) -> list[Table]:
    """Where prompts break, and their fixes. No table is empty."""
    breaks = (summary.diagnosis and summary.diagnosis.breaks) or []
    tables = (_breaks(breaks, summary), _fixes(breaks))
    return [table for table in tables if table.rows]


def costliest_break(summary: Summary) -> list[str]:
    """The sentences on the costliest break and those that it needs, if there is one."""
    if summary.diagnosis is None or not summary.diagnosis.breaks:
        return []
    breaks = summary.diagnosis.breaks
    top = breaks[0]
    together = [*(each for each in breaks if each.id in top.needs), top]
    lost = sum(each.lost_tokens for each in together)
    cost = f"{top.requests:,} request{'s' * (top.requests != 1)} at most {short(lost)} tokens"
    if summary.prompts.tokens:
        cost += f", {_points(lost, summary)} points of hit rate"
    if len(together) == 1:
        return [f"{_name(top)} costs {cost}.", top.fix, _REAL_GAIN]
    names = "; ".join(name[0].lower() + name[1:] for name in map(_name, together))
    return [f"{len(together)} breaks gain only together, and cost {cost}: {names}.", _REAL_GAIN]


def _name(place: Break) -> str:
    what = KINDS[place.kind].what
    if place.group is not None:
        return f"{what} (group {place.group})"
    if place.where is not None:
        return f"{what} (in {printable(place.where)})"
    return what if place.token is None else f"{what} (token {place.token:,})"


def _points(lost_tokens: int, summary: Summary) -> str:
    prompts = summary.prompts
    tokens = (prompts.tokens or 0) - (prompts.decode_tokens or 0)
    return f"{100 * lost_tokens / tokens:.1f}" if tokens else UNKNOWN


def _breaks(breaks: list[Break], summary: Summary) -> Table:
    row_of = {place.id: str(row) for row, place in enumerate(breaks, 1)}
    columns = {
        ">#": list(row_of.values()),
        "kind": [place.kind for place in breaks],
        ">requests": [f"{place.requests:,}" for place in breaks],
        ">at token": ["-" if place.token is None else f"{place.token:,}" for place in breaks],
        "in": [_where(place) for place in breaks],
        ">tokens at most": [f"{place.lost_tokens:,}" for place in breaks],
        ">points": [_points(place.lost_tokens, summary) for place in breaks],
        "only with": [", ".join(f"#{row_of[each]}" for each in place.needs) for place in breaks],
        "explain": [printable(place.request_id) for place in breaks],
    }
    columns = {header: cells for header, cells in columns.items() if any(cells)}
    return Table("Where prompts break", tuple(columns), list(zip(*columns.values(), strict=True)))


def _where(place: Break) -> str:
    return printable(place.where or "") if place.group is None else f"group {place.group}"


def _fixes(breaks: list[Break]) -> Table:
    rows = dict.fromkeys((place.kind, place.fix) for place in breaks)
    return Table("How to fix them", ("kind", "fix"), list(rows), ends_in_prose=True)
