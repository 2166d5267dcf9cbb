"""Serve the report's figures and each stream's health as Prometheus metrics."""

import argparse
import contextlib
import threading
import time

from .._analysis.accounting.accountant import Accountant
from .._cache.position import Backlog
from .._errors import require
from .._subscribe.source import distinct_addresses
from .notes import log, note
from .reading import (
    add_history_argument,
    add_window_arguments,
    log_if_notice,
    read_all,
    recording_paths,
    whole_number,
)
from .sources import add_source_arguments, open_subscriber, parse_sources

_WAIT_SECONDS = 1.0


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `export`."""
    add_source_arguments(parser, files="recordings: files or folders")
    parser.add_argument("--host", default="127.0.0.1", help="to listen on (default: %(default)s)")
    parser.add_argument(
        "--port",
        type=whole_number(0, 65535),
        default=9557,
        help="to listen on, or 0 for a free one (default: %(default)s)",
    )
    add_window_arguments(parser)
    add_history_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Serve metrics until interrupted. A recording is read to its end first."""
    require("prometheus_client", extra="export")
    from .._report.metrics import Exporter

    paths = recording_paths(args)
    sources = () if paths else distinct_addresses(parse_sources(args))
    accountant = Accountant(args.history, keep_departed=False)
    exporter = Exporter(accountant, sources)

    def serve() -> None:
        host = f"[{args.host}]" if ":" in args.host else args.host
        port = exporter.serve(args.host, args.port)
        log(f"serving http://{host}:{port}/metrics")

    if paths:
        flaws = read_all(args, lambda item: exporter.apply(item.update, item.counts))
        accountant.finish()
        for flaw in flaws:
            note(flaw)
        with contextlib.suppress(KeyboardInterrupt):
            serve()
            threading.Event().wait()
        return 0
    with open_subscriber(args) as subscriber, contextlib.suppress(KeyboardInterrupt):
        backlog = Backlog(time.time())
        serve()
        while True:
            exporter.note_progress()
            update = subscriber.receive(_WAIT_SECONDS)
            if update is not None:
                exporter.apply(update, counts=not backlog.has(update))
                log_if_notice(update)
    return 0
