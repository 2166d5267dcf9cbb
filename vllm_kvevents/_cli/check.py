"""Say what to change for a higher hit rate, and what that will gain. Start here.

It watches live servers for a minute, or reads recordings, traces or logs of requests. It ranks
prompt fixes, engine flags, routing and hardware in one list. It keeps prompts in memory only.
"""

import argparse
import os

from .. import analysis
from .._errors import UserError
from .._report.check_document import check_document
from .._report.document import as_text
from .reading import add_options_of, analyse, print_json
from .sources import SOURCE_OPTIONS, add_source_arguments, parse_sources

_EXIT_STATUS = {True: 0, None: 1, False: 3}  # by whether the gate was passed


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `check`."""
    add_source_arguments(parser, files="recordings, traces or logs of requests")
    add_options_of(analysis.check, parser)


def run(args: argparse.Namespace) -> int:
    """Print the answer. The exit status is the gate's."""
    has_options = any(getattr(args, name) for name in SOURCE_OPTIONS)
    if has_options and (file := next(filter(os.path.exists, args.sources), None)):
        raise UserError(f"{file} is a file: give it with no source option")
    args.inputs = parse_sources(args) if has_options else args.sources
    for name in ("sources", *SOURCE_OPTIONS):
        delattr(args, name)
    is_live = not any(os.path.exists(given) for given in args.inputs if isinstance(given, str))
    check = analyse(analysis.check, args, "watching" if is_live else "reading", "replaying")
    if args.json:
        print_json(check)
    else:
        print(as_text(check_document(check)))
    return _EXIT_STATUS[check.gate.passed] if check.gate else 0
