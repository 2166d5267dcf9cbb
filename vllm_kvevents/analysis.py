"""The analysis, from Python. Each function takes what its command takes.

Each returns the structs that its command prints with `--json`, and raises `UserError` for an input
or an option that it cannot use. `inputs` is a path or several. `since` and `until` are as on the
command line, such as "10m". `progress` is called with the fraction of each pass that is done.
"""

# Each function imports what it alone needs, since that takes longer than a small report does.

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from pathlib import Path

from ._analysis.accounting.accounts import Accounts
from ._analysis.accounting.entries import Entry, Timeline
from ._analysis.accounting.prompts import GROUPINGS, Prompts
from ._analysis.accounting.summary import Summary
from ._analysis.check.results import Check
from ._analysis.diagnosis.diagnoser import Diagnoser
from ._analysis.diagnosis.places import Detokenize
from ._analysis.explain.detokenize import open_tokenizer
from ._analysis.explain.results import RecordedRequest, TracedRequest
from ._analysis.plan.results import Plan
from ._analysis.plan.workload import Workload
from ._arguments import (
    File,
    Inputs,
    Values,
    When,
    as_list,
    as_paths,
    as_window,
    is_an_address,
    output_file,
    parsed,
    title_of,
)
from ._errors import UserError, require
from ._recording.excerpt import WHOLE, Excerpt, Window
from ._recording.moments import ALL, parse_duration
from ._recording.reader import is_recording
from ._report import page
from ._requests.assembler import DEFAULT_HISTORY
from ._requests.inputs import Updates, open_inputs, requests_of, updates_of
from ._requests.logs.log import Log
from ._requests.request import RequestFacts
from ._requests.traces.forms import TraceOptions
from ._requests.traces.trace import Trace
from ._requests.unlimited import UnlimitedEngine
from ._subscribe.source import Source, as_sources

__all__ = [
    "Check",
    "Plan",
    "RecordedRequest",
    "RequestFacts",
    "Summary",
    "TracedRequest",
    "UserError",
    "check",
    "explain",
    "plan",
    "report",
    "requests",
]

Progress = Callable[[float], None]


def _quietly(done: float) -> None:
    pass


