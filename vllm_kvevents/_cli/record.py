"""Write streams to a file until Ctrl-C, for `report` and `explain`."""

import argparse
import contextlib
from pathlib import Path

from .._recording.writer import RecordingWriter
from .reading import note, note_if_notice
from .sources import add_source_arguments, open_subscriber


def configure(parser: argparse.ArgumentParser) -> None:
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
    with (
        open_subscriber(args, tokens=args.tokens) as subscriber,
        RecordingWriter(args.output, tokens=args.tokens) as writer,
        contextlib.suppress(KeyboardInterrupt),  # the usual way to finish
    ):
        note(f"recording to {args.output}. Ctrl-C ends it")
        for update in subscriber:
            writer.write(update)
            note_if_notice(update)
    note(f"wrote {writer.updates:,} updates, {writer.size:,} bytes, to {args.output}")
    return 0
