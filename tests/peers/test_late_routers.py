"""Each router joins a relay whose engine has long had its blocks, under each mix of its flags.

vllm-router has the same test in its own file, since it needs servers to route to.
"""

import asyncio
import itertools
from collections import Counter

import pytest

from tests.harness.engine import Engine
from tests.harness.groups import full
from tests.peers.dynamo import BLOCK_SIZE, Dynamo
from tests.peers.llm_d import LlmD
from tests.peers.smg import Gateway
from tests.server.helpers import eventually, relay
from tests.sockets.network import loopback

PROMPTS = [range(first, first + 4 * BLOCK_SIZE + 1) for first in range(0, 1000, 100)]


@pytest.fixture
def engine(use, tmp_path):
    endpoints = {"endpoint": f"ipc://{tmp_path}/engine", "replay_endpoint": loopback()}
    engine = use(Engine([full(BLOCK_SIZE)], listen=False, publisher=endpoints))
    for prompt in PROMPTS:
        engine.run(prompt)
    return engine


def relays(use, engine, *choices):
    """Yields (live endpoint, replay endpoint or None) of a relay for each mix of the choices."""
    config = engine.scheduler.kv_events_config
    started = []
    for mix in itertools.product(*choices):
        output = loopback()
        values = {flag: value or loopback() for flag, value in filter(None, mix)}
        words = itertools.chain(["--replay", config.replay_endpoint], *values.items())
        process = use(relay(config.endpoint, output, *words))
        started.append((process, output, values.get("--serve-replay")))
    for process, output, replay in started:
        process.expect("in step")
        yield output, replay


def maybe(flag, value=None):
    return [None, (flag, value)]


def resident(engine):
    return {block_hash for _, _, block_hash in engine.resident()}


def test_dynamo(use, engine, capfd):
    for endpoints in relays(use, engine, maybe("--router", "dynamo"), maybe("--serve-replay")):
        router = use(Dynamo(*endpoints))
        eventually(lambda: list(map(router.overlap, PROMPTS)), [4] * 10)  # noqa: B023
    assert "ERROR" not in "".join(capfd.readouterr())


def test_llm_d(use, engine):
    needed = [("--router", "llm-d")], [("--serve-replay", None)]
    for endpoints in relays(use, engine, *needed, maybe("--serve-snapshots")):
        router = use(LlmD(*endpoints))
        eventually(router.read, resident(engine))
        assert router.failed_replays == 0


def test_smg(use, engine):
    async def join(output):
        gateway = Gateway()
        call = asyncio.create_task(gateway.follow(output))
        async with asyncio.timeout(30):
            while gateway.copies != Counter(resident(engine)):
                await asyncio.sleep(0.05)
        call.cancel()
        return len(gateway.copies)

    mixes = [("--router", "smg")], maybe("--serve-replay"), maybe("--serve-snapshots")
    assert [asyncio.run(join(output)) for output, _ in relays(use, engine, *mixes)] == [40] * 4
