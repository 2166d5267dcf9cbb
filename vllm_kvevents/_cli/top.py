"""Show the report's figures and each stream's health, live. Ctrl-C ends it."""

import argparse
import contextlib
import time

from .._analysis.accounting.accounts import Accounts
from .._cache.position import Backlog
from .._errors import require
from .._subscribe.subscriber import Subscriber
from .reading import (
    add_history_argument,
    add_window_arguments,
    read_all,
    recording_paths,
)
from .sources import add_source_arguments, open_subscriber

_FRAME_SECONDS = 1.0


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `top`."""
    add_source_arguments(parser, files="recordings: files or folders")
    add_window_arguments(parser)
    add_history_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Draw a frame each second until interrupted, or a single frame for a recording."""
    require("rich", extra="top")
    from rich.console import Console
    from rich.live import Live

    from .._report import screen

    console = Console()
    paths = recording_paths(args)
    accounts = Accounts(args.history, keep_departed=bool(paths))
    backlog = Backlog(time.time())
    rates = screen.Rates()
    if paths:
        flaws = read_all(args, lambda item: accounts.apply(*item))
        console.print(screen.render(accounts.finish(flaws)))
        return 0
    with open_subscriber(args) as subscriber, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        live = None
        if console.is_terminal and not console.is_dumb_terminal:
            live = stack.enter_context(Live(console=console, screen=True, auto_refresh=False))
        while True:
            summary = accounts.summary()
            frame = screen.render(summary, rates.update(summary, time.monotonic()))
            if live is None:
                console.print(frame, "")
            else:
                live.update(frame, refresh=True)
            _follow_until_next_frame(subscriber, accounts, backlog)
    return 0


def _follow_until_next_frame(subscriber: Subscriber, accounts: Accounts, backlog: Backlog) -> None:
    deadline = time.monotonic() + _FRAME_SECONDS
    while (seconds_left := deadline - time.monotonic()) > 0:
        update = subscriber.receive(seconds_left)
        if update is not None:
            accounts.apply(update, counts=not backlog.has(update))
