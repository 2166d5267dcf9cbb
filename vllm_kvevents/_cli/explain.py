"""Explain one request's hit or miss, from a recording or a request trace."""

import argparse
from pathlib import Path

from .._analysis.explain import recorded, traced
from .._analysis.explain.trace_file import Trace
from .._recording.reader import Recording, is_recording
from .._report import markdown
from .progress import Progress
from .reading import add_history_argument, print_json, whole_number


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `explain`."""
    parser.add_argument(
        "file", metavar="FILE", type=Path, help="a recording, or a request trace in JSON Lines"
    )
    parser.add_argument(
        "request_id",
        metavar="REQUEST_ID",
        help="the id that the client saw. In a trace with no request_id, a position from 0",
    )
    parser.add_argument(
        "--top-k",
        metavar="N",
        type=whole_number(0, 1_000_000),
        default=5,
        help="earlier requests to list (default: %(default)s)",
    )
    parser.add_argument(
        "--window",
        metavar="N",
        type=whole_number(0, 1_000_000),
        default=3,
        help="neighbours to list on each side, in a trace (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of Markdown")
    add_history_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Print the explanation. The file's first bytes tell a recording from a trace."""
    explanation: recorded.RecordedRequest | traced.TracedRequest
    with Progress("reading") as progress:
        if is_recording(args.file):
            recording = Recording(args.file, progress)
            explanation = recorded.explain(
                recording, args.request_id, top_k=args.top_k, history=args.history
            )
        else:
            trace = Trace(args.file, progress)
            explanation = traced.explain(
                trace, args.request_id, top_k=args.top_k, window=args.window
            )
    if args.json:
        print_json(explanation)
    else:
        print(markdown.render(explanation))
    return 0
