"""Write streams to a file until Ctrl-C, for `report`, `explain` and `plan`."""

import argparse
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from .._recording.capacities import CapacityWatch
from .._recording.writer import RecordingWriter
from .._subscribe.subscriber import Subscriber
from ..updates import Update
from .notes import note
from .reading import note_if_notice
from .sources import add_source_arguments, open_subscriber

_WAIT_SECONDS = 0.1
_DRAIN_SECONDS = 1.0


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `record`."""
    add_source_arguments(parser)
    parser.add_argument(
        "-o", "--output", metavar="FILE", type=Path, required=True, help="a file that is not there"
    )
    parser.add_argument(
        "--tokens",
        action="store_true",
        help="keep token ids and extra keys: they are users' prompts and cache salts",
    )


def run(args: argparse.Namespace) -> int:
    """Record until interrupted, and then say how much was written."""
    capacities = CapacityWatch()
    with (
        open_subscriber(args, tokens=args.tokens) as subscriber,
        RecordingWriter(args.output, tokens=args.tokens) as writer,
    ):
        for update in _until_interrupted(subscriber, f"recording to {args.output}. Ctrl-C ends it"):
            if update is not None:
                writer.write(update)
                note_if_notice(update)
                capacities.note(update)
            _write_capacities(capacities, writer)
        capacities.finish(_DRAIN_SECONDS)
        _write_capacities(capacities, writer)
    note(f"wrote {writer.updates:,} updates, {writer.size:,} bytes, to {args.output}")
    return 0


def _write_capacities(capacities: CapacityWatch, writer: RecordingWriter) -> None:
    for source, rank, capacity in capacities.changes():
        writer.write_capacity(source, rank, capacity)


def _until_interrupted(subscriber: Subscriber, greeting: str) -> Iterator[Update | None]:
    """Yield updates until a signal comes, and then those that have already arrived.

    The signal is only noted, so it never cuts a record short. `greeting` is printed once it is safe
    to send one. None is yielded whenever nothing has arrived for a moment.
    """
    signals: list[int] = []
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(signum) is signal.default_int_handler:
            signal.signal(signum, lambda number, frame: signals.append(number))
    note(greeting)
    while not signals:
        yield subscriber.receive(_WAIT_SECONDS)
    deadline = time.monotonic() + _DRAIN_SECONDS
    while time.monotonic() < deadline:
        update = subscriber.receive(_WAIT_SECONDS)
        if update is None:
            return
        yield update
