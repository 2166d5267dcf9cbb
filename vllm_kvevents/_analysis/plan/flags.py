"""The few flags of `vllm serve` that could matter for a workload, and what each costs."""

import json
import math
import shlex
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from ..._cache.layout import MULTI_CONNECTOR, OFFLOADING, EngineDescription
from .engines import (
    ADMISSION_WINDOW,
    MAMBA,
    RETENTION,
    WINDOW,
    connectors_of,
    cpu_tier,
    has_no_connector,
    other_connectors,
)
from .setups import Flags
from .workload import Workload

_SHARED_CHECKPOINT = "enable_mamba_shared_prefix_checkpoint"
_THRESHOLD = "cache_aware_admission_threshold"
_WINDOWS_IN_AN_INTERVAL = (2, 8)
_LEAST_ADMISSION_WINDOW = 32
_MOST_ADMISSION_WINDOW = 128  # each step looks every request in it up
_LEAST_QUEUED_SHARE = 0.05
_EXTRA_CONFIG = "kv_connector_extra_config"
_TIER_FILTERS = ("access_mode", "store_threshold", "store_trigger")

# What a choice costs, and ways to make it. Only the best of those is ranked.
Choice = tuple[str, list[str]]


def as_words(flags: Flags) -> list[str]:
    """The flags as they go on the command line of `vllm serve`."""
    switches = {"true": "--", "false": "--no-"}
    words = []
    for name, value in flags:
        words += [switches[value] + name] if value in switches else [f"--{name}", value]
    return words


def as_text(flags: Flags) -> str:
    """The flags to paste into a shell."""
    return shlex.join(as_words(flags))


def likely_flags(workload: Workload) -> Iterator[Choice]:
    """Choices that the recorded release offers for this model and this traffic."""
    engine = workload.engines[-1]
    yield from _retention(engine, max(each.prompt_tokens for each in workload.requests))
    has_partial_hits = engine.layout is not None and engine.layout.hit_unit < workload.block_size
    if has_partial_hits and engine.settings.get(_SHARED_CHECKPOINT) is False:
        yield "a further prefill step and Mamba state at each fork", [_flag(_SHARED_CHECKPOINT)]
    if engine.settings.get(ADMISSION_WINDOW) == 0 and engine.settings.get("policy") == "fcfs":
        yield from _admission(workload)
    yield from _tier_options(workload.engines)


def as_json(config: dict[str, Any]) -> str:
    """A flag's JSON value, as one word."""
    return json.dumps(config, separators=(",", ":"))


def new_tier(gibibytes: int) -> dict[str, Any]:
    """The `--kv-transfer-config` of vLLM's CPU tier with its defaults."""
    size = {"cpu_bytes_to_use": gibibytes << 30}
    return {"kv_connector": OFFLOADING, "kv_role": "kv_both", _EXTRA_CONFIG: size}


def flag_to_add_tier(engines: Sequence[EngineDescription], gibibytes: int) -> str | None:
    """A flag that adds a CPU tier to each engine and keeps all else. None if none is known to."""
    if has_no_connector(engines):
        backends = [engine.settings.get("kv_offloading_backend", "native") for engine in engines]
        if all(backend == "native" for backend in backends):
            return _flag("kv_offloading_size", gibibytes)
        return _flag("kv_transfer_config", as_json(new_tier(gibibytes)))
    today = _common_config(engines)
    has_size_flag = any(engine.settings.get("kv_offloading_size") is not None for engine in engines)
    # --kv-offloading-size would put its own connector in the place of a MultiConnector.
    if today is None or has_size_flag or not other_connectors(engines):
        return None
    # The scheduler reads such settings as the failure policy from the outer config.
    parts = {"connectors": [today, new_tier(gibibytes)]}
    both = today | {"kv_connector": MULTI_CONNECTOR, _EXTRA_CONFIG: parts}
    return _flag("kv_transfer_config", as_json(both))


def _common_config(engines: Sequence[EngineDescription]) -> dict[str, Any] | None:
    """The `--kv-transfer-config` of all engines, if it is the same, and is known in full."""
    configs = []
    for engine in engines:
        connectors = connectors_of(engine) or []
        configs.append(connectors[0].config if len(connectors) == 1 else None)
    return configs[0] if configs and all(each == configs[0] for each in configs) else None


def _flag(setting: str, *values: object) -> str:
    return shlex.join(["--" + setting.replace("_", "-"), *map(str, values)])


def _retention(engine: EngineDescription, longest: int) -> Iterator[Choice]:
    has_mamba = any(each.name == MAMBA for each in engine.managers)
    sizes = (each.params.get("sliding_window") for each in engine.managers if each.name == WINDOW)
    window = max((size for size in sizes if isinstance(size, int)), default=0)
    if RETENTION not in engine.settings or not (has_mamba or window):
        return
    block = math.lcm(*(each.block_size for each in engine.managers))
    intervals = [math.ceil(count * window / block) * block for count in _WINDOWS_IN_AN_INTERVAL]
    useful = [each for each in intervals if each < longest and not has_mamba]
    values = dict.fromkeys([0, *useful[::-1], None])
    flags = [_flag(RETENTION, each) for each in values if each != engine.settings[RETENTION]]
    yield "none but cache space, which this figure includes", flags


def _admission(workload: Workload) -> Iterator[Choice]:
    lengths = sorted(_queue_lengths(workload))
    long_queue = lengths[int(len(lengths) * (1 - _LEAST_QUEUED_SHARE))] if lengths else 0
    if long_queue >= 2:
        fitting = 1 << long_queue.bit_length()
        size = min(_MOST_ADMISSION_WINDOW, max(_LEAST_ADMISSION_WINDOW, fitting))
        window = _flag(ADMISSION_WINDOW, size)
        cost = "fairness: a request with no cached prefix waits longer"
        yield cost, [window, f"{window} {_flag(_THRESHOLD, 0)}"]


def _queue_lengths(workload: Workload) -> Iterator[int]:
    """For each request, how many others were waiting on its server when it arrived."""
    by_server = defaultdict(list)
    for request in workload.requests:
        if request.times:
            by_server[request.server].append(request.times)
    for times in by_server.values():
        admissions = sorted(each.admitted for each in times)
        for earlier, arrived in enumerate(sorted(each.arrived for each in times)):
            yield earlier - bisect_left(admissions, arrived + 1e-6)


def _tier_options(engines: Sequence[EngineDescription]) -> Iterator[Choice]:
    """The flag replaces today's, so it is given only if it can repeat all of today's config."""
    tier = cpu_tier(engines[-1])
    today = _common_config(engines)
    if tier is None or tier.name != OFFLOADING or today is None:
        return
    open_tier = {name: value for name, value in tier.options.items() if name not in _TIER_FILTERS}
    choices = [open_tier] if set(tier.unusual_options()).intersection(_TIER_FILTERS) else []
    if tier.options.get("offload_prompt_only", True):
        choices.append(open_tier | {"offload_prompt_only": False})
    if choices:
        configs = (today | {_EXTRA_CONFIG: options} for options in choices)
        flags = [_flag("kv_transfer_config", as_json(config)) for config in configs]
        yield "more copies from the GPU to the CPU", flags
