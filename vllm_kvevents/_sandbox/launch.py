"""The command line and environment of a sandbox server. Imports nothing from vLLM."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._analysis.replay.schedulers import SANDBOX_LAYOUTS
from .._engine.releases import OLDEST_FOR_SANDBOX, is_older
from .._errors import UserError

LAYOUTS = tuple(SANDBOX_LAYOUTS)
LAYOUT_VARIABLE = "KVEVENTS_SANDBOX_LAYOUT"
MODEL_NAME = "sandbox"
MODEL_DIR = Path(__file__).parent / "model"

# Holds the platform's entry point. Only a sandbox server has this folder on its path.
_SITE_DIR = Path(__file__).parent / "site"


def platform_class() -> str:
    """The entry point in `site/`. It tells vLLM which class is the sandbox's platform."""
    return "vllm_kvevents._sandbox.platform.SandboxPlatform"


def check_vllm() -> None:
    """Raise a `UserError` unless a vLLM that the sandbox can run is installed."""
    from importlib import metadata  # slow to import, and a plan has no use for it

    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise UserError(
            "the sandbox runs vLLM, which is not installed. "
            "Install this package with its `engine` extra."
        ) from None
    if is_older(version, OLDEST_FOR_SANDBOX):
        raise UserError(
            f"the sandbox needs vLLM {OLDEST_FOR_SANDBOX} or later, but {version} is installed"
        )


def command(flags: Sequence[str]) -> list[str]:
    """`vllm serve` in this interpreter. A flag in `flags` replaces the sandbox's default."""
    defaults = {"--host": "127.0.0.1", "--served-model-name": MODEL_NAME}
    given = {flag.split("=")[0].replace("_", "-") for flag in flags}
    kept = []
    for flag, value in defaults.items():
        if flag not in given:
            kept += [flag, value]
    # -P: a `vllm` folder in the working directory must not shadow the installed one.
    serve = [sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", str(MODEL_DIR)]
    return [*serve, "--enforce-eager", *kept, *flags]


def environment(layout: str, base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The server's environment variables.

    Args:
        layout: One of `LAYOUTS`.
        base: The variables to start from. They override the sandbox's defaults.
    """
    variables = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # spawn would import everything again
        **base,
        LAYOUT_VARIABLE: layout,
        "PYTHONPATH": os.pathsep.join(filter(None, (base.get("PYTHONPATH"), str(_SITE_DIR)))),
    }
    variables.pop("VLLM_TARGET_DEVICE", None)  # "cpu" would overrule the platform
    if "VLLM_PLUGINS" in variables:
        variables["VLLM_PLUGINS"] += ",kvevents_sandbox"
    return variables
