"""Say where a recording's tokens came from, and why they were computed."""

import argparse
import contextlib
import os
from pathlib import Path

from .._analysis.accounting.accounts import Accounts
from .._analysis.accounting.summary import Summary
from .._errors import UserError
from .._extras import require
from .._files import replacing
from .._recording.excerpt import Item, Window
from .._recording.series import all_have_tokens
from .._report import page, text
from .reading import (
    add_history_argument,
    add_window_arguments,
    check_output,
    counted_window,
    print_json,
    read_all,
    title_of,
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `report`."""
    parser.add_argument(
        "files", metavar="FILE", nargs="+", type=Path, help="recordings, or folders of them"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="OUT", type=Path, help="also write a page with charts")
    parser.add_argument("--parquet", metavar="OUT", type=Path, help="also write a flat table")
    parser.add_argument(
        "--baseline",
        metavar="BEFORE",
        type=Path,
        help="a recording to compare with",
    )
    parser.add_argument(
        "--no-diagnosis",
        action="store_true",
        help="skip the search for where prompts break, which takes time and memory",
    )
    add_window_arguments(parser)
    add_history_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Read each recording once, write the files that were asked for and print the report."""
    _check_outputs([path for path in (args.html, args.parquet) if path])
    window = counted_window(args)
    with contextlib.ExitStack() as outputs:
        html = outputs.enter_context(replacing(args.html)) if args.html else None
        baseline = _baseline(args.baseline, window, args.history) if args.baseline else None
        accounts = Accounts(args.history)
        if not args.no_diagnosis:
            accounts.diagnose(has_tokens=all_have_tokens(args.files))
        if args.parquet:
            flaws = _read_into_parquet(args.files, window, accounts, args.parquet)
        else:
            flaws = read_all(args.files, window, lambda item: accounts.apply(*item))
        summary = accounts.summary(flaws)
        summary.baseline = baseline
        if html:
            html.write(page.render(summary, accounts.timeline, title_of(args.files)).encode())
    if args.json:
        print_json(summary)
    else:
        print(text.render(summary))
    return 0


def _check_outputs(paths: list[Path]) -> None:
    """Refuse outputs that would overwrite each other or a recording."""
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise UserError("--html and --parquet name the same file")
    for path in paths:
        check_output(path)


def _baseline(path: Path, window: Window, history: int) -> Summary:
    accounts = Accounts(history)
    flaws = read_all([path], window, lambda item: accounts.apply(*item))
    return accounts.summary(flaws)


def _read_into_parquet(
    paths: list[Path], window: Window, accounts: Accounts, output: Path
) -> list[str]:
    """Read the recordings as `read_all` does, and write their entries to `output`."""
    require("pyarrow", extra="parquet")
    from .._report.parquet import ParquetTable

    with replacing(output, mode=0o600) as file, ParquetTable(file) as table:

        def take(item: Item) -> None:
            for entry in accounts.apply(*item):
                table.add(entry)

        return read_all(paths, window, take)
