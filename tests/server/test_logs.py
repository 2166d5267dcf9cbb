"""Logs of requests, held against the real `vllm serve` that would get them."""

import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

from tests import internals
from tests.plain.chats import (
    AGENT_TEMPLATE,
    REQUESTS,
    RULES,
    TEMPLATES,
    TOOLS,
    model_with,
    parts,
    say,
)
from tests.plain.guides import run_code_of
from tests.server import app
from tests.server.helpers import Process, eventually, flags, serve
from vllm_kvevents import analysis


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with(AGENT_TEMPLATE, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def started_server():
    words = [*flags(block_size=32), "--max-model-len", "4096", "--enable-prompt-tokens-details"]
    words += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    words += ["--chat-template", AGENT_TEMPLATE, "--trust-request-chat-template"]
    words += ["--enable-log-requests", "--enable-log-outputs"]
    variables = {
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
        "VLLM_LOGGING_COLOR": "1",
        "VLLM_LOGGING_LEVEL": "DEBUG",
        "VLLM_SERVER_DEV_MODE": "1",
    }
    with serve(words, env=variables) as started:
        yield started


@pytest.fixture
def server(started_server):
    """The one server, with an empty cache."""
    started_server.post("/reset_prefix_cache", {})
    return started_server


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


def test_the_same_traffic_as_a_log_has_the_same_hits_and_breaks(server, model, tmp_path):
    recording = tmp_path / "run.kvev"
    words = [sys.executable, "-m", "vllm_kvevents", "record", server.url, "--tokens"]
    with Process([*words, "-o", recording]) as recorder:
        recorder.expect("in step")
        rows = list(traffic(server))
        eventually(lambda: sum(bool(r.ended_at) for r in analysis.requests(recording)), len(rows))
    cached = [row["response"]["usage"]["prompt_tokens_details"]["cached_tokens"] for row in rows]
    recorded = analysis.report(recording, tokenizer=model)
    assert len(recorded.diagnosis.breaks) >= 2

    def breaks(summary):
        return [replace(each, request_id="", first_seen=None) for each in summary.diagnosis.breaks]

    log = save(rows, tmp_path)
    for options in ({"tokenizer": server.url}, {"tokenizer": model, "block_size": 32}):
        assert [request.hit_tokens for request in analysis.requests(log, **options)] == cached
        summary = analysis.report(log, **options)
        assert (breaks(summary), summary.incomplete) == (breaks(recorded), [])
        assert analysis.plan(log, **options).ceiling_hit_tokens == sum(cached)


def test_a_row_that_the_server_refuses_is_named(server, tmp_path):
    log = save([REQUESTS["plain"], {"messages": [{"content": "no role"}]}], tmp_path)
    (flaw,) = analysis.report(log, tokenizer=server.url).incomplete
    assert flaw.endswith("line 2 is left out: the server refuses it with HTTP 400")


def lengths_and_hits(log, tokenizer):
    options = {"tokenizer": tokenizer, "block_size": 32}
    assert analysis.report(log, **options).incomplete == []
    return [(row.prompt_tokens, row.hit_tokens) for row in analysis.requests(log, **options)]


@pytest.fixture
def clients_of(server, tmp_path, monkeypatch):
    """Gives the two clients that a page of the manual makes. They write `requests.jsonl`."""
    monkeypatch.chdir(tmp_path)
    for vendor, url in (("OPENAI", f"{server.url}/v1"), ("ANTHROPIC", server.url)):
        monkeypatch.setenv(f"{vendor}_BASE_URL", url)
        monkeypatch.setenv(f"{vendor}_API_KEY", "none")

    def clients(page):
        names = run_code_of(page)
        return names["openai_client"], names["anthropic_client"]

    return clients


def test_the_clients_of_the_guide_log_calls_to_every_api(server, model, clients_of):
    openai_client, anthropic_client = clients_of("logs.md")
    openai_client.models.list()
    anthropic_client.messages.count_tokens(model="sandbox", messages=[say("user", RULES)])
    usages = list(app.talk(openai_client, anthropic_client))
    for tokenizer in (model, server.url):
        assert lengths_and_hits("requests.jsonl", tokenizer) == usages
    reported = [
        row.measured_hit_tokens for row in analysis.requests("requests.jsonl", tokenizer=model)
    ]
    assert reported == [hit for _, hit in usages]


def test_the_clients_of_the_ci_guide_log_their_requests(model, clients_of):
    usages = list(app.talk(*clients_of("ci.md"), stores=False))
    found = lengths_and_hits("requests.jsonl", model)
    assert [length for length, _ in found] == [length for length, _ in usages]
    # With no replies in the log, a second turn hits the blocks of the first turn's prompt.
    assert [hit for _, hit in found[1::2]] == [length // 32 * 32 for length, _ in usages[::2]]


ASK = say("user", "Where is the fuse?")
FUNCTION = {"type": "function", "name": "open", "parameters": {}, "strict": True}
GRAMMAR = {"type": "grammar", "syntax": "regex", "definition": "a+"}
THOUGHT = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
OUTPUT = [{"type": "output_text", "text": text} for text in ("First", "dropped")]
RARER_RESPONSES = [
    dict(input=[say("developer", "Be brief."), say("user", [{"type": "input_text", "text": "A"}])]),
    dict(input="Hi", reasoning={"effort": "none"}),
    dict(
        input="Hi",
        tools=[FUNCTION],
        tool_choice="none",
        chat_template_kwargs={"enable_thinking": False},
    ),
    dict(
        input=[ASK, THOUGHT, say("assistant", OUTPUT, type="message"), say("assistant", "B"), ASK]
    ),
    dict(
        input=[
            ASK,
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
            ASK,
        ]
    ),
    dict(input=[ASK, say("assistant", OUTPUT[:1], type="message", status="incomplete")]),
    dict(
        tools=[
            {"type": "custom", "name": "patch", "description": "Edit", "format": GRAMMAR},
            {"type": "namespace", "name": "files", "description": "Files", "tools": [FUNCTION]},
            {"type": "tool_search", "execution": "client"},
        ],
        input=[
            ASK,
            dict(type="custom_tool_call", call_id="a", name="patch", input="ü"),
            dict(type="function_call", call_id="b", namespace="files", name="open", arguments="{}"),
            dict(type="custom_tool_call_output", call_id="a", output="Done"),
            dict(
                type="function_call_output", call_id="b", output=[dict(type="input_text", text="A")]
            ),
            dict(type="tool_search_call", call_id="c", arguments={"query": "fuse"}),
            dict(type="tool_search_output", call_id="c", tools=[{**FUNCTION, "description": "Ü"}]),
        ],
    ),
]
DEFERRED = {"name": "open", "input_schema": {"properties": {}}, "defer_loading": True}
FOUND = [{"type": "tool_reference", "tool_name": "open"}, *parts("Found")]
RARER_ANTHROPIC = [
    dict(system="Be brief.", messages=[ASK], thinking={"type": "disabled"}),
    dict(messages=[ASK], output_config={"effort": "high"}, thinking={"type": "adaptive"}),
    dict(messages=[ASK, say("assistant", [{"type": "redacted_thinking", "data": "?"}]), ASK]),
    dict(messages=[say("system", parts("A", "B")), say("user", parts("", "C"))]),
    dict(
        tools=[DEFERRED],
        tool_choice={"type": "none"},
        messages=[
            say("assistant", [{"type": "tool_use", "id": "a", "name": "find", "input": {}}]),
            say("user", [{"type": "tool_result", "tool_use_id": "a", "content": FOUND}]),
        ],
    ),
    dict(
        tools=[DEFERRED, {**DEFERRED, "name": "close"}],
        messages=[
            ASK,
            say(
                "system",
                [
                    dict(type="tool_addition", tool=dict(type="tool_reference", name="open")),
                    dict(type="tool_removal", tool=dict(type="tool_reference", name="close")),
                ],
            ),
        ],
    ),
]


def test_rarer_calls_have_the_tokens_that_the_server_logs(server, model, tmp_path):
    start = len(server.log())
    rows = [
        *(
            {"url": "/v1/responses", "body": {**body, "max_output_tokens": 1}}
            for body in RARER_RESPONSES
        ),
        *({"url": "/v1/messages", "body": {**body, "max_tokens": 1}} for body in RARER_ANTHROPIC),
    ]
    for row in rows:
        server.post(row["url"], {"model": "sandbox", **row["body"]})
    (tmp_path / "vllm.log").write_text(server.log()[start:])

    def texts(log, tokenizer):
        prompts = internals.logged_prompts(log, tokenizer)
        return ["".join(map(chr, prompt.tokens)) for prompt in prompts]

    served = texts(tmp_path / "vllm.log", model)
    assert len(served) == len(rows)
    for tokenizer in (model, server.url):
        assert texts(save(rows, tmp_path), tokenizer) == served


def test_the_servers_own_log_is_read_at_either_level(server, model, tmp_path):
    earlier = server.log()
    openai_client, anthropic_client = app.clients(server.url)
    server.post("/tokenize", {"prompt": RULES})
    with pytest.raises(OSError, match="400"):
        server.post("/v1/chat/completions", {"messages": [say("user", RULES * 20)]})
    usages = list(app.talk(openai_client, anthropic_client))
    for salt in "aab":  # as behind a gateway, which gives each call its own id
        body = {"messages": [say("user", RULES)], "cache_salt": salt, "max_tokens": 1}
        usage = server.post("/v1/chat/completions", body, {"X-Request-Id": "mine"})["usage"]
        usages.append((usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]))
    start_up = earlier.partition("Application startup complete")[0]
    lines = f"{start_up}\n{server.log()[len(earlier) :]}".splitlines(keepends=True)
    log = tmp_path / "vllm.log"
    log.write_text("".join(lines))
    assert lengths_and_hits(log, model) == usages
    assert [row.prompt_tokens for row in analysis.requests(log)] == [length for length, _ in usages]
    log.write_text("".join(line for line in lines if " details: " not in line))
    assert lengths_and_hits(log, model) == usages


@pytest.mark.parametrize(
    ("kind", "files", "calls"), [("litellm", ["litellm"], 9), ("spans", ["console", "otlp"], 8)]
)
def test_what_other_libraries_log_has_the_servers_usage(
    server, model, tmp_path, kind, files, calls
):
    subprocess.run([sys.executable, "-m", app.__name__, kind, server.url, tmp_path], check=True)
    for name in files:
        # A prompt of another length than its usage gives would make the report incomplete.
        hits = [hit for _, hit in lengths_and_hits(tmp_path / name, model)]
        requests = analysis.requests(tmp_path / name, tokenizer=model)
        assert hits == [request.measured_hit_tokens for request in requests]
        assert len(hits) == calls and min(hits[1::2]) > len(RULES)
