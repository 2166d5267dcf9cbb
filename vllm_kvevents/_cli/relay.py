"""Republish an engine's events so that a router such as llm-d or Dynamo mirrors it exactly.

The output has only stock vLLM's keys: one store when a hash gets its first copy, and one removal
when it loses its last. Rank n adds n to each port.
"""

import argparse
import gc
import signal

from .._errors import UserError
from .._publish.feed import Outputs
from .._publish.relay import relay
from .._publish.routers import ANY_ROUTER, ROUTERS
from .._subscribe.source import check_endpoint
from .notes import log
from .sources import add_source_arguments, parse_one_source


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `relay`."""
    add_source_arguments(parser, many=False)
    group = parser.add_argument_group("output")
    group.add_argument("--publish", metavar="ENDPOINT", required=True, help="where routers listen")
    group.add_argument(
        "--router",
        type=str.lower,
        choices=sorted(ROUTERS),
        help="set the numbering and the keys that this router needs",
    )
    group.add_argument("--connect", action="store_true", help="connect, for a router that binds")
    group.add_argument("--serve-replay", metavar="ENDPOINT", help="answer replay requests here")
    group.add_argument(
        "--serve-snapshots",
        metavar="ENDPOINT",
        help="answer snapshot requests here. Adds heartbeats and a publisher id to the stream, "
        "which Dynamo, vllm-router and llm-d before 1.0 reject",
    )


def run(args: argparse.Namespace) -> int:
    """Check the endpoints, and relay until SIGINT or SIGTERM."""
    source = parse_one_source(args)
    needs = ROUTERS[args.router] if args.router else ANY_ROUTER
    if args.serve_snapshots and not needs.accepts_publisher_id:
        raise UserError(f"{args.router} rejects the publisher id that --serve-snapshots adds")
    try:
        check_endpoint(args.publish, binding=not args.connect)
        for endpoint in filter(None, (args.serve_replay, args.serve_snapshots)):
            check_endpoint(endpoint, binding=True)
    except ValueError as error:
        raise UserError(str(error)) from None
    signals: list[int] = []
    for signum in (signal.SIGINT, signal.SIGTERM):  # stop between batches, never inside one
        signal.signal(signum, lambda signum, frame: signals.append(signum))
    # Each collection walks every hash that the relay holds, and relaying makes few cycles.
    gc.set_threshold(200_000)
    outputs = Outputs(args.publish, args.connect, args.serve_replay, args.serve_snapshots, needs)
    relay(source, outputs, log, lambda: bool(signals))
    return 0
