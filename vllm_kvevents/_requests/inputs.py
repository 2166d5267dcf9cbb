"""Recordings, traces and logs, opened alike and read as requests."""

import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from .._errors import UserError
from .._recording.excerpt import WHOLE, Excerpt, Window
from .._recording.reader import is_recording
from .assembler import Assembler
from .logs.log import Log, is_of_a_log
from .request import Request
from .traces.fields import read_fields
from .traces.files import ONLY_LENGTHS, WHAT_IS_NEEDED
from .traces.forms import TraceOptions
from .traces.trace import Trace
from .traces.unreadable import Unreadable
from .unlimited import UnlimitedEngine

Updates = Excerpt | UnlimitedEngine  # each iteration yields what some engines sent

_SAMPLE_ROWS = 1000
_OTHER_PROMPT_FIELDS = ("input", "text", "texts", "conversations", "turns", "question", "content")


def open_inputs(
    paths: Sequence[Path],
    window: Window,
    options: TraceOptions,
    history: int,
    progress: Callable[[float], None],
    tokenizer: str | os.PathLike[str] | None = None,
) -> Excerpt | Trace | Log:
    """The files as what their contents show them to be. `tokenizer` renders a log's text."""
    kinds = {kind: path for path in paths if (kind := _kind_of(path))}
    if not kinds:
        raise _without_rows(paths[0])
    if len(kinds) > 1:
        (kind, path), (other_kind, other), *_ = kinds.items()
        raise UserError(f"{path} is a {kind} and {other} is a {other_kind}. Give one kind")
    if "recording" in kinds:
        if options != TraceOptions():
            raise UserError(
                "--block-size, --turns and --separate-ids are for traces, not recordings"
            )
        return Excerpt(paths, window.or_from_start(), progress, history)
    if window != WHOLE:
        raise UserError("--since and --until choose a part of a recording, not of a trace or a log")
    if "log" not in kinds:
        return Trace(paths, options, progress)
    if options.turns or options.separate_ids:
        raise UserError("--turns and --separate-ids are for traces of hash ids, not logs")
    return Log(paths, os.fspath(tokenizer) if tokenizer else None, options.block_size, progress)


def updates_of(source: Excerpt | Trace | Log) -> Updates:
    """A recording's own updates, or those of an unlimited cache that serves the requests."""
    return source if isinstance(source, Excerpt) else UnlimitedEngine(source)


def requests_of(source: Updates | Trace, history: int = 0) -> Iterator[Request]:
    """Each request, once it has ended. `history` is as for an `Assembler`."""
    if isinstance(source, Trace):
        return iter(source)
    return Assembler(history).requests(item[:2] for item in source)


def _kind_of(path: Path) -> str | None:
    """None if the file has no readable rows, as when its first row is still being written."""
    if is_recording(path):
        return "recording"
    seen: set[str] = set()
    unreadable = 0
    for fields in islice(read_fields(path), _SAMPLE_ROWS):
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
        problem = f"holds prompts, but no chat or completion requests. {WHAT_IS_NEEDED}"
    elif "input_length" in seen:
        problem = f"has no field hash_ids, and {ONLY_LENGTHS}"
    else:
        problem = f"is no recording, trace or log of requests. {WHAT_IS_NEEDED}"
    raise UserError(f"{path} {problem}")


def _without_rows(path: Path) -> UserError:
    """The error for a file that starts with no readable row."""
    first = next(read_fields(path), None)
    if not isinstance(first, Unreadable):
        return UserError(f"{path} is empty, and holds no requests")
    return UserError(
        f"{path} holds no request that can be read. {first.describe(path)}. {WHAT_IS_NEEDED}"
    )
