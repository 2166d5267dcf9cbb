"""The quick model: runs a workload through the caches of a setup, as stacks of blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from .lru_stack import Curve, LruStack, hit_blocks
from .prefix_tree import Stretch
from .routing import Dispatcher
from .setups import CACHE_AWARE, Setup
from .workload import Action, Demand, Workload

_STEPS_BETWEEN_PROGRESS = 4096
_MAX_KEPT_OUTCOMES = 4  # each has curves, which grow with the workload


@dataclass(frozen=True)
class Outcome:
    """What one replay showed.

    Attributes:
        hit_blocks: reused or loaded by the requests that count.
        imbalance: the busiest server's requests, over the mean.
        size_curve: the hits at any other GPU size, if each request goes to the same server.
        tier_curve: the same for the offload tier, if it was followed.
        fills: the largest GPU cache that some server filled.
        fills_tier: the same for the offload tier.
        most_held: the most blocks that requests held at once on one server.
        least_size: the smallest GPU cache that these figures are right for.
    """

    hit_blocks: int
    imbalance: float
    size_curve: Curve
    tier_curve: Curve | None
    fills: int
    fills_tier: int
    most_held: int
    least_size: int


class Replayer:
    """Gives the outcome of any setup, and replays only if no earlier curve has the answer.

    Args:
        workload: the requests.
        progress: is given the fraction of each replay that is done.
        tier_keeps_replies: vLLM's CPU tier by default keeps only prompts, and loads part of a
            block. With this, the tier keeps replies too and loads only whole blocks.
    """

    def __init__(
        self,
        workload: Workload,
        progress: Callable[[float], None] = lambda done: None,
        *,
        tier_keeps_replies: bool = False,
    ) -> None:
        self._workload = workload
        self._progress = progress
        self.tier_keeps_replies = tier_keeps_replies
        self._outcomes: dict[Setup, Outcome] = {}

    def outcome(self, setup: Setup) -> Outcome:
        """The outcome of `setup`. Its curves may be those of a setup that differs in a size."""
        for known, outcome in self._outcomes.items():
            hits = _read_off(setup, known, outcome)
            if hits is not None:
                return replace(outcome, hit_blocks=hits)
        has_tier = any(setup.offload_blocks)
        # Following the queues takes a fifth of the time, and only a crowded cache has any.
        if all(min(setup.blocks) >= each.most_held for each in self._outcomes.values()):
            outcome = self._replay(setup, follow_tier=has_tier, follow_queues=False)
            if min(setup.blocks) >= outcome.least_size:
                return outcome
        return self._replay(setup, follow_tier=has_tier)

    def with_curves(self, setup: Setup, *, tier: bool) -> Outcome:
        """The outcome of `setup` with its own size curve and, if `tier`, its own tier curve."""
        outcome = self._outcomes.get(setup)
        if outcome is None or outcome.least_size or (tier and outcome.tier_curve is None):
            outcome = self._replay(setup, follow_tier=tier or any(setup.offload_blocks))
        return outcome

    def _replay(self, setup: Setup, *, follow_tier: bool, follow_queues: bool = True) -> Outcome:
        fleet = _Fleet(self._workload, setup, follow_tier, follow_queues, self.tier_keeps_replies)
        steps = self._workload.steps
        for start in range(0, len(steps), _STEPS_BETWEEN_PROGRESS):
            self._progress(start / len(steps))
            for action, subject in steps[start : start + _STEPS_BETWEEN_PROGRESS]:
                fleet.actions[action](subject)
        self._outcomes[setup] = fleet.outcome()
        if len(self._outcomes) > _MAX_KEPT_OUTCOMES:
            del self._outcomes[list(self._outcomes)[1]]  # the first is today's
        return self._outcomes[setup]


def _read_off(wanted: Setup, known: Setup, outcome: Outcome) -> int | None:
    """The hits of `wanted`, if the outcome of `known` tells them."""
    if wanted == known:
        return outcome.hit_blocks
    if wanted.servers != known.servers or min(wanted.blocks) < outcome.least_size:
        return None
    if len(wanted.blocks) > 1 and (
        wanted.routing != known.routing or wanted.routing == CACHE_AWARE
    ):
        return None  # the requests would go to other servers
    if wanted.offload_blocks == known.offload_blocks and len(set(wanted.blocks)) == 1:
        return outcome.size_curve.hit_blocks(wanted.blocks[0])
    tier_curve = outcome.tier_curve
    if tier_curve and wanted.blocks == known.blocks and len(set(wanted.offload_blocks)) == 1:
        return tier_curve.hit_blocks(wanted.offload_blocks[0])
    return None


def ceiling_hit_tokens(workload: Workload, *, with_tier: bool = False) -> int:
    """The hits with one cache that never loses a block. A tier also supplies a prompt's last."""
    known_to: dict[int, int] = {}  # for each branch, the depth up to which it has been computed
    total = 0
    computing = (Action.ADMIT, Action.REPLY)
    for action, subject in workload.steps:
        if action not in computing:
            continue
        request = workload.requests[subject]
        is_admission = action is Action.ADMIT
        hit = 0
        position = request.prompt if is_admission else request.end
        for branch, start, end in workload.tree.path(position):
            known = known_to.get(branch, start)
            if known < end:
                known_to[branch] = end
                hit += known - start
            else:
                hit += end - start
        if is_admission and request.counts:
            blocks = min(hit, request.loadable if with_tier else request.hittable)
            total += max(blocks * workload.block_size, request.shared_tail)
    return total


