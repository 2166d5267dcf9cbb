"""Say where a recording's tokens came from, and why they were computed."""

import argparse
import contextlib
import os
from pathlib import Path

from .._analysis.accounting.accounts import Accounts
from .._errors import UserError
from .._extras import require
from .._files import replacing
from .._recording.reader import is_recording
from .._report import page, text
from ..updates import Update
from .reading import add_history_argument, print_json, read_all


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `report`."""
    parser.add_argument("file", metavar="FILE", type=Path, help="a recording")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="OUT", type=Path, help="also write a page with charts")
    parser.add_argument("--parquet", metavar="OUT", type=Path, help="also write a flat table")
    add_history_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Read the recording once, write the files that were asked for and print the report."""
    _check_outputs([path for path in (args.html, args.parquet) if path])
    accounts = Accounts(args.history)
    with contextlib.ExitStack() as outputs:
        html = outputs.enter_context(replacing(args.html)) if args.html else None
        if args.parquet:
            flaws = _read_into_parquet(args.file, accounts, args.parquet)
        else:
            flaws = read_all(args.file, accounts.apply)
        summary = accounts.summary(flaws)
        if html:
            html.write(page.render(summary, accounts.timeline, args.file.name).encode())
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
        if os.path.isfile(path) and is_recording(path):
            raise UserError(f"{path} is a recording, and would be overwritten")


def _read_into_parquet(path: Path, accounts: Accounts, output: Path) -> list[str]:
    """Read the recording at `path` as `read_all` does, and write its entries to `output`."""
    require("pyarrow", extra="parquet")
    from .._report.parquet import ParquetTable

    with replacing(output) as file, ParquetTable(file) as table:

        def take(update: Update) -> None:
            for entry in accounts.apply(update):
                table.add(entry)

        return read_all(path, take)
