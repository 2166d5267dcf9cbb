"""`Schedulers` in a process that has vLLM. Replays run in one fork for each usable core."""

import gc
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import vllm

from ..._analysis.replay.schedulers import ParsedFlags, ReplayError, Served, as_flags
from ..._cache.layout import EngineDescription
from ..._requests.workload import RECORDED, Operation, Setup, Verb, Workload
from . import flags, limits
from .build import build_scheduler
from .fleet import Fleet
from .stepping import SteppedScheduler

MAX_POOL_BLOCKS = 20_000_000  # at once, in all processes
# A worker's own memory, with a margin over what was measured.
_WORKER_BYTES = 100_000_000
_SERVER_BYTES = 100_000
_POOL_BLOCK_BYTES = 350
_TIER_BLOCK_BYTES = 750
_PROGRESS_SECONDS = 0.2


class _Job(NamedTuple):
    """A setup, with the steps of all its servers or of one server that is independent."""

    setup: Setup
    operations: list[Operation]


class _Done(NamedTuple):
    hit_tokens: Mapping[int, int] = {}
    fills: Mapping[int, float] = {}
    served: Sequence[int] = ()
    filled: bool = False
    refused: int = 0
    error: str | None = None


class LocalSchedulers:
    """Replays on this process's vLLM. With `skips` False, each token of a reply takes a step."""

    def __init__(self, *, skips: bool = True) -> None:
        self._skips = skips

    def release(self) -> str:
        """The installed vLLM's version."""
        return str(vllm.__version__)

    def read_flags(self, text: str, engine: EngineDescription, block_size: int) -> ParsedFlags:
        """Parse flags for this engine, or raise a `UserError` that names a bad flag."""
        return flags.read_flags(text, engine, block_size)

    def replay(
        self, workload: Workload, setups: Sequence[Setup], progress: Callable[[float], None]
    ) -> list[Served]:
        """Serve the workload under each setup."""
        jobs = {setup: _jobs(workload, setup) for setup in setups}
        try:
            job_set = _JobSet(
                workload, [job for some in jobs.values() for job in some], self._skips
            )
            done = iter(job_set.run(progress))
        except BrokenProcessPool:
            raise ReplayError(
                "a replay's worker was killed, perhaps because memory ran out"
            ) from None
        except MemoryError:
            raise ReplayError("a replay ran out of memory") from None
        except OSError as error:
            raise ReplayError(f"the replays' workers did not start: {error}") from None
        served = {setup: _added_up([next(done) for _ in some]) for setup, some in jobs.items()}
        return [served[setup] for setup in setups]


def _jobs(workload: Workload, setup: Setup) -> list[_Job]:
    if setup.routing != RECORDED or len(setup.blocks) == 1:
        return [_Job(setup, workload.operations)]
    by_server: list[list[Operation]] = [[] for _ in setup.blocks]
    for step in workload.operations:
        is_a_request = step.verb >= Verb.ADMIT
        server = workload.requests[step.subject].server_index if is_a_request else step.subject
        by_server[server].append(step)
    return [_Job(setup, steps) for steps in by_server]


def _added_up(parts: list[_Done]) -> Served:
    if errors := [part.error for part in parts if part.error]:
        return Served(error=errors[0])
    served = [sum(counts) for counts in zip(*(part.served for part in parts), strict=True)]
    return Served(
        {index: hit for part in parts for index, hit in part.hit_tokens.items()},
        {index: fill for part in parts for index, fill in part.fills.items()},
        max(served) * len(served) / sum(served),
        any(part.filled for part in parts),
        sum(part.refused for part in parts),
    )


