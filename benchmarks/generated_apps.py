"""Whether `check` finds what generated apps could gain, on warm servers with requests at once.

python -m benchmarks.generated_apps [--first-seed 6000] [--faulty 100] [--sound 50]

Each app is served by vLLM's scheduler as it is, and again with its parts in the best order. The
diagnosis was tuned on seeds below 6000.
"""

import argparse
import random
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.busy_servers import Fleet, serve
from tests.plain.generated_apps import App
from vllm_kvevents import analysis

CALLS = 450
JOIN_SECONDS = 25
TOLERANCE_POINTS = 2
LARGE_POINTS = 5


class Score(NamedTuple):
    """In points: what the best order gains, and what the first line about prompts promises."""

    real: float
    promised: float | None
    healthy: bool


def fleet_for(app: App) -> Fleet:
    pick = random.Random(f"fleet {app.seed}")
    mean_prompt = sum(len(call.prompt) for call in app.calls(100)) / 100
    blocks = round(pick.choice([40, 100, 1000]) * mean_prompt / 16) + 200
    return Fleet(pick.choice([2, 3]), blocks, by_session=pick.random() < 2 / 3)


def record(app: App, path: Path) -> float:
    """Record the app from `JOIN_SECONDS` on. Returns the points that the best order gains."""
    fleet = fleet_for(app)
    today = serve(app.calls(CALLS), fleet, [(path, JOIN_SECONDS, float("inf"))])
    best = today if app.is_sound else serve(app.calls(CALLS, is_fixed=True), fleet)
    watched = [pair for pair in zip(today, best, strict=True) if pair[0].time >= JOIN_SECONDS]
    saved_tokens = sum(
        (before.prompt_tokens - before.hit_tokens) - (after.prompt_tokens - after.hit_tokens)
        for before, after in watched
    )
    return 100 * saved_tokens / sum(before.prompt_tokens for before, _ in watched)


def score(app: App, path: Path) -> Score:
    real = record(app, path)
    check = analysis.check(path)
    line = next((action for action in check.actions if action.kind == "prompt"), None)
    promised = line and 100 * line.saved_tokens / check.prompt_tokens
    if line and line.with_setup:  # the line says that the fix gains nothing alone
        promised = 0
    return Score(real, promised, check.healthy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=6000)
    parser.add_argument("--faulty", type=int, default=100)
    parser.add_argument("--sound", type=int, default=50)
    args = parser.parse_args()
    apps = [App(args.first_seed + number) for number in range(args.faulty)]
    apps += [App(args.first_seed + number, is_sound=True) for number in range(args.sound)]
    right = large = called_healthy = blamed = 0
    for app in apps:
        with tempfile.TemporaryDirectory() as folder:
            real, promised, healthy = score(app, Path(folder) / "app.kvev")
        is_right = abs((promised or 0) - max(0, real)) <= TOLERANCE_POINTS
        if app.is_sound:
            is_right = promised is None
            blamed += not is_right
        else:
            right += is_right
            large += real >= LARGE_POINTS
            called_healthy += real >= LARGE_POINTS and healthy
        if not is_right:
            print(f"Seed {app.seed}: {promised or 0:.1f} for {real:.1f}. {app}", flush=True)
    print(f"{right} of {args.faulty} shuffled apps are within {TOLERANCE_POINTS} points")
    print(f"{called_healthy} of {large} that could gain {LARGE_POINTS} points are called healthy")
    print(f"{blamed} of {args.sound} sound apps get a line")


if __name__ == "__main__":
    main()