class _Fleet:
    """The caches during one replay.

    The CPU tier gets every block as it is computed and evicts as the GPU does, so it is a second
    stack. Both hold a prompt's first blocks, and the hit is the longer of the two.
    """

    def __init__(
        self,
        workload: Workload,
        setup: Setup,
        follow_tier: bool,
        follow_queues: bool,
        tier_keeps_replies: bool,
    ) -> None:
        self.actions: dict[Action, Callable[[int], None]] = {
            **{action: partial(self._change, action) for action in Action},
            Action.ADMIT: self._admit,
            Action.REPLY: self._reply,
            Action.FINISH: self._finish,
        }
        self._requests = workload.requests
        self._tree = workload.tree
        self._setup = setup
        overlaps = workload.today is not None  # a trace's requests do not
        self._ignores_queues = overlaps and not follow_queues
        may_queue = overlaps and follow_queues
        self._gpus = [LruStack(is_gpu=True, may_queue=may_queue) for _ in setup.blocks]
        self._tiers = [LruStack(is_gpu=False) for _ in setup.blocks] if follow_tier else []
        self._tier_keeps_replies = tier_keeps_replies
        self._dispatcher = Dispatcher(workload, setup)
        self._running: dict[int, tuple[int, list[Stretch]]] = {}  # server and prompt, by request
        self._hit_blocks = 0
        self._size_curve = Curve()
        self._tier_curve = Curve()

    def outcome(self) -> Outcome:
        most_held = max(gpu.most_held for gpu in self._gpus)
        return Outcome(
            self._hit_blocks,
            self._dispatcher.imbalance(),
            self._size_curve,
            self._tier_curve if self._tiers else None,
            max(gpu.fills for gpu in self._gpus),
            max((tier.fills for tier in self._tiers), default=0),
            most_held,
            least_size=most_held if self._ignores_queues else 0,
        )

    def _admit(self, number: int) -> None:
        request = self._requests[number]
        path = self._tree.path(request.prompt)
        server = self._dispatcher.route(request, path, partial(self._hit, path, request.hittable))
        if request.counts:
            self._count(server, path, request)
        self._running[number] = (server, path)
        self._gpus[server].running += 1
        self._gpus[server].hold(path)
        if self._tiers:
            self._tiers[server].hold(path)

    def _hit(self, path: list[Stretch], limit: int, server: int) -> int:
        hit = hit_blocks(self._gpus[server].look_up(path, limit), self._setup.blocks[server])
        tier_size = self._setup.offload_blocks[server]
        if tier_size:
            return max(hit, hit_blocks(self._tiers[server].look_up(path, limit), tier_size))
        return hit

    def _count(self, server: int, path: list[Stretch], request: Demand) -> None:
        gpu_runs = self._gpus[server].look_up(path, request.hittable)
        gpu_hit = hit_blocks(gpu_runs, self._setup.blocks[server])
        tier_hit = 0
        if self._tiers:
            limit = request.hittable if self._tier_keeps_replies else request.loadable
            tier_runs = self._tiers[server].look_up(path, limit)
            tier_hit = hit_blocks(tier_runs, self._setup.offload_blocks[server])
            self._tier_curve.add(tier_runs, gpu_hit)
        self._size_curve.add(gpu_runs, tier_hit)
        self._hit_blocks += max(gpu_hit, tier_hit)

    def _reply(self, number: int) -> None:
        server, _ = self._running[number]
        path = self._tree.path(self._requests[number].end)
        self._gpus[server].hold(path, as_copies=True)
        if self._tiers and self._tier_keeps_replies:
            self._tiers[server].hold(path)
        self._dispatcher.note(path, server)

    def _finish(self, number: int) -> None:
        request = self._requests[number]
        server, prompt = self._running.pop(number)
        gpu = self._gpus[server]
        gpu.running -= 1
        if request.unnamed_blocks:
            gpu.add_unnamed(request.unnamed_blocks)
        gpu.release(prompt)
        if self._tiers:
            self._tiers[server].release(prompt)
        if request.end != request.prompt:
            whole = self._tree.path(request.end)
            gpu.release(whole)
            if self._tiers and self._tier_keeps_replies:
                self._tiers[server].release(whole)

    def _change(self, action: Action, recorded: int) -> None:
        for server in self._dispatcher.emptied_by(action, recorded):
            self._gpus[server].clear()
            if self._tiers and action is not Action.CLEAR:
                self._tiers[server].clear()
