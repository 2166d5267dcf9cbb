"""The quick model: runs a workload through the caches of a setup, as stacks of blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ..._requests.blocks import Stretch
from ..._requests.request import Request
from ..._requests.workload import CACHE_AWARE, Setup, Verb, Workload
from .lru_stack import Curve, LruStack, hit_blocks
from .routing import Dispatcher

_OPERATIONS_BETWEEN_PROGRESS = 4096
_MAX_KEPT_OUTCOMES = 4  # each has curves, which grow with the workload


@dataclass(frozen=True)
class QuickOutcome:
    """What one replay on the quick model showed.

    Attributes:
        hit_blocks: the blocks that the requests that count reused or loaded.
        imbalance: the busiest server's requests, over the mean.
        size_curve: the hits at any other GPU size, if each request goes to the same server.
        tier_curve: the same for the offload tier, if the replay followed a tier.
        fills: the largest GPU cache that some server filled.
        fills_tier: the largest offload tier that some server filled.
        most_held: the most blocks that running requests held at once on one server.
        least_size: the smallest GPU cache for which these figures are right.
    """

    hit_blocks: int
    imbalance: float
    size_curve: Curve
    tier_curve: Curve | None
    fills: int
    fills_tier: int
    most_held: int
    least_size: int


class QuickModel:
    """Gives the outcome of any setup, and replays only if no earlier curve has the answer.

    Args:
        workload: the requests.
        progress: is given the fraction of each replay that is done.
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
        self._workload = workload
        self._progress = progress
        self._outcomes: dict[Setup, QuickOutcome] = {}

    def outcome(self, setup: Setup) -> QuickOutcome:
        """The outcome of `setup`. Its curves may come from a setup that differs in one size."""
        for known_setup, outcome in self._outcomes.items():
            hits = _read_off(setup, known_setup, outcome)
            if hits is not None:
                return replace(outcome, hit_blocks=hits)
        has_tier = any(setup.offload_blocks)
        # Following the queues takes a fifth of the time, and only a crowded cache has any.
        if all(min(setup.blocks) >= known.most_held for known in self._outcomes.values()):
            outcome = self._replay(setup, follows_tier=has_tier, follows_queues=False)
            if min(setup.blocks) >= outcome.least_size:
                return outcome
        return self._replay(setup, follows_tier=has_tier)

    def outcome_with_curves(self, setup: Setup, *, with_tier_curve: bool) -> QuickOutcome:
        """The outcome of `setup`, with curves that keep all other settings of `setup`."""
        outcome = self._outcomes.get(setup)
        if outcome and not outcome.least_size and (outcome.tier_curve or not with_tier_curve):
            return outcome
        return self._replay(setup, follows_tier=with_tier_curve or any(setup.offload_blocks))

    def _replay(
        self, setup: Setup, *, follows_tier: bool, follows_queues: bool = True
    ) -> QuickOutcome:
        stacks = _Stacks(
            self._workload, setup, follows_tier, follows_queues, self.tier_keeps_replies
        )
        operations = self._workload.operations
        for start in range(0, len(operations), _OPERATIONS_BETWEEN_PROGRESS):
            self._progress(start / len(operations))
            for verb, subject in operations[start : start + _OPERATIONS_BETWEEN_PROGRESS]:
                stacks.handlers[verb](subject)
        self._outcomes[setup] = stacks.outcome()
        if len(self._outcomes) > _MAX_KEPT_OUTCOMES:
            del self._outcomes[list(self._outcomes)[1]]  # the first outcome is today's
        return self._outcomes[setup]


def _read_off(wanted: Setup, known: Setup, outcome: QuickOutcome) -> int | None:
    """The hits of the wanted setup, if the outcome of the known setup tells them."""
    if wanted == known:
        return outcome.hit_blocks
    if wanted.servers != known.servers or min(wanted.blocks) < outcome.least_size:
        return None
    may_route_otherwise = wanted.routing != known.routing or wanted.routing == CACHE_AWARE
    if may_route_otherwise and len(wanted.blocks) > 1:
        return None
    if wanted.offload_blocks == known.offload_blocks and len(set(wanted.blocks)) == 1:
        return outcome.size_curve.hit_blocks(wanted.blocks[0])
    tier_curve = outcome.tier_curve
    if tier_curve and wanted.blocks == known.blocks and len(set(wanted.offload_blocks)) == 1:
        return tier_curve.hit_blocks(wanted.offload_blocks[0])
    return None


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
            total += max(min(cached_blocks, limit) * workload.block_size, request.shared_tail)
    return total


