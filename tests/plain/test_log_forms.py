"""Each form of log, as people save it. tests/server/test_logs.py proves the forms on a server."""

import gzip
import json

import pytest

from tests import internals
from tests.plain.chats import AGENT_TEMPLATE, RULES, model_with, parts, say
from tests.plain.traces import lines
from vllm_kvevents import analysis

QUESTION = "üüüüüüüü " * 1100  # a container splits a line of this length, also within a character
ASK = [say("system", RULES), say("user", QUESTION)]
PROMPT = f"<system>\n{RULES}$\n<user>\n{QUESTION}$\n<assistant>\n"  # $ is <|end|>
TIME = "2027-01-15T09:00:00.123456789Z"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with(AGENT_TEMPLATE, tmp_path_factory.mktemp("model"))


@pytest.fixture
def prompts(save, model):
    """Gives the prompts in a file, which must have no flaw."""

    def read(content, tokenizer=model):
        path = save(content)
        assert analysis.report(path, tokenizer=tokenizer).incomplete == []
        found = internals.logged_prompts(path, tokenizer)
        return [bytes(36 if id == 256 else id for id in row.tokens).decode() for row in found]

    return read


def logged(message, second=0, pid=7):
    return f"(APIServer pid={pid}) INFO 01-15 09:00:{second:02} [request_logger.py:84] {message}\n"


def body_line(name, body, **where):
    return logged(f"Request {name} JSON body: {json.dumps(body, ensure_ascii=False)}", **where)


def received_line(name, params="SamplingParams(n=1)", **where):
    return logged(f"Received request {name}: params: {params}, lora_request: None.", **where)


def server_log():
    return (
        "Loading safetensors checkpoint shards: 100%, 2/2\n"
        "INFO:     Application startup complete.\n"
        + body_line("a", {"messages": ASK})
        + 'Traceback (most recent call last):\n  File "x.py", line 1\n'
        + received_line("chatcmpl-a")
        + 'INFO:     127.0.0.1:46830 - "POST /v1/chat/completions HTTP/1.1" 200 OK\n'
    )


def span(name="a", parent=None, messages=ASK, **attributes):
    listed = [
        {"role": message["role"], "parts": [{"type": "text", "content": message["content"]}]}
        for message in messages
    ]
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.input.messages": json.dumps(listed),
        **{key.replace("__", "."): value for key, value in attributes.items()},
    }
    return {
        "name": "chat",
        "context": {"span_id": name},
        "parent_id": parent,
        "attributes": attributes,
    }


def litellm(**more):
    return {"call_type": "acompletion", "messages": ASK, "model_parameters": {}, **more}


def printed(row):
    return f"Starting, please wait\n{json.dumps(row, indent=4)}\nDone\n"


OUTPUTS = {
    "vllm": server_log(),
    "spans": printed(span()),
    "litellm": printed(litellm()),
    "responses": lines([{"instructions": RULES, "input": QUESTION}]),
    "anthropic": lines([{"system": parts(RULES), "messages": ASK[1:]}]),
}


def pieces(line):
    data = line.encode()
    return [data[start : start + 16384] for start in range(0, len(data), 16384)]


def as_on_a_node(line):
    *partial, last = pieces(line.removesuffix("\n"))
    tagged = [*(b"P " + piece for piece in partial), b"F " + last]
    return b"".join(f"{TIME} stdout ".encode() + piece + b"\n" for piece in tagged)


def as_dockers_file(line):
    texts = (line[start : start + 9000] for start in range(0, len(line), 9000))
    records = ({"log": text, "stream": "stdout", "time": TIME} for text in texts)
    return "".join(json.dumps(record, separators=",:") + "\n" for record in records).encode()


