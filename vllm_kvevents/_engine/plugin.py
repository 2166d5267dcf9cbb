"""The `vllm.general_plugins` entry point.

vLLM loads it in the API server, the workers and the model registry as well as in the engine.
Importing the scheduler there costs seconds, so nothing here imports it.
"""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from .after_import import after_import
from .releases import unsupported
from .settings import decline, events_enabled, read_settings, settings_given


def register() -> None:
    after_import("vllm.config", _watch_config)
    after_import("vllm.v1.core.sched.scheduler", _watch_scheduler)


def _watch_config(module: ModuleType) -> None:
    _run_after(module.VllmConfig, "__post_init__", _check_config)


def _watch_scheduler(module: ModuleType) -> None:
    _run_after(module.Scheduler, "__init__", _attach)


def _run_after(owner: type, name: str, then: Callable[[Any], None]) -> None:
    """Call `then(self)` after each call of a method. Doing this twice changes nothing."""
    if f"_kvevents{name}" in vars(owner):
        return
    method = getattr(owner, name)

    @wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        then(self)

    setattr(owner, name, wrapper)
    setattr(owner, f"_kvevents{name}", method)


def _check_config(config: Any) -> None:
    """Refuse bad settings now, and not minutes later when the model has loaded."""
    if settings_given(config):
        read_settings(config)
        if reason := _obstacle():
            decline(config, reason)


def _attach(scheduler: Any) -> None:
    config = scheduler.vllm_config
    if not events_enabled(config) and not settings_given(config):
        return
    if reason := _obstacle():
        return decline(config, reason)
    try:
        from .attach import attach
    except ImportError as error:
        return decline(config, f"this vLLM differs from the release that it claims to be ({error})")
    attach(scheduler)


def _obstacle() -> str | None:
    import vllm

    return unsupported(vllm.__version__)
