"""A call with a shared prefix alone, which makes a Mamba hybrid keep its state at that prefix."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec

from ..._requests.request import Request
from ..._requests.workload import Operation, Setup, Verb, Workload
from ..replay.replayer import Scenario
from .changes import Change
from .flags import MatchUnit, has_mamba
from .ranking import Gain, Study, least_gain
from .reuse import are_sessions, reuse_of

_Prefix = tuple[int, int, int]  # a server, the branch in which the prefix ends, and its tokens


@dataclass(frozen=True)
class PrefixCalls(Change):
    """Send each shared prefix as a prompt of its own, before its first request on a server.

    Attributes:
        prefixes: the prefixes, cut to a length that can be hit.
        match_unit: the flag without which those lengths cannot be hit, if the engines lack it.
    """

    kind = "prompt"  # also with the flag, as for a prompt fix that needs a change of setup
    prefixes: frozenset[_Prefix]
    match_unit: MatchUnit | None = None

    def changed_setup(self, setup: Setup) -> Setup:
        return self.match_unit.changed_setup(setup) if self.match_unit else setup

    def changed_requests(self, workload: Workload) -> Workload:
        unsent: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
        for server, branch, tokens in self.prefixes:
            unsent[server, branch].add(tokens)
        changed = replace(
            workload,
            requests=workload.requests.copy(),
            operations=[],
            observed_hit_tokens=None,
            call_tokens={},
        )
        for verb, index in workload.operations:
            if verb is Verb.ADMIT and workload.requests[index].is_routed:
                request = workload.requests[index]
                for tokens in sorted(_take_prefixes(unsent, workload, index)):
                    changed.requests.append(_call(workload, index, tokens))
                    changed.operations += changed.operations_of(len(changed.requests) - 1)
                    changed.call_tokens[index] = max(0, tokens - (request.hit_tokens or 0))
            changed.operations.append(Operation(verb, index))
        return changed


def gain_of_prefix_calls(study: Study) -> Gain | None:
    """The gain of the calls, unless that is no more than `--prefix-match-unit` gains alone."""
    workload, replayer, today = study.workload, study.replayer, study.today
    if today is None or workload.today is None or not has_mamba(workload):
        return None
    units = [unit for unit in MatchUnit.candidates(replayer) if not unit.obstacle(replayer)]
    match_unit = units[0] if units else None
    assert match_unit is None or isinstance(match_unit, MatchUnit)
    unit = workload.tails.unit if match_unit and workload.tails else workload.hit_unit
    missed = _missed_prefixes(workload, unit)
    least_tokens = least_gain(workload.prompt_tokens)
    if missed.total() < least_tokens:
        return None
    ends_inside_blocks = any(tokens % workload.hit_unit for _, _, tokens in missed)
    change = PrefixCalls(frozenset(missed), match_unit if ends_inside_blocks else None)
    setup = change.changed_setup(replayer.base)
    scenario = replayer.for_workload(change.changed_requests(workload)).replay([setup])[setup]
    without_calls = replayer.replay([setup])[setup]
    if not (isinstance(scenario, Scenario) and isinstance(without_calls, Scenario)):
        return None
    if scenario.hit_tokens < without_calls.hit_tokens + least_tokens:
        return None
    return Gain(change, scenario.hit_tokens - today.hit_tokens, scenario, study=study)


def _missed_prefixes(workload: Workload, unit: int) -> Counter[_Prefix]:
    """The places at which prompts part, each with the tokens that were missed before it."""
    missed: Counter[_Prefix] = Counter()
    forks: Counter[_Prefix] = Counter()
    reuses = reuse_of(workload)
    for number, request, earlier, shared_tokens, _ in reuses:
        tokens = min(shared_tokens, request.prompt_tokens - 1) // unit * unit
        # The earlier prompt has itself left a state near its end.
        if earlier is None or not 0 < tokens < workload.requests[earlier].prompt_tokens - unit:
            continue
        path = reversed(workload.token_path(number))
        branch = next(branch for branch, start, end in path if start < tokens <= end)
        prefix = (request.server_index, branch, tokens)
        forks[prefix] += 1
        missed[prefix] += max(0, tokens - (request.hit_tokens or 0)) * request.counts
    # A place where only a session's next turn parts from its last is for a prompt fix.
    least_forks = 2 if are_sessions(reuses, workload) else 1
    return +Counter({prefix: missed[prefix] for prefix in forks if forks[prefix] >= least_forks})


def _take_prefixes(
    unsent: dict[tuple[int, int], set[int]], workload: Workload, index: int
) -> Iterator[int]:
    request = workload.requests[index]
    for branch, start, end in workload.token_path(index):
        lengths = unsent.get((request.server_index, branch), set())
        own = {tokens for tokens in lengths if start < tokens <= min(end, request.prompt_tokens)}
        lengths -= own
        yield from own


def _call(workload: Workload, index: int, tokens: int) -> Request:
    """A request with the first tokens of another. Its last token is never cached."""
    request = workload.requests[index]
    end = workload.tree.cut(request.end, tokens // workload.block_size)
    return msgspec.structs.replace(
        request,
        prompt_tokens=tokens + 1,
        sampled_tokens=1,
        prompt_end=end,
        end=end,
        shared_tail=tokens,
        tail_of=index,
        counts=False,
        is_routed=False,
        first_of_call=None,
        times=None,
    )
