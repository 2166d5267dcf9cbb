"""vLLM's rules for the longest local hit and for a load, applied to many engines at once.

A set of engines is an integer with a bit for each engine, so a block costs one step however many
engines hold it. Positions are in tokens. An entry is a block or an offloaded chunk, and is named
by the position of its end.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from itertools import chain, takewhile
from typing import NamedTuple

from ..schema import BlockHash
from .copies import CPU, TierId
from .hashing import HashChain
from .layout import (
    CHUNKED,
    FULL_KINDS,
    MAMBA,
    OFFLOADING,
    SHARED_TIER,
    SIMPLE_OFFLOAD,
    SLIDING_KINDS,
    SOME_CPU_TIER,
    WRITE_ONLY,
    CacheGroup,
    Layout,
)

# Gives the set of engines that hold a hash. A result of None is the empty set.
Holders = Callable[[BlockHash | None], int | None]
# For each length, the set of engines whose hit has that length.
ByLength = dict[int, int]


class Reach(Enum):
    """Which entries before a hit's end a group needs."""

    ALL = auto()  # full attention
    WINDOW = auto()  # the last `span` entries. A Mamba checkpoint is a window of one
    CHUNK = auto()  # the entries since the last multiple of `span` tokens


class Need(NamedTuple):
    """What one KV cache group must have cached for a hit.

    Attributes:
        holders: gives the engines that hold a hash in this group.
        entry_size: the tokens in each of the group's entries.
        reach: which entries the group needs.
        span: the size of the window in entries, or of the attention chunk in tokens.
        held_back: the tokens past the hit that must be cached too.
    """

    holders: Holders
    entry_size: int
    reach: Reach
    span: int = 0
    held_back: int = 0


class HitSearch(NamedTuple):
    """Where a hit may end: after `start`, at most at `limit`, and on a multiple of `step`.

    A group that holds tokens back looks at entries up to `horizon`.
    """

    chain: HashChain
    start: int
    limit: int
    step: int
    horizon: int


def hit_limit(layout: Layout, prompt_tokens: int) -> int:
    """The longest possible local hit. A prompt's last token is always computed, for its logits."""
    return max(0, prompt_tokens - layout.computed_tail)


def hit_on_prefix(layout: Layout, prompt_tokens: int, shared_tokens: int) -> int:
    """The hit of a prompt whose first `shared_tokens` are cached in every group.

    `longest_hits` gives the same length, but needs the hashes.
    """
    found = min(shared_tokens - layout.lookahead, prompt_tokens - 1)
    held_back = max(group.held_back for group in layout.groups)
    usable = max(0, found - held_back)
    end = min(usable, hit_limit(layout, prompt_tokens))
    return end - end % layout.hit_unit


def longest_hits(needs: Sequence[Need], search: HitSearch, engines: int) -> ByLength:
    """Each engine's longest hit that meets every need, or `search.start` if there is none."""
    reached = _full_attention_hits(needs, search, engines)
    windows = [need for need in needs if need.reach is not Reach.ALL]
    if windows:
        hits = _window_hits(windows, search, reached, engines)
    else:
        hits = {length: ending for length, ending in reached.items() if length > search.start}
    without_hit = engines
    for ending in hits.values():
        without_hit ^= ending
    if without_hit:
        hits[search.start] = without_hit
    return hits


def _full_attention_hits(needs: Sequence[Need], search: HitSearch, engines: int) -> ByLength:
    """Each engine's longest hit if only the full-attention groups counted."""
    reached = {search.limit - search.limit % search.step: engines}
    for need in _join_full_attention(needs):
        narrowed: ByLength = defaultdict(int)
        for limit, reaching in reached.items():
            for end, ending in _follow(need, search, limit, reaching):
                length = min(end - need.held_back, limit)
                narrowed[length - length % search.step] |= ending
        reached = narrowed
    return reached


