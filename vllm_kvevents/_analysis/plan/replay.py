"""Routes a workload to the caches of a setup, and runs it through them."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from .lru_stack import Curve, LruStack, hit_blocks
from .setups import CACHE_AWARE, RECORDED, Setup
from .workload import Action, Demand, Stretch, Workload

LOAD_BOUND = 1.25
WINDOW_REQUESTS_PER_SERVER = 32
_STEPS_BETWEEN_PROGRESS = 4096
_MAX_KEPT_OUTCOMES = 4  # each has curves, which grow with the workload


class CacheAwareRouter:
    """Sends each request to the server with the longest hit, among those that have room.

    A server has room while its load, with this request, stays within 1.25 times the mean, rounded
    up. Load is its number of the latest requests, 32 for each server of the fleet. Ties go to the
    server with the least load, and then to the one with the lowest number.
    """

    def __init__(self, servers: int) -> None:
        self._loads = [0] * servers
        self._latest: deque[int] = deque()
        self._visitors: dict[int, set[int]] = {}  # the servers that have had each branch

    def route(self, path: list[Stretch], hit_blocks_on: Callable[[int], int]) -> int:
        """Choose a server for a prompt, given a way to ask for its hit on each."""
        loads = self._loads
        if len(self._latest) == WINDOW_REQUESTS_PER_SERVER * len(loads):
            loads[self._latest.popleft()] -= 1
        most_load = math.ceil(LOAD_BOUND * (len(self._latest) + 1) / len(loads))
        server = self._longest_hit(path, hit_blocks_on, most_load)
        if server is None:
            server = loads.index(min(loads))
        loads[server] += 1
        self._latest.append(server)
        return server

    def note(self, path: list[Stretch], server: int) -> None:
        """Learn that a server has had these blocks."""
        for branch, _, _ in path:
            self._visitors.setdefault(branch, set()).add(server)

    def _longest_hit(
        self, path: list[Stretch], hit_blocks_on: Callable[[int], int], most_load: int
    ) -> int | None:
        """Works from the prompt's end, where few servers have to be asked."""
        loads = self._loads
        hits: dict[int, int] = {}
        for branch, start, end in reversed(path):
            best = None
            best_hit = start
            for server in sorted(sorted(self._visitors.get(branch, ())), key=loads.__getitem__):
                if loads[server] >= most_load or best_hit == end:
                    break
                if server not in hits:
                    hits[server] = hit_blocks_on(server)
                if hits[server] > best_hit:
                    best = server
                    best_hit = hits[server]
            if best is not None:
                return best
        return None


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
    """

    hit_blocks: int
    imbalance: float
    size_curve: Curve
    tier_curve: Curve | None
    fills: int
    fills_tier: int
    most_held: int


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
        self._tier_keeps_replies = tier_keeps_replies
        self._outcomes: dict[Setup, Outcome] = {}

    def outcome(self, setup: Setup) -> Outcome:
        """The outcome of `setup`. Its curves may be those of a setup that differs in a size."""
        for known, outcome in self._outcomes.items():
            hits = _read_off(setup, known, outcome)
            if hits is not None:
                return replace(outcome, hit_blocks=hits)
        return self._replay(setup, follow_tier=any(setup.offload_blocks))

    def with_curves(self, setup: Setup, *, tier: bool) -> Outcome:
        """The outcome of `setup` with its own size curve and, if `tier`, its own tier curve."""
        outcome = self._outcomes.get(setup)
        if outcome is None or (tier and outcome.tier_curve is None):
            outcome = self._replay(setup, follow_tier=tier or any(setup.offload_blocks))
        return outcome

    def _replay(self, setup: Setup, *, follow_tier: bool) -> Outcome:
        fleet = _Fleet(self._workload, setup, follow_tier, self._tier_keeps_replies)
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
    if wanted.servers != known.servers:
        return None
    if wanted.servers > 1 and (wanted.routing != known.routing or wanted.routing == CACHE_AWARE):
        return None  # the requests would go to other servers
    if wanted.offload_blocks == known.offload_blocks and len(set(wanted.blocks)) == 1:
        return outcome.size_curve.hit_blocks(wanted.blocks[0])
    tier_curve = outcome.tier_curve
    if tier_curve and wanted.blocks == known.blocks and len(set(wanted.offload_blocks)) == 1:
        return tier_curve.hit_blocks(wanted.offload_blocks[0])
    return None


def ceiling_hit_blocks(workload: Workload, *, with_tier: bool = False) -> int:
    """The hits with one cache that never loses a block. A tier also supplies a prompt's last."""
    known_to: dict[int, int] = {}  # for each branch, the depth up to which it has been computed
    total = 0
    for action, subject in workload.steps:
        if action not in (Action.ADMIT, Action.REPLY):
            continue
        request = workload.requests[subject]
        hit = 0
        position = request.prompt if action is Action.ADMIT else request.end
        for branch, start, end in workload.tree.path(position):
            known = known_to.get(branch, start)
            hit += min(known, end) - start
            known_to[branch] = max(known, end)
        if action is Action.ADMIT and request.counts:
            total += min(hit, request.loadable if with_tier else request.hittable)
    return total


