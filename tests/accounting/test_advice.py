"""What `check` and `plan` advise, against vLLM's own parser, config and CPU tier."""

import copy
import dataclasses
import json
import re
import shlex
from types import SimpleNamespace

import pytest
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_offload.cpu.platforms.cuda import CudaRuntime
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from tests.accounting.fleet import Settings, questions, serve
from tests.harness.connectors import ScriptedConnector, connector, scripted
from tests.harness.engine import Engine
from tests.harness.groups import full, mamba, sliding
from tests.plain.made_up import A, B, record
from vllm_kvevents import analysis
from vllm_kvevents._cache.layout import read_description
from vllm_kvevents._engine.describe import Description
from vllm_kvevents._requests.connectors import doubles_in_8_bits
from vllm_kvevents._sandbox.launch import MODEL_DIR
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, Synced

GIB = 1 << 30
DEEPSEEK_BLOCK_BYTES = 4_497_408
# Each is asked three times, and the GPU's cache of 100 blocks is too small to keep them.
DOCUMENTS = [[number] * 330 for number in range(10, 22)] * 3
NEWER_KEYS = ("tier_block_bytes", "config", "value_bits")


@pytest.fixture
def recorded(tmp_path):
    """Records a server for each dict of options. `edit` makes the description to send."""

    def recording(*servers, groups=None, edit=lambda text, scheduler: text):
        updates = []
        for stream, options in zip((A, B), servers or [{}], strict=False):
            with Engine(groups or [full(16)], **dict(blocks=100, max_len=512) | options) as engine:
                for prompt in DOCUMENTS:
                    engine.run([1 if stream == A else 2, *prompt])
            updates.append(Synced(stream))
            for seq, batch in enumerate(map(decode, engine.payloads)):
                for event in batch.events:
                    if getattr(event, "engine", None):
                        event.engine = edit(event.engine, engine.scheduler)
                updates.append(Batch(stream, seq, batch))
        return record(tmp_path / str(len(list(tmp_path.iterdir()))), updates)

    return recording


def as_released(text, scheduler=None):
    """The description as the released plugin sends it."""

    def without_newer_keys(values):
        return {key: value for key, value in values.items() if key not in NEWER_KEYS}

    return json.dumps(json.loads(text, object_hook=without_newer_keys))


def how_to_add_tier(path):
    (how,) = (each.how for each in analysis.check(path).actions if "CPU tier" in each.what)
    return how


def flag_in(how):
    return shlex.split(
        re.search(r"Start vLLM with (--\S+ \S+?)(\.| in place of today's\.) ", how)[1]
    )


@pytest.fixture
def settings_of(monkeypatch):
    """Gives all that vLLM makes of some flags, by dotted names."""
    # vLLM's parser wants a device type, and a machine with no GPU has none.
    monkeypatch.setattr(current_platform, "device_type", current_platform.device_type or "cpu")
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())

    def settings(*flags):
        given = parser.parse_args(["--model", str(MODEL_DIR), "--skip-tokenizer-init", *flags])
        config = EngineArgs.from_cli_args(given).create_engine_config()
        parts = ("cache_config", "scheduler_config", "kv_transfer_config")
        values = {
            f"{part}.{field.name}": getattr(getattr(config, part), field.name)
            for part in parts
            if getattr(config, part) is not None
            for field in dataclasses.fields(getattr(config, part))
        }
        if "engine_id" not in " ".join(flags):
            values.pop("kv_transfer_config.engine_id", None)  # vLLM draws one
        return values

    return settings


def changed(before, after):
    return {name for name in before | after if before.get(name) != after.get(name)}


def as_flag(config):
    return ["--kv-transfer-config", json.dumps(config)]


@pytest.fixture(scope="module")
def registered():
    """The config of a connector that vLLM knows by its name, as it knows NIXL."""
    name = ScriptedConnector.__name__
    KVConnectorFactory.register_connector("Registered", ScriptedConnector.__module__, name)
    own = dict(kv_role="kv_producer", kv_port=15000, kv_load_failure_policy="recompute")
    yield dict(own, kv_connector="Registered", kv_connector_extra_config={"divergent": False})
    del KVConnectorFactory._registry["Registered"]


def test_a_server_with_no_connector_gets_the_size_flag(recorded, settings_of):
    how = how_to_add_tier(recorded())
    assert flag_in(how) == ["--kv-offloading-size", "1"]
    assert "for each data-parallel rank" in how
    assert "/dev/shm" in how
    before, after = settings_of(), settings_of(*flag_in(how))
    assert after["kv_transfer_config.kv_connector"] == "OffloadingConnector"
    others = {name for name in changed(before, after) if not name.startswith("kv_transfer")}
    assert others == {"cache_config.kv_offloading_size"}


