"""The analysis, from Python. Each function takes what its command takes.

Each function returns the structs that its command prints with `--json`, and raises `UserError` for
an input or an option that it cannot use. `inputs` is a path or several paths. `since` and `until`
are as on the command line, such as "10m". `progress` is called with the fraction of each pass that
is done.

Each flag of a command is a keyword, with `_` for `-`. `--no-diagnosis` is `diagnosis=False`,
`--for` is `duration` and `--try` is `try_flags`.

Recordings:
    In a folder, the files before `since` are read back until they have stored `history` blocks,
    eight times what the caches hold (up to 10,000,000), and 250,000. A block that was last seen
    before those files counts as new, which can lower the gain of a very large cache. Several
    recorders' files are merged by the engines' clocks, and an engine counts once. Damage costs
    about 256 KiB of a file. A request that was running when the recorder joined is left out.

Logs and traces:
    A file is UTF-8, or UTF-16 with a BOM. A row may have 16 Mi characters, and a JSON array 256 Mi.
    An input may have 2,000,000 requests, and a log 1,000,000,000 tokens. A field that is `NaN` or
    `Infinity` counts as absent. Only the rows that cannot be read are left out, unless their number
    cannot be known, as with corrupt gzip data.

    A `timestamp` is an ISO 8601 date, or Unix time in any unit from seconds to nanoseconds. A
    number below 1,000,000,000 is milliseconds from the log's start. The times in vLLM's own log are
    taken as UTC within the last year. Different models and adapters share no block, but with
    `model` all rows are taken to be of that model.

    In a trace, a request is another's next turn if both have one session or chat, and the request
    starts with the other's full blocks and has room for the other's reply.

Each function has the same three steps: open a run, analyse the run, and put the result into words.
"""

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from . import _options as options
from ._analysis.accounting import GROUPINGS, Accounts, Timeline
from ._analysis.check import Advice, advise
from ._analysis.diagnosis.diagnoser import Diagnoser
from ._analysis.diagnosis.places import Detokenize
from ._analysis.explain import find_relatives, find_request
from ._analysis.gate import judge
from ._analysis.plan import plan as make_plan
from ._analysis.plan import with_engines
from ._analysis.progress import SteadyProgress
from ._analysis.questions import Limits
from ._analysis.replay.schedulers import SANDBOX_LAYOUTS
from ._analysis.survey import Survey, Surveyor
from ._errors import UserError, require
from ._options import File, Inputs
from ._recording.excerpt import FROM_START, WHOLE, Window
from ._recording.moments import ALL
from ._recording.reader import is_recording
from ._report.check import Check, check_of, gate_of
from ._report.check_document import check_document_with_evidence
from ._report.explanation import RecordedRequest, TracedRequest, explanation_of, flaws_of, not_found
from ._report.page import as_html
from ._report.plan import Plan, plan_of, refusal_of, why_no_requests
from ._report.plan_document import plan_document
from ._report.summary import Summary, summarize
from ._report.summary_document import summary_document
from ._requests.inputs import ReadOptions, open_run
from ._requests.logs.tokenizers import open_tokenizer
from ._requests.recorded_workloads import NoRequestsError
from ._requests.request import RequestFacts
from ._requests.run import DEFAULT_HISTORY, Needs, Run, Span
from ._requests.traces.forms import TraceOptions
from ._sandbox.replay.process import SchedulerProcess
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

_SHARE_OF_READING = 0.7  # of the progress of a check


def _quietly(done: float) -> None:
    pass


