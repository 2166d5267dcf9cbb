"""Starts the plugin on a newly built scheduler, or logs why it cannot.

vLLM's own modules are imported late and under guard, since any release may have moved a name.
"""

from typing import Any

from . import releases
from .hooks import Hooks, MismatchError
from .settings import (
    SettingError,
    Settings,
    events_enabled,
    log_inactive,
    logger,
    read_settings,
    warn_if_unused,
)

_IS_THE_PATCH = __name__.startswith("vllm.")


def attach(scheduler: Any) -> None:
    """Label the scheduler's events if they are on. If that cannot be done, leave them stock.

    Raises:
        SettingError: a setting is malformed.
    """
    try:
        config = scheduler.vllm_config
        settings = read_settings(config)
        if events_enabled(config):
            _start(scheduler, settings)
        else:
            warn_if_unused(config)
    except SettingError:
        raise
    except MismatchError as error:
        log_inactive(str(error))
    except Exception as error:
        log_inactive(f"{type(error).__name__}: {error}")


def _start(scheduler: Any, settings: Settings) -> None:
    from vllm import __version__ as version

    too_old = releases.too_old(version)
    if too_old is not None:
        log_inactive(too_old)
        return

    from vllm.distributed.kv_events import BlockStored

    from .describe import Description
    from .fallback import Fallback
    from .labelling import label_events
    from .own_labels import name_stores
    from .publishing import improve_publishing
    from .records import report_requests
    from .request_notes import watch_loads

    has_own_labels = "origin" in BlockStored.__struct_fields__ and not _IS_THE_PATCH
    description = Description(scheduler)
    fallback = Fallback(scheduler.kv_cache_manager.block_pool)
    hooks = Hooks(on_fault=fallback.take)
    try:
        watch_loads(scheduler, hooks)
        if not has_own_labels:
            label_events(scheduler, settings, description, fallback, hooks)
        improve_publishing(scheduler, settings, hooks)
    except Exception:
        fallback.undo()
        hooks.remove()
        raise

    hooks = Hooks(on_fault=fallback.skip_record)
    try:
        report_requests(scheduler, description, fallback, hooks)
        if has_own_labels:
            name_stores(scheduler, hooks)
    except Exception as error:  # the labels can do without
        hooks.remove()
        logger.warning("kvevents reports no requests: %s.", error)

    if has_own_labels:
        _log_own_labels(scheduler.vllm_config, settings)
    else:
        logger.info("kvevents is active: KV cache events carry their origin (%s).", settings)
    untested = releases.untested(version)
    if untested is not None:
        logger.warning("%s Its start-up checks have passed.", untested)


def _log_own_labels(config: Any, settings: Settings) -> None:
    logger.info("kvevents leaves the labels to this vLLM, whose BlockStored has its own origin.")
    if not getattr(config.kv_events_config, "report_origin", True):
        logger.warning('Events have no origin: set "report_origin": true in --kv-events-config.')
    if settings.report_reuse != "requested":
        logger.warning("kvevents' report_reuse has no effect: set it in --kv-events-config.")
