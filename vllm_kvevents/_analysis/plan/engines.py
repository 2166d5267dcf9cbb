"""What an engine's description means for a replay."""

from typing import Annotated, Any

import msgspec

from ..._cache.layout import (
    OFFLOADING,
    SHARED_TIER,
    SIMPLE_OFFLOAD,
    EngineDescription,
    GroupManager,
)

FULL = "FullAttentionManager"
WINDOW = "SlidingWindowManager"
MAMBA = "MambaManager"
HYBRID = "a hybrid or sliding-window model"
ADMISSION_WINDOW = "cache_aware_admission_window"
RETENTION = "prefix_cache_retention_interval"

SANDBOX_LAYOUTS = {
    "full": (FULL,),
    "sliding": (FULL, WINDOW),
    "mamba": (FULL, MAMBA),
    "sliding-first": (WINDOW, FULL),  # as in gpt-oss and Gemma 3
}
SANDBOX_WINDOW_BLOCKS = 4

# The options of vLLM's CPU tier that the quick model stands for, and those that change no hit.
_USUAL_OPTIONS: dict[str, tuple[object, ...]] = {
    "access_mode": ("read_write",),
    "blocks_per_chunk": (1,),
    "eviction_policy": ("lru",),
    "offload_prompt_only": (True,),
    "spec_name": ("CPUOffloadingSpec",),
    "store_threshold": (0, 1),
    "store_trigger": ("on_compute",),
}
NEUTRAL_OPTIONS = (
    "async_init",
    "async_init_pin_pace",
    "canonical_layout",
    "cpu_bytes_to_use",
    "cpu_bytes_to_use_per_rank",
    "num_cpu_blocks",
    "self_describing_kv_events",
)


class Tier(msgspec.Struct):
    """A connector: its class, its `kv_connector_extra_config`, and its size if that is known."""

    name: str
    options: dict[str, Any] = {}
    blocks: Annotated[int, msgspec.Meta(ge=0, le=1 << 40)] = 0

    def unusual_options(self) -> list[str]:
        """Those that may change its hits."""
        return [
            name
            for name, value in self.options.items()
            if name not in NEUTRAL_OPTIONS and value not in _USUAL_OPTIONS.get(name, ())
        ]


def cpu_tier(engine: EngineDescription) -> Tier | None:
    """The engine's CPU tier, if it has just one, which is vLLM's own and has none behind it."""
    try:
        connectors = msgspec.convert(engine.settings.get("connectors", []), list[Tier])
    except msgspec.ValidationError:
        return None
    tiers = [each for each in connectors if each.name in (OFFLOADING, SIMPLE_OFFLOAD)]
    is_shared = engine.layout is not None and engine.layout.offload == SHARED_TIER
    return tiers[0] if len(tiers) == 1 and not is_shared else None


def beyond_the_model(engine: EngineDescription) -> str | None:
    """What the engine has that the quick model does not know, if anything."""
    if any(each.name != FULL for each in engine.managers) or len(engine.managers) > 1:
        return HYBRID
    if engine.settings.get("speculative_method"):
        return "speculative decoding"
    if engine.settings.get(ADMISSION_WINDOW):
        return "cache-aware admission"
    tier = cpu_tier(engine)
    if tier and tier.name != OFFLOADING:
        return tier.name
    if tier and tier.unusual_options():
        return f"a CPU tier with {tier.unusual_options()[0]}"
    return None


def sandbox_engine(layout: str, block_size: int, block_bytes: int) -> EngineDescription:
    """An engine with one of `SANDBOX_LAYOUTS`, and vLLM's defaults for a large GPU."""
    window = {"sliding_window": SANDBOX_WINDOW_BLOCKS * block_size}
    managers = tuple(
        GroupManager(name, block_size, window if name == WINDOW else {})
        for name in SANDBOX_LAYOUTS[layout]
    )
    settings = {"max_num_batched_tokens": 8192, "max_num_seqs": 1024, "async_scheduling": True}
    return EngineDescription("", "", 0, None, settings, managers, block_bytes)
