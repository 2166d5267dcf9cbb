"""The few flags of `vllm serve` that could matter for a workload, as changes."""

import math
import shlex
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..._cache.layout import MULTI_CONNECTOR, OFFLOADING, EngineDescription
from ..._errors import UserError
from ..._requests.connectors import connectors_of, cpu_tier, has_no_connector, other_connectors
from ..._requests.workload import Setup, Workload
from ..diagnosis.retention import RETENTION
from ..replay.replayer import ADMISSION_WINDOW, Feature, Problem, Replayer, UnseenTails
from ..replay.schedulers import MAMBA, WINDOW, ParsedFlags, ReplayError, as_flags, as_json
from .changes import Change

_SHARED_CHECKPOINT = "enable_mamba_shared_prefix_checkpoint"
_MATCH_UNIT = "prefix_match_unit"
_LEAST_SHARE_IN_TAILS = 0.005  # of the prompt tokens
_MOST_SHARE_IN_UNKNOWN_TAILS = 0.02
_THRESHOLD = "cache_aware_admission_threshold"
_WINDOWS_IN_AN_INTERVAL = (8, 2)
_LEAST_ADMISSION_WINDOW = 32
_MOST_ADMISSION_WINDOW = 128  # each step looks up every request in the window
_LEAST_QUEUED_SHARE = 0.05
_EXTRA_CONFIG = "kv_connector_extra_config"
_TIER_FILTERS = ("access_mode", "store_threshold", "store_trigger")


@dataclass(frozen=True)
class EngineFlags(Change):
    """Start vLLM with other flags. A subclass says which flags are worth a try.

    Attributes:
        text: the flags, to paste into a shell.
        parsed: what vLLM's parser made of the flags. None if vLLM cannot be had.
    """

    kind = "engine"
    text: str
    parsed: ParsedFlags | None = None

    @classmethod
    def texts(cls, workload: Workload) -> list[str]:
        """The ways to make the change, of which only the best is ranked."""
        raise NotImplementedError

    @classmethod
    def candidates(cls, replayer: Replayer) -> list[Change]:
        """The ways that both the recorded and the installed release of vLLM take."""
        texts = cls.texts(replayer.workload) if replayer.workload.engines else []
        if texts and replayer.lacks_vllm_for(Feature("flags")):
            return [cls(texts[0])]
        changes: list[Change] = []
        for text in texts:
            try:
                parsed = replayer.read_flags(text)
            except ReplayError:
                raise
            except UserError:
                continue
            changes.append(cls(as_flags(parsed.flags), parsed))
        return changes

    def obstacle(self, replayer: Replayer) -> Problem | None:
        return replayer.lacks_vllm_for(Feature("flags"))

    def changed_setup(self, setup: Setup) -> Setup:
        return setup if self.parsed is None else self.parsed.applied_to(setup)


class RetentionInterval(EngineFlags):
    """Keep other windows or Mamba states than today."""

    @classmethod
    def texts(cls, workload: Workload) -> list[str]:
        engine = workload.engines[-1]
        windows = [m.params.get("sliding_window") for m in engine.managers if m.name == WINDOW]
        window = max((size for size in windows if isinstance(size, int)), default=0)
        if RETENTION not in engine.settings or not (has_mamba(workload) or window):
            return []
        intervals = []
        if not has_mamba(workload):  # which takes only 0 and None
            block = math.lcm(*(manager.block_size for manager in engine.managers))
            longest = max(request.prompt_tokens for request in workload.requests)
            intervals = [math.ceil(n * window / block) * block for n in _WINDOWS_IN_AN_INTERVAL]
            intervals = [interval for interval in intervals if interval < longest]
        values = dict.fromkeys([0, *intervals, None])
        return [_flag(RETENTION, value) for value in values if value != engine.settings[RETENTION]]


class MatchUnit(EngineFlags):
    """Have a Mamba hybrid cache each prompt's tail, so that a hit can end inside a block.

    Each tail takes a block in every group. In a tight pool, that can lose more than it gains.
    """

    @classmethod
    def texts(cls, workload: Workload) -> list[str]:
        tails, size = workload.tails, workload.block_size
        if tails is None or workload.hit_unit < size:
            return []
        tokens = sum(request.shared_tail % size for request in workload.requests if request.counts)
        may_gain = tokens >= _LEAST_SHARE_IN_TAILS * workload.prompt_tokens
        has_flag = _MATCH_UNIT in workload.engines[-1].settings
        is_worth_a_try = has_flag and (may_gain or lacks_tails(workload))
        return [_flag(_MATCH_UNIT, tails.unit)] if is_worth_a_try else []

    def obstacle(self, replayer: Replayer) -> Problem | None:
        return UnseenTails() if lacks_tails(replayer.workload) else super().obstacle(replayer)


class SharedCheckpoint(EngineFlags):
    """Keep a Mamba state where prompts fork."""

    @classmethod
    def texts(cls, workload: Workload) -> list[str]:
        engine = workload.engines[-1]
        hits_inside_blocks = engine.layout and engine.layout.hit_unit < workload.block_size
        is_off = engine.settings.get(_SHARED_CHECKPOINT) is False
        return [_flag(_SHARED_CHECKPOINT)] if hits_inside_blocks and is_off else []


