"""Records chats on two sandbox servers, plans, and then makes the two changes for real.

python -m benchmarks.plan_trial
"""

import argparse
import contextlib
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from tests.server.helpers import Process, complete, flags
from vllm_kvevents._sandbox.server import SandboxServer

CHATS = 40
TURNS = 8
TURN_TOKENS = 250
BLOCKS = 1200
_COMMAND = (sys.executable, "-m", "vllm_kvevents")

# Given the numbers of a request and of its chat, the number of its server.
Route = Callable[[int, int], int]


def round_robin(request: int, chat: int) -> int:
    return request % 2


def by_chat(request: int, chat: int) -> int:
    """What a cache-aware router does here, since no two chats share a prefix."""
    return chat % 2


@contextlib.contextmanager
def two_servers(blocks: int) -> Iterator[list[SandboxServer]]:
    words = flags(blocks=blocks, block_size=32, replay_endpoint="tcp://*:0")
    words += ["--max-model-len", "4096"]
    with SandboxServer(words) as first, SandboxServer(words) as second:
        yield [first.wait_until_ready(), second.wait_until_ready()]


def hit_rate(
    servers: list[SandboxServer], route: Route, recording: Path, first_token: int
) -> float:
    """Send the chats while `record` runs, and return the servers' own hit rate for them."""

    def total(name: str) -> int:
        return sum(server.counter(f"vllm:prefix_cache_{name}") for server in servers)

    pick = random.Random(0)
    prompts = [[first_token] for _ in range(CHATS)]
    order = [chat for _ in range(TURNS) for chat in pick.sample(range(CHATS), CHATS)]
    hits, queries = total("hits"), total("queries")
    with Process([*_COMMAND, "record", *(each.url for each in servers), "-o", recording]) as record:
        for _ in servers:
            record.expect("in step")
        for request, chat in enumerate(order):
            prompts[chat] += pick.choices(range(1000, 200_000), k=TURN_TOKENS)
            complete(servers[route(request, chat)], prompts[chat])
    return 100 * (total("hits") - hits) / (total("queries") - queries)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the recordings in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(exist_ok=args.keep is None)
        # Each run's prompts start with another token, so it finds nothing of the last.
        with two_servers(BLOCKS) as servers:
            today = hit_rate(servers, round_robin, folder / "run.kvev", 1)
            routed = hit_rate(servers, by_chat, folder / "routed.kvev", 2)
        with two_servers(2 * BLOCKS) as servers:
            larger = hit_rate(servers, round_robin, folder / "larger.kvev", 3)
        plan = json.loads(
            subprocess.check_output([*_COMMAND, "plan", folder / "run.kvev", "--json"])
        )
    predicted = {change["name"]: change["scenario"] for change in plan["changes"]}
    print(f"{'hit rate':<20} {'plan':>6} {'/metrics':>9}")
    for name, real in {
        "today": today,
        "cache-aware routing": routed,
        "twice the memory": larger,
    }.items():
        scenario = plan["today"] if name == "today" else predicted[name]
        print(f"{name:<20} {100 * scenario['hit_rate']:6.1f} {real:9.1f}")


if __name__ == "__main__":
    main()
