"""The tests' only access to the private modules `_analysis`, `_requests` and `_report`.

Prefer `vllm_kvevents.analysis` or a command. Add a function here only for what those cannot show.
Unit tests of a single private module import that module themselves.
"""

from typing import NamedTuple

from vllm_kvevents._analysis import watch
from vllm_kvevents._analysis.accounting import Accounts, Prefixes, Timeline
from vllm_kvevents._analysis.diagnosis.diagnoser import Diagnoser
from vllm_kvevents._analysis.replay import parts
from vllm_kvevents._report.explanation import Divergence, divergence_of
from vllm_kvevents._report.reasons import REASONS
from vllm_kvevents._report.summary import summarize
from vllm_kvevents._requests import blocks, history, live, run, window, workload
from vllm_kvevents._requests.logs import log
from vllm_kvevents._requests.streams import StreamRun
from vllm_kvevents._requests.token_text import as_token_ids
from vllm_kvevents._requests.traces.forms import TraceOptions
from vllm_kvevents._requests.traces.trace import Trace

MAX_STREAMS = run.MAX_STREAMS
REASONS_WITH_WORDS = set(REASONS)

_LIMITS = {
    "distinct blocks of a plan": (blocks, "MAX_TREE_BLOCKS"),
    "requests of a plan": (workload, "MAX_REQUESTS"),
    "requests of a replay on vLLM": (parts, "MAX_REQUESTS"),
    "requests of a window": (window, "MAX_REQUESTS"),
    "blocks of a held history": (history, "MAX_HELD_BLOCKS"),
    "seconds of a first watch": (watch, "FIRST_WATCH_SECONDS"),
    "seconds of a watch": (watch, "MOST_WATCH_SECONDS"),
    "tokens of a logged prompt": (log, "MAX_TOKENS"),
    "units of a burst": (live, "LEAST_UNITS"),
}


def set_limit(monkeypatch, name, value):
    """Lower a limit that is too large for a test to reach."""
    monkeypatch.setattr(*_LIMITS[name], value)


# The accounting


def exporter(sources=(), history=100_000):
    """The Prometheus collector of `export`. A test calls its `apply`, `collect` and `serve`."""
    from vllm_kvevents._report.metrics import Exporter  # needs the `export` extra

    run = StreamRun(history, keeps_departed=False)
    run.has_tokens = True
    return Exporter(run, sources)


class LiveReport:
    """The figures that `top` shows while updates are still arriving."""

    def __init__(self):
        self._run = StreamRun()
        self._accounts = Accounts()

    def apply(self, update):
        self._accounts.add(self._run.apply(update))

    def summary(self):
        return summarize(self._run, self._accounts)


def last_rates(updates):
    """The tokens a second that `top` shows after these updates, which arrive one each second."""
    from vllm_kvevents._report.screen import Rates  # needs the `top` extra

    report, rates = LiveReport(), Rates()
    for second, update in enumerate(updates):
        report.apply(update)
        latest = rates.update(report.summary(), second)
    return latest


def summary_with_limits(updates, *, resident_blocks=10**6, kept_prefixes=1000):
    """The report's summary, with room for only so many resident blocks and recomputed prefixes."""
    fleet = StreamRun(max_blocks=resident_blocks)
    accounts = Accounts()
    accounts.prefixes = Prefixes(kept=kept_prefixes)
    for update in updates:
        accounts.add(fleet.apply(update))
    return summarize(fleet, accounts)


def spans_of(updates):
    """The spans of the updates in this very order. A recording would put them in order of time."""
    fleet = StreamRun()
    return [span for update in updates for span in fleet.apply(update).spans]


def chart_bars(updates, *, edited_at_start=0):
    """The tokens in each bar of the report's chart, by origin, cause and kind.

    `edited_at_start` is how many cold tokens a diagnosis at time 0 has put down to an edit.
    """
    timeline = Timeline()
    fleet, accounts = StreamRun(), Accounts(timeline=timeline)
    for update in updates:
        accounts.add(fleet.apply(update))
    if edited_at_start:
        timeline.name_cold(0, "edited", edited_at_start)
    return [tokens for _, tokens in timeline.intervals("new_content")]


def ended_before_the_input_ends(updates, *, history_blocks):
    """The ids of the requests that the analysis has let go of after these updates, in order."""
    fleet = _run_with_tokens(history_blocks)
    return [request.request_id for update in updates for request in fleet.apply(update).finished]


def _run_with_tokens(history_blocks=run.DEFAULT_HISTORY):
    fleet = StreamRun(history_blocks)
    fleet.has_tokens = True
    fleet.start(run.Needs(spans=True, chains=True, tokens=True))
    return fleet


# The diagnosis


class DiagnosedCause(NamedTuple):
    """One cause of a miss, and what a fix of that cause would let the request share.

    The first `shared_tokens` of the request would then stand for the first `earlier_tokens` of the
    earlier request.
    """

    break_id: int
    shared_tokens: int
    earlier_tokens: int


class Diagnosed(NamedTuple):
    """Why one request missed. `divergence` is what `explain` gives."""

    divergence: Divergence
    causes: list[DiagnosedCause]


def diagnose_each(updates, detokenize=None):
    """A `Diagnosed` by request id, for every request that has one. `explain` takes a pass each."""
    findings = []
    fleet = _run_with_tokens()
    diagnoser = Diagnoser(fleet, on_finding=findings.append)
    for update in updates:
        diagnoser.add(fleet.apply(update))
    diagnoser.add(fleet.finish())
    diagnoser.finish()
    return {
        finding.request.request_id: Diagnosed(
            divergence_of(finding, detokenize),
            [DiagnosedCause(c.break_id, c.shared_tokens, c.earlier_tokens) for c in finding.causes],
        )
        for finding in findings
    }


# Logs and traces


class LoggedPrompt(NamedTuple):
    """A request of a log, as the chat template and the tokenizer render it."""

    request_id: str
    tokens: list[int]
    salt: object
    session: str | None


def logged_prompts(path, tokenizer):
    """A `LoggedPrompt` for each request of a log."""
    return [
        LoggedPrompt(each.request_id, as_token_ids(each.text), each.salt, each.session)
        for each in log.Log([path], str(tokenizer), None)
    ]


def _open_rows(path, kind):
    return log.Log([path], None, None) if kind == "log" else Trace([path], TraceOptions())


class RowsRead(NamedTuple):
    """What reading a log or a trace gave."""

    request_ids: list[str]
    rows: int
    unread_rows: int
    flaws: list[str]


def read_rows(path, kind):
    """Read a file as a "log" or a "trace", and analyse nothing."""
    source = _open_rows(path, kind)
    request_ids = [request.request_id for request in source]
    return RowsRead(request_ids, source.rows, source.unread_rows, source.flaws)


def row_counts(path, kind):
    """The rows of a "log" or a "trace": all, unread, with a reported length, and with another."""
    source = _open_rows(path, kind)
    list(source)
    return source.rows, source.unread_rows, source.rows_with_usage, source.rows_of_other_length
