"""Start a sandbox server, show the events of a chat, and have `check` find a planted fault."""

import argparse
import json
import sys
import textwrap
import time
from collections.abc import Iterator
from typing import NamedTuple

from .._analysis.accounting import Accounts
from .._analysis.check import advise
from .._analysis.survey import Surveyor
from .._errors import UserError
from .._report.check import check_of
from .._report.check_document import check_document
from .._report.document import as_text
from .._report.summary import Summary, summarize
from .._requests.live import LiveRun
from .._requests.logs.tokenizers import open_tokenizer
from .._requests.run import DEFAULT_HISTORY
from .._requests.streams import StreamRun
from .._sandbox.launch import MODEL_NAME
from .._sandbox.replay.process import SchedulerProcess
from .._sandbox.server import OFFLOAD_CONNECTOR, SandboxServer
from .._subscribe.source import Source
from .._subscribe.subscriber import Subscriber
from .._text import describe, is_about_blocks
from ..updates import Batch, Update

_EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://*:0", "replay_endpoint": "tcp://*:0"}
_FLAGS = (
    *("--block-size", "16", "--num-gpu-blocks-override", "49", "--max-model-len", "768"),
    *("--kv-events-config", json.dumps(_EVENTS)),
    *("--kv-transfer-config", json.dumps(OFFLOAD_CONNECTOR)),
)
_ENVIRONMENT = {"KVEVENTS_REPORT_REUSE": "hashes"}
_SYSTEM = "You are a patient tutor. Answer in one short sentence, and never guess. " * 2


class _Turn(NamedTuple):
    conversation: str
    caption: str  # what the user is told to expect
    message: str


_TURNS = (
    _Turn(
        "tides", "A first question meets an empty cache", "Why are there two tides a day, not one?"
    ),
    _Turn(
        "tides", "A follow-up finds the first turn in the cache", "And why are some of them higher?"
    ),
    _Turn("bread", "Another user shares only the system prompt", "Why does a loaf rise?"),
    _Turn("essay", "A long prompt pushes the others out", "Shorten this: " + "It rained. " * 48),
    _Turn("tides", "The first user is back, from the offload tier", "Does the Sun matter at all?"),
    _Turn(
        "loaf", "The third question again: its last blocks are recomputed", "Why does a loaf rise?"
    ),
)
_RULES = (
    "You answer for a bicycle shop. Be brief and kind. Give prices in euros, with the tax. "
    "We repair every make, and sell three. A repair takes two days, and a flat tyre an hour. "
    "We open from nine to six, and close on Sundays. Never promise a part that is not in stock. "
    "If you do not know an answer, say so, and offer to have a mechanic call back within the day. "
    "Send questions about an order to the till, and those about a recall to the maker."
)
_PARTS = ("bells", "chains", "dynamos", "forks", "grips", "hubs", "locks", "pumps", "racks", "rims")
_QUESTIONS = [f"{start} {part}?" for start in ("Do you sell", "Can you fit") for part in _PARTS]
_CATCH_UP_SECONDS = 1.5
_MOST_WATCH_SECONDS = 120
_PROGRESS_SECONDS = 5
_FIRST_EVENT_SECONDS = 10.0
_QUIET_SECONDS = 0.5


def configure(parser: argparse.ArgumentParser) -> None:
    """The demo has no options."""


def run(args: argparse.Namespace) -> int:
    """Print each turn's events as they arrive, and then check an app before and after a fix."""
    print("Starting the real `vllm serve` with its forward pass replaced, a cache of 48 blocks")
    print("and a stand-in offload tier. This takes about half a minute.", flush=True)
    streams = StreamRun()
    accounts = Accounts()
    with SandboxServer(_FLAGS, env=_ENVIRONMENT) as server:
        server.wait_until_ready(_StartupProgress())
        with Subscriber(server.url, tokens=False) as subscriber:
            for _ in _chat(server):
                for update in _arrivals(subscriber):
                    accounts.add(streams.apply(update))
                    _print_events(update)
        accounts.add(streams.finish())
        summary = summarize(streams, accounts)
        if not summary.origins["new"].blocks:
            raise UserError("no labelled event arrived. Does VLLM_PLUGINS leave out `kvevents`?")
        _print_totals(server, summary)
        print("\nNow an app starts its system prompt with the time. `vllm-kvevents check` says:\n")
        print(_check(server, "It is {time}. "), flush=True)
        print("\nThe app gives only the day instead. `check` then says:\n")
        print(_check(server, "It is a Monday. "))
    return 0


