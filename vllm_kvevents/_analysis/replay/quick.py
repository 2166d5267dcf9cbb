"""The quick model: runs a workload through the caches of a setup, as stacks of blocks.

One run gives each request's hit at every size of the caches, as long as the routing stays the same.
"""

from array import array
from collections.abc import Callable
from functools import cached_property, partial

import numpy as np

from ..._requests.blocks import Stretch
from ..._requests.request import Request
from ..._requests.workload import CACHE_AWARE, UNLIMITED, Setup, Verb, Workload
from .lru_stack import LruStack, StackRun, hit_blocks
from .routing import Dispatcher
from .settling import Column, Columns, Replayed

_OPERATIONS_BETWEEN_PROGRESS = 4096
_MAX_KEPT_RUNS = 4  # each grows with the workload


class QuickModel:
    """Gives the replay of any setup, and runs the stacks only if no earlier run has the answer.

    Args:
        workload: the requests.
        progress: is given the fraction of each run that is done.
        tier_keeps_replies: vLLM's CPU tier by default keeps only prompts, and loads part of a
            block. If this is set, the tier keeps replies too and loads only whole blocks.
    """

    def __init__(
        self,
        workload: Workload,
        progress: Callable[[float], None] = lambda done: None,
        *,
        tier_keeps_replies: bool = False,
    ) -> None:
        self.tier_keeps_replies = tier_keeps_replies
        self.columns = Columns(workload)
        self._workload = workload
        self._progress = progress
        self._runs: list[StackedRun] = []

    def replay(self, setup: Setup) -> Replayed:
        """Each request's hit under `setup`, whose sizes are those of the real caches."""
        return self.run_for(setup).replayed(self._workload.scaled_down(setup))

    def run_for(
        self, setup: Setup, *, with_tier: bool = False, with_queues: bool = False
    ) -> "StackedRun":
        """A run that has the answer for `setup`.

        Args:
            setup: the servers.
            with_tier: the run has to answer for any size of an offload tier too.
            with_queues: the run has to answer for GPU caches in which requests queue too.
        """
        setup = self._workload.scaled_down(setup)
        with_tier |= any(setup.offload_blocks)
        smallest = 0 if with_queues else min(setup.blocks)
        for run in self._runs:
            has_sizes = run.least_size <= smallest and (run.has_tier or not with_tier)
            if has_sizes and run.has_routing_of(setup):
                return run
        # Following the queues takes a fifth of the time, and only a crowded cache has any.
        if smallest and all(run.most_held <= smallest for run in self._runs):
            run = self._run(setup, follows_tier=with_tier, follows_queues=False)
            if run.least_size <= smallest:
                return run
        return self._run(setup, follows_tier=with_tier, follows_queues=True)

    @cached_property
    def _paths(self) -> list[tuple[list[Stretch], list[Stretch]]]:
        """Each request's prompt, and its prompt with its reply."""
        path = self._workload.tree.path
        return [
            (path(request.prompt_end), path(request.end)) for request in self._workload.requests
        ]

    def _run(self, setup: Setup, *, follows_tier: bool, follows_queues: bool) -> "StackedRun":
        run = StackedRun(
            self.columns, self._paths, setup, follows_tier, follows_queues, self.tier_keeps_replies
        )
        run.serve(self._progress)
        self._runs.append(run)
        if len(self._runs) > _MAX_KEPT_RUNS:
            del self._runs[1]  # the first run is today's
        return run


def ceiling_hit_tokens(workload: Workload, *, with_tier: bool = False) -> int:
    """The hits in a cache that never loses a block. A tier also supplies a prompt's last block."""
    computed_depth: dict[int, int] = {}  # by branch
    total = 0
    computing = (Verb.ADMIT, Verb.REPLY)
    for verb, index in workload.operations:
        if verb not in computing:
            continue
        request = workload.requests[index]
        is_admission = verb is Verb.ADMIT
        cached_blocks = 0
        for branch, start, end in workload.tree.path(
            request.prompt_end if is_admission else request.end
        ):
            depth = computed_depth.get(branch, start)
            if depth < end:
                computed_depth[branch] = end
                cached_blocks += depth - start
            else:
                cached_blocks += end - start
        if is_admission and request.counts:
            limit = request.loadable_blocks if with_tier else request.hittable_blocks
            tail = request.shared_tail if workload.hit_unit < workload.block_size else 0
            total += max(min(cached_blocks, limit) * workload.block_size, tail)
    return total


