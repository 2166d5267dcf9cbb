"""`plan`'s predictions against vLLM's real scheduler, serving the real tokens again.

python -m benchmarks.plan_accuracy
"""

import argparse
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tests.accounting.fleet import Call, Settings, chats, questions, serve
from tests.accounting.one_child import plan

# The errors, in points of hit rate, that a prediction has to stay within.
SIZE, TIER, MOVED = 1.0, 1.5, 3.0
GUESSED = 2.0  # whether two prompts are alike inside a block


class Case(NamedTuple):
    """Traffic, the settings that it is recorded under, and changes to those with their bounds."""

    name: str
    traffic: Callable[[int], list[Call]]
    recorded: Settings
    changes: list[tuple[dict[str, Any], float]]


def _chats(seed: int) -> list[Call]:
    return chats(seed, 300)


def _mixed(seed: int) -> list[Call]:
    calls = chats(seed, 200, steps_between=18) + questions(seed, 300)
    return sorted(calls, key=lambda call: call.step)


def _queue(seed: int) -> list[Call]:
    return questions(seed, 600, steps_between=9)


def _hardware(blocks: int) -> list[tuple[dict[str, Any], float]]:
    return [
        ({}, SIZE),
        (dict(blocks=2 * blocks), SIZE),
        (dict(offload_blocks=4 * blocks), TIER),
        (dict(routing="cache-aware"), MOVED),
    ]


CASES = [
    Case(
        "full",
        _chats,
        Settings(2, 1500),
        [
            *_hardware(1500),
            (dict(blocks=750), SIZE),
            (dict(blocks=400), MOVED),
            (dict(servers=4), MOVED),
            (dict(servers=4, routing="cache-aware"), MOVED),
        ],
    ),
    Case(
        "tier",
        _chats,
        Settings(2, 1000, 1500, tier_options=(("store_threshold", 2),)),
        [
            ({}, TIER),
            (dict(offload_blocks=6000), TIER),
            (dict(tier_options=(("offload_prompt_only", False),)), TIER),
            (dict(tier_options=(("eviction_policy", "arc"),)), TIER),
        ],
    ),
    Case(
        "queue",
        _queue,
        Settings(1, 500, seqs=4),
        [({}, SIZE), (dict(admission_window=32), MOVED), (dict(seqs=8), MOVED)],
    ),
    *(
        Case(
            model,
            _mixed,
            Settings(2, blocks, model=model),
            [*_hardware(blocks), *((dict(retention=each), SIZE) for each in intervals)],
        )
        for model, blocks, intervals in (
            ("gpt-oss", 2500, (256, None)),
            ("gemma", 9000, (512, None)),
            ("mamba", 900, (None,)),
            ("chunked", 2500, ()),
            ("speculative", 2500, (256,)),
        )
    ),
    Case(
        "mamba, match unit",
        _mixed,
        Settings(2, 250, model="mamba, match unit"),
        [(change, max(bound, GUESSED)) for change, bound in _hardware(250)],
    ),
]


def rows(case: Case, seed: int, folder: Path) -> Iterator[tuple[str, float, float]]:
    """Each change as a line, with its error and its bound."""
    calls = case.traffic(seed)
    recorded = serve(calls, case.recorded)
    path = recorded.record(folder / f"{case.name}-{seed}")
    for change, bound in case.changes:
        settings = case.recorded._replace(**change)
        run = serve(calls, settings) if change else recorded
        (scenario,) = plan(path, **settings.question(case.recorded)).scenarios
        real = 100 * run.hit_tokens / run.prompt_tokens
        error = 100 * scenario.hit_rate - real
        figures = f"{real:6.2f} {real + error:6.2f} {error:+6.2f} {scenario.replayed_on:>6}"
        load = f"{run.most_running:7} {run.preemptions:9}"
        yield f"{seed:4} {case.name:17} {figures} {load}  {change}", error, bound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[case.name for case in CASES])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print("seed case                real   plan  error     on running preempted  change")
    missed = 0
    with tempfile.TemporaryDirectory() as folder:
        for case in (case for case in CASES if case.name in (args.cases or [case.name])):
            for seed in args.seeds:
                for line, error, bound in rows(case, seed, Path(folder)):
                    missed += abs(error) > bound
                    print(line, "MISSED" * (abs(error) > bound), flush=True)
    if missed:
        sys.exit(f"{missed} predictions are outside their bounds")


if __name__ == "__main__":
    main()
