"""The `vllm.general_plugins` entry point.

vLLM loads plugins in the API server, the workers and the model registry as well as in the engine.
Importing the scheduler costs seconds, so this module waits until vLLM itself imports the scheduler.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from .attach import attach, prepare_pool
from .settings import check_settings, log_inactive, logger

_SCHEDULER_MODULE = "vllm.v1.core.sched.scheduler"


def register() -> None:
    """Arrange for each config to be checked, and each scheduler to be labelled."""
    after_import("vllm.config", partial(_wrap, "VllmConfig", "__post_init__", _finish_config))
    after_import(_SCHEDULER_MODULE, partial(_wrap, "Scheduler", "__init__", _build_scheduler))


def _wrap(class_name: str, name: str, around: Callable[..., None], module: ModuleType) -> None:
    """Send each call of a method to `around(method, self, ...)`. A second `_wrap` does nothing."""
    owner: Any = getattr(module, class_name, None)
    if owner is None or not hasattr(owner, name):
        logger.warning("kvevents cannot watch %s.%s: this vLLM has none.", class_name, name)
        return
    if f"_kvevents{name}" in vars(owner):
        return
    method = getattr(owner, name)

    @wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        around(method, self, *args, **kwargs)

    setattr(owner, name, wrapper)
    setattr(owner, f"_kvevents{name}", method)


def _finish_config(
    post_init: Callable[..., None], config: Any, /, *args: Any, **kwargs: Any
) -> None:
    post_init(config, *args, **kwargs)
    if not _vllm_has_our_patch():
        check_settings(config)
    if getattr(config, "kv_events_config", None) is not None:
        _look_for_scheduler()


@cache
def _look_for_scheduler() -> None:
    """Log if the scheduler's module has moved. `attach` would then never run, and log nothing."""
    if not _exists(_SCHEDULER_MODULE):
        log_inactive(f"this vLLM has no {_SCHEDULER_MODULE}")


def _build_scheduler(
    init: Callable[..., None], scheduler: Any, /, *args: Any, **kwargs: Any
) -> None:
    if _vllm_has_our_patch():
        init(scheduler, *args, **kwargs)
        logger.info("The kvevents plugin steps aside: this vLLM has the kvevents patch.")
        return
    config = args[0] if args else kwargs.get("vllm_config")
    with prepare_pool(config):
        init(scheduler, *args, **kwargs)
        attach(scheduler)


def _vllm_has_our_patch() -> bool:
    return _exists("vllm._kvevents")


def _exists(module_name: str) -> bool:
    try:
        return find_spec(module_name) is not None
    except ModuleNotFoundError:  # a parent package is missing
        return False


def after_import(name: str, callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` with the module `name`: now, or as soon as the module is imported."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder:
    """An import hook that calls `callback` after the module `name` has been executed."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(fullname)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == self._name:  # a loader may serve several modules
                self._callback(module)

        # The finder stays installed, because a caller may find the spec and not import the module.
        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
