"""Opens files as a run. Their contents show whether they are recordings, traces or logs."""

import os
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from .._errors import UserError
from .._recording.excerpt import WHOLE, Excerpt, Window
from .._recording.reader import is_recording
from .logs.log import Log, TextWithoutTokenizerError, is_of_a_log
from .logs.wrappers import read_calls
from .modelled import Deployment, ModelledRun
from .run import Run
from .streams import RecordedRun
from .traces.files import ONLY_LENGTHS, WHAT_IS_NEEDED
from .traces.forms import TraceOptions
from .traces.trace import Trace
from .traces.unreadable import Unreadable
from .unlimited import UnlimitedRun

_SAMPLE_ROWS = 1000
_SHARE_OF_RENDERING = 0.3  # of the progress, if a model's engine then serves the log
_OTHER_PROMPT_FIELDS = ("input", "text", "texts", "conversations", "turns", "question", "content")


class ReadOptions(NamedTuple):
    """How to read files.

    Attributes:
        window: the part of a recording that counts.
        rows: what a trace or a log leaves unsaid.
        tokenizer: renders a log's text.
        history: how many blocks the run remembers.
        progress: is given the fraction that has been read.
        deployment: serves a log in place of an unlimited cache.
    """

    window: Window
    rows: TraceOptions
    tokenizer: str | os.PathLike[str] | None
    history: int
    progress: Callable[[float], None]
    deployment: Deployment | None = None


def open_run(
    paths: Sequence[Path], how: ReadOptions, *, tokenizer_only_renders: bool = False
) -> Run:
    """The run in the files.

    Args:
        paths: recordings and folders of them, or traces, or logs.
        how: the user's options.
        tokenizer_only_renders: refuse a tokenizer unless the files are logs.
    """
    kind = _common_kind(paths)
    tokenizer = os.fspath(how.tokenizer) if how.tokenizer else None
    if tokenizer and tokenizer_only_renders and kind != "log":
        names = ", ".join(map(str, paths))
        raise UserError(f"--tokenizer renders a log of requests, and {names} is none")
    if how.deployment and kind != "log":
        names = ", ".join(map(str, paths))
        raise UserError(f"--model serves a log of requests, and {names} is a {kind}")
    if kind == "recording":
        if how.rows != TraceOptions():
            raise UserError(
                "--block-size, --turns and --separate-ids are for traces, not recordings"
            )
        excerpt = Excerpt(paths, how.window.or_from_start(), how.progress, how.history)
        return RecordedRun(excerpt, how.history)
    if how.window != WHOLE:
        raise UserError("--since and --until choose a part of a recording, not of a trace or a log")
    if kind == "trace":
        return UnlimitedRun(Trace(paths, how.rows, how.progress), how.history)
    if how.rows.turns or how.rows.separate_ids:
        raise UserError("--turns and --separate-ids are for traces of hash ids, not logs")
    if how.deployment:
        return _modelled_run(paths, how, tokenizer, how.deployment)
    log = Log(paths, tokenizer, how.rows.block_size, how.progress)
    run = UnlimitedRun(log, how.history)
    run.overstates_hits = log.is_of_a_hybrid
    return run


def _modelled_run(
    paths: Sequence[Path], how: ReadOptions, tokenizer: str | None, deployment: Deployment
) -> Run:
    if how.rows.block_size:
        raise UserError("with --model, vLLM chooses the block size. Give it in --serve-flags")

    def rendering(done: float) -> None:
        how.progress(_SHARE_OF_RENDERING * done)

    def serving(done: float) -> None:
        how.progress(_SHARE_OF_RENDERING + (1 - _SHARE_OF_RENDERING) * done)

    try:
        log = Log(paths, tokenizer, None, rendering)
    except TextWithoutTokenizerError:
        tokenizer = deployment.default_tokenizer()
        log = Log(paths, tokenizer, None, rendering)
    run = ModelledRun(log, deployment, how.history, serving)
    run.tokenizer = tokenizer
    return run


def _common_kind(paths: Sequence[Path]) -> str:
    kinds = {kind: path for path in paths if (kind := _kind_of(path))}
    if not kinds:
        raise _without_rows(paths[0])
    if len(kinds) > 1:
        (kind, path), (other_kind, other), *_ = kinds.items()
        raise UserError(f"{path} is a {kind} and {other} is a {other_kind}. Give one kind")
    return next(iter(kinds))


def _kind_of(path: Path) -> str | None:
    """None if the file has no readable rows, as when its first row is still being written."""
    if is_recording(path):
        return "recording"
    seen: set[str] = set()
    unreadable = 0
    for fields in islice(read_calls(path), _SAMPLE_ROWS):
        if isinstance(fields, Unreadable):
            unreadable += 1
            continue
        if "hash_ids" in fields.values or "requests" in fields.values:
            return "trace"
        if is_of_a_log(fields):
            return "log"
        seen.update(fields.values)
    if unreadable == _SAMPLE_ROWS:
        raise _without_rows(path)
    if not seen:
        return None
    if not seen.isdisjoint(_OTHER_PROMPT_FIELDS):
        problem = f"holds prompts, but no calls to an API. {WHAT_IS_NEEDED}"
    elif "input_length" in seen:
        problem = f"has no field hash_ids, and {ONLY_LENGTHS}"
    else:
        problem = f"is no recording, trace or log of requests. {WHAT_IS_NEEDED}"
    raise UserError(f"{path} {problem}")


def _without_rows(path: Path) -> UserError:
    """The error for a file that starts with no readable row."""
    first = next(read_calls(path), None)
    if not isinstance(first, Unreadable):
        return UserError(f"{path} holds no requests. {WHAT_IS_NEEDED}")
    return UserError(
        f"{path} holds no request that can be read. {first.describe(path)}. {WHAT_IS_NEEDED}"
    )
