"""The `kvevents` section of vLLM's `--additional-config`."""

import logging
import re
from dataclasses import dataclass, fields
from typing import Any

# vLLM configures only the loggers under its own name.
logger = logging.getLogger("vllm.kvevents")

_VALID = 'report_reuse ("requested" or "all"), snapshot_endpoint (such as "tcp://*:5757")'
_ENDPOINT = re.compile(r"tcp://.+:\d{1,5}|(ipc|inproc)://.+")


class StartupError(ValueError):
    """The user asked for something that the labelling cannot give."""


@dataclass(frozen=True)
class Settings:
    report_reuse: str = "requested"
    snapshot_endpoint: str | None = None

    def __str__(self) -> str:
        return ", ".join(f"{field.name}={getattr(self, field.name)}" for field in fields(self))


def settings_given(vllm_config: Any) -> bool:
    additional = vllm_config.additional_config
    return isinstance(additional, dict) and "kvevents" in additional


def events_enabled(vllm_config: Any) -> bool:
    events = vllm_config.kv_events_config
    return events is not None and events.enable_kv_cache_events


def read_settings(vllm_config: Any) -> Settings:
    if not settings_given(vllm_config):
        return Settings()
    given = vllm_config.additional_config["kvevents"]
    if not isinstance(given, dict):
        raise _invalid(f"expected an object, got {given!r}")
    names = {field.name for field in fields(Settings)}
    if unknown := [key for key in given if key not in names]:
        raise _invalid(f"unknown setting {', '.join(map(repr, unknown))}")
    settings = Settings(**given)
    if settings.report_reuse not in ("requested", "all"):
        raise _invalid(f"report_reuse cannot be {settings.report_reuse!r}")
    if (endpoint := settings.snapshot_endpoint) is not None:
        if not isinstance(endpoint, str) or not _ENDPOINT.fullmatch(endpoint):
            raise _invalid(f"snapshot_endpoint {endpoint!r} is not a ZMQ endpoint")
        if events_enabled(vllm_config) and vllm_config.kv_events_config.publisher != "zmq":
            raise _invalid('snapshot_endpoint needs the "zmq" publisher')
    return settings


def decline(vllm_config: Any, reason: str) -> None:
    """Leave the stock events, unless the user has shown that they count on ours."""
    if settings_given(vllm_config):
        raise StartupError(
            f"kvevents cannot label KV cache events: {reason}. "
            'Remove "kvevents" from --additional-config to start with stock events.'
        )
    logger.warning("kvevents is not active, so KV cache events have no origin: %s.", reason)


def _invalid(problem: str) -> StartupError:
    return StartupError(f"kvevents in --additional-config: {problem}. Valid settings: {_VALID}.")
