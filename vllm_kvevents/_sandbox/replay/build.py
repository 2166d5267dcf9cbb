"""Builds vLLM's scheduler as an engine has described itself."""

import dataclasses
import mmap
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import msgspec
import torch
from vllm import ModelRegistry
from vllm import config as configs
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import kv_cache_utils, single_type_kv_cache_manager
from vllm.v1.structured_output import StructuredOutputManager

from ..._analysis.replay.schedulers import FULL, MAMBA
from ..._cache.layout import DRAFT_SETTINGS, OFFLOADING, EngineDescription, GroupManager
from ..._requests.connectors import NEUTRAL_OPTIONS, Connector, cpu_tier
from ..launch import MODEL_DIR

# A recording must not name code to import. The other settings concern the model or other ranks.
_NOT_REPLAYED = (
    "enable_prefill_hold",
    "is_multimodal_model",
    "kv_offloading_size",
    "runner_type",
    "scheduler_cls",
)
_BLOCK_BYTES = mmap.PAGESIZE  # a CPU tier pads each block to a page


def build_scheduler(
    engine: EngineDescription,
    tried: Mapping[str, Any],
    *,
    blocks: int,
    offload_blocks: int,
    longest: int,
    has_tier_today: bool = False,
    watch: Callable[[Any], None] = lambda config: None,
) -> Any:
    """A scheduler that sends no events. vLLM's own errors for bad settings pass through.

    Args:
        engine: the recorded engine.
        tried: the settings that differ from the recorded engine's.
        blocks: the size of the GPU pool, in the recorded engine's blocks.
        offload_blocks: the size of the CPU tier, in the same blocks.
        longest: the tokens of the longest request.
        has_tier_today: the engine has an offload tier. vLLM's CPU tier stands in for any other.
        watch: is given the scheduler's and the cache's config before the scheduler reads them.
    """
    managers, blocks_in_one = _managers(engine, tried)
    config = _config(engine, tried, longest)
    watch(config.scheduler_config)
    watch(config.cache_config)
    if offload_blocks:
        # Most other connectors keep replies too. A tier that is added has vLLM's defaults.
        stand_in = Connector(OFFLOADING, {"offload_prompt_only": not has_tier_today})
        tier = tried.get("kv_transfer_config") or cpu_tier(engine) or stand_in
        config.kv_transfer_config = _transfer_config(tier, offload_blocks // blocks_in_one)
    groups = [_group(index, manager, config) for index, manager in enumerate(managers)]
    sizes = [group.block_size for group in groups if group.prefix_cacheable]
    config.cache_config.block_size = min(sizes)
    config.cache_config.num_gpu_blocks = max(2, blocks // blocks_in_one)
    layout = _cache_config(groups, config)
    block_size, hash_size = kv_cache_utils.resolve_kv_cache_block_sizes(layout, config)
    # EngineCore sets these two. Without them, a CPU tier keeps no prompt's partial last block.
    layout.hash_block_size = hash_size
    layout.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
        layout, config, block_size, hash_size
    )
    return config.scheduler_config.get_scheduler_cls()(
        vllm_config=config,
        kv_cache_config=layout,
        structured_output_manager=StructuredOutputManager(config),
        block_size=block_size,
        hash_block_size=hash_size,
    )


def fields_of(config_class: type) -> set[str]:
    """The names that one of vLLM's configs takes."""
    return {
        field.name
        for field in dataclasses.fields(config_class)
        if field.init and getattr(field.default, "init", None) is not False  # pydantic's own mark
    }


def _managers(
    engine: EngineDescription, tried: Mapping[str, Any]
) -> tuple[list[GroupManager], int]:
    """The groups under the tried flags, and the size of a new block in recorded blocks."""
    managers = list(engine.managers)
    smallest = min(manager.block_size for manager in managers)
    factor = tried.get("block_size", smallest) // smallest
    if tried.get("disable_hybrid_kv_cache_manager"):
        return [GroupManager(FULL, smallest * factor)], factor * len(managers)
    larger = [
        msgspec.structs.replace(manager, block_size=manager.block_size * factor)
        for manager in managers
    ]
    return larger, factor


class NoModel(torch.nn.Module):
    """A stand-in with the methods by which vLLM recognises a text model. No instance is made.

    To inspect a real model's class, vLLM starts another process and writes a cache file.
    """

    def __init__(self, vllm_config: Any, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: Any) -> None: ...
    def forward(self, input_ids: Any, positions: Any) -> None: ...
    def compute_logits(self, hidden_states: Any) -> None: ...


@cache
def _model(max_model_len: int) -> Any:
    ModelRegistry.register_model(NoModel.__name__, NoModel)
    return configs.ModelConfig(
        str(MODEL_DIR),
        skip_tokenizer_init=True,
        max_model_len=max_model_len,
        hf_overrides={
            "architectures": [NoModel.__name__],
            "max_position_embeddings": max_model_len,
        },
    )


def _config(engine: EngineDescription, tried: Mapping[str, Any], longest: int) -> Any:
    recorded = {key: value for key, value in engine.settings.items() if key not in _NOT_REPLAYED}
    if "max_num_batched_tokens" in tried:
        recorded.pop("max_num_scheduled_tokens", None)  # vLLM derives this from the tried flag
    settings = {**recorded, **tried}

    def values_for(config_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: values[name] for name in fields_of(config_class).intersection(values)}

    max_model_len = max(settings.get("max_model_len", 0), longest)
    config = configs.VllmConfig(
        model_config=_model(max_model_len),
        device_config=configs.DeviceConfig("cpu"),
        cache_config=configs.CacheConfig(**values_for(configs.CacheConfig, tried)),
        scheduler_config=configs.SchedulerConfig(
            max_model_len=max_model_len,
            is_encoder_decoder=False,
            **values_for(configs.SchedulerConfig, settings),
        ),
    )
    # vLLM would check these against the model and the machine, which are not the recorded ones.
    for name, value in values_for(configs.CacheConfig, settings).items():
        setattr(config.cache_config, name, value)
    for name in ("decode_context_parallel_size", "pipeline_parallel_size"):
        setattr(config.parallel_config, name, settings.get(name, 1))
    if settings.get("num_speculative_tokens"):
        _add_speculation(config, settings)
    config.num_hash_lookahead_tokens = engine.layout.lookahead if engine.layout else 0
    return config


def _add_speculation(config: Any, settings: Mapping[str, Any]) -> None:
    """Give the config the recorded engine's speculation settings, without a draft model."""
    config.speculative_config = configs.SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=settings["num_speculative_tokens"],
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    recorded = {name: int(settings[name]) for name in DRAFT_SETTINGS}
    config.__class__ = type("RecordedConfig", (configs.VllmConfig,), recorded)


def _transfer_config(tier: Connector, blocks: int) -> Any:
    options = {key: value for key, value in tier.options.items() if key not in NEUTRAL_OPTIONS}
    options["cpu_bytes_to_use"] = max(1, blocks) * _BLOCK_BYTES
    return configs.KVTransferConfig(
        kv_connector=tier.name, kv_role="kv_both", kv_connector_extra_config=options
    )


def _group(index: int, manager: GroupManager, config: Any) -> Any:
    """A group of one tiny layer."""
    manager_class = getattr(single_type_kv_cache_manager, manager.name, None)
    if not hasattr(manager_class, "layer_config") or "HiSparse" in manager.name:
        raise ValueError(f"it has no {manager.name} that can run without a model")
    size = {"block_size": manager.block_size, "dcp_sharded": manager.is_sharded}
    params = dict(manager.params)
    if manager.name == MAMBA:
        spec = specs.MambaSpec(**size, shapes=((1,),), dtypes=(torch.float32,))
        params["enable_prefix_caching"] = config.cache_config.enable_prefix_caching
    else:
        spec = specs.AttentionSpec(**size, num_kv_heads=1, head_size=1, dtype=torch.float32)
    known = fields_of(manager_class.Params).intersection(params)  # type: ignore[union-attr]
    layer = manager_class.layer_config(spec, **{name: params[name] for name in known})  # type: ignore[union-attr]
    layers = {f"layer{index}": layer}
    return specs.KVCacheGroup.from_layers(layers, enable_kv_transfer=not manager.is_local)


def _cache_config(groups: list[Any], config: Any) -> Any:
    blocks = config.cache_config.num_gpu_blocks
    layers = [name for group in groups for name in group.layer_names]
    size = blocks * _BLOCK_BYTES
    layout = specs.KVCacheConfig(
        num_blocks=blocks,
        kv_cache_tensors=[specs.KVCacheTensor(size, layers, size, _BLOCK_BYTES)],
        kv_cache_groups=groups,
        prefix_cache_retention_interval=config.cache_config.prefix_cache_retention_interval,
    )
    has_names = "layers" in fields_of(specs.KVCacheStage)  # since 0.36
    named = {"layers": frozenset(layers)} if has_names else {}
    layout.pipeline_stages = (specs.KVCacheStage(_BLOCK_BYTES, **named),)
    layout.global_kv_cache_groups = groups
    return layout
