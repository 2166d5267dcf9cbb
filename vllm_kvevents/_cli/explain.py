"""Explain one request's hit or miss, from a recording, a request trace or a log."""

import argparse
from pathlib import Path

from .. import analysis
from .._report import markdown
from .reading import (
    add_history_argument,
    add_tokenizer_argument,
    add_trace_arguments,
    add_window_arguments,
    analyse,
    print_json,
    whole_number,
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `explain`."""
    parser.add_argument(
        "inputs", metavar="FILE", nargs="+", type=Path, help="recordings, request traces or logs"
    )
    parser.add_argument(
        "request_id",
        metavar="REQUEST_ID",
        help="the id that the client saw. For a row with no id, its position from 0",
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
    add_tokenizer_argument(
        parser, "It also shows the text around a difference, which is a part of two prompts"
    )
    add_window_arguments(parser)
    add_trace_arguments(parser)
    add_history_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Print the explanation."""
    explanation = analyse(analysis.explain, args)
    if args.json:
        print_json(explanation)
    else:
        print(markdown.render(explanation))
    return 0
