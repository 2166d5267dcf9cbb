"""Show the report's figures and each stream's health, live. Ctrl-C ends it."""

import argparse
import contextlib
import time
from collections.abc import Iterator

from .._analysis.accounting import Accounts
from .._cache.position import Backlog
from .._errors import require
from .._report.summary import summarize
from .._requests.run import Needs
from .._requests.streams import RecordedRun, StreamRun
from .._subscribe.subscriber import Subscriber
from ..updates import Update
from .reading import (
    add_history_argument,
    add_window_arguments,
    excerpt_of,
    reading,
    recording_paths,
)
from .sources import add_source_arguments, as_user_error, parse_sources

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
    accounts = Accounts(by=["model"], with_prefixes=True)
    if recording_paths(args):
        with reading() as progress:
            recorded = RecordedRun(excerpt_of(args, progress), args.history)
            for step in recorded.read(Needs(spans=True)):
                accounts.add(step)
        console.print(screen.render(summarize(recorded, accounts)))
        return 0
    streams = StreamRun(args.history, keeps_departed=False)
    backlog = Backlog(time.time())
    rates = screen.Rates()
    with as_user_error():
        subscriber = Subscriber(parse_sources(args), tokens=False)
    with subscriber, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(KeyboardInterrupt))
        live = None
        if console.is_terminal and not console.is_dumb_terminal:
            live = stack.enter_context(Live(console=console, screen=True, auto_refresh=False))
        while True:
            summary = summarize(streams, accounts)
            frame = screen.render(summary, rates.update(summary, time.monotonic()))
            if live is None:
                console.print(frame, "")
            else:
                live.update(frame, refresh=True)
            for update in _updates_until_next_frame(subscriber):
                accounts.add(streams.apply(update, counts=not backlog.has(update)))
    return 0


def _updates_until_next_frame(subscriber: Subscriber) -> Iterator[Update]:
    deadline = time.monotonic() + _FRAME_SECONDS
    while (seconds_left := deadline - time.monotonic()) > 0:
        update = subscriber.receive(seconds_left)
        if update is not None:
            yield update
