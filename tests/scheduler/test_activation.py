"""When the labelling starts, when it leaves the stock events, and when it stops start-up."""

import gc
import subprocess
import sys

import msgspec
import pytest
import vllm
from vllm.distributed import kv_events
from vllm.v1.core import kv_cache_coordinator
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.core.sched.scheduler import Scheduler

from tests.harness.connectors import OFFLOAD_CONNECTORS, scripted
from tests.harness.engine import Engine, make_config
from tests.harness.groups import full
from tests.harness.producer import PATCHED, LabelledStored, LabellingPool, vllm_is_before
from vllm_kvevents._engine import plugin


class StrangersPool(BlockPool):
    pass


class StoreWithAnotherField(msgspec.Struct):
    block_hashes: list


OBSTACLES = {
    "another plugin's pool is in use, .*StrangersPool": lambda patch: patch.setattr(
        kv_cache_coordinator, "BlockPool", StrangersPool
    ),
    "this vLLM has no Scheduler.reset_prefix_cache": lambda patch: (
        patch.delattr(Scheduler, "reset_prefix_cache"),
        patch.delattr(SchedulerInterface, "reset_prefix_cache"),
    ),
    "this vLLM's BlockPool.cache_partial_block takes no `num_tokens`": lambda patch: patch.setattr(
        BlockPool, "cache_partial_block", lambda self, block, request: None
    ),
    "this vLLM's events differ in the field `block_size`": lambda patch: patch.setattr(
        sys.modules[LabellingPool.__module__], "OriginBlockStored", StoreWithAnotherField
    ),
    "vLLM 0.9.2 is older than": lambda patch: patch.setattr(vllm, "__version__", "0.9.2"),
}

plugin_only = pytest.mark.skipif(PATCHED, reason="the patched form is tested without the plugin")


def attribute_names(engine):
    scheduler = engine.scheduler
    manager = scheduler.kv_cache_manager
    parts = (scheduler, scheduler.kv_event_publisher, manager, manager.coordinator)
    methods = [{name for name, value in vars(part).items() if callable(value)} for part in parts]
    return methods, "_emit_block_removed_events" in vars(manager.block_pool)


def test_one_line_says_that_it_is_active_and_how(start, log):
    if not PATCHED:
        plugin.register()  # vLLM may load a plugin more than once
    engine = start([full(4)], settings={"report_reuse": "all"})
    assert type(engine.pools[0]) is LabellingPool
    assert len(log) == 1
    assert log[0].startswith("INFO kvevents is active")
    assert "report_reuse=all" in log[0]


@plugin_only
def test_the_pool_and_its_manager_keep_cpythons_fast_lookups(start):
    """CPython drops them once an object has a `__dict__`: after a change of class, after a call
    of `vars`, or at about the 30th attribute. Until then the object holds its values itself.
    """
    manager = start([full(4)]).scheduler.kv_cache_manager
    pool = manager.block_pool
    for owner, value in ((pool, pool.blocks), (manager, pool), (manager.coordinator, pool)):
        assert any(held is value for held in gc.get_referents(owner)), owner


def test_an_offload_connectors_own_pool_stays_stock(start):
    engine = start([full(4)], connector=OFFLOAD_CONNECTORS["SimpleCPUOffloadConnector"])
    assert type(engine.pools[0]) is LabellingPool
    assert type(engine.scheduler.connector.scheduler_manager.cpu_block_pool) is BlockPool


def test_a_scheduler_that_fails_to_build_leaves_vllms_names_as_they_were(start, monkeypatch):
    def fail(*args, **kwargs):
        raise MemoryError

    init_manager = KVCacheManager.__init__
    monkeypatch.setattr(BlockPool, "__init__", fail)
    with pytest.raises(MemoryError):
        start([full(4)])
    assert kv_cache_coordinator.BlockPool is BlockPool
    assert KVCacheManager.__init__ is init_manager


def test_with_events_off_nothing_is_touched(start, log):
    engine, stock = start([full(4)], events=False), start([full(4)], events=False, stock=True)
    assert type(engine.pools[0]) is BlockPool
    assert log == []
    assert attribute_names(engine) == attribute_names(stock)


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


@pytest.mark.parametrize("settings", [None, {"report_reuse": "hashes"}])
@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_leaves_the_stock_events(start, log, monkeypatch, reason, settings):
    OBSTACLES[reason](monkeypatch)
    engine = start([full(4)], settings=settings)
    stock = start([full(4)], stock=True)
    assert type(engine.pools[0]) is type(stock.pools[0])
    assert attribute_names(engine) == attribute_names(stock)
    for prompt in (range(9), range(13)):
        assert engine.run(prompt, full_report=True) == stock.run(prompt, full_report=True) != []
    assert len(log) == 1
    pytest.LineMatcher(log).re_match_lines([f"WARNING kvevents is not active.*{reason}"])


def test_what_only_a_connector_needs_is_checked_only_with_one(start, log, monkeypatch):
    monkeypatch.delattr(Scheduler, "_update_waiting_for_remote_kv")
    assert [event.origin for event in start([full(4)]).run(range(9))] == ["NEW"]
    assert start([full(4)], connector=scripted()).run(range(9))[0].origin is None
    assert log[-1].endswith("this vLLM has no Scheduler._update_waiting_for_remote_kv.")


@plugin_only
@pytest.mark.parametrize("version", [vllm.__version__, "0.99.0"])
def test_the_plugin_steps_aside_for_vllms_own_origin(start, log, monkeypatch, version):
    monkeypatch.setattr(vllm, "__version__", version)
    monkeypatch.setattr(kv_events, "BlockStored", LabelledStored)
    assert type(start([full(4)], settings={"report_reuse": "all"}).pools[0]) is BlockPool
    assert log[:2] == [
        "INFO kvevents leaves the labels to this vLLM, whose BlockStored has its own origin.",
        "WARNING kvevents' report_reuse has no effect: set it in --kv-events-config.",
    ]


@pytest.mark.skipif(not vllm_is_before("0.35"), reason="the sandbox runs on this release")
@pytest.mark.parametrize("name", ["sandbox", "demo"])
def test_on_an_older_release_the_sandbox_says_what_it_needs(name):
    command = [sys.executable, "-m", "vllm_kvevents", name]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    needs = f"the sandbox needs vLLM 0.35 or later, but {vllm.__version__} is installed"
    assert (result.returncode, result.stderr) == (1, f"vllm-kvevents {name}: {needs}\n")


def test_the_entry_point_imports_nothing_heavy():
    script = (
        "import sys; from importlib.metadata import entry_points;"
        "entry_points(group='vllm.general_plugins')['kvevents'].load()();"
        "print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"vllm", "torch"} & set(modules)
    ours = {name.split(".")[1] for name in modules if name.startswith("vllm_kvevents.")}
    assert ours == {"_engine"}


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
