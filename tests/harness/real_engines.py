"""Runs functions beside vLLM's engine for a real model. Imports no vLLM.

A pretend GPU changes torch and vLLM for good, and a process can hold one kind of model. So one
child imports vLLM, which takes ten seconds, and each call runs in a fork of that child.
"""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from vllm_kvevents._errors import UserError
from vllm_kvevents._sandbox import launch


def run_each(calls, gpu="H100"):
    """The result or the `UserError` of each call, which is a `functools.partial`."""
    variables = launch.environment("full", {**os.environ, "VLLM_LOGGING_LEVEL": "ERROR"}, gpu)
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(list(calls)))
        command = [sys.executable, "-m", __name__, file.name]
        subprocess.run(command, env=variables, cwd=Path(__file__).parents[2], check=True)
        return pickle.loads(Path(file.name).read_bytes())


def description(model, *flags):
    """For `run_each`: the `EngineDescription` of `vllm serve MODEL FLAGS`."""
    from vllm_kvevents._sandbox.real_model.engine import describe, start_engine

    return describe(start_engine(str(model), flags))


def _in_a_fork(call):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        try:
            return fork.submit(call).result()
        except UserError as error:
            return error


if __name__ == "__main__":
    import vllm_kvevents._sandbox.real_model.engine  # noqa: F401

    exchange = Path(sys.argv[1])
    exchange.write_bytes(pickle.dumps(list(map(_in_a_fork, pickle.loads(exchange.read_bytes())))))
