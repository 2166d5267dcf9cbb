"""A real model on this environment's vLLM, GPU or CPU. Only `make test-model` collects this."""

import contextlib
import json
import os
import shlex
import sys
from collections import Counter

import pytest

from tests.sockets.network import Follower
from vllm_kvevents import Health, Subscriber
from vllm_kvevents._sandbox.server import VllmServer
from vllm_kvevents.schema import BlockStored
from vllm_kvevents.updates import Batch, StreamId

MODEL = os.environ["KVEVENTS_MODEL"]
SYSTEM = "You are a careful assistant, and you answer in a single short sentence. " * 12
QUESTIONS = ["Why is the sky blue?", "What is a cache for?", "Name a prime number."]

pytestmark = pytest.mark.timeout(1800)


@contextlib.contextmanager
def serve():
    events = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0"}
    command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", MODEL]
    command += ["--host", "127.0.0.1", "--kv-events-config", json.dumps(events)]
    command += ["--enable-prefix-caching", "--enable-prompt-tokens-details"]
    command += shlex.split(os.environ.get("KVEVENTS_SERVE_FLAGS", ""))
    variables = {
        **os.environ,
        "KVEVENTS_REPORT_REUSE": "hashes",
        "KVEVENTS_SNAPSHOT_ENDPOINT": "tcp://*:0",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    with VllmServer(command, variables) as server:
        yield server.wait_until_ready()


def reused_tokens(follower):
    """By the engine's id of each request. Every full-attention group reports the same hit."""
    by_request_and_group = Counter()
    for update in follower.of(Batch):
        for event in update.batch.events:
            is_hit = isinstance(event, BlockStored) and event.origin == "REUSED"
            if is_hit and event.kv_cache_spec_kind in ("full_attention", "mla_attention"):
                tokens = len(event.block_hashes) * event.block_size
                by_request_and_group[event.request_id, event.group_idx] += tokens
    return {name: tokens for (name, _), tokens in by_request_and_group.items()}


def test_the_stream_agrees_with_each_reply_and_with_the_metrics():
    cached = {}
    with serve() as server, Subscriber(server.url) as subscriber:
        follower = Follower(subscriber)
        stream = StreamId(server.url)
        follower.until(lambda: follower.mirror.health(stream) is Health.EXACT)
        for first in QUESTIONS:
            messages = [{"role": "system", "content": SYSTEM}]
            for question in (first, "Say more.", "And why does that matter?"):
                messages.append({"role": "user", "content": question})
                chat = {"model": MODEL, "messages": messages}
                predicted = follower.mirror.match(server.post("/tokenize", chat)["tokens"])[stream]
                reply = server.post("/v1/chat/completions", {**chat, "max_tokens": 40})
                messages.append(reply["choices"][0]["message"])
                details = reply["usage"]["prompt_tokens_details"] or {}
                cached[reply["id"]] = details.get("cached_tokens", 0)
                assert predicted.tokens == cached[reply["id"]], predicted
                follower.settle(1)
        hits = server.counter("vllm:prefix_cache_hits")
        assert "kvevents is active" in server.log()

    reused = reused_tokens(follower)
    by_reply = {
        reply: sum(tokens for name, tokens in reused.items() if name.startswith(reply))
        for reply in cached
    }
    print(f"{MODEL}: cached_tokens {list(cached.values())}, /metrics {hits}")
    assert by_reply == cached
    assert sum(reused.values()) == hits > 0
    assert follower.mirror.health(stream) is Health.EXACT
