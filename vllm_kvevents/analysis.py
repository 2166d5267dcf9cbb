"""The analysis, from Python. Each function takes what its command takes.

Each returns the structs that its command prints with `--json`, and raises `UserError` for an input
or an option that it cannot use. `inputs` is a path or several. `since` and `until` are as on the
command line, such as "10m". `progress` is called with the fraction of each pass that is done.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from pathlib import Path
from typing import BinaryIO, TypeVar

from ._analysis.accounting.accounts import Accounts
from ._analysis.accounting.entries import Entry, Timeline
from ._analysis.accounting.prompts import GROUPINGS, Prompts
from ._analysis.accounting.summary import Summary
from ._analysis.diagnosis.diagnoser import Diagnoser
from ._analysis.diagnosis.places import Detokenize
from ._analysis.explain import explainer
from ._analysis.explain.detokenize import open_tokenizer
from ._analysis.explain.results import RecordedRequest, TracedRequest
from ._analysis.plan.choices import Question, parse_bytes, parse_routing, parse_servers, parse_size
from ._analysis.plan.from_recording import WorkloadBuilder
from ._analysis.plan.from_trace import workloads_of_trace
from ._analysis.plan.planner import make_plan
from ._analysis.plan.results import Plan
from ._analysis.plan.workload import Workload
from ._errors import UserError
from ._extras import require
from ._files import replacing
from ._recording.excerpt import Excerpt, Window
from ._recording.moments import ALL, parse_moment
from ._recording.reader import is_recording
from ._report import page, plan_page
from ._requests.assembler import DEFAULT_HISTORY
from ._requests.inputs import Updates, open_inputs, requests_of, updates_of
from ._requests.logs.log import Log
from ._requests.request import RequestFacts
from ._requests.traces.forms import TraceOptions
from ._requests.traces.trace import Trace
from ._requests.unlimited import UnlimitedEngine
from ._sandbox.replay.process import SchedulerProcess

__all__ = [
    "Plan",
    "RecordedRequest",
    "RequestFacts",
    "Summary",
    "TracedRequest",
    "UserError",
    "explain",
    "plan",
    "report",
    "requests",
]

T = TypeVar("T")
File = str | os.PathLike[str]
Inputs = File | Iterable[File]
Values = str | int | Iterable[str | int]  # one, several, or text with commas
When = str | float | None
Progress = Callable[[float], None]


def _quietly(done: float) -> None:
    pass


def requests(
    inputs: Inputs,
    *,
    tokenizer: File | None = None,
    since: When = None,
    until: When = None,
    block_size: int | None = None,
    turns: str | None = None,
    separate_ids: bool = False,
) -> list[RequestFacts]:
    """Every request of some recordings, traces or logs, in the order of admission or of rows."""
    options = TraceOptions(block_size, turns, separate_ids)
    source = open_inputs(_paths(inputs), _window(since, until), options, 0, _quietly, tokenizer)
    _refuse_unless_a_log(source, tokenizer)
    updates = updates_of(source)
    found = updates.requests() if isinstance(updates, UnlimitedEngine) else requests_of(updates)
    facts = [request.facts() for request in found if request.counts]
    return sorted(facts, key=lambda request: request.number)


def report(
    inputs: Inputs,
    *,
    by: str | None = None,
    baseline: File | None = None,
    diagnosis: bool = True,
    html: File | None = None,
    parquet: File | None = None,
    tokenizer: File | None = None,
    since: When = None,
    until: When = None,
    block_size: int | None = None,
    turns: str | None = None,
    separate_ids: bool = False,
    history: int = DEFAULT_HISTORY,
    progress: Progress = _quietly,
) -> Summary:
    """Where the tokens of some recordings came from, and why they were computed.

    A trace or a log is served on an unlimited cache.
    """
    paths = _paths(inputs)
    window = _window(since, until)
    options = TraceOptions(block_size, turns, separate_ids)
    if by not in (None, *GROUPINGS):
        raise UserError(f"{by!r} is not one of {', '.join(GROUPINGS)}")
    if by == "server" and not any(map(is_recording, paths)):
        raise UserError("--by server needs a recording: a trace or a log is served on one cache")
    if html and parquet and os.path.realpath(html) == os.path.realpath(parquet):
        raise UserError("--html and --parquet name the same file")

    def opened(files: list[Path]) -> Updates:
        return updates_of(open_inputs(files, window, options, history, progress, tokenizer))

    read = [*paths, *(_paths(baseline) if baseline else ())]
    with contextlib.ExitStack() as outputs:
        page_file = _output(outputs, html, read)
        timeline = Timeline()
        listeners = []
        if table_file := _output(outputs, parquet, read, mode=0o600):
            require("pyarrow", extra="parquet")
            from ._report.parquet import ParquetTable

            listeners.append(outputs.enter_context(ParquetTable(table_file)).add)
        before = _summary(opened(_paths(baseline)), Accounts(history, by=by)) if baseline else None
        source = opened(paths)
        diagnoser = _diagnoser(source, history, tokenizer) if diagnosis else None
        accounts = Accounts(
            history, by=by, diagnoser=diagnoser, timeline=timeline if html else None
        )
        summary = _summary(source, accounts, listeners)
        summary.baseline = before
        if page_file:
            page_file.write(page.render(summary, timeline, _title(paths)).encode())
    return summary


def explain(
    inputs: Inputs,
    request_id: str | int,
    *,
    top_k: int = 5,
    window: int = 3,
    tokenizer: File | None = None,
    since: When = None,
    until: When = None,
    block_size: int | None = None,
    turns: str | None = None,
    separate_ids: bool = False,
    history: int = DEFAULT_HISTORY,
    progress: Progress = _quietly,
) -> RecordedRequest | TracedRequest:
    """Why one request of some recordings, traces or logs hit or missed."""
    paths = _paths(inputs)
    part = _window(since, until)
    if since is None and any(map(is_recording, paths)):  # it may be one that an engine replayed
        part = part._replace(since=ALL)
    options = TraceOptions(block_size, turns, separate_ids)
    opened = open_inputs(paths, part, options, history, progress, tokenizer)
    source = opened if isinstance(opened, Trace) else updates_of(opened)
    return explainer.explain(
        source,
        str(request_id),
        top_k=top_k,
        window=window,
        history=history,
        detokenize=_detokenizer(source, tokenizer),
    )


def plan(
    inputs: Inputs,
    *,
    servers: Values = (),
    blocks: Values = (),
    offload_blocks: Values = (),
    routing: Values = (),
    try_flags: str | Iterable[str] = (),
    layout: str | None = None,
    bytes_per_token: str | int | None = None,
    html: File | None = None,
    tokenizer: File | None = None,
    since: When = None,
    until: When = None,
    block_size: int | None = None,
    turns: str | None = None,
    separate_ids: bool = False,
    progress: Progress = _quietly,
) -> Plan:
    """What other setups would hit on recordings, traces or logs. With no list, the usual ones."""
    paths = _paths(inputs)
    question = Question(
        _list(parse_servers, servers),
        _list(parse_size, blocks),
        _list(parse_size, offload_blocks),
        _list(parse_routing, routing),
        [try_flags] if isinstance(try_flags, str) else list(try_flags),
    )
    question.check()
    token_bytes = _parsed(parse_bytes, bytes_per_token) if bytes_per_token else None
    options = TraceOptions(block_size, turns, separate_ids)
    with contextlib.ExitStack() as outputs:
        page_file = _output(outputs, html, paths)
        window = _window(since, until)
        source = open_inputs(paths, window, options, DEFAULT_HISTORY, progress, tokenizer)
        _refuse_unless_a_log(source, tokenizer)
        schedulers = outputs.enter_context(SchedulerProcess())
        plans = []
        for workload in _workloads(source):
            workload.bytes_per_token = token_bytes or workload.bytes_per_token
            plans.append(
                make_plan(
                    workload,
                    question,
                    schedulers=schedulers,
                    layout=layout,
                    all_curves=bool(html),
                    progress=progress,
                )
            )
        plans[0].other_models = plans[1:]
        if page_file:
            page_file.write(plan_page.render(plans[0], _title(paths)).encode())
    return plans[0]


def _summary(
    source: Updates, accounts: Accounts, listeners: Sequence[Callable[[Entry], None]] = ()
) -> Summary:
    for item in source:
        entries = accounts.apply(*item)
        for listen, entry in product(listeners, entries):
            listen(entry)
    summary = accounts.finish(source.flaws)
    if isinstance(source, UnlimitedEngine):
        summary.read_as = source.read_as
        summary.measured = Prompts(**source.measured) if source.measured else None
        if not source.has_tokens:
            summary.notes.append("A trace has no tokens, so it cannot show where prompts break.")
    return summary


def _diagnoser(source: Updates, history: int, tokenizer: File | None) -> Diagnoser | None:
    detokenize = _detokenizer(source, tokenizer)
    if isinstance(source, UnlimitedEngine) and not source.has_tokens:
        return None  # a trace's hash ids do not show why two prompts differ
    return Diagnoser(history, has_tokens=source.has_tokens, detokenize=detokenize)


def _detokenizer(source: Updates | Trace, tokenizer: File | None) -> Detokenize | None:
    if not tokenizer:
        return None
    if isinstance(source, Trace) or not source.has_tokens:
        raise UserError("--tokenizer needs a recording that was made with --tokens, or a log")
    return open_tokenizer(os.fspath(tokenizer))


def _refuse_unless_a_log(source: Excerpt | Trace | Log, tokenizer: File | None) -> None:
    if tokenizer and not isinstance(source, Log):
        raise UserError(f"--tokenizer renders a log of requests, and {source.name} is none")


def _workloads(source: Excerpt | Trace | Log) -> list[Workload]:
    if not isinstance(source, Excerpt):
        return workloads_of_trace(source)
    builder = WorkloadBuilder()
    for update, counts, _ in source:
        builder.add(update, counts)
    workloads = builder.finish(source.capacities, source.flaws)
    for workload in () if source.has_one_key else workloads:
        workload.obstacles.append("its files store their hashes under different keys")
    return workloads


def _paths(inputs: Inputs) -> list[Path]:
    files = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not files:
        raise UserError("no input was given")
    return [Path(os.path.expanduser(file)) for file in files]


def _parsed(parse: Callable[[str], T], value: object) -> T:
    try:
        return parse(str(value).strip())
    except ValueError as error:
        raise UserError(str(error)) from None


def _list(parse: Callable[[str], T], values: Values) -> list[T]:
    several = [values] if isinstance(values, str | int) else values
    return [_parsed(parse, item) for each in several for item in str(each).strip(", ").split(",")]


def _window(since: When, until: When) -> Window:
    return Window(
        *(None if each is None else _parsed(parse_moment, each) for each in (since, until))
    )


def _output(
    stack: contextlib.ExitStack, file: File | None, inputs: Sequence[Path], mode: int = 0o666
) -> BinaryIO | None:
    """A file that appears once `stack` ends well. It may overwrite no recording and no input."""
    if not file:
        return None
    if os.path.isfile(file) and is_recording(Path(file)):
        raise UserError(f"{file} is a recording, and would be overwritten")
    if os.path.isfile(file) and any(each.exists() and each.samefile(file) for each in inputs):
        raise UserError(f"{file} is an input, and would be overwritten")
    return stack.enter_context(replacing(Path(file), mode=mode))


def _title(paths: Sequence[Path]) -> str:
    return ", ".join(path.name for path in paths) if len(paths) <= 3 else f"{len(paths)} files"
