"""The vLLM releases that this package is tested on. Imports nothing from vLLM.

`TESTED` is the only list of those releases. The Makefile and the native series also read it.
"""

import re

TESTED = ("0.32", "0.33", "0.34", "0.35", "0.36")  # oldest first
OLDEST_FOR_SANDBOX = "0.35"


def release_of(version: str) -> str | None:
    """The release, such as "0.35" for "0.35.1rc2+cu130". None for a build without git tags."""
    match = re.match(r"\d+\.\d+", version)
    return match[0] if match and not version.startswith("0.1.dev") else None


def is_older(version: str, than: str = TESTED[0]) -> bool:
    """Whether `version` is known to come before the release `than`."""
    release = release_of(version)
    return release is not None and _numbers(release) < _numbers(than)


def too_old(version: str) -> str | None:
    """Why this version cannot be labelled, or None if it is worth trying."""
    return f"vLLM {version} is older than {TESTED[0]}" if is_older(version) else None


def untested(version: str) -> str | None:
    """A warning that this version is untested, or None for a tested version."""
    if release_of(version) in TESTED:
        return None
    return f"kvevents is tested on vLLM {TESTED[0]} to {TESTED[-1]}, and {version} is untested."


def _numbers(release: str) -> list[int]:
    return [int(part) for part in release.split(".")]
