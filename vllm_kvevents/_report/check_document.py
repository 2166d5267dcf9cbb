"""What `check` shows. A page also has the evidence for each action."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from .._analysis.advice.changes import Change, NewTier, NoTier, TwiceTheTier
from .._analysis.check import Advice
from .._analysis.diagnosis.places import Diff
from .._analysis.questions import Question
from .._analysis.replay.replayer import Scenario
from .._analysis.survey import Survey
from .._requests.workload import CACHE_AWARE
from . import reasons, tables
from .breaks import in_lower_case, name_of
from .check import Action, Check, Gate
from .document import (
    Document,
    Headline,
    OnlyOnPage,
    Paragraph,
    Part,
    RankedItem,
    Ranking,
    Remark,
    Table,
)
from .numbers import UNKNOWN, count_of, duration, is_a_date, moment, share
from .plan import Plan, plan_of
from .plan_document import charts, scenario_table
from .summary import summarize

_MOST_ACTIONS_IN_TEXT = 5
_LINE_LETTERS = 160
_COST_LETTERS = 60


def check_document(check: Check, evidence: Sequence[Document] = ()) -> Document:
    """The answer. `evidence` is empty, or has a document for each action."""
    items = [
        _item(action, check, evidence[index] if evidence else ())
        for index, action in enumerate(check.actions)
    ]
    unseen = [Remark(f"- {sentence}") for sentence in check.unseen]
    together = check.together
    apps = tables.apps(check.apps)
    headline = Headline(f"{_hit_rate(check)} {_scope(check)}")
    return [
        Paragraph(["This answer is partial:", *unseen] if unseen else []),
        Paragraph([headline, *filter(None, [check.verdict])]),
        Ranking(items, most_in_text=_MOST_ACTIONS_IN_TEXT),
        Paragraph([f"{together.what}. {_outcome(together, check)}"] if together else []),
        apps if len(check.apps) > 1 else OnlyOnPage([apps]),
        Paragraph([Remark(note) for note in check.notes if note not in check.unseen]),
        Paragraph(list(_gate_lines(check.gate)) if check.gate else []),
    ]


def check_document_with_evidence(check: Check, survey: Survey, advice: Advice | None) -> Document:
    """The answer, with the replays behind each action, and the reasons over time."""
    evidence = []
    for action, gain in zip(check.actions, advice.gains if advice else [], strict=True):
        parts = list(_whose_prompts(action))
        if gain.study is not None and not action.breaks:
            parts += _replays(action, gain.change, plan_of(survey.run, gain.study, Question()))
        evidence.append(parts)
    if not survey.run.has_spans:
        return check_document(check, evidence)
    summary = summarize(survey.run, survey.accounts, diagnosed=survey.diagnosed)
    return [*check_document(check, evidence), OnlyOnPage([reasons.table(summary, survey.timeline)])]


def _hit_rate(check: Check) -> str:
    if check.hit_tokens is None or not check.prompt_tokens:
        return f"Hit rate: {UNKNOWN}."
    bound = "at most " if check.at_most else ""
    return f"Hit rate: {bound}{share(check.hit_tokens, check.prompt_tokens)}."


def _scope(check: Check) -> str:
    requests = "Traffic" if check.requests is None else count_of(check.requests, "request")
    period = f" in {duration(check.seconds)}" if check.seconds else ""
    return f"{requests}{period} {check.read_as}."


def _item(action: Action, check: Check, evidence: Document) -> RankedItem:
    details: list[str | Diff] = []
    for diff in action.diffs:
        details += [f'The line: "{_cut(diff.line)}"'] if diff.line else []
        details += [diff] if diff.earlier or diff.this else []
        details += (
            [f'It costs the text from "{_cut(diff.costs, _COST_LETTERS)}" on.']
            if diff.costs
            else []
        )
    details.append(action.how)
    if is_a_date(action.first_seen):
        details.append(f"First seen at {moment(action.first_seen):%Y-%m-%d %H:%M:%S} UTC.")
    then, together = action.then, check.together
    if then and not (together and together.saved_tokens == then.saved_tokens):
        details.append(f"After that: {in_lower_case(then.what)}. {_outcome(then, check)}")
    gist = f"{_outcome(action, check)} Concerns {action.whose}."
    return RankedItem(action.what, gist, details, evidence)


def _cut(text: str, letters: int = _LINE_LETTERS) -> str:
    return text if len(text) <= letters else f"{text[:letters]}..."


def _outcome(action: Action, check: Check) -> str:
    """The hit rate after an action, and the prefill that the action saves."""
    bound = "at most " if action.at_most else "at least " if action.at_least else ""
    words = f"{bound}{action.saved_share:.0%} less prefill"
    if action.hit_tokens is not None and check.prompt_tokens:
        rate = share(action.hit_tokens, check.prompt_tokens)
        if action.error_tokens:
            rate += (
                f" (sampling error {100 * action.error_tokens / check.prompt_tokens:.1f} points)"
            )
        words = f"hit rate {bound}{rate}, {words}"
    return f"{words[0].upper()}{words[1:]}."


def _gate_lines(gate: Gate) -> Iterator[str]:
    verdict = {True: "Passed", False: "Failed", None: "Cannot be judged"}[gate.passed]
    yield f"{verdict}: {gate.reason}."
    for found in gate.breaks:
        cost = f"{found.lost_tokens:,} tokens in {found.requests:,} requests"
        yield f"{'New' if gate.has_baseline else 'Costliest'} break: {name_of(found)}, {cost}."


def _whose_prompts(action: Action) -> Iterator[Part]:
    ids = [found.request_id for found in action.breaks if not found.request_id.startswith("stock-")]
    yield Paragraph([f"The latest such request is {request_id}." for request_id in ids])
    rows = [
        (traffic.by, traffic.key, f"{traffic.requests:,}", f"{traffic.lost_tokens:,}")
        for traffic in action.traffic
        if traffic.by != "model" or action.model
    ]
    yield Table("Who loses most", ("by", "name", ">requests", ">tokens"), rows)


def _replays(action: Action, change: Change, plan: Plan) -> Iterator[Part]:
    """Today's curve, and those of the plan's other curves that are about this action."""

    def is_shown(scenario: Scenario) -> bool:
        if scenario.engine_flags:
            return not action.engine_flags.keys().isdisjoint(scenario.engine_flags)
        return scenario == plan.today or (action.kind, scenario.routing) == ("routing", CACHE_AWARE)

    shown = replace(plan, curves=[curve for curve in plan.curves if is_shown(curve.base)])
    changes_the_tier = isinstance(change, NewTier | TwiceTheTier | NoTier)
    tier_charts = charts(shown, "offload_blocks") if changes_the_tier else []
    yield from tier_charts or charts(shown, "blocks")
    if action.engine_flags:
        yield scenario_table(replace(plan, scenarios=list(filter(is_shown, plan.scenarios))))
