"""vllm-router in front of two sandbox servers, with and without relays."""

import contextlib
import itertools
import re
import sys
import time
import urllib.request
from functools import partial
from pathlib import Path

import pytest
import zmq
from msgspec import msgpack
from vllm.distributed.kv_events import BlockRemoved, BlockStored
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from tests.harness.engine import Engine
from tests.harness.groups import chunked, full, mamba, mla, sliding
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

    def known_tokens(self, prompt):
        """How many of the prompt's first tokens the router believes to be cached."""
        complete(self, prompt)
        line = re.sub(r"\x1b\[\d+m", "", self.expect("KV prefix decision"))  # without colours
        return int(re.search(r"credited_prefix_tokens=(\d+)", line)[1])

    def knows(self, prompt, num_tokens):
        return self.known_tokens(prompt) >= num_tokens

    def rejections(self):
        return [line for line in self.lines if re.search("kv_index.*(decode|reject)", line)]


def fill(servers, first_token):
    """Put 16 prompts on known servers."""
    prompts = [range(first, first + 200) for first in range(first_token, first_token + 8000, 500)]
    for prompt, holder in zip(prompts, (0, 0, 0, 1, 1, 1, 1, 0) * 2, strict=True):
        complete(servers[holder], prompt)
    return prompts


def hits_when_routed(router, servers, prompts):
    """Ask the router for each prompt. How many hit?"""
    time.sleep(2)  # for the events
    hits = lambda: sum(server.counter("vllm:prefix_cache_hits") for server in servers)  # noqa: E731
    before = hits()
    for prompt in prompts:
        complete(router, prompt)
    return (hits() - before) // 192


def test_without_the_relay_it_rejects_the_batches(servers):
    with Router({server.url: endpoint(server) for server in servers}) as router:
        time.sleep(2)  # for the router's subscriptions
        assert hits_when_routed(router, servers, fill(servers, 0)) < 16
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
                prompts = fill(servers, first_token)
                assert hits_when_routed(router, servers, prompts) == 16, "".join(router.lines)
    assert router.rejections() == []


@pytest.mark.parametrize("serves_replay", ["", "unused", "used"])
@pytest.mark.parametrize("is_named", [False, True])
def test_joining_late_it_knows_every_prompt(use, servers, is_named, serves_replay):
    prompts = fill(servers, 100_000 + 10_000 * len(serves_replay) + 80_000 * is_named)
    outputs = {server.url: loopback() for server in servers}
    replays = {server.url: loopback() for server in servers}
    relays = []
    for url in outputs:
        words = ["--router", "vllm-router"] * is_named
        words += ["--serve-replay", replays[url]] * bool(serves_replay)
        relays.append(use(relay(url, outputs[url], *words)))
    for process in relays:
        process.expect("in step")
    words = [f"--kv-event-replay-source={url}={replay}" for url, replay in replays.items()]
    with Router(outputs, *(words if serves_replay == "used" else ())) as router:
        assert hits_when_routed(router, servers, prompts) == 16, "".join(router.lines)
    assert router.rejections() == []


def test_it_accepts_all_that_the_relay_sends_it(use, servers, tmp_path):
    """Of stock vLLM's keys, the router refuses only `lookahead_token_ids`."""
    engine = use(Publisher(f"ipc://{tmp_path}/live"))
    store = BlockStored([1], None, [7] * 16, 16, None, "GPU", None, [None], 0, "full_attention")
    store.locality = "LOCAL"
    store.session_id = "chat"
    store.lookahead_token_ids = [[8]]
    owned = BlockStored([2], None, [], 0, None, "CPU", None, ownership="kvcr")
    salted = BlockStored([3], None, [7] * 16, 16, None, "GPU", None, [("salt",)])
    window = BlockStored(
        [1], None, [7] * 16, 16, None, "GPU", None, [None], 1, "sliding_window", 64
    )
    engine.publish(store, owned, salted, window, BlockRemoved([1], "GPU", 1))
    rejected = []
    for words in ((), ("--router", "vllm-router")):
        output = loopback()
        with (
            relay(engine.live, output, "--replay", engine.replay, *words) as process,
            Router({servers[0].url: output}) as router,
        ):
            process.expect("in step")
            time.sleep(2)  # for the announcement
        rejected.append("".join(router.rejections()))
    as_it_came, for_this_router = rejected
    assert "lookahead_token_ids" in as_it_came
    assert for_this_router == ""


