"""vllm-router in front of two sandbox servers, with and without relays."""

import contextlib
import re
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from vllm.distributed.kv_events import BlockRemoved, BlockStored

from tests.server.helpers import Process, complete, endpoint, eventually, flags, relay
from tests.sockets.network import Publisher, loopback
from vllm_kvevents._sandbox.server import SandboxServer, free_port

DECODE_ERROR = "unsupported KV event field"


@pytest.fixture(scope="module")
def servers():
    words = flags(settings={"report_reuse": "all"}, replay_endpoint="tcp://*:0")
    with SandboxServer(words) as first, SandboxServer(words) as second:
        yield first.wait_until_ready(), second.wait_until_ready()


class Router(Process):
    def __init__(self, sources, *words):
        self.url, self._metrics_port = f"http://127.0.0.1:{(port := free_port())}", free_port()
        super().__init__(
            [
                Path(sys.executable).with_name("vllm-router"),
                *("--host", "127.0.0.1", "--port", str(port), "--log-level", "debug"),
                *("--prometheus-host", "127.0.0.1", "--prometheus-port", str(self._metrics_port)),
                *("--policy", "kv_aware", "--kv-event-model", "sandbox", "--worker-urls", *sources),
                *(f"--kv-event-source={url}={source}" for url, source in sources.items()),
                *words,
            ]
        )
        eventually(self._is_up, True, seconds=120)

    def _is_up(self):
        with contextlib.suppress(OSError), urllib.request.urlopen(self.url + "/health", timeout=5):
            return True

    post = SandboxServer.post


def hits_when_routed(router, servers, first_token):
    """Put 16 prompts on known servers, then ask the router for each. How many hit?"""
    prompts = [range(first, first + 200) for first in range(first_token, first_token + 8000, 500)]
    time.sleep(2)  # for the router's subscriptions
    for prompt, holder in zip(prompts, (0, 0, 0, 1, 1, 1, 1, 0) * 2, strict=True):
        complete(servers[holder], prompt)
    time.sleep(2)  # for the events
    hits = lambda: sum(server.counter("vllm:prefix_cache_hits") for server in servers)  # noqa: E731
    before = hits()
    for prompt in prompts:
        complete(router, prompt)
    return (hits() - before) // 192


def test_without_the_relay_it_rejects_the_batches(servers):
    with Router({server.url: endpoint(server) for server in servers}) as router:
        assert hits_when_routed(router, servers, 0) < 16
    assert DECODE_ERROR in "".join(router.lines)


@pytest.mark.parametrize("with_replay", [False, True])
def test_behind_relays_a_repeated_prompt_goes_to_its_server(use, servers, with_replay):
    outputs = {server.url: loopback() for server in servers}
    replays = {server.url: loopback() for server in servers}
    words = [f"--kv-event-replay-source={url}={replay}" for url, replay in replays.items()]
    with Router(outputs, *(words if with_replay else ())) as router:
        for run in (1, 2):  # the second time, the router has outlived the relays
            with contextlib.ExitStack() as stack:
                for url in outputs:
                    flags = ("--router", "vllm-router", "--serve-replay", replays[url])
                    process = relay(url, outputs[url], *flags)
                    stack.enter_context(process).expect("in step")
                first_token = 10_000 * run + 50_000 * with_replay
                assert hits_when_routed(router, servers, first_token) == 16, "".join(router.lines)
    assert DECODE_ERROR not in "".join(router.lines)


def test_it_accepts_every_key_that_the_relay_sends_it(use, servers, tmp_path):
    """Speculative decoding adds `lookahead_token_ids`. Offload tiers and sessions add others."""
    engine = use(Publisher(f"ipc://{tmp_path}/live"))
    store = BlockStored([1], None, [7] * 16, 16, None, "GPU", None, [None], 0, "full_attention")
    store.kv_cache_spec_sliding_window = 64
    store.locality = "LOCAL"
    store.session_id = "chat"
    store.lookahead_token_ids = [[8]]
    owned = BlockStored([2], None, [], 0, None, "CPU", None, ownership="kvcr")
    engine.publish(store, owned, BlockRemoved([2], "CPU", 0, "LOCAL", "kvcr"))
    rejected = {}
    for words in ((), ("--router", "vllm-router")):
        output = loopback()
        with (
            relay(engine.live, output, "--replay", engine.replay, *words) as process,
            Router({servers[0].url: output}) as router,
        ):
            process.expect("in step")
            time.sleep(2)  # for the announcement
        rejected[words[1:]] = set(re.findall(rf"{DECODE_ERROR}\W+(\w+)", "".join(router.lines)))
    assert rejected == {(): {"lookahead_token_ids"}, ("vllm-router",): set()}