class _Depths:
    """Where in its server's stack each request found its blocks, and how deep that stack was."""

    def __init__(self, requests: int) -> None:
        self.filled_sizes = array("q", bytes(8 * requests))
        self._runs = array("q")  # for each run: its request, its least size and its blocks

    def add(self, index: int, runs: list[StackRun]) -> None:
        for least_size, blocks in runs:
            self._runs.extend((index, least_size, blocks))

    def hit_blocks(self, sizes: Column) -> Column:
        """Each request's hit, given the size of its server's cache."""
        indices, least_sizes, blocks = np.asarray(self._runs).reshape(-1, 3).T
        hits = np.clip(sizes[indices] - least_sizes + 1, 0, blocks)
        return np.bincount(indices, hits, len(sizes)).astype(np.int64)

    def fills(self, sizes: Column) -> Column:
        """How full each request found its server's cache. No cache at all counts as full."""
        return np.where(sizes > 0, np.asarray(self.filled_sizes) / np.maximum(sizes, 1), 1)


class StackedRun:
    """The caches of all servers during one run, and what the run showed.

    The CPU tier gets every block as the block is computed, and evicts as the GPU does. So the tier
    is a second stack. Both stacks hold a prompt's first blocks, and the longer hit counts.

    Attributes:
        has_tier: the run answers for any size of an offload tier.
        most_held: the most blocks that running requests held at once on one server.
        least_size: the smallest GPU cache that the run answers for.
        filled_blocks: the largest GPU cache that some server filled.
        filled_tier_blocks: the largest offload tier that some server filled.
    """

    def __init__(
        self,
        columns: Columns,
        paths: list[tuple[list[Stretch], list[Stretch]]],
        setup: Setup,
        follows_tier: bool,
        follows_queues: bool,
        tier_keeps_replies: bool,
    ) -> None:
        workload = columns.workload
        self.has_tier = follows_tier
        self.most_held = self.least_size = self.filled_blocks = self.filled_tier_blocks = 0
        self._columns = columns
        self._requests = workload.requests
        self._paths = paths
        self._setup = setup
        requests_overlap = workload.today is not None  # an unlimited cache serves one at a time
        self._ignores_queues = requests_overlap and not follows_queues
        may_queue = requests_overlap and follows_queues
        self._gpus = [LruStack(is_gpu=True, may_queue=may_queue) for _ in setup.blocks]
        self._tiers = [LruStack(is_gpu=False) for _ in setup.blocks] if follows_tier else []
        self._tier_keeps_replies = tier_keeps_replies
        self._dispatcher = Dispatcher(workload, setup)
        self._server_of = array("q", bytes(8 * len(self._requests)))
        self._on_gpu = _Depths(len(columns))
        self._in_tier = _Depths(len(columns))
        self._began_warm = bytearray(len(columns))

    def serve(self, progress: Callable[[float], None]) -> None:
        """Run all operations. The stacks are dropped afterwards."""
        handlers: list[Callable[[int], None]] = [
            partial(self._change_server, verb) for verb in Verb
        ]
        handlers[Verb.ADMIT :] = self._admit, self._reply, self._finish
        operations = self._columns.workload.operations
        for start in range(0, len(operations), _OPERATIONS_BETWEEN_PROGRESS):
            progress(start / len(operations))
            for verb, subject in operations[start : start + _OPERATIONS_BETWEEN_PROGRESS]:
                handlers[verb](subject)
        self.most_held = max(gpu.most_held for gpu in self._gpus)
        self.least_size = self.most_held if self._ignores_queues else 0
        self.filled_blocks = max(gpu.fills for gpu in self._gpus)
        self.filled_tier_blocks = max((tier.fills for tier in self._tiers), default=0)
        self._gpus, self._tiers = [], []

    def has_routing_of(self, setup: Setup) -> bool:
        """Whether each request would go to the same server under `setup` as it did in this run."""
        if setup == self._setup or len(setup.blocks) == len(self._setup.blocks) == 1:
            return setup.servers == self._setup.servers
        is_alike = (setup.servers, setup.routing) == (self._setup.servers, self._setup.routing)
        return is_alike and setup.routing != CACHE_AWARE

    def replayed(self, setup: Setup) -> Replayed:
        """The hits with the sizes of `setup`."""
        servers = np.asarray(self._server_of)[: len(self._columns)]
        sizes = np.array(setup.blocks)[servers]
        hits = self._on_gpu.hit_blocks(sizes)
        fills = self._on_gpu.fills(sizes)
        if any(setup.offload_blocks):
            tier_sizes = np.array(setup.offload_blocks)[servers]
            hits = np.maximum(hits, self._in_tier.hit_blocks(tier_sizes))
            fills = np.minimum(fills, self._in_tier.fills(tier_sizes))
        gpu_has_room = self.filled_blocks < min(setup.blocks) < UNLIMITED
        tier_has_room = self.filled_tier_blocks < min(setup.offload_blocks) < UNLIMITED
        return Replayed(
            self._columns,
            hits * self._columns.workload.block_size,
            np.where(np.asarray(self._began_warm), fills, 1),
            self._dispatcher.imbalance(),
            filled=not (gpu_has_room or tier_has_room),
        )

    def _admit(self, index: int) -> None:
        request = self._requests[index]
        path, _ = self._paths[index]
        hit_on = partial(self._hit_on, path, request.hittable_blocks)
        server = self._server_of[index] = self._dispatcher.route(request, path, hit_on)
        gpu = self._gpus[server]
        if request.is_routed and server in self._dispatcher.warm_servers:
            self._began_warm[index] = True
            self._on_gpu.filled_sizes[index] = gpu.fills
            if self._tiers:
                self._in_tier.filled_sizes[index] = self._tiers[server].fills
        if request.counts:
            self._count(index, server, path, request)
        gpu.running += 1
        gpu.hold(path)
        if self._tiers:
            self._tiers[server].hold(path)

    def _hit_on(self, path: list[Stretch], limit: int, server: int) -> int:
        hit = hit_blocks(self._gpus[server].look_up(path, limit), self._setup.blocks[server])
        tier_size = self._setup.offload_blocks[server]
        if tier_size:
            return max(hit, hit_blocks(self._tiers[server].look_up(path, limit), tier_size))
        return hit

    def _count(self, index: int, server: int, path: list[Stretch], request: Request) -> None:
        self._on_gpu.add(index, self._gpus[server].look_up(path, request.hittable_blocks))
        if self._tiers:
            limit = request.hittable_blocks if self._tier_keeps_replies else request.loadable_blocks
            self._in_tier.add(index, self._tiers[server].look_up(path, limit))

    def _reply(self, index: int) -> None:
        server = self._server_of[index]
        _, whole = self._paths[index]
        self._gpus[server].hold(whole, as_copies=True)
        if self._tiers and self._tier_keeps_replies:
            self._tiers[server].hold(whole)
        self._dispatcher.note(whole, server)

    def _finish(self, index: int) -> None:
        request = self._requests[index]
        server = self._server_of[index]
        prompt, whole = self._paths[index]
        gpu = self._gpus[server]
        gpu.running -= 1
        if request.unnamed_blocks:
            gpu.add_unnamed(request.unnamed_blocks)
        gpu.release(prompt)
        if self._tiers:
            self._tiers[server].release(prompt)
        if request.end != request.prompt_end:
            gpu.release(whole)
            if self._tiers and self._tier_keeps_replies:
                self._tiers[server].release(whole)

    def _change_server(self, verb: Verb, recorded_server: int) -> None:
        for server in self._dispatcher.emptied_by(verb, recorded_server):
            self._gpus[server].clear()
            if self._tiers and verb is not Verb.CLEAR:
                self._tiers[server].clear()
