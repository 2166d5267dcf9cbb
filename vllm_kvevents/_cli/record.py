"""Write streams to a file or a folder until Ctrl-C, for `report`, `explain` and `plan`."""

import argparse
import contextlib
import os
import signal
from pathlib import Path

from .._errors import UserError
from .._options import parse_bytes
from .._recording.capacities import CapacityWatch
from .._recording.folder import FolderLimits, FolderWriter
from .._recording.keys import KEY_VARIABLE, find_key
from .._recording.moments import parse_duration
from .._recording.renaming import EarlierNames
from .._recording.writer import RecordingWriter
from .._subscribe.subscriber import (
    DRAIN_SECONDS,
    RecordersSubscriber,
    noting_signals,
    until_interrupted,
)
from ..updates import Update
from .notes import log
from .reading import argument_type, log_if_notice
from .sources import add_source_arguments, as_user_error, parse_sources

_LEAST_SECONDS = 0.1
_LEAST_BYTES = 1000


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `record`."""
    add_source_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        metavar="PATH",
        required=True,
        help="a file that is not there, or a FOLDER/",
    )
    parser.add_argument(
        "--for",
        dest="duration",
        metavar="TIME",
        type=argument_type(_duration),
        help="stop after this long, such as 10m (default: at Ctrl-C)",
    )
    parser.add_argument(
        "--tokens",
        action="store_true",
        help="keep token ids and extra keys: they are users' prompts and cache salts",
    )
    parser.add_argument(
        "--key-file",
        metavar="PATH",
        type=Path,
        help=f"holds the key that hides the hashes (default: ${KEY_VARIABLE}, or else one that "
        "is made for you in ~/.config/vllm-kvevents)",
    )
    group = parser.add_argument_group(
        "in a folder",
        "It goes on from the files that are there, and SIGHUP starts a new one. Any of these "
        "options makes PATH a folder",
    )
    for flag, metavar, parse, meaning in (
        ("--rotate-every", "TIME", _duration, "start a new file this often (default: 15m)"),
        ("--rotate-size", "SIZE", _size, "or after this much (default: 256MiB)"),
        ("--keep-for", "TIME", _duration, "delete its own files at this age, such as 7d"),
        ("--keep-size", "SIZE", _size, "or once they take more than this, such as 100GiB"),
    ):
        group.add_argument(flag, metavar=metavar, type=argument_type(parse), help=meaning)


def run(args: argparse.Namespace) -> int:
    """Record until interrupted, and then say how much was written."""
    sources = parse_sources(args)
    path = Path(args.output)
    limits = FolderLimits(args.rotate_every, args.rotate_size, args.keep_for, args.keep_size)
    is_folder = any(limits) or args.output.endswith("/") or os.path.isdir(path)
    if args.tokens and args.key_file:
        raise UserError("--key-file is for a recording without --tokens")
    key = None if args.tokens else find_key(args.key_file, path if is_folder else None, log)
    with contextlib.ExitStack() as stack:
        folder = None
        hangups: list[int] = []
        if is_folder:
            signal.signal(signal.SIGHUP, lambda number, frame: hangups.append(number))
            folder = FolderWriter(path, limits, tokens=args.tokens, key=key, log=log)
            stack.enter_context(folder)
        positions = folder.positions if folder else {}
        with as_user_error():
            subscriber = RecordersSubscriber(sources, positions, tokens=args.tokens)
        stack.enter_context(subscriber)
        writer = folder or stack.enter_context(RecordingWriter(path, tokens=args.tokens, key=key))
        names = EarlierNames(positions)
        capacities = CapacityWatch(subscriber.metrics_of)
        signals = stack.enter_context(noting_signals())
        log(f"recording to {path}. Ctrl-C ends it")
        for update in until_interrupted(subscriber, args.duration, signals):
            if folder and hangups:
                hangups.clear()
                folder.rotate()
            if update is not None:
                capacities.note(update)
                _write(names.take(update), writer)
            elif folder:
                folder.tick()
            _write_capacities(capacities, names, writer)
        _write(names.release(), writer)
        capacities.finish(DRAIN_SECONDS)
        _write_capacities(capacities, names, writer)
    log(f"wrote {writer.updates:,} updates, {writer.size:,} bytes, to {path}")
    return 0


def _duration(text: str) -> float:
    seconds = parse_duration(text)
    if seconds < _LEAST_SECONDS:
        raise ValueError(f"{text!r} is less than {_LEAST_SECONDS} s")
    return seconds


def _size(text: str) -> float:
    size = parse_bytes(text)
    if size < _LEAST_BYTES:  # a forgotten unit would delete every file
        raise ValueError(f"{text!r} is less than {_LEAST_BYTES:,} bytes. Add a unit, as in 100GiB")
    return size


def _write(updates: list[Update], writer: RecordingWriter | FolderWriter) -> None:
    for update in updates:
        writer.write(update)
        log_if_notice(update)


def _write_capacities(
    capacities: CapacityWatch, names: EarlierNames, writer: RecordingWriter | FolderWriter
) -> None:
    if names.is_settled:
        for source, rank, capacity in capacities.changes():
            writer.write_capacity(names.source_for(source, rank), rank, capacity)
