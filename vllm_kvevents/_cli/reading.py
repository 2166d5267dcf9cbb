"""What the commands that read streams or recordings have in common."""

import argparse
import gc
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import msgspec

from .._errors import UserError
from .._recording.excerpt import WHOLE, Excerpt, Item, Window
from .._recording.moments import parse_moment
from .._recording.reader import is_recording
from .._requests.assembler import DEFAULT_HISTORY
from .._requests.traces.rows import MAX_BLOCK_SIZE
from .._text import describe_notice
from ..updates import Batch, Update
from .notes import ProgressLine, log, note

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


def checked_text(parse: Callable[[str], object]) -> Callable[[str], str]:
    """An argparse `type` that keeps the text, once `parse` has accepted it."""
    return lambda text: (argument_type(parse)(text), text)[1]


def add_window_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--since` and `--until`."""
    group = parser.add_argument_group(
        "part of a recording",
        "WHEN is `start`, a duration before its last event (10m), one after its start (+10m), or "
        "a time (14:30 or 2026-01-31T14:30, in UTC unless it has a zone, or Unix seconds). "
        "`--since all` also counts what the engines replayed from before the start",
    )
    when = checked_text(parse_moment)
    group.add_argument("--since", metavar="WHEN", type=when, help="count nothing before this")
    group.add_argument("--until", metavar="WHEN", type=when, help="read nothing after this")


def add_trace_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the options that say how to read a trace or a log."""
    group = parser.add_argument_group("what a trace or a log may leave unsaid")
    group.add_argument(
        "--block-size",
        metavar="TOKENS",
        type=whole_number(1, MAX_BLOCK_SIZE),
        help="the engine's, for a log or for pieces of any length (default: that of the server "
        "in --tokenizer, or 16). In a trace that names none, the tokens that a hash id stands for",
    )
    group.add_argument(
        "--turns",
        choices=("new", "whole"),
        help="whether a session's later turns list only their new tokens, or the whole prompt",
    )
    group.add_argument(
        "--separate-ids",
        action="store_true",
        help="the same hash id means different blocks in different files",
    )


def add_tokenizer_argument(parser: argparse.ArgumentParser, further_use: str = "") -> None:
    """Add `--tokenizer`. `further_use` is a sentence on what else the command does with it."""
    parser.add_argument(
        "--tokenizer",
        metavar="NAME",
        help="a model's name or folder, or a server's URL, to render the prompts of a log. "
        + further_use,
    )


def window_of(args: argparse.Namespace) -> Window:
    """The window that `--since` and `--until` give."""
    return Window(*(when and parse_moment(when) for when in (args.since, args.until)))


def analyse(
    function: Callable[..., T],
    args: argparse.Namespace,
    activity: str = "reading",
    later: str | None = None,
) -> T:
    """Call a function of `analysis` with a command's arguments, and show its progress."""
    options = {key: value for key, value in vars(args).items() if key not in ("command", "json")}
    # Each collection walks every hash that has been kept, and reading makes next to no cycles.
    gc.set_threshold(200_000)
    with ProgressLine(activity, later) as progress:
        return function(**options, progress=progress)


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


def read_all(args: argparse.Namespace, take: Callable[[Item], object]) -> list[str]:
    """Call `take` with each item of the recordings that stand in place of a command's sources.

    Returns:
        The reasons why the recording is incomplete, if it is.
    """
    gc.set_threshold(200_000)
    with ProgressLine("reading") as progress:
        window = window_of(args).or_from_start()
        excerpt = Excerpt(recording_paths(args), window, progress, args.history)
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


def log_if_notice(update: Update) -> None:
    """Describe any update but a batch on standard error."""
    if not isinstance(update, Batch):
        log(describe_notice(update))


def print_json(value: msgspec.Struct) -> None:
    """Print `value` as indented JSON that is valid and safe for a terminal."""
    # msgspec writes null for NaN. json writes only ASCII, so no control character gets out.
    print(json.dumps(json.loads(msgspec.json.encode(value)), indent=2))
