"""Overlapping chats on several of vLLM's real schedulers, to hold `plan` against."""

import contextlib
import copy
import json
import math
import mmap
import random
import shlex
import time
from bisect import bisect_right
from collections import Counter, deque
from typing import NamedTuple

from msgspec.structs import astuple, replace

from tests.harness.connectors import connector
from tests.harness.engine import SAMPLED_TOKEN, Engine
from tests.harness.events import is_about_blocks
from tests.harness.groups import chunked, full, mamba, sliding
from vllm_kvevents._recording.records import Capacity
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents.schema import Admission, AllBlocksCleared, BlockStored, decode
from vllm_kvevents.updates import Batch, StreamId, Synced

BLOCK = 16
STEP_SECONDS = 0.02
# Each model's groups, and its further options. vLLM schedules asynchronously by default.
ASYNC = dict(async_scheduling=True)
MODELS = {
    "full": lambda: ([full(BLOCK)], {}),
    "gpt-oss": lambda: ([sliding(BLOCK, 128), full(BLOCK)], ASYNC),
    "gemma": lambda: ([*(sliding(BLOCK, 256) for _ in range(5)), full(BLOCK)], ASYNC),
    "mamba": lambda: ([*(mamba(64) for _ in range(3)), full(64)], ASYNC),
    "mamba, match unit": lambda: ([mamba(256), full(256)], dict(hash_size=BLOCK, **ASYNC)),
    "mamba of 256": lambda: ([mamba(256), full(256)], ASYNC),
    "mamba of 256, unit 64": lambda: ([mamba(256), full(256)], dict(hash_size=64, **ASYNC)),
    "qwen3.5": lambda: ([*_mamba_groups(256), full(256)], ASYNC),
    "qwen3.5, unit 64": lambda: ([*_mamba_groups(64), full(256)], dict(hash_size=64, **ASYNC)),
    "chunked": lambda: ([chunked(BLOCK, 256), full(BLOCK)], {}),
    "speculative": lambda: ([sliding(BLOCK, 128), full(BLOCK)], dict(draft_tokens=2, **ASYNC)),
}


def _mamba_groups(grid):
    """Their kernel keeps a state inside a step, on the grid of the hits."""
    params = dict(num_prefill_checkpoint_blocks=1, prefill_checkpoint_alignment=grid)
    return [mamba(256, **params) for _ in range(3)]


class Call(NamedTuple):
    step: int
    prompt: list[int]
    outputs: int


class Settings(NamedTuple):
    servers: int
    blocks: int
    offload_blocks: int = 0
    routing: str = "round-robin"
    model: str = "full"
    retention: int | None = 0
    admission_window: int = 0
    tier_options: tuple = ()
    seqs: int = 32

    def question(self, today):
        """The options of `analysis.plan` that ask for these settings."""
        flags = []
        if self.retention != today.retention:
            flags += ["--prefix-cache-retention-interval", str(self.retention)]
        if self.admission_window != today.admission_window:
            flags += ["--cache-aware-admission-window", str(self.admission_window)]
        if self.seqs != today.seqs:
            flags += ["--max-num-seqs", str(self.seqs)]
        if self.tier_options != today.tier_options:
            flags += ["--kv-transfer-config", json.dumps(self.connector())]
        is_as_today = (self.servers, self.routing) == (today.servers, today.routing)
        return dict(
            servers=self.servers,
            blocks=self.blocks,
            offload_blocks=self.offload_blocks,
            routing="recorded" if is_as_today else self.routing,
            try_flags=[shlex.join(flags)] if flags else [],
        )

    def connector(self):
        size = {"cpu_bytes_to_use": self.offload_blocks * mmap.PAGESIZE}
        return connector("OffloadingConnector", **size, **dict(self.tier_options))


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

    def from_step(self, step):
        """What a subscriber that joined at this step would have seen."""
        batches = [each for each in self.batches if each.batch.ts >= step * STEP_SECONDS]
        events = (event for each in batches for event in each.batch.events)
        admissions = [event.admission for event in events if getattr(event, "admission", None)]
        firsts = [admission for admission in admissions if not admission.readmitted]
        return self._replace(
            batches=batches,
            prompt_tokens=sum(admission.prompt_tokens for admission in firsts),
            hit_tokens=sum(admission.hit_tokens for admission in firsts),
        )

    def without_unit_hashes(self):
        """As a plugin would have sent it whose admissions have no `unit_hashes`."""
        batches = copy.deepcopy(self.batches)
        for event in (event for each in batches for event in each.batch.events):
            if getattr(event, "admission", None):
                event.admission = replace(event.admission, unit=0, unit_hashes=())
        return self._replace(batches=batches)

    def as_of_release(self, version, *, without):
        """As engines of a vLLM release that lacks this setting would have described themselves."""
        batches = copy.deepcopy(self.batches)
        for event in (event for each in batches for event in each.batch.events):
            if getattr(event, "engine", None):
                engine = json.loads(event.engine) | {"vllm": version}
                del engine["settings"][without]
                event.engine = json.dumps(engine)
        return self._replace(batches=batches)

    def record(self, path, *, with_capacity=True, tokens=False, key=None):
        with RecordingWriter(path, tokens=tokens, key=key) as writer:
            for number in range(self.settings.servers):
                writer.write(Synced(StreamId(f"server-{number}")))
                if with_capacity:
                    sizes = Capacity(self.settings.blocks, BLOCK, 0, self.settings.offload_blocks)
                    writer.write_capacity(f"server-{number}", 0, sizes)
            for batch in self.batches:
                writer.write(copy.deepcopy(batch) if key else batch)  # a key changes the batch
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