class _Stacks:
    """The caches of all servers during one replay.

    The CPU tier gets every block as the block is computed, and evicts as the GPU does. So the tier
    is a second stack. Both stacks hold a prompt's first blocks, and the longer hit counts.
    """

    def __init__(
        self,
        workload: Workload,
        setup: Setup,
        follows_tier: bool,
        follows_queues: bool,
        tier_keeps_replies: bool,
    ) -> None:
        self.handlers: dict[Verb, Callable[[int], None]] = {
            **{verb: partial(self._change_server, verb) for verb in Verb},
            Verb.ADMIT: self._admit,
            Verb.REPLY: self._reply,
            Verb.FINISH: self._finish,
        }
        self._requests = workload.requests
        self._tree = workload.tree
        self._setup = setup
        requests_overlap = workload.today is not None  # an unlimited cache serves one at a time
        self._ignores_queues = requests_overlap and not follows_queues
        may_queue = requests_overlap and follows_queues
        self._gpus = [LruStack(is_gpu=True, may_queue=may_queue) for _ in setup.blocks]
        self._tiers = [LruStack(is_gpu=False) for _ in setup.blocks] if follows_tier else []
        self._tier_keeps_replies = tier_keeps_replies
        self._dispatcher = Dispatcher(workload, setup)
        self._running: dict[int, tuple[int, list[Stretch]]] = {}  # server and prompt, by request
        self._hit_blocks = 0
        self._size_curve = Curve()
        self._tier_curve = Curve()

    def outcome(self) -> QuickOutcome:
        most_held = max(gpu.most_held for gpu in self._gpus)
        return QuickOutcome(
            self._hit_blocks,
            self._dispatcher.imbalance(),
            self._size_curve,
            self._tier_curve if self._tiers else None,
            max(gpu.fills for gpu in self._gpus),
            max((tier.fills for tier in self._tiers), default=0),
            most_held,
            least_size=most_held if self._ignores_queues else 0,
        )

    def _admit(self, index: int) -> None:
        request = self._requests[index]
        path = self._tree.path(request.prompt_end)
        hit_on = partial(self._hit_on, path, request.hittable_blocks)
        server = self._dispatcher.route(request, path, hit_on)
        if request.counts:
            self._count(server, path, request)
        self._running[index] = (server, path)
        self._gpus[server].running += 1
        self._gpus[server].hold(path)
        if self._tiers:
            self._tiers[server].hold(path)

    def _hit_on(self, path: list[Stretch], limit: int, server: int) -> int:
        hit = hit_blocks(self._gpus[server].look_up(path, limit), self._setup.blocks[server])
        tier_size = self._setup.offload_blocks[server]
        if tier_size:
            return max(hit, hit_blocks(self._tiers[server].look_up(path, limit), tier_size))
        return hit

    def _count(self, server: int, path: list[Stretch], request: Request) -> None:
        on_gpu = self._gpus[server].look_up(path, request.hittable_blocks)
        gpu_hit = hit_blocks(on_gpu, self._setup.blocks[server])
        tier_hit = 0
        if self._tiers:
            limit = request.hittable_blocks if self._tier_keeps_replies else request.loadable_blocks
            in_tier = self._tiers[server].look_up(path, limit)
            tier_hit = hit_blocks(in_tier, self._setup.offload_blocks[server])
            self._tier_curve.add(in_tier, gpu_hit)
        self._size_curve.add(on_gpu, tier_hit)
        self._hit_blocks += max(gpu_hit, tier_hit)

    def _reply(self, index: int) -> None:
        server, _ = self._running[index]
        path = self._tree.path(self._requests[index].end)
        self._gpus[server].hold(path, as_copies=True)
        if self._tiers and self._tier_keeps_replies:
            self._tiers[server].hold(path)
        self._dispatcher.note(path, server)

    def _finish(self, index: int) -> None:
        request = self._requests[index]
        server, prompt = self._running.pop(index)
        gpu = self._gpus[server]
        gpu.running -= 1
        if request.unnamed_blocks:
            gpu.add_unnamed(request.unnamed_blocks)
        gpu.release(prompt)
        if self._tiers:
            self._tiers[server].release(prompt)
        if request.end != request.prompt_end:
            whole = self._tree.path(request.end)
            gpu.release(whole)
            if self._tiers and self._tier_keeps_replies:
                self._tiers[server].release(whole)

    def _change_server(self, verb: Verb, recorded_server: int) -> None:
        for server in self._dispatcher.emptied_by(verb, recorded_server):
            self._gpus[server].clear()
            if self._tiers and verb is not Verb.CLEAR:
                self._tiers[server].clear()
