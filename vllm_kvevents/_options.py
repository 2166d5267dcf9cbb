"""Each option of `check`, `report`, `explain` and `plan`, declared once.

An option is a type with an `Option` attached. A function of `analysis` names the type in its
signature, and the command of the same name derives its flag from that signature. The functions at
the end turn the options' values into what the analysis takes. A bad value raises `UserError`.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, BinaryIO, NamedTuple, TypeVar

from ._analysis.accounting import GROUPINGS
from ._analysis.questions import Limits, Question, Size
from ._analysis.replay.schedulers import SANDBOX_LAYOUTS
from ._errors import UserError
from ._files import replacing
from ._recording.excerpt import Window
from ._recording.moments import parse_duration, parse_moment
from ._recording.reader import is_recording
from ._requests.run import MAX_STREAMS
from ._requests.traces.rows import MAX_BLOCK_SIZE
from ._requests.workload import ROUTINGS, UNLIMITED
from ._sandbox.real_model.deployment import ModelOnGpu
from ._sandbox.real_model.gpus import DEFAULT_GPU, GPUS

T = TypeVar("T")
File = str | os.PathLike[str]
Inputs = File | Iterable[File]
Values = str | int | Iterable[str | int]  # one value, several, or text with commas
When = str | float | None

_NAMED_FILES = 3
_SIZE = re.compile(r"(?P<number>(?:0|[1-9][0-9_]{0,18})(?:\.[0-9]{1,9})?) ?(?P<unit>[a-z ]*)")
_COUNT_UNIT = re.compile(r"(?P<scale>[km]?) ?(?P<noun>|blocks?|t|tok|tokens?)")
_SCALES = {"": 1, "k": 10**3, "m": 10**6}
_BYTES: dict[str, int] = {
    "b": 1,
    **{f"{letter}b": 1000**power for power, letter in enumerate("kmgt", 1)},
    **{f"{letter}ib": 1024**power for power, letter in enumerate("kmgt", 1)},
    **{f"{letter}i": 1024**power for power, letter in enumerate("kmgt", 1)},
}


# Parsers. Each raises a ValueError whose message is for the user.


def parse_size(text: str) -> Size:
    """Read a size such as "4000", "2M tokens", "64GiB" or "unlimited"."""
    if text.lower() == "unlimited":
        return Size(UNLIMITED, "blocks", text)
    if size := _SIZE.fullmatch(text.lower()):
        number = float(size["number"].replace("_", ""))
        if size["unit"] in _BYTES:
            return Size(number * _BYTES[size["unit"]], "bytes", text)
        unit = _COUNT_UNIT.fullmatch(size["unit"])
        if unit and (unit["scale"] or number.is_integer()):
            amount = round(number * _SCALES[unit["scale"]])
            return Size(amount, "tokens" if unit["noun"].startswith("t") else "blocks", text)
    raise ValueError(
        f"{text!r} is not a size such as 4000 (blocks), 2Mtokens, 64GiB or unlimited. "
        "A comma separates sizes, so write 4000 and not 4,000"
    )


def parse_bytes(text: str) -> float:
    """Read a positive number of bytes, such as "131072" or "128KiB"."""
    size = _SIZE.fullmatch(text.strip().lower())
    if size and (size["unit"] or "b") in _BYTES:
        amount = float(size["number"].replace("_", "")) * _BYTES[size["unit"] or "b"]
        if amount >= 1:
            return amount
    raise ValueError(f"{text!r} is not a number of bytes such as 131072 or 128KiB")


def parse_routing(text: str) -> str:
    """Read one of `ROUTINGS`."""
    name = text.lower().replace("_", "-")
    if name not in ROUTINGS:
        raise ValueError(f"{text!r} is not one of {', '.join(ROUTINGS)}")
    return name


def parse_percent(text: str) -> float:
    """Read a number that may end in a percent sign."""
    try:
        return float(text.strip().removesuffix("%"))
    except ValueError:
        raise ValueError(f"{text!r} is not a number such as 70 or 2.5") from None


def whole_number(least: int, most: int) -> Callable[[str], int]:
    """A parser of an integer from `least` to `most`, both included."""

    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and least <= int(text) <= most):
            raise ValueError(f"{text!r} is not a number from {least} to {most}")
        return int(text)

    return parse


parse_servers = whole_number(1, MAX_STREAMS)


def checked_text(parse: Callable[[str], object]) -> Callable[[str], str]:
    """A parser that keeps the text, once `parse` has accepted the text."""

    def check(text: str) -> str:
        parse(text)
        return text

    return check


def _list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [parse(item.strip()) for item in text.strip(", ").split(",")]


# The options


class Section(NamedTuple):
    """A group of options in a command's help."""

    title: str
    description: str | None = None


