"""vLLM's block pool and store event, extended to say why each block was stored.

vLLM's own methods do all the caching. The pool looks at the blocks before and after each call
and writes the events itself, so it cannot change what is scheduled. If that fails, it goes back
to vLLM's events.
"""

from collections.abc import Sequence
from typing import Any

from vllm.distributed.kv_events import MEDIUM_GPU, BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock, make_block_hash_with_group_id
from vllm.v1.request import Request

from ._engine import labels, vllm_internals
from ._engine.describe import Description
from ._engine.fallback import Fallback
from ._engine.hooks import argument_reader, require
from ._engine.labels import LOADED, REUSED, Label
from ._engine.request_notes import current_load, wire_id
from ._engine.wire_fields import HashConverter, check_event_fields, extra_keys, lookahead_tokens

__all__ = ["OriginBlockPool", "OriginBlockStored"]

_MAX_STORE_TOKENS = 1 << 18  # a longer run becomes several events, so that batches can be small

# The arguments that the pool reads, by vLLM's names.
_GROUP = ("block_size", "kv_cache_group_id")
_FULL_ARGUMENTS = (
    "request",
    "blocks",
    "num_cached_blocks",
    "num_full_blocks",
    *_GROUP,
    "block_mask",
)
_PARTIAL_ARGUMENTS = ("request", "block", "num_tokens", "kv_cache_group_id", "block_size")
_HIT_ARGUMENTS = ("request", "num_cached_blocks", *_GROUP)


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
    # On a store that starts a prompt: what decides the engine's hits, as JSON.
    layout: str | None = None
    # On the first store that an admission makes: the prompt's length, its hit, and more.
    admission: dict[str, Any] | None = None

    def __hash__(self) -> int:
        return hash((BlockStored.__hash__(self), self.origin, self.promotion))


