"""Show the report's figures and each stream's health, live. Ctrl-C ends it."""

import argparse
import contextlib
import time

from .._analysis.accounting.accounts import Accounts
from .._extras import require
from .reading import add_history_argument, read_all, recording_path
from .sources import add_source_arguments, open_subscriber

_FRAME_SECONDS = 1.0


def configure(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser, recordings=True)
    add_history_argument(parser)


def run(args: argparse.Namespace) -> int:
    require("rich", extra="top")
    from rich.console import Console
    from rich.live import Live

    from .._report import screen

    console, accounts, rates = Console(), Accounts(args.history), screen.Rates()
    if (path := recording_path(args)) is not None:
        flaws = read_all(path, accounts.apply)
        console.print(screen.render(accounts.summary(flaws)))
        return 0
    with open_subscriber(args) as subscriber, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        live = None
        if console.is_terminal and not console.is_dumb_terminal:
            live = stack.enter_context(Live(console=console, screen=True, auto_refresh=False))
        while True:
            summary, now = accounts.summary(), time.monotonic()
            frame = screen.render(summary, rates.update(summary, now))
            if live is None:
                console.print(frame, "")
            else:
                live.update(frame, refresh=True)
            deadline = time.monotonic() + _FRAME_SECONDS
            while (left := deadline - time.monotonic()) > 0:
                if (update := subscriber.receive(left)) is not None:
                    accounts.apply(update)
    return 0
