"""Seeded chats with pauses, served by vLLM's scheduler on a simulated clock.

A busy server has 10 requests a second of about 6,500 prompt tokens. It computes about 2,800 blocks
of 16 tokens a second, in a pool of 100,000. Only the forward pass and the clock are replaced.
"""

import contextlib
import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from tests.harness.engine import Engine
from tests.harness.groups import full
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, Gap, StreamId, Synced

REQUESTS_PER_SECOND = 10
POOL_BLOCKS = 100_000
EPOCH = 1_800_000_000.0
_STEP_SECONDS = 0.04
_MEAN_TURNS = 4
_MEDIAN_PAUSE_SECONDS = 30
_LEAST_PAUSE_SECONDS = 10  # a reply is over by then
_APPS = 8
_VOCABULARY = 150_000
_LONGEST = 65_536


class Call(NamedTuple):
    """One request. `time` is in seconds from the start of the traffic."""

    time: float
    session: int
    prompt: list[int]
    reply: list[int]


class Fleet(NamedTuple):
    """A setup. With `by_session`, a router keeps each conversation on one server."""

    servers: int
    blocks: int = POOL_BLOCKS
    by_session: bool = False
    groups: tuple = (full(16),)
    options: tuple = ()


def chats(seed: int, servers: int, seconds: float, *, clock: bool = False) -> Iterator[Call]:
    """The calls in order of time. With `clock`, one app has the time in its system prompt."""
    pick = random.Random(seed)
    tokens = np.random.default_rng(seed)

    def text(least: int, most: int) -> list[int]:
        # As in real text, low ids are the common ones.
        return (_VOCABULARY ** tokens.random(pick.randint(least, most))).astype(int).tolist()

    systems = [text(800, 1600) for _ in range(_APPS)]
    sessions_per_second = servers * REQUESTS_PER_SECOND / _MEAN_TURNS
    numbers = itertools.count()
    coming = [(0.0, next(numbers), [])]
    while coming[0][0] < seconds:
        time, session, history = heapq.heappop(coming)
        if not history:
            heapq.heappush(
                coming, (time + pick.expovariate(sessions_per_second), next(numbers), [])
            )
            history = systems[session % _APPS] + text(500, 7600)
        history = history + text(20, 600)
        reply, now = text(40, 200), text(6, 6)
        has_clock = clock and session % _APPS == 0
        yield Call(
            time, session, history[:20] + now + history[26:] if has_clock else history, reply
        )
        pause = pick.lognormvariate(math.log(_MEDIAN_PAUSE_SECONDS - _LEAST_PAUSE_SECONDS), 0.9)
        if pick.random() > 1 / _MEAN_TURNS:
            heapq.heappush(coming, (time + _LEAST_PAUSE_SECONDS + pause, session, history + reply))


class _AnsweringEngine(Engine):
    """Samples each call's own reply, and notes each call's hit."""

    def __init__(self, fleet: Fleet, events: bool) -> None:
        options = dict(
            budget=8192, max_len=_LONGEST, seqs=256, events=events, **dict(fleet.options)
        )
        super().__init__(list(fleet.groups), blocks=fleet.blocks, **options)
        self.replies: dict[str, deque[int]] = {}
        self.prefills: dict[int, object] = {}

    def take(self, number: int, call: Call) -> None:
        request = self.add(call.prompt, outputs=len(call.reply), name=f"call-{number}")
        self.replies[request.request_id] = deque(call.reply)
        self.prefills[number] = request.prefill_stats

    def _run_model(self, step):
        output = super()._run_model(step)
        for name, sampled in zip(output.req_ids, output.sampled_token_ids, strict=True):
            if sampled:
                sampled[0] = self.replies[name].popleft()
                if not self.replies[name]:
                    del self.replies[name]
        return output


class Hit(NamedTuple):
    """What one call hit."""

    time: float
    prompt_tokens: int
    hit_tokens: int


def serve(calls: Iterable[Call], fleet: Fleet, watches: Iterable[tuple] = ()) -> list[Hit]:
    """Serve the calls. Each watch is a path, and the times between which to record to that path."""
    calls = enumerate(calls)
    now = 0.0
    lengths = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("time.time", lambda: EPOCH + now))
        watches = [_Watch(*watch) for watch in watches]
        engines = [_AnsweringEngine(fleet, bool(watches)) for _ in range(fleet.servers)]
        for closing in (*engines, *watches):
            stack.enter_context(closing)
        sent = [0] * fleet.servers
        number, call = next(calls)
        while call or any(engine.busy for engine in engines):
            now += _STEP_SECONDS
            while call and call.time <= now:
                server = call.session // _APPS if fleet.by_session else number
                engines[server % fleet.servers].take(number, call)
                lengths.append((call.time, len(call.prompt)))
                number, call = next(calls, (0, None))
            for server, engine in enumerate(engines):
                if engine.busy:
                    engine.advance()
                for payload in engine.receive():
                    for watch in watches:
                        watch.add(now, StreamId(f"server{server}"), sent[server], payload)
                    sent[server] += 1
    prefills = {number: stats for engine in engines for number, stats in engine.prefills.items()}
    return [Hit(*call, prefills[number].num_cached_tokens) for number, call in enumerate(lengths)]


def hit_rate(hits: list[Hit], start: float, end: float) -> float:
    """In percent, of the calls between these times."""
    within = [hit for hit in hits if start <= hit.time < end]
    return 100 * sum(hit.hit_tokens for hit in within) / sum(hit.prompt_tokens for hit in within)


class _Watch(contextlib.ExitStack):
    """A recorder that joins the servers late, and gets no history from them."""

    def __init__(self, path: Path, start: float, end: float) -> None:
        super().__init__()
        self._path, self._start, self._end = path, start, end
        self._writer = None
        self._joined: set[StreamId] = set()

    def add(self, now: float, stream: StreamId, seq: int, payload: bytes) -> None:
        if not self._start <= now < self._end:
            return
        if self._writer is None:
            self._writer = self.enter_context(RecordingWriter(self._path, tokens=True))
        if stream not in self._joined:
            self._joined.add(stream)
            if seq:
                self._writer.write(Gap(stream, seq, "joined late", joined=True))
            self._writer.write(Synced(stream))
        self._writer.write(Batch(stream, seq, decode(payload)))
