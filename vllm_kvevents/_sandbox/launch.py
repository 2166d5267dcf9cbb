"""The command line and environment of a sandbox server. Imports nothing from vLLM."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from .._analysis.replay.schedulers import SANDBOX_LAYOUTS
from .._engine.releases import OLDEST_FOR_SANDBOX, is_older
from .._errors import UserError
from .real_model.gpus import GPU_VARIABLE

LAYOUTS = tuple(SANDBOX_LAYOUTS)
LAYOUT_VARIABLE = "KVEVENTS_SANDBOX_LAYOUT"
MODEL_NAME = "sandbox"
MODEL_DIR = Path(__file__).parent / "model"
# These follow the user's flags. Images and sound would need the model's encoders to run.
REAL_MODEL_FLAGS = ("--enforce-eager", "--language-model-only")
_OLDEST_FOR_REAL_MODELS = "0.36"
_CONFIG_FILES = ("config.json", "params.json")  # the second is Mistral's
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "tekken.json", "*.model", "*.tiktoken")

# Holds the platform's entry point. Only a sandbox server has this folder on its path.
_SITE_DIR = Path(__file__).parent / "site"


def platform_class() -> str:
    """The entry point in `site/`. It tells vLLM which class is the sandbox's platform."""
    if GPU_VARIABLE in os.environ:
        return f"{__package__}.real_model.platform.PretendGpuPlatform"
    return "vllm_kvevents._sandbox.platform.SandboxPlatform"


def check_vllm(purpose: str = "the sandbox", oldest: str = OLDEST_FOR_SANDBOX) -> None:
    """Raise a `UserError` unless a vLLM that the sandbox can run is installed."""
    from importlib import metadata  # slow to import, and a plan has no use for it

    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise UserError(
            f"{purpose} runs vLLM, which is not installed. "
            "Install this package with its `engine` extra."
        ) from None
    if is_older(version, oldest):
        raise UserError(f"{purpose} needs vLLM {oldest} or later, but {version} is installed")


def command(flags: Sequence[str], model: str | None = None) -> list[str]:
    """`vllm serve` in this interpreter. A flag in `flags` replaces the sandbox's default.

    Args:
        flags: Flags for `vllm serve`.
        model: A real model's name or folder, or None for the sandbox's own.
    """
    # -P: a `vllm` folder in the working directory must not shadow the installed one.
    python = [sys.executable, "-P", "-m"]
    flags = with_default(flags, "--host", "127.0.0.1")
    if model is None:
        flags = with_tools(with_default(flags, "--served-model-name", MODEL_NAME))
        serve = [*python, "vllm.entrypoints.cli.main", "serve", str(MODEL_DIR)]
        return [*serve, "--enforce-eager", *flags]
    if lacks_tokenizer(model):
        flags = with_default(flags, "--tokenizer", str(MODEL_DIR))
    return [*python, f"{__package__}.real_model.serve", model, *flags]


def has_flag(flags: Sequence[str], flag: str) -> bool:
    """Whether the flags set `flag` or turn it off, in any of vLLM's spellings."""
    return flag in (word.split("=")[0].replace("_", "-").replace("--no-", "--") for word in flags)


def with_default(flags: Sequence[str], flag: str, *values: str) -> list[str]:
    """The flags, and `flag` too unless they have it already."""
    return list(flags) if has_flag(flags, flag) else [flag, *values, *flags]


def with_tools(flags: Sequence[str], model_type: str = "") -> list[str]:
    """The flags, and those without which vLLM refuses a request that offers tools."""
    # No reply calls a tool unless it must, so any parser will do. gpt-oss takes only its own.
    parser = "openai" if model_type == "gpt_oss" else "hermes"
    flags = with_default(flags, "--tool-call-parser", parser)
    return with_default(flags, "--enable-auto-tool-choice")


def lacks_tokenizer(model: str) -> bool:
    """Whether the model is a folder that has only the model's config."""
    folder = Path(model)
    return folder.is_dir() and not any(any(folder.glob(name)) for name in _TOKENIZER_FILES)


def check_real_model(model: str) -> None:
    """Raise a `UserError` for a folder with no config, or if no vLLM can build a real model."""
    is_a_path = model.startswith((".", "/")) or os.path.exists(model)
    if is_a_path and not any(Path(model, name).is_file() for name in _CONFIG_FILES):
        raise UserError(f"{model} is no folder with a config.json")
    check_vllm("building a real model's cache", _OLDEST_FOR_REAL_MODELS)


def environment(
    layout: str, base: Mapping[str, str] = os.environ, gpu: str | None = None
) -> dict[str, str]:
    """The server's environment variables.

    Args:
        layout: One of `LAYOUTS`.
        base: The variables to start from. They override the sandbox's defaults.
        gpu: For a real model, one of `GPUS`.
    """
    variables = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",  # spawn would import everything again
        **base,
        LAYOUT_VARIABLE: layout,
        "PYTHONPATH": os.pathsep.join(filter(None, (base.get("PYTHONPATH"), str(_SITE_DIR)))),
    }
    if gpu is None:
        variables.setdefault("HF_HUB_OFFLINE", "1")
        variables.pop(GPU_VARIABLE, None)
    else:
        variables[GPU_VARIABLE] = gpu
        variables["CUDA_VISIBLE_DEVICES"] = ""  # a real GPU is left alone
        # As in vLLM's image. Otherwise vLLM looks for a compiler, and calls NVIDIA's server.
        variables["VLLM_HAS_FLASHINFER_CUBIN"] = "1"
        variables["FLASHINFER_NO_DOWNLOAD"] = "1"
    variables.pop("VLLM_TARGET_DEVICE", None)  # "cpu" would overrule the platform
    if "VLLM_PLUGINS" in variables:
        variables["VLLM_PLUGINS"] += ",kvevents_sandbox"
    return variables
