"""A real model's engine with no GPU, in words."""

from .._cache.layout import EngineDescription


def describe_cache(engine: EngineDescription, gpu: str) -> str:
    """The size of the engine's pool and of its hits, as a clause."""
    gpus = engine.settings["world_size"]
    is_given = any(map(engine.settings.get, ("num_gpu_blocks_override", "kv_cache_memory_bytes")))
    size = f"{engine.blocks:,} blocks ({engine.blocks * engine.block_bytes / 2**30:,.1f} GiB a GPU)"
    pool = f"{size}, as the flags say" if is_given else f"an estimated {size}"
    assert engine.layout is not None
    return (
        f"on {gpus} x {gpu}, the KV cache has {pool}, "
        f"and a hit is a multiple of {engine.layout.hit_unit:,} tokens"
    )
