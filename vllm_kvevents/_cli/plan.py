"""Say what an engine flag, better routing, more memory, a tier or more servers would gain.

It replays recordings or request traces under other settings. The lists are crossed, and one that
is left out keeps today's value. With none, it tries the usual changes and ranks them.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

from .. import analysis
from .._analysis.plan.choices import parse_bytes, parse_routing, parse_servers, parse_size
from .._analysis.plan.engines import SANDBOX_LAYOUTS
from .._analysis.plan.setups import ROUTINGS
from .._report import plan_text
from .reading import (
    add_tokenizer_argument,
    add_trace_arguments,
    add_window_arguments,
    analyse,
    checked_text,
    print_json,
)


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `plan`."""
    parser.add_argument(
        "inputs",
        metavar="INPUT",
        nargs="+",
        type=Path,
        help="recordings, request traces or logs of requests",
    )
    group = parser.add_argument_group(
        "scenarios",
        "A SIZE is in blocks (4000), tokens (2Mtokens) or bytes (64GiB), or `unlimited`",
    )

    def add_list(flag: str, metavar: str, parse: Callable[[str], object], meaning: str) -> None:
        items = checked_text(
            lambda text: [parse(each.strip()) for each in text.strip(", ").split(",")]
        )
        group.add_argument(
            flag, metavar=f"{metavar},...", type=items, action="append", default=[], help=meaning
        )

    add_list("--servers", "N", parse_servers, "the number of engines")
    add_list("--blocks", "SIZE", parse_size, "each server's GPU cache: vLLM's num_gpu_blocks")
    add_list("--offload-blocks", "SIZE", parse_size, "each server's CPU tier, or 0 for none")
    add_list("--routing", "POLICY", parse_routing, ", ".join(ROUTINGS))
    group.add_argument(
        "--try",
        dest="try_flags",
        metavar="'FLAGS'",
        action="append",
        default=[],
        help="flags of `vllm serve` for one more scenario, as in "
        "--try='--prefix-cache-retention-interval 1024'. It needs vLLM installed",
    )
    group.add_argument(
        "--layout",
        choices=SANDBOX_LAYOUTS,
        help="for a trace, the kind of model, as in `sandbox`. Any but full needs vLLM installed",
    )
    group.add_argument(
        "--bytes-per-token",
        metavar="BYTES",
        type=checked_text(parse_bytes),
        help="the KV cache that one token takes, such as 128KiB, for sizes in GiB",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="OUT", type=Path, help="also write a page with curves")
    add_window_arguments(parser)
    add_trace_arguments(parser)
    add_tokenizer_argument(parser)


def run(args: argparse.Namespace) -> int:
    """Read the input once, replay it, and print the plan."""
    plan = analyse(analysis.plan, args, later="replaying")
    if args.json:
        print_json(plan)
    else:
        lists = (args.servers, args.blocks, args.offload_blocks, args.routing, args.try_flags)
        print(plan_text.render(plan, was_asked=any(lists)))
    return 0
