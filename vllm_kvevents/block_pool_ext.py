"""vLLM's block pool and store event, extended to say why each block was stored.

vLLM's own methods do all the caching. The pool looks at the blocks before and after each call
and writes the events itself, so it cannot change what is scheduled.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from vllm.distributed.kv_events import MEDIUM_GPU, BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock, make_block_hash_with_group_id
from vllm.v1.request import Request

from ._engine import vllm_internals
from ._engine.request_notes import MAX_REQUEST_ID_BYTES, current_load, shortened_id
from ._engine.wire_fields import HashConverter, extra_keys

__all__ = ["OriginBlockPool", "OriginBlockStored"]

# (origin, promotion)
_Label = tuple[str, str | None]
_NEW: _Label = ("NEW", None)
_REUSED: _Label = ("REUSED", None)
_LOADED: _Label = ("PROMOTED", "LOADED")
_IN_PLACE: _Label = ("PROMOTED", "IN_PLACE")


class OriginBlockStored(BlockStored, tag="BlockStored"):  # type: ignore[call-arg]
    """`BlockStored` with its origin. The tag keeps it readable by vLLM's own decoder."""

    # NEW, REUSED or PROMOTED. None means "not reported", never NEW.
    origin: str | None = None
    # LOADED or IN_PLACE, if the origin is PROMOTED.
    promotion: str | None = None
    # The engine's id of the request behind the event.
    request_id: str | None = None
    # Time from admission until an asynchronous load was ready.
    load_seconds: float | None = None

    def __hash__(self) -> int:
        return hash((BlockStored.__hash__(self), self.origin, self.promotion))


