import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.helpers import Process, complete, flags, listen, serve, tokens
from vllm_kvevents._sandbox.server import OFFLOAD_CONNECTOR

ROOT = Path(__file__).parents[2]
ALL = {"report_reuse": "all"}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "weather", "strict": True, "parameters": SCHEMA}}


def test_a_spawned_engine_reports_its_hits_and_the_example_prints_every_origin():
    words = flags(settings=ALL, connector=OFFLOAD_CONNECTOR, blocks=33, replay_endpoint="tcp://*:0")
    example = [sys.executable, ROOT / "examples/kv_events_subscriber.py"]
    with (
        serve(words, env={"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}) as server,
        Process([*example, server.url]) as subscriber,
    ):
        subscriber.expect("Synced")
        with listen(server) as stores:
            for prompt in (range(100), range(150), range(1000, 1500), range(200)):
                complete(server, prompt, request_id="\x1b[2J")
            assert complete(server, "text works too", 8)["choices"][0]["text"] == "no model"
            assert tokens(stores(), "REUSED") == server.counter("vllm:prefix_cache_hits") == 96
        for origin in ("NEW 6 blocks", "REUSED 6 blocks", "PROMOTED 9 blocks"):
            line = subscriber.expect(origin)
        assert "'REUSED': 96, 'PROMOTED': 144" in line
        assert "\x1b" not in line
        assert server.log().count("kvevents is active") == 1


def test_labelled_events_from_two_tensor_parallel_workers_reach_the_wire_once():
    connector = {
        "kv_connector": "WorkerEventsConnector",
        "kv_connector_module_path": "tests.server.worker_events",
        "kv_role": "kv_both",
    }
    words = [*flags(connector=connector), "-tp", "2"]
    with serve(words, env={"PYTHONPATH": str(ROOT)}) as server, listen(server) as stores:
        complete(server, range(40))
        assert [(event.medium, event.origin) for event in stores()] == [
            ("GPU", "NEW"),
            ("WORKER", "NEW"),
            ("WORKER", "REUSED"),
            ("WORKER", "PROMOTED"),
        ]


@pytest.fixture(scope="module")
def sliding():
    with serve([*flags(settings=ALL), "--max-model-len", "4096"], layout="sliding") as server:
        yield server


@pytest.fixture
def mamba():
    with serve(flags(settings=ALL), layout="mamba") as server:
        yield server


@pytest.mark.parametrize(("layout", "kind"), [("sliding", "sliding_window"), ("mamba", "mamba")])
def test_hybrid_layouts(request, layout, kind):
    server = request.getfixturevalue(layout)
    hits_before = server.counter("vllm:prefix_cache_hits")
    with listen(server) as stores:
        complete(server, range(200), 20)
        complete(server, range(200), 20)
        reused = [event for event in stores() if event.origin == "REUSED"]
    assert {event.kv_cache_spec_kind for event in reused} == {"full_attention", kind}
    full = [event for event in reused if event.kv_cache_spec_kind == "full_attention"]
    assert tokens(full, "REUSED") == server.counter("vllm:prefix_cache_hits") - hits_before == 192


def chat(server, **body):
    body = {"model": "sandbox", "messages": [{"role": "user", "content": "Hello"}], **body}
    reply = server.post("/v1/chat/completions", body)
    return reply["choices"][0], reply["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ({}, ("stop", 60)),
        ({"tools": [TOOL]}, ("stop", 60)),
        ({"max_tokens": 8}, ("length", 8)),
        ({"max_tokens": 100}, ("stop", 100)),
        ({"max_tokens": 3000}, ("stop", 1024)),
        ({"max_tokens": 100, "ignore_eos": True}, ("length", 100)),
    ],
    ids=str,
)
def test_a_chats_reply_ends(sliding, limit, expected):
    choice, length = chat(sliding, **limit)
    assert (choice["finish_reason"], length) == expected
    assert choice["message"]["content"].startswith("no model")


@pytest.mark.parametrize("limit", [None, 100])
def test_an_agents_reply_is_complete_and_has_text(sliding, limit):
    """The OpenAI Agents SDK raises on any other status."""
    tools = [{"type": "function", **TOOL["function"]}]
    body = {"model": "sandbox", "input": "Hello", "tools": tools, "max_output_tokens": limit}
    reply = sliding.post("/v1/responses", body)
    assert reply["status"] == "completed"
    assert reply["output"][0]["content"][0]["text"].startswith("no model here.")


def test_a_reply_follows_a_schema_and_calls_a_tool_if_it_must(sliding):
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    choice, _ = chat(sliding, response_format=form)
    assert json.loads(choice["message"]["content"]) == {"city": "", "days": 0}
    choice, _ = chat(sliding, tools=[TOOL], tool_choice="required")
    (call,) = choice["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"city": "", "days": 0}


def test_the_sandbox_command_passes_flags_on_and_a_misspelt_setting_stops_it():
    words = flags(settings={"report_resue": "all"})
    command = [sys.executable, "-m", "vllm_kvevents", "sandbox", "--layout", "mamba", *words]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "unknown setting 'report_resue'. Valid settings: report_reuse" in result.stderr


def test_the_sandbox_platform_is_invisible_to_other_servers():
    script = "from vllm.platforms import current_platform as p; print(type(p).__name__)"
    assert "Sandbox" not in subprocess.check_output([sys.executable, "-c", script], text=True)
