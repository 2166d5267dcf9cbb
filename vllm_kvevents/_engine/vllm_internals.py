"""What the labelling relies on inside vLLM, and where the supported releases differ.

Private or undocumented names. The plugin checks at start-up for each name that it needs:

Scheduler
    `__init__` has built `kv_cache_manager` when it returns, and no block is cached yet.
    `_update_from_kv_xfer_finished` learns that asynchronous loads are over.
    `_update_waiting_for_remote_kv` caches a load. A failed load has already cut
    `request.num_computed_tokens` back. `_handle_invalid_blocks` learns which blocks failed.
    `_update_request_as_session` adds streamed input. `_free_request` ends every request, with
    `delay_free_blocks` if its load is still under way.
    `kv_event_publisher` has sent nothing yet. The publisher was made from `kv_events_config` and
    `parallel_config.data_parallel_index`, and appends each sent batch to `_buffer`.
    If the publisher has a socket `_pub`, it calls only `_pub.send_multipart(frames)` to send.
    `reset_prefix_cache` and `reset_connector_cache` queue events and publish none.
Connectors
    `MultiConnector._connectors` are its parts. A reset of `OffloadingConnector` empties its CPU
    tier alone. `SimpleCPUOffloadConnector` sends `AllBlocksCleared` when its own tier is emptied.
KVCacheManager
    `record_prefix_cache_stats` is called once for each admission, just after its blocks are
    allocated, also with statistics off. `prefix_cache_lookup_enabled` says whether a request
    reads the cache. `__init__` builds the coordinator.
KVCacheCoordinator
    `__init__` builds the pool by calling the name `BlockPool` of the coordinator's module.
    `allocate_new_computed_blocks` is called once for each admission with a hit or a load, when
    the admission can no longer fail and before any of its blocks is cached.
    `single_type_managers` each have `block_pool`, `block_size` and `req_to_blocks`.
BlockPool
    `cache_full_blocks` and `cache_partial_block` are the only ways for a hash to gain a copy.
    `emit_cached_block_events` is the stock reuse report, sent at every lookup.
    `_emit_block_removed_events` is called for every copy that is removed, except in a reset.
    `enable_kv_cache_events` switches the pool's own events off, and nothing else.
    `kv_event_queue`, `cached_block_hash_to_block` and `cached_block_hashes_by_block`.
    A key is the block hash followed by four bytes of group id.
    The pools of all groups share one event queue, as HiSparse's pool on the host does.

Names that only the engine's description uses. If one is missing, the description is shorter:

    The coordinator's `attention_groups` and `_cache_hit_alignment_tokens`. The cache manager's
    `kv_cache_event_metadata`. Each group's `use_eagle`, if it has one. The scheduler's
    `prefix_replay_tokens`, `prefill_chunk_alignment` and `aux_output_connector`.
    `kv_cache_utils.NONE_HASH`. `OffloadingConnector`'s `connector_scheduler`, with its `config`,
    `access_mode` and `manager.secondary_tiers`. Each connector's `_kv_transfer_config`.
    The CPU tiers' `manager._num_chunks` and `scheduler_manager.num_cpu_blocks`.
    `build_offloading_config`, and `CPUOffloadingSpec`'s `kv_bytes_per_chunk` and
    `replicated_layout`. Making that spec allocates nothing. Each group's `kv_cache_specs`.

Only an admission's `unit_hashes` use `hash_block_tokens` and `vllm.utils.hashing.sha256`.

The places where the patch adds lines are in `_patch/edits.py`.
"""

import copy
import dataclasses
import inspect
import re
from collections.abc import Callable
from typing import Any

import vllm
from vllm.config import KVTransferConfig
from vllm.v1 import kv_cache_interface
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from .._cache.layout import OFFLOADING, SHARED_TIER, SIMPLE_OFFLOAD, SPARSE_KINDS, WRITE_ONLY
from . import releases
from .hooks import argument_reader

