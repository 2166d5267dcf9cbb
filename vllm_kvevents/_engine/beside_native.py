"""Serves snapshots for a vLLM that labels its events itself."""

from typing import Any

from . import vllm_checks
from .fallback import Fallback
from .publishing import improve_publishing
from .settings import StartupError, logger, read_settings


def attach_beside_native_labels(scheduler: Any) -> None:
    """Leave the scheduler's pools alone, and take over only its publishing."""
    config = scheduler.vllm_config
    settings = read_settings(config)
    mismatch = vllm_checks.publishing_mismatch(scheduler)
    if mismatch is not None:
        raise StartupError(f"kvevents cannot serve snapshots: {mismatch}.")
    improve_publishing(scheduler, settings, Fallback(scheduler.kv_cache_manager.block_pool))
    logger.info(
        "kvevents serves snapshots at %s, and leaves the labels to this vLLM.",
        settings.snapshot_endpoint,
    )
    if not getattr(config.kv_events_config, "report_origin", True):
        logger.warning('Events have no origin: set "report_origin": true in --kv-events-config.')
    if settings.report_reuse != "requested":
        logger.warning("kvevents' report_reuse has no effect: set it in --kv-events-config.")