def test_a_tier_is_added_beside_a_connector(recorded, settings_of, registered):
    flag = flag_in(how_to_add_tier(recorded(dict(connector=registered))))
    before, after = settings_of(*as_flag(registered)), settings_of(*as_flag(registered), *flag)
    extra = "kv_transfer_config.kv_connector_extra_config"
    assert changed(before, after) == {"kv_transfer_config.kv_connector", extra}
    assert after["kv_transfer_config.kv_connector"] == "MultiConnector"
    kept, tier = after[extra]["connectors"]
    assert settings_of(*as_flag(kept)) == before
    assert tier["kv_connector_extra_config"] == {"cpu_bytes_to_use": GIB}
    with Engine([full(16)], connector=json.loads(flag[1])) as engine:
        names = [type(each).__name__ for each in engine.scheduler.connector.sub_connectors]
    assert names == ["ScriptedConnector", "OffloadingConnector"]


@pytest.mark.parametrize(
    "unsent",
    [
        {"kv_connector_extra_config": {"password": "s3cret"}},
        {"kv_connector_extra_config": {"backends": ["s3cret"]}},
        {
            "kv_connector_module_path": ScriptedConnector.__module__,
            "kv_connector": "ScriptedConnector",
        },
        {"engine_id": "s3cret"},
    ],
    ids=["text", "list", "module", "engine id"],
)
def test_no_flag_is_given_that_would_lose_a_setting(recorded, registered, unsent):
    how = how_to_add_tier(recorded(dict(connector=registered | unsent)))
    assert "To keep ScriptedConnector, use a MultiConnector" in how
    assert "--" not in how
    assert "s3cret" not in how


def test_no_flag_is_given_unless_it_suits_every_server(recorded, registered):
    def without_connectors(text, scheduler):
        engine = json.loads(text)
        del engine["settings"]["connectors"]
        return json.dumps(engine)

    for path in (
        recorded(dict(connector=registered), {}),
        recorded(dict(connector=registered), edit=as_released),
        recorded(edit=without_connectors),
        recorded(edit=lambda text, scheduler: None),
    ):
        how = how_to_add_tier(path)
        assert "MultiConnector" in how
        assert "--" not in how


def test_a_tried_flag_that_replaces_a_connector_is_named(recorded):
    plan = analysis.plan(recorded(dict(connector=scripted())), try_flags="--kv-offloading-size 1")
    assert any("replace the servers' ScriptedConnector" in each for each in plan.warnings)


def test_a_tiers_options_change_and_its_other_settings_stay(recorded, settings_of):
    options = dict(cpu_bytes_to_use=1 << 21, store_threshold=3, eviction_policy="arc")
    today = connector("OffloadingConnector", **options) | dict(kv_role="kv_consumer", kv_port=9)

    def tried(config, **edit):
        plan = analysis.plan(recorded(dict(connector=config), **edit))
        return [each.engine_flags for each in plan.scenarios if each.engine_flags]

    before = settings_of(*as_flag(today))
    extra = "kv_transfer_config.kv_connector_extra_config"
    differences = []
    for flags in tried(today):
        after = settings_of("--kv-transfer-config", flags["kv-transfer-config"])
        assert changed(before, after) == {extra}
        differences.append(changed(before[extra], after[extra]))
    assert differences == [{"store_threshold"}, {"store_threshold", "offload_prompt_only"}]
    assert tried(today | {"engine_id": "pod-1"}) == []
    assert tried(today, edit=as_released) == []


@pytest.mark.parametrize(
    "today",
    [
        Settings(1, 260, model="gpt-oss"),
        Settings(1, 50, model="mamba, match unit"),
        Settings(1, 260, seqs=2),
    ],
    ids=lambda today: today.model,
)
def test_a_flag_changes_only_the_setting_that_it_names(tmp_path, settings_of, today):
    calls = questions(0, 40, documents=6, steps_between=4)
    path = serve(calls, today).record(tmp_path / "r")
    tried = [each.engine_flags for each in analysis.plan(path).scenarios if each.engine_flags]
    assert tried
    before = settings_of()
    for flags in tried:
        words = [f"--{name}" + f"={value}" * (value != "true") for name, value in flags.items()]
        names = {name.partition(".")[2] for name in changed(before, settings_of(*words))}
        assert names == {name.replace("-", "_") for name in flags}


@pytest.fixture
def on_eight_gpus(monkeypatch):
    """Gives a scheduler the settings and the sizes of DeepSeek V3 at TP 8 on NVIDIA's GPUs."""
    monkeypatch.setattr(DeviceRuntimeFactory, "get_runtime", lambda platform: CudaRuntime())

    def resized(scheduler, *, use_mla=True, executor="mp", hosts=1):
        config = scheduler.vllm_config
        model = config.model_config = copy.copy(config.model_config)
        model.__class__ = type("Model", (type(model),), {"use_mla": use_mla})
        sizes = dict(tensor_parallel_size=8, world_size=8, nnodes=hosts)
        vars(config.parallel_config).update(sizes, distributed_executor_backend=executor)
        cache = scheduler.kv_cache_config
        stage = dataclasses.replace(cache.pipeline_stages[0], bytes_per_block=DEEPSEEK_BLOCK_BYTES)
        cache.pipeline_stages = (stage,)
        cache.kv_tp_replicas = 8 if use_mla else 1
        return scheduler

    return resized


