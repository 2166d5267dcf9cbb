"""How far `check`'s gains are from the truth, if it joins warm servers on vLLM's scheduler.

python -m benchmarks.check_warm mooncake_conversation.jsonl
python -m benchmarks.check_warm --busy

The truth is the same traffic over the same minutes, with the change made at its very start.
"""

import argparse
import json
import logging
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from benchmarks.busy_servers import Call, Fleet, chats, hit_rate, serve
from tests.accounting import one_child
from tests.harness.groups import full, sliding
from vllm_kvevents import analysis
from vllm_kvevents.recording import Recording

_TOKENS_OF_AN_ID = 16  # in place of the trace's 512, so that the scheduler is 32 times as quick
_MOST_IDS = 250
_LAYOUTS = {
    "full attention": Fleet(4, 6000),
    # As in gpt-oss, the window has two blocks, and its group comes first.
    "gpt-oss": Fleet(4, 6000, groups=(sliding(16, 32), full(16))),
}

Calls = Callable[[], Iterable[Call]]


def mooncake(trace: Path, seconds: float) -> Iterator[Call]:
    """A conversation is known by its second block, since many share their first."""
    sessions: dict[tuple[int, ...], int] = {}
    for row in map(json.loads, trace.read_text().splitlines()):
        ids = row["hash_ids"][:_MOST_IDS]
        if row["timestamp"] < 1000 * seconds:
            prompt = [(id + 7919 * k) % 199_999 for id in ids for k in range(_TOKENS_OF_AN_ID)]
            session = sessions.setdefault(tuple(ids[:2]), 8 * len(sessions))
            yield Call(row["timestamp"] / 1000, session, [*prompt, 5], [7])


def compare(
    name: str, calls: Calls, fleet: Fleet, join: int, minutes: list[int], fixed: Calls | None = None
) -> None:
    """Print a row for each watch. A cell is `check`'s gain in points, and then the true gain."""
    with tempfile.TemporaryDirectory() as folder:
        watches = [
            (Path(folder, str(length)), 60 * join, 60 * (join + length)) for length in minutes
        ]
        today = serve(calls(), fleet, watches)
        truths = {
            "Twice the memory": serve(calls(), fleet._replace(blocks=2 * fleet.blocks)),
            "Route": serve(calls(), fleet._replace(by_session=True)),
        }
        if fixed:
            truths["Fix"] = serve(fixed(), fleet)
        for path, start, end in watches:
            started = time.process_time()
            with one_child.using():
                check = analysis.check(path)
            seconds = time.process_time() - started
            cells = []
            for word, hits in truths.items():
                action = next((one for one in check.actions if one.what.startswith(word)), None)
                gain = 100 * action.saved_tokens / check.prompt_tokens if action else 0
                bound = "at least " if (action.at_least if action else not check.settled) else ""
                truth = hit_rate(hits, start, end) - hit_rate(today, start, end)
                cells.append(f"{bound}{gain:.1f}, {truth:.1f}")
            settles = "settled" if check.settled else f"{(check.watch_seconds or 0) / 60:.0f} min"
            started = time.process_time()
            sum(1 for _ in Recording(path))
            ratio = seconds / (time.process_time() - started)
            row = (name, f"{path.name} min", *cells, settles, f"{ratio:.1f}")
            print("|", " | ".join(row), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, nargs="?")
    parser.add_argument("--busy", action="store_true", help="two busy servers, with a clock")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| | watch | twice the memory | routing | (a fix) | to settle all | CPU over reading |")
    for name, fleet in _LAYOUTS.items() if args.trace else ():
        compare(name, lambda: mooncake(args.trace, 45 * 60), fleet, 20, [1, 5, 25])
    if args.busy:
        faulty, fixed = (lambda clock=clock: chats(0, 2, 8 * 60, clock=clock) for clock in (1, 0))
        compare("busy servers", faulty, Fleet(2), 3, [1, 5], fixed)


if __name__ == "__main__":
    main()
