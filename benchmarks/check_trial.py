"""`check` on two live sandboxes with no settings, against their /metrics once its advice is taken.

python -m benchmarks.check_trial
"""

import argparse
import random
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.plan_trial import hit_rate, servers_with
from tests.server.helpers import Process
from vllm_kvevents._sandbox.server import SandboxServer

BLOCKS = 6000
_CHECK = (sys.executable, "-m", "vllm_kvevents", "check")
_WORDS = ("order", "refund", "parcel", "invoice", "account", "please", "today", "the", "my", "is")
_RULES = "You answer for a bicycle shop. Be brief and kind, and never guess at a price. " * 30


class Session(NamedTuple):
    home: int  # the server that a cache-aware router would keep it on
    tag: str
    system: str
    history: list[dict[str, str]]


def turns(run: int) -> Iterator[tuple[Session, str]]:
    """Support chats, and agents that work in pairs on one repository, in shuffled rounds.

    Each run's texts are of the same lengths, and share nothing with another run's.
    """
    pick = random.Random(0)

    def text(words: int) -> str:
        return " ".join(pick.choices(_WORDS, k=words))

    sessions = [Session(n % 2, "support", f"Shop {run}. {_RULES}", []) for n in range(16)]
    for number in range(24):
        repository = f"Task {run}. You fix bugs in this code: {text(650)}"
        sessions += [Session(number % 2, "agent", repository, []) for _ in range(2)]
    for _ in range(4):
        for session in pick.sample(sessions, len(sessions)):
            yield session, text(pick.randint(20, 60))


def send(servers: list[SandboxServer], run: int, *, has_clock: bool, is_sticky: bool) -> None:
    def ask(number: int, session: Session, question: str) -> None:
        now = f"09:{number // 60:02}:{number % 60:02}" if has_clock else "a Monday"
        system = f"It is {now}. {session.system}" if session.tag == "support" else session.system
        session.history.append({"role": "user", "content": question})
        messages = [{"role": "system", "content": system}, *session.history]
        body: dict[str, Any] = {"messages": messages, "max_tokens": 60}
        body["vllm_xargs"] = {"kvevents_tag": session.tag}
        server = servers[session.home if is_sticky else number % 2]
        reply = server.post("/v1/chat/completions", body)["choices"][0]["message"]["content"]
        session.history.append({"role": "assistant", "content": reply})

    everything = [(number, *turn) for number, turn in enumerate(turns(run))]
    with ThreadPoolExecutor(4) as clients:
        for start in range(0, len(everything), 64):  # a round, so that no session overtakes itself
            list(clients.map(lambda turn: ask(*turn), everything[start : start + 64]))


def check(servers: list[SandboxServer], traffic: Callable[[], None], *words: object) -> str:
    """Watch during the traffic, and then press Ctrl-C."""
    urls = [server.url for server in servers]
    with Process([*_CHECK, *urls, "--for", "10m", "--tokenizer", urls[0], *words]) as process:
        process.expect("watching")
        traffic()
        process.terminate()
        process.wait(600)
    return "".join(line for line in process.lines if not line.startswith(("watching", "replaying")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--html", type=Path, help="where to leave the page")
    args = parser.parse_args()
    fleet = partial(servers_with, 2, BLOCKS, "sliding-first")
    as_today = dict(has_clock=True, is_sticky=False)
    with fleet() as servers:
        words = ("--html", args.html) if args.html else ()
        answer = check(servers, partial(send, servers, 1, **as_today), *words)
        print(answer, "\n/metrics after each change:", flush=True)
        for run, change in enumerate((dict(has_clock=False), dict(is_sticky=True)), 2):
            rate = hit_rate(servers, partial(send, servers, run, **as_today | change))
            print(f"  {change}: {rate:.1f}%", flush=True)
    flag = answer.partition("Start vLLM with --prefix")[2].splitlines()[0]
    with fleet(*f"--prefix{flag}".split()) as servers:
        print(f"  --prefix{flag}: {hit_rate(servers, partial(send, servers, 1, **as_today)):.1f}%")


if __name__ == "__main__":
    main()
