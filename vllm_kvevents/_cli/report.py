"""Say where a recording's tokens came from, and why they were computed.

A trace or a log of requests is served on an unlimited cache.
"""

import argparse
from pathlib import Path

from .. import analysis
from .._analysis.accounting.prompts import GROUPINGS
from .._report import text
from .reading import (
    add_history_argument,
    add_tokenizer_argument,
    add_trace_arguments,
    add_window_arguments,
    analyse,
    print_json,
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `report`."""
    parser.add_argument(
        "inputs",
        metavar="FILE",
        nargs="+",
        type=Path,
        help="recordings, folders of them, traces or logs",
    )
    parser.add_argument(
        "--by", type=str.lower, choices=GROUPINGS, help="add the requests up by this"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="OUT", type=Path, help="also write a page with charts")
    parser.add_argument("--parquet", metavar="OUT", type=Path, help="also write a flat table")
    parser.add_argument(
        "--baseline", metavar="BEFORE", type=Path, help="an earlier input to compare with"
    )
    parser.add_argument(
        "--no-diagnosis",
        dest="diagnosis",
        action="store_false",
        help="skip the search for where prompts break, which takes time and memory",
    )
    add_tokenizer_argument(parser, "It also places each break by its message or tool")
    add_window_arguments(parser)
    add_trace_arguments(parser)
    add_history_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Read the input, write the files that were asked for and print the report."""
    summary = analyse(analysis.report, args)
    if args.json:
        print_json(summary)
    else:
        print(text.render(summary))
    return 0
