"""The series obeys the laws, sends the plugin's events, and adds no key unless asked to."""

import os
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import msgspec
import pytest

from tests.harness.scenarios import SCENARIOS
from tests.harness.series import PROJECT, environment
from tests.upstream.record import PLAIN

PLUGIN_ONLY_FIELDS = ("request_id", "load_seconds", "layout", "admission")
LABEL_FIELDS = ("origin", "promotion")
PER_BLOCK_FIELDS = ("block_hashes", "token_ids", "extra_keys", "lookahead_token_ids")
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
    """The results of three processes, since each can import only one vLLM. Two run at a time."""
    out = tmp_path_factory.mktemp("events")
    every_kind = ("labelled", "unlabelled", "plain")
    with ThreadPoolExecutor(2) as pool:
        return SimpleNamespace(
            scheduler_tests=pool.submit(run_scheduler_tests, vllm_with_series),
            series=pool.submit(record, out / "series", vllm_with_series, *every_kind),
            # The plain runs of this one are stock vLLM's.
            installed=pool.submit(
                record, out / "installed", None, "labelled", "plain", plugins=True
            ),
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


def blocks(encoded_events, *, ignore=()):
    """The events, with each store cut into one for each block."""
    cut = []
    for event in map(msgspec.msgpack.decode, encoded_events):
        if event["type"] != "BlockStored":
            cut.append(event)
            continue
        for field in ignore:
            event.pop(field, None)
        lists = {field: event.pop(field) for field in PER_BLOCK_FIELDS if field in event}
        hashes = lists["block_hashes"]
        for index, parent in enumerate([event["parent_block_hash"], *hashes[:-1]]):
            block = {**event, "parent_block_hash": parent}
            for field, values in lists.items():
                size = len(values) // len(hashes)
                block[field] = values[index * size : (index + 1) * size]
            cut.append(block)
    return cut


def origins(events_by_run):
    events = [event for events in events_by_run.values() for event in events]
    return {msgspec.msgpack.decode(event).get("origin") for event in events}


def test_the_scheduler_tests_pass_with_plugins_off(runs):
    runs.scheduler_tests.result()


def test_with_the_plugin_every_command_sees_vllms_requests(vllm_with_series):
    words = ["tests/accounting/test_requests.py", "-k", "agree and (loads or unit or full)"]
    variables = environment(vllm_with_series, plugins=True)
    run_python(["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *words], variables)


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_series_sends_the_plugins_events(runs, name):
    series = runs.series.result()["labelled"][name]
    plugin = runs.installed.result()["labelled"][name]
    assert origins(series) >= {"NEW", "REUSED"}
    for run, events in plugin.items():
        assert regrouped(series[run]) == regrouped(map(without_plugin_only_fields, events)), run


@pytest.mark.parametrize("name", SCENARIOS)
def test_report_origin_only_adds_the_labels(runs, name):
    """Without it no event has a new key, and the blocks are the same and in the same order."""
    series = runs.series.result()
    for run, events in series["unlabelled"][name].items():
        assert events
        assert blocks(events) == blocks(series["labelled"][name][run], ignore=LABEL_FIELDS), run


@pytest.mark.parametrize("name", PLAIN)
def test_full_attention_without_labels_or_reuse_reports_is_stock_byte_for_byte(runs, name):
    stock = runs.installed.result()["plain"][name]
    assert origins(stock) == {None}
    assert runs.series.result()["plain"][name] == stock
