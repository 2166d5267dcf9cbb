"""Start a sandbox server, chat with it and show the events that arrive and report on them."""

import argparse
import json
import sys
from collections.abc import Iterator

from .._analysis.accounting.accounts import Accounts
from .._analysis.accounting.summary import Summary
from .._errors import UserError
from .._report import text
from .._sandbox.launch import MODEL_NAME
from .._sandbox.server import OFFLOAD_CONNECTOR, SandboxServer
from .._subscribe.subscriber import Subscriber
from .._text import describe
from ..updates import Batch, Update

_EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
_FLAGS = (
    *("--block-size", "16", "--num-gpu-blocks-override", "49", "--max-model-len", "768"),
    *("--kv-events-config", json.dumps(_EVENTS)),
    *("--kv-transfer-config", json.dumps(OFFLOAD_CONNECTOR)),
    *("--additional-config", '{"kvevents": {"report_reuse": "all"}}'),
)
_SYSTEM = "You are a patient tutor. Answer in one short sentence, and never guess. " * 2
# (conversation, what happens, the user's message)
_TURNS = (
    ("tides", "A first question meets an empty cache", "Why are there two tides a day, not one?"),
    ("tides", "A follow-up finds the first turn in the cache", "And why are some of them higher?"),
    ("bread", "Another user shares only the system prompt", "Why does a loaf rise?"),
    ("essay", "A long prompt pushes the others out", "Shorten this: " + "It rained. " * 48),
    ("tides", "The first user is back, from the offload tier", "Does the Sun matter at all?"),
    ("loaf", "The third question again: its last blocks are recomputed", "Why does a loaf rise?"),
)
_PROGRESS_SECONDS = 5
_FIRST_EVENT_SECONDS = 10.0
_QUIET_SECONDS = 0.5


def configure(parser: argparse.ArgumentParser) -> None:
    """The demo has no options."""


def run(args: argparse.Namespace) -> int:
    print("Starting the real `vllm serve` with its forward pass replaced, a cache of 48 blocks")
    print("and a stand-in offload tier. This takes about half a minute.", flush=True)
    accounts = Accounts()
    with SandboxServer(_FLAGS) as server:
        server.wait_until_ready(_Progress())
        with Subscriber(server.url, tokens=False) as subscriber:
            for _ in _chat(server):
                for update in _arrivals(subscriber):
                    accounts.apply(update)
                    for event in update.batch.events if isinstance(update, Batch) else ():
                        print(f"    {describe(event)}", flush=True)
        summary = accounts.summary()
        if not summary.origins["new"].blocks:
            raise UserError("no labelled event arrived. Does VLLM_PLUGINS leave out `kvevents`?")
        _print_totals(server, summary)
    print(f"\nWhat `vllm-kvevents report` makes of these events:\n\n{text.render(summary)}")
    return 0


class _Progress:
    def __init__(self) -> None:
        self._next = 0

    def __call__(self, seconds: float) -> None:
        if seconds >= self._next:
            print(f"  waiting for the server, {seconds:.0f} s", file=sys.stderr, flush=True)
            self._next += _PROGRESS_SECONDS


def _chat(server: SandboxServer) -> Iterator[None]:
    """Send the turns over HTTP, pausing after each reply."""
    conversations: dict[str, list[dict[str, str]]] = {}
    for number, (name, story, question) in enumerate(_TURNS, 1):
        print(f"\n{number}. {story}", flush=True)
        messages = conversations.setdefault(name, [{"role": "system", "content": _SYSTEM}])
        messages.append({"role": "user", "content": question})
        body = {"model": MODEL_NAME, "messages": messages, "max_tokens": 29}
        reply = server.post("/v1/chat/completions", {**body, "request_id": f"{name}-{number}"})
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        yield


def _arrivals(subscriber: Subscriber) -> Iterator[Update]:
    # Every turn stores a block, so the first wait can be long.
    wait = _FIRST_EVENT_SECONDS
    while (update := subscriber.receive(wait)) is not None:
        yield update
        if isinstance(update, Batch):
            wait = _QUIET_SECONDS


def _print_totals(server: SandboxServer, summary: Summary) -> None:
    tokens = {
        label: summary.origins[origin].tokens
        for label, origin in (("REUSED", "reused"), ("PROMOTED/LOADED", "loaded"), ("NEW", "new"))
    }
    by_source = "vllm:prompt_tokens_by_source"
    computed = server.counter(by_source, "local_compute") + server.counter("vllm:generation_tokens")
    rows = (
        ("REUSED", server.counter("vllm:prefix_cache_hits"), "vllm:prefix_cache_hits"),
        (
            "PROMOTED/LOADED",
            server.counter(by_source, "external_kv_transfer"),
            f"{by_source}, external_kv_transfer",
        ),
        ("NEW", computed, f"{by_source}, local_compute + vllm:generation_tokens"),
    )
    print(f"\n{'Tokens':<17} {'events':>7} {'/metrics':>9}")
    for name, engine_count, counter in rows:
        print(f"{name:<17} {tokens[name]:>7} {engine_count:>9}  {counter}")
    print("NEW is lower because only full blocks are stored: each request's tail is left out.")
