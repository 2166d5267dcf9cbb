"""Say what to change for a higher hit rate, and what that will gain. Start here.

It watches live servers for a minute, or reads recordings, traces or logs of requests. It ranks
prompt fixes, engine flags, routing and hardware in one list. It keeps prompts in memory only.
"""

import argparse
import os
from pathlib import Path

from .. import analysis
from .._errors import UserError
from .._recording.moments import parse_duration
from .._report import check_text
from .reading import (
    add_history_argument,
    add_trace_arguments,
    add_window_arguments,
    analyse,
    argument_type,
    checked_text,
    print_json,
)
from .sources import SOURCE_OPTIONS, add_source_arguments, parse_sources

_EXIT_STATUS = {True: 0, None: 1, False: 3}  # by whether the gate was passed


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `check`."""
    add_source_arguments(parser, files="recordings, traces or logs of requests")
    parser.add_argument(
        "--for",
        dest="duration",
        metavar="TIME",
        type=checked_text(parse_duration),
        help="how long to watch live servers (default: 1m). Ctrl-C answers sooner",
    )
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="a model's name or folder, or a server's URL. It renders a log, and shows the "
        "prompts' text at each break",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="OUT", type=Path, help="also write a page with evidence")
    gate = parser.add_argument_group("a gate, which exits with 3 if it fails")
    points = argument_type(_percent)
    gate.add_argument("--min-hit-rate", metavar="PERCENT", type=points, help="such as 70")
    gate.add_argument("--baseline", metavar="BEFORE", type=Path, help="a file to compare with")
    gate.add_argument(
        "--max-drop", metavar="POINTS", type=points, help="how far below that it may be"
    )
    add_window_arguments(parser)
    add_trace_arguments(parser)
    add_history_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Print the answer. The exit status is the gate's."""
    has_options = any(getattr(args, name) for name in SOURCE_OPTIONS)
    if has_options and (file := next(filter(os.path.exists, args.sources), None)):
        raise UserError(f"{file} is a file: give it with no source option")
    args.inputs = parse_sources(args) if has_options else args.sources
    for name in ("sources", *SOURCE_OPTIONS):
        delattr(args, name)
    is_live = not any(os.path.exists(each) for each in args.inputs if isinstance(each, str))
    check = analyse(analysis.check, args, "watching" if is_live else "reading", "replaying")
    if args.json:
        print_json(check)
    else:
        print(check_text.render(check))
    return _EXIT_STATUS[check.gate.passed] if check.gate else 0


def _percent(text: str) -> float:
    try:
        return float(text.strip().removesuffix("%"))
    except ValueError:
        raise ValueError(f"{text!r} is not a number such as 70 or 2.5") from None
