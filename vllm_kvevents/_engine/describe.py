"""Describes an engine to mirrors, so that they can predict its hits."""

from functools import cached_property
from typing import Any

from msgspec.structs import replace

from .._cache.layout import CHUNKED, FULL_KINDS, MAMBA, CacheGroup, Layout, write_layout
from . import vllm_internals
from .settings import logger


class Description:
    """The `layout` field of one scheduler's stores.

    Attributes:
        on_every_store: without full attention, the start of a prompt may never be stored.
    """

    def __init__(self, scheduler: Any) -> None:
        self._layout: Layout | None = None
        self.on_every_store = False
        try:
            self._layout = _layout_of(scheduler)
        except Exception as error:  # a fork may differ here, and its labels are still right
            logger.warning("kvevents cannot describe this engine's cache layout: %r.", error)
        else:
            self.on_every_store = not any(g.kind in FULL_KINDS for g in self._layout.groups)

    @cached_property
    def text(self) -> str | None:
        """Made at the first store, since vLLM draws its root hash after it builds a scheduler."""
        if self._layout is None:
            return None
        return write_layout(replace(self._layout, root_hash=vllm_internals.root_hash()))


def _layout_of(scheduler: Any) -> Layout:
    hash_unit = scheduler.kv_cache_manager.block_pool.hash_block_size
    hit_unit = vllm_internals.hit_unit(scheduler)
    managers = vllm_internals.groups(scheduler)
    groups = []
    for index in vllm_internals.groups_in_hits(scheduler):
        manager = managers[index]
        kind, window = vllm_internals.kind_and_window(scheduler, index)
        if kind == CHUNKED:
            window = manager.attention_chunk_size
        holds_back = kind != MAMBA and vllm_internals.holds_back_a_block(scheduler, index)
        held_back = min(manager.block_size, hit_unit) if holds_back else 0
        medium = manager.block_pool.medium
        groups.append(CacheGroup(index, kind, manager.block_size, window, medium, held_back))
    lookahead = vllm_internals.num_lookahead_tokens(scheduler.kv_cache_manager.block_pool)
    offload, blocks_per_chunk = vllm_internals.offload_connector(scheduler)
    return Layout(
        groups=tuple(groups),
        hash_unit=hash_unit,
        hit_unit=hit_unit,
        lookahead=lookahead,
        offload=offload,
        blocks_per_chunk=blocks_per_chunk,
        computed_tail=vllm_internals.computed_tail(scheduler),
        replayed_tokens=vllm_internals.replayed_tokens(scheduler),
    )
