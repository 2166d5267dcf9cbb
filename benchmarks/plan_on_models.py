"""`plan`'s predictions for real architectures, against vLLM's engine core serving the real tokens.

python -m benchmarks.plan_on_models
"""

import argparse
import random
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.accounting.one_child import plan
from tests.harness.architectures import ARCHITECTURES, model_folder
from tests.harness.real_engines import run_each

# The errors, in points of hit rate, that a prediction has to stay within.
BOUND, BOUND_FOR_ROUTING = 1.5, 3.0
SERVERS = 2
MAX_TOKENS = 16_384
# Each server's pool, which is too small for all that the chats come back to.
BLOCKS = {
    "dense": 1500,
    "gpt-oss": 1800,
    "gemma4": 7000,
    "qwen3.5": 300,
    "nemotron": 200,
    "deepseek-v3.2": 1500,
    "deepseek-v4": 4000,
}
_REPLY = list(b"no model here. ") * 20  # what the sandbox's worker says


class Change(NamedTuple):
    """Another setup than the recorded one. The sizes are in units of the recorded pool."""

    pool: float = 1
    tier: float = 0
    routing: str = "round-robin"
    flags: str = ""


CHANGES = {
    "as recorded": Change(),
    "half the memory": Change(pool=0.5),
    "twice the memory": Change(pool=2),
    "a CPU tier": Change(tier=4),
    "retention None": Change(flags="--prefix-cache-retention-interval None"),
    "routing": Change(routing="cache-aware"),
}


def traffic(seed: int, chats: int) -> list[tuple[int, list[int], int]]:
    """Chats of 1 to 7 short or long turns. A call is a step, a prompt and a reply's length."""
    pick = random.Random(seed)

    def text(least: int, most: int) -> list[int]:
        return pick.choices(range(300, 50_000), k=pick.randint(least, most))

    system_prompts = [text(500, 2500) for _ in range(3)]
    calls = []
    start = 0
    for _ in range(chats):
        start += round(pick.expovariate(1 / 25))
        step, history = start, pick.choice(system_prompts)
        longest_turn = pick.choice((100, 1600, 1600))
        for _ in range(pick.randint(1, 7)):
            prompt, outputs = history + text(20, longest_turn), pick.randint(20, 250)
            calls.append((step, prompt, outputs))
            history = prompt + _REPLY[:outputs]
            step += outputs + 30 + round(pick.expovariate(1 / 500))
    return sorted(calls)


def real_hit_rates(
    name: str, folder: Path, seed: int, chats: int, changes: list[str]
) -> dict[str, float]:
    """For `run_each`: serve each setup, and record the first into the folder."""
    from tests.accounting.fleet import Call, Settings, serve_on
    from tests.accounting.real_fleet import CoreEngine

    calls = [Call(*call) for call in traffic(seed, chats)]
    model = model_folder(name, folder)
    rates = {}
    tier_block_bytes = 0
    for label in dict.fromkeys(["as recorded", *changes]):
        change = CHANGES[label]
        blocks = round(change.pool * BLOCKS[name])
        flags = [*ARCHITECTURES[name].flags, *change.flags.split()]
        flags += ["--num-gpu-blocks-override", str(blocks), "--max-model-len", str(MAX_TOKENS)]
        if name == "deepseek-v4":  # a step of 8,192 tokens would take more than its whole pool
            flags += ["--max-num-batched-tokens", "2048"]
        if change.tier:
            flags += ["--kv-offloading-size", str(change.tier * blocks * tier_block_bytes / 2**30)]
        engines = [CoreEngine(model, flags) for _ in range(SERVERS)]
        tier_block_bytes = engines[0].description.tier_block_bytes
        run = serve_on(engines, calls, Settings(SERVERS, blocks, routing=change.routing))
        if not rates:
            run.record(folder / f"{name}-{seed}.kvev", with_capacity=False)
        rates[label] = 100 * run.hit_tokens / run.prompt_tokens
    return rates


def predicted_hit_rate(recording: Path, blocks: int, change: Change) -> float:
    (scenario,) = plan(
        recording,
        blocks=round(change.pool * blocks),
        offload_blocks=round(change.tier * blocks),
        routing="recorded" if change.routing == "round-robin" else change.routing,
        try_flags=[change.flags] if change.flags else [],
    ).scenarios
    return 100 * scenario.hit_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=list(CHANGES))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--chats", type=int, default=120)
    parser.add_argument("--keep", type=Path, help="a folder to leave the recordings in")
    args = parser.parse_args()
    # Under `python -m`, this module's functions cannot be sent to another process by their names.
    from benchmarks.plan_on_models import real_hit_rates

    print("seed model           real   plan  error  change")
    missed = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        for seed in args.seeds:
            serve = partial(real_hit_rates, folder=folder, seed=seed, chats=args.chats)
            calls = [partial(serve, name, changes=args.changes) for name in args.models]
            for name, rates in zip(args.models, run_each(calls), strict=True):
                if isinstance(rates, Exception):
                    raise rates
                for label, real in rates.items():
                    change = CHANGES[label]
                    recording = folder / f"{name}-{seed}.kvev"
                    error = predicted_hit_rate(recording, BLOCKS[name], change) - real
                    is_off = abs(error) > (BOUND_FOR_ROUTING if label == "routing" else BOUND)
                    missed += is_off
                    figures = f"{real:6.2f} {real + error:6.2f} {error:+6.2f}"
                    print(f"{seed:4} {name:13} {figures}  {label}", "MISSED" * is_off, flush=True)
    if missed:
        sys.exit(f"{missed} predictions are outside their bounds")


if __name__ == "__main__":
    main()
