"""`vllm serve MODEL FLAGS`, after a trial start that says what the model's cache is like.

If the engine of `vllm serve` fails, the cause is hidden among tracebacks. The trial gives the cause
in one line. It runs in a fork, so that vLLM is imported only once.
"""

import logging
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from vllm.entrypoints.cli.main import main as vllm_main

from ..._errors import UserError
from ..._requests.modelled import describe_cache
from .. import launch
from .engine import describe, start_engine
from .platform import GPU_NAME


def main() -> None:
    """Serve the model in `sys.argv`, or exit with the reason why it cannot be built."""
    model, *flags = sys.argv[1:]
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
            model_type, cache = fork.submit(_try_to_start, model, flags).result()
    except UserError as error:
        sys.exit(f"vllm-kvevents sandbox: {error}")
    print(f"vllm-kvevents sandbox: {cache}.", file=sys.stderr)
    sys.argv[1:] = ["serve", model, *launch.with_tools(flags, model_type), *launch.REAL_MODEL_FLAGS]
    vllm_main()


def _try_to_start(model: str, flags: list[str]) -> tuple[str, str]:
    """The model's type, and its cache in words."""
    logging.disable(logging.WARNING)  # the server will log the same
    engine = start_engine(model, flags)
    model_type = engine.vllm_config.model_config.hf_config.model_type
    return model_type, describe_cache(describe(engine), GPU_NAME)


if __name__ == "__main__":
    main()
