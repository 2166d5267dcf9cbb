import re
import signal
import sys

import psutil
import pytest

from tests.server.helpers import Process

DEMO = [sys.executable, "-m", "vllm_kvevents", "demo"]


def still_running(processes):
    _, alive = psutil.wait_procs(processes, timeout=10)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_the_demos_totals_match_the_engines_counters(tmp_path):
    with Process(DEMO, cwd=tmp_path) as demo:
        demo.expect("1. A first question")
        children = psutil.Process(demo.pid).children(recursive=True)
        assert demo.wait(120) == 0
    assert len(children) >= 2
    assert still_running(children) == []
    rows = re.findall(r"^(\S+) +(\d+) +(\d+)  vllm:", "".join(demo.lines), re.MULTILINE)
    totals = {label: (int(events), int(metrics)) for label, events, metrics in rows}
    assert totals["REUSED"][0] == totals["REUSED"][1] > 0
    assert totals["PROMOTED/LOADED"][0] == totals["PROMOTED/LOADED"][1] > 0
    assert 0 <= totals["NEW"][1] - totals["NEW"][0] <= 6 * 16  # six tails of a block at most
    printed = "".join(demo.lines)
    before, after = map(float, re.findall(r"Hit rate: ([\d.]+)%", printed))
    (predicted,) = re.findall(r"1\. Fix text that changes .*\n +Hit rate ([\d.]+)%", printed)
    assert before < 10 < 80 < after == pytest.approx(float(predicted), abs=2)
    assert printed.rstrip().endswith("gains half a point.")
    assert len([line for line in demo.lines if "waiting for" not in line]) < 75


@pytest.mark.parametrize("moment", ["waiting for the server", "2. A follow-up"])
def test_ctrl_c_leaves_no_process(moment):
    def as_in_a_terminal():  # a background job starts with SIGINT ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with Process(DEMO, preexec_fn=as_in_a_terminal) as demo:
        demo.expect(moment)
        children = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 130
    assert children
    assert still_running(children) == []
    assert "Traceback" not in "".join(demo.lines)
