"""Records traffic on sandbox servers, plans, and then makes the changes for real.

python -m benchmarks.plan_trial
"""

import argparse
import contextlib
import json
import random
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from tests.server.helpers import Process, complete, flags
from vllm_kvevents._sandbox.server import SandboxServer

CHATS = 40
TURNS = 8
TURN_TOKENS = 250
BLOCKS = 1200
WINDOW_MODELS_BLOCKS = 5000
_COMMAND = (sys.executable, "-m", "vllm_kvevents")

# Given the numbers of a request and of its chat, the number of its server.
Route = Callable[[int, int], int]


def round_robin(request: int, chat: int) -> int:
    return request % 2


def by_chat(request: int, chat: int) -> int:
    """What a cache-aware router does here, since no two chats share a prefix."""
    return chat % 2


@contextlib.contextmanager
def servers_with(count: int, blocks: int, layout: str, *more: str) -> Iterator[list[SandboxServer]]:
    words = [*flags(blocks=blocks, block_size=32), "--max-model-len", "8192", *more]
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(SandboxServer(words, layout=layout)) for _ in range(count)]
        yield [server.wait_until_ready() for server in servers]


def hit_rate(servers: list[SandboxServer], send: Callable[[], None]) -> float:
    """Call `send`, and return the servers' own hit rate for its requests."""

    def total(name: str) -> int:
        return sum(server.counter(f"vllm:prefix_cache_{name}") for server in servers)

    hits, queries = total("hits"), total("queries")
    send()
    return 100 * (total("hits") - hits) / (total("queries") - queries)


def recorded(servers: list[SandboxServer], send: Callable[[], None], recording: Path) -> float:
    """As `hit_rate`, while `record` runs."""
    with Process([*_COMMAND, "record", *(each.url for each in servers), "-o", recording]) as record:
        for _ in servers:
            record.expect("in step")
        return hit_rate(servers, send)


def send_chats(servers: list[SandboxServer], route: Route, first_token: int) -> None:
    pick = random.Random(0)
    prompts = [[first_token] for _ in range(CHATS)]
    order = [chat for _ in range(TURNS) for chat in pick.sample(range(CHATS), CHATS)]
    for request, chat in enumerate(order):
        prompts[chat] += pick.choices(range(1000, 200_000), k=TURN_TOKENS)
        complete(servers[route(request, chat)], prompts[chat])


def send_agents(server: SandboxServer) -> None:
    """Two sessions on each of 24 documents. Each prompt ends in a reminder that the next drops."""
    pick = random.Random(0)

    def text(tokens: int) -> list[int]:
        return pick.choices(range(1000, 200_000), k=tokens)

    system = text(1500)
    histories = [list(each) for each in (system + text(4000) for _ in range(24)) for _ in range(2)]
    prompts = []
    for history in (each for _ in range(3) for each in pick.sample(histories, len(histories))):
        history += text(pick.randint(160, 460))
        prompts.append(history + text(200))
    with ThreadPoolExecutor(4) as clients:
        list(clients.map(partial(complete, server, max_tokens=40), prompts))


def plan_of(recording: Path) -> dict[str, Any]:
    return json.loads(subprocess.check_output([*_COMMAND, "plan", recording, "--json"]))


def compare(plan: dict[str, Any], real: dict[str, float]) -> None:
    predicted = {change["name"]: change["scenario"] for change in plan["changes"]}
    print(f"{'hit rate':<44} {'plan':>6} {'/metrics':>9}")
    for name, rate in real.items():
        scenario = plan["today"] if name == "today" else predicted[name]
        print(f"{name:<44} {100 * scenario['hit_rate']:6.1f} {rate:9.1f}", flush=True)


def chats_on_two_servers(folder: Path) -> None:
    def served(servers: list[SandboxServer], route: Route, run: int) -> float:
        # Each run's prompts start with another token, so it finds nothing of the last.
        return recorded(servers, partial(send_chats, servers, route, run), folder / f"{run}.kvev")

    with servers_with(2, BLOCKS, "full") as servers:
        real = {"today": served(servers, round_robin, 1)}
        real["cache-aware routing"] = served(servers, by_chat, 2)
    with servers_with(2, 2 * BLOCKS, "full") as servers:
        real["twice the memory"] = served(servers, round_robin, 3)
    compare(plan_of(folder / "1.kvev"), real)


def agents_on_a_window_model(folder: Path) -> None:
    def served(recording: str, *more: str) -> float:
        with servers_with(1, WINDOW_MODELS_BLOCKS, "sliding-first", *more) as servers:
            return recorded(servers, partial(send_agents, *servers), folder / recording)

    real = {"today": served("window.kvev")}
    plan = plan_of(folder / "window.kvev")
    advised = next(each["name"] for each in plan["changes"] if each["scenario"]["engine_flags"])
    real[advised] = served("advised.kvev", *shlex.split(advised))
    compare(plan, real)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the recordings in")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(exist_ok=args.keep is None)
        agents_on_a_window_model(folder)
        chats_on_two_servers(folder)


if __name__ == "__main__":
    main()
