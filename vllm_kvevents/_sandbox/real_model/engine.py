"""Starts vLLM's engine for a real model, in a process that has the sandbox's environment."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from vllm.config import KVEventsConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.core import EngineCore

from ..._cache.layout import EngineDescription, read_description
from ..._engine.describe import Description
from ..._errors import UserError
from ..launch import REAL_MODEL_FLAGS
from ..replay.flags import cause_of
from .platform import GPU_NAME
from .worker import MetaExecutor

_MAX_CAUSE_CHARS = 500


class _ServeParser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def start_engine(model: str, flags: Sequence[str]) -> Any:
    """The `EngineCore` of `vllm serve MODEL FLAGS`. A process can hold one kind of model.

    The engine has no tokenizer. It makes KV cache events, and its publisher drops them.

    Raises:
        UserError: vLLM refuses the flags, or cannot build the model.
    """
    try:
        arguments = AsyncEngineArgs.from_cli_args(_parse(model, flags))
        arguments.skip_tokenizer_init = True
        arguments.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
        config = arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
        return EngineCore(config, MetaExecutor, False)
    except Exception as error:  # a model's constructor can raise anything
        raise UserError(f"cannot build {model} for the {GPU_NAME}: {_why(error)}") from error


def describe(engine: Any) -> EngineDescription:
    """What the engine would tell its subscribers."""
    description = read_description(Description(engine.scheduler).engine)
    assert description is not None
    return description


def _parse(model: str, flags: Sequence[str]) -> argparse.Namespace:
    parser = make_arg_parser(_ServeParser(add_help=False))
    parsed: argparse.Namespace = parser.parse_args([*flags, *REAL_MODEL_FLAGS])
    if parsed.model_tag is not None:
        raise ValueError(f"{parsed.model_tag!r} is no flag of `vllm serve`")
    parsed.model = model
    return parsed


def _why(error: Exception) -> str:
    cause = cause_of(error)
    if "trust_remote_code" in cause:
        return "it needs code of its own, which runs only with vLLM's flag --trust-remote-code"
    if not isinstance(error, UserError | ValueError | OSError):
        cause = f"{type(error).__name__}: {cause}"
    return cause.partition(" Supported architectures:")[0][:_MAX_CAUSE_CHARS]
