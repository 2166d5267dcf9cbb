"""The SOURCE arguments that several commands share."""

import argparse

from .._errors import UserError
from .._subscribe.source import Source
from .._subscribe.subscriber import Subscriber


def add_source_arguments(
    parser: argparse.ArgumentParser, *, many: bool = True, recordings: bool = False
) -> None:
    """Add SOURCE and the options that go with it.

    Args:
        parser: The command's parser.
        many: Whether the command takes more than one source.
        recordings: Whether a recording may stand in for the sources. This only changes the help.
    """
    parser.add_argument(
        "sources",
        metavar="SOURCE",
        nargs="+" if many else 1,
        help="a server's URL, whose ranks are discovered, or a ZMQ endpoint"
        + (". Or one recording" if recordings else ""),
    )
    group = parser.add_argument_group("source options")
    for name in ("replay", "snapshot"):
        group.add_argument(
            f"--{name}",
            metavar="ENDPOINT",
            action="append",
            default=[],
            help=f"the source's {name} endpoint" + (", once for each SOURCE" if many else ""),
        )
    group.add_argument("--topic", default="", help="take only topics that start with this")
    group.add_argument(
        "--bind", action="store_true", help="bind the endpoint, for an engine that connects"
    )


def parse_sources(args: argparse.Namespace) -> list[Source]:
    """One `Source` for each SOURCE. The nth `--replay` or `--snapshot` belongs to the nth."""
    count = len(args.sources)
    for name in ("replay", "snapshot"):
        if len(getattr(args, name)) not in (0, count):
            raise UserError(f"give --{name} once for each of the {count} sources, in their order")
    try:
        return [
            Source(
                address,
                replay=args.replay[index] if args.replay else None,
                snapshot=args.snapshot[index] if args.snapshot else None,
                topic=args.topic,
                bind=args.bind,
            )
            for index, address in enumerate(args.sources)
        ]
    except ValueError as error:
        raise UserError(str(error)) from None


def open_subscriber(args: argparse.Namespace, *, tokens: bool = False) -> Subscriber:
    """Subscribe to the sources in `args`. Stores keep their token ids only with `tokens`."""
    try:
        return Subscriber(parse_sources(args), tokens=tokens)
    except (OSError, ValueError) as error:
        raise UserError(str(error)) from None
