"""Steps one of vLLM's schedulers as an engine does, and answers for its workers.

Most steps of a reply only add a token to a block that the request already has. So the request is
paused for those steps, and then gets all their tokens at once. The request is scheduled again, at
the proper step, when it needs a new block or is about to end. In a large pool, a pause spans
several blocks, since taking a few blocks late hardly changes what the pool evicts.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import RequestStatus

NEVER = 1 << 62  # a step that never comes
_FULL_SHARE = 0.99  # of a pool
_MOST_FRUITLESS_STEPS = 8
_MOST_LATE_BLOCKS = 7  # of one request in one group
_MOST_LATE_SHARE = 0.005  # of the pool


class _ScheduledStep(NamedTuple):
    """A step that has been scheduled, and whose output the scheduler has not seen yet."""

    number: int
    scheduled: Any
    output: Any
    sampling: list[tuple[Any, int]]  # each request, and its preemptions so far


class _Pause(NamedTuple):
    until: int
    name: str
    tokens: int
    with_room: int  # how many of `tokens` fit into the blocks that the request has
    preemptions: int


def _zeros(request: Any, count: int) -> list[int]:
    return [0] * count


class SteppedScheduler:
    """Call `step` at the step `next_step`, and then take `started` and `ended`.

    Args:
        scheduler: vLLM's.
        skips: False gives each token of a reply a step.
        say: gives the next tokens of a request's reply.

    Attributes:
        next_step: the first step at which anything can happen.
        started: the requests that have got their first token.
        ended: the requests that are over.
        refused: how many requests were too long for the cache.
        fill: the share of the pool that has been used, since vLLM takes a pool's blocks in order.
        is_prefilling: the last step left a prompt part done, or its first token under way.
    """

    def __init__(
        self, scheduler: Any, *, skips: bool = True, say: Callable[[Any, int], list[int]] = _zeros
    ) -> None:
        self.scheduler = scheduler
        self._say = say
        self.next_step = NEVER
        self.started: list[Any] = []
        self.ended: list[Any] = []
        self.refused = 0
        self.is_prefilling = False
        self.fill = 0.0
        managers = scheduler.kv_cache_manager.coordinator.single_type_managers
        self._block_size = math.gcd(*(manager.block_size for manager in managers)) if skips else 1
        self._late_blocks = 0
        if skips and not scheduler.has_mamba_layers:  # Mamba keeps states only at steps' ends
            pool = scheduler.kv_cache_manager.block_pool.num_gpu_blocks
            self._late_blocks = int(_MOST_LATE_SHARE * pool / len(managers))
        self._depth = scheduler.vllm_config.max_concurrent_batches
        self._prefill_interval = scheduler.scheduler_config.prefill_schedule_interval
        self._batches: deque[_ScheduledStep] = deque()
        self._pauses: list[_Pause] = []
        self._fruitless_steps = 0

    def add(self, request: Any, now: int) -> None:
        """Queue a request that arrives after the step `now`."""
        self.scheduler.add_request(request)
        self.next_step = now + 1
        self.is_prefilling = True

    def step(self) -> None:
        """Schedule once, and finish the batches whose turn it is."""
        now = self.next_step
        scheduler = self.scheduler
        self._wake(now)
        is_throttled = now % self._prefill_interval != 0
        scheduled = scheduler.schedule(is_throttled)
        if self.fill < 1:
            self._note_fill(scheduled)
        batch = self._run_model(now, scheduled)
        self._batches.append(batch)
        self.is_prefilling = len(batch.sampling) < len(scheduled.num_scheduled_tokens)
        transfers = batch.output.kv_connector_output
        has_transfers = transfers is not None and transfers.kv_connector_worker_meta is not None
        has_transfers |= transfers is not None and bool(transfers.finished_recving)
        waiting = scheduler.get_request_counts()[1]
        may_admit = scheduled.scheduled_new_reqs or scheduled.preempted_req_ids or is_throttled
        goes_on = self.is_prefilling or has_transfers or (waiting and may_admit)
        ended = len(self.ended)
        while len(self._batches) >= (self._depth if goes_on else 1):
            self._finish(self._batches.popleft())
        if waiting and not scheduler.running and not has_transfers:
            self._note_fruitless_step()
            goes_on = True
        has_freed = len(self.ended) > ended and (waiting or scheduler.connector is not None)
        are_paused = all(request.next_decode_eligible_step for request in scheduler.running)
        if goes_on or has_freed or not are_paused:
            self.next_step = now + 1
        else:
            self.next_step = max(now + 1, self._pauses[0].until) if self._pauses else NEVER

    def _note_fill(self, scheduled: Any) -> None:
        taken = [request.block_ids for request in scheduled.scheduled_new_reqs]
        taken += filter(None, scheduled.scheduled_cached_reqs.new_block_ids)
        highest = max((max(ids, default=0) for groups in taken for ids in groups), default=0)
        pool = self.scheduler.kv_cache_manager.block_pool.num_gpu_blocks
        self.fill = max(self.fill, (highest + 1) / (_FULL_SHARE * pool))

    def _wake(self, now: int) -> None:
        while self._pauses and self._pauses[0].until <= now:
            pause = heapq.heappop(self._pauses)
            request = self.scheduler.requests.get(pause.name)
            if request is not None and request.num_preemptions == pause.preemptions:
                request.append_output_token_ids(self._say(request, pause.tokens))
                request.num_computed_tokens += pause.with_room
                request.next_decode_eligible_step = 0

    def _run_model(self, now: int, scheduled: Any) -> _ScheduledStep:
        names = list(scheduled.num_scheduled_tokens)
        tokens: list[list[int]] = []
        sampling = []
        for request in map(self.scheduler.requests.__getitem__, names):
            if request.is_prefill_chunk:
                request.next_decode_eligible_step = 0
                tokens.append([])
            else:
                request.next_decode_eligible_step = NEVER
                tokens.append(self._say(request, 1))
                sampling.append((request, request.num_preemptions))
        asked = scheduled.kv_connector_metadata
        workers = self.scheduler.parallel_config.world_size
        output = ModelRunnerOutput(
            req_ids=names,
            sampled_token_ids=tokens,
            kv_connector_output=None if asked is None else finish_transfers(asked, workers),
        )
        return _ScheduledStep(now, scheduled, output, sampling)

    def _finish(self, batch: _ScheduledStep) -> None:
        self.scheduler.update_from_output(batch.scheduled, batch.output)
        late_blocks = min(
            _MOST_LATE_BLOCKS, self._late_blocks // (len(self.scheduler.running) or 1)
        )
        for request, preemptions in batch.sampling:
            self._fruitless_steps = 0
            outputs = request.num_output_tokens
            if outputs == 1:
                self.started.append(request)
            if request.is_finished():
                self.ended.append(request)
                continue
            # The step after a prefill frees the blocks outside a window, and the step after a new
            # block frees the Mamba state before it. Freed later, those would be evicted later.
            has_new_block = request.num_computed_tokens % self._block_size == 1
            frees_next = outputs == 1 or (has_new_block and self.scheduler.has_mamba_layers)
            left = 0 if frees_next else request.max_tokens - outputs - 1
            with_room = min(left, -request.num_computed_tokens % self._block_size)
            tokens = min(left, with_room + late_blocks * self._block_size)
            until = batch.number + tokens + 1
            pause = _Pause(until, request.request_id, tokens, with_room, preemptions)
            heapq.heappush(self._pauses, pause)

    def _note_fruitless_step(self) -> None:
        """Abort a request that cannot run even alone, which would block the queue for ever."""
        self._fruitless_steps += 1
        if self._fruitless_steps > _MOST_FRUITLESS_STEPS:
            queue = self.scheduler.waiting
            request = (
                queue.peek_request() if queue else next(iter(self.scheduler.requests.values()))
            )
            self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
            self.ended.append(request)
            self.refused += 1
            self._fruitless_steps = 0


def finish_transfers(asked: Any, workers: int) -> Any:
    """The workers' answer to one of vLLM's CPU tiers: every copy is done within its step."""
    answer = KVConnectorOutput()
    if hasattr(asked, "store_jobs"):
        from vllm.distributed.kv_transfer.kv_connector.v1.offloading import common

        if done := dict.fromkeys([*asked.load_jobs, *asked.store_jobs], workers):
            answer.kv_connector_worker_meta = common.OffloadingWorkerMetadata(done)
        loads = asked.load_jobs.values()
        answer.finished_recving = {job.req_id for job in loads if not getattr(job, "sync", False)}
    else:
        from vllm.v1.simple_kv_offload.metadata import SimpleCPUOffloadWorkerMetadata

        answer.finished_recving = set(asked.load_event_to_reqs.get(asked.load_event, ()))
        if asked.store_event >= 0:
            stored = {asked.store_event: workers}
            answer.kv_connector_worker_meta = SimpleCPUOffloadWorkerMetadata(stored)
    return answer
