"""The SOURCE arguments that several commands share."""

import argparse
import contextlib
from collections.abc import Iterator

from .._errors import UserError
from .._subscribe.addresses import DNS, FILE, split_addresses
from .._subscribe.http_client import TOKEN_VARIABLE, authorization
from .._subscribe.source import Source, is_list, is_url

SOURCE_OPTIONS = ("replay", "snapshot", "topic", "bind", "bearer_token_file")


def add_source_arguments(
    parser: argparse.ArgumentParser, *, many: bool = True, files: str = ""
) -> None:
    """Add SOURCE and the options that go with it.

    Args:
        parser: The command's parser.
        many: Whether the command takes more than one source.
        files: The kinds of file that may stand in for the sources. This only changes the help.
    """
    source_help = "a server's URL or HOST:PORT, whose ranks are discovered, or a ZMQ endpoint"
    if many:
        source_help += f". {DNS}NAME:PORT and {FILE}PATH follow a changing fleet"
    if files:
        source_help += f". Or {files}"
    parser.add_argument("sources", metavar="SOURCE", nargs="+" if many else 1, help=source_help)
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
    group.add_argument(
        "--bearer-token-file",
        metavar="PATH",
        help=f"holds the token for servers behind a gateway. Or set {TOKEN_VARIABLE}",
    )


def parse_sources(args: argparse.Namespace) -> list[Source]:
    """One `Source` for each SOURCE. The nth `--replay` or `--snapshot` goes with the nth SOURCE."""
    addresses = [address for text in args.sources for address in split_addresses(text)]
    count = len(addresses)
    if count == 0:
        raise UserError("give one or more sources")
    for name in ("replay", "snapshot"):
        if len(getattr(args, name)) not in (0, count):
            raise UserError(f"give --{name} once for each of the {count} sources, in their order")
    try:
        sources = [
            Source(
                address,
                replay=args.replay[index] if args.replay else None,
                snapshot=args.snapshot[index] if args.snapshot else None,
                topic=args.topic,
                bind=args.bind,
                bearer_token_file=args.bearer_token_file,
            )
            for index, address in enumerate(addresses)
        ]
        for source in sources:
            if is_url(source.address) or is_list(source.address):
                authorization(source)  # refuse a bad token now
    except ValueError as error:
        raise UserError(str(error)) from None
    return sources


def parse_one_source(args: argparse.Namespace) -> Source:
    """The SOURCE of a command that follows a single server."""
    first, *others = parse_sources(args)
    if others or is_list(first.address):
        raise UserError(f"{args.command} follows one server: run one beside each")
    return first


@contextlib.contextmanager
def as_user_error() -> Iterator[None]:
    """Turn what a new subscriber raises into an error for the user."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(str(error)) from None