class OriginBlockPool(BlockPool):
    """A `BlockPool` whose stores are `OriginBlockStored`, one label to an event.

    Each method takes whatever arguments `BlockPool`'s does, and passes them on as they came.
    Loads and admissions happen outside the pool. Without the scheduler hooks that the plugin
    installs, it reports no load, and reuse only through `emit_cached_block_events`.
    """

    enable_kv_cache_events: bool
    num_copies: int  # of hashes, as its events add up. vLLM counts only the distinct ones
    has_long_events: bool  # set when it queues any of several blocks

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start_labelling([self], Fallback(self), None, reuse_has_tokens=True)

    def cache_full_blocks(self, *args: Any, **kwargs: Any) -> Any:
        """Cache the blocks as vLLM does, and queue a store for each run with one label."""
        if not self._labelling:
            return self._cache_as_stock(*args, **kwargs)
        try:
            request, blocks, first, last, size, group_id, mask = self._read_full(args, kwargs)
            spans = None
            # Decoding stores one block at a time, and there each further call shows in the cost.
            plain_id = getattr(request, "_kvevents_plain_id", "")
            is_next = plain_id and last == first + 1 and first and mask is None
            if not is_next or blocks[first].block_hash or blocks[first].is_null:
                spans = labels.label_full_blocks(request, blocks, first, last, size, mask)
        except Exception:
            self._fallback.take()
            return self._cache_as_stock(*args, **kwargs)

        self.enable_kv_cache_events = False
        try:
            result = self._cache_as_stock(*args, **kwargs)
        finally:
            self.enable_kv_cache_events = True

        try:
            if spans is None:
                self._queue_next_block(request, plain_id, first * size, size, group_id)
            for label, start, end in spans or ():
                self._queue_store(request, label, start, end, size, group_id)
        except Exception:
            self._fallback.take()
        return result

    def cache_partial_block(self, *args: Any, **kwargs: Any) -> Any:
        """Cache part of a block as vLLM does, and queue a store from the block's start."""
        if self._labelling:
            try:
                request, block, end, group_id, size, replaces = self._read_partial(args, kwargs)
                # Replaced contents are no promotion.
                was_cached = block.block_hash is not None and not replaces
            except Exception:
                self._fallback.take()

        queue = self.kv_event_queue
        num_queued = len(queue)
        result = super().cache_partial_block(*args, **kwargs)
        if self._labelling and len(queue) > num_queued:
            # vLLM added an entry. Its own event covers only the last hash unit of it.
            del queue[num_queued:]
            try:
                label = labels.label_partial_block(request, end, was_cached=was_cached)
                start = (end - 1) // size * size
                self._queue_store(request, label, start, end, end - start, group_id)
            except Exception:
                self._fallback.take()
        return result

    def emit_cached_block_events(self, *args: Any, **kwargs: Any) -> None:
        """Queue `REUSED` for those blocks of a request's hit that are resident."""
        if not self._labelling:
            return
        try:
            read = argument_reader(self, "emit_cached_block_events", *_HIT_ARGUMENTS)
            request, num_blocks, size, group_id = read(args, kwargs)
            blocks = [
                self._cached_block(request, end, group_id) or self.null_block
                for end in range(size, num_blocks * size + 1, size)
            ]
            self._report_hit(request, blocks, num_blocks * size, size, group_id)
        except Exception:
            self._fallback.take()

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        """Empty the cache as vLLM does. Returns False if blocks are in use."""
        self._queue_all_removals()
        if not self._labelling or self.medium == MEDIUM_GPU:
            was_reset = super().reset_prefix_cache(*args, **kwargs)
            self.num_copies *= not was_reset
            return was_reset
        # AllBlocksCleared means the GPU tier, so any other pool has to name what it drops.
        try:
            keys = vllm_internals.cached_keys(self)
        except Exception:
            self._fallback.take()
            return super().reset_prefix_cache(*args, **kwargs)
        self.enable_kv_cache_events = False
        try:
            was_reset = super().reset_prefix_cache(*args, **kwargs)
        finally:
            self.enable_kv_cache_events = True
        if was_reset:
            self._removed_keys += keys
        return was_reset

    def take_events(self, *args: Any, **kwargs: Any) -> list[KVCacheEvent]:
        """Return the queued events, and empty the queue."""
        if self._removed_keys or self._shares_its_queue:
            self._queue_all_removals()
        return super().take_events(*args, **kwargs)

    def _start_labelling(
        self,
        queue_pools: list["OriginBlockPool"],
        fallback: Fallback,
        description: Description | None,
        reuse_has_tokens: bool,
    ) -> None:
        """Set up a new or upgraded pool. `queue_pools` are all the pools on its event queue."""
        require(self, "cached_block_hash_to_block", "hash_block_size", "kv_event_queue", "medium")
        check_event_fields(OriginBlockStored)
        self._read_full = argument_reader(self, "cache_full_blocks", *_FULL_ARGUMENTS)
        self._read_partial = argument_reader(
            self, "cache_partial_block", *_PARTIAL_ARGUMENTS, replace_existing_hashes=False
        )
        self._labelling = self.enable_kv_cache_events
        self._reuse_has_tokens = reuse_has_tokens
        self.num_copies = 0
        self.has_long_events = False
        self._hashes = HashConverter()
        self._lookahead = vllm_internals.num_lookahead_tokens(self)
        self._queue_pools = queue_pools
        self._shares_its_queue = len(queue_pools) > 1
        self._cache_as_stock = super().cache_full_blocks
        self._fallback = fallback
        self._description = description
        # Keys removed since the last queued event. They become one event, not one each.
        self._removed_keys: list[bytes] = []
        if self._labelling:
            vllm_internals.divert_removals(self, self._removed_keys.extend)
            fallback.undo_steps.append(self._stop_labelling)

    def _stop_labelling(self) -> None:
        self._labelling = False
        self.has_long_events = True
        keys = self._removed_keys
        self._removed_keys = []
        vllm_internals.restore_removals(self, keys)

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
        full_blocks = blocks if len(blocks) <= num_full_blocks else blocks[:num_full_blocks]
        for label, start, end in labels.label_hit(full_blocks, block_size):
            self._queue_store(request, label, start, end, block_size, group_id)
        if len(blocks) > num_full_blocks and not blocks[num_full_blocks].is_null:
            # Another group can cut the hit short inside a block, where this group may have no
            # entry. Only a resident hash is ever named, so take the longest one that fits.
            start = num_full_blocks * block_size
            for end in range(num_hit_tokens, start, -self.hash_block_size):
                if self._cached_block(request, end, group_id) is not None:
                    self._queue_store(request, REUSED, start, end, end - start, group_id)
                    break

    def _cached_block(
        self, request: Request, num_tokens: int, group_id: int
    ) -> KVCacheBlock | None:
        block_hash = request.block_hashes[num_tokens // self.hash_block_size - 1]
        key = make_block_hash_with_group_id(block_hash, group_id)
        return self.cached_block_hash_to_block.get_one_block(key)

    def _queue_store(
        self, request: Request, label: Label, start: int, end: int, block_size: int, group_id: int
    ) -> None:
        """Queue the event for tokens `start` to `end`, in entries of `block_size`."""
        if self._removed_keys:
            self._queue_removals()
        # request.block_hashes[i] stands for the first (i + 1) * unit tokens.
        digests = request.block_hashes
        unit = self.hash_block_size
        convert = self._hashes
        if end - start > max(block_size, _MAX_STORE_TOKENS):
            middle = start + (end - start) // block_size // 2 * block_size
            self._queue_store(request, label, start, middle, block_size, group_id)
            self._queue_store(request, label, middle, end, block_size, group_id)
            return
        step = block_size // unit
        hashes = convert.many(digests[start // unit + step - 1 : end // unit : step])
        self.num_copies += 0 if label is REUSED else len(hashes)
        self.has_long_events = True

        lora = request.lora_request
        event = OriginBlockStored(
            block_hashes=hashes,
            parent_block_hash=convert.one(digests[start // unit - 1]) if start else None,
            token_ids=[],
            block_size=block_size,
            lora_id=lora.adapter_id if lora else None,
            medium=self.medium,
            lora_name=lora.name if lora else None,
            group_idx=group_id,
        )
        event.origin, event.promotion = label
        event.session_id = request.session_id
        event.request_id = wire_id(request)
        description = self._description
        if description is not None and (start == 0 or description.on_every_store):
            try:
                event.layout = description.layout
            except Exception:
                self._fallback.skip_record()
        if label is LOADED:
            load = current_load(request)
            event.load_seconds = None if load is None else load.seconds

        if label is not REUSED or self._reuse_has_tokens:
            event.token_ids = request.all_token_ids[start:end]
            has_media = request.mm_features or request.prompt_embeds is not None
            if lora or has_media or (request.cache_salt and not start):
                event.extra_keys = extra_keys(self, request, start, end, block_size)
            else:
                event.extra_keys = [None] * len(hashes)
            if self._lookahead:
                event.lookahead_token_ids = lookahead_tokens(self, request, start, end, block_size)
            # Streamed input may yet bring media.
            has_more = (
                lora or has_media or self._lookahead or request.resumable or current_load(request)
            )
            if not (has_more or description is None or description.on_every_store):
                request._kvevents_plain_id = event.request_id
        self.kv_event_queue.append(event)

    def _queue_next_block(
        self, request: Request, request_id: str, start: int, block_size: int, group_id: int
    ) -> None:
        """`_queue_store` for one `NEW` block of plain text, after a prompt's first."""
        if self._removed_keys:
            self._queue_removals()
        digests = request.block_hashes
        unit = self.hash_block_size
        convert = self._hashes.one
        event = OriginBlockStored(
            block_hashes=[convert(digests[(start + block_size) // unit - 1])],
            parent_block_hash=convert(digests[start // unit - 1]),
            token_ids=request.all_token_ids[start : start + block_size],
            block_size=block_size,
            lora_id=None,
            medium=self.medium,
            lora_name=None,
            extra_keys=[None],
            group_idx=group_id,
            session_id=request.session_id,
            origin="NEW",
            request_id=request_id,
        )
        self.kv_event_queue.append(event)
        self.num_copies += 1

    def _queue_removals(self) -> None:
        keys = self._removed_keys
        self.num_copies -= len(keys)
        if len(keys) > 1:
            self.has_long_events = True
        for group_id, hashes in self._hashes.by_group(keys):
            removal = BlockRemoved(block_hashes=hashes, medium=self.medium, group_idx=group_id)
            self.kv_event_queue.append(removal)
        keys.clear()

    def _queue_all_removals(self) -> None:
        try:
            for pool in self._queue_pools:
                if pool._removed_keys:
                    pool._queue_removals()
        except Exception:
            self._fallback.take()


# The plugin's two ways in. They are not in `__all__`, and not public.


def start_labelling(
    pools: list[OriginBlockPool],
    fallback: Fallback,
    description: Description,
    reuse_has_tokens: bool,
) -> None:
    """Set up pools that were built as stock ones, and that share one event queue."""
    for pool in pools:
        pool._start_labelling(pools, fallback, description, reuse_has_tokens)


def report_hit(
    pool: OriginBlockPool,
    request: Request,
    blocks: Sequence[KVCacheBlock],
    num_hit_tokens: int,
    block_size: int,
    group_id: int,
) -> None:
    """Queue `REUSED` for an admission whose local hit is in the request's first `blocks`."""
    if pool._labelling:
        pool._report_hit(request, blocks, num_hit_tokens, block_size, group_id)
