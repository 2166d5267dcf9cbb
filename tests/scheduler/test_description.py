"""The sizes and the connector that an engine states, on every supported release."""

import json
import mmap

from tests.harness.connectors import connector
from tests.harness.groups import full, mamba
from vllm_kvevents._engine.describe import Description


def test_an_engine_with_no_tier_states_what_a_block_would_take_in_one(start):
    engine = start([full(4), mamba(4)])
    described = json.loads(Description(engine.scheduler).engine)
    assert described["tier_block_bytes"] == mmap.PAGESIZE
    assert [each.get("value_bits", 0) for each in described["managers"]] == [32, 0]
    assert engine.scheduler.vllm_config.kv_transfer_config is None


def test_a_connectors_config_is_stated_whole_or_not_at_all(start):
    def stated(config):
        described = json.loads(Description(start([full(4)], connector=config).scheduler).engine)
        return described["settings"]["connectors"][0].get("config")

    config = connector("OffloadingConnector", cpu_bytes_to_use=1 << 20, eviction_policy="arc")
    del config["kv_connector_module_path"]
    assert stated(config) == config
    assert stated(config | {"engine_id": "pod-1"}) is None
