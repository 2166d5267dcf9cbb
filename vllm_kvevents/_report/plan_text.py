"""A plan for a terminal or a log."""

from . import plan_tables
from .plan import Plan
from .text import render_table


def render(plan: Plan, *, was_asked: bool = False) -> str:
    """What `plan` prints without `--json`. `was_asked` says that the user chose the scenarios."""
    if not plan.other_models:
        return _render(plan, was_asked)
    return "\n\n\n".join(
        f"{plan_tables.heading(each)}\n\n{_render(each, was_asked)}"
        for each in (plan, *plan.other_models)
    )


def _render(plan: Plan, was_asked: bool) -> str:
    sections = [
        [plan_tables.scope(plan)],
        [*plan_tables.standing(plan), *plan_tables.doubts(plan)],
    ]
    ranking = plan_tables.ranking(plan)
    if ranking:
        numbered = (
            f"  {number}. {gain}\n     {cost}" for number, (gain, cost) in enumerate(ranking, 1)
        )
        sections.append(["What would gain most", *numbered])
    elif plan.today and not (was_asked or plan.doubts):
        sections.append([plan_tables.no_gain(plan)])
    if plan.scenarios and (was_asked or not plan.doubts):
        sections.append([render_table(plan_tables.scenarios(plan))])
    if plan.today and not was_asked:  # a trace's scenarios are its curve
        own_curves = [curve for curve in plan.curves if curve.base == plan.today and curve.knee]
        sections += [[render_table(plan_tables.curve_table(plan, curve))] for curve in own_curves]
    remarks = [*plan_tables.knees(plan), *plan_tables.routing_note(plan)]
    if plan.observed_hit_tokens is None and not was_asked:
        remarks.append(
            "A trace names no setup. For a fleet or a CPU tier, give --servers, --blocks, "
            "--offload-blocks and --routing. For a hybrid model, give --layout."
        )
    sections += [remarks, plan_tables.warnings(plan)]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)
