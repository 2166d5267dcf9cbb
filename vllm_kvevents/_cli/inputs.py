"""The files of the commands that take recordings as well as request traces."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

from .._analysis.traces.forms import TraceOptions
from .._analysis.traces.rows import MAX_BLOCK_SIZE
from .._analysis.traces.trace import Trace
from .._errors import UserError
from .._recording.excerpt import WHOLE, Excerpt
from .._recording.reader import is_recording
from .reading import add_window_arguments, whole_number, window_of


def add_input_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how to read a recording or a trace."""
    add_window_arguments(parser)
    group = parser.add_argument_group("what a trace may leave unsaid")
    group.add_argument(
        "--block-size",
        metavar="TOKENS",
        type=whole_number(1, MAX_BLOCK_SIZE),
        help="the tokens that a hash id stands for, in rows that name no size",
    )
    group.add_argument(
        "--turns",
        choices=("new", "whole"),
        help="whether a session's later turns list only their new tokens, or the whole prompt",
    )
    group.add_argument(
        "--separate-ids",
        action="store_true",
        help="the same hash id means different blocks in different files",
    )


def open_inputs(
    paths: Sequence[Path], args: argparse.Namespace, progress: Callable[[float], None]
) -> Excerpt | Trace:
    """The files as recordings or as a trace. Their first bytes tell which they are."""
    options = TraceOptions(args.block_size, args.turns, args.separate_ids)
    recordings = [path for path in paths if is_recording(path)]
    if not recordings:
        if window_of(args) != WHOLE:
            raise UserError("--since and --until choose a part of a recording, not of a trace")
        return Trace(paths, options, progress)
    if len(recordings) < len(paths):
        other = next(path for path in paths if path not in recordings)
        raise UserError(f"{recordings[0]} is a recording and {other} is not. Give one kind")
    if options != TraceOptions():
        raise UserError("--block-size, --turns and --separate-ids are for traces, not recordings")
    return Excerpt(paths, window_of(args), progress)
