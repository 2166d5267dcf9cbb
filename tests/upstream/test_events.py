"""The series obeys the laws, sends the plugin's events, and changes nothing while it is off."""

import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest

from tests.harness.series import PROJECT, environment
from tests.scheduler.test_laws import SCENARIOS

PLUGIN_ONLY_FIELDS = ("request_id", "load_seconds", "layout", "admission")
SCHEDULER_TESTS = ["test_laws.py", "test_loads.py", "test_streams.py", "test_wire_contract.py"]

pytestmark = pytest.mark.timeout(600 * int(os.environ.get("KVEVENTS_SEEDS", "1")))


def run_python(words, variables):
    command = [sys.executable, *map(str, words)]
    result = subprocess.run(
        command, cwd=PROJECT, env=variables, capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]


def run_scheduler_tests(root):
    variables = {"KVEVENTS_SEEDS": "2", **environment(root, plugins=False)}
    files = [f"tests/scheduler/{name}" for name in SCHEDULER_TESTS]
    run_python(["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *files], variables)


def record(out, root, *kinds, plugins=False):
    # The order of a block's removals is that of a set of bytes.
    variables = {**environment(root, plugins=plugins), "PYTHONHASHSEED": "0"}
    run_python(["-m", "tests.upstream.record", out, *kinds], variables)
    return msgspec.msgpack.decode(out.read_bytes())


@pytest.fixture(scope="module")
def runs(vllm_with_series, tmp_path_factory):
    """The results of four processes, since each can import only one vLLM. Two run at a time."""
    out = tmp_path_factory.mktemp("events")
    with ThreadPoolExecutor(2) as pool:
        return SimpleNamespace(
            scheduler_tests=pool.submit(run_scheduler_tests, vllm_with_series),
            series=pool.submit(record, out / "series", vllm_with_series, "labelled", "unlabelled"),
            plugin=pool.submit(record, out / "plugin", None, "labelled", plugins=True),
            stock=pool.submit(record, out / "stock", None, "unlabelled"),
        )


def regrouped(encoded_events):
    """The events, with each pool's removals gathered in front of that pool's next other event."""
    events = []
    removed = defaultdict(list)
    for event in map(msgspec.msgpack.decode, encoded_events):
        medium = event.get("medium", "GPU")
        if event["type"] == "BlockRemoved":
            hashes = event.pop("block_hashes")
            removed[medium] += [(block_hash, sorted(event.items())) for block_hash in hashes]
        else:
            events += sorted(removed.pop(medium, []))
            events.append(event)
    for medium in sorted(removed):
        events += sorted(removed[medium])
    return events


def without_plugin_only_fields(encoded_event):
    event = msgspec.msgpack.decode(encoded_event)
    for field in PLUGIN_ONLY_FIELDS:
        event.pop(field, None)
    return msgspec.msgpack.encode(event)


def origins(events_by_run):
    events = [event for events in events_by_run.values() for event in events]
    return {msgspec.msgpack.decode(event).get("origin") for event in events}


def test_the_scheduler_tests_pass_with_plugins_off(runs):
    runs.scheduler_tests.result()


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_series_sends_the_plugins_events(runs, name):
    series = runs.series.result()["labelled"][name]
    plugin = runs.plugin.result()["labelled"][name]
    assert origins(series) >= {"NEW", "REUSED"}
    for run, events in plugin.items():
        assert regrouped(series[run]) == regrouped(map(without_plugin_only_fields, events)), run


@pytest.mark.parametrize("name", SCENARIOS)
def test_without_report_origin_the_events_are_stock_byte_for_byte(runs, name):
    series = runs.series.result()["unlabelled"][name]
    stock = runs.stock.result()["unlabelled"][name]
    assert origins(stock) == {None}
    for run, events in stock.items():
        assert series[run] == events, run
