import subprocess
import sys

SCRIPT = """
import importlib, pkgutil, sys
sys.modules.update(vllm=None, torch=None)  # importing one of these now fails
import vllm_kvevents
for module in pkgutil.walk_packages(vllm_kvevents.__path__, "vllm_kvevents."):
    if not any(part in module.name for part in ("block_pool_ext", "_engine.", "_sandbox.", "__")):
        print(importlib.import_module(module.name).__name__)
"""


def test_all_but_the_engine_side_and_the_sandbox_imports_without_vllm():
    imported = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split()
    assert {"vllm_kvevents.schema", "vllm_kvevents._cli.main"} <= set(imported)


def test_commands_that_only_pass_events_on_start_without_numpy():
    script = "import sys, vllm_kvevents._cli.{}; print('numpy' in sys.modules)"
    for command in ("tail", "record", "relay"):
        output = subprocess.check_output([sys.executable, "-c", script.format(command)], text=True)
        assert output == "False\n", command
