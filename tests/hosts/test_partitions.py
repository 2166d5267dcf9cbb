"""Across real hosts, with a real DNS server. `make test-hosts` runs this."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.programs import program

pytestmark = pytest.mark.by_hand


def test_an_exact_mirror_is_right_through_scaling_and_partitions(tmp_path):
    program("dnsmasq")
    # When the script ends, so do its namespaces and every process in them.
    isolated = [program("unshare"), "--map-root-user", "--net", "--mount", "--pid", "--kill-child"]
    script = [sys.executable, "-m", "tests.hosts.partitions", tmp_path]
    result = subprocess.run([*isolated, "--mount-proc", *script], cwd=Path(__file__).parents[2])
    assert result.returncode == 0
