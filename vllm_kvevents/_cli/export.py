"""Serve the report's figures and each stream's health as Prometheus metrics."""

import argparse
import contextlib
import threading
import time

from .._cache.position import Backlog
from .._errors import require
from .._options import whole_number
from .._requests.streams import RecordedRun, StreamRun
from .._subscribe.source import distinct_addresses
from .._subscribe.subscriber import ExportersSubscriber
from .notes import log, note
from .reading import (
    add_history_argument,
    add_window_arguments,
    argument_type,
    excerpt_of,
    log_if_notice,
    reading,
    recording_paths,
)
from .sources import add_source_arguments, as_user_error, parse_sources

_WAIT_SECONDS = 1.0


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `export`."""
    add_source_arguments(parser, files="recordings: files or folders")
    parser.add_argument("--host", default="127.0.0.1", help="to listen on (default: %(default)s)")
    parser.add_argument(
        "--port",
        type=argument_type(whole_number(0, 65535)),
        default=9557,
        help="to listen on, or 0 for a free one (default: %(default)s)",
    )
    add_window_arguments(parser)
    add_history_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Serve metrics until interrupted. A recording is read to its end first."""
    require("prometheus_client", extra="export")
    from .._report.metrics import Exporter

    def serve(exporter: Exporter) -> None:
        host = f"[{args.host}]" if ":" in args.host else args.host
        port = exporter.serve(args.host, args.port)
        log(f"serving http://{host}:{port}/metrics")

    if recording_paths(args):
        with reading() as progress:
            recorded = RecordedRun(excerpt_of(args, progress), args.history, keeps_departed=False)
            exporter = Exporter(recorded)
            exporter.read_all()
        for flaw in recorded.flaws:
            note(flaw)
        with contextlib.suppress(KeyboardInterrupt):
            serve(exporter)
            threading.Event().wait()
        return 0
    sources = parse_sources(args)
    live = StreamRun(args.history, keeps_departed=False)
    live.has_tokens = True
    exporter = Exporter(live, distinct_addresses(sources))
    with as_user_error():
        subscriber = ExportersSubscriber(sources)
    with subscriber, contextlib.suppress(KeyboardInterrupt):
        backlog = Backlog(time.time())
        serve(exporter)
        while True:
            exporter.note_progress()
            update = subscriber.receive(_WAIT_SECONDS)
            if update is not None:
                exporter.apply(update, counts=not backlog.has(update))
                log_if_notice(update)
    return 0
