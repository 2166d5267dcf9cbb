"""Starts the plugin on a newly built scheduler, or logs why the plugin cannot start.

vLLM's modules are imported late and inside a `try`, because any release may have moved a name.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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

# The `patch` command copies this module into vLLM, and adds `origin` to vLLM's `BlockStored`.
_IS_THE_PATCH = __name__.startswith("vllm.")


@contextmanager
def prepare_pool(config: Any) -> Iterator[None]:
    """Within this context, a scheduler that will be labelled builds its pool as the subclass.

    This step is optional, and only makes the pool faster. `attach` reports any obstacle.
    """
    with ExitStack() as stack:
        with suppress(Exception):
            from vllm import __version__ as version

            is_tested = releases.untested(version) is None
            if events_enabled(config) and is_tested and not _has_native_labels():
                from .pool_upgrade import pool_built_as_subclass

                stack.enter_context(pool_built_as_subclass())
        yield


def attach(scheduler: Any) -> None:
    """Label the scheduler's events if they are on. On any failure, leave vLLM's stock events.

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

    from .describe import Description
    from .fallback import Fallback
    from .loads import watch_loads
    from .native_labels import name_stores
    from .pool_upgrade import label_events
    from .publishing import send_frames_directly, serve_snapshots, split_large_batches
    from .records import report_requests
    from .resets import publish_resets

    has_native_labels = _has_native_labels()
    description = Description(scheduler)
    fallback = Fallback(scheduler.kv_cache_manager.block_pool)
    hooks = Hooks(on_fault=fallback.take)
    try:
        watch_loads(scheduler, hooks)
        if not has_native_labels:
            label_events(scheduler, settings, description, fallback, hooks)
        publish_resets(scheduler, hooks)
        if settings.snapshot_endpoint is not None:
            serve_snapshots(scheduler, settings.snapshot_endpoint)
        split_large_batches(scheduler, hooks)
        send_frames_directly(scheduler)
    except Exception:
        fallback.undo()
        hooks.remove()
        raise

    hooks = Hooks(on_fault=fallback.skip_record)
    try:
        report_requests(scheduler, description, fallback, hooks)
        if has_native_labels:
            name_stores(scheduler, hooks)
    except Exception as error:  # the labels do not need the records
        hooks.remove()
        logger.warning("kvevents reports no requests: %s.", error)

    if has_native_labels:
        _log_native_labels(scheduler.vllm_config, settings)
    else:
        logger.info("kvevents is active: KV cache events carry their origin (%s).", settings)
    untested = releases.untested(version)
    if untested is not None:
        logger.warning("%s Its start-up checks have passed.", untested)


def _has_native_labels() -> bool:
    from vllm.distributed.kv_events import BlockStored

    return "origin" in BlockStored.__struct_fields__ and not _IS_THE_PATCH


def _log_native_labels(config: Any, settings: Settings) -> None:
    logger.info("kvevents leaves the labels to this vLLM, whose BlockStored has its own origin.")
    if not getattr(config.kv_events_config, "report_origin", True):
        logger.warning('Events have no origin: set "report_origin": true in --kv-events-config.')
    if settings.report_reuse != "requested":
        logger.warning("kvevents' report_reuse has no effect: set it in --kv-events-config.")
