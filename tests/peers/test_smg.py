"""smg-grpc-servicer turns a stream into gRPC messages for a gateway that counts copies."""

import asyncio
from collections import Counter

from tests.harness.engine import Engine
from tests.harness.groups import full
from tests.peers.smg import Gateway
from tests.server.helpers import relay
from tests.sockets.network import loopback


async def serve(engine, relayed, direct, output):
    source = engine.scheduler.kv_events_config.endpoint
    calls = [
        asyncio.create_task(relayed.follow(output)),
        asyncio.create_task(direct.follow(source)),
    ]
    await asyncio.sleep(0.3)
    for first in (0, 0, 0, 100, 200, 300, 300):
        engine.run(range(first, first + 17))
    resident = {block_hash for _, _, block_hash in engine.resident()}
    async with asyncio.timeout(30):
        while set(relayed.copies) != resident or not resident <= set(direct.copies):
            await asyncio.sleep(0.05)
    for call in calls:
        call.cancel()
    return resident


def test_only_behind_the_relay_does_it_see_a_reused_block_leave(use, tmp_path):
    source, output = f"ipc://{tmp_path}/engine", loopback()
    settings = {"report_reuse": "all", "snapshot_endpoint": loopback()}
    options = dict(listen=False, publisher={"endpoint": source}, settings=settings)
    engine = use(Engine([full(4)], blocks=10, max_len=32, **options))
    words = ("--snapshot", settings["snapshot_endpoint"], "--router", "smg")
    use(relay(source, output, *words, "--serve-replay", loopback())).expect("in step")
    relayed, direct = Gateway(), Gateway()
    resident = asyncio.run(serve(engine, relayed, direct, output))
    assert relayed.copies == Counter(resident)
    assert set(direct.copies) > resident
