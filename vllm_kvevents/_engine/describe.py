"""Describes an engine to subscribers, so that they can predict its hits and replay its work."""

import dataclasses
from functools import cached_property
from typing import Any

import msgspec
import vllm

from .._cache.layout import (
    CHUNKED,
    DRAFT_SETTINGS,
    FULL_KINDS,
    MAMBA,
    CacheGroup,
    EngineDescription,
    GroupManager,
    Layout,
)
from .._cache.naming import bounded
from . import vllm_internals
from .settings import logger

# A connector's other options that are text may be addresses or credentials.
_CONNECTOR_CHOICES = ("access_mode", "eviction_policy", "spec_name", "store_trigger")
_TRANSFER_CHOICES = ("kv_buffer_device", "kv_connector", "kv_load_failure_policy", "kv_role")


class Description:
    """One scheduler's description, for the `layout` and `engine` fields of its events.

    Both fields are encoded at their first use, because vLLM chooses its root hash only after it
    has built the scheduler.

    Attributes:
        model: the name under which the model is served.
        on_every_store: whether every store needs the layout, and not only a prompt's first store.
            A model without full attention may never store the start of a prompt.
    """

    def __init__(self, scheduler: Any) -> None:
        self.model: str | None = None
        self.on_every_store = False
        self._layout: Layout | None = None
        self._settings: dict[str, Any] = {}
        self._blocks = 0
        self._managers: tuple[GroupManager, ...] = ()
        self._block_bytes = 0
        self._tier_block_bytes = 0
        try:
            self.model = bounded(scheduler.vllm_config.model_config.served_model_name)
            self._blocks = scheduler.kv_cache_manager.block_pool.num_gpu_blocks
            self._layout = _layout_of(scheduler)
            self.on_every_store = not any(g.kind in FULL_KINDS for g in self._layout.groups)
            self._settings = _settings_of(scheduler)
            self._managers = _managers_of(scheduler)
            self._block_bytes = vllm_internals.block_bytes(scheduler)
        except Exception as error:  # a fork may differ here, and its labels are still right
            logger.warning("kvevents cannot describe this engine in full: %r.", error)
        try:
            self._tier_block_bytes = vllm_internals.tier_block_bytes(scheduler)
        except Exception as error:  # not every model and platform can have a CPU tier
            logger.debug("kvevents cannot tell a block's size in a CPU tier: %r.", error)

    @property
    def unused_match_unit(self) -> int:
        """A `--prefix-match-unit` that the engine could take. 0 if it has one, or can take none."""
        layout = self._layout
        if layout is None or not self._settings.get("enable_prefix_caching"):
            return 0
        hits_whole_blocks = layout.finer_hit_unit < layout.hit_unit == layout.common_block
        return layout.finer_hit_unit if hits_whole_blocks else 0

    @cached_property
    def layout(self) -> str | None:
        """The `layout` field of the engine's stores."""
        return msgspec.json.encode(self._rooted_layout()).decode() if self._layout else None

    @cached_property
    def engine(self) -> str:
        """The `engine` field of the engine's records."""
        engine = EngineDescription(
            self.model or "",
            vllm.__version__,
            self._blocks,
            self._rooted_layout(),
            self._settings,
            self._managers,
            self._block_bytes,
            self._tier_block_bytes,
        )
        return msgspec.json.encode(engine).decode()

    def _rooted_layout(self) -> Layout | None:
        root_hash = vllm_internals.root_hash()
        return self._layout and msgspec.structs.replace(self._layout, root_hash=root_hash)


def _settings_of(scheduler: Any) -> dict[str, Any]:
    """Every plain setting of the scheduler and the cache, including any that a release adds."""
    config = scheduler.vllm_config
    settings = _plain(vars(config.scheduler_config) | vars(config.cache_config))
    settings["max_model_len"] = config.model_config.max_model_len
    for name in ("decode_context_parallel_size", "pipeline_parallel_size", "world_size"):
        settings[name] = getattr(config.parallel_config, name)
    if draft := config.speculative_config:
        settings["speculative_method"] = draft.method
        settings["num_speculative_tokens"] = draft.num_speculative_tokens
        settings |= {name: getattr(config, name, 0) for name in DRAFT_SETTINGS}
    settings["connectors"] = list(map(_connector_of, vllm_internals.connectors(scheduler)))
    return settings


def _connector_of(connector: Any) -> dict[str, Any]:
    transfer = vllm_internals.transfer_config(connector)
    options = _without_secrets(transfer.kv_connector_extra_config, _CONNECTOR_CHOICES)
    described = {
        "name": type(connector).__name__,
        "role": transfer.kv_role,
        "options": options,
        "on_failure": transfer.kv_load_failure_policy,
        "blocks": vllm_internals.tier_blocks(connector),
    }
    given = vllm_internals.given_fields(transfer)
    config = _without_secrets(given, _TRANSFER_CHOICES)
    if options:
        config["kv_connector_extra_config"] = options
    # Advice repeats the config in a flag, so a config with anything left out must not be sent.
    if config == given:
        described["config"] = config
    return described


def _without_secrets(values: dict[str, Any], choices: tuple[str, ...]) -> dict[str, Any]:
    """The plain values, less any text other than that of the keys in `choices`."""
    return {
        key: value
        for key, value in _plain(values).items()
        if not isinstance(value, str) or key in choices
    }


def _managers_of(scheduler: Any) -> tuple[GroupManager, ...]:
    managers = []
    groups = scheduler.kv_cache_config.kv_cache_groups
    for group, manager in zip(groups, vllm_internals.groups(scheduler), strict=True):
        params, block_size = vllm_internals.params_and_block_size(group)
        values = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
        managers.append(
            GroupManager(
                type(manager).__name__,
                block_size,
                _plain(values),
                is_sharded=manager.block_size > block_size,
                is_local=not getattr(group, "enable_kv_transfer", True),
                value_bits=vllm_internals.value_bits(group),
            )
        )
    return tuple(managers)


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in values.items()
        if type(value) in (bool, int, float, str, type(None)) and not key.startswith("_")
    }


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
