"""What `check` says that a fix gains, against serving the fixed prompts on vLLM's scheduler.

python -m benchmarks.check_accuracy [--trace dynamo_agent.jsonl.gz]
"""

import argparse
import logging
import tempfile
from itertools import combinations
from pathlib import Path
from statistics import median

from tests.accounting import fixes, one_child
from vllm_kvevents import analysis

BOUND = 2.0  # points
CACHES = (("full", 400), ("full", 3000), ("window", 800), ("mamba", 150))
_CLEAR_DIFFERENCE = 500  # computed tokens


def compare_fixes(folder: Path) -> int:
    """Returns how many are outside the bound."""
    print(f"{'fault':22} {'model':7} blocks  today  gain: real  check  error  report")
    missed = 0
    for fault in fixes.FAULTS:
        for model, blocks in CACHES:
            path = folder / f"{fault} {model} {blocks}"
            tokens, computed = fixes.serve(fault, model, blocks, faulty=True, path=path)
            real = 100 * (computed - fixes.serve(fault, model, blocks, faulty=False)[1]) / tokens
            with one_child.using():
                actions = analysis.check(path).actions
            breaks = analysis.report(path).diagnosis.breaks
            costliest = next(each for each in breaks if each.kind != "not_retained")
            action = next((each for each in actions if costliest in each.breaks), None)
            is_alone = action is not None and not action.with_setup
            said = 100 * action.saved_tokens / tokens if is_alone else 0
            lost = sum(each.lost_tokens for each in breaks)
            error = said - max(0, real)
            missed += abs(error) > BOUND
            print(
                f"{fault:22} {model:7} {blocks:6} {100 - 100 * computed / tokens:6.1f}",
                f"{real:11.1f} {said:6.1f} {error:+6.1f} {100 * lost / tokens:7.1f}",
                "MISSED" * (abs(error) > BOUND),
                flush=True,
            )
    return missed


def fit(timings: list[tuple[int, float]]) -> tuple[float, float]:
    """A line through computed tokens and prefill seconds, by medians, which ignore a stall."""
    slope = median(
        (more[1] - few[1]) / (more[0] - few[0])
        for few, more in combinations(sorted(timings), 2)
        if more[0] > few[0]
    )
    return median(seconds - slope * tokens for tokens, seconds in timings), slope


def compare_times(trace: Path) -> None:
    """Fit the line without a request or a pair of them, and predict those."""
    timings = [
        (each.prompt_tokens - each.measured_hit_tokens, each.first_token_at - each.admitted_at)
        for each in analysis.requests(trace)
    ]
    own, savings = [], []
    for index, (tokens, seconds) in enumerate(timings):
        fixed, slope = fit(timings[:index] + timings[index + 1 :])
        own.append(abs(fixed + slope * tokens - seconds) / seconds)
    for few, many in combinations(sorted(timings), 2):
        if many[0] - few[0] >= _CLEAR_DIFFERENCE:
            _, slope = fit([each for each in timings if each not in (few, many)])
            saved = many[1] - few[1]
            savings.append(abs(slope * (many[0] - few[0]) - saved) / abs(saved))
    for name, errors in (("a request's prefill time", own), ("the time between two", savings)):
        within = sum(error <= 0.5 for error in errors)
        print(f"{name}: median error {median(errors):.0%}, {within} of {len(errors)} within 50%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="check the estimate of time on this trace alone")
    parser.add_argument("--keep", type=Path, help="a folder to leave the recordings in")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    if args.trace:
        compare_times(args.trace)
        return
    with tempfile.TemporaryDirectory() as folder:
        missed = compare_fixes(args.keep or Path(folder))
    print(f"{missed} of {len(fixes.FAULTS) * len(CACHES)} are more than {BOUND} points off")


if __name__ == "__main__":
    main()
