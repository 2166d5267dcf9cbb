"""A workload as it would be once some breaks are mended.

The diagnosis names, for each broken prompt, the earlier request that it could have hit and how far.
Mended, it starts with those blocks of that request. Every other request keeps what it shared.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

import msgspec

from ..diagnosis.alignment import Edit
from ..diagnosis.comparison import FIELD
from ..diagnosis.findings import Cause, Finding
from ..plan.prefix_tree import Position, PrefixTree
from ..plan.workload import Demand, Workload

# These are mended by sending the earlier text again. So is a field, which is then held constant.
_RESENT = ("changed_reply", "dropped_tail", "rewritten_history")
_LONGEST_FIELD = 64


class Fault(NamedTuple):
    """A cause of a finding, and the prompt once it and those before it are mended.

    Attributes:
        reach: it then starts with this many of the earlier request's tokens.
        growth: it is then longer by this many.
        grown_at: the token of its own from which on that holds.
    """

    break_id: int
    lost_tokens: int
    reach: int
    growth: int
    grown_at: int


class Link(msgspec.Struct, gc=False):
    """What a mend needs of a finding. `earlier` is the number of the request that it could hit."""

    earlier: int
    faults: list[Fault]
    tag: str | None
    session: str | None
    model: str | None


def link_of(finding: Finding) -> Link:
    """The part of a finding to keep, which has no tokens."""
    request = finding.request
    is_next_turn = request.conversation == finding.earlier.conversation
    faults: list[Fault] = []
    shift = left_out = growth = grown_at = 0
    for cause in finding.causes:
        edit = cause.edit
        further = cause.earlier_tokens - cause.shared_tokens - shift
        shift += further
        if edit is not None and _is_resent(cause, edit):
            growth += further
        elif edit is not None and is_next_turn and cause.kind != "trimmed_history":
            growth += max(0, edit.dropped)  # the old text stays, and the new one is appended
        elif edit is not None:
            left_out += max(0, edit.dropped, further)  # each has its own text after the shared one
        grown_at = edit.end if edit is not None and growth else grown_at
        reach = cause.earlier_tokens - left_out
        if cause.kind != "not_retained":  # the replay decides what is kept
            faults.append(Fault(cause.break_id, cause.lost_tokens, reach, growth, grown_at))
    return Link(finding.earlier.number, faults, request.tag, request.session, request.model)


def _is_resent(cause: Cause, edit: Edit) -> bool:
    is_a_field = edit.size <= FIELD or (edit.size <= _LONGEST_FIELD and edit.added == edit.dropped)
    return cause.kind in _RESENT or (cause.kind == "changing_text" and is_a_field)


class _Mended(NamedTuple):
    end: Position
    growth: int
    grown_at: int
    known_tokens: int  # those of its full blocks before the mend. The rest is in no event


def mended(workload: Workload, links: Mapping[int, Link], breaks: Collection[int]) -> Workload:
    """A copy in which these breaks are mended. `links` are by their requests' numbers."""
    size = workload.block_size
    tree = PrefixTree()
    by_number: dict[int, _Mended] = {}
    # For each branch of the old tree: the depths that requests first reached, and those requests.
    firsts: defaultdict[int, list[tuple[int, _Mended]]] = defaultdict(list)
    demands = []
    for demand in workload.requests:
        path = workload.tree.path(demand.end)
        earlier = _Mended(workload.tree.cut(demand.end, 0), 0, 0, 0)
        shared = 0
        for branch, _, end in path:
            if reached := firsts.get(branch):
                depth = min(end, reached[-1][0])
                earlier = reached[bisect_left(reached, depth, key=lambda each: each[0])][1]
                shared = depth * size
        growth = grown_at = 0
        slack = size // 2  # a fork lies anywhere in its block, which matters once that has moved
        link = links.get(demand.number)
        faults = _leading(link.faults, breaks) if link else []
        if link and faults and link.earlier in by_number:
            _, _, reach, more, at = faults[-1]
            if reach - more >= shared:
                earlier, shared, growth, grown_at, slack = (
                    by_number[link.earlier],
                    reach,
                    more,
                    at,
                    0,
                )
        if earlier.growth and shared >= earlier.grown_at:
            growth += earlier.growth
            grown_at = max(grown_at, earlier.grown_at)
            is_whole = shared >= earlier.known_tokens
            shared = earlier.end[1] * size if is_whole else shared + earlier.growth + slack
        changed = _grown(demand, growth, size)
        start = tree.cut(earlier.end, min(changed.end[1], max(0, shared) // size))
        changed.end = tree.grow(start, changed.end[1] - start[1])
        changed.prompt = tree.cut(changed.end, changed.prompt[1])
        demands.append(changed)
        done = by_number[demand.number] = _Mended(
            changed.end, growth, grown_at, demand.end[1] * size
        )
        for branch, _, end in path:
            if not firsts[branch] or firsts[branch][-1][0] < end:
                firsts[branch].append((end, done))
    prompt_tokens = workload.prompt_tokens + sum(
        new.prompt_tokens - old.prompt_tokens
        for new, old in zip(demands, workload.requests, strict=True)
        if old.counts and old.reads_cache
    )
    copy = replace(workload, tree=tree, requests=demands, prompt_tokens=prompt_tokens)
    copy.straighten()
    return copy


def _leading(faults: list[Fault], breaks: Collection[int]) -> list[Fault]:
    """Mending a fault gains nothing while an earlier one stands."""
    return list(takewhile(lambda fault: fault.break_id in breaks, faults))


def _grown(demand: Demand, growth: int, size: int) -> Demand:
    """A copy with that many more tokens. Its positions have only their depths right."""
    tokens = max(1, demand.prompt_tokens + growth)
    more = max(-demand.prompt[1], tokens // size - demand.prompt_tokens // size)
    prompt_blocks = demand.prompt[1] + more
    reply_blocks = demand.end[1] - demand.prompt[1]
    if growth and reply_blocks:  # its steps stay, so a reply that filled a block still does
        reply_blocks = max(1, (tokens + demand.output_tokens - 1) // size - prompt_blocks)
    return msgspec.structs.replace(
        demand,
        prompt=(0, prompt_blocks),
        end=(0, prompt_blocks + reply_blocks),
        prompt_tokens=tokens,
        hittable=max(0, demand.hittable + more) * demand.reads_cache,
        loadable=max(0, demand.loadable + more) * demand.reads_cache,
        shared_tail=0 if growth else demand.shared_tail,
    )
