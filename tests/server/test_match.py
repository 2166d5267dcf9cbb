"""Predictions and the example router, on two servers whose full-attention group is second."""

import random
import sys
import time
from pathlib import Path

import pytest

from tests.server.helpers import Process, flags
from tests.sockets.network import Follower
from vllm_kvevents import Health, Subscriber
from vllm_kvevents._sandbox.server import SandboxServer, free_port
from vllm_kvevents.updates import StreamId

EXAMPLE = Path(__file__).parents[2] / "examples/cache_aware_router.py"
SYSTEM = {"role": "system", "content": "Answer briefly, and never guess. " * 2}


@pytest.fixture(scope="module")
def servers():
    words = [*flags(replay_endpoint="tcp://*:0"), "--enable-prompt-tokens-details"]
    with (
        SandboxServer(words, layout="sliding-first") as first,
        SandboxServer(words, layout="sliding-first") as second,
    ):
        yield first.wait_until_ready(), second.wait_until_ready()


def cached_tokens(server, chat):
    reply = server.post("/v1/chat/completions", {**chat, "max_tokens": 8})
    answer = reply["choices"][0]["message"]["content"]
    chat["messages"].append({"role": "assistant", "content": answer})
    return (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)


def chats(count, seed, **fields):
    """Yields each of `count` chats three times in random order, with one more question each."""
    pick = random.Random(seed)
    started = [{"model": "sandbox", "messages": [SYSTEM], **fields} for _ in range(count)]
    for _ in range(3):
        for chat in pick.sample(started, count):
            chat["messages"].append({"role": "user", "content": pick.randbytes(40).hex()})
            yield chat


def test_each_prediction_is_the_replys_cached_tokens(use, servers):
    server = servers[0]
    stream = StreamId(server.url)
    follower = Follower(use(Subscriber(server.url, tokens=False)))
    follower.until(lambda: follower.mirror.health(stream) is Health.EXACT)
    predicted, real = [], []
    for salt in (None, "pepper"):
        for chat in chats(2, seed=0, cache_salt=salt):
            token_ids = server.post("/tokenize", chat)["tokens"]
            predicted.append(follower.mirror.match(token_ids, cache_salt=salt)[stream].tokens)
            real.append(cached_tokens(server, chat))
            follower.settle(0.3)
    assert predicted == real
    assert real[0] == real[6] == 0 < real[5]
    kinds = [group.kind for group in follower.mirror.groups(stream)]
    assert kinds == ["sliding_window", "full_attention"]


class Router(Process):
    def __init__(self, servers):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        urls = [server.url for server in servers]
        super().__init__([sys.executable, EXAMPLE, *urls, "--port", str(port)])
        self.expect("routing on")

    post = SandboxServer.post


def test_the_example_router_keeps_chats_together_and_spreads_them(use, servers):
    def requests_served():
        return [server.counter("vllm:request_success") for server in servers]

    router = use(Router(servers))
    time.sleep(1)  # for its subscriptions
    before = requests_served()
    next_turns = []
    for chat in chats(16, seed=1):
        is_next_turn = len(chat["messages"]) > 2
        hit = cached_tokens(router, chat)
        if is_next_turn:
            next_turns.append(hit > 128)  # more than the system prompt
        time.sleep(0.02)  # for the events
    served = [after - count for after, count in zip(requests_served(), before, strict=True)]
    print(f"served {served}, and {sum(next_turns)} of {len(next_turns)} next turns hit")
    assert sum(served) == 48
    assert max(served) <= 30
    assert sum(next_turns) >= 26  # round-robin would give about 16