class Option(NamedTuple):
    """How the command line gives one keyword of a function.

    Attributes:
        help: the option's line in the help. `%(default)s` stands for the function's default.
        metavar: what the help calls the value. A switch has none.
        parse: turns the command line's text into a value that the function takes.
        flag: the flag, if that is not the keyword with dashes.
        section: where the help lists the option.
        choices: the values that are allowed.
        repeats: the flag may be given several times, and the function takes a list.
    """

    help: str
    metavar: str | None = None
    parse: Callable[[str], object] = str
    flag: str | None = None
    section: Section | None = None
    choices: Sequence[str] | None = None
    repeats: bool = False


_WINDOW = Section(
    "part of a recording",
    "WHEN is `start`, a duration before its last event (10m), one after its start (+10m), or a "
    "time (14:30 or 2026-01-31T14:30, in UTC unless it has a zone, or Unix seconds). "
    "`--since all` also counts what the engines replayed from before the start",
)
_ROWS = Section("what a trace or a log may leave unsaid")
_MODEL = Section(
    "a log on a real model",
    "vLLM builds the model's KV cache from its config.json, with no GPU and no weights. The size "
    "of that cache is an estimate",
)
_GATE = Section("a gate, which exits with 3 if it fails")
_SCENARIOS = Section(
    "scenarios", "A SIZE is in blocks (4000), tokens (2Mtokens) or bytes (64GiB), or `unlimited`"
)


def _list_option(meaning: str, item: str, parse: Callable[[str], object]) -> Option:
    check = checked_text(_list_of(parse))
    return Option(meaning, f"{item},...", check, section=_SCENARIOS, repeats=True)


# What to read
Since = Annotated[
    When, Option("count nothing before this", "WHEN", checked_text(parse_moment), section=_WINDOW)
]
Until = Annotated[
    When, Option("read nothing after this", "WHEN", checked_text(parse_moment), section=_WINDOW)
]
Duration = Annotated[
    str | float | None,
    Option(
        "how long to watch live servers (default: until the gains have settled, 30m at most). "
        "Ctrl-C answers sooner",
        "TIME",
        checked_text(parse_duration),
        flag="--for",
    ),
]
TokenizerName = Annotated[
    File | None,
    Option(
        "a model's name or folder, or a server's URL. It renders the prompts of a log. It also "
        "lets an answer show where prompts differ, with a few words of those prompts",
        "NAME",
    ),
]
BlockSize = Annotated[
    int | None,
    Option(
        "the engine's, for a log or for pieces of any length (default: that of the server in "
        "--tokenizer, or 64 for a log and 16 for pieces). In a trace that names none, the tokens "
        "that a hash id stands for",
        "TOKENS",
        whole_number(1, MAX_BLOCK_SIZE),
        section=_ROWS,
    ),
]
Turns = Annotated[
    str | None,
    Option(
        "whether a session's later turns list only their new tokens, or the whole prompt",
        section=_ROWS,
        choices=("new", "whole"),
    ),
]
SeparateIds = Annotated[
    bool, Option("the same hash id means different blocks in different files", section=_ROWS)
]
ModelName = Annotated[
    File | None,
    Option(
        "a name on Hugging Face, or a folder with a config.json. It is also the tokenizer, unless "
        "--tokenizer is given or the log has token ids. It needs vLLM installed",
        "MODEL",
        section=_MODEL,
    ),
]
GpuName = Annotated[
    str | None,
    Option(f"(default: {DEFAULT_GPU})", parse=str.upper, section=_MODEL, choices=tuple(GPUS)),
]
ServeFlags = Annotated[
    str | None,
    Option(
        "flags of `vllm serve`, as in --serve-flags='-tp 8'. The model's own code runs only with "
        "--trust-remote-code among them",
        "'FLAGS'",
        section=_MODEL,
    ),
]
HistoryBlocks = Annotated[
    int,
    Option(
        "how many evictions to remember (default: %(default)s)",
        "BLOCKS",
        whole_number(2, 1_000_000_000),
    ),
]

# What to write
Html = Annotated[File | None, Option("also write a page, with charts", "OUT", Path)]
Parquet = Annotated[File | None, Option("also write a flat table", "OUT", Path)]

# check and report
Baseline = Annotated[Inputs | None, Option("an earlier input to compare with", "BEFORE", Path)]
MinHitRate = Annotated[float | None, Option("such as 70", "PERCENT", parse_percent, section=_GATE)]
MaxDrop = Annotated[
    float | None,
    Option("how far below that of --baseline it may be", "POINTS", parse_percent, section=_GATE),
]
By = Annotated[
    str | None, Option("add the requests up by this", parse=str.lower, choices=GROUPINGS)
]
WithDiagnosis = Annotated[
    bool,
    Option(
        "skip the search for where prompts break, which takes time and memory",
        flag="--no-diagnosis",
    ),
]

# explain
TopK = Annotated[
    int, Option("earlier requests to list (default: %(default)s)", "N", whole_number(0, 1_000_000))
]
Neighbours = Annotated[
    int,
    Option(
        "neighbours to list on each side, in a trace (default: %(default)s)",
        "N",
        whole_number(0, 1_000_000),
    ),
]

