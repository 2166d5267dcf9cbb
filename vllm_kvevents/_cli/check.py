"""Say what to change for a higher hit rate, and what that will gain. Start here.

It watches live servers, or reads recordings, traces or logs of requests. It ranks prompt fixes,
engine flags, routing and hardware in one list. A watch gives a first answer within a minute, and
goes on until the gains have settled. It keeps prompts in memory only.
"""

import argparse
import os
import sys

from .. import analysis
from .._errors import UserError
from .._report.check_document import check_document
from .._report.document import Paragraph, as_text
from .reading import add_options_of, keywords_of, print_json, reading
from .sources import SOURCE_OPTIONS, add_source_arguments, parse_sources

_GOES_ON = "That is a first answer. The watch goes on until it has settled. Ctrl-C ends it sooner."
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
    with reading("watching" if is_live else "checking") as progress:

        def show_first_answer(answer: analysis.Check) -> None:
            progress.erase()
            document = [*check_document(answer), Paragraph([_GOES_ON])]
            print(as_text(document), end="\n\n", file=sys.stderr, flush=True)

        check = analysis.check(
            **keywords_of(args), progress=progress, first_answer=show_first_answer
        )
    if args.json:
        print_json(check)
    else:
        print(as_text(check_document(check)))
    return _EXIT_STATUS[check.gate.passed] if check.gate else 0
