import re
import tomllib
from pathlib import Path

from vllm_kvevents._engine.releases import SUPPORTED

ROOT = Path(__file__).parents[2]


def test_the_supported_releases_are_the_ones_installed_tested_and_documented():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    major, minor = SUPPORTED[-1].split(".")
    bounds = f"vllm>={SUPPORTED[0]},<{major}.{int(minor) + 1}"
    assert bounds in project["optional-dependencies"]["engine"]
    assert f"\nRELEASES = {' '.join(SUPPORTED)}\n" in (ROOT / "Makefile").read_text()
    rows = re.findall(r"^\| (\d+\.\d+) \|", (ROOT / "docs/releases.md").read_text(), re.MULTILINE)
    assert tuple(rows) == SUPPORTED
