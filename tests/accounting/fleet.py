"""Overlapping chats on several of vLLM's real schedulers, to hold `plan` against."""

import contextlib
import copy
import math
import mmap
import random
from collections import Counter, deque
from typing import NamedTuple

from msgspec.structs import astuple, replace
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id

from tests.harness.connectors import connector
from tests.harness.engine import SAMPLED_TOKEN, Engine
from tests.harness.groups import full
from vllm_kvevents._recording.records import Capacity
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents._text import is_about_blocks
from vllm_kvevents.schema import Admission, AllBlocksCleared, BlockStored, decode
from vllm_kvevents.updates import Batch, StreamId, Synced

BLOCK = 16
STEP_SECONDS = 0.02


class Call(NamedTuple):
    step: int
    prompt: list[int]
    outputs: int


class Settings(NamedTuple):
    servers: int
    blocks: int
    offload_blocks: int = 0
    routing: str = "round-robin"


class Run(NamedTuple):
    """What a fleet did. The counts are the schedulers' own, at each first admission."""

    settings: Settings
    batches: list[Batch]
    prompt_tokens: int
    hit_tokens: int
    preemptions: int
    most_running: int  # on one server

    def without_records(self, *, admissions):
        """As version 0.1 of the plugin would have sent it, or with no admissions an earlier one."""
        batches = copy.deepcopy(self.batches)
        for batch in (each.batch for each in batches):
            batch.events = list(filter(is_about_blocks, batch.events))
            for event in batch.events:
                if getattr(event, "admission", None):
                    older = Admission(*astuple(event.admission)[:6])
                    event.admission = older if admissions else None
        return self._replace(batches=batches)

    def record(self, path, *, with_capacity=True):
        with RecordingWriter(path) as writer:
            for number in range(self.settings.servers):
                writer.write(Synced(StreamId(f"server-{number}")))
                if with_capacity:
                    sizes = Capacity(self.settings.blocks, BLOCK, 0, self.settings.offload_blocks)
                    writer.write_capacity(f"server-{number}", 0, sizes)
            for batch in self.batches:
                writer.write(batch)
        return path


def chats(seed, count, *, steps_between=12, pause=400):
    """Chats of 1 to 7 turns under three system prompts. A turn holds the replies before it."""
    pick = random.Random(seed)

    def text(least, most):
        return pick.choices(range(10, 50_000), k=pick.randint(least, most))

    system_prompts = [text(40, 120) for _ in range(3)]
    calls = []
    start = 0
    for _ in range(count):
        start += round(pick.expovariate(1 / steps_between))
        step, history = start, pick.choice(system_prompts)
        for _ in range(pick.randint(1, 7)):
            prompt, outputs = history + text(20, 200), pick.randint(5, 70)
            calls.append(Call(step, prompt, outputs))
            history = prompt + [SAMPLED_TOKEN] * outputs
            step += outputs + 20 + round(pick.expovariate(1 / pause))
    return sorted(calls, key=lambda call: call.step)


def serve(calls, settings, *, report_reuse="requested", groups=None):
    """Step all servers together, and give each call to one of them at its step."""
    options = dict(
        blocks=settings.blocks,
        budget=512,
        max_len=2304,
        seqs=32,
        settings={"report_reuse": report_reuse},
    )
    if settings.offload_blocks:
        tier_bytes = settings.offload_blocks * mmap.PAGESIZE
        options["connector"] = connector("OffloadingConnector", cpu_bytes_to_use=tier_bytes)
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(Engine(groups or [full(BLOCK)], **options))
            for _ in range(settings.servers)
        ]
        return _serve(deque(calls), settings, engines)


def _serve(waiting, settings, engines):
    batches, seqs, hits, requests, chosen = [], Counter(), {}, [], []
    most_running = step = 0
    while waiting or any(engine.busy for engine in engines):
        while waiting and waiting[0].step <= step:
            call = waiting.popleft()
            request = engines[0].request(call.prompt, outputs=call.outputs)
            if settings.routing == "cache-aware":
                chosen.append(_longest_prefix_with_room(request, engines, chosen))
            else:
                chosen.append(len(chosen) % len(engines))
            engines[chosen[-1]].scheduler.add_request(request)
            requests.append(request)
        for number, engine in enumerate(engines):
            if not engine.busy:
                continue
            engine.advance()
            most_running = max(most_running, len(engine.scheduler.running))
            for admitted in engine.scheduled.scheduled_new_reqs:
                hits.setdefault(admitted.req_id, admitted.num_computed_tokens)
            for batch in map(decode, engine.receive()):
                batch.ts = step * STEP_SECONDS
                for event in batch.events:
                    _set_clock(event, batch.ts)
                batches.append(Batch(StreamId(f"server-{number}"), seqs[number], batch))
                seqs[number] += 1
        step += 1
    return Run(
        settings,
        batches,
        sum(request.num_prompt_tokens for request in requests),
        sum(hits.values()),
        sum(request.num_preemptions for request in requests),
        most_running,
    )


def _set_clock(event, now):
    """By the wall clock, no two runs would agree."""
    if isinstance(event, AllBlocksCleared):
        return
    if event.admission is not None:
        event.admission = replace(event.admission, arrived_at=now, queue_seconds=0.0)
    if isinstance(event, BlockStored):
        event.load_seconds = None
    elif event.ending is not None:
        event.ending = replace(event.ending, first_token_at=now, ended_at=now)


def _longest_prefix_with_room(request, engines, chosen):
    """The policy of docs/plan.md, asking the schedulers' own pools."""
    latest = chosen[1 - 32 * len(engines) :]
    most = math.ceil(1.25 * (len(latest) + 1) / len(engines))

    def cached_blocks(number):
        find = engines[number].pools[0].cached_block_hash_to_block.get_one_block
        keys = [make_block_hash_with_group_id(each, 0) for each in request.block_hashes]
        return next((index for index, key in enumerate(keys) if find(key) is None), len(keys))

    with_room = [number for number in range(len(engines)) if latest.count(number) < most]
    return min(with_room, key=lambda number: (-cached_blocks(number), latest.count(number)))
