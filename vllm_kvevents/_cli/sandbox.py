"""Run the real `vllm serve` with no GPU and no weights.

Only the forward pass is replaced. With MODEL, a name on Hugging Face or a folder with a
config.json, the server has that model's KV cache, tokenizer and chat template. Without MODEL, it
has a tiny model that is called "sandbox". Every flag that is not listed here goes to `vllm serve`.
"""

import argparse
import os

from .._errors import UserError
from .._sandbox import launch
from .._sandbox.real_model.gpus import DEFAULT_GPU, GPUS
from .notes import note


def configure(parser: argparse.ArgumentParser) -> None:
    """Add the sandbox's own flags. `main` collects all other words in `args.serve_flags`."""
    parser.usage = "%(prog)s [MODEL [--gpu NAME] | --layout LAYOUT] [vllm serve flags]"
    parser.add_argument(
        "--gpu",
        type=str.upper,
        choices=GPUS,
        help=f"the GPU that MODEL is built for (default: {DEFAULT_GPU})",
    )
    parser.add_argument(
        "--layout",
        choices=launch.LAYOUTS,
        default="full",
        help="full attention alone (the default), or with a sliding-window or a Mamba group. "
        "sliding-first puts the window before full attention, as gpt-oss does",
    )


def run(args: argparse.Namespace) -> int:
    """Replace this process with `vllm serve`, so that signals reach vLLM directly."""
    flags = list(args.serve_flags)
    # As in `vllm serve`, the model comes first. A later word may be a flag's value.
    model = flags.pop(0) if flags and not flags[0].startswith("-") else None
    gpu = None
    if model is None:
        if args.gpu:
            raise UserError("--gpu needs a MODEL, which comes before the flags of `vllm serve`")
        launch.check_vllm()
    else:
        if args.layout != "full":
            raise UserError("--layout is for the sandbox's own model. A MODEL has its own layout")
        launch.check_real_model(model)
        gpu = args.gpu or DEFAULT_GPU
    command = launch.command(flags, model)
    if model and str(launch.MODEL_DIR) in command:
        note(f"{model} has no tokenizer, so each byte of text is a token")
    os.execve(command[0], command, launch.environment(args.layout, gpu=gpu))
