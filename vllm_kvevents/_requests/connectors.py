"""What an engine's description says of its connectors, and of the sizes of its blocks."""

import mmap
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from .._cache.layout import (
    MULTI_CONNECTOR,
    OFFLOADING,
    SHARED_TIER,
    SIMPLE_OFFLOAD,
    EngineDescription,
)

# The options of vLLM's CPU tier with the values that the quick replay assumes.
_USUAL_OPTIONS: dict[str, tuple[object, ...]] = {
    "access_mode": ("read_write",),
    "blocks_per_chunk": (1,),
    "eviction_policy": ("lru",),
    "offload_prompt_only": (True,),
    "spec_name": ("CPUOffloadingSpec",),
    "store_threshold": (0, 1),
    "store_trigger": ("on_compute",),
}
# These options change no hit.
NEUTRAL_OPTIONS = (
    "async_init",
    "async_init_pin_pace",
    "canonical_layout",
    "cpu_bytes_to_use",
    "cpu_bytes_to_use_per_rank",
    "num_cpu_blocks",
    "self_describing_kv_events",
)
# These options of vLLM's CPU tier change the bytes that a block takes there.
_LAYOUT_OPTIONS = ("block_size", "blocks_per_chunk", "canonical_layout", "spec_name")
_NOT_MLA_KINDS = ("chunked_local_attention", "full_attention", "mamba", "sliding_window")


class Connector(msgspec.Struct):
    """One of an engine's KV connectors.

    Attributes:
        name: the name of the connector's class.
        options: the `kv_connector_extra_config`. An engine leaves out options that may be secret.
        blocks: the size of a CPU tier, or 0 if the size is unknown.
        config: the JSON of `--kv-transfer-config`, or None if part of the JSON is unknown.
    """

    name: str
    options: dict[str, Any] = {}
    blocks: Annotated[int, msgspec.Meta(ge=0, le=1 << 40)] = 0
    config: dict[str, Any] | None = None

    def unusual_options(self) -> list[str]:
        """The names of the options that may make hits differ from the quick replay's."""
        return [
            name
            for name, value in self.options.items()
            if name not in NEUTRAL_OPTIONS and value not in _USUAL_OPTIONS.get(name, ())
        ]


def connectors_of(engine: EngineDescription) -> list[Connector] | None:
    """The engine's connector, and then any inside a `MultiConnector`. None if they are unknown."""
    try:
        return msgspec.convert(engine.settings.get("connectors"), list[Connector])
    except msgspec.ValidationError:
        return None


def has_no_connector(engines: Sequence[EngineDescription]) -> bool:
    """Whether every engine is known to have no connector."""
    return bool(engines) and all(connectors_of(engine) == [] for engine in engines)


def other_connectors(engines: Sequence[EngineDescription]) -> list[str]:
    """The names of the engines' connectors, other than vLLM's CPU tiers."""
    names = {connector.name for engine in engines for connector in connectors_of(engine) or ()}
    return sorted(names - {MULTI_CONNECTOR, OFFLOADING, SIMPLE_OFFLOAD})


def cpu_tier(engine: EngineDescription) -> Connector | None:
    """The engine's only CPU tier. None unless the tier is vLLM's own, with no tier behind it."""
    connectors = connectors_of(engine) or []
    tiers = [
        connector for connector in connectors if connector.name in (OFFLOADING, SIMPLE_OFFLOAD)
    ]
    is_shared = engine.layout is not None and engine.layout.offload == SHARED_TIER
    return tiers[0] if len(tiers) == 1 and not is_shared else None


def tier_block_bytes(engine: EngineDescription, connector: str | None = None) -> float | None:
    """The `cpu_bytes_to_use` that a block takes in a CPU tier. None if that cannot be known.

    Args:
        engine: one data-parallel rank, with all of its GPUs.
        connector: the tier's class. The default is today's, or else `OffloadingConnector`.
    """
    today = cpu_tier(engine)
    connector = connector or (today.name if today else OFFLOADING)
    measured = _measured_block_bytes(today) if today and today.name == connector else None
    gpus = engine.settings.get("world_size", 1)
    gpus = gpus if isinstance(gpus, int) and gpus > 0 else 0
    if connector == SIMPLE_OFFLOAD:
        return engine.block_bytes * gpus or measured
    if today and measured and not today.options.keys().isdisjoint(_LAYOUT_OPTIONS):
        return measured
    if stated := engine.tier_block_bytes or measured:
        return stated
    # An older plugin gives only the bytes on one GPU.
    if gpus > 1 and _may_share_one_copy(engine):
        return None
    padding = -engine.block_bytes % mmap.PAGESIZE
    return (engine.block_bytes + padding) * gpus or None


def _measured_block_bytes(tier: Connector) -> float | None:
    memory = tier.options.get("cpu_bytes_to_use")
    is_known = isinstance(memory, int | float) and memory > 0 and tier.blocks
    return tier.options["cpu_bytes_to_use"] / tier.blocks if is_known else None


def _may_share_one_copy(engine: EngineDescription) -> bool:
    """Whether an MLA model's GPUs may share a tier's blocks. The executor and hosts then decide."""
    splits = ("pipeline_parallel_size", "decode_context_parallel_size")
    if any(engine.settings.get(name, 1) != 1 for name in splits):
        return False
    groups = engine.layout.groups if engine.layout else ()
    return not any(group.kind in _NOT_MLA_KINDS for group in groups)


def doubles_in_8_bits(engines: Sequence[EngineDescription]) -> bool:
    """Whether a cache in 8 bits is known to hold twice the blocks, of the same size as today.

    The blocks do not double if values have 8 bits or fewer already, or if a sparse model's index
    keeps its size. A Mamba state keeps its size too, so vLLM doubles a Mamba hybrid's block size.
    """
    managers = [manager for engine in engines for manager in engine.managers]
    return bool(managers) and all(manager.value_bits >= 16 for manager in managers)