class AdmissionWindow(EngineFlags):
    """Of the waiting requests, admit those first whose prefixes are cached."""

    @classmethod
    def texts(cls, workload: Workload) -> list[str]:
        settings = workload.engines[-1].settings
        if settings.get(ADMISSION_WINDOW) != 0 or settings.get("policy") != "fcfs":
            return []
        lengths = sorted(_queue_lengths(workload))
        long_queue = lengths[int(len(lengths) * (1 - _LEAST_QUEUED_SHARE))] if lengths else 0
        if long_queue < 2:
            return []
        next_power_of_two = 1 << long_queue.bit_length()
        size = min(_MOST_ADMISSION_WINDOW, max(_LEAST_ADMISSION_WINDOW, next_power_of_two))
        window = _flag(ADMISSION_WINDOW, size)
        return [window, f"{window} {_flag(_THRESHOLD, 0)}"]


class TierOptions(EngineFlags):
    """Have the CPU tier keep more blocks.

    The flag replaces today's flag, so it is given only if it can repeat all of today's config.
    """

    @classmethod
    def texts(cls, workload: Workload) -> list[str]:
        tier = cpu_tier(workload.engines[-1])
        today = _common_config(workload.engines)
        if tier is None or tier.name != OFFLOADING or today is None:
            return []
        unfiltered = {key: value for key, value in tier.options.items() if key not in _TIER_FILTERS}
        choices = []
        if not set(tier.unusual_options()).isdisjoint(_TIER_FILTERS):
            choices.append(unfiltered)
        if tier.options.get("offload_prompt_only", True):
            choices.append(unfiltered | {"offload_prompt_only": False})
        configs = (today | {_EXTRA_CONFIG: options} for options in choices)
        return [_flag("kv_transfer_config", as_json(config)) for config in configs]


LIKELY_FLAGS = (RetentionInterval, SharedCheckpoint, AdmissionWindow, TierOptions)


def has_mamba(workload: Workload) -> bool:
    """Whether the workload's engines serve a model with Mamba layers."""
    return any(manager.name == MAMBA for engine in workload.engines for manager in engine.managers)


def lacks_tails(workload: Workload) -> bool:
    """Whether too little is known of the prompts' tails to replay caching them."""
    unknown_tokens = workload.tails.unknown_tokens if workload.tails else 0
    input_tokens = workload.prompt_tokens + workload.tokens_left_out
    return unknown_tokens * workload.sample > _MOST_SHARE_IN_UNKNOWN_TAILS * input_tokens


def flag_to_resize_tier(engines: Sequence[EngineDescription], gibibytes: int) -> str | None:
    """A flag that gives each engine's CPU tier this size and keeps all else, if one is known to."""
    if all(engine.settings.get("kv_offloading_size") is not None for engine in engines):
        return _flag("kv_offloading_size", gibibytes)
    today = _common_config(engines)
    options = today.get(_EXTRA_CONFIG, {}) if today else {}
    if today is None or "cpu_bytes_to_use" not in options:
        return None
    resized = today | {_EXTRA_CONFIG: options | {"cpu_bytes_to_use": gibibytes << 30}}
    return _flag("kv_transfer_config", as_json(resized))


def new_tier_config(gibibytes: int) -> dict[str, Any]:
    """The `--kv-transfer-config` of vLLM's CPU tier with its defaults."""
    size = {"cpu_bytes_to_use": gibibytes << 30}
    return {"kv_connector": OFFLOADING, "kv_role": "kv_both", _EXTRA_CONFIG: size}


def flag_to_add_tier(engines: Sequence[EngineDescription], gibibytes: int) -> str | None:
    """A flag that adds a CPU tier to each engine and keeps all else. None if none is known to."""
    if has_no_connector(engines):
        backends = [engine.settings.get("kv_offloading_backend", "native") for engine in engines]
        if all(backend == "native" for backend in backends):
            return _flag("kv_offloading_size", gibibytes)
        return _flag("kv_transfer_config", as_json(new_tier_config(gibibytes)))
    today = _common_config(engines)
    has_size_flag = any(engine.settings.get("kv_offloading_size") is not None for engine in engines)
    # --kv-offloading-size would put its own connector in the place of a MultiConnector.
    if today is None or has_size_flag or not other_connectors(engines):
        return None
    # The scheduler reads such settings as the failure policy from the outer config.
    parts = {"connectors": [today, new_tier_config(gibibytes)]}
    both = today | {"kv_connector": MULTI_CONNECTOR, _EXTRA_CONFIG: parts}
    return _flag("kv_transfer_config", as_json(both))


def _common_config(engines: Sequence[EngineDescription]) -> dict[str, Any] | None:
    """The `--kv-transfer-config` of all engines, if it is the same, and is known in full."""
    configs = []
    for engine in engines:
        connectors = connectors_of(engine) or []
        configs.append(connectors[0].config if len(connectors) == 1 else None)
    return configs[0] if configs and all(config == configs[0] for config in configs) else None


def _flag(setting: str, *values: object) -> str:
    return shlex.join(["--" + setting.replace("_", "-"), *map(str, values)])


def _queue_lengths(workload: Workload) -> Iterator[int]:
    """For each request, how many others were waiting on its server when the request arrived."""
    by_server = defaultdict(list)
    for request in workload.requests:
        if request.times:
            by_server[request.server_index].append(request.times)
    for all_times in by_server.values():
        admissions = sorted(times.admitted for times in all_times)
        arrivals = sorted(times.arrived for times in all_times)
        for arrived_earlier, arrival in enumerate(arrivals):
            yield arrived_earlier - bisect_left(admissions, arrival + 1e-6)