# plan
Servers = Annotated[Values, _list_option("the number of engines", "N", parse_servers)]
Blocks = Annotated[
    Values, _list_option("each server's GPU cache: vLLM's num_gpu_blocks", "SIZE", parse_size)
]
OffloadBlocks = Annotated[
    Values, _list_option("each server's CPU tier, or 0 for none", "SIZE", parse_size)
]
Routing = Annotated[Values, _list_option(", ".join(ROUTINGS), "POLICY", parse_routing)]
TryFlags = Annotated[
    str | Iterable[str],
    Option(
        "flags of `vllm serve` for one more scenario, as in "
        "--try='--prefix-cache-retention-interval 1024'. It needs vLLM installed",
        "'FLAGS'",
        flag="--try",
        section=_SCENARIOS,
        repeats=True,
    ),
]
LayoutName = Annotated[
    str | None,
    Option(
        "for a trace, the kind of model, as in `sandbox`. Any but full needs vLLM installed",
        section=_SCENARIOS,
        choices=tuple(SANDBOX_LAYOUTS),
    ),
]
BytesPerToken = Annotated[
    str | int | None,
    Option(
        "the KV cache that one token takes, such as 128KiB, for sizes in GiB",
        "BYTES",
        checked_text(parse_bytes),
        section=_SCENARIOS,
    ),
]


# From the options' values to what the analysis takes


def parsed(parse: Callable[[str], T], value: object) -> T:
    """A value or its text, read as on the command line."""
    try:
        return parse(str(value).strip())
    except ValueError as error:
        raise UserError(str(error)) from None


def check_choice(value: str | None, choices: Iterable[str]) -> None:
    """Raise a `UserError` unless the value is None or one of the choices."""
    if value is not None and value not in choices:
        raise UserError(f"{value!r} is not one of {', '.join(choices)}")


def as_paths(inputs: Inputs) -> list[Path]:
    """One or several files, of which there must be at least one."""
    files = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    if not files:
        raise UserError("no input was given")
    return [Path(os.path.expanduser(file)) for file in files]


def is_an_address(given: File) -> bool:
    """Whether the text names a server, and no file."""
    return isinstance(given, str) and ":" in given and not os.path.exists(os.path.expanduser(given))


def as_window(since: When, until: When) -> Window:
    """The part of a recording that the two moments choose."""
    return Window(
        *(None if when is None else parsed(parse_moment, when) for when in (since, until))
    )


def as_seconds(duration: str | float) -> float:
    """The length of a watch. A number is in seconds."""
    text = f"{duration}s" if isinstance(duration, int | float) else duration
    return parsed(parse_duration, text)


def as_deployment(model: File | None, gpu: str | None, flags: str | None) -> ModelOnGpu | None:
    """What serves a log. None stands for an unlimited cache."""
    if not model:
        if gpu or flags:
            raise UserError("--gpu and --serve-flags need --model")
        return None
    gpu = (gpu or DEFAULT_GPU).upper()
    check_choice(gpu, GPUS)
    return ModelOnGpu(os.fspath(model), gpu, flags or "")


def as_limits(min_hit_rate: float | None, max_drop: float | None, *, has_baseline: bool) -> Limits:
    """The limits of a gate."""
    if has_baseline != (max_drop is not None):
        raise UserError("give --baseline and --max-drop together")
    for flag, value in (("--min-hit-rate", min_hit_rate), ("--max-drop", max_drop)):
        if value is not None and not 0 <= value <= 100:
            raise UserError(f"{flag} is in percent, from 0 to 100, and not {value:g}")
    return Limits(min_hit_rate, max_drop)


def as_question(
    servers: Values,
    blocks: Values,
    offload_blocks: Values,
    routing: Values,
    flags: str | Iterable[str],
) -> Question:
    """The setups that a plan is asked for."""
    question = Question(
        _as_list(parse_servers, servers),
        _as_list(parse_size, blocks),
        _as_list(parse_size, offload_blocks),
        _as_list(parse_routing, routing),
        [flags] if isinstance(flags, str) else list(flags),
    )
    question.check()
    return question


def _as_list(parse: Callable[[str], T], values: Values) -> list[T]:
    several = [values] if isinstance(values, str | int) else values
    return [item for value in several for item in parsed(_list_of(parse), value)]


def output_file(
    stack: contextlib.ExitStack, file: File | None, inputs: Sequence[Path], mode: int = 0o666
) -> BinaryIO | None:
    """A file that appears once `stack` ends well. It may overwrite no recording and no input."""
    if not file:
        return None
    if os.path.isfile(file) and is_recording(Path(file)):
        raise UserError(f"{file} is a recording, and would be overwritten")
    if os.path.isfile(file) and any(path.exists() and path.samefile(file) for path in inputs):
        raise UserError(f"{file} is an input, and would be overwritten")
    return stack.enter_context(replacing(Path(file), mode=mode))


def title_of(paths: Sequence[Path]) -> str:
    """What a page calls these files."""
    if len(paths) > _NAMED_FILES:
        return f"{len(paths)} files"
    return ", ".join(path.name for path in paths)