class _Fleet:
    """The caches during one replay.

    The CPU tier gets every block as it is computed and evicts as the GPU does, so it is a second
    stack. Both hold a prompt's first blocks, and the hit is the longer of the two.
    """

    def __init__(
        self, workload: Workload, setup: Setup, follow_tier: bool, tier_keeps_replies: bool
    ) -> None:
        self.actions: dict[Action, Callable[[int], None]] = {
            Action.RESTART: self._restart,
            Action.CLEAR: self._clear,
            Action.ADMIT: self._admit,
            Action.REPLY: self._reply,
            Action.FINISH: self._finish,
        }
        self._requests = workload.requests
        self._tree = workload.tree
        self._setup = setup
        self._servers = setup.servers
        may_queue = workload.today is not None  # a trace's requests do not overlap
        self._gpus = [LruStack(is_gpu=True, may_queue=may_queue) for _ in setup.blocks]
        self._tiers = [LruStack(is_gpu=False) for _ in setup.blocks] if follow_tier else []
        self._tier_keeps_replies = tier_keeps_replies
        is_aware = setup.routing == CACHE_AWARE and setup.servers > 1
        self._router = CacheAwareRouter(setup.servers) if is_aware else None
        self._routed = 0
        self._running: dict[int, tuple[int, list[Stretch]]] = {}  # server and prompt, by request
        self._served = [0] * setup.servers
        self._hit_blocks = 0
        self._size_curve = Curve()
        self._tier_curve = Curve()

    def outcome(self) -> Outcome:
        return Outcome(
            self._hit_blocks,
            max(self._served) * self._servers / sum(self._served),
            self._size_curve,
            self._tier_curve if self._tiers else None,
            max(gpu.fills for gpu in self._gpus),
            max((tier.fills for tier in self._tiers), default=0),
            max(gpu.most_held for gpu in self._gpus),
        )

    def _admit(self, number: int) -> None:
        request = self._requests[number]
        path = self._tree.path(request.prompt)
        server = self._route(request, path)
        if request.counts:
            self._count(server, path, request)
        self._running[number] = (server, path)
        self._gpus[server].running += 1
        self._gpus[server].hold(path)
        if self._tiers:
            self._tiers[server].hold(path)
        if self._router:
            self._router.note(path, server)

    def _route(self, request: Demand, path: list[Stretch]) -> int:
        if self._setup.routing == RECORDED or not request.is_routed:
            return request.server % self._servers
        if self._router:
            return self._router.route(
                path, lambda server: self._hit(server, path, request.hittable)
            )
        self._routed += 1
        return (self._routed - 1) % self._servers

    def _hit(self, server: int, path: list[Stretch], limit: int) -> int:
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
        self._served[server] += 1

    def _reply(self, number: int) -> None:
        server, _ = self._running[number]
        path = self._tree.path(self._requests[number].end)
        self._gpus[server].hold(path, as_copies=True)
        if self._tiers and self._tier_keeps_replies:
            self._tiers[server].hold(path)
        if self._router:
            self._router.note(path, server)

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

    def _clear(self, server: int) -> None:
        if server < self._servers:
            self._gpus[server].clear()

    def _restart(self, server: int) -> None:
        self._clear(server)
        if server < len(self._tiers):
            self._tiers[server].clear()
