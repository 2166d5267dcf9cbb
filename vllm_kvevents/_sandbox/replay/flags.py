"""Reads `--try` with vLLM's own parser, and checks that a scheduler accepts the flags."""

import argparse
import inspect
import re
import shlex
from functools import cache
from typing import Any, NoReturn

from vllm import config as configs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.sampling_params import SamplingParams
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.core.sched import scheduler as scheduler_module
from vllm.v1.request import Request

from ..._analysis.replay.schedulers import (
    FULL,
    MAMBA,
    WINDOW,
    ParsedFlags,
    as_flags,
    as_json,
    as_words,
)
from ..._cache.layout import OFFLOADING, SIMPLE_OFFLOAD, EngineDescription
from ..._engine.vllm_internals import given_fields
from ..._errors import UserError
from ..._requests.connectors import Connector, cpu_tier, tier_block_bytes
from ..._requests.workload import Flags
from .build import build_scheduler, fields_of
from .stepping import NEVER, SteppedScheduler

_SETTING_OF = {"scheduling_policy": "policy"}  # where a flag has another name
_SIZES = ("num_gpu_blocks_override", "kv_cache_memory_bytes", "kv_offloading_size")
# These settings decide how a scheduler is built, so they matter though no scheduler reads them.
_BUILT_IN = (
    *_SIZES,
    "block_size",
    "kv_transfer_config",
    "max_model_len",
    "disable_hybrid_kv_cache_manager",
)
_OF_ENCODERS = ("disable_chunked_mm_input", "encoder_cache_size")  # no replayed prompt has an image
_UNSET = object()
_PROBE_BLOCKS = 1024


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


@cache
def _parser() -> tuple[Any, list[str]]:
    parser = make_arg_parser(_Parser(add_help=False))
    return parser, list(vars(parser.parse_args([])))


def cause_of(error: Exception) -> str:
    """What vLLM said, in one line."""
    said = (
        [detail["msg"] for detail in error.errors()] if hasattr(error, "errors") else [str(error)]
    )
    return " ".join(" ".join(said).removeprefix("Value error, ").split()) or repr(error)


def settings_of(flags: Flags) -> dict[str, Any]:
    """The values of flags that `read_flags` has given, by the names of vLLM's settings."""
    given = _parse(as_words(flags)) if flags else {}
    return {_SETTING_OF.get(name, name): given[name] for name in given.keys() - _SIZES}


def read_flags(text: str, engine: EngineDescription, block_size: int) -> ParsedFlags:
    """The flags in `text` that change the engine's settings. A `UserError` names a bad flag."""
    try:
        given = _parse(shlex.split(re.sub(r"\\\r?\n", "", text)))  # a shell's continued lines
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"vLLM refuses {text}: {cause_of(error)}") from None
    differing = {
        name: value for name, value in given.items() if not _is_todays(name, value, engine)
    }
    flags = tuple((name.replace("_", "-"), _as_text(value)) for name, value in differing.items())
    settings = fields_of(configs.SchedulerConfig) | fields_of(configs.CacheConfig)
    for name, value in differing.items():
        if _SETTING_OF.get(name, name) not in {*settings, *_BUILT_IN}:
            _refuse_as_unread(name)
        _check_can_be_known(name, value, engine, block_size)
    tried = ParsedFlags(flags, _blocks(differing, engine), _offload_blocks(differing, engine))
    try:
        read = _settings_read(engine, tried)
    except Exception as error:
        raise UserError(f"vLLM refuses {as_flags(flags)}: {cause_of(error)}") from None
    for name in differing:
        if _SETTING_OF.get(name, name) not in {*read, *_BUILT_IN}:
            _refuse_as_unread(name)
    return tried


def _parse(words: list[str]) -> dict[str, Any]:
    parser, names = _parser()
    values = vars(parser.parse_args(words, argparse.Namespace(**dict.fromkeys(names, _UNSET))))
    if values.pop("model_tag") not in (None, _UNSET):
        raise UserError(f"--try takes flags of `vllm serve`, and no model: {shlex.join(words)}")
    given = {name: value for name, value in values.items() if value is not _UNSET}
    if transfer := given.get("kv_transfer_config"):
        given["kv_transfer_config"] = Connector(
            transfer.kv_connector, transfer.kv_connector_extra_config, config=given_fields(transfer)
        )
    return given


def _is_todays(name: str, value: Any, engine: EngineDescription) -> bool:
    if isinstance(value, Connector):
        tier = cpu_tier(engine)
        return tier is not None and (tier.name, tier.options) == (value.name, value.options)
    if name == "disable_hybrid_kv_cache_manager" and len(engine.managers) > 1:
        return not value
    return bool(engine.settings.get(_SETTING_OF.get(name, name), _UNSET) == value)


