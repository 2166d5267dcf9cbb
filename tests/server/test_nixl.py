"""A prefill server feeds a decode server through vLLM's NixlConnector."""

import time

import pytest

from tests.plain.made_up import record
from tests.server.helpers import complete, flags, listen, tokens
from tests.sockets.network import Follower
from vllm_kvevents import Subscriber
from vllm_kvevents._sandbox.server import SandboxServer, free_port

BLOCK_SIZE = 32


def nixl_server():
    connector = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
    env = {
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": "lo",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
    }
    words = flags(
        connector=connector, block_size=BLOCK_SIZE, blocks=256, replay_endpoint="tcp://*:0"
    )
    return SandboxServer(words, env=env)


@pytest.fixture(scope="module")
def servers():
    with nixl_server() as prefill, nixl_server() as decode:
        yield prefill.wait_until_ready(), decode.wait_until_ready()


def test_loaded_tokens_match_the_decode_servers_counter(servers):
    prefill, decode = servers
    with listen(prefill) as computed, listen(decode) as got:
        counted = 0
        for prompt in (range(200), range(1000, 1333)):
            reply = complete(prefill, prompt, kv_transfer_params={"do_remote_decode": True})
            complete(decode, prompt, 40, kv_transfer_params=reply["kv_transfer_params"])
            stores = got()
            before = counted
            counted = decode.counter("vllm:prompt_tokens_by_source", "external_kv_transfer")
            whole_blocks = (counted - before) // BLOCK_SIZE * BLOCK_SIZE
            assert tokens(stores, "PROMOTED") == whole_blocks == tokens(computed(), "NEW") > 0
            loaded, *decoded = stores
            assert loaded.promotion == "LOADED"
            assert loaded.load_seconds > 0
            assert {(event.origin, event.load_seconds) for event in decoded} == {("NEW", None)}


def test_explain_puts_both_legs_of_a_call_on_one_clock(servers, cli, tmp_path):
    prefill, decode = servers
    prompt = range(5000, 5300)
    began = time.time()
    reply = complete(prefill, prompt, request_id="x", kv_transfer_params={"do_remote_decode": True})
    complete(decode, prompt, 21, request_id="x", kv_transfer_params=reply["kv_transfer_params"])
    ended = time.time()
    with Subscriber([prefill.url, decode.url]) as subscriber:
        follower = Follower(subscriber)
        follower.settle(2)
    path = record(tmp_path / "r", follower.updates)
    prompts = cli.json("report", path, "--since", "all")["prompts"]
    loaded = decode.counter("vllm:prompt_tokens_by_source", "external_kv_transfer")
    assert prompts["handed_over_tokens"] == prompts["hit_tokens"] == loaded > 0
    assert "Hit rate: 0.0%" in cli.text("report", path, "--since", "all")
    call = cli.json("explain", path, "x")["time"]
    print(f"{call['total_seconds']:.3f} s of the call's {ended - began:.3f} s: {call}")
    assert [(phase["source"], phase["what"]) for phase in call["phases"]] == [
        *((prefill.url, what) for what in ("queue", "prefill")),
        *((decode.url, what) for what in ("queue", "transfer", "prefill", "decode")),
    ]
    assert began < call["start"] < call["start"] + call["total_seconds"] < ended + 0.05
    parts = sum(phase["seconds"] for phase in call["phases"]) + call["between_seconds"]
    assert parts == pytest.approx(call["total_seconds"], abs=0.001)