# The groups, the engine's other options, and the prompts' length. The labelled stream has only the
# tokens of stored blocks, so each layout without full attention has to store its prompts' starts.
LAYOUTS = {
    "full": ([full(16)], {}, 100),
    "MLA": ([mla(16)], {}, 100),
    "window": ([sliding(16, 128)], {}, 100),
    "window that keeps all": ([sliding(16, 32)], {"retention": None}, 100),
    "chunked": ([chunked(16, 128)], {}, 100),
    "Mamba": ([mamba(16)], {}, 20),
    "full, window": ([full(16), sliding(16, 32)], {}, 100),
    "two windows, full": ([sliding(16, 32), sliding(16, 48), full(16)], {}, 100),
    "chunked, full": ([chunked(16, 64), full(16)], {}, 100),
    "Mamba, MLA": ([mamba(16), mla(16)], {}, 100),
    "full, Mamba, partial blocks": ([full(16), mamba(16)], {"hash_size": 4}, 100),
}
IMAGE = MultiModalFeatureSpec(None, "image", "cat", PlaceholderRange(17, 3))
REQUESTS = [
    {},
    {"cache_salt": "pepper"},
    {"mm_features": [IMAGE]},
    {"lora_request": LoRARequest("poet", 3, "poet")},
]
_first_tokens = itertools.count(0, 200)


class StockRouter(Router):
    """A router that is sent the payloads of stock engines, byte for byte."""

    def __init__(self, url):
        self._socket = zmq.Context.instance().socket(zmq.XPUB)
        self._socket.rcvtimeo, self._socket.linger = 60_000, 0
        self._socket.bind(source := loopback())
        self._numbers = itertools.count()
        super().__init__({url: source})
        self._socket.recv()  # the subscription

    def take(self, payloads):
        """Send the payloads, and wait until the router has read them all."""
        for payload in [*payloads, msgpack.encode([0.0, [], 0])]:
            seq = next(self._numbers)
            self._socket.send_multipart([b"", seq.to_bytes(8), payload])
        self.expect(f"m{seq}\n")  # the end of its line "live sequence advanced"

    def __exit__(self, *exc_info):
        self._socket.close()
        super().__exit__(*exc_info)


@pytest.fixture(scope="module")
def two_routers(servers):
    """The worker only answers the routers' requests. The events come from other engines."""
    output = loopback()
    with StockRouter(servers[0].url) as stock, Router({servers[0].url: output}) as relayed:
        yield stock, relayed, output


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_knows_every_prompt_that_it_would_know_from_stock_vllm(
    use, two_routers, tmp_path, layout
):
    stock_router, router, output = two_routers
    groups, options, length = LAYOUTS[layout]
    live, replay = f"ipc://{tmp_path}/live", f"ipc://{tmp_path}/replay"
    publisher = {"endpoint": live, "replay_endpoint": replay}
    engine = use(Engine(groups, blocks=256, publisher=publisher, **options))
    stock = use(Engine(groups, blocks=256, stock=True, **options))

    def serve():
        """One prompt of each kind, on both engines."""
        prompts = []
        for keys in REQUESTS:
            first = next(_first_tokens)
            prompts.append(range(first, first + length))
            engine.run(prompts[-1], **keys)
            stock.run(prompts[-1], **keys)
        return prompts

    def compare(prompts):
        stock_router.take(stock.payloads)
        stock.payloads.clear()
        eventually(lambda: router.known_tokens(prompts[0]), length // 16 * 16, seconds=10)
        for prompt in prompts:
            from_stock = stock_router.known_tokens(prompt)
            eventually(partial(router.knows, prompt, from_stock), True, seconds=10)

    announced = serve()
    use(relay(live, output, "--replay", replay, "--router", "vllm-router")).expect("in step")
    compare(announced)
    compare(serve())  # these are forwarded live
    assert router.rejections() == []
