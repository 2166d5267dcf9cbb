"""Why tokens were computed, in the user's words: a sentence, a table and a chart.

The reasons are the accounting's causes, with `cold` split into the diagnosis's kinds.
"""

from typing import NamedTuple

from .._analysis.accounting import Timeline
from . import tables
from .charts import COLOURS, Layer, stacked_bars
from .document import Table
from .numbers import share
from .summary import Summary


class _Reason(NamedTuple):
    label: str  # can follow "the tokens were"
    colour: str
    remedy: str


# From the bottom of a bar up. Grey is work that no cache is known to avoid.
REASONS = {
    "generated": _Reason("generated", "#7c8691", "nothing: they are replies"),
    "new_content": _Reason("new content", COLOURS["cold"], "nothing: no prompt had them"),
    "unexplained": _Reason(
        "not seen before", COLOURS["cold"], "unknown: a prompt may be new, or have changed"
    ),
    "evicted": _Reason("evicted", COLOURS["evicted"], "a larger cache or an offload tier"),
    "evicted_elsewhere": _Reason("evicted elsewhere", "#f2a272", "a larger cache, and routing"),
    "other_server": _Reason("on another server", COLOURS["other_server"], "cache-aware routing"),
    "other_tier": _Reason("in another tier", COLOURS["other_tier"], "a connector that loads them"),
    "duplicate": _Reason(
        "cached but not hit", COLOURS["duplicate"], "in a hybrid model, keeping more states"
    ),
    "not_retained": _Reason("not retained", "#8f8400", "keeping more window or Mamba states"),
    "edited": _Reason("after a prompt change", "#c2185b", "prompts that only append"),
    "reordered": _Reason("after a reordering", "#8e44ad", "a fixed order"),
    "media": _Reason("after another image", "#b39ddb", "shared text before images"),
    "salt": _Reason("under another salt", "#00838f", "fewer cache salts"),
    "adapter": _Reason("for another adapter", "#4dd0c4", "nothing: adapters share no blocks"),
    "hashing": _Reason("hashed differently", "#3f51b5", "the same hashing on all engines"),
    "below_one_block": _Reason("short of a block", "#8d5a3b", "smaller blocks"),
    "speculation": _Reason("held back by speculation", "#c9a27e", "smaller blocks"),
    "skipped_cache": _Reason("not looked up", "#6b8e23", "requests that read the cache"),
}
_IN_HEADLINE = 3


def headline(summary: Summary) -> str:
    """The sentence that gives the main reasons why tokens were computed."""
    computed = summary.origins["new"].tokens
    if not summary.streams:
        return "Nothing is known of any engine's work."
    if not computed:
        return "No tokens were labelled as computed."
    parts: list[str] = []
    for name, tokens in list(_tokens(summary).items())[:_IN_HEADLINE]:
        verb = "" if parts else "were "
        parts.append(f"{share(tokens, computed)} {verb}{REASONS[name].label}")
    listed = " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))
    return f"Of {computed:,} computed tokens, {listed}."


def findings(summary: Summary) -> list[str]:
    """The headline, unless the input can show no reasons."""
    return [headline(summary)] if _has_reasons(summary) else []


def table(summary: Summary, timeline: Timeline | None = None) -> Table:
    """Each reason that has tokens, the largest first. With a timeline, the table has a chart."""
    computed = summary.origins["new"].tokens
    tokens_of = _tokens(summary) if _has_reasons(summary) else {}
    rows = [
        (REASONS[name].label, f"{tokens:,}", share(tokens, computed), REASONS[name].remedy)
        for name, tokens in tokens_of.items()
    ]
    title = "Why tokens were computed"
    chart = ""
    if timeline is not None and tables.has_times(summary):
        intervals = timeline.intervals(
            "new_content" if "new_content" in tokens_of else "unexplained"
        )
        layers = {name: Layer(reason.label, reason.colour) for name, reason in REASONS.items()}
        chart = stacked_bars(intervals, timeline.seconds, layers, title)
    headers = ("reason", ">tokens", ">share", "what helps")
    colours = [REASONS[name].colour for name in tokens_of]
    return Table(title, headers, rows, ends_in_prose=True, chart=chart, colours=colours)


def _has_reasons(summary: Summary) -> bool:
    """An unlimited cache evicts nothing, so only a diagnosis gives it reasons."""
    return not summary.unlimited_cache or summary.diagnosis is not None


def _tokens(summary: Summary) -> dict[str, int]:
    """The reasons that have any, the largest first."""
    causes = {cause: count.tokens for cause, count in summary.causes.items()}
    cold = causes.pop("cold")
    kinds = summary.diagnosis.cold if summary.diagnosis else {"unexplained": cold}
    found = [(name, tokens) for name, tokens in {**causes, **kinds}.items() if tokens]
    return dict(sorted(found, key=lambda reason: -reason[1]))
