"""Run the real `vllm serve` with no GPU and no weights.

Only the forward pass is replaced. The model is called "sandbox", and every flag that is not
listed here goes to `vllm serve`.
"""

import argparse
import os

from .._sandbox import launch


def configure(parser: argparse.ArgumentParser) -> None:
    """Add `--layout`. `main` collects all other flags in `args.serve_flags`."""
    parser.usage = f"%(prog)s [--layout {{{','.join(launch.LAYOUTS)}}}] [vllm serve flags]"
    parser.add_argument(
        "--layout",
        choices=launch.LAYOUTS,
        default="full",
        help="full attention alone (the default), or with a sliding-window or a Mamba group. "
        "sliding-first puts the window before full attention, as gpt-oss does",
    )


def run(args: argparse.Namespace) -> int:
    """Replace this process with `vllm serve`, so that signals reach vLLM directly."""
    launch.check_vllm()
    command = launch.command(args.serve_flags)
    os.execve(command[0], command, launch.environment(args.layout))
