"""Recordings and traces, opened alike and read as requests."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from .._errors import UserError
from .._recording.excerpt import WHOLE, Excerpt, Window
from .._recording.reader import is_recording
from .assembler import Assembler
from .request import Request
from .traces.forms import TraceOptions
from .traces.trace import Trace


def open_inputs(
    paths: Sequence[Path],
    window: Window,
    options: TraceOptions,
    history: int,
    progress: Callable[[float], None],
) -> Excerpt | Trace:
    """The files as recordings or as a trace. Their first bytes tell which they are."""
    recordings = [path for path in paths if is_recording(path)]
    if not recordings:
        if window != WHOLE:
            raise UserError("--since and --until choose a part of a recording, not of a trace")
        return Trace(paths, options, progress)
    if len(recordings) < len(paths):
        other = next(path for path in paths if path not in recordings)
        raise UserError(f"{recordings[0]} is a recording and {other} is not. Give one kind")
    if options != TraceOptions():
        raise UserError("--block-size, --turns and --separate-ids are for traces, not recordings")
    return Excerpt(paths, window.or_from_start(), progress, history)


def requests_of(source: Excerpt | Trace, history: int = 0) -> Iterator[Request]:
    """Each request, once it has ended. `history` is as for an `Assembler`."""
    if isinstance(source, Trace):
        return iter(source)
    return Assembler(history).requests(item[:2] for item in source)