def _window_hits(
    windows: Sequence[Need], search: HitSearch, reached: ByLength, engines: int
) -> ByLength:
    """Shorten each hit in `reached` until the engine also holds every window that ends there.

    An engine with no such length is left out.
    """
    hits: ByLength = {}
    unsettled = engines
    waiting = 0  # the unsettled engines whose full attention reaches `length`
    for length in range(max(reached), search.start, -search.step):
        waiting |= reached.get(length, 0)
        served = waiting
        for need in windows:
            if served:
                served = _holding_window(need, search, length, served)
        if served:
            hits[length] = served
            waiting ^= served
            unsettled ^= served
            if not unsettled:
                break
    return hits


def _join_full_attention(needs: Sequence[Need]) -> list[Need]:
    """One need for each block size among the full-attention groups.

    vLLM looks up groups of one block size together, so a partial entry must be in all of them.
    """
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


def _follow(need: Need, search: HitSearch, limit: int, engines: int) -> Iterator[tuple[int, int]]:
    """Yield each position where an unbroken run of entries ends, and the engines that end there."""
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
    need: Need, search: HitSearch, position: int, limit: int, engines: int
) -> Iterator[tuple[int, int]]:
    """Yield as `_follow` does, for engines whose run of full blocks ends at `position`.

    An engine's run goes on to its longest partial entry that ends inside the next block.
    """
    if search.step < need.entry_size:
        last = min(position + need.entry_size - 1, limit)
        for end in range(last - last % search.step, position, -search.step):
            holding = engines & (need.holders(search.chain.at(end)) or 0)
            if holding:
                yield end, holding
                engines ^= holding
    if engines:
        yield position, engines


def _holding_window(need: Need, search: HitSearch, length: int, engines: int) -> int:
    """The subset of `engines` that hold what this group needs for a hit of `length`."""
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


# A whole prediction: the local hit, and then a load from an offload tier.

# Gives the `Holders` for a list of tiers. An engine holds a hash if any of the tiers does.
HoldersIn = Callable[[Sequence[TierId]], Holders]
ByMedium = tuple[tuple[str, int], ...]


class PredictedHit(NamedTuple):
    """The tokens of a prompt that an engine would not compute.

    Attributes:
        local: the tokens that hit in the engine's own pool, by medium.
        loaded: the tokens that a connector would load, by medium.
        doubt: why the real hit may be longer, if it may.
        may_load: the doubt holds even if no block is known to be cached.
    """

    local: ByMedium
    loaded: ByMedium
    doubt: str | None = None
    may_load: bool = False


def has_rule(group: CacheGroup) -> bool:
    """Whether it is known what this group needs for a hit."""
    if group.kind in (*SLIDING_KINDS, CHUNKED):
        return group.window is not None
    return group.kind in (None, MAMBA, *FULL_KINDS)


