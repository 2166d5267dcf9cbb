"""A patched vLLM that also loads the plugin. `make test` runs the scenarios without it."""

import os
import subprocess
import sys
from pathlib import Path

from tests.patch.trees import copy_runnable

SCRIPT = """
import logging, sys
from tests.harness.connectors import Load, scripted
from tests.harness.engine import Engine
from tests.harness.groups import full
from tests.harness.spans import show

logger = logging.getLogger("vllm.kvevents")
logger.setLevel(logging.INFO)
logger.addHandler(logging.StreamHandler(sys.stdout))
logger.propagate = False

with Engine([full(4)], connector=scripted(), settings={"report_reuse": "all"}) as engine:
    engine.run(range(5))
    request = engine.add(range(17), loads=[Load(12)])
    print("stream:", show(engine, request, engine.drain()))
    print("pool:", type(engine.pools[0]).__module__)
"""


def test_with_both_each_event_is_labelled_once(patch, tmp_path):
    site = copy_runnable(tmp_path / "site")
    assert patch("apply", site).code == 0
    env = {**os.environ, "PYTHONPATH": str(site), "VLLM_PLUGINS": "kvevents"}
    output = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], cwd=Path(__file__).parents[2], env=env, text=True
    )
    assert "stream: REUSED(0:4) PROMOTED/LOADED(4:12) NEW(12:16)\n" in output
    assert "pool: vllm._kvevents.block_pool_ext\n" in output
    assert output.count("kvevents is active") == 1
    assert output.count("plugin steps aside: this vLLM has the kvevents patch") == 1
