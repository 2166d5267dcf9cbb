"""Logs of requests, held against the real `vllm serve` that would get them."""

import json
import sys

import pytest
from msgspec.structs import replace

from tests import internals
from tests.plain.chats import REQUESTS, RULES, TEMPLATES, TOOLS, model_with, say
from tests.server.helpers import Process, eventually, flags, serve
from vllm_kvevents import analysis
from vllm_kvevents._sandbox.launch import MODEL_DIR


@pytest.fixture(scope="module")
def server():
    words = [*flags(block_size=32), "--max-model-len", "4096", "--enable-prompt-tokens-details"]
    words += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with serve([*words, "--trust-request-chat-template"]) as started:
        yield started


def save(rows, folder):
    (folder / "log").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "log"


@pytest.mark.parametrize("kind", TEMPLATES)
def test_a_prompt_has_the_tokens_that_the_server_gives_it(server, tmp_path, kind):
    own = {name: {**body, "chat_template": TEMPLATES[kind]} for name, body in REQUESTS.items()}
    options = {"max_tokens": 1, "return_token_ids": True}
    served = {
        name: server.post("/v1/chat/completions", body | options)["prompt_token_ids"]
        for name, body in own.items()
    }
    folder = model_with(TEMPLATES[kind], tmp_path / "model")
    for bodies, tokenizer in ((REQUESTS, str(folder)), (own, server.url)):
        path = save(({**body, "request_id": name} for name, body in bodies.items()), tmp_path)
        prompts = internals.logged_prompts(path, tokenizer)
        assert {prompt.request_id: prompt.tokens for prompt in prompts} == served


def traffic(server):
    """Yields each request with its reply. One session has a clock, and one trims its replies."""

    def send(path, **body):
        body = {"model": "sandbox", "max_tokens": 96, **body}
        return {"request": body, "response": server.post(f"/v1/{path}", body)}

    histories = {name: [] for name in ("healthy", "clock", "trims")}
    for turn in range(4):
        for name, history in histories.items():
            system = (
                f"You are {name}. It is 10:0{turn * (name == 'clock')}. {name.join(RULES.split())}"
            )
            history.append(say("user", f"Question {turn}?"))
            messages = [say("system", system), *history]
            row = send("chat/completions", messages=messages, tools=TOOLS, session_id=name)
            reply = row["response"]["choices"][0]["message"]["content"]
            history.append(say("assistant", reply[3:] if name == "trims" else reply))
            yield row
    for options in ({}, {}, {"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_salt": "b"}):
        yield send("completions", prompt=RULES, **options)
    yield send("completions", prompt=RULES + "no model here. " * 9)
    yield send("completions", prompt=list(RULES.encode()[:64]))
    yield send("completions", prompt="Dropped. " + RULES, truncate_prompt_tokens=len(RULES))


def test_the_same_traffic_as_a_log_has_the_same_hits_and_breaks(server, tmp_path):
    recording = tmp_path / "run.kvev"
    words = [sys.executable, "-m", "vllm_kvevents", "record", server.url, "--tokens"]
    with Process([*words, "-o", recording]) as recorder:
        recorder.expect("in step")
        rows = list(traffic(server))
        eventually(lambda: sum(bool(r.ended_at) for r in analysis.requests(recording)), len(rows))
    cached = [row["response"]["usage"]["prompt_tokens_details"]["cached_tokens"] for row in rows]
    recorded = analysis.report(recording, tokenizer=MODEL_DIR)
    assert len(recorded.diagnosis.breaks) >= 2

    def breaks(summary):
        return [replace(each, request_id="") for each in summary.diagnosis.breaks]

    log = save(rows, tmp_path)
    for options in ({"tokenizer": server.url}, {"tokenizer": MODEL_DIR, "block_size": 32}):
        assert [request.hit_tokens for request in analysis.requests(log, **options)] == cached
        summary = analysis.report(log, **options)
        assert (breaks(summary), summary.incomplete) == (breaks(recorded), [])
        assert analysis.plan(log, **options).ceiling_hit_tokens == sum(cached)


def test_a_row_that_the_server_refuses_is_named(server, tmp_path):
    log = save([REQUESTS["plain"], {"messages": [{"content": "no role"}]}], tmp_path)
    (flaw,) = analysis.report(log, tokenizer=server.url).incomplete
    assert flaw.endswith("line 2 is left out: the server refuses it with HTTP 400")