class Prediction:
    """One prompt against engines that share a layout.

    Args:
        chain: the prompt's hashes.
        layout: the engines' layout. `has_rule` must hold for each group.
        offload_tiers: the engines' tiers outside their block pools.
        holders_in: says which engines hold a hash.
    """

    def __init__(
        self,
        chain: HashChain,
        layout: Layout,
        offload_tiers: Sequence[TierId],
        holders_in: HoldersIn,
    ) -> None:
        self._chain = chain
        self._layout = layout
        self._offload_tiers = offload_tiers
        self._holders_in = holders_in
        has_tier = bool(offload_tiers) or layout.offload == SHARED_TIER
        self._may_load = has_tier and layout.offload != WRITE_ONLY
        self._last_token = max(0, chain.num_tokens - 1)  # always computed, for its logits

    def hits(self, engines: int) -> Iterator[tuple[PredictedHit, int]]:
        """Yield each distinct hit, with the engines that would give it."""
        groups = self._layout.groups
        needs = [
            _pool_need(group, self._holders_in([TierId(group.medium, group.index)]))
            for group in groups
        ]
        limit = hit_limit(self._layout, self._chain.num_tokens)
        local_hits = longest_hits(needs, self._pool_search(0, limit), engines)
        for local, subset in local_hits.items():
            if self._may_load:
                yield from self._with_loads(local, subset)
            else:
                yield self._hit(local), subset

    def _hit(self, local: int, end: int = 0) -> PredictedHit:
        """A hit of `local` tokens that a load extends to `end`, less the replayed tokens."""
        total = max(0, max(local, end) - self._layout.replayed_tokens)
        local = min(local, total)
        pool_medium = self._layout.groups[0].medium
        in_pool = ((pool_medium, local),) if local else ()
        loaded = ((CPU, total - local),) if total > local else ()
        return PredictedHit(in_pool, loaded)

    def _pool_search(self, start: int, limit: int) -> HitSearch:
        is_hybrid = len(self._layout.groups) > 1
        horizon = self._chain.num_tokens if is_hybrid else self._last_token
        return HitSearch(self._chain, start, limit, self._layout.hit_unit, horizon)

    def _with_loads(self, local: int, engines: int) -> Iterator[tuple[PredictedHit, int]]:
        """Yield as `hits` does, for engines whose local hit is `local` tokens."""
        layout = self._layout
        start = local - local % layout.common_block  # a load takes the place of a partial entry
        doubt = _doubt_about_loads(layout, start)
        if doubt is not None:
            shows_its_blocks = layout.offload not in (None, SHARED_TIER)
            doubtful = self._holding_any(start, engines) if shows_its_blocks else engines
            yield self._hit(local)._replace(doubt=doubt, may_load=True), doubtful
            yield self._hit(local), engines ^ doubtful
            return
        load = self._load_blocks
        if layout.offload == OFFLOADING:
            has_one_size = all(group.block_size == layout.hit_unit for group in layout.groups)
            load = self._load_chunks if has_one_size else self._load_mixed_chunks
        for end, subset in load(start, engines).items():
            if layout.replayed_tokens:
                end -= end % layout.common_block
            hit = self._hit(start, end) if end > local else self._hit(local)
            yield hit, subset

    def _load_blocks(self, start: int, engines: int) -> dict[int, int]:
        """`SimpleCPUOffloadConnector` looks the rest of the prompt up as the GPU pool would."""
        groups = self._layout.groups
        needs = [_pool_need(group, self._offloaded(group)) for group in groups]
        return longest_hits(needs, self._pool_search(start, self._last_token), engines)

    def _load_chunks(self, start: int, engines: int) -> dict[int, int]:
        """`OffloadingConnector` loads whole chunks, and may cover the prompt's last token."""
        groups = self._layout.groups
        size = self._entry_size()
        needs = [_chunk_need(group, self._offloaded(group), size) for group in groups]
        has_mamba = any(group.kind == MAMBA for group in groups)
        has_window = any(need.reach is not Reach.ALL for need in needs)
        limit = self._last_token if has_mamba else self._chain.num_tokens
        search = HitSearch(self._chain, start, limit, size, limit)
        loads: dict[int, int] = {}
        for end, subset in longest_hits(needs, search, engines).items():
            # Bounded replay computes the last token again in any case.
            is_whole = self._layout.replayed_tokens and not has_window
            usable = end if is_whole else min(end, self._last_token)
            counted_end = usable if has_window else end
            fills_a_chunk = counted_end - start >= size
            length = usable if fills_a_chunk else start
            loads[length] = loads.get(length, 0) | subset
        return loads

    def _load_mixed_chunks(self, start: int, engines: int) -> dict[int, int]:
        """As `_load_chunks`, where the groups' chunks differ in size.

        Such a load can end inside a larger chunk, so each engine takes a search of its own.
        """
        chunks = self._layout.blocks_per_chunk
        needs = [
            (group, _chunk_need(group, self._offloaded(group), group.block_size * chunks))
            for group in self._layout.groups
        ]
        # vLLM looks up full attention first, and then the windows from the widest on.
        needs.sort(key=lambda pair: (pair[1].reach is not Reach.ALL, -pair[1].span))
        windows = [(group, need) for group, need in needs if need.reach is not Reach.ALL]
        limit = self._last_token if windows else self._chain.num_tokens
        unsearched = self._holding_any(start, engines)
        loads = {start: engines ^ unsearched} if engines != unsearched else {}
        while unsearched:
            engine = unsearched & -unsearched
            unsearched ^= engine
            end, searched = limit, needs
            while searched:
                earlier_end = end
                for group, need in searched:
                    end = _chunks_reach(group, need, self._chain, start, end, engine)
                searched = windows if start < end < earlier_end else []  # which have moved
            end = min(end, self._last_token)
            loads[end] = loads.get(end, 0) | engine
        return loads

    def _entry_size(self) -> int:
        return self._layout.groups[0].block_size * self._layout.blocks_per_chunk

    def _offloaded(self, group: CacheGroup) -> Holders:
        return self._holders_in([tier for tier in self._offload_tiers if tier.group == group.index])

    def _holding_any(self, start: int, engines: int) -> int:
        """The subset of `engines` that have offloaded any block of the prompt after `start`."""
        holders = self._holders_in(self._offload_tiers)
        holding = 0
        hashes = self._chain.first(self._chain.length)
        for block_hash in hashes[start // self._chain.unit :]:
            holding |= holders(block_hash) or 0
        return engines & holding


def _pool_need(group: CacheGroup, holders: Holders) -> Need:
    """What the group needs for a hit in a block pool."""
    size = group.block_size
    if group.kind == MAMBA:
        return Need(holders, size, Reach.WINDOW, 1)
    if group.window is None or group.kind in FULL_KINDS:
        return Need(holders, size, Reach.ALL, held_back=group.held_back)
    if group.kind == CHUNKED:
        return Need(holders, size, Reach.CHUNK, group.window)
    # The first token to be computed is itself part of the window.
    blocks = max(1, _divide_up(group.window - 1, size))
    return Need(holders, size, Reach.WINDOW, blocks, group.held_back)


def _chunk_need(group: CacheGroup, holders: Holders, size: int) -> Need:
    """What the group needs for a load by `OffloadingConnector`, whose chunks have `size` tokens."""
    if group.kind == MAMBA:
        return Need(holders, size, Reach.WINDOW, 1)
    if group.window is None or group.kind in FULL_KINDS:
        return Need(holders, size, Reach.ALL)
    return Need(holders, size, Reach.WINDOW, _divide_up(group.window, size))


def _chunks_reach(
    group: CacheGroup, need: Need, hashes: HashChain, start: int, limit: int, engine: int
) -> int:
    """How far one engine's chunks of a group let a load reach, up to `limit`. Else `start`."""
    size = need.entry_size
    limit = min(limit, hashes.length * hashes.unit // size * size)
    if limit - start < size:
        return start
    ends = range(start - start % size + size, limit + size, size)

    def is_held(end: int) -> bool:
        return bool(engine & (need.holders(hashes.at(end)) or 0))

    if need.reach is Reach.ALL:
        reach = max(takewhile(is_held, ends), default=start)
    else:
        wanted = need.span
        if group.kind in SLIDING_KINDS and group.window:  # the load may end inside the last chunk
            wanted = max(wanted, _divide_up(group.window - 1 + -limit % size, size))
        reach, held = ends[-1], 0
        for end in reversed(ends):
            held += 1
            if not is_held(end):
                reach, held, wanted = end - size, 0, need.span
            elif held == wanted:
                break
    reach = min(reach, limit)
    return reach if reach - start >= size else start


def _divide_up(tokens: int, size: int) -> int:
    return -(-tokens // size)


def _doubt_about_loads(layout: Layout, start: int) -> str | None:
    """Why a load from `start` cannot be predicted for this connector. None if it can."""
    groups = layout.groups
    if layout.offload == SOME_CPU_TIER:
        return "its events do not say whether its CPU tier is read, or how"
    if layout.offload == SHARED_TIER:
        return "its storage tier may hold blocks of others, and does not say which it drops"
    if layout.offload not in (OFFLOADING, SIMPLE_OFFLOAD):
        return "it is not known how its offload tier names, keeps and loads blocks"
    if any(group.held_back for group in groups):
        return "loads are not modelled where speculative decoding holds a block back"
    if layout.offload == OFFLOADING:
        has_mamba = any(group.kind == MAMBA for group in groups)
        if has_mamba and {group.block_size for group in groups} != {layout.hit_unit}:
            return f"{OFFLOADING} is not modelled for Mamba with partial entries or mixed sizes"
        if layout.lookahead and any(group.window for group in groups):
            return f"{OFFLOADING} is not modelled for a window with speculative decoding"
    elif any(group.kind == CHUNKED and start % (group.window or 1) for group in groups):
        return "vLLM's releases differ on a load that starts inside an attention chunk"
    return None
