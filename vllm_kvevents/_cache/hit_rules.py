"""vLLM's rule for the longest hit, for many engines at once.

A set of engines is an integer with a bit for each, so a block costs one step however many hold
it. Positions are in tokens, and an entry (a block or an offloaded chunk) is named by its end.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from ..schema import BlockHash
from .hashing import HashChain
from .layout import Layout

# The engines that hold a hash. None stands for none.
Holders = Callable[[BlockHash | None], int | None]
# The engines that end at each length.
ByLength = dict[int, int]


class Reach(Enum):
    """Which entries before a hit's end a group needs."""

    ALL = auto()  # full attention
    WINDOW = auto()  # the last `span` entries. A Mamba checkpoint is a window of one
    CHUNK = auto()  # those since the last multiple of `span` tokens


class Need(NamedTuple):
    """What one group asks of a hit."""

    holders: Holders
    entry_size: int
    reach: Reach
    span: int = 0
    held_back: int = 0


class Search(NamedTuple):
    """Where a hit may end: after `start`, at most at `limit`, and on a multiple of `step`.

    A group that holds tokens back looks at entries up to `horizon`.
    """

    chain: HashChain
    start: int
    limit: int
    step: int
    horizon: int


def hit_limit(layout: Layout, prompt_tokens: int) -> int:
    """No local hit passes this token, since a prompt's last is computed for its logits."""
    return max(0, prompt_tokens - layout.computed_tail)


def hit_on_prefix(layout: Layout, prompt_tokens: int, shared_tokens: int) -> int:
    """What `longest_hits` gives if every group has kept all of a prefix that the prompt shares."""
    found = min(shared_tokens - layout.lookahead, prompt_tokens - 1)
    usable = max(0, found - max(group.held_back for group in layout.groups))
    end = min(usable, hit_limit(layout, prompt_tokens))
    return end - end % layout.hit_unit


def longest_hits(needs: Sequence[Need], search: Search, engines: int) -> ByLength:
    """Each engine's longest hit that meets every need, or `search.start` if there is none."""
    reached = {search.limit - search.limit % search.step: engines}
    for need in _join_full_attention(needs):
        narrowed: ByLength = defaultdict(int)
        for limit, some in reached.items():
            for end, ending in _follow(need, search, limit, some):
                length = min(end - need.held_back, limit)
                narrowed[length - length % search.step] |= ending
        reached = narrowed

    windows = [need for need in needs if need.reach is not Reach.ALL]
    hits: ByLength = {}
    unsettled = engines
    if windows:
        waiting = 0  # the unsettled engines whose full attention reaches this far
        for length in range(max(reached), search.start, -search.step):
            waiting |= reached.get(length, 0)
            served = waiting
            for need in windows:
                served = served and _holding_window(need, search, length, served)
            if served:
                hits[length] = served
                waiting ^= served
                unsettled ^= served
                if not unsettled:
                    break
    else:
        for length, ending in reached.items():
            if length > search.start:
                hits[length] = ending
                unsettled ^= ending
    if unsettled:
        hits[search.start] = unsettled
    return hits


def _join_full_attention(needs: Sequence[Need]) -> list[Need]:
    """vLLM looks groups of one block size up together, so a partial entry must be in all."""
    joined: dict[tuple[int, int], Need] = {}
    for need in needs:
        if need.reach is Reach.ALL:
            key = (need.entry_size, need.held_back)
            if key in joined:
                need = need._replace(holders=_both(joined[key].holders, need.holders))
            joined[key] = need
    return list(joined.values())


def _both(first: Holders, second: Holders) -> Holders:
    return lambda block_hash: (first(block_hash) or 0) & (second(block_hash) or 0)


def _follow(need: Need, search: Search, limit: int, engines: int) -> Iterator[tuple[int, int]]:
    """Yield where each engine's unbroken run of entries ends. It stops when nobody is left."""
    size = need.entry_size
    if need.held_back:
        limit = min(limit + need.held_back, search.horizon)
    position = search.start - search.start % size
    hashes = chain.from_iterable(search.chain.in_batches(position, limit, size))
    for holding in map(need.holders, hashes):
        if holding != engines:
            staying = engines & (holding or 0)
            if staying != engines:
                yield from _with_partial_entry(need, search, position, limit, engines ^ staying)
                engines = staying
                if not engines:
                    return
        position += size
    yield from _with_partial_entry(need, search, position, limit, engines)


def _with_partial_entry(
    need: Need, search: Search, position: int, limit: int, engines: int
) -> Iterator[tuple[int, int]]:
    """Add to a run of full blocks the longest entry that ends inside the next one."""
    if search.step < need.entry_size:
        last = min(position + need.entry_size - 1, limit)
        for end in range(last - last % search.step, position, -search.step):
            holding = engines & (need.holders(search.chain.at(end)) or 0)
            if holding:
                yield end, holding
                engines ^= holding
    if engines:
        yield position, engines


def _holding_window(need: Need, search: Search, length: int, engines: int) -> int:
    """Those of the engines that hold what this group needs for a hit of `length`."""
    last = length + need.held_back
    if need.held_back and last > search.horizon:
        return 0
    if need.reach is Reach.WINDOW:
        before = length - need.span * need.entry_size
    else:
        before = length - length % need.span
    for end in range(last, max(before, search.start), -need.entry_size):
        engines &= need.holders(search.chain.at(end)) or 0
        if not engines:
            break
    return engines