class OriginBlockPool(BlockPool):
    """A `BlockPool` whose stores are `OriginBlockStored`, one label to an event.

    Loads and admissions happen outside the pool. Without the scheduler hooks that the plugin
    installs, it reports no load, and reuse only through `emit_cached_block_events`.
    """

    enable_kv_cache_events: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start_labelling([])

    def _start_labelling(self, queue_pools: list["OriginBlockPool"]) -> None:
        """Set up a new or upgraded pool. `queue_pools` are all the pools on its event queue."""
        self._labelling = self.enable_kv_cache_events
        self._hashes = HashConverter()
        self._lookahead = vllm_internals.num_lookahead_tokens(self)
        self._queue_pools = queue_pools
        queue_pools.append(self)
        # Keys removed since the last queued event. They become one event, not one each.
        self._removed_keys: list[bytes] = []
        if self._labelling:
            vllm_internals.divert_removals(self, self._removed_keys.extend)

    def cache_full_blocks(
        self,
        request: Request,
        blocks: list[KVCacheBlock],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        block_mask: list[bool] | None = None,
    ) -> None:
        first, last = num_cached_blocks, num_full_blocks
        runs: Sequence[tuple[_Label, int, int]]
        if not self._labelling:
            runs = ()
        elif (
            last == first + 1
            and block_mask is None
            and blocks[first].block_hash is None
            and not blocks[first].is_null
            and current_load(request) is None
        ):
            runs = ((_NEW, first * block_size, last * block_size),)  # nearly every decode store
        else:
            runs = _label_runs(request, blocks, first, last, block_size, block_mask)
        self.enable_kv_cache_events = False
        try:
            BlockPool.cache_full_blocks(
                self, request, blocks, first, last, block_size, kv_cache_group_id, block_mask
            )
        finally:
            self.enable_kv_cache_events = self._labelling
        for label, start, end in runs:
            self._queue_store(request, label, start, end, block_size, kv_cache_group_id)

    def cache_partial_block(
        self,
        request: Request,
        block: KVCacheBlock,
        num_tokens: int,
        kv_cache_group_id: int,
        block_size: int,
        replace_existing_hashes: bool = False,
    ) -> bytes | None:
        # Replaced hashes mean replaced contents, which is no promotion.
        was_cached = block.block_hash is not None and not replace_existing_hashes
        queue = self.kv_event_queue
        num_queued = len(queue)
        key = super().cache_partial_block(
            request, block, num_tokens, kv_cache_group_id, block_size, replace_existing_hashes
        )
        if len(queue) > num_queued:
            # vLLM added an entry. Its own event covers only the last hash unit of it.
            del queue[num_queued:]
            load = current_load(request)
            loaded = load is not None and load.start < num_tokens <= load.end
            label = _IN_PLACE if was_cached else _LOADED if loaded else _NEW
            start = (num_tokens - 1) // block_size * block_size
            size = num_tokens - start
            self._queue_store(request, label, start, num_tokens, size, kv_cache_group_id)
        return key

    def emit_cached_block_events(
        self, request: Request, num_cached_blocks: int, block_size: int, kv_cache_group_id: int
    ) -> None:
        if self._labelling:
            ends = range(block_size, num_cached_blocks * block_size + 1, block_size)
            found = (self._cached_block(request, end, kv_cache_group_id) for end in ends)
            blocks = [block or self.null_block for block in found]
            self._report_hit(
                request, blocks, num_cached_blocks * block_size, block_size, kv_cache_group_id
            )

    def reset_prefix_cache(self) -> bool:
        if not self._labelling:
            return super().reset_prefix_cache()
        self._queue_all_removals()
        if self.medium == MEDIUM_GPU:
            return super().reset_prefix_cache()
        # AllBlocksCleared means the GPU tier, so any other pool has to name what it drops.
        keys = vllm_internals.cached_keys(self)
        self.enable_kv_cache_events = False
        try:
            was_reset = super().reset_prefix_cache()
        finally:
            self.enable_kv_cache_events = True
        if was_reset:
            self._removed_keys += keys
        return was_reset

    def take_events(self) -> list[KVCacheEvent]:
        self._queue_all_removals()
        return BlockPool.take_events(self)

    def _report_hit(
        self,
        request: Request,
        blocks: Sequence[KVCacheBlock],
        num_hit_tokens: int,
        block_size: int,
        group_id: int,
    ) -> None:
        """Queue `REUSED` for those of the request's `blocks` that hold its local hit."""
        num_full_blocks = num_hit_tokens // block_size
        start = 0
        for is_null, run in groupby([block.is_null for block in blocks[:num_full_blocks]]):
            end = start + len(list(run)) * block_size
            if not is_null:
                self._queue_store(request, _REUSED, start, end, block_size, group_id)
            start = end
        if len(blocks) > num_full_blocks and not blocks[num_full_blocks].is_null:
            # Another group can cut the hit short inside a block, where this group may have no
            # entry. Only a resident hash is ever named, so take the longest one that fits.
            for end in range(num_hit_tokens, start, -self.hash_block_size):
                if self._cached_block(request, end, group_id) is not None:
                    self._queue_store(request, _REUSED, start, end, end - start, group_id)
                    break

    def _cached_block(
        self, request: Request, num_tokens: int, group_id: int
    ) -> KVCacheBlock | None:
        block_hash = request.block_hashes[num_tokens // self.hash_block_size - 1]
        key = make_block_hash_with_group_id(block_hash, group_id)
        return self.cached_block_hash_to_block.get_one_block(key)

    def _queue_store(
        self, request: Request, label: _Label, start: int, end: int, block_size: int, group_id: int
    ) -> None:
        """Queue the one event for tokens `start` to `end`, in entries of `block_size`.

        Decoding stores one block at a time, and there each call made from here shows in the
        benchmark. So the common cases are spelt out before any helper is asked.
        """
        if self._removed_keys:
            self._queue_removals()
        # request.block_hashes[i] stands for the first (i + 1) * unit tokens.
        digests, unit, convert = request.block_hashes, self.hash_block_size, self._hashes
        if end - start == block_size:
            hashes = [convert.one(digests[end // unit - 1])]
        else:
            step = block_size // unit
            hashes = convert.many(digests[start // unit + step - 1 : end // unit : step])
        lora = request.lora_request
        if lora or request.mm_features or request.cache_salt or request.prompt_embeds is not None:
            keys = extra_keys(self, request, start, end, block_size)
        else:
            keys = [None] * len(hashes)
        request_id = request.request_id
        if len(request_id) > MAX_REQUEST_ID_BYTES or not request_id.isascii():
            request_id = shortened_id(request)
        event = OriginBlockStored(
            hashes,
            convert.one(digests[start // unit - 1]) if start else None,
            request.all_token_ids[start:end],
            block_size,
            lora.adapter_id if lora else None,
            self.medium,
            lora.name if lora else None,
            keys,
            group_id,
        )
        event.session_id = request.session_id
        event.origin, event.promotion = label
        event.request_id = request_id
        if lookahead := self._lookahead:
            event.lookahead_token_ids = _tokens_after(request, start, end, block_size, lookahead)
        if label is _LOADED and (load := current_load(request)) is not None:
            event.load_seconds = load.seconds
        self.kv_event_queue.append(event)

    def _queue_removals(self) -> None:
        keys = self._removed_keys
        for group_id, hashes in self._hashes.by_group(keys):
            self.kv_event_queue.append(BlockRemoved(hashes, self.medium, group_id))
        keys.clear()

    def _queue_all_removals(self) -> None:
        for pool in self._queue_pools:
            if pool._removed_keys:
                pool._queue_removals()


def _tokens_after(
    request: Request, start: int, end: int, block_size: int, count: int
) -> list[list[int]]:
    ends = range(start + block_size, end + 1, block_size)
    return [request.all_token_ids[block_end : block_end + count] for block_end in ends]


def _label_runs(
    request: Request,
    blocks: list[KVCacheBlock],
    first: int,
    last: int,
    block_size: int,
    block_mask: list[bool] | None,
) -> list[tuple[_Label, int, int]]:
    """Split `blocks[first:last]`, before vLLM caches them, into (label, start, end) token runs."""
    labels: list[_Label | None] = [
        None if block.is_null else _NEW if block.block_hash is None else _IN_PLACE
        for block in blocks[first:last]
    ]
    if block_mask is not None:
        labels = [label if keep else None for label, keep in zip(labels, block_mask, strict=False)]
    if (load := current_load(request)) is not None:
        whole = range(max(first, load.start // block_size), min(last, load.end // block_size))
        for index in whole:
            if labels[index - first] is _NEW:
                labels[index - first] = _LOADED
    runs = []
    start = first * block_size
    for label, run in groupby(labels):
        end = start + len(list(run)) * block_size
        if label is not None:
            runs.append((label, start, end))
        start = end
    return runs
