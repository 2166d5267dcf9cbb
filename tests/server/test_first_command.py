"""The README's first `vllm serve`, which must keep users' prompts on the machine."""

import contextlib
import json
import re
import shlex
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from tests.server.helpers import complete, listen, tokens
from vllm_kvevents._sandbox.server import SandboxServer

README = Path(__file__).parents[2] / "README.md"


def first_command():
    """The command's environment variables, and its flags."""
    text = README.read_text().replace("\\\n", "")
    before, after = re.search(r"^(.*)vllm serve MODEL(.*)$", text, re.MULTILINE).groups()
    variables = dict(word.split("=", 1) for word in shlex.split(before))
    return variables, shlex.split(after)


@pytest.fixture(scope="module")
def servers():
    variables, flags = first_command()
    assert "VLLM_HOST_IP" in variables, "the sandbox's own default would hide that it is missing"
    flags += ["--max-model-len", "512", "--block-size", "16"]
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(SandboxServer(flags, env=variables)) for _ in range(2)]
        yield [server.wait_until_ready() for server in started]


def listening_addresses(server):
    """The TCP addresses on which the server's processes listen, according to the kernel."""
    parent = psutil.Process(server._process.pid)
    return {
        connection.laddr
        for process in (parent, *parent.children(recursive=True))
        for connection in process.net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    }


def test_events_and_replays_are_served_only_on_loopback(servers):
    for server in servers:
        (source,) = json.loads(server.get("/kv_event_sources")).values()
        addresses = listening_addresses(server)
        assert {address.ip for address in addresses} == {"127.0.0.1"}
        for key in ("endpoint", "replay_endpoint"):
            advertised = urlsplit(source[key])
            assert (advertised.hostname, advertised.port) in addresses


def test_two_servers_on_one_host_each_publish_their_own_events(servers):
    first, second = servers
    with listen(first) as first_stores, listen(second) as second_stores:
        complete(first, range(33))
        complete(second, range(65))
        assert tokens(first_stores(), "NEW") == 32
        assert tokens(second_stores(), "NEW") == 64
