"""A real model on this environment's vLLM, GPU or CPU. Only `make test-model` collects this."""

import contextlib
import json
import os
import shlex
import sys
from collections import Counter

import pytest

from tests.plain.made_up import COMMAND
from tests.server.helpers import Process, eventually
from tests.sockets.network import Follower
from vllm_kvevents import Health, Subscriber, analysis
from vllm_kvevents._sandbox.server import VllmServer
from vllm_kvevents.schema import BlockStored
from vllm_kvevents.updates import Batch, StreamId

MODEL = os.environ["KVEVENTS_MODEL"]
SYSTEM = "You are a careful assistant, and you answer in a single short sentence. " * 12
QUESTIONS = ["Why is the sky blue?", "What is a cache for?", "Name a prime number."]

pytestmark = pytest.mark.timeout(1800)


@contextlib.contextmanager
def serve(**settings):
    events = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0"}
    command = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", MODEL]
    command += ["--host", "127.0.0.1", "--kv-events-config", json.dumps(events)]
    command += ["--enable-prefix-caching", "--enable-prompt-tokens-details"]
    command += shlex.split(os.environ.get("KVEVENTS_SERVE_FLAGS", ""))
    variables = {
        **os.environ,
        **settings,
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }
    with VllmServer(command, variables) as server:
        yield server.wait_until_ready()


def chats(server, before_each=lambda chat: None):
    """Yields each reply's id and usage."""
    for first in QUESTIONS:
        messages = [{"role": "system", "content": SYSTEM}]
        for question in (first, "Say more.", "And why does that matter?"):
            messages.append({"role": "user", "content": question})
            chat = {"model": MODEL, "messages": messages}
            before_each(chat)
            reply = server.post("/v1/chat/completions", {**chat, "max_tokens": 40})
            messages.append(reply["choices"][0]["message"])
            yield reply["id"], reply["usage"]


def cached_tokens(usage):
    return (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)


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
    predicted = []
    settings = {"KVEVENTS_REPORT_REUSE": "hashes", "KVEVENTS_SNAPSHOT_ENDPOINT": "tcp://*:0"}
    with serve(**settings) as server, Subscriber(server.url) as subscriber:
        follower = Follower(subscriber)
        stream = StreamId(server.url)
        follower.until(lambda: follower.mirror.health(stream) is Health.EXACT)

        def predict(chat):
            tokens = server.post("/tokenize", chat)["tokens"]
            predicted.append(follower.mirror.match(tokens)[stream].tokens)

        for reply, usage in chats(server, predict):
            cached[reply] = cached_tokens(usage)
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
    assert predicted == list(cached.values())
    assert sum(reused.values()) == hits > 0
    assert follower.mirror.health(stream) is Health.EXACT


def test_a_recording_with_no_settings_has_each_reply_s_usage(tmp_path):
    file = tmp_path / "run.kvev"
    with serve() as server, Process([*COMMAND, "record", server.url, "-o", file]) as recorder:
        recorder.expect("in step")
        replies = [
            (reply, usage["prompt_tokens"], cached_tokens(usage), usage["completion_tokens"])
            for reply, usage in chats(server)
        ]
        eventually(
            lambda: [
                (each.call, each.prompt_tokens, each.hit_tokens, each.output_tokens)
                for each in analysis.requests(file)
            ],
            replies,
        )
        hits = server.counter("vllm:prefix_cache_hits")
        queries = server.counter("vllm:prefix_cache_queries")

    print(f"{MODEL}: prompt, cached and reply tokens {[each[1:] for each in replies]}")
    prompts = analysis.report(file).prompts
    assert (prompts.hit_tokens, prompts.tokens) == (hits, queries)
    assert analysis.plan(file).today.hit_tokens == hits > 0
