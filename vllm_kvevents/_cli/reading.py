"""What the commands that read streams or recordings have in common."""

import argparse
import gc
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from .._analysis.accounting.accountant import DEFAULT_HISTORY
from .._errors import UserError
from .._recording.excerpt import WHOLE, Excerpt, Item, Window
from .._recording.moments import START, parse_moment
from .._recording.reader import is_recording
from .._text import describe_notice
from ..updates import Batch, Update
from .notes import log, note
from .progress import Progress

T = TypeVar("T")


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


def argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """`parse` as an argparse `type`, so that the user sees the message of its ValueError."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def add_window_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--since` and `--until`."""
    group = parser.add_argument_group(
        "part of a recording",
        "WHEN is `start`, a duration before its last event (10m), one after its start (+10m), or "
        "a time (14:30 or 2026-01-31T14:30, in UTC unless it has a zone, or Unix seconds). "
        "`--since all` also counts what the engines replayed from before the start",
    )
    when = argument_type(parse_moment)
    group.add_argument("--since", metavar="WHEN", type=when, help="count nothing before this")
    group.add_argument("--until", metavar="WHEN", type=when, help="read nothing after this")


def window_of(args: argparse.Namespace) -> Window:
    """The window that `--since` and `--until` give."""
    return Window(args.since, args.until)


def counted_window(args: argparse.Namespace) -> Window:
    """The same for a command that counts, which by default does so from the recording's start."""
    has_no_start = args.since is None and args.until != START
    return Window(START if has_no_start else args.since, args.until)


def check_output(path: Path, inputs: Sequence[Path] = ()) -> None:
    """Refuse an output that would overwrite a recording or one of the `inputs`."""
    if not os.path.isfile(path):
        return
    if is_recording(path):
        raise UserError(f"{path} is a recording, and would be overwritten")
    if any(os.path.exists(each) and os.path.samefile(path, each) for each in inputs):
        raise UserError(f"{path} is an input, and would be overwritten")


def recording_paths(args: argparse.Namespace) -> list[Path]:
    """The recordings that were given in place of the SOURCE arguments, or none for live sources."""
    files = [source for source in args.sources if "://" not in source and os.path.exists(source)]
    others = [source for source in args.sources if source not in files]
    for source in others:
        if ":" not in source and source.strip(", "):
            raise UserError(
                f"{source.rpartition('@')[2]!r} is no file, and no URL, HOST:PORT or endpoint "
                "such as tcp://..."
            )
    if not files and window_of(args) != WHOLE:
        raise UserError("--since and --until choose a part of a recording, not of live sources")
    if files and (others or args.replay or args.snapshot or args.topic or args.bind):
        raise UserError(f"{files[0]} is a file: give it with no other source or source option")
    for file in files:
        if not is_recording(Path(file)) and os.path.getsize(file):
            raise UserError(f"{file} is not a recording. For a list of servers, give file:{file}")
    return list(map(Path, files))


def read_all(paths: Sequence[Path], window: Window, take: Callable[[Item], object]) -> list[str]:
    """Call `take` with each item of the recordings, and show progress meanwhile.

    Returns:
        The reasons why the recording is incomplete, if it is.
    """
    # Each collection walks every hash that has been kept, and reading makes next to no cycles.
    gc.set_threshold(200_000)
    with Progress("reading") as progress:
        excerpt = Excerpt(paths, window, progress)
        for item in excerpt:
            take(item)
    return excerpt.flaws


def replayed(paths: Sequence[Path], window: Window, *, tokens: bool) -> Iterator[Update]:
    """Yield a recording's updates within `window`, without progress, and then note its flaws.

    With `tokens`, a recording that holds no token ids is refused.
    """
    excerpt = Excerpt(paths, window)
    if tokens and not excerpt.has_tokens:
        raise UserError(f"{excerpt.name} holds no token ids: it was recorded without --tokens")
    yield from (item.update for item in excerpt if item.counts)
    for flaw in excerpt.flaws:
        note(flaw)


def title_of(paths: Sequence[Path]) -> str:
    """What to call the inputs in the title of a page."""
    return ", ".join(path.name for path in paths) if len(paths) <= 3 else f"{len(paths)} files"


def log_if_notice(update: Update) -> None:
    """Describe any update but a batch on standard error."""
    if not isinstance(update, Batch):
        log(describe_notice(update))


def print_json(value: msgspec.Struct) -> None:
    """Print `value` as indented JSON that is valid and safe for a terminal."""
    # msgspec writes null for NaN. json writes only ASCII, so no control character gets out.
    print(json.dumps(json.loads(msgspec.json.encode(value)), indent=2))