class _JobSet:
    """Jobs on one workload. The forked processes inherit the set, so nothing large is sent."""

    def __init__(self, workload: Workload, jobs: list[_Job], skips: bool) -> None:
        self._workload = workload
        self._jobs = jobs
        self._skips = skips
        self._arrived = multiprocessing.RawArray("q", len(jobs))
        lengths = [request.prompt_tokens + request.sampled_tokens for request in workload.requests]
        self._longest = max(lengths) + 1
        managers = workload.engines[-1].managers
        blocks_of_a_token = sum(1 / manager.block_size for manager in managers)
        self._all_blocks = int(sum(lengths) * blocks_of_a_token) + 8 * len(lengths) * len(managers)
        self._longest_blocks = int(self._longest * blocks_of_a_token) + 8 * len(managers)

    def run(self, progress: Callable[[float], None]) -> list[_Done]:
        total = sum(step.verb is Verb.ADMIT for job in self._jobs for step in job.operations)
        processes = self._worker_count()
        paces = [(any(job.setup.offload_blocks), len(job.operations)) for job in self._jobs]
        slowest_first = sorted(range(len(paces)), key=paces.__getitem__, reverse=True)
        fork = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(processes, fork, _adopt, (self,)) as pool:
            futures = {number: pool.submit(_serve, number) for number in slowest_first}
            while wait(futures.values(), _PROGRESS_SECONDS).not_done:
                progress(sum(self._arrived) / total)
        return [futures[number].result() for number in range(len(futures))]

    def serve(self, number: int) -> _Done:
        job = self._jobs[number]
        try:
            return self._serve(number, job)
        except MemoryError:
            raise
        except Exception as error:  # vLLM raises nothing narrower
            flagged = f" with {as_flags(job.setup.flags)}" if job.setup.flags else ""
            return _Done(error=f"vLLM cannot run this setup{flagged}: {flags.cause_of(error)}")

    def _serve(self, number: int, job: _Job) -> _Done:
        if self._pool_blocks(job) > MAX_POOL_BLOCKS:
            return _Done(error=f"a replay on vLLM takes {MAX_POOL_BLOCKS:,} blocks at most")
        workload = self._workload
        setup = job.setup
        tried = flags.settings_of(setup.flags)
        if tried.get("max_model_len", self._longest) < self._longest - 1:
            return _Done(error=f"--max-model-len would refuse {self._longest - 1:,} tokens")
        is_as_recorded = workload.today is not None and workload.today.servers == setup.servers
        has_tier = workload.today is not None and any(workload.today.offload_blocks)

        def start(server: int) -> SteppedScheduler:
            scheduler: Any = build_scheduler(
                workload.engines[server if is_as_recorded else -1],
                tried,
                blocks=self._usable(setup.blocks[server], setup),
                offload_blocks=self._usable(setup.offload_blocks[server], setup),
                longest=self._longest,
                has_tier_today=has_tier,
            )
            return SteppedScheduler(scheduler, skips=self._skips)

        def count_one() -> None:
            self._arrived[number] += 1

        gc.collect()  # the last job's pools
        gc.disable()  # collections that walk this job's pools would take a third of the time
        fleet = Fleet(workload, setup, start)
        fleet.serve(job.operations, count_one)
        return _Done(fleet.hit_tokens, fleet.fills, fleet.served, fleet.filled, fleet.refused)

    def _worker_count(self) -> int:
        """How many workers the cores allow, and the memory if every worker has the largest job."""
        jobs = [job for job in self._jobs if self._pool_blocks(job) <= MAX_POOL_BLOCKS]
        most_blocks = max(map(self._pool_blocks, jobs), default=1)
        wanted = min(limits.usable_cores(), len(self._jobs), MAX_POOL_BLOCKS // most_blocks)
        most_bytes = max(map(self._bytes, jobs), default=_WORKER_BYTES)
        return limits.count_that_fits(wanted, most_bytes, "a replay")

    def _bytes(self, job: _Job) -> int:
        """The most memory that a worker takes for the job."""
        setup = job.setup
        tiers = [self._usable(size, setup) for size in setup.offload_blocks]
        if setup.routing == RECORDED:  # the job has one server
            tiers = [max(tiers)]
        caches = self._pool_blocks(job) * _POOL_BLOCK_BYTES + sum(tiers) * _TIER_BLOCK_BYTES
        return _WORKER_BYTES + len(tiers) * _SERVER_BYTES + caches

    def _usable(self, size: int, setup: Setup) -> int:
        """A cache's size, less any blocks that the workload could not come to use."""
        share = 1 if setup.routing == RECORDED else min(1, 3 / setup.servers)
        return min(size, int(share * self._all_blocks) + 2 * self._longest_blocks)

    def _pool_blocks(self, job: _Job) -> int:
        sizes = [self._usable(size, job.setup) for size in job.setup.blocks]
        return max(sizes) if job.setup.routing == RECORDED else sum(sizes)


_job_set: _JobSet  # in a forked process


def _adopt(job_set: _JobSet) -> None:
    global _job_set
    _job_set = job_set
    gc.freeze()


def _serve(number: int) -> _Done:
    return _job_set.serve(number)