def check(
    inputs: File | Source | Iterable[File | Source],
    *,
    duration: options.Duration = None,
    tokenizer: options.TokenizerName = None,
    html: options.Html = None,
    min_hit_rate: options.MinHitRate = None,
    baseline: options.Baseline = None,
    max_drop: options.MaxDrop = None,
    model: options.ModelName = None,
    gpu: options.GpuName = None,
    serve_flags: options.ServeFlags = None,
    since: options.Since = None,
    until: options.Until = None,
    block_size: options.BlockSize = None,
    turns: options.Turns = None,
    separate_ids: options.SeparateIds = False,
    history: options.HistoryBlocks = DEFAULT_HISTORY,
    progress: Progress = _quietly,
    first_answer: Callable[[Check], None] = lambda answer: None,
) -> Check:
    """What to change and what that will gain, for live servers, recordings, traces or logs.

    `duration` is the command's `--for`. Without it, a watch goes on until the gains have settled,
    and gives `first_answer` what it knows after a minute. `progress` is given one fraction for the
    whole check. A gate that fails raises nothing: see the result's `gate`.

    The hit rate and the breaks are of the whole input. The gains are scaled up from the latest
    100,000 requests or 7,000,000 new blocks, or from 6,000 requests on vLLM's scheduler. If those
    could not fill the caches, or live traffic exceeds about 300 requests a second, one conversation
    in 2, 4, 8 and so on is replayed on caches that are scaled down alike. Nothing is ranked on
    fewer than 10 requests.

    A prompt fix is replayed on the recorded caches with the recorded routing. In the fixed prompts,
    a short field stays the same, old messages are sent again unchanged, shared text comes first,
    and a selection has the whole set.
    """
    seconds = None if duration is None else options.as_seconds(duration)
    limits = options.as_limits(min_hit_rate, max_drop, has_baseline=baseline is not None)
    rows = TraceOptions(block_size, turns, separate_ids)
    steady = SteadyProgress(progress)
    how = ReadOptions(options.as_window(since, until), rows, tokenizer, history, steady)
    how = how._replace(deployment=options.as_deployment(model, gpu, serve_flags))
    sources, paths = _sources_or_paths(inputs)
    baseline_paths = [] if baseline is None else options.as_paths(baseline)
    if paths and duration is not None:
        raise UserError("--for is how long to watch live servers. For a recording, give --since")
    has_row_options = (rows != TraceOptions() and not baseline) or model
    if sources and (has_row_options or how.window not in (WHOLE, Window(ALL), FROM_START)):
        raise UserError("those options are for files. Live servers take only --since start")

    def surveyor_of(run: Run, *, for_advice: bool = True) -> Surveyor:
        detokenize = _detokenizer(run, tokenizer if run.has_tokens else None)
        if detokenize and run.watched:
            detokenize([0])  # a server that will not answer should say so before the watch
        return Surveyor(run, detokenize, for_advice=for_advice, with_reasons=bool(html))

    def advice_for(survey: Survey, progress: Progress) -> Advice | None:
        with SchedulerProcess() as schedulers:
            return advise(survey, schedulers, progress, with_curves=bool(html))

    with contextlib.ExitStack() as outputs:
        page_file = options.output_file(outputs, html, [*paths, *baseline_paths])
        before = None
        if baseline_paths:
            steady.begin_pass()
            baseline_run = open_run(baseline_paths, how._replace(window=WHOLE))
            before = surveyor_of(baseline_run, for_advice=False).read()
        if paths:
            steady.begin_pass(_SHARE_OF_READING)
            survey = surveyor_of(open_run(paths, how)).read()
            steady.begin_pass()
            advice = advice_for(survey, steady)
        else:
            # Importing ZMQ, asyncio and HTTP takes longer than checking a small file.
            from ._analysis.watch import FIRST_WATCH_SECONDS, Watch
            from ._requests.live import LiveRun

            seconds = FIRST_WATCH_SECONDS if seconds is None else seconds
            run = LiveRun(sources, seconds, history, counts_history=how.window != FROM_START)
            watch = Watch(run, surveyor_of(run), advice_for, steady)
            if duration is None:
                survey, advice = watch.until_settled(lambda look: first_answer(check_of(*look)))
            else:
                survey, advice = watch.as_planned()
        answer = check_of(survey, advice)
        if limits != Limits():
            answer.gate = gate_of(judge(survey, before, limits), limits)
        if page_file:
            title = options.title_of(paths) if paths else survey.run.name
            document = check_document_with_evidence(answer, survey, advice)
            page_file.write(as_html(document, f"KV cache check: {title}").encode())
    progress(1.0)
    return answer


def requests(
    inputs: Inputs,
    *,
    tokenizer: options.TokenizerName = None,
    since: options.Since = None,
    until: options.Until = None,
    block_size: options.BlockSize = None,
    turns: options.Turns = None,
    separate_ids: options.SeparateIds = False,
) -> list[RequestFacts]:
    """Every request of some recordings, traces or logs, in the order of admission or of rows."""
    rows = TraceOptions(block_size, turns, separate_ids)
    how = ReadOptions(options.as_window(since, until), rows, tokenizer, 0, _quietly)
    run = open_run(options.as_paths(inputs), how, tokenizer_only_renders=True)
    facts = [request.facts() for request in run.requests(Needs()) if request.counts]
    return sorted(facts, key=lambda request: request.number)