def _check(server: SandboxServer, opening: str) -> str:
    """Watch the server while an app sends it questions, under a system prompt that starts so."""
    sent_at: list[float] = []

    def send_and_then_stop() -> None:
        for number, question in enumerate(() if sent_at else _QUESTIONS):
            system = opening.format(time=f"09:{number + 10}:{7 * number % 50 + 10}") + _RULES
            messages = [
                {"role": "system", "content": system},
                {"role": "user", "content": question},
            ]
            body = {"model": MODEL_NAME, "messages": messages, "max_tokens": 4}
            server.post("/v1/chat/completions", body)
            sent_at.append(time.monotonic())
        if time.monotonic() > sent_at[-1] + _CATCH_UP_SECONDS:
            watch.end()

    watch = LiveRun(
        [Source(server.url)], _MOST_WATCH_SECONDS, DEFAULT_HISTORY, counts_history=False
    )
    watch.between_steps = send_and_then_stop
    survey = Surveyor(watch, open_tokenizer(server.url).detokenize).read()
    with SchedulerProcess() as schedulers:
        advice = advise(survey, schedulers, lambda done: None)
    return textwrap.indent(as_text(check_document(check_of(survey, advice))), "    ")


class _StartupProgress:
    def __init__(self) -> None:
        self._next_report_at = 0

    def __call__(self, seconds: float) -> None:
        if seconds >= self._next_report_at:
            print(f"  waiting for the server, {seconds:.0f} s", file=sys.stderr, flush=True)
            self._next_report_at += _PROGRESS_SECONDS


def _chat(server: SandboxServer) -> Iterator[None]:
    """Send the turns over HTTP, pausing after each reply."""
    conversations: dict[str, list[dict[str, str]]] = {}
    for number, turn in enumerate(_TURNS, 1):
        print(f"\n{number}. {turn.caption}", flush=True)
        messages = conversations.setdefault(
            turn.conversation, [{"role": "system", "content": _SYSTEM}]
        )
        messages.append({"role": "user", "content": turn.message})
        body = {
            "model": MODEL_NAME,
            "messages": messages,
            "max_tokens": 29,
            "request_id": f"{turn.conversation}-{number}",
        }
        reply = server.post("/v1/chat/completions", body)
        messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
        yield


def _arrivals(subscriber: Subscriber) -> Iterator[Update]:
    """The updates of one turn, up to the first pause after a batch."""
    # Every turn stores a block, so the first wait can be long.
    wait = _FIRST_EVENT_SECONDS
    while (update := subscriber.receive(wait)) is not None:
        yield update
        if isinstance(update, Batch):
            wait = _QUIET_SECONDS


def _print_events(update: Update) -> None:
    if isinstance(update, Batch):
        for event in filter(is_about_blocks, update.batch.events):
            print(f"    {describe(event)}", flush=True)


def _print_totals(server: SandboxServer, summary: Summary) -> None:
    """Compare the tokens in the events with the server's own counters."""
    by_source = "vllm:prompt_tokens_by_source"
    computed = server.counter(by_source, "local_compute") + server.counter("vllm:generation_tokens")
    hits = server.counter("vllm:prefix_cache_hits")
    loaded = server.counter(by_source, "external_kv_transfer")

    def print_row(label: str, origin: str, in_metrics: int, counter: str) -> None:
        print(f"{label:<17} {summary.origins[origin].tokens:>7} {in_metrics:>9}  {counter}")

    print(f"\n{'Tokens':<17} {'events':>7} {'/metrics':>9}")
    print_row("REUSED", "reused", hits, "vllm:prefix_cache_hits")
    print_row("PROMOTED/LOADED", "loaded", loaded, f"{by_source}, external_kv_transfer")
    print_row("NEW", "new", computed, f"{by_source}, local_compute + vllm:generation_tokens")
    print("NEW is lower because only full blocks are stored: each request's tail is left out.")
