"""What the commands that read streams or recordings have in common."""

import argparse
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from .._analysis.accounting.accountant import DEFAULT_HISTORY
from .._errors import UserError
from .._recording.reader import Recording
from .._text import describe_notice
from ..updates import Batch, Update
from .notes import note
from .progress import Progress


def whole_number(least: int, most: int) -> Callable[[str], int]:
    """An argparse `type` for an integer from `least` to `most`, both included."""

    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least} to {most}")
        return int(text)

    return parse


def add_history_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--history`, which bounds the memory of the commands that assign causes."""
    parser.add_argument(
        "--history",
        metavar="BLOCKS",
        type=whole_number(2, 1_000_000_000),
        default=DEFAULT_HISTORY,
        help="how many evictions to remember (default: %(default)s)",
    )


def recording_path(args: argparse.Namespace) -> Path | None:
    """The recording that was given in place of the SOURCE arguments, or None for live sources."""
    files = [source for source in args.sources if "://" not in source and Path(source).exists()]
    if not files:
        for source in args.sources:
            if ":" not in source:
                raise UserError(f"{source!r} is no file, and no URL or endpoint such as tcp://...")
        return None
    if len(args.sources) > 1 or args.replay or args.snapshot or args.topic or args.bind:
        raise UserError(f"{files[0]} is a file: give it with no other source or source option")
    return Path(files[0])


def read_all(path: Path, take: Callable[[Update], object]) -> list[str]:
    """Call `take` with each update of a recording, and show progress meanwhile.

    Returns:
        The reasons why the recording is incomplete, if it is.
    """
    with Progress("reading") as progress:
        recording = Recording(path, progress)
        for update in recording:
            take(update)
    return recording.flaws


def replayed(path: Path, *, tokens: bool) -> Iterator[Update]:
    """Yield a recording's updates without showing progress, and then note its flaws.

    With `tokens`, a recording that holds no token ids is refused.
    """
    recording = Recording(path)
    for update in recording:
        if tokens and not recording.has_tokens:
            raise UserError(f"{path} holds no token ids: it was recorded without --tokens")
        yield update
    for flaw in recording.flaws:
        note(flaw)


def note_if_notice(update: Update) -> None:
    """Describe any update but a batch on standard error."""
    if not isinstance(update, Batch):
        note(describe_notice(update))


def print_json(value: msgspec.Struct) -> None:
    """Print `value` as indented JSON that is valid and safe for a terminal."""
    # msgspec writes null for NaN. json writes only ASCII, so no control character gets out.
    print(json.dumps(json.loads(msgspec.json.encode(value)), indent=2))