GROUP_ID_BYTES = 4
_DRAWN_ENGINE_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(_dp\d+)*")
_USUAL_MANAGERS = (
    "ChunkedLocalAttentionManager",
    "FullAttentionManager",
    "MambaManager",
    "SlidingWindowManager",
)


def groups(scheduler: Any) -> list[Any]:
    """The manager of each KV cache group."""
    return scheduler.kv_cache_manager.coordinator.single_type_managers


def pools(scheduler: Any) -> list[BlockPool]:
    """The pools that write to the scheduler's event queue. A connector's own pool is not one."""
    group_pools = (group.block_pool for group in groups(scheduler))
    return list(dict.fromkeys((scheduler.kv_cache_manager.block_pool, *group_pools)))


def connectors(scheduler: Any) -> list[Any]:
    """The scheduler's connector, and those inside a `MultiConnector`."""
    found = [] if scheduler.connector is None else [scheduler.connector]
    for connector in found:
        found += getattr(connector, "_connectors", ())
    return found


def offload_connector(scheduler: Any) -> tuple[str | None, int]:
    """The offload connector's name and its blocks per chunk, if there is exactly one of vLLM's."""
    found = []
    for connector in connectors(scheduler):
        if is_a(connector, "OffloadingConnector"):
            found.append(_offloading_connector(connector.connector_scheduler))
        elif is_a(connector, "SimpleCPUOffloadConnector"):
            found.append((SIMPLE_OFFLOAD, 1))
    return found[0] if len(found) == 1 else (None, 1)


def _offloading_connector(scheduler_side: Any) -> tuple[str, int]:
    def is_read(tier: Any) -> bool:
        return not hasattr(tier, "access_mode") or tier.access_mode.can_read

    if not is_read(scheduler_side):
        return WRITE_ONLY, 1
    if any(map(is_read, getattr(scheduler_side.manager, "secondary_tiers", ()))):
        return SHARED_TIER, 1
    return OFFLOADING, scheduler_side.config.blocks_per_chunk


def tier_blocks(connector: Any) -> int:
    """The size of one of vLLM's CPU tiers, in the GPU's blocks. 0 if it is not known."""
    if is_a(connector, OFFLOADING):
        scheduler_side = connector.connector_scheduler
        num_chunks = getattr(scheduler_side.manager, "_num_chunks", 0)
        return num_chunks * scheduler_side.config.blocks_per_chunk
    if is_a(connector, SIMPLE_OFFLOAD):
        return getattr(connector.scheduler_manager, "num_cpu_blocks", 0)
    return 0


def params_and_block_size(group: Any) -> tuple[Any, int]:
    """A group's settings, as a dataclass, and its block size. Before 0.35, its spec has both."""
    if hasattr(group, "manager_config"):
        return group.manager_config.params, group.block_size
    return group.kv_cache_spec, group.kv_cache_spec.block_size


def block_bytes(scheduler: Any) -> int:
    """The memory that a block of the pool takes on one GPU. 0 if it is not known."""
    stages = getattr(scheduler.kv_cache_config, "pipeline_stages", ())
    return max((stage.bytes_per_block for stage in stages), default=0)


def tier_block_bytes(scheduler: Any) -> int:
    """The `cpu_bytes_to_use` that a block takes in an `OffloadingConnector` with its defaults."""
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import (
        build_offloading_config,
    )
    from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

    config = copy.copy(scheduler.vllm_config)
    config.kv_transfer_config = KVTransferConfig(
        kv_connector=OFFLOADING,
        kv_role="kv_both",
        kv_connector_extra_config={"cpu_bytes_to_use": 1},
    )
    spec = CPUOffloadingSpec(build_offloading_config(config, scheduler.kv_cache_config))
    parallel = config.parallel_config
    # Ranks that hold the same values share one copy on each host.
    copies = parallel.world_size // parallel.local_world_size if spec.replicated_layout else 1
    return int(spec.kv_bytes_per_chunk * copies)


