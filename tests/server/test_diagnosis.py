"""Why chats miss, through a real server's tokenizer and chat template."""

import signal
import time

import pytest

from tests.plain.made_up import COMMAND
from tests.server.helpers import Process, complete, flags, serve

RULES = "Answer briefly, and say so when you do not know. Never make a source up. " * 2
TOOLS = [
    {"type": "function", "function": {"name": name, "description": description}}
    for name, description in (
        ("weather", "Gives the forecast for a city, by the hour, for up to three days."),
        ("stocks", "Looks up the latest price of a share on any large exchange."),
        ("search", "Finds pages in the company's wiki that mention all of some words."),
    )
]


def chat(server, name, system, **fields):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Hello?"}]
    body = {"model": "sandbox", "messages": messages, "max_tokens": 1, "request_id": name}
    server.post("/v1/chat/completions", {**body, **fields})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("diagnosis") / "run.kvev"
    words = [*flags(replay_endpoint="tcp://*:0"), "--max-model-len", "1024"]
    with serve(words) as server:
        with Process([*COMMAND, "record", server.url, "-o", path, "--tokens"]) as recorder:
            recorder.expect("in step")
            chat(server, "noon", f"It is 12:00. {RULES}")
            chat(server, "later", f"It is 12:07. {RULES}")
            chat(server, "salted", f"It is 12:00. {RULES}", cache_salt="plum")
            chat(server, "tools", "Use the tools.", tools=TOOLS, tool_choice="none")
            chat(server, "shuffled", "Use the tools.", tools=TOOLS[::-1], tool_choice="none")
            complete(server, "Hi")  # it fills no block
            complete(server, range(100, 200))
            complete(server, range(100, 200))
            time.sleep(0.5)
            recorder.send_signal(signal.SIGTERM)
            assert recorder.wait(30) == 0
        yield server, path


@pytest.mark.parametrize(
    ("name", "reason", "like"),
    [("later", "edited", "noon"), ("salted", "salt", "noon"), ("shuffled", "reordered", "tools")],
)
def test_a_timestamp_a_salt_and_shuffled_tools(run, cli, name, reason, like):
    _, path = run
    divergence = cli.json("explain", path, name)["requests"][0]["divergence"]
    assert divergence["reason"] == reason
    assert divergence["request_id"].startswith(f"chatcmpl-{like}-")
    assert "plum" not in cli.text("explain", path, name)


def test_the_server_turns_the_difference_into_text(run, cli):
    server, path = run
    text = cli.text("explain", path, "later", "--tokenizer", server.url)
    assert "At token 18, in `message 1 (system)`, text was replaced" in text
    assert "`system: It is 12:0[0]. Answer briefly" in text
    assert "`system: It is 12:0[7]. Answer briefly" in text


def test_the_hit_rate_is_that_of_the_servers_metrics(run, cli):
    server, path = run
    prompts = cli.json("report", path)["prompts"]
    assert prompts["tokens"] == server.counter("vllm:prefix_cache_queries")
    assert prompts["hit_tokens"] == server.counter("vllm:prefix_cache_hits") > 0
