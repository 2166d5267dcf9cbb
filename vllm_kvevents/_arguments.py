"""The arguments of the functions in `analysis`. A bad one raises a `UserError`."""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

from ._errors import UserError
from ._files import replacing
from ._recording.excerpt import Window
from ._recording.moments import parse_moment
from ._recording.reader import is_recording

T = TypeVar("T")
File = str | os.PathLike[str]
Inputs = File | Iterable[File]
Values = str | int | Iterable[str | int]  # one, several, or text with commas
When = str | float | None


def is_an_address(given: File) -> bool:
    """Whether this names a server, and no file."""
    return isinstance(given, str) and ":" in given and not os.path.exists(os.path.expanduser(given))


def as_paths(inputs: Inputs) -> list[Path]:
    """One or several files, of which there must be at least one."""
    files = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not files:
        raise UserError("no input was given")
    return [Path(os.path.expanduser(file)) for file in files]


def parsed(parse: Callable[[str], T], value: object) -> T:
    """A value or its text, read as on the command line."""
    try:
        return parse(str(value).strip())
    except ValueError as error:
        raise UserError(str(error)) from None


def as_list(parse: Callable[[str], T], values: Values) -> list[T]:
    """Each of the values, read as on the command line."""
    several = [values] if isinstance(values, str | int) else values
    return [parsed(parse, item) for each in several for item in str(each).strip(", ").split(",")]


def as_window(since: When, until: When) -> Window:
    """The part of a recording that these two choose."""
    return Window(
        *(None if each is None else parsed(parse_moment, each) for each in (since, until))
    )


def output_file(
    stack: contextlib.ExitStack, file: File | None, inputs: Sequence[Path], mode: int = 0o666
) -> BinaryIO | None:
    """A file that appears once `stack` ends well. It may overwrite no recording and no input."""
    if not file:
        return None
    if os.path.isfile(file) and is_recording(Path(file)):
        raise UserError(f"{file} is a recording, and would be overwritten")
    if os.path.isfile(file) and any(each.exists() and each.samefile(file) for each in inputs):
        raise UserError(f"{file} is an input, and would be overwritten")
    return stack.enter_context(replacing(Path(file), mode=mode))


def title_of(paths: Sequence[Path]) -> str:
    """What a page calls these files."""
    return ", ".join(path.name for path in paths) if len(paths) <= 3 else f"{len(paths)} files"
