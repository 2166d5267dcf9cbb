"""A prefill server feeds a decode server through vLLM's NixlConnector."""

from tests.server.helpers import complete, flags, listen, tokens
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
    return SandboxServer(flags(connector=connector, block_size=BLOCK_SIZE, blocks=256), env=env)


def test_loaded_tokens_match_the_decode_servers_counter():
    with (
        nixl_server() as prefill,
        nixl_server() as decode,
        listen(prefill.wait_until_ready()) as computed,
        listen(decode.wait_until_ready()) as got,
    ):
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