def report(
    inputs: Inputs,
    *,
    by: options.By = None,
    baseline: options.Baseline = None,
    diagnosis: options.WithDiagnosis = True,
    html: options.Html = None,
    parquet: options.Parquet = None,
    tokenizer: options.TokenizerName = None,
    model: options.ModelName = None,
    gpu: options.GpuName = None,
    serve_flags: options.ServeFlags = None,
    since: options.Since = None,
    until: options.Until = None,
    block_size: options.BlockSize = None,
    turns: options.Turns = None,
    separate_ids: options.SeparateIds = False,
    history: options.HistoryBlocks = DEFAULT_HISTORY,
    progress: Progress = _quietly,
) -> Summary:
    """Where the tokens of some recordings came from, and why they were computed.

    A trace or a log is served on an unlimited cache, unless a log is given a `model`.

    The `parquet` table has a row for each hit, and for each run of stored blocks with one origin
    and cause. Its columns are `time`, `source`, `rank`, `topic`, `medium`, `group_idx`, `counted`,
    `origin`, `cause`, `blocks`, `tokens`, `first_block`, `request_id`, `lora_name`, `held_by`,
    `evicted_seconds`, `load_seconds`, `session`, `tag`, `model`, `adapter` and `server`. The rows
    that are `counted` add up to the report's totals.

    A report remembers at least the latest half of `history` evictions, and at most 50,000,000
    resident blocks, 1,024 streams and 1,000,000 groups of `by`. `incomplete` says if a limit was
    exceeded.
    """
    paths = options.as_paths(inputs)
    baseline_paths = options.as_paths(baseline) if baseline else []
    rows = TraceOptions(block_size, turns, separate_ids)
    how = ReadOptions(options.as_window(since, until), rows, tokenizer, history, progress)
    how = how._replace(deployment=options.as_deployment(model, gpu, serve_flags))
    options.check_choice(by, GROUPINGS)
    if by == "server" and not any(map(is_recording, paths)):
        raise UserError("--by server needs a recording: a trace or a log is served on one cache")
    if html and parquet and os.path.realpath(html) == os.path.realpath(parquet):
        raise UserError("--html and --parquet name the same file")

    with contextlib.ExitStack() as outputs:
        page_file = options.output_file(outputs, html, [*paths, *baseline_paths])
        table_file = options.output_file(outputs, parquet, [*paths, *baseline_paths], mode=0o600)
        add_to_table = None
        if table_file:
            require("pyarrow", extra="parquet")
            from ._report.parquet import ParquetTable  # pyarrow is optional

            add_to_table = outputs.enter_context(ParquetTable(table_file)).add
        before = _summary(open_run(baseline_paths, how), by) if baseline_paths else None
        run = open_run(paths, how)
        timeline = Timeline() if html else None
        detokenize = _detokenizer(run, tokenizer) if diagnosis else None
        diagnoser = None
        if diagnosis and run.has_prompts:
            diagnoser = Diagnoser(run, detokenize, timeline=timeline)
        summary = _summary(run, by, diagnoser, timeline, add_to_table)
        summary.baseline = before
        if page_file and timeline:
            title = f"KV cache report: {options.title_of(paths)}"
            page_file.write(as_html(summary_document(summary, timeline), title).encode())
    return summary


def explain(
    inputs: Inputs,
    request_id: str | int,
    *,
    top_k: options.TopK = 5,
    window: options.Neighbours = 3,
    tokenizer: options.TokenizerName = None,
    since: options.Since = None,
    until: options.Until = None,
    block_size: options.BlockSize = None,
    turns: options.Turns = None,
    separate_ids: options.SeparateIds = False,
    history: options.HistoryBlocks = DEFAULT_HISTORY,
    progress: Progress = _quietly,
) -> RecordedRequest | TracedRequest:
    """Why one request of some recordings, traces or logs hit or missed."""
    paths = options.as_paths(inputs)
    part = options.as_window(since, until)
    if since is None and any(map(is_recording, paths)):  # an engine may have replayed the request
        part = part._replace(since=ALL)
    rows = TraceOptions(block_size, turns, separate_ids)
    run = open_run(paths, ReadOptions(part, rows, tokenizer, history, progress))
    detokenize = _detokenizer(run, tokenizer)
    explanation = find_request(run, str(request_id), top_k=top_k, window=window)
    if not explanation.requests:
        raise UserError(not_found(run, str(request_id), explanation))
    flaws = flaws_of(run)
    find_relatives(run, explanation)
    return explanation_of(run, str(request_id), explanation, flaws, detokenize)


