"""Changes of order: the same requests, sent so that fewer prefixes are in use at a time."""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import msgspec

from ..._requests.workload import UNLIMITED, Operation, Verb, Workload
from ..replay.replayer import Scenario
from ..replay.schedulers import FULL
from .changes import Change
from .ranking import Gain, Study
from .reuse import Reuse, are_sessions, possible_next_turns, reuse_of

_LEAST_LOST_POINTS = 2  # less is not worth making traffic wait
_USABLE_SHARE = 0.9  # of a cache. The rest is for sessions that are larger than the mean
_ENOUGH_OF_THE_LOSS = 0.85
_MAMBA_BLOCKS = 2  # that a request leaves behind in each Mamba group


class SortByPrefix(Change):
    """Send a batch in the order of its prompts."""

    kind = "order"

    def changed_requests(self, workload: Workload) -> Workload:
        def place_in_tree(index: int) -> list[tuple[int, int]]:
            request = workload.requests[index]
            path = workload.tree.path(request.prompt_end)
            return [*((start, branch) for branch, start, _ in path), (request.prompt_end[1], -1)]

        return _in_order(workload, sorted(_counted(workload), key=place_in_tree), {})


@dataclass(frozen=True)
class FewerSessions(Change):
    """Start a session only once fewer than `sessions` are open.

    Attributes:
        sessions: the limit, for all servers together.
        sessions_today: the most sessions that were open at once.
        last_turns: the index of each later turn's last turn.
    """

    kind = "order"
    sessions: int
    sessions_today: int
    last_turns: Mapping[int, int] = field(compare=False)

    def changed_requests(self, workload: Workload) -> Workload:
        next_turns = {last: turn for turn, last in self.last_turns.items()}
        waiting = deque(index for index in _counted(workload) if index not in self.last_turns)
        limit = max(1, self.sessions // workload.sample)
        # In a batch, the open sessions take turns. Otherwise every session keeps its own pauses.
        longest_pause = max((turn - last for turn, last in self.last_turns.items()), default=0)
        take_turns = longest_pause * workload.sample < 2 * self.sessions_today
        # Each open session's next request, after its time. Today a request comes each unit of time.
        coming: list[tuple[int, int]] = []
        order: list[int] = []
        now = 0
        while waiting or coming:
            while waiting and len(coming) < limit:
                heapq.heappush(coming, (now, waiting.popleft()))
            due, index = heapq.heappop(coming)
            order.append(index)
            now = len(order) if take_turns else due
            if (next_turn := next_turns.get(index)) is not None:
                pause = 0 if take_turns else next_turn - index
                heapq.heappush(coming, (now + pause, next_turn))
        return _in_order(workload, order, self.last_turns)


def gain_of_order(study: Study) -> Gain | None:
    """The gain of the order that suits the traffic, if the caches lose enough for that."""
    workload, today = study.workload, study.today
    least_tokens = _LEAST_LOST_POINTS * workload.prompt_tokens / 100
    if today is None or workload.today is None or not (workload.has_evicted or today.filled):
        return None
    if UNLIMITED in workload.today.blocks or study.gpu_ceiling - today.hit_tokens < least_tokens:
        return None
    reuses = [reuse for reuse in reuse_of(workload) if reuse.request.counts]
    # No order gains what a cache that never filled has lost, such as windows that were not kept.
    roomy = [
        scenario.hit_tokens - today.hit_tokens
        for scenario in study.scenarios
        if not (scenario.filled or scenario.at_least or scenario.engine_flags)
        and (scenario.servers, scenario.routing) == (today.servers, today.routing)
    ]
    lost_tokens = max(roomy) if roomy else sum(reuse.lost_tokens for reuse in reuses)
    if lost_tokens < least_tokens:
        return None
    best = None
    for change in _orders_to_try(reuses, workload):
        replayer = study.replayer.for_workload(change.changed_requests(workload))
        scenario = replayer.replay([replayer.base])[replayer.base]
        if not isinstance(scenario, Scenario):
            break
        saved_tokens = scenario.hit_tokens - today.hit_tokens
        if best is None or saved_tokens >= best.saved_tokens + least_tokens:
            best = Gain(change, saved_tokens, scenario, study=study)
        if saved_tokens >= _ENOUGH_OF_THE_LOSS * lost_tokens:
            break
    return best


def _orders_to_try(reuses: list[Reuse], workload: Workload) -> Iterator[Change]:
    """For sessions: as many as should fit, and then half as many."""
    if not are_sessions(reuses, workload):
        yield SortByPrefix()
        return
    last_turns = _last_turns(reuses, workload)
    today = _most_open_sessions(reuses, last_turns) * workload.sample
    fitting = min(_sessions_that_fit(reuses, last_turns, workload), today - 1)
    for sessions in dict.fromkeys((fitting, fitting // 2)):
        if sessions > 0:
            yield FewerSessions(sessions, today, last_turns)


def _last_turns(reuses: list[Reuse], workload: Workload) -> dict[int, int]:
    """By the sessions that clients name. Otherwise, a request's next turn shares most with it."""
    next_turns: dict[int, Reuse] = {}
    for reuse in possible_next_turns(reuses, workload):
        assert reuse.earlier is not None
        earlier = workload.requests[reuse.earlier]
        if earlier.counts and earlier.session is None and reuse.request.session is None:
            rival = next_turns.setdefault(reuse.earlier, reuse)
            if reuse.shared_tokens > rival.shared_tokens:
                next_turns[reuse.earlier] = reuse
    last_turns = {reuse.number: last for last, reuse in next_turns.items()}
    latest_of_session: dict[str, int] = {}
    for reuse in reuses:
        if (session := reuse.request.session) is not None:
            if session in latest_of_session:
                last_turns[reuse.number] = latest_of_session[session]
            latest_of_session[session] = reuse.number
    return last_turns


def _most_open_sessions(reuses: list[Reuse], last_turns: Mapping[int, int]) -> int:
    continued = set(last_turns.values())
    most = open_sessions = 0
    for reuse in reuses:
        open_sessions += reuse.number not in last_turns
        most = max(most, open_sessions)
        open_sessions -= reuse.number not in continued
    return most


def _sessions_that_fit(
    reuses: list[Reuse], last_turns: Mapping[int, int], workload: Workload
) -> int:
    """The caches, over the blocks that a session adds to them. Long sessions weigh more."""
    assert workload.today is not None
    managers = workload.engines[-1].managers if workload.engines else ()
    full_sizes = [manager.block_size for manager in managers if manager.name == FULL]
    blocks_per_token = sum(1 / size for size in full_sizes or [workload.block_size])
    sparse_blocks = sum(
        manager.params.get("sliding_window", 0) / manager.block_size or _MAMBA_BLOCKS
        for manager in managers
        if manager.name != FULL
    )
    first_turns: dict[int, int] = {}
    blocks: Counter[int] = Counter()  # by a session's first turn
    for reuse in reuses:
        last_turn = last_turns.get(reuse.number, reuse.number)
        first = first_turns[reuse.number] = first_turns.get(last_turn, reuse.number)
        new_tokens = reuse.request.end[1] * workload.block_size - reuse.server_tokens
        blocks[first] += round(new_tokens * blocks_per_token + sparse_blocks * (first == last_turn))
    turns = Counter(first_turns.values())
    mean_blocks = sum(blocks[first] * turns[first] for first in turns) / turns.total()
    today = workload.today
    sizes = list(map(max, today.blocks, today.offload_blocks))
    all_blocks = today.servers * sum(sizes) / len(sizes)
    return max(1, int(_USABLE_SHARE * all_blocks / max(1, mean_blocks)))


def _counted(workload: Workload) -> list[int]:
    return [index for index, request in enumerate(workload.requests) if request.counts]


def _in_order(workload: Workload, order: list[int], last_turns: Mapping[int, int]) -> Workload:
    """The requests that count take each other's places. As many run at once as did on average."""
    at_once = _mean_running(workload)
    coming = iter(order)
    running: dict[int, None] = {}  # the oldest first
    operations: list[Operation] = []

    def finish_oldest() -> None:
        index = next(iter(running))
        del running[index]
        operations.extend(workload.operations_of(index)[1:])

    for verb, subject in workload.operations:
        if verb < Verb.ADMIT or not workload.requests[subject].counts:
            while running and verb < Verb.ADMIT:
                finish_oldest()
            operations.append(Operation(verb, subject))
        elif verb is Verb.ADMIT:
            index = next(coming)
            while len(running) >= at_once or last_turns.get(index) in running:
                finish_oldest()
            running[index] = None
            operations.append(Operation(Verb.ADMIT, index))
    while running:
        finish_oldest()
    # Without their times, the requests arrive in a replay as the operations say.
    requests = [msgspec.structs.replace(request, times=None) for request in workload.requests]
    return replace(
        workload,
        requests=requests,
        operations=operations,
        observed_hit_tokens=None,
        is_reordered=True,
    )


def _mean_running(workload: Workload) -> int:
    running = total = admissions = 0
    for verb, _ in workload.operations:
        if verb is Verb.ADMIT:
            running += 1
            total += running
            admissions += 1
        elif verb is Verb.FINISH:
            running -= 1
    return round(total / admissions)
