"""The `vllm.general_plugins` entry point.

vLLM loads it in the API server, the workers and the model registry as well as in the engine.
Importing the scheduler there costs seconds, so nothing here imports it.
"""

from collections.abc import Callable
from functools import wraps
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from .after_import import after_import
from .releases import unsupported
from .settings import decline, events_enabled, logger, read_settings, settings_given, warn_if_unused


def register() -> None:
    """Arrange for each config to be checked, and each scheduler to be labelled."""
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
    if not settings_given(config) or _vllm_has_our_patch():
        return
    obstacle = _obstacle()
    if obstacle is None:
        read_settings(config)
    elif not _vllm_has_origin():
        read_settings(config)
        decline(config, obstacle)


def _attach(scheduler: Any) -> None:
    config = scheduler.vllm_config
    if not events_enabled(config) and not settings_given(config):
        if not _vllm_has_our_patch():
            warn_if_unused(config)
        return
    if _vllm_has_our_patch():
        logger.info("The kvevents plugin steps aside: this vLLM has the kvevents patch.")
        return
    if _vllm_has_origin():
        _leave_labels_to_vllm(scheduler)
        return
    obstacle = _obstacle()
    if obstacle is not None:
        decline(config, obstacle)
        return
    try:
        from .attach import attach
    except ImportError as error:
        decline(config, f"this vLLM differs from the release that it claims to be ({error})")
        return
    attach(scheduler)


def _leave_labels_to_vllm(scheduler: Any) -> None:
    """vLLM has no snapshots of its own, so those are still served if they are asked for."""
    config = scheduler.vllm_config
    if _obstacle() is None and events_enabled(config) and read_settings(config).snapshot_endpoint:
        from .beside_native import attach_beside_native_labels

        attach_beside_native_labels(scheduler)
    elif settings_given(config):
        logger.warning(
            "The kvevents plugin steps aside, and its settings have no effect: "
            "this vLLM's BlockStored has its own origin."
        )
    else:
        logger.info("The kvevents plugin steps aside: this vLLM's BlockStored has its own origin.")


def _vllm_has_our_patch() -> bool:
    return find_spec("vllm._kvevents") is not None


def _vllm_has_origin() -> bool:
    """True of a patched vLLM, and of any release that has taken the feature in."""
    try:
        from vllm.distributed.kv_events import BlockStored
    except ImportError:
        return False
    return "origin" in getattr(BlockStored, "__struct_fields__", ())


def _obstacle() -> str | None:
    import vllm

    return unsupported(vllm.__version__)
