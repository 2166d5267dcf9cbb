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
    report = dict(
        re.findall(r"^  (\w+) +\d+ +([\d,]+) +[\d.]+%", "".join(demo.lines), re.MULTILINE)
    )
    assert report["reused"] == f"{totals['REUSED'][1]:,}"
    assert report["evicted"] == "32"
    assert "Incomplete" not in "".join(demo.lines)
    assert "Today: 1 server of 49 blocks" in "".join(demo.lines)
    assert re.search(r"Hit rate: ([\d.]+)% observed, \1% predicted", "".join(demo.lines))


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
