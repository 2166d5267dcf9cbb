"""The vLLM releases that the labelling is tested on. Imports nothing from vLLM."""

import re

SUPPORTED = ("0.32", "0.33", "0.34", "0.35")


def release_of(version: str) -> str:
    """ "0.35" for "0.35.1rc2+cu130". Anything else comes back unchanged."""
    match = re.match(r"\d+\.\d+", version)
    return match[0] if match else version


def unsupported(version: str) -> str | None:
    """Why this version of vLLM cannot be labelled, or None if it can."""
    if release_of(version) in SUPPORTED:
        return None
    return f"vLLM {version} is not one of the supported releases ({', '.join(SUPPORTED)})"
