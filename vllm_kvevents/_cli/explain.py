"""Explain one request's hit or miss, from a recording, a request trace or a log."""

import argparse
from pathlib import Path

from .. import analysis
from .._report import markdown
from .reading import add_options_of, analyse, print_json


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
    add_options_of(analysis.explain, parser)


def run(args: argparse.Namespace) -> int:
    """Print the explanation."""
    explanation = analyse(analysis.explain, args)
    if args.json:
        print_json(explanation)
    else:
        print(markdown.render(explanation))
    return 0
