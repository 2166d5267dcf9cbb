"""When the labelling starts, when it leaves the stock events, and when it stops start-up."""

import subprocess
import sys

import pytest
import vllm
from vllm.distributed import kv_events
from vllm.v1.core import kv_cache_coordinator
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.scheduler import Scheduler

from tests.harness.engine import Engine, make_config
from tests.harness.groups import full
from tests.harness.producer import PATCHED, RELEASE, LabelledStored, LabellingPool
from vllm_kvevents._engine import plugin
from vllm_kvevents._engine.releases import SUPPORTED


class StrangersPool(BlockPool):
    pass


OBSTACLES = {
    "another plugin's pool is in use, .*StrangersPool": lambda patch: patch.setattr(
        kv_cache_coordinator, "BlockPool", StrangersPool
    ),
    "this vLLM has no Scheduler._update_waiting_for_remote_kv": lambda patch: patch.delattr(
        Scheduler, "_update_waiting_for_remote_kv"
    ),
    "this vLLM's BlockPool.cache_partial_block does not take .request, block, ": lambda patch: (
        patch.setattr(BlockPool, "cache_partial_block", lambda self, block, request: None)
    ),
}
if not PATCHED:  # `patch apply` checks the release, and a fork may then call itself what it likes
    OBSTACLES["vLLM 0.99.0 is not one of the supported releases"] = lambda patch: patch.setattr(
        vllm, "__version__", "0.99.0"
    )

plugin_only = pytest.mark.skipif(PATCHED, reason="the patched form is tested without the plugin")


def test_one_line_says_that_it_is_active_and_how(start, log):
    if not PATCHED:
        plugin.register()  # vLLM may load a plugin more than once
    engine = start([full(4)], settings={"report_reuse": "all"})
    assert type(engine.pools[0]) is LabellingPool
    assert len(log) == 1
    assert log[0].startswith("INFO kvevents is active")
    assert "report_reuse=all" in log[0]


def test_with_events_off_nothing_is_touched(start, log):
    engine, stock = start([full(4)], events=False), start([full(4)], events=False, stock=True)
    assert type(engine.pools[0]) is BlockPool
    assert log == []
    for part in (
        lambda scheduler: scheduler,
        lambda scheduler: scheduler.kv_cache_manager.coordinator,
        lambda scheduler: scheduler.kv_cache_manager.block_pool,
    ):
        assert vars(part(engine.scheduler)).keys() == vars(part(stock.scheduler)).keys()


def test_settings_without_events_get_a_warning(start, log):
    start([full(4)], events=False, settings={"report_reuse": "all"})
    assert log == ["WARNING kvevents settings have no effect: KV cache events are off."]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"report_resue": "all"}, "unknown setting 'report_resue'"),
        ({"report_reuse": "every"}, "report_reuse cannot be 'every'"),
        ({"report_reuse": ["all"]}, "report_reuse cannot be"),
        ("all", "expected an object"),
    ],
)
def test_a_bad_setting_stops_start_up_before_the_model_loads(settings, cause):
    with pytest.raises(ValueError, match=f'{cause}.*Valid settings: report_reuse ."requested"'):
        make_config(settings=settings)


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_leaves_the_stock_events(start, log, monkeypatch, reason):
    OBSTACLES[reason](monkeypatch)
    (stored,) = start([full(4)]).run(range(9))
    assert (len(stored.block_hashes), stored.origin) == (2, None)
    pytest.LineMatcher(log).re_match_lines([f"WARNING kvevents is not active.*{reason}"])


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_stops_start_up_if_settings_were_given(start, monkeypatch, reason):
    OBSTACLES[reason](monkeypatch)
    with pytest.raises(ValueError, match=reason):
        start([full(4)], settings={})


