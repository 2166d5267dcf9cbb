"""The `vllm.general_plugins` entry point.

vLLM loads it in the API server, the workers and the model registry as well as in the engine.
Importing the scheduler there costs seconds, so nothing here imports it.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from .after_import import after_import
from .attach import attach
from .settings import check_settings, log_inactive, logger

_SCHEDULER_MODULE = "vllm.v1.core.sched.scheduler"


def register() -> None:
    """Arrange for each config to be checked, and each scheduler to be labelled."""
    after_import("vllm.config", partial(_run_after, "VllmConfig", "__post_init__", _check_config))
    after_import(_SCHEDULER_MODULE, partial(_run_after, "Scheduler", "__init__", _attach))


def _run_after(class_name: str, name: str, then: Callable[[Any], None], module: ModuleType) -> None:
    """Call `then(self)` after each call of a method. Doing this twice changes nothing."""
    owner: Any = getattr(module, class_name, None)
    if owner is None or not hasattr(owner, name):
        logger.warning("kvevents cannot watch %s.%s: this vLLM has none.", class_name, name)
        return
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
    if not _vllm_has_our_patch():
        check_settings(config)
    if getattr(config, "kv_events_config", None) is not None:
        _look_for_scheduler()


@cache
def _look_for_scheduler() -> None:
    """A scheduler that has moved is never attached to, so nothing else would say why."""
    if not _exists(_SCHEDULER_MODULE):
        log_inactive(f"this vLLM has no {_SCHEDULER_MODULE}")


def _attach(scheduler: Any) -> None:
    if _vllm_has_our_patch():
        logger.info("The kvevents plugin steps aside: this vLLM has the kvevents patch.")
    else:
        attach(scheduler)


def _vllm_has_our_patch() -> bool:
    return _exists("vllm._kvevents")


def _exists(module_name: str) -> bool:
    try:
        return find_spec(module_name) is not None
    except ModuleNotFoundError:  # of a package above it
        return False