def plan(
    inputs: Inputs,
    *,
    servers: options.Servers = (),
    blocks: options.Blocks = (),
    offload_blocks: options.OffloadBlocks = (),
    routing: options.Routing = (),
    try_flags: options.TryFlags = (),
    layout: options.LayoutName = None,
    bytes_per_token: options.BytesPerToken = None,
    html: options.Html = None,
    tokenizer: options.TokenizerName = None,
    model: options.ModelName = None,
    gpu: options.GpuName = None,
    serve_flags: options.ServeFlags = None,
    since: options.Since = None,
    until: options.Until = None,
    block_size: options.BlockSize = None,
    turns: options.Turns = None,
    separate_ids: options.SeparateIds = False,
    progress: Progress = _quietly,
) -> Plan:
    """What other setups would hit on recordings, traces or logs. With no list, the usual ones.

    The lists are crossed into 256 scenarios at most. Each model gets its own plan, and servers that
    mostly decode are left out. Today's sizes come from the engines and their /metrics, or else from
    what each cache held when it evicted. With another number of servers, the routing is round-robin
    unless `routing` is given. The requests of one call stay on one server.

    A recording is replayed on its latest requests, as in `check`. A trace's requests run one at a
    time. Priorities, adapters' limits and encoders are not replayed. If the engines have
    `--prefix-match-unit` and the recording has no tokens, the replay guesses from the prompts'
    lengths which prompts share a partial block.
    """
    paths = options.as_paths(inputs)
    question = options.as_question(servers, blocks, offload_blocks, routing, try_flags)
    options.check_choice(layout, SANDBOX_LAYOUTS)
    if model and (layout or bytes_per_token):
        raise UserError("--model gives the layout and the bytes of a token. Leave those flags out")
    token_bytes = options.parsed(options.parse_bytes, bytes_per_token) if bytes_per_token else None
    rows = TraceOptions(block_size, turns, separate_ids)
    how = ReadOptions(options.as_window(since, until), rows, tokenizer, DEFAULT_HISTORY, progress)
    how = how._replace(deployment=options.as_deployment(model, gpu, serve_flags))
    with contextlib.ExitStack() as outputs:
        page_file = options.output_file(outputs, html, paths)
        run = open_run(paths, how, tokenizer_only_renders=True)
        try:
            workloads = run.read_workloads()
        except NoRequestsError as error:
            raise UserError(why_no_requests(run, error)) from None
        schedulers = outputs.enter_context(SchedulerProcess())
        plans = []
        for workload in workloads:
            workload = with_engines(workload, layout, token_bytes)
            study = make_plan(workload, question, schedulers, progress, all_curves=bool(html))
            if refusal := study.refusal or (layout and study.replayer.obstacle):
                raise UserError(refusal_of(refusal))
            plans.append(plan_of(run, study, question, layout))
        first = plans[0]
        first.other_models = plans[1:]
        if page_file:
            document = plan_document(first, was_asked=any(question))
            page_file.write(as_html(document, f"KV cache plan: {options.title_of(paths)}").encode())
    return first


def _sources_or_paths(
    inputs: File | Source | Iterable[File | Source],
) -> tuple[list[Source], list[Path]]:
    """Either the servers or the files that were given. The other list is empty."""
    given = [inputs] if isinstance(inputs, str | os.PathLike | Source) else list(inputs)
    files = [one for one in given if not isinstance(one, Source) and not options.is_an_address(one)]
    if len(files) == len(given):
        return [], options.as_paths(files)
    if files:
        raise UserError(f"{files[0]} is no server's address. Give servers or files, and not both")
    try:
        return as_sources(one if isinstance(one, Source) else str(one) for one in given), []
    except ValueError as error:
        raise UserError(str(error)) from None


def _detokenizer(run: Run, tokenizer: File | None) -> Detokenize | None:
    tokenizer = tokenizer or run.tokenizer
    if not tokenizer:
        return None
    if not run.has_tokens:
        raise UserError("--tokenizer needs a recording that was made with --tokens, or a log")
    return open_tokenizer(os.fspath(tokenizer)).detokenize


def _summary(
    run: Run,
    by: str | None,
    diagnoser: Diagnoser | None = None,
    timeline: Timeline | None = None,
    add_to_table: Callable[[Span], None] | None = None,
) -> Summary:
    accounts = Accounts(by=["model", by or "model"], with_prefixes=True, timeline=timeline)
    for step in run.read(Needs(spans=True, chains=bool(diagnoser), tokens=bool(diagnoser))):
        accounts.add(step)
        if diagnoser:
            diagnoser.add(step)
        if add_to_table and step.counts:
            for span in step.spans:
                add_to_table(span)
    return summarize(run, accounts, by, diagnoser.conclude(accounts) if diagnoser else None)