SAVED_AS = {
    "plain": str.encode,
    "crlf": lambda line: line.replace("\n", "\r\n").encode(),
    "gzip": lambda line: gzip.compress(line.encode()),
    "compose": lambda line: f"\x1b[36mvllm-1  | \x1b[0m{line}".encode(),
    "kubectl": lambda line: f"[pod/vllm-7d9/server] {TIME} {line}".encode(),
    "docker with times": lambda line: b"".join(f"{TIME} ".encode() + part for part in pieces(line)),
    "docker's file": as_dockers_file,
    "node's file": as_on_a_node,
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_every_form_is_read_however_it_was_saved(prompts, way):
    def saved(output):
        return b"".join(map(SAVED_AS[way], output.splitlines(keepends=True)))

    for form, output in OUTPUTS.items():
        assert prompts(saved(output)) == [PROMPT], form
    assert prompts(saved("".join(OUTPUTS.values()))) == [PROMPT] * len(OUTPUTS)


def test_vllms_log_may_have_a_prefix_or_be_json_or_be_filtered(prompts):
    log = server_log().splitlines(keepends=True)
    assert prompts("".join(f"Jan 15 09:00:00 host vllm[7]: {line}" for line in log)) == [PROMPT]
    assert prompts("".join(line for line in log if "JSON body" in line)) == [PROMPT]
    records = [
        {"asctime": "2027-01-15 09:00:00,123", "levelname": "INFO", "message": line.split("] ")[1]}
        for line in log
        if "request_logger" in line
    ]
    assert prompts(log[0] + lines(records) + log[1]) == [PROMPT]


def test_a_log_inside_a_prompt_is_only_text(prompts):
    row = {"prompt": body_line("a", {"prompt": "b"})}
    assert prompts([row]) == prompts(json.dumps(row, indent=2)) == [row["prompt"]]


def test_only_the_bodies_that_an_engine_got_for_generation_count(save, model):
    def body(name, **where):
        return body_line(name, {"prompt": "text", "session_id": name}, **where)

    log = [
        body("too long"),
        'INFO:     127.0.0.1:1 - "POST /v1/completions HTTP/1.1" 400 Bad Request\n',
        body("other process", pid=8),
        body("first"),
        body("second"),
        received_line("cmpl-from-a-header-0"),
        received_line("cmpl-from-another-header-0"),
        body_line("e", {"input": "text", "model": "m"}),
        received_line("embd-e-0", "PoolingParams()"),
        body("rendered only"),
        body("third", second=30),
        received_line("cmpl-from-a-header-0", second=30),
    ]
    found = analysis.requests(save("".join(log)), tokenizer=model)
    assert [request.session for request in found] == ["first", "second", "third"]


def test_each_prompt_of_a_logged_completion_is_a_request(save):
    log = body_line("a", {"prompt": ["x", "y"]})
    for index, tokens in enumerate(([1, 2], [3, 4, 5])):
        details = f"prompt: 'x', prompt_token_ids: {tokens}, prompt_embeds shape: None."
        log += logged(f"Request cmpl-a-{index} details: {details}") + received_line(
            f"cmpl-a-{index}"
        )
    found = analysis.requests(save(log))
    assert [(row.request_id, row.prompt_tokens) for row in found] == [
        ("cmpl-a-0", 2),
        ("cmpl-a-1", 3),
    ]


def answer(name, text):
    message = say("assistant", [{"type": "output_text", "text": text}], type="message")
    return {"id": name, "output": [message]}


def test_a_reply_is_followed_wherever_it_stands_in_the_log(prompts):
    rows = [
        {"request": {"input": "Q3", "previous_response_id": "b", "instructions": "New"}},
        {"request": {"input": "Q2", "previous_response_id": "a"}, "response": answer("b", "A2")},
        {"input": "Q1", "instructions": "Old", **answer("a", "A1")},
    ]
    turns = "<user>\nQ1$\n<assistant>\nA1$\n<user>\nQ2$\n<assistant>\n"
    assert prompts(rows)[1:] == [turns, f"<system>\nNew$\n{turns}A2$\n<user>\nQ3$\n<assistant>\n"]


def test_anthropics_call_depends_on_what_the_template_takes(prompts, tmp_path):
    template = (
        "{{ 'low' if reasoning_effort == 'low' }}{% for message in messages %}"
        "{% if message.role == 'system' and not loop.first %}{{ raise_exception('late') }}"
        "{% endif %}({{ message.content }}){% endfor %}"
    )
    row = {"system": "A", "messages": [say("user", "B"), say("system", "C")]}
    strict = model_with(template, tmp_path / "model")
    assert prompts([row, {**row, "thinking": {"type": "disabled"}}], strict) == [
        "(AC)(B)",
        "low(AC)(B)",
    ]


def test_a_hit_ends_at_another_image_in_every_form(save, model):
    def rows(url):
        uri = {"type": "uri", "modality": "image", "uri": url}
        in_parts = json.dumps([{"role": "user", "parts": [uri]}])
        return [
            {"input": [say("user", [{"type": "input_image", "image_url": url}])]},
            {"messages": [say("user", [{"type": "image", "source": {"type": "url", "url": url}}])]},
            span(gen_ai__input__messages=in_parts),
        ]

    for first, other in zip(rows("a"), rows("b"), strict=True):
        found = analysis.requests(save([first, first, other]), tokenizer=model, block_size=1)
        _, same, changed = (request.hit_tokens for request in found)
        assert changed == len("<user>\n[media ") < same


def test_older_openllmetry_numbers_its_messages(prompts):
    attributes = {
        "llm.request.type": "chat",
        "llm.request.functions.0.name": "search",
        "llm.request.functions.0.parameters": '{"type": "object"}',
        "gen_ai.prompt.10.role": "tool",
        "gen_ai.prompt.10.tool_call_id": "c",
        "gen_ai.prompt.10.content": "[7]",
        "gen_ai.prompt.0.role": "user",
        "gen_ai.prompt.0.content": json.dumps(parts("A", "B")),
        "gen_ai.prompt.2.role": "assistant",
        "gen_ai.prompt.2.tool_calls.0.id": "c",
        "gen_ai.prompt.2.tool_calls.0.name": "search",
        "gen_ai.prompt.2.tool_calls.0.arguments": '{"n":1}',
    }
    function = '{"name": "search", "description": null, "parameters": {"type": "object"}}'
    assert prompts([{"spans": [{"span_id": "a", "attributes": attributes}]}]) == [
        f'<tool>{{"type": "function", "function": {function}}}</tool>\n<user>\nA|B$\n'
        '<assistant>\n<call>c search {"n": 1}</call>$\n<tool>\nc[7]$\n<assistant>\n'
    ]


def test_a_call_counts_once_however_many_spans_it_has(prompts):
    rows = [
        span("client", parent="inner", messages=[]),
        span("inner", parent="outer"),
        span("outer", parent="agent"),
        span("sibling", parent="agent"),
        span("next turn", parent="sibling", messages=ASK[:1]),
        span("agent", gen_ai__operation__name="invoke_agent"),
        {"span_id": "query", "attributes": {"db.system": "sqlite"}},
    ]
    for text in (rows, "".join(json.dumps(row, indent=4) for row in rows)):
        assert prompts(text) == [PROMPT, PROMPT, f"<system>\n{RULES}$\n<assistant>\n"]


def test_calls_that_reached_no_cache_are_skipped(prompts):
    rows = [
        litellm(call_type="aembedding"),
        litellm(cache_hit=True),
        {"url": "/v1/embeddings", "body": {"model": "m", "input": "a"}},
        {"url": "/v1/messages/count_tokens?beta=true", "body": {"messages": ASK}},
        {"standard_logging_object": litellm()},
    ]
    assert prompts(rows) == [PROMPT]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (received_line("chatcmpl-a"), "vLLM logged no prompt"),
        (body_line("a", {"prompt": "my secret"})[:-3] + "\n", "--max-log-len"),
        (logged("Starting"), "holds no requests"),
        ([span(messages=[])], "its span has no messages"),
        ([span(gen_ai__input__messages='[{"role": "my secret')], "cut short"),
        ([litellm(messages=[say("user", "redacted-by-litellm")])], "LiteLLM redacted"),
        ([{"instruction": "Say", "input": "my secret", "output": "it"}], "no calls to an API"),
        ([{"contents": [{"parts": [{"text": "my secret"}]}]}], "is no recording, trace or log"),
        ("INFO:app:my secret\n", "holds no request that can be read"),
    ],
)
def test_a_file_with_no_call_is_told_why_and_what_is_read(cli, save, model, content, words):
    error = cli.error("check", save(content), "--tokenizer", model)
    assert words in error and "secret" not in error
    assert all(
        form in error for form in ("Responses", "Anthropic", "LiteLLM", "GenAI", "vllm serve")
    )
