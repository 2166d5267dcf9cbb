"""Checks at start-up that vLLM is as `vllm_internals` expects. A fork may differ."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from . import vllm_internals


def publishing_mismatch(scheduler: Any) -> str | None:
    """What keeps the plugin from watching resets and serving snapshots, if anything does."""
    return _mismatch([(scheduler, vllm_internals.PUBLISHING_NAMES)])


def pool_mismatch(scheduler: Any) -> str | None:
    """What keeps the plugin from labelling, if anything does."""
    manager = scheduler.kv_cache_manager
    return _mismatch(
        [
            (scheduler, vllm_internals.SCHEDULER_NAMES),
            (manager, vllm_internals.MANAGER_NAMES),
            (manager.coordinator, vllm_internals.COORDINATOR_NAMES),
            (manager.block_pool, vllm_internals.POOL_NAMES),
        ]
    )


def _mismatch(owners: Iterable[tuple[Any, Mapping[str, str | None]]]) -> str | None:
    problems = []
    for owner, names in owners:
        for name, parameters in names.items():
            full_name = f"{type(owner).__name__}.{name}"
            if not hasattr(owner, name):
                problems.append(f"this vLLM has no {full_name}")
            elif parameters and not _starts_with(getattr(owner, name), parameters.split()):
                problems.append(
                    f"this vLLM's {full_name} does not take ({', '.join(parameters.split())})"
                )
    return "; ".join(problems) or None


def _starts_with(method: Any, expected: list[str]) -> bool:
    """Whether these are the method's first parameters. Further ones are passed through."""
    try:
        parameters = list(inspect.signature(method).parameters.values())
    except (TypeError, ValueError):
        return False
    for name, parameter in zip(expected, parameters, strict=False):
        if parameter.kind is parameter.VAR_POSITIONAL:  # someone's wrapper, which says no more
            return True
        if parameter.name != name or parameter.kind is not parameter.POSITIONAL_OR_KEYWORD:
            return False
    return len(parameters) >= len(expected)
