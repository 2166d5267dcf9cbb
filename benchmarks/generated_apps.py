"""Whether `check` finds what generated apps could gain, on warm servers with requests at once.

python -m benchmarks.generated_apps [--first-seed 6000] [--faulty 100] [--sound 50] [--fleets 20]

Each app is served by vLLM's scheduler as it is, and again with its parts in the best order. A
fleet serves five apps at once, in blocks of 64 tokens, and each of its apps is fixed in turn. The
diagnosis was tuned on seeds below 6000.
"""

import argparse
import heapq
import random
import tempfile
from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from benchmarks.busy_servers import Call, Fleet, serve
from tests.harness.groups import full
from tests.plain.generated_apps import App
from vllm_kvevents import analysis

CALLS = 450
JOIN_SECONDS = 25
TOLERANCE_POINTS = 2
LARGE_POINTS = 5
APPS_OF_A_FLEET = 5
FAULTY_APPS_OF_A_FLEET = 4
LONG_HEADER = list(range(900, 970))  # a chat template with a system message of its own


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
    return gain(today, best)


def gain(today: Iterable, best: Iterable) -> float:
    """The points that the second serving gains from `JOIN_SECONDS` on."""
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


def calls_at_once(apps: list[App], fixed: App | None = None) -> list[Call]:
    """The apps' calls in order of time, for as long as all apps have calls."""
    by_app = [
        [
            Call(call.time, len(apps) * call.session + index, call.prompt, call.reply)
            for call in app.calls(300, is_fixed=app is fixed)
        ]
        for index, app in enumerate(apps)
    ]
    end = min(calls[-1].time for calls in by_app)
    return [call for call in heapq.merge(*by_app, key=lambda call: call.time) if call.time <= end]


def score_fleet(seed: int, path: Path) -> list[tuple[float, float]]:
    """Each app's real gain beside a line's promise, both ranked. A missing one is 0."""
    apps = [
        App(APPS_OF_A_FLEET * seed + index, is_sound=index >= FAULTY_APPS_OF_A_FLEET)
        for index in range(APPS_OF_A_FLEET)
    ]
    for app in apps:
        if seed % 2:
            app.header = LONG_HEADER
        app.parts = [  # longer, for the larger blocks
            part._replace(tokens=3 * part.tokens) if part.tokens > 24 else part
            for part in app.parts
        ]
    calls = calls_at_once(apps)
    mean_prompt = sum(len(call.prompt) for call in calls) / len(calls)
    fleet = Fleet(2, round(1500 * mean_prompt / 64), by_session=seed % 3 > 0, groups=(full(64),))
    today = serve(calls, fleet, [(path, JOIN_SECONDS, float("inf"))])
    faulty = (app for app in apps if not app.is_sound)
    real = [max(0, gain(today, serve(calls_at_once(apps, app), fleet))) for app in faulty]
    check = analysis.check(path)
    lines = (line for line in check.actions if line.kind == "prompt" and not line.with_setup)
    promised = [100 * line.saved_tokens / check.prompt_tokens for line in lines]
    return list(zip_longest(sorted(real)[::-1], sorted(promised)[::-1], fillvalue=0))


def try_fleets(seeds: range) -> None:
    right = 0
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            pairs = score_fleet(seed, Path(folder) / "fleet.kvev")
        if all(abs(promised - real) <= TOLERANCE_POINTS for real, promised in pairs):
            right += 1
        else:
            cells = (f"{promised:.1f} for {real:.1f}" for real, promised in pairs)
            print(f"Fleet {seed}:", ", ".join(cells), flush=True)
    print(f"In {right} of {len(seeds)} fleets, every line is within {TOLERANCE_POINTS} points")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=6000)
    parser.add_argument("--faulty", type=int, default=100)
    parser.add_argument("--sound", type=int, default=50)
    parser.add_argument("--fleets", type=int, default=20)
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
    try_fleets(range(args.first_seed, args.first_seed + args.fleets))


if __name__ == "__main__":
    main()
