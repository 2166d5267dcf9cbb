"""What the commands that read streams or recordings have in common."""

import argparse
import atexit
import contextlib
import gc
import inspect
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from .. import _options as options
from .._errors import UserError
from .._recording.excerpt import WHOLE, Excerpt, Window
from .._recording.reader import is_recording
from .._requests.run import DEFAULT_HISTORY
from .._text import describe_notice
from ..updates import Batch, Update
from .notes import ProgressLine, log, note

T = TypeVar("T")

_ALLOCATIONS_BETWEEN_COLLECTIONS = 1_000_000


def argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """`parse` as an argparse `type`, so that the user sees the message of its ValueError."""

    def checked(text: str) -> T:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def add_options_of(function: Callable[..., object], parser: argparse.ArgumentParser) -> None:
    """Add --json, and a flag for each option in the signature of a function of `analysis`."""
    parser.add_argument("--json", action="store_true", help="print JSON")
    parameters = inspect.signature(function).parameters.values()
    declared = (one for one in parameters if hasattr(one.annotation, "__metadata__"))
    _add_options(parser, [(one.name, one.annotation, one.default) for one in declared])


def add_window_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--since` and `--until`."""
    _add_options(parser, [("since", options.Since, None), ("until", options.Until, None)])


def add_history_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--history`, which bounds the memory of the commands that find causes."""
    _add_options(parser, [("history", options.HistoryBlocks, DEFAULT_HISTORY)])


def _add_options(parser: argparse.ArgumentParser, declared: list[tuple[str, Any, object]]) -> None:
    """`declared` has each option's keyword, type and default."""
    sections: dict[options.Section | None, Any] = {None: parser}
    for keyword, annotation, default in declared:
        option: options.Option = annotation.__metadata__[0]
        if option.section is not None and option.section not in sections:
            sections[option.section] = parser.add_argument_group(*option.section)
        how: dict[str, Any] = {"type": argument_type(option.parse), "default": default}
        how |= {"metavar": option.metavar, "choices": option.choices}
        if isinstance(default, bool):
            how = {"action": "store_false" if default else "store_true"}
        elif option.repeats:
            how |= {"action": "append", "default": []}
        flag = option.flag or f"--{keyword.replace('_', '-')}"
        sections[option.section].add_argument(flag, dest=keyword, help=option.help, **how)


def window_of(args: argparse.Namespace) -> Window:
    """The window that `--since` and `--until` give."""
    return options.as_window(args.since, args.until)


def keywords_of(args: argparse.Namespace) -> dict[str, Any]:
    """A command's arguments, for the function of `analysis` that has the command's name."""
    return {key: value for key, value in vars(args).items() if key not in ("command", "json")}


def analyse(function: Callable[..., T], args: argparse.Namespace, later: str | None = None) -> T:
    """Call a function of `analysis` with a command's arguments, and show its progress."""
    with reading("reading", later) as progress:
        return function(**keywords_of(args), progress=progress)


@contextlib.contextmanager
def reading(activity: str = "reading", later: str | None = None) -> Iterator[ProgressLine]:
    """Show the progress of a long pass over an input."""
    # Each collection walks every hash that has been kept, and reading makes next to no cycles.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # which spares the collections at exit
    with ProgressLine(activity, later) as progress:
        yield progress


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


def excerpt_of(args: argparse.Namespace, progress: Callable[[float], None]) -> Excerpt:
    """The chosen part of the recordings that stand in place of a command's sources."""
    return Excerpt(recording_paths(args), window_of(args).or_from_start(), progress, args.history)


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
