"""Seeded chats with pauses, on stand-in servers that each keep a plain LRU list of blocks.

The servers send the plugin's records. They are far quicker than vLLM's scheduler, so they can stand
for a large fleet or a long time. They share no code with the product's replays.
"""

import heapq
import itertools
import json
import math
import random
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from tests.plain.made_up import admission_of, ended, new, removed
from vllm_kvevents.schema import BlockRemoved, KVEventBatch
from vllm_kvevents.updates import Batch, Gap, StreamId, Synced

SIZE = 16
APPS = 8
_TAIL_TOKENS = 5


class Traffic(NamedTuple):
    """Lengths are ranges of blocks. `has_clock` says when the first app's prompt has the time."""

    requests_per_second: float = 5
    median_pause: float = 20
    mean_turns: float = 4
    system: tuple = (12, 16)
    document: tuple = (4, 24)
    message: tuple = (1, 3)
    reply: tuple = (1, 2)
    has_clock: object = lambda time: False


BUSY_SERVER = Traffic(10, 30, 4, (50, 100), (30, 480), (1, 38), (3, 12))


class Call(NamedTuple):
    """`blocks` has a number for the text of each block of the prompt and of the reply."""

    time: float
    session: int
    blocks: np.ndarray
    prompt_blocks: int


def chats(traffic, seconds, seed=0):
    """The calls, in order of time."""
    pick = random.Random(seed)
    sessions = itertools.count()

    def text(lengths):
        return np.arange(pick.randint(*lengths), dtype=np.uint64) + np.uint64(pick.getrandbits(56))

    systems = [text(traffic.system) for _ in range(APPS)]
    coming = [(0.0, next(sessions), None)]
    while coming[0][0] < seconds:
        time, session, history = heapq.heappop(coming)
        if history is None:
            wait = pick.expovariate(traffic.requests_per_second / traffic.mean_turns)
            heapq.heappush(coming, (time + wait, next(sessions), None))
            history = np.concatenate([systems[session % APPS], text(traffic.document)])
        reply = text(traffic.reply)
        history = np.concatenate([history, text(traffic.message), reply])
        sent = history.copy()
        clock = pick.randrange(1, 1 << 7)
        if session % APPS == 0 and traffic.has_clock(time):
            sent[2] |= np.uint64(clock << 57)
        yield Call(time, session, sent, len(history) - len(reply))
        pause = pick.lognormvariate(math.log(traffic.median_pause), 0.7)
        if pick.random() > 1 / traffic.mean_turns:
            heapq.heappush(coming, (time + pause, session, history))


def _mixed(numbers):
    numbers = numbers * np.uint64(0x9E3779B97F4A7C15)
    return (numbers ^ numbers >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)


def _tokens(blocks):
    """The text of some blocks. A clock changes only one token of its block."""
    texts, clocks = blocks & np.uint64((1 << 57) - 1), blocks >> np.uint64(57)
    tokens = _mixed(texts[:, None] * np.uint64(SIZE) + np.arange(SIZE, dtype=np.uint64))
    tokens = (tokens >> np.uint64(20)) % np.uint64(100_000)
    tokens[:, 4] += clocks
    return tokens.ravel().tolist()


class Server:
    """One engine, which serves one request at a time."""

    def __init__(self, name, blocks):
        self.stream = StreamId(name)
        self.seq = 0
        self._blocks = blocks
        self._cached = OrderedDict()
        self._requests = 0

    def serve(self, call):
        """Returns the call's hashes, how many of those hit, and the hashes that were evicted."""
        hashes = _mixed(np.cumsum(_mixed(call.blocks))).tolist()
        cached = self._cached
        hit = len(list(itertools.takewhile(cached.__contains__, hashes[: call.prompt_blocks])))
        cached.update(dict.fromkeys(reversed(hashes[hit:])))
        for block_hash in reversed(hashes[:hit]):
            cached.move_to_end(block_hash)
        too_many = len(cached) - (self._blocks - 2)
        self.seq += 2
        self._requests += 1
        return hashes, hit, [cached.popitem(last=False)[0] for _ in range(too_many)]

    def batches(self, call, served, epoch, *, describes):
        """The two batches of the call that was just served: its prefill, and its reply."""
        hashes, hit, evicted = served
        name, at = f"{self.stream.source}-{self._requests}", epoch + call.time
        prompt = hashes[: call.prompt_blocks]
        length = len(prompt) * SIZE + _TAIL_TOKENS
        tokens = _tokens(call.blocks[hit:])

        def store(start, end):
            own = tokens[(start - hit) * SIZE : (end - hit) * SIZE]
            parent = hashes[start - 1] if start else None
            return new(*hashes[start:end], parent=parent, size=SIZE, request=name, tokens=own)

        prefill = [removed(*evicted)] if evicted else []
        prefill.append(store(hit, len(prompt)))
        facts = dict(prompt_tokens=length, model="model", arrived_at=at, queue_seconds=0.0)
        prefill[-1].admission = admission_of(prompt, hit, size=SIZE, **facts)
        if describes or self._requests % 16 == 1:
            prefill.append(BlockRemoved([], engine=self._description()))
        reply = [store(depth, depth + 1) for depth in range(len(prompt), len(hashes))]
        reply.append(ended(name, length, (len(hashes) - len(prompt)) * SIZE, at=at))
        return [
            Batch(self.stream, self.seq - 2, KVEventBatch(at, prefill)),
            Batch(self.stream, self.seq - 1, KVEventBatch(at, reply)),
        ]

    def _description(self):
        managers = [{"name": "FullAttentionManager", "block_size": SIZE}]
        engine = dict(model="model", vllm="0.36.0", blocks=self._blocks, managers=managers)
        return json.dumps(engine | {"settings": {"connectors": []}})


class Fleet:
    """Servers behind a round-robin router, or behind one that keeps each session on one server."""

    def __init__(self, servers, blocks, *, by_session=False):
        self.servers = [Server(f"server{number}", blocks) for number in range(servers)]
        self.hits = []  # each call's time, prompt tokens and hit tokens
        self._by_session = by_session

    def serve(self, call):
        """Returns the server that got the call, and what `Server.serve` gave."""
        turn = call.session // APPS if self._by_session else len(self.hits)
        server = self.servers[turn % len(self.servers)]
        served = server.serve(call)
        self.hits.append((call.time, call.prompt_blocks * SIZE + _TAIL_TOKENS, served[1] * SIZE))
        return server, served

    def updates(self, calls, since=0, epoch=0.0):
        """Serve the calls. Yields what a subscriber gets from `since` on, with no history."""
        joined = set()
        for call in calls:
            server, served = self.serve(call)
            if call.time < since:
                continue
            if server not in joined:
                if server.seq > 2:
                    yield Gap(server.stream, server.seq - 2, "joined late", joined=True)
                yield Synced(server.stream)
            yield from server.batches(call, served, epoch, describes=server not in joined)
            joined.add(server)

    def hit_rate(self, since=0, calls=()):
        """In percent, of all calls from `since` on. Any `calls` are served first."""
        for call in calls:
            self.serve(call)
        later = [hit for hit in self.hits if hit[0] >= since]
        return 100 * sum(hit[2] for hit in later) / sum(hit[1] for hit in later)
