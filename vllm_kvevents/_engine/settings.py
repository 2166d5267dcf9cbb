"""The plugin's settings, from environment variables and vLLM's `--additional-config`."""

import contextlib
import logging
import os
import re
from dataclasses import dataclass, fields
from typing import Any

# vLLM configures only the loggers under its own name.
logger = logging.getLogger("vllm.kvevents")

MAX_PORT = 65535
_VARIABLES = {
    "report_reuse": "KVEVENTS_REPORT_REUSE",
    "snapshot_endpoint": "KVEVENTS_SNAPSHOT_ENDPOINT",
}
_IN_CONFIG = "kvevents in --additional-config"
_REPORT_REUSE = ("requested", "hashes", "all")
_VALID = 'report_reuse ("requested", "hashes" or "all"), snapshot_endpoint (such as "tcp://*:0")'
_ENDPOINT = re.compile(r"tcp://\S+:(?P<port>[0-9]{1,20})|(ipc|inproc)://.+")


class SettingError(ValueError):
    """A setting is unknown or malformed. This is the plugin's only error that stops a server."""


@dataclass(frozen=True)
class Settings:
    """See "Settings" in docs/install.md."""

    report_reuse: str = "requested"
    snapshot_endpoint: str | None = None

    def __str__(self) -> str:
        return ", ".join(f"{field.name}={getattr(self, field.name)}" for field in fields(self))


def events_enabled(vllm_config: Any) -> bool:
    """Whether vLLM publishes KV cache events."""
    events = vllm_config.kv_events_config
    return events is not None and events.enable_kv_cache_events


def read_settings(vllm_config: Any) -> Settings:
    """The settings. For each one, `--additional-config` wins over the environment.

    Raises:
        SettingError: a setting is unknown or has a bad value.
    """
    configured = _from_config(vllm_config)
    values = {**(_from_environment() if events_enabled(vllm_config) else {}), **configured}
    for name, value in values.items():
        problem = _problem(name, value)
        if problem is not None:
            raise _invalid(_IN_CONFIG if name in configured else _VARIABLES[name], problem)
    return Settings(**values)


def check_settings(vllm_config: Any) -> None:
    """Refuse a malformed setting now, and not minutes later when the model has loaded."""
    with contextlib.suppress(AttributeError):  # `attach` reports a config that differs
        read_settings(vllm_config)


def warn_if_unused(vllm_config: Any) -> None:
    """For an engine whose events are off, warn if the plugin has any settings."""
    if _in_config(vllm_config) or _from_environment():
        logger.warning("kvevents settings have no effect: KV cache events are off.")


def log_inactive(reason: str) -> None:
    """Log that the engine sends its stock events, and why."""
    logger.warning("kvevents is not active, so KV cache events have no origin: %s.", reason)


def log_no_snapshots(cause: Exception) -> None:
    """Log that `snapshot_endpoint` has no effect, and why."""
    logger.error("kvevents serves no snapshots: %s. Events go on.", cause)


def _in_config(vllm_config: Any) -> bool:
    additional = vllm_config.additional_config
    return isinstance(additional, dict) and "kvevents" in additional


def _from_config(vllm_config: Any) -> dict[str, Any]:
    if not _in_config(vllm_config):
        return {}
    given = vllm_config.additional_config["kvevents"]
    if not isinstance(given, dict):
        raise _invalid(_IN_CONFIG, f"expected an object, got {given!r}")
    unknown = [key for key in given if key not in _VARIABLES]
    if unknown:
        raise _invalid(_IN_CONFIG, f"unknown setting {', '.join(map(repr, unknown))}")
    return given


def _from_environment() -> dict[str, str]:
    """An empty variable counts as unset, because deployment templates often produce them."""
    values = {name: os.environ.get(variable, "").strip() for name, variable in _VARIABLES.items()}
    values["report_reuse"] = values["report_reuse"].lower()
    return {name: value for name, value in values.items() if value}


def _problem(name: str, value: Any) -> str | None:
    if name == "report_reuse":
        return None if value in _REPORT_REUSE else f"report_reuse cannot be {value!r}"
    if value is None:
        return None
    endpoint = _ENDPOINT.fullmatch(value) if isinstance(value, str) else None
    if endpoint is None:
        return f"snapshot_endpoint {value!r} is not a ZMQ endpoint"
    if int(endpoint["port"] or 0) > MAX_PORT:  # ZMQ would silently bind another port
        return f"snapshot_endpoint {value!r} has a port above {MAX_PORT}"
    return None


def _invalid(where: str, problem: str) -> SettingError:
    return SettingError(f"{where}: {problem}. Valid settings: {_VALID}.")
