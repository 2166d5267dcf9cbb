"""The layouts that an engine may have, if it does not describe itself.

That is so of stock vLLM, of the native series, and of any engine behind the relay. Where its
events leave a choice, the two extremes are kept, and a prediction stands only if they agree.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from .hashing import HashScheme
from .layout import (
    CHUNKED,
    FULL_KINDS,
    MAMBA,
    SOME_CPU_TIER,
    CacheGroup,
    Layout,
)


class Guesses(NamedTuple):
    """Layouts, the least generous first, and what to say if their hits differ."""

    layouts: tuple[Layout, ...]
    doubt: str | None = None

    def with_some_cpu_tier(self) -> "Guesses":
        """The same, with a tier that would show if it held any of a prompt."""
        layouts = tuple(replace(layout, offload=SOME_CPU_TIER) for layout in self.layouts)
        return Guesses(layouts, self.doubt)


def guess_layouts(groups: Sequence[CacheGroup], scheme: HashScheme) -> Guesses:
    """The layouts that fit the groups that have stored something."""
    certain = [group for group in groups if group.kind != CHUNKED]
    # At worst, a group of which too little is known needs every block. At best it needs none.
    uncertain = [replace(group, kind=None) for group in groups if group.kind == CHUNKED]
    doubt = "its events do not give the size of its attention chunks"
    indexes = {group.index for group in groups}
    silent = next(index for index in range(len(groups) + 1) if index not in indexes)
    if silent < len(groups):
        uncertain.append(replace(groups[0], index=silent, kind=None))
        doubt = f"its group {silent} has stored nothing, and may or may not take part in hits"
    if uncertain:
        layouts = (*_layouts(certain + uncertain, scheme), *_layouts(certain, scheme))
        return Guesses(layouts, doubt)
    layouts = _layouts(certain, scheme)
    doubt = "its events do not say where its Mamba group lets a hit end"
    return Guesses(layouts, doubt if len(layouts) > 1 else None)


def _layouts(groups: Sequence[CacheGroup], scheme: HashScheme) -> tuple[Layout, ...]:
    """Hits end inside blocks only for a Mamba model whose other groups can follow.

    Only a Mamba model may align its prefill chunks, and so keep two tokens out of every hit.
    """
    unit = scheme.block_size
    whole_blocks = math.lcm(*(group.block_size for group in groups))
    coarse_kinds = {group.kind for group in groups if group.block_size != unit}
    has_mamba = any(group.kind == MAMBA for group in groups)
    if not has_mamba or not coarse_kinds or not coarse_kinds <= {MAMBA, *FULL_KINDS}:
        hit_units = [whole_blocks]
    elif MAMBA in coarse_kinds:
        hit_units = [unit]
    else:  # it depends on decode context parallelism
        hit_units = [whole_blocks, unit]
    return tuple(
        Layout(tuple(groups), unit, hit_unit, lookahead=scheme.lookahead, computed_tail=tail)
        for hit_unit in hit_units
        for tail in ((2, 1) if has_mamba else (1,))
    )
