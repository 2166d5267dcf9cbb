"""A plan as one HTML page. It has no script and loads nothing."""

from collections.abc import Iterable, Iterator
from html import escape

from .._text import printable
from . import page, plan_tables
from .curve_chart import curve_chart
from .plan import Plan

_CHART_TITLES = {
    "blocks": "Hit rate by each server's GPU cache",
    "offload_blocks": "Hit rate by each server's CPU tier",
}


def render(plan: Plan, name: str) -> str:
    """The whole page. `name` is that of the input."""
    title = escape(printable(name))
    body: list[str] = []
    for each in (plan, *plan.other_models):
        model = f". {escape(plan_tables.heading(each))}" if plan.other_models else ""
        body += _body(each, title + model)
    return page.document(f"KV cache plan: {title}", body)


def _body(plan: Plan, title: str) -> tuple[str, ...]:
    ranking = "".join(
        f"<li>{escape(gain)}.<br><small>{escape(cost)}</small></li>"
        for gain, cost in plan_tables.ranking(plan)
    )
    notes = [*plan_tables.knees(plan), *plan_tables.routing_note(plan)]
    return (
        f"<header><p>Plan for {title}. {escape(plan_tables.scope(plan))}</p>",
        f"<h1>{_headline(plan)}</h1></header>",
        *map(page.remark, plan_tables.doubts(plan)),
        f"<p>{escape(' '.join(plan_tables.standing(plan)))}</p>",
        f"<h2>What would gain most</h2><ol>{ranking}</ol>" if ranking else "",
        '<div class="pair">',
        *charts(plan, _CHART_TITLES),
        "</div>",
        *(f"<p>{escape(line)}</p>" for line in notes),
        page.section(plan_tables.scenarios(plan)) if plan.scenarios else "",
        *map(page.remark, plan_tables.warnings(plan)),
    )


def _headline(plan: Plan) -> str:
    ceiling = plan_tables.rate(plan, plan.ceiling_hit_tokens)
    if plan.observed_hit_tokens is None:
        return f"The hit rate can reach {ceiling}."
    observed = plan_tables.rate(plan, plan.observed_hit_tokens)
    return f"The hit rate is {observed}" + ("." if plan.doubts else f", and can reach {ceiling}.")


def charts(plan: Plan, sizes: Iterable[str]) -> Iterator[str]:
    """A section for each of these sizes that some curve varies."""
    for varies in sizes:
        title = _CHART_TITLES[varies]
        curves = [curve for curve in plan.curves if curve.varies == varies]
        if curves:
            chart = curve_chart(plan, curves, escape(title))
            yield f"<section><h2>{escape(title)}</h2>{chart}</section>"
