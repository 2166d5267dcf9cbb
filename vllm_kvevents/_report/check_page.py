"""The answer of `check` as one HTML page. It has no script and loads nothing."""

from collections.abc import Iterator
from html import escape

from msgspec.structs import replace

from .._analysis.advice.changes import NewTier, NoTier, TwiceTheTier
from .._analysis.check import Advice
from .._analysis.questions import Question
from .._analysis.replay.replayer import Scenario
from .._analysis.survey import Survey
from .._requests.workload import CACHE_AWARE
from .._text import printable
from . import check_text, page, plan_page, plan_tables, reasons
from .check import Action, Check
from .plan import Plan, plan_of
from .summary import summarize
from .tables import Table


def render(check: Check, survey: Survey, advice: Advice | None, name: str) -> str:
    """The whole page. `name` is that of the input."""
    plans = [plan_of(survey.run, study, Question()) for study in advice.studies] if advice else []
    summary = summarize(survey.run, survey.accounts, diagnosed=survey.diagnosed)
    body = [
        f"<header><p>Check of {_text(name)}. {_text(check_text.scope(check))}</p>",
        f"<h1>{_text(_headline(check))}</h1></header>",
        *(page.remark(printable(sentence)) for sentence in check.unseen),
        *(_paragraph(line) for line in (check_text.gate_lines(check.gate) if check.gate else ())),
        _paragraph(check.verdict) if check.verdict else "",
    ]
    gains = advice.gains if advice else []
    for number, (action, gain) in enumerate(zip(check.actions, gains, strict=True), 1):
        changes_the_tier = isinstance(gain.change, NewTier | TwiceTheTier | NoTier)
        plan = next((each for each in plans if action.model in (None, each.model)), None)
        body += [
            f"<details><summary><b>{number}. {_text(action.what)}</b><br>",
            f"{_text(check_text.outcome(action, check))} Concerns {_text(action.whose)}.</summary>",
            *_evidence(action, check, plan, changes_the_tier),
            "</details>",
        ]
    body += (page.remark(printable(note)) for note in check_text.further_notes(check))
    if summary.origins["new"].tokens:
        body.append(reasons.section(summary, survey.timeline))
    return page.document(f"KV cache check: {_text(name)}", body)


def _text(words: str) -> str:
    return escape(printable(words))


def _paragraph(words: str) -> str:
    return f"<p>{_text(words)}</p>"


def _headline(check: Check) -> str:
    return check_text.hit_rate(check) + " What to change, best first:" * bool(check.actions)


def _evidence(
    action: Action, check: Check, plan: Plan | None, changes_the_tier: bool
) -> Iterator[str]:
    for diff in action.diffs:
        before, earlier, this, after = map(
            _text, (diff.before, diff.earlier, diff.this, diff.after)
        )
        yield f"<p><code>{before}<del>{earlier}</del><ins>{this}</ins>{after}</code></p>"
    yield from map(_paragraph, (action.how, *check_text.follow_up(action, check)))
    for place in action.breaks:
        if not place.request_id.startswith("stock-"):
            yield f"<p>The latest such request is <code>{_text(place.request_id)}</code>.</p>"
    rows = [
        (each.by, printable(each.key), f"{each.requests:,}", f"{each.lost_tokens:,}")
        for each in action.traffic
        if each.by != "model" or action.model
    ]
    if rows:
        yield page.section(Table("Who loses most", ("by", "name", ">requests", ">tokens"), rows))
    if plan is not None and not action.breaks:
        yield from _replays(action, plan, changes_the_tier)


def _replays(action: Action, plan: Plan, changes_the_tier: bool) -> Iterator[str]:
    """Today's curve, and of the plan's others those that are about this action."""

    def is_shown(scenario: Scenario) -> bool:
        if scenario.engine_flags:
            return not action.engine_flags.keys().isdisjoint(scenario.engine_flags)
        return scenario == plan.today or (action.kind, scenario.routing) == ("routing", CACHE_AWARE)

    curves = [curve for curve in plan.curves if is_shown(curve.base)]
    has_tier_curve = changes_the_tier and any(each.varies != "blocks" for each in curves)
    varies = "offload_blocks" if has_tier_curve else "blocks"
    yield from plan_page.charts(replace(plan, curves=curves), [varies])
    if action.engine_flags:
        tried = replace(plan, scenarios=list(filter(is_shown, plan.scenarios)))
        yield page.section(plan_tables.scenarios(tried))