def questions(seed, count, *, documents=12, steps_between=12.0):
    """Single questions, each on one of a few documents. They part anywhere in it."""
    pick = random.Random(seed)
    texts = [pick.choices(range(10, 50_000), k=pick.randint(900, 1500)) for _ in range(documents)]
    calls = []
    start = 0
    for _ in range(count):
        start += pick.expovariate(1 / steps_between)
        shared = pick.choice(texts)[: pick.choice((None, pick.randint(400, 900)))]
        own = pick.choices(range(10, 50_000), k=pick.randint(20, 120))
        calls.append(Call(round(start), shared + own, pick.randint(5, 70)))
    return calls


def serve(calls, settings, *, report_reuse="requested"):
    """Step all servers together, and give each call to one of them at its step."""
    groups, options = MODELS[settings.model]()
    window = settings.admission_window
    options = dict(
        options,
        retention=settings.retention,
        scheduler_flags={"cache_aware_admission_window": window} if window else {},
        blocks=settings.blocks,
        budget=512,
        max_len=2304,
        seqs=settings.seqs,
        settings={"report_reuse": report_reuse},
    )
    if settings.offload_blocks:
        options["connector"] = settings.connector()
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(Engine(groups, **options)) for _ in range(settings.servers)]
        return serve_on(engines, calls, settings)


def serve_on(engines, calls, settings):
    waiting = deque(calls)
    batches, seqs, hits, requests, chosen = [], Counter(), {}, [], []
    most_running = step = 0
    clock = []  # when each step began
    while waiting or any(engine.busy for engine in engines):
        clock.append(time.time())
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
                    _set_clock(event, clock)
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


def _set_clock(event, clock):
    """By the wall clock, no two runs would agree."""

    def by_steps(moment, within_step=0.0):
        return (bisect_right(clock, moment) - 1 + within_step) * STEP_SECONDS

    if isinstance(event, AllBlocksCleared):
        return
    if event.admission is not None and event.admission.arrived_at:
        arrived_at = by_steps(event.admission.arrived_at)
        admitted_at = by_steps(event.admission.arrived_at + event.admission.queue_seconds)
        waited = admitted_at - arrived_at
        event.admission = replace(event.admission, arrived_at=arrived_at, queue_seconds=waited)
    if isinstance(event, BlockStored):
        event.load_seconds = None
    elif event.ending is not None:
        times = {name: getattr(event.ending, name) for name in ("first_token_at", "ended_at")}
        event.ending = replace(event.ending, **{k: by_steps(at, 0.5) for k, at in times.items()})


def _longest_prefix_with_room(request, engines, chosen):
    """The policy of docs/plan.md, asking the schedulers' own pools."""
    latest = chosen[1 - 32 * len(engines) :]
    most = math.ceil(1.25 * (len(latest) + 1) / len(engines))

    def cached_tokens(number):
        cache = engines[number].scheduler.kv_cache_manager
        groups = cache.coordinator.single_type_managers
        group = next(one for one in groups if type(one).__name__ == "FullAttentionManager")
        for end in range(group.block_size, request.num_tokens, group.block_size):
            block_hash = request.block_hashes[end // engines[number].hash_size - 1]
            if not cache.block_pool.get_cached_block(block_hash, [groups.index(group)]):
                return end - group.block_size
        return (request.num_tokens - 1) // group.block_size * group.block_size

    with_room = [number for number in range(len(engines)) if latest.count(number) < most]
    return min(with_room, key=lambda number: (-cached_tokens(number), latest.count(number)))
