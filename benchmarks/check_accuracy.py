"""What `check` says that a fix gains, against serving the fixed prompts on vLLM's scheduler.

python -m benchmarks.check_accuracy
"""

import argparse
import logging
import tempfile
from pathlib import Path

from tests.accounting import fixes, one_child
from vllm_kvevents import analysis

BOUND = 2.0  # points
CACHES = (("full", 400), ("full", 3000), ("window", 800), ("mamba", 150))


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder to leave the recordings in")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        missed = compare_fixes(args.keep or Path(folder))
    print(f"{missed} of {len(fixes.FAULTS) * len(CACHES)} are more than {BOUND} points off")


if __name__ == "__main__":
    main()