def _as_text(value: Any) -> str:
    if isinstance(value, Connector):
        return as_json(value.config or {})
    return str(value).lower() if isinstance(value, bool) else str(value).removesuffix(".0")


def _refuse_as_unread(name: str) -> NoReturn:
    raise UserError(
        f"--{name.replace('_', '-')} cannot affect the replay, which has a scheduler and no model. "
        "If it changes how many blocks fit, give that number with --blocks"
    )


def _check_can_be_known(name: str, value: Any, engine: EngineDescription, block_size: int) -> None:
    flag = "--" + name.replace("_", "-")
    kinds = {manager.name for manager in engine.managers}
    sizes = {manager.block_size for manager in engine.managers}
    shown = engine.layout.hit_unit if engine.layout and name == "prefix_match_unit" else block_size
    why = None
    if name in ("block_size", "prefix_match_unit") and (value or shown) % shown:
        why = f"the input shows where prompts part only every {shown} tokens. Give a multiple"
    elif name == "block_size" and MAMBA in kinds:
        why = "the size of a Mamba state decides it"
    elif name == "disable_hybrid_kv_cache_manager" and (
        not value or len(sizes) > 1 or not kinds <= {FULL, WINDOW}
    ):
        why = "the model's layers decide the groups that vLLM would make"
    elif isinstance(value, Connector) and not _is_a_cpu_tier(value):
        why = f"only {OFFLOADING} and {SIMPLE_OFFLOAD} run with no worker, and only on the CPU"
    if why:
        raise UserError(f"{flag} {_as_text(value)} cannot be replayed: {why}")


def _is_a_cpu_tier(tier: Connector) -> bool:
    is_cpu = tier.options.get("spec_name", "CPUOffloadingSpec") == "CPUOffloadingSpec"
    is_cpu &= tier.options.get("kv_offload_backend", "cpu") == "cpu"
    return is_cpu and tier.name in (OFFLOADING, SIMPLE_OFFLOAD)


def _block_bytes(engine: EngineDescription, flag: str) -> int:
    if not engine.block_bytes:
        raise UserError(
            f"{flag} needs the bytes of a block, and the input does not say. Give "
            "--bytes-per-token, or the size in blocks with --blocks or --offload-blocks"
        )
    return engine.block_bytes


def _blocks(given: dict[str, Any], engine: EngineDescription) -> int | None:
    if blocks := given.get("num_gpu_blocks_override"):
        smallest = min(manager.block_size for manager in engine.managers)
        return int(blocks * given.get("block_size", smallest) // smallest)
    if memory := given.get("kv_cache_memory_bytes"):
        return int(memory // _block_bytes(engine, "--kv-cache-memory-bytes"))
    return None


def _offload_blocks(given: dict[str, Any], engine: EngineDescription) -> int | None:
    today = cpu_tier(engine)
    todays_bytes = today.options.get("cpu_bytes_to_use") if today and today.blocks else None
    tier = given.get("kv_transfer_config") or today or Connector(OFFLOADING)
    memory = tier.options.get("cpu_bytes_to_use")
    if given.get("kv_offloading_size") is not None:
        memory = given["kv_offloading_size"] * (1 << 30)
    if memory is None and "kv_transfer_config" in given:
        raise UserError("--kv-transfer-config needs `cpu_bytes_to_use` in its extra config")
    if memory is None or (today and (tier.name, memory) == (today.name, todays_bytes)):
        return None
    size = tier_block_bytes(engine, tier.name)
    if size is None:
        _block_bytes(engine, "a CPU tier")
        raise UserError(
            "the engines do not say how many copies of a block their GPUs would keep in a CPU "
            "tier. Upgrade their plugin, or give the size in blocks with --offload-blocks"
        )
    return int(float(memory) / size)


def _settings_read(engine: EngineDescription, tried: ParsedFlags) -> set[str]:
    """Serve one request with the flags, and return the names of the settings that were read.

    Some settings are read only under load, so any that the scheduler's source names count too.
    """
    named = re.findall(r"config\.(\w+)", inspect.getsource(scheduler_module))
    read = set(named).difference(_OF_ENCODERS)

    def note(config: Any, name: str) -> Any:
        read.add(name)
        return object.__getattribute__(config, name)

    def watch(config: Any) -> None:
        config.__class__ = type("Watched", (type(config),), {"__getattribute__": note})

    has_tier = cpu_tier(engine) if tried.offload_blocks is None else tried.offload_blocks
    scheduler = build_scheduler(
        engine,
        settings_of(tried.flags),
        blocks=_PROBE_BLOCKS,
        offload_blocks=_PROBE_BLOCKS if has_tier else 0,
        longest=4,
        watch=watch,
    )
    server = SteppedScheduler(scheduler)
    server.add(Request("0", [0], SamplingParams(max_tokens=2), None), 0)
    while server.next_step != NEVER:
        server.step()
    scheduler.shutdown()
    return read
