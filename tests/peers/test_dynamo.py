"""Dynamo's indexer behind the relay, and beside it on the engine's own stream."""

import copy
import itertools
import random
import time

import pytest

from tests.harness.connectors import OFFLOAD_CONNECTORS
from tests.harness.engine import Engine
from tests.harness.groups import full, mamba
from tests.peers.dynamo import BLOCK_SIZE, Dynamo
from tests.server.helpers import eventually, relay
from tests.sockets.network import loopback


def prompts(seed):
    """150 prompts that share prefixes. They end on a block, so a repeat makes a second copy."""
    pick = random.Random(seed)
    blocks = [[pick.randrange(1000) for _ in range(BLOCK_SIZE)] for _ in range(12)]
    return [
        [token for block in pick.choices(blocks, k=pick.randint(2, 6)) for token in block]
        for _ in range(150)
    ]


def serve(engine, prompts, repeats=3):
    for index, prompt in enumerate(prompts):
        for again in (prompt, *prompts[max(0, index - 20) : index : 20 // (repeats - 1)]):
            engine.run(again)
    engine.scheduler.kv_event_publisher._event_queue.join()


def wrong(indexer, engine, prompts):
    def overlap(prompt):
        hashes = engine.request(prompt).block_hashes
        cached = (engine.pools[0].get_cached_block(block_hash, [0]) for block_hash in hashes)
        return len(list(itertools.takewhile(bool, cached)))

    assert any(map(overlap, prompts))
    return sum(indexer.overlap(prompt) != overlap(prompt) for prompt in prompts)


@pytest.fixture
def endpoints(tmp_path):
    return {"endpoint": f"ipc://{tmp_path}/engine", "replay_endpoint": loopback()}


def engine(endpoints, **options):
    return Engine([full(BLOCK_SIZE)], blocks=120, listen=False, publisher=endpoints, **options)


@pytest.mark.parametrize("stock", [False, True], ids=["plugin", "stock vLLM"])
def test_overlap_is_the_engines_also_after_it_restarts(use, endpoints, stock):
    source, replay, output = *endpoints.values(), loopback()
    use(relay(source, output, "--replay", replay))
    relayed, direct = use(Dynamo(output)), use(Dynamo(source, replay))
    asked = []
    for seed, count in ((0, 150), (1, 40)):
        with engine(endpoints, stock=stock, settings={"report_reuse": "all"}) as running:
            asked += prompts(seed)[:count]
            serve(running, asked[-count:])
            eventually(lambda: wrong(relayed, running, asked), 0)  # noqa: B023
            time.sleep(0.5)
            mistakes = wrong(direct, running, asked)
            print(f"without the relay, {mistakes} of {len(asked)} prompts are wrong")
            assert mistakes > 0
        time.sleep(0.2)  # ZMQ lets go of the ports in the background


def test_it_reads_the_batches_that_have_unit_hashes(use, endpoints):
    running = use(Engine([full(128), mamba(128)], publisher=endpoints))
    direct = use(Dynamo(*endpoints.values(), block_size=128))
    prompt = range(2 * 128 + 70)
    assert running.run(prompt)[0].admission.unit_hashes
    eventually(lambda: direct.overlap(prompt), 2)


def test_after_the_relay_is_killed_it_recovers_from_a_snapshot(use, endpoints):
    output, asked = loopback(), prompts(2)
    settings = {"report_reuse": "all", "snapshot_endpoint": loopback()}
    running = use(engine({**endpoints, "buffer_steps": 5}, settings=settings))
    words = (endpoints["endpoint"], output, "--snapshot", settings["snapshot_endpoint"])
    relayed, direct = use(Dynamo(output)), use(Dynamo(endpoints["endpoint"]))
    with relay(*words) as first:
        serve(running, asked[:100])
        eventually(lambda: wrong(relayed, running, asked), 0)
        first.kill()
    serve(running, asked[100:])
    assert wrong(relayed, running, asked) > 0
    use(relay(*words)).expect("a snapshot gives its cache")
    eventually(lambda: wrong(relayed, running, asked), 0)
    assert not any(map(direct.overlap, asked)), "it rejects every batch with a publisher id"


def test_offloaded_blocks_outlast_a_clear_and_leave_with_their_connector(use, endpoints):
    def tiers():
        host = relayed.overlap(prompt, "host_pinned_blocks")  # this includes the device's
        return relayed.overlap(prompt), host

    def serve_the_prompt():
        running.run(prompt, outputs=3)
        running.run([1])  # a store is announced a step after it is made

    source, replay, output = *endpoints.values(), loopback()
    offload = copy.deepcopy(OFFLOAD_CONNECTORS["OffloadingConnector"])
    offload["kv_connector_extra_config"]["self_describing_kv_events"] = True
    running = use(engine(endpoints, connector=offload))
    # With a replay socket, the relay also sends its health, which Dynamo has to accept.
    use(
        relay(
            source, output, "--replay", replay, "--router", "dynamo", "--serve-replay", loopback()
        )
    )
    relayed = use(Dynamo(output))
    prompt = range(8 * BLOCK_SIZE + 1)
    for _ in range(2):
        serve_the_prompt()
        eventually(tiers, (8, 8))
        running.scheduler.reset_prefix_cache()
        eventually(tiers, (0, 8))
        running.scheduler.reset_prefix_cache(True, reset_connector=True)
        eventually(tiers, (0, 0))
