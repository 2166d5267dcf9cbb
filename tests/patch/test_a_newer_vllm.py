"""A copy of vLLM that calls itself a later release and has other signatures."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.patch.trees import SCHEDULER, copy_runnable

SCRIPT = """
import logging, sys
from tests.harness.connectors import Load, scripted
from tests.harness.engine import STREAM, Engine
from tests.harness.groups import full
from vllm_kvevents._text import label

logger = logging.getLogger("vllm.kvevents")
logger.setLevel(logging.INFO)
logger.addHandler(logging.StreamHandler(sys.stdout))
logger.propagate = False

with Engine([full(4)], blocks=6, max_len=20, connector=scripted()) as engine:
    events = engine.run(range(5)) + engine.run(range(17), loads=[Load(12, steps=0)])
    events += engine.run(range(100, 109))
    stores = [event for event in events if hasattr(event, "origin")]
    print("stores:", *(f"{label(each)}({len(each.block_hashes)})" for each in stores))
    print("resident:", len(engine.resident()), *engine.mirror().blocks(STREAM).values())
"""
POOL = "vllm/v1/core/block_pool.py"
MANAGER = "vllm/v1/core/kv_cache_manager.py"
GROUPS = "vllm/v1/core/single_type_kv_cache_manager.py"
EVENTS = "vllm/distributed/kv_events.py"

# Arguments and fields come, move and change how they are passed. Each that is read keeps its name.
HARMLESS = [
    (POOL, r"(def cache_full_blocks\(\s+self,)", r"\1 priority: int,"),
    (GROUPS, r"(block_pool\.cache_full_blocks\()", r"\g<1>0,"),
    (POOL, r"(def cache_partial_block\(\s+self,)", r"\1 *, reason: str = '',"),
    (POOL, r"(self\._emit_block_removed_events\()", r"\1block_hashes="),
    (MANAGER, r"(def record_prefix_cache_stats\(self,)", r"\1 step: int,"),
    (SCHEDULER, r"(\.record_prefix_cache_stats\()", r"\g<1>0,"),
    (EVENTS, r"(\n    lora_name: str \| None\n)", r"\1    priority: int = 0\n"),
]
RENAMED = [(path, r"\bnum_full_blocks\b", "num_filled_blocks") for path in (POOL, GROUPS)]


def newer_vllm(root, changes):
    copy_runnable(root)
    for path, pattern, new in [("vllm/_version.py", r"\d+\.\d+\.\d+", "0.99.0"), *changes]:
        text, count = re.subn(pattern, new, (root / path).read_text())
        assert count, (path, pattern)
        (root / path).unlink()  # it is a link to the installed file
        (root / path).write_text(text)
    return root


def serve(root, plugins):
    variables = {
        "PYTHONPATH": str(root),
        "VLLM_PLUGINS": plugins,
        "KVEVENTS_REPORT_REUSE": "hashes",
    }
    return subprocess.check_output(
        [sys.executable, "-B", "-c", SCRIPT],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        text=True,
    )


@pytest.mark.parametrize("form", ["plugin", "patch"])
def test_if_the_checks_pass_it_labels_and_says_once_that_it_is_untested(tmp_path, patch, form):
    root = newer_vllm(tmp_path / "site", HARMLESS)
    if form == "patch":
        code, _, err = patch("apply", root)
        assert (code, "0.99.0 is untested" in err) == (0, True)
    output = serve(root, "kvevents" if form == "plugin" else "")
    assert "stores: NEW(1) REUSED(1) PROMOTED/LOADED(2) NEW(1) NEW(2)\n" in output
    assert "resident: 4 4\n" in output
    assert output.count("kvevents is active") == output.count("0.99.0 is untested") == 1


def test_if_they_fail_it_says_why_and_the_engine_sends_stock_events(tmp_path):
    output = serve(newer_vllm(tmp_path / "site", RENAMED), "kvevents")
    assert "stores: UNLABELLED(1) UNLABELLED(2) UNLABELLED(1) UNLABELLED(2)\n" in output
    assert "resident: 4 4\n" in output
    (line,) = re.findall("kvevents .*", output)
    assert line == (
        "kvevents is not active, so KV cache events have no origin: "
        "this vLLM's BlockPool.cache_full_blocks takes no `num_full_blocks`."
    )