def check(
    inputs: File | Source | Iterable[File | Source],
    *,
    duration: str | float | None = None,
    tokenizer: File | None = None,
    html: File | None = None,
    min_hit_rate: float | None = None,
    baseline: Inputs | None = None,
    max_drop: float | None = None,
    since: When = None,
    until: When = None,
    block_size: int | None = None,
    turns: str | None = None,
    separate_ids: bool = False,
    history: int = DEFAULT_HISTORY,
    progress: Progress = _quietly,
) -> Check:
    """What to change and what that will gain, for live servers, recordings, traces or logs.

    `duration` is the command's `--for`. A gate that fails raises nothing: see the result's `gate`.
    """
    from ._analysis.check.checker import advise, standing_of
    from ._analysis.check.evidence import Evidence
    from ._analysis.check.gate import Limits, judge
    from ._report import check_page
    from ._requests.live import Watch
    from ._sandbox.replay.process import SchedulerProcess

    given = [inputs] if isinstance(inputs, str | os.PathLike | Source) else list(inputs)
    in_seconds = f"{duration}s" if isinstance(duration, int | float) else duration
    seconds = parsed(parse_duration, in_seconds or "1m")
    limits = Limits(min_hit_rate, max_drop)
    limits.check(has_baseline=baseline is not None)
    window = as_window(since, until)
    options = TraceOptions(block_size, turns, separate_ids)
    files = [each for each in given if not isinstance(each, Source) and not is_an_address(each)]
    if files and len(files) < len(given):
        raise UserError(f"{files[0]} is no server's address. Give servers or files, and not both")
    if files and duration is not None:
        raise UserError("--for is how long to watch live servers. For a recording, give --since")
    if given and not files and (window != WHOLE or (options != TraceOptions() and not baseline)):
        raise UserError("those options are for files, and not for live servers")
    paths = as_paths(files) if files or not given else []
    earlier = [] if baseline is None else as_paths(baseline)

    def read(source: Updates | Watch, *, for_replays: bool) -> Evidence:
        detokenize = (
            open_tokenizer(os.fspath(tokenizer)) if tokenizer and source.has_tokens else None
        )
        if detokenize and isinstance(source, Watch):
            detokenize([0])  # a server that will not answer should say so before the watch
        return Evidence(source, history, detokenize, for_replays=for_replays)

    def opened(some: list[Path], part: Window) -> Updates:
        return updates_of(open_inputs(some, part, options, history, progress, tokenizer))

    with contextlib.ExitStack() as outputs:
        page_file = output_file(outputs, html, [*paths, *earlier])
        before = standing_of(read(opened(earlier, WHOLE), for_replays=False)) if earlier else None
        source = opened(paths, window) if paths else Watch(_servers(given), seconds, progress)
        evidence = read(source, for_replays=True)
        standing = standing_of(evidence)
        schedulers = outputs.enter_context(SchedulerProcess())
        plans = advise(evidence, standing, schedulers, progress, with_curves=bool(html))
        if limits != Limits():
            standing.check.gate = judge(standing, before, limits)
        if page_file:
            title = title_of(paths) if paths else source.name
            page_file.write(check_page.render(standing.check, evidence, plans, title).encode())
    return standing.check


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
    source = open_inputs(as_paths(inputs), as_window(since, until), options, 0, _quietly, tokenizer)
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
    paths = as_paths(inputs)
    window = as_window(since, until)
    options = TraceOptions(block_size, turns, separate_ids)
    if by not in (None, *GROUPINGS):
        raise UserError(f"{by!r} is not one of {', '.join(GROUPINGS)}")
    if by == "server" and not any(map(is_recording, paths)):
        raise UserError("--by server needs a recording: a trace or a log is served on one cache")
    if html and parquet and os.path.realpath(html) == os.path.realpath(parquet):
        raise UserError("--html and --parquet name the same file")

    def opened(files: list[Path]) -> Updates:
        return updates_of(open_inputs(files, window, options, history, progress, tokenizer))

    read = [*paths, *(as_paths(baseline) if baseline else ())]
    with contextlib.ExitStack() as outputs:
        page_file = output_file(outputs, html, read)
        timeline = Timeline()
        listeners = []
        if table_file := output_file(outputs, parquet, read, mode=0o600):
            require("pyarrow", extra="parquet")
            from ._report.parquet import ParquetTable

            listeners.append(outputs.enter_context(ParquetTable(table_file)).add)
        before = (
            _summary(opened(as_paths(baseline)), Accounts(history, by=by)) if baseline else None
        )
        source = opened(paths)
        diagnoser = _diagnoser(source, history, tokenizer) if diagnosis else None
        accounts = Accounts(
            history, by=by, diagnoser=diagnoser, timeline=timeline if html else None
        )
        summary = _summary(source, accounts, listeners)
        summary.baseline = before
        if page_file:
            page_file.write(page.render(summary, timeline, title_of(paths)).encode())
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
    from ._analysis.explain import explainer

    paths = as_paths(inputs)
    part = as_window(since, until)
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
    from ._analysis.plan.choices import (
        Question,
        parse_bytes,
        parse_routing,
        parse_servers,
        parse_size,
    )
    from ._analysis.plan.planner import make_plan
    from ._report import plan_page
    from ._sandbox.replay.process import SchedulerProcess

    paths = as_paths(inputs)
    question = Question(
        as_list(parse_servers, servers),
        as_list(parse_size, blocks),
        as_list(parse_size, offload_blocks),
        as_list(parse_routing, routing),
        [try_flags] if isinstance(try_flags, str) else list(try_flags),
    )
    question.check()
    token_bytes = parsed(parse_bytes, bytes_per_token) if bytes_per_token else None
    options = TraceOptions(block_size, turns, separate_ids)
    with contextlib.ExitStack() as outputs:
        page_file = output_file(outputs, html, paths)
        window = as_window(since, until)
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
            page_file.write(plan_page.render(plans[0], title_of(paths)).encode())
    return plans[0]


def _servers(given: Sequence[File | Source]) -> list[Source]:
    try:
        return as_sources(each if isinstance(each, Source) else str(each) for each in given)
    except ValueError as error:
        raise UserError(str(error)) from None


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
    from ._analysis.plan.from_recording import WorkloadBuilder
    from ._analysis.plan.from_trace import workloads_of_trace

    if not isinstance(source, Excerpt):
        return workloads_of_trace(source)
    builder = WorkloadBuilder()
    for update, counts, _ in source:
        builder.add(update, counts)
    workloads = builder.finish(source.capacities, source.flaws)
    for workload in () if source.has_one_key else workloads:
        workload.obstacles.append("its files store their hashes under different keys")
    return workloads
