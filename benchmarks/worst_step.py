"""The longest that snapshots hold up one engine step, beside stock events.

python -m benchmarks.worst_step [--blocks N]

Run it on an otherwise idle machine: it measures wall time.
"""

import argparse
import gc
import logging
import multiprocessing
import subprocess
import sys
import tempfile
import time
from typing import Any

import numpy as np
import torch

from tests.harness.engine import Engine
from tests.harness.groups import full

BLOCK_SIZE = 16
PROMPT_TOKENS = 4096  # one prompt to a step
FILLS = 3.5  # enough turnover for a clean-up of a full pool
TORCH_CALLS = 300
VLLM_PAUSE_SECONDS = 0.05

# Takes one snapshot after another, and prints the size of each.
CLIENT = """
import os, sys, time, zmq
os.nice(19)  # a real client has cores of its own
socket = zmq.Context().socket(zmq.REQ)
socket.connect(sys.argv[1])
while True:
    time.sleep(2)
    socket.send(b"snapshot")
    print(sum(map(len, socket.recv_multipart(copy=False))), flush=True)
"""


def forward_pass(values: torch.Tensor) -> None:
    """Each torch call gives the GIL away, so a busy thread would delay every one."""
    for _ in range(TORCH_CALLS):
        values.add_(1)


def step_seconds(blocks: int, options: dict[str, Any]) -> np.ndarray:
    """The wall time of each step, while unrelated prompts fill the pool and replace it."""
    logging.disable(logging.WARNING)
    values = torch.zeros(8)
    seconds = []
    tokens = np.random.default_rng(0)
    shape = dict(budget=PROMPT_TOKENS, max_len=2 * PROMPT_TOKENS, listen=False)
    with Engine([full(BLOCK_SIZE)], blocks=blocks, **shape, **options) as engine:
        gc.collect()
        gc.freeze()  # as the engine does after start-up
        for _ in range(int(FILLS * blocks * BLOCK_SIZE / PROMPT_TOKENS)):
            engine.add(tokens.integers(150_000, size=PROMPT_TOKENS).tolist())
            started = time.perf_counter()
            engine.advance()
            forward_pass(values)
            seconds.append(time.perf_counter() - started)
    return np.array(seconds)


def in_a_fresh_process(blocks: int, **options: Any) -> np.ndarray:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(step_seconds, (blocks, options))


def report(name: str, seconds: np.ndarray, stock: np.ndarray) -> None:
    """A step's loss is its time beyond stock's at the same step, which does the same work.

    Steps in which vLLM itself pauses, to grow its tables, vary too much to compare.
    """
    median, rare, worst = 1000 * np.percentile(seconds, [50, 99.9, 100])
    loss = 1000 * (seconds - stock)[stock < VLLM_PAUSE_SECONDS].max()
    print(f"{name:<26} {median:7.1f} {rare:7.1f} {worst:7.1f} {loss:11.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    blocks = parser.parse_args().blocks
    print(f"\n{'ms a step':<26} {'median':>7} {'p99.9':>7} {'worst':>7} {'worst loss':>11}")
    stock = in_a_fresh_process(blocks, stock=True)
    report("stock", stock, stock)
    report("stock, again", in_a_fresh_process(blocks, stock=True), stock)  # the noise
    with tempfile.TemporaryDirectory() as folder:
        settings = {"snapshot_endpoint": f"ipc://{folder}/snapshots"}
        report("snapshots, no client", in_a_fresh_process(blocks, settings=settings), stock)
        command = [sys.executable, "-c", CLIENT, settings["snapshot_endpoint"]]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as client:
            try:
                report("snapshots, taken", in_a_fresh_process(blocks, settings=settings), stock)
            finally:
                client.kill()
            sizes = list(map(int, client.communicate()[0].split()))
    print(f"{(stock >= VLLM_PAUSE_SECONDS).sum()} of {len(stock):,} steps are vLLM's own pauses.")
    print(f"The client took {len(sizes)} snapshots, of up to {max(sizes) / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
