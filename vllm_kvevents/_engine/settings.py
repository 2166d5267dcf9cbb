"""The plugin's settings, from environment variables and vLLM's `--additional-config`."""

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
_VALID = 'report_reuse ("requested", "hashes" or "all"), snapshot_endpoint (such as "tcp://*:5757")'
_ENDPOINT = re.compile(r"tcp://\S+:(?P<port>[0-9]{1,20})|(ipc|inproc)://.+")


class StartupError(ValueError):
    """The user asked for something that the labelling cannot give."""


@dataclass(frozen=True)
class Settings:
    """See "Settings" in docs/events.md."""

    report_reuse: str = "requested"
    snapshot_endpoint: str | None = None

    def __str__(self) -> str:
        return ", ".join(f"{field.name}={getattr(self, field.name)}" for field in fields(self))


def events_enabled(vllm_config: Any) -> bool:
    """Whether vLLM publishes KV cache events."""
    events = vllm_config.kv_events_config
    return events is not None and events.enable_kv_cache_events


def settings_given(vllm_config: Any) -> bool:
    """Whether the user has shown that they count on the plugin.

    A variable may be set for a whole machine, so it counts only where events are on.
    """
    return _in_config(vllm_config) or (events_enabled(vllm_config) and bool(_from_environment()))


def read_settings(vllm_config: Any) -> Settings:
    """The settings. For each one, `--additional-config` wins over the environment.

    Raises:
        StartupError: a setting is unknown or has a bad value.
    """
    configured = _from_config(vllm_config)
    values = {**(_from_environment() if events_enabled(vllm_config) else {}), **configured}
    for name, value in values.items():
        problem = _problem(name, value, vllm_config)
        if problem is not None:
            raise _invalid(_IN_CONFIG if name in configured else _VARIABLES[name], problem)
    return Settings(**values)


def warn_if_unused(vllm_config: Any) -> None:
    """Say that any settings are in vain. For an engine whose events are off."""
    if _in_config(vllm_config) or _from_environment():
        logger.warning("kvevents settings have no effect: KV cache events are off.")


def decline(vllm_config: Any, reason: str) -> None:
    """Leave the stock events, unless the user has shown that they count on ours."""
    if not settings_given(vllm_config):
        logger.warning("kvevents is not active, so KV cache events have no origin: %s.", reason)
        return
    remedies = [f"unset {_VARIABLES[name]}" for name in _from_environment()]
    if _in_config(vllm_config):
        remedies.append('remove "kvevents" from --additional-config')
    raise StartupError(
        f"kvevents cannot label KV cache events: {reason}. "
        f"To start with stock events, {' and '.join(remedies)}."
    )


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
    """An empty variable counts as unset, since templates leave many behind."""
    values = {name: os.environ.get(variable, "").strip() for name, variable in _VARIABLES.items()}
    values["report_reuse"] = values["report_reuse"].lower()
    return {name: value for name, value in values.items() if value}


def _problem(name: str, value: Any, vllm_config: Any) -> str | None:
    if name == "report_reuse":
        return None if value in _REPORT_REUSE else f"report_reuse cannot be {value!r}"
    if value is None:
        return None
    endpoint = _ENDPOINT.fullmatch(value) if isinstance(value, str) else None
    if endpoint is None:
        return f"snapshot_endpoint {value!r} is not a ZMQ endpoint"
    if int(endpoint["port"] or 0) > MAX_PORT:  # ZMQ would silently bind another
        return f"snapshot_endpoint {value!r} has a port above {MAX_PORT}"
    if events_enabled(vllm_config) and vllm_config.kv_events_config.publisher != "zmq":
        return 'snapshot_endpoint needs the "zmq" publisher'
    return None


def _invalid(where: str, problem: str) -> StartupError:
    return StartupError(f"{where}: {problem}. Valid settings: {_VALID}.")
