"""vLLM's block pool and store event, extended to say why each block was stored.

`BlockPool`'s own methods do all the caching, so nothing here can change what is scheduled. Each
override labels the blocks, calls `BlockPool`'s method with its events switched off, and then
queues labelled events. After any exception of ours, the pool goes back to vLLM's events.
"""

from collections.abc import Callable, Sequence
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
from ._engine.loads import current_load
from ._engine.wire_fields import (
    HashConverter,
    check_event_fields,
    extra_keys,
    lookahead_tokens,
    wire_id,
)

__all__ = ["OriginBlockPool", "OriginBlockStored"]

# A longer run of blocks becomes several events, so that the publisher can keep batches small.
_MAX_STORE_TOKENS = 1 << 18

# The arguments that the pool reads from calls to `BlockPool`'s methods, in vLLM's order.
_FULL_ARGUMENTS = (
    "request",
    "blocks",
    "num_cached_blocks",
    "num_full_blocks",
    "block_size",
    "kv_cache_group_id",
    "block_mask",
)
_PARTIAL_ARGUMENTS = ("request", "block", "num_tokens", "kv_cache_group_id", "block_size")
_HIT_ARGUMENTS = ("request", "num_cached_blocks", "block_size", "kv_cache_group_id")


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
    # On a store that starts a prompt: the engine's cache groups and hit rules, as JSON.
    layout: str | None = None
    # On the first store that an admission makes: the prompt's length, its hit, and more.
    admission: dict[str, Any] | None = None

    def __hash__(self) -> int:
        return hash((BlockStored.__hash__(self), self.origin, self.promotion))


