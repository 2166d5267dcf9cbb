"""A real `vllm serve` from the copy with the series, with the plugin off."""

import sys

from tests.harness.series import PROJECT, environment
from tests.server.helpers import Process, complete, flags, listen, serve, tokens
from vllm_kvevents._sandbox.server import OFFLOAD_CONNECTOR


def test_the_example_subscriber_prints_every_origin(vllm_with_series):
    words = flags(
        report_origin=True,
        report_reuse="all",
        replay_endpoint="tcp://*:0",
        connector=OFFLOAD_CONNECTOR,
        blocks=33,
    )
    example = [sys.executable, PROJECT / "examples/kv_events_subscriber.py"]
    with (
        serve(words, env=environment(vllm_with_series, plugins=False)) as server,
        Process([*example, server.url]) as subscriber,
    ):
        subscriber.expect("Synced")
        with listen(server) as stores:
            for prompt in (range(100), range(150), range(1000, 1500), range(200)):
                complete(server, prompt)
            assert tokens(stores(), "REUSED") == server.counter("vllm:prefix_cache_hits") == 96
        for origin in ("NEW 6 blocks", "REUSED 6 blocks", "PROMOTED 9 blocks"):
            line = subscriber.expect(origin)
        assert "'REUSED': 96, 'PROMOTED': 144" in line
        assert "kvevents is active" not in server.log()