def layers(*each):
    """A group of full attention. Each argument has the class of a layer's spec, and its fields."""
    size = dict(block_size=16, num_kv_heads=1, head_size=8)
    configs = [FullAttentionManager.layer_config(kind(**size, **own)) for kind, own in each]
    return specs.KVCacheGroup.from_layers({f"own{n}": layer for n, layer in enumerate(configs)})


MLA = (specs.MLAAttentionSpec, dict(dtype=torch.bfloat16))


def real_tier_blocks(scheduler, gibibytes):
    config = copy.copy(scheduler.vllm_config)
    config.cache_config = SimpleNamespace(**vars(config.cache_config))
    config.cache_config.kv_offloading_size = gibibytes
    config._post_init_kv_transfer_config()
    return CPUOffloadingSpec(build_offloading_config(config, scheduler.kv_cache_config)).num_chunks


@pytest.mark.parametrize(
    ("server", "released", "gibibytes"),
    [
        ({}, False, 2),
        (dict(hosts=2), False, 4),
        (dict(executor="ray"), False, 14),
        (dict(use_mla=False), False, 14),
        (dict(use_mla=False), True, 14),
    ],
    ids=["one copy", "two hosts", "ray", "no MLA", "no MLA, released plugin"],
)
def test_a_tier_has_the_size_that_vllm_gives_it(
    recorded, on_eight_gpus, server, released, gibibytes
):
    schedulers = []

    def edit(text, scheduler):
        schedulers.append(on_eight_gpus(scheduler, **server))
        text = Description(scheduler).engine
        return as_released(text) if released else text

    path = recorded(groups=[layers(MLA) if server.get("use_mla", True) else full(16)], edit=edit)
    assert flag_in(how_to_add_tier(path)) == ["--kv-offloading-size", str(gibibytes)]
    blocks = real_tier_blocks(schedulers[0], gibibytes)
    assert real_tier_blocks(schedulers[0], gibibytes - 1) < 400 <= blocks
    tried = analysis.plan(path, try_flags=f"--kv-offloading-size {gibibytes}")
    asked = analysis.plan(path, offload_blocks=f"{gibibytes}GiB")
    assert tried.scenarios[0].offload_blocks == asked.scenarios[0].offload_blocks == blocks


def test_the_released_plugin_does_not_tell_the_size_of_an_mla_models_tier(
    cli, recorded, on_eight_gpus
):
    def edit(text, scheduler):
        return as_released(Description(on_eight_gpus(scheduler)).engine)

    path = recorded(groups=[layers(MLA)], edit=edit)
    how = how_to_add_tier(path)
    assert "400 blocks" in how
    assert "do not say how many GiB" in how
    assert "--" not in how
    assert "how many copies" in cli.error("plan", path, "--try=--kv-offloading-size 2")
    assert "how many copies" in analysis.plan(path, offload_blocks="2GiB").warnings[0]


def attention(dtype):
    return specs.AttentionSpec, dict(dtype=dtype)


@pytest.mark.parametrize(
    ("groups", "doubles"),
    [
        ([layers(attention(torch.bfloat16))], True),
        ([layers(attention(torch.float16)), sliding(16, 64)], True),
        ([layers(MLA)], True),
        ([layers(MLA), mamba(16)], False),
        ([layers(attention(torch.float8_e4m3fn))], False),
        ([layers(attention(torch.bfloat16), attention(torch.uint8))], False),
        ([layers((MLA[0], dict(MLA[1], cache_role=specs.SparseCacheRole.SPARSE)))], False),
    ],
    ids=["16 bits", "window", "MLA", "Kimi Linear", "fp8", "some layers in fp8", "sparse MLA"],
)
def test_8_bits_double_the_blocks_only_of_plain_attention(groups, doubles):
    with Engine(groups) as engine:
        described = read_description(Description(engine.scheduler).engine)
    assert doubles_in_8_bits([described]) == doubles


def test_8_bits_are_offered_only_where_they_are_known_to_double_the_blocks(recorded):
    def is_offered(path):
        actions = analysis.check(path).actions
        return "8 bits" in next(each.how for each in actions if each.what == "Twice the memory")

    roomy = dict(blocks=150)
    assert is_offered(recorded(roomy))
    assert not is_offered(recorded(roomy, groups=[layers(attention(torch.uint8))]))
    assert not is_offered(recorded(roomy, edit=as_released))  # `auto` may stand for fp8