class OriginBlockPool(BlockPool):
    """A `BlockPool` whose stores are `OriginBlockStored`, with one label for each event.

    Each override takes whatever arguments `BlockPool`'s method takes, and passes them on unchanged.

    Loads and admissions happen outside the pool, and the plugin's scheduler hooks report them. A
    pool without those hooks reports no loads, and reports hits only in `emit_cached_block_events`.

    Attributes:
        num_copies: the cached copies of all hashes, according to the pool's events. vLLM itself
            counts only distinct hashes.
    """

    enable_kv_cache_events: bool
    num_copies: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start_labelling([self], Fallback(self), None, reuse_has_tokens=True)

    def cache_full_blocks(self, *args: Any, **kwargs: Any) -> Any:
        """Cache the blocks as vLLM does, and queue a store for each run of equal labels."""
        if self._labelling:
            try:
                request, blocks, first, last, block_size, group_id, mask = self._read_full(
                    args, kwargs
                )
                # Label first: caching gives every block a hash, which would hide a promotion.
                spans = labels.label_full_blocks(request, blocks, first, last, block_size, mask)
            except Exception:
                self._fallback.take()
        if not self._labelling:
            return super().cache_full_blocks(*args, **kwargs)

        result = self._call_without_events(super().cache_full_blocks, args, kwargs)
        try:
            for label, start, end in spans:
                self._queue_store(request, label, start, end, block_size, group_id)
        except Exception:
            self._fallback.take()
        return result

    def cache_partial_block(self, *args: Any, **kwargs: Any) -> Any:
        """Cache part of a block as vLLM does, and queue a store from the block's first token."""
        if self._labelling:
            try:
                request, block, end, group_id, block_size, replaces = self._read_partial(
                    args, kwargs
                )
                # A block whose contents are replaced is new, and not promoted.
                was_cached = block.block_hash is not None and not replaces
            except Exception:
                self._fallback.take()

        # vLLM's events stay on here, because only its event shows that the entry is new.
        num_queued = len(self.kv_event_queue)
        result = super().cache_partial_block(*args, **kwargs)
        if self._labelling and len(self.kv_event_queue) > num_queued:
            del self.kv_event_queue[num_queued:]  # vLLM's event has only the last hash unit
            try:
                label = labels.label_partial_block(request, end, was_cached=was_cached)
                start = (end - 1) // block_size * block_size
                self._queue_store(request, label, start, end, end - start, group_id)
            except Exception:
                self._fallback.take()
        return result

    def emit_cached_block_events(self, *args: Any, **kwargs: Any) -> None:
        """Queue `REUSED` for the blocks of a request's hit that are still cached."""
        if not self._labelling:
            return
        try:
            read = argument_reader(self, "emit_cached_block_events", *_HIT_ARGUMENTS)
            request, num_blocks, block_size, group_id = read(args, kwargs)
            num_hit_tokens = num_blocks * block_size
            blocks = [
                self._cached_block(request, end, group_id) or self.null_block
                for end in range(block_size, num_hit_tokens + 1, block_size)
            ]
            self._report_hit(request, blocks, num_hit_tokens, block_size, group_id)
        except Exception:
            self._fallback.take()

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        """Empty the cache as vLLM does. Returns False if blocks are in use."""
        self._queue_removals_of_all_pools()
        # `AllBlocksCleared` means the GPU tier, so any other pool has to send removals.
        sends_removals = self.medium != MEDIUM_GPU
        if self._labelling and sends_removals:
            try:
                cached_keys = vllm_internals.cached_keys(self)
            except Exception:
                self._fallback.take()

        if self._labelling and sends_removals:
            was_reset = self._call_without_events(super().reset_prefix_cache, args, kwargs)
            if was_reset:
                self._removed_keys += cached_keys
        else:
            was_reset = super().reset_prefix_cache(*args, **kwargs)
            if was_reset:
                self.num_copies = 0
        return was_reset

    def take_events(self, *args: Any, **kwargs: Any) -> list[KVCacheEvent]:
        """Return the queued events, and empty the queue."""
        self._queue_removals_of_all_pools()
        return super().take_events(*args, **kwargs)

    # Starting and stopping

    def _start_labelling(
        self,
        queue_pools: list["OriginBlockPool"],
        fallback: Fallback,
        description: Description | None,
        reuse_has_tokens: bool,
    ) -> None:
        """Set up a pool on which `BlockPool.__init__` has run, and which has cached nothing yet.

        Args:
            queue_pools: all the pools that share this pool's event queue, including this pool.
            fallback: stops the labelling after an exception.
            description: supplies the `layout` field. A pool without a scheduler has none.
            reuse_has_tokens: whether `REUSED` stores carry their token ids.
        """
        require(self, "cached_block_hash_to_block", "hash_block_size", "kv_event_queue", "medium")
        check_event_fields(OriginBlockStored)
        self._read_full = argument_reader(self, "cache_full_blocks", *_FULL_ARGUMENTS)
        self._read_partial = argument_reader(
            self, "cache_partial_block", *_PARTIAL_ARGUMENTS, replace_existing_hashes=False
        )
        self.num_copies = 0
        self._labelling = self.enable_kv_cache_events
        self._queue_pools = queue_pools
        self._fallback = fallback
        self._description = description
        self._reuse_has_tokens = reuse_has_tokens
        self._hashes = HashConverter()
        self._num_lookahead_tokens = vllm_internals.num_lookahead_tokens(self)
        # vLLM queues one event for each evicted block. This pool collects the blocks' keys, and
        # queues one event for all of them before the next store.
        self._removed_keys: list[bytes] = []
        if self._labelling:
            vllm_internals.divert_removals(self, self._removed_keys.extend)
            fallback.undo_steps.append(self._stop_labelling)

    def _stop_labelling(self) -> None:
        self._labelling = False
        unsent_keys = self._removed_keys
        self._removed_keys = []
        vllm_internals.restore_removals(self, unsent_keys)

    def _call_without_events(
        self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self.enable_kv_cache_events = False
        try:
            return method(*args, **kwargs)
        finally:
            self.enable_kv_cache_events = True

    # Hits

    def _report_hit(
        self,
        request: Request,
        blocks: Sequence[KVCacheBlock],
        num_hit_tokens: int,
        block_size: int,
        group_id: int,
    ) -> None:
        """Queue `REUSED` for a request's local hit, which lies in the request's first `blocks`."""
        if not self._labelling:
            return
        num_full_blocks = num_hit_tokens // block_size
        for label, start, end in labels.label_hit(blocks[:num_full_blocks], block_size):
            self._queue_store(request, label, start, end, block_size, group_id)

        if len(blocks) > num_full_blocks and not blocks[num_full_blocks].is_null:
            # The hit ends inside a block. Another group may have cut the hit short, at a token
            # where this group has no entry. So report this group's longest entry within the hit.
            start = num_full_blocks * block_size
            for end in range(num_hit_tokens, start, -self.hash_block_size):
                if self._cached_block(request, end, group_id) is not None:
                    self._queue_store(request, REUSED, start, end, end - start, group_id)
                    break

    def _cached_block(
        self, request: Request, num_tokens: int, group_id: int
    ) -> KVCacheBlock | None:
        """The block that the group has cached under the hash of the request's first tokens."""
        block_hash = request.block_hashes[num_tokens // self.hash_block_size - 1]
        key = make_block_hash_with_group_id(block_hash, group_id)
        return self.cached_block_hash_to_block.get_one_block(key)

    # Writing events

    def _queue_store(
        self, request: Request, label: Label, start: int, end: int, block_size: int, group_id: int
    ) -> None:
        """Queue the store of the request's tokens `start` to `end`, in blocks of `block_size`."""
        num_blocks = (end - start) // block_size
        if num_blocks > 1 and end - start > _MAX_STORE_TOKENS:
            middle = start + num_blocks // 2 * block_size
            self._queue_store(request, label, start, middle, block_size, group_id)
            self._queue_store(request, label, middle, end, block_size, group_id)
            return

        # request.block_hashes[i] is the hash of the request's first (i + 1) * unit tokens.
        unit = self.hash_block_size
        step = block_size // unit
        digests = request.block_hashes[start // unit + step - 1 : end // unit : step]
        parent = self._hashes.one(request.block_hashes[start // unit - 1]) if start else None
        lora = request.lora_request
        event = OriginBlockStored(
            block_hashes=self._hashes.many(digests),
            parent_block_hash=parent,
            token_ids=[],
            block_size=block_size,
            lora_id=lora.adapter_id if lora else None,
            medium=self.medium,
            lora_name=lora.name if lora else None,
            group_idx=group_id,
            session_id=request.session_id,
            origin=label.origin,
            promotion=label.promotion,
            request_id=wire_id(request),
            layout=self._layout_for_store(start),
        )
        if label is not REUSED or self._reuse_has_tokens:
            event.token_ids = request.all_token_ids[start:end]
            event.extra_keys = extra_keys(self, request, start, end, block_size)
            if self._num_lookahead_tokens:
                event.lookahead_token_ids = lookahead_tokens(self, request, start, end, block_size)
        if label is LOADED and (load := current_load(request)):
            event.load_seconds = load.seconds
        if label is not REUSED:
            self.num_copies += num_blocks

        if self._removed_keys:  # these evictions came first
            self._queue_removals()
        self.kv_event_queue.append(event)

    def _layout_for_store(self, start: int) -> str | None:
        description = self._description
        try:
            if description is not None and (start == 0 or description.on_every_store):
                return description.layout
        except Exception:
            self._fallback.skip_record()
        return None

    def _queue_removals(self) -> None:
        for group_id, hashes in self._hashes.by_group(self._removed_keys).items():
            removal = BlockRemoved(block_hashes=hashes, medium=self.medium, group_idx=group_id)
            self.kv_event_queue.append(removal)
        self.num_copies -= len(self._removed_keys)
        self._removed_keys.clear()

    def _queue_removals_of_all_pools(self) -> None:
        try:
            for pool in self._queue_pools:
                if pool._removed_keys:
                    pool._queue_removals()
        except Exception:
            self._fallback.take()
