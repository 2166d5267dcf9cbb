"""The top-level package as an editor, a type checker and vLLM's processes meet it."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import vllm_kvevents


def test_dir_shows_every_export_and_there_is_a_version():
    assert {*vllm_kvevents.__all__, "__version__"} <= set(dir(vllm_kvevents))
    assert vllm_kvevents.__version__ == metadata.version("vllm-kvevents")


def test_importing_it_loads_no_other_module_of_ours_and_no_dependency():
    script = "import sys, vllm_kvevents; dir(vllm_kvevents); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    ours = [name for name in modules if name.startswith(("vllm", "zmq", "msgspec"))]
    assert ours == ["vllm_kvevents"]


def test_mypy_knows_the_exports_and_refuses_a_misspelt_one(tmp_path):
    program = tmp_path / "program.py"
    program.write_text("from vllm_kvevents import Subscriber, Subscribr\n")
    command = [sys.executable, "-m", "mypy", "--no-error-summary", program]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    (line,) = result.stdout.splitlines()
    assert 'has no attribute "Subscribr"' in line
