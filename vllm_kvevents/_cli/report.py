"""Say where a recording's tokens came from, and why they were computed.

A trace or a log of requests is served on an unlimited cache.
"""

import argparse
from pathlib import Path

from .. import analysis
from .._report.document import as_text
from .._report.summary_document import summary_document
from .reading import add_options_of, analyse, print_json


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `report`."""
    parser.add_argument(
        "inputs",
        metavar="FILE",
        nargs="+",
        type=Path,
        help="recordings, folders of them, traces or logs",
    )
    add_options_of(analysis.report, parser)


def run(args: argparse.Namespace) -> int:
    """Read the input, write the files that were asked for and print the report."""
    summary = analyse(analysis.report, args)
    if args.json:
        print_json(summary)
    else:
        print(as_text(summary_document(summary)))
    return 0
