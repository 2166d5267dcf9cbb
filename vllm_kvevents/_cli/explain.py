"""Explain one request's hit or miss, from a recording or a request trace."""

import argparse
from pathlib import Path

from .._analysis.explain import recorded, traced
from .._analysis.traces.trace import Trace
from .._errors import UserError
from .._report import markdown
from .detokenize import open_tokenizer
from .inputs import add_input_options, open_inputs
from .progress import Progress
from .reading import add_history_argument, print_json, whole_number


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `explain`."""
    parser.add_argument(
        "files", metavar="FILE", nargs="+", type=Path, help="recordings, or request traces"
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
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="show the text around a difference: a model's name or folder, or a server's URL. "
        "This prints a part of two prompts",
    )
    add_input_options(parser)
    add_history_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Print the explanation."""
    explanation: recorded.RecordedRequest | traced.TracedRequest
    with Progress("reading") as progress:
        source = open_inputs(args.files, args, progress)
        if args.tokenizer and (isinstance(source, Trace) or not source.has_tokens):
            raise UserError("--tokenizer needs a recording that was made with --tokens")
        if isinstance(source, Trace):
            explanation = traced.explain(
                source, args.request_id, top_k=args.top_k, window=args.window
            )
        else:
            explanation = recorded.explain(
                source,
                args.request_id,
                top_k=args.top_k,
                history=args.history,
                detokenize=open_tokenizer(args.tokenizer) if args.tokenizer else None,
            )
    if args.json:
        print_json(explanation)
    else:
        print(markdown.render(explanation))
    return 0
