"""Say what more memory, an offload tier, more servers or better routing would gain.

It replays recordings or request traces under other settings. The lists are crossed, and one that
is left out keeps today's value. With none, it tries the usual changes and ranks them.
"""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from .._analysis.accounting.accountant import MAX_STREAMS
from .._analysis.plan.choices import Question
from .._analysis.plan.from_recording import WorkloadBuilder
from .._analysis.plan.from_trace import workload_of_trace
from .._analysis.plan.planner import make_plan
from .._analysis.plan.setups import ROUTINGS
from .._analysis.plan.sizes import parse_bytes, parse_size
from .._analysis.plan.workload import Workload
from .._analysis.traces.trace import Trace
from .._files import replacing
from .._report import plan_page, plan_text
from .inputs import add_input_options, open_inputs
from .progress import Progress
from .reading import argument_type, check_output, print_json, title_of, whole_number

T = TypeVar("T")


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `plan`."""
    parser.add_argument(
        "inputs", metavar="INPUT", nargs="+", type=Path, help="recordings, or request traces"
    )
    group = parser.add_argument_group(
        "scenarios",
        "A SIZE is in blocks (4000), tokens (2Mtokens) or bytes (64GiB), or `unlimited`",
    )

    def add_list(flag: str, metavar: str, parse: Callable[[str], object], meaning: str) -> None:
        items = argument_type(_list_of(parse))
        group.add_argument(
            flag, metavar=f"{metavar},...", type=items, action="extend", default=[], help=meaning
        )

    add_list("--servers", "N", whole_number(1, MAX_STREAMS), "the number of engines")
    add_list("--blocks", "SIZE", parse_size, "each server's GPU cache: vLLM's num_gpu_blocks")
    add_list("--offload-blocks", "SIZE", parse_size, "each server's CPU tier, or 0 for none")
    add_list("--routing", "POLICY", _routing, ", ".join(ROUTINGS))
    group.add_argument(
        "--bytes-per-token",
        metavar="BYTES",
        type=argument_type(parse_bytes),
        help="the KV cache that one token takes, such as 128KiB, for sizes in GiB",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", metavar="OUT", type=Path, help="also write a page with curves")
    add_input_options(parser)


def run(args: argparse.Namespace) -> int:
    """Read the input once, replay it, and print the plan."""
    question = Question(args.servers, args.blocks, args.offload_blocks, args.routing)
    question.check()
    with contextlib.ExitStack() as outputs:
        html = None
        if args.html:
            check_output(args.html, args.inputs)
            html = outputs.enter_context(replacing(args.html))
        workload = _read(args)
        workload.bytes_per_token = args.bytes_per_token or workload.bytes_per_token
        with Progress("replaying") as progress:
            plan = make_plan(workload, question, all_curves=html is not None, progress=progress)
        if html:
            html.write(plan_page.render(plan, title_of(args.inputs)).encode())
    if args.json:
        print_json(plan)
    else:
        print(plan_text.render(plan, was_asked=any(question)))
    return 0


def _read(args: argparse.Namespace) -> Workload:
    with Progress("reading") as progress:
        source = open_inputs(args.inputs, args, progress)
        if isinstance(source, Trace):
            return workload_of_trace(source)
        builder = WorkloadBuilder()
        for item in source:
            # Unless the user says otherwise, what predates the start only warms the caches.
            builder.add(item._replace(counts=False) if item.predates and not args.since else item)
        workload = builder.finish(source.capacities, source.flaws)
        if not source.has_one_key:
            workload.obstacles.append("its files store their hashes under different keys")
        return workload


def _list_of(parse: Callable[[str], T]) -> Callable[[str], list[T]]:
    return lambda text: [parse(item.strip()) for item in text.strip(", ").split(",")]


def _routing(text: str) -> str:
    name = text.lower().replace("_", "-")
    if name not in ROUTINGS:
        raise ValueError(f"{text!r} is not one of {', '.join(ROUTINGS)}")
    return name
