"""What the diagnosis adds to `report`, and how it scales.

python -m benchmarks.diagnosis
"""

import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from statistics import median

from tests.plain.unlimited import UnlimitedCache
from vllm_kvevents._recording.writer import RecordingWriter

TOKENS = 3_000_000  # in the smaller recording of each kind
# A child's peak memory starts at its parent's, so a small process has to start the command.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
"""

Turn = tuple[list[int], list[int]]  # a prompt and its reply
Prompts = Callable[[random.Random], Iterator[Turn]]


def measure_commands(commands: list[tuple[object, ...]], repeats: int) -> list[tuple[float, ...]]:
    """Median CPU seconds and peak megabytes. They take turns, so drift falls on all alike."""

    def run(command: tuple[object, ...]) -> list[float]:
        measured = [sys.executable, "-c", _MEASURE, *map(str, command)]
        return list(map(float, subprocess.check_output(measured).split()))

    turns = [list(map(run, commands)) for _ in range(repeats)]
    return [tuple(map(median, zip(*runs, strict=True))) for runs in zip(*turns, strict=True)]


def words(pick: random.Random, count: int) -> list[int]:
    return pick.choices(range(150_000), k=count)


def chats(pick: random.Random) -> Iterator[Turn]:
    """Ordinary traffic: a shared system prompt, and five turns."""
    system = words(pick, 1000)
    while True:
        history = system
        for _ in range(5):
            prompt, reply = history + words(pick, 300), words(pick, 100)
            yield prompt, reply
            history = prompt + reply


def stamped(pick: random.Random) -> Iterator[Turn]:
    """The same chats, each request of which breaks near its start."""
    for prompt, reply in chats(pick):
        yield prompt[:9] + words(pick, pick.randint(3, 6)) + prompt[9:], reply


def trimming(pick: random.Random) -> Iterator[Turn]:
    """Agents of 40 turns, which keep only their last four tool results."""
    system, stub = words(pick, 3000), words(pick, 8)
    while True:
        old, latest = list(system), []
        for _ in range(40):
            call = words(pick, 60)
            yield [*old, *chain.from_iterable(map(chain.from_iterable, latest))], call
            latest.append((call, words(pick, 400)))
            if len(latest) > 4:
                old += latest.pop(0)[0] + stub


def short_stamped(pick: random.Random) -> Iterator[Turn]:
    system = words(pick, 250)
    while True:
        yield words(pick, pick.randint(3, 6)) + system + words(pick, 50), words(pick, 20)


def one_token(pick: random.Random) -> Iterator[Turn]:
    """Long prompts of one token, with others strewn in."""
    while True:
        prompt = [7] * 100_000
        for position in pick.sample(range(len(prompt)), 200):
            prompt[position] = pick.randrange(150_000)
        yield prompt, [7]


KINDS: dict[str, Prompts] = {
    "chats": chats,
    "chats with a timestamp": stamped,
    "agents that trim": trimming,
    "300 tokens, with a timestamp": short_stamped,
    "one token repeated": one_token,
}


def record(turns: Iterator[Turn], tokens: int, path: Path) -> None:
    """The events of an engine that never evicts, for so many prompt tokens."""
    cache = UnlimitedCache()
    with RecordingWriter(path, tokens=True) as writer:
        while tokens > 0:
            prompt, reply = next(turns)
            cache.serve(prompt, reply)
            while cache.updates:
                writer.write(cache.updates.pop(0))
            tokens -= len(prompt)


def main() -> None:
    print(f"\n{'prompts':<30} {'tokens':>11}  plain s  diagnosed  ratio  plain MiB  diagnosed")
    with tempfile.TemporaryDirectory() as folder:
        for name, prompts in KINDS.items():
            for tokens in (TOKENS, 10 * TOKENS):
                path = Path(folder, f"{name}{tokens}.kvev")
                record(prompts(random.Random(0)), tokens, path)
                report = (sys.executable, "-m", "vllm_kvevents", "report", path)
                plain, diagnosed = measure_commands([(*report, "--no-diagnosis"), report], 3)
                plain_seconds, plain_memory = plain
                seconds, memory = diagnosed
                print(
                    f"{name:<30} {tokens:11,} {plain_seconds:8.2f} {seconds:10.2f}"
                    f" {seconds / plain_seconds:6.2f} {plain_memory:10.0f} {memory:10.0f}",
                    flush=True,
                )
                path.unlink()


if __name__ == "__main__":
    main()
