"""Say what an engine flag, better routing, more memory, a tier or more servers would gain.

It replays recordings or request traces under other settings. The lists are crossed, and one that
is left out keeps today's value. With none, it tries the usual changes and ranks them.
"""

import argparse
from pathlib import Path

from .. import analysis
from .._report.document import as_text
from .._report.plan_document import plan_document
from .reading import add_options_of, analyse, print_json


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `plan`."""
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="+",
        type=Path,
        help="recordings, request traces or logs of requests",
    )
    add_options_of(analysis.plan, parser)


def run(args: argparse.Namespace) -> int:
    """Read the input once, replay it, and print the plan."""
    plan = analyse(analysis.plan, args, later="replaying")
    if args.json:
        print_json(plan)
    else:
        lists = (args.servers, args.blocks, args.offload_blocks, args.routing, args.try_flags)
        print(as_text(plan_document(plan, was_asked=any(lists))))
    return 0
