"""Decides the label of each block that vLLM is about to cache."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from .loads import current_load


class Label(NamedTuple):
    """A store's `origin` and `promotion`."""

    origin: str
    promotion: str | None = None


NEW = Label("NEW")
REUSED = Label("REUSED")
LOADED = Label("PROMOTED", "LOADED")
IN_PLACE = Label("PROMOTED", "IN_PLACE")

# A label, and the start and the end of the request's tokens that have the label.
LabelledSpan = tuple[Label, int, int]

_is_null = attrgetter("is_null")


def label_full_blocks(
    request: Request,
    blocks: list[KVCacheBlock],
    first: int,
    last: int,
    block_size: int,
    block_mask: list[bool] | None,
) -> list[LabelledSpan]:
    """Label `blocks[first:last]`. Null and masked blocks are not cached, and get no label."""
    if first >= last:
        return []
    load = current_load(request)
    to_cache = blocks[first:last]
    null_or_cached = [block for block in to_cache if block.is_null or block.block_hash is not None]
    if block_mask is None and load is None and not null_or_cached:  # the usual case
        return [(NEW, first * block_size, last * block_size)]

    labels = list(map(_label_unless_loaded, to_cache))
    if block_mask is not None:
        labels = [label if keep else None for label, keep in zip(labels, block_mask, strict=False)]
    if load is not None:
        loaded_whole = range(
            max(first, load.start // block_size), min(last, load.end // block_size)
        )
        for index in loaded_whole:
            if labels[index - first] is NEW:
                labels[index - first] = LOADED
    return _spans(labels, first * block_size, block_size)


def label_partial_block(request: Request, num_tokens: int, *, was_cached: bool) -> Label:
    """Label a partial entry that ends at `num_tokens`. `was_cached`: its block had an entry."""
    if was_cached:
        return IN_PLACE
    load = current_load(request)
    return LOADED if load is not None and load.start < num_tokens <= load.end else NEW


def label_hit(blocks: Sequence[KVCacheBlock], block_size: int) -> list[LabelledSpan]:
    """Label the full blocks of a hit. Blocks outside an attention window are null."""
    if any(map(_is_null, blocks)):
        return _spans([None if block.is_null else REUSED for block in blocks], 0, block_size)
    return [(REUSED, 0, len(blocks) * block_size)] if blocks else []


def _label_unless_loaded(block: KVCacheBlock) -> Label | None:
    if block.is_null:
        return None
    # A block that already has a hash held a partial entry, and has now been filled.
    return NEW if block.block_hash is None else IN_PLACE


def _spans(labels: list[Label | None], start: int, block_size: int) -> list[LabelledSpan]:
    """Join neighbouring blocks with equal labels. The first block begins at token `start`."""
    spans = []
    for label, same in groupby(labels):
        end = start + len(list(same)) * block_size
        if label is not None:
            spans.append((label, start, end))
        start = end
    return spans
