"""`check` on two warm sandboxes, against their /metrics once each change has been made.

python -m benchmarks.check_trial

The sandboxes have Gemma 4's cache layout. The README shows what this `check` prints.
"""

import argparse
import contextlib
import heapq
import itertools
import math
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from benchmarks.check_models import hit_rate, sandbox
from tests.harness.architectures import model_folder
from vllm_kvevents._sandbox.server import SandboxServer

BLOCKS = 4000
REQUESTS_PER_SECOND = 8
WARM_SECONDS = 60
MEASURED_SECONDS = 150
_MEAN_TURNS = 4
_MEDIAN_PAUSE_SECONDS = 8
_CHECK = (sys.executable, "-m", "vllm_kvevents", "check")
_SYSTEMS = {
    "support": "You answer for a bicycle shop. Be brief and kind, and never guess a price. " * 8,
    "billing": "You explain invoices line by line, and you never promise any refund at all. " * 8,
}


@contextlib.contextmanager
def two_servers(blocks: int) -> Iterator[list[SandboxServer]]:
    with tempfile.TemporaryDirectory() as folder:
        model = model_folder("gemma4", Path(folder))
        with sandbox(model, blocks) as first, sandbox(model, blocks) as second:
            yield [first, second]


def turns() -> Iterator[tuple[float, int, str, bool]]:
    """Each turn's time, session and question, and whether the turn is its session's last."""
    pick = random.Random(0)
    sessions = itertools.count()
    coming = [(0.0, next(sessions), True)]
    while True:
        at, session, is_first = heapq.heappop(coming)
        if is_first:
            wait = pick.expovariate(REQUESTS_PER_SECOND / _MEAN_TURNS)
            heapq.heappush(coming, (at + wait, next(sessions), True))
        words = pick.randint(60, 200) if is_first else pick.randint(5, 25)
        is_last = pick.random() < 1 / _MEAN_TURNS
        question = " ".join("".join(pick.choices(ascii_lowercase, k=5)) for _ in range(words))
        yield at, session, question, is_last
        if not is_last:
            pause = 2 + pick.lognormvariate(math.log(_MEDIAN_PAUSE_SECONDS - 2), 0.7)
            heapq.heappush(coming, (at + pause, session, False))


@contextlib.contextmanager
def chats(
    servers: list[SandboxServer], *, has_clock: bool = True, is_sticky: bool = False
) -> Iterator[None]:
    """Send the same chats each time, and yield once the servers are warm."""
    histories: dict[int, list[dict[str, str]]] = {}
    stop = threading.Event()

    def ask(number: int, session: int, question: str, is_last: bool) -> None:
        tag = list(_SYSTEMS)[session // 2 % 2]
        now = f"09:{number // 60 % 60:02}:{number % 60:02}" if has_clock else "a Monday"
        system = f"It is {now}. {_SYSTEMS[tag]}" if tag == "support" else _SYSTEMS[tag]
        history = histories.setdefault(session, [])
        history.append({"role": "user", "content": question})
        body: dict[str, Any] = {"messages": [{"role": "system", "content": system}, *history]}
        body |= {"max_tokens": 20, "vllm_xargs": {"kvevents_tag": tag}}
        server = servers[(session if is_sticky else number) % 2]
        reply = server.post("/v1/chat/completions", body)["choices"][0]["message"]["content"]
        history.append({"role": "assistant", "content": reply})
        if is_last:
            del histories[session]

    def send() -> None:
        started = time.monotonic()
        with ThreadPoolExecutor(16) as clients:
            for number, (at, *turn) in enumerate(turns()):
                if stop.wait(started + at - time.monotonic()):
                    return
                clients.submit(ask, number, *turn)

    sender = threading.Thread(target=send)
    sender.start()
    try:
        time.sleep(WARM_SECONDS)
        yield
    finally:
        stop.set()
        sender.join()


def measure(name: str, servers: list[SandboxServer], **change: bool) -> None:
    with chats(servers, **change):
        rate = hit_rate(servers, lambda: time.sleep(MEASURED_SECONDS))
    print(f"  {name}: {rate:.1f}%", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--html", type=Path, help="where to leave the page")
    args = parser.parse_args()
    with two_servers(BLOCKS) as servers:
        urls = [server.url for server in servers]
        with chats(servers):
            # `check` watches the same part of the traffic as `measure` does.
            words = ["--tokenizer", urls[0], "--since", "start", "--for", f"{MEASURED_SECONDS}s"]
            words += ["--html", args.html] if args.html else []
            subprocess.run([*_CHECK, *urls, *words], check=True)
        print("\n/metrics after each change:", flush=True)
        measure("no clock", servers, has_clock=False)
        measure("each chat stays on one server", servers, is_sticky=True)
        measure("both", servers, has_clock=False, is_sticky=True)
    with two_servers(2 * BLOCKS) as servers:
        measure("twice the memory", servers)


if __name__ == "__main__":
    main()