@plugin_only
@pytest.mark.parametrize("version", [vllm.__version__, "0.99.0"])
@pytest.mark.parametrize(
    ("settings", "line"),
    [
        (None, "INFO The kvevents plugin steps aside"),
        ({}, "WARNING The kvevents plugin steps aside, and its settings have no effect"),
    ],
)
def test_the_plugin_steps_aside_for_vllms_own_origin(
    start, log, monkeypatch, version, settings, line
):
    monkeypatch.setattr(vllm, "__version__", version)
    monkeypatch.setattr(kv_events, "BlockStored", LabelledStored)
    assert type(start([full(4)], settings=settings).pools[0]) is BlockPool
    assert log == [f"{line}: this vLLM's BlockStored has its own origin."]


@pytest.mark.skipif(
    SUPPORTED[-1] == RELEASE, reason="tests/server runs the sandbox on this release"
)
@pytest.mark.parametrize("name", ["sandbox", "demo"])
def test_on_an_older_release_the_sandbox_says_what_it_needs(name):
    command = [sys.executable, "-m", "vllm_kvevents", name]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (
        1,
        f"vllm-kvevents {name}: the sandbox needs vLLM 0.35, but {vllm.__version__} is installed\n",
    )


def test_the_entry_point_imports_nothing_heavy():
    script = (
        "import sys; from importlib.metadata import entry_points;"
        "entry_points(group='vllm.general_plugins')['kvevents'].load()();"
        "print(sorted({'vllm', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_the_pool_works_without_a_scheduler(start):
    pool = LabellingPool(8, True, 4, enable_kv_cache_events=True)
    request = start([full(4)]).request(range(13))
    pool.cache_full_blocks(request, pool.get_new_blocks(2), 0, 2, 4, 0)
    pool.emit_cached_block_events(request, 3, 4, 0)
    events = [(event.origin, event.token_ids) for event in pool.take_events()]
    assert events == [("NEW", [*range(8)]), ("REUSED", [*range(8)])]


def test_settings_come_from_the_environment_and_the_config_wins(start, log, monkeypatch):
    monkeypatch.setenv("KVEVENTS_REPORT_REUSE", " Hashes")
    monkeypatch.setenv("KVEVENTS_SNAPSHOT_ENDPOINT", "inproc://from-the-environment")
    with Engine([full(4)]) as engine:
        assert engine.scheduler.vllm_config.additional_config == {}
    start([full(4)], settings={"report_reuse": "all"})
    monkeypatch.setenv("KVEVENTS_SNAPSHOT_ENDPOINT", "")
    start([full(4)])
    assert [line.partition("(")[2] for line in log] == [
        "report_reuse=hashes, snapshot_endpoint=inproc://from-the-environment).",
        "report_reuse=all, snapshot_endpoint=inproc://from-the-environment).",
        "report_reuse=hashes, snapshot_endpoint=None).",
    ]


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("KVEVENTS_REPORT_REUSE", "every", "report_reuse cannot be 'every'"),
        ("KVEVENTS_SNAPSHOT_ENDPOINT", "5757", "is not a ZMQ endpoint"),
        ("KVEVENTS_SNAPSHOT_ENDPOINT", "tcp://127.0.0.1:99999", "has a port above 65535"),
    ],
)
def test_a_bad_variable_stops_only_an_engine_with_events(monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    make_config(events=False)
    with pytest.raises(ValueError, match=f"{variable}: .*{cause}"):
        make_config()


def test_a_new_argument_of_vllms_is_passed_through(start, monkeypatch):
    stock = BlockPool.cache_full_blocks
    received = []

    def cache_full_blocks(
        self,
        request,
        blocks,
        num_cached_blocks,
        num_full_blocks,
        block_size,
        kv_cache_group_id,
        block_mask=None,
        *,
        priority=0,
    ):
        received.append(priority)
        stock(self, request, blocks, num_cached_blocks, num_full_blocks, block_size, 0, block_mask)

    monkeypatch.setattr(BlockPool, "cache_full_blocks", cache_full_blocks)
    engine = start([full(4)])
    pool = engine.pools[0]
    pool.cache_full_blocks(engine.request(range(9)), pool.get_new_blocks(2), 0, 2, 4, 0, priority=3)
    assert received == [3]
    assert [event.origin for event in pool.take_events()] == ["NEW"]
