"""A plain `check` on `sandbox MODEL`, against its /metrics once each line's change has been made.

python -m benchmarks.check_models

A CPU tier is not confirmed here, because its workers need CUDA.
"""

import argparse
import contextlib
import itertools
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from tests.harness.architectures import model_folder
from vllm_kvevents._analysis.replay.schedulers import as_words
from vllm_kvevents._sandbox.server import SandboxServer

BLOCKS = {"qwen3.5": 150, "gpt-oss": 600}
SESSIONS = 24
TURNS = 4
MOST_ERROR_POINTS = 2.5
_CLIENTS = 3
# Round-robin hits depend on the order of arrival, so that order has to be the same in each run.
_SECONDS_BETWEEN = 0.1
_EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}


@contextlib.contextmanager
def sandbox(model: Path, blocks: int, *more: str) -> Iterator[SandboxServer]:
    words = ["--kv-events-config", json.dumps(_EVENTS), "--served-model-name", "model", *more]
    words += ["--num-gpu-blocks-override", str(blocks), "--max-model-len", "8192"]
    with SandboxServer([*words, "--max-num-seqs", "16"], model=str(model)) as server:
        yield server.wait_until_ready()


def hit_rate(servers: list[SandboxServer], send: Callable[[], None]) -> float:
    """Call `send`, and return the servers' own hit rate for its requests."""

    def total(name: str) -> int:
        return sum(server.counter(f"vllm:prefix_cache_{name}") for server in servers)

    hits, queries = total("hits"), total("queries")
    send()
    return 100 * (total("hits") - hits) / (total("queries") - queries)


def send_chats(
    servers: list[SandboxServer], sessions_at_once: int = SESSIONS, *, prefix_first: bool = False
) -> None:
    """Chats under one system prompt, in rounds. Each turn has the replies before it."""
    pick = random.Random(0)

    def text(tokens: int) -> list[int]:
        return pick.choices(range(1000, 30_000), k=tokens)

    system = text(600)
    messages = [[text(pick.randint(300, 900)) for _ in range(TURNS)] for _ in range(SESSIONS)]
    histories = [list(system) for _ in range(SESSIONS)]

    next_servers = itertools.cycle(servers)
    if prefix_first:
        servers[0].post("/v1/completions", {"model": "model", "prompt": system, "max_tokens": 1})

    def ask(server: SandboxServer, turn: int, session: int) -> None:
        histories[session] += messages[session][turn]
        body = {"model": "model", "prompt": histories[session], "max_tokens": 12}
        answer = server.post("/v1/completions", body | {"return_token_ids": True})
        histories[session] += answer["choices"][0]["token_ids"]

    with ThreadPoolExecutor(_CLIENTS) as clients:
        for first in range(0, SESSIONS, sessions_at_once):
            sessions = range(first, min(SESSIONS, first + sessions_at_once))
            for turn in range(TURNS):
                answers = []
                for session in pick.sample(sessions, len(sessions)):
                    answers.append(clients.submit(ask, next(next_servers), turn, session))
                    time.sleep(_SECONDS_BETWEEN)
                for answer in answers:
                    answer.result()


def rate_after(action: dict[str, Any], model: Path, blocks: int) -> float | None:
    """The hit rate by /metrics with the action made. None if it cannot be made here."""
    what = action["what"]
    sessions, count = SESSIONS, 1
    if what == "Twice the memory":
        blocks *= 2
    elif what == "Twice the servers, round-robin":
        count = 2
    elif limit := re.fullmatch(r"Run at most (\d+) sessions? at once", what):
        sessions = int(limit[1])
    elif not action["engine_flags"]:
        return None
    words = as_words(tuple(action["engine_flags"].items()))
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(sandbox(model, blocks, *words)) for _ in range(count)]
        prefix_first = "prompt of its own" in what
        return hit_rate(servers, partial(send_chats, servers, sessions, prefix_first=prefix_first))


def errors_of(name: str, folder: Path) -> Iterator[float]:
    """Print each of `check`'s lines beside the real hit rate, and yield the differences."""
    model, blocks = model_folder(name, folder), BLOCKS[name]
    with sandbox(model, blocks) as server:
        today = hit_rate([server], partial(send_chats, [server]))
        command = [sys.executable, "-m", "vllm_kvevents", "check", server.url, "--json"]
        answer = json.loads(subprocess.check_output(command))
    for sentence in answer["unseen"]:
        print(f"{name:<8} {sentence}")
    for action in [{"what": "Today", "hit_tokens": answer["hit_tokens"]}, *answer["actions"]]:
        real = rate_after(action, model, blocks) if "kind" in action else today
        said = 100 * action["hit_tokens"] / answer["prompt_tokens"]
        shown = "not made" if real is None else f"{real:.1f}"
        print(f"{name:<8} {said:5.1f} {shown:>8}  {action['what']}", flush=True)
        if real is not None:
            yield abs(said - real)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(BLOCKS), default=list(BLOCKS))
    args = parser.parse_args()
    print("model    check /metrics  line")
    with tempfile.TemporaryDirectory() as folder:
        errors = [error for name in args.models for error in errors_of(name, Path(folder))]
    if max(errors) > MOST_ERROR_POINTS:
        sys.exit(f"a line is {max(errors):.1f} points from /metrics")


if __name__ == "__main__":
    main()