def value_bits(group: Any) -> int:
    """The bits of each value, if all of a group's layers hold plain keys and values. Else 0."""
    if hasattr(group, "kv_cache_specs"):
        specs = list(group.kv_cache_specs.values())
    elif isinstance(group.kv_cache_spec, kv_cache_interface.MLAAttentionSpec):
        return 0  # before 0.35 one spec stands for all layers, and may hide a sparse model's index
    else:
        specs = [group.kv_cache_spec]
    bits = {8 * spec.dtype.itemsize if _is_plain_attention(spec) else 0 for spec in specs}
    return bits.pop() if len(bits) == 1 else 0


def _is_plain_attention(spec: Any) -> bool:
    """Whether the size of the layer's page follows from the size of a value alone."""
    own_formats = ("cache_role", "page_size_padded", "state_content_bytes")
    return (
        isinstance(spec, kv_cache_interface.AttentionSpec)
        and all(getattr(spec, name, None) is None for name in own_formats)
        and getattr(spec, "tokens_per_state", 1) == 1
    )


def is_a(connector: Any, class_name: str) -> bool:
    """`isinstance`, without importing a connector that may not be in use."""
    return any(kind.__name__ == class_name for kind in type(connector).__mro__)


def transfer_config(connector: Any) -> Any:
    """The `KVTransferConfig` that a connector was made from."""
    return connector._kv_transfer_config


def given_fields(transfer: Any) -> dict[str, Any]:
    """The JSON of `--kv-transfer-config` that makes this `KVTransferConfig`, less any defaults."""
    defaults = KVTransferConfig()
    given = {
        field.name: getattr(transfer, field.name)
        for field in dataclasses.fields(transfer)
        if getattr(transfer, field.name) != getattr(defaults, field.name)
    }
    if _DRAWN_ENGINE_ID.fullmatch(str(transfer.engine_id)):
        del given["engine_id"]
    return given


def has_one_tier(scheduler: Any) -> bool:
    """Whether all of the scheduler's events come from the GPU's pool."""
    senders = (type(connector).take_events.__qualname__ for connector in connectors(scheduler))
    silent = ("KVConnectorBase_V1.take_events", "MultiConnector.take_events")
    return len(pools(scheduler)) == 1 and all(sender in silent for sender in senders)


def counted_group(scheduler: Any) -> int:
    """The first group that stores all of a request's blocks, or else the first group."""
    kinds = [kind for kind, _ in scheduler.kv_cache_manager.kv_cache_event_metadata]
    return min(groups_in_hits(scheduler), key=lambda index: kinds[index] in SPARSE_KINDS)


def groups_in_hits(scheduler: Any) -> list[int]:
    """The indexes of the groups that take part in a hit. Other groups hold scratch space."""
    coordinator = scheduler.kv_cache_manager.coordinator
    if len(groups(scheduler)) == 1:
        return [0]
    return sorted(index for alike in coordinator.attention_groups for index in alike.group_ids)


def hit_unit(scheduler: Any) -> int:
    """Every hit is a multiple of this many tokens."""
    if len(groups(scheduler)) == 1:
        return groups(scheduler)[0].block_size
    return scheduler.kv_cache_manager.coordinator._cache_hit_alignment_tokens


def kind_and_window(scheduler: Any, index: int) -> tuple[str, int | None]:
    """A group's kind of attention and its window. The kind is "unknown" for a custom hit rule."""
    kind, window = scheduler.kv_cache_manager.kv_cache_event_metadata[index]
    lookup = type(groups(scheduler)[index]).find_longest_cache_hit
    is_usual = lookup.__qualname__.partition(".")[0] in _USUAL_MANAGERS
    caps_its_hits = getattr(scheduler, "aux_output_connector", None) is not None
    return kind if is_usual and not caps_its_hits else "unknown", window


def replayed_tokens(scheduler: Any) -> int:
    """The tokens at a hit's end that are computed again, for a window that is never cached."""
    return getattr(scheduler, "prefix_replay_tokens", 0)


def computed_tail(scheduler: Any) -> int:
    """The tokens at a prompt's end that no local hit covers. Aligned chunks need two."""
    return 2 if getattr(scheduler, "prefill_chunk_alignment", 1) > 1 else 1


def holds_back_a_block(scheduler: Any, index: int) -> bool:
    """Whether a group drops the end of each hit for a draft model."""
    return getattr(groups(scheduler)[index], "use_eagle", False)


def root_hash() -> int | None:
    """The parent of every first block, as an integer hash."""
    digest = getattr(kv_cache_utils, "NONE_HASH", None)
    return None if digest is None else int.from_bytes(digest[-8:])


def hash_tokens(
    request: Request, parent: bytes | None, start: int, end: int, mm_index: int
) -> tuple[bytes, int]:
    """Hash tokens as vLLM does a block, with salt, adapter and media. Also gives the `mm_index`."""
    from vllm.utils.hashing import sha256  # the labels must not depend on this name

    keys, mm_index = kv_cache_utils.generate_block_hash_extra_keys(request, start, end, mm_index)
    tokens = request.all_token_ids[start:end]
    return kv_cache_utils.hash_block_tokens(sha256, parent, tokens, keys), mm_index


def take_events(scheduler: Any) -> list[Any]:
    """The events that the scheduler would publish at the end of its next step."""
    events = list(scheduler.kv_cache_manager.take_events() or ())
    if scheduler.connector is not None:
        events += scheduler.connector.take_events() or ()
    return events


def publishing_socket(scheduler: Any) -> Any:
    """The publisher's live socket. None on an untested release, which may send in other ways."""
    is_tested = releases.untested(vllm.__version__) is None
    return getattr(scheduler.kv_event_publisher, "_pub", None) if is_tested else None


def divert_removals(pool: BlockPool, sink: Callable[[list[bytes]], None]) -> None:
    """Make the pool pass the keys of removed blocks to `sink`, and queue no event for them."""
    read = argument_reader(pool, "_emit_block_removed_events", "block_hashes")
    takes_no_more = len(inspect.signature(pool._emit_block_removed_events).parameters) == 1
    if takes_no_more and releases.untested(vllm.__version__) is None:
        # vLLM calls this for every evicted block. A tested release passes only the keys.
        pool._emit_block_removed_events = sink
    else:
        pool._emit_block_removed_events = lambda *args, **kwargs: sink(*read(args, kwargs))


def restore_removals(pool: BlockPool, unsent: list[bytes]) -> None:
    """Undo `divert_removals`, and queue stock events for the keys that have none yet."""
    del pool._emit_block_removed_events
    pool._emit_block_removed_events(block_hashes=unsent)


def cached_keys(pool: BlockPool) -> list[bytes]:
    """One key for each physical copy in the pool."""
    return [
        key
        for block in pool.blocks
        if block.block_hash is not None
        for key in (block.block_hash, *pool.cached_block_hashes_by_block.get(block.block_id, ()))
    ]


def num_lookahead_tokens(pool: BlockPool) -> int:
    """Tokens past a block that its hash covers. vLLM 0.32 has none."""
    return getattr(pool, "num_hash_lookahead_tokens", 0)


def block_extra_keys(
    pool: BlockPool, request: Request, start: int, end: int, mm_index: int
) -> tuple[tuple[Any, ...] | None, int]:
    """One block's extra keys as they are hashed, and the next block's `mm_index`."""
    lookahead = num_lookahead_tokens(pool)
    if lookahead:
        return kv_cache_utils.generate_lookahead_block_hash_extra_keys(
            request, start, end, end + lookahead, mm_index
        )
    return kv_cache_utils.generate_block_hash_extra_keys(request, start, end, mm_index)
