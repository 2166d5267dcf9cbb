"""Logs of requests. tests/server/test_logs.py holds their tokens and hits against vLLM."""

import gzip
import json

import pytest

from tests import internals
from tests.plain.chats import RULES, TEMPLATES, TOOLS, call, model_with, parts, say
from tests.plain.made_up import HOSTILE
from tests.plain.traces import MOONCAKE, hits, lines
from vllm_kvevents import analysis

ANSWER = "The fuse is behind the left panel, as page seven of the manual shows. " * 3
ASK = [say("system", RULES), say("user", "Where is the fuse?")]
PROMPT = f"<system>\n{RULES.strip()}$\n<user>\nWhere is the fuse?$\n<assistant>\n"  # $ is <|end|>


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with(TEMPLATES["text"], tmp_path_factory.mktemp("model"))


@pytest.fixture
def exact_hits(save, model):
    return lambda rows: hits(save(rows), tokenizer=model, block_size=1)


def answered(message, **usage):
    return {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}


def stamped(minute, **more):
    return {"messages": [say("system", f"It is 10:{minute:02}. {RULES}"), ASK[1]], **more}


def test_a_clock_in_a_log_is_found_by_each_command(cli, save, model, tmp_path):
    path = save([stamped(minute, model=HOSTILE) for minute in range(4)])
    options = ("--tokenizer", model, "--block-size", 8)
    summary = cli.json("report", path, *options, "--html", tmp_path / "page")
    (found,) = summary["diagnosis"]["breaks"]
    assert (found["reason"], found["token"], found["requests"]) == ("edited", 19, 3)
    assert summary["prompts"]["hit_tokens"] == 3 * 16
    assert "Hit rate in an unlimited cache" in (tmp_path / "page").read_text()
    assert "<img" not in (tmp_path / "page").read_text()
    (request,) = cli.json("explain", path, 3, *options)["requests"]
    diff = request["divergence"]["diff"]
    assert diff["before"].endswith("It is 10:0") and diff["this"] == "3"
    assert "manual" not in cli.text("report", path, *options)
    fixed = save([stamped(0)] * 4, "fixed")
    assert "2.3% before, 74.7% after" in cli.text("report", fixed, "--baseline", path, *options)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda body, reply: [{"request": body, "response": reply}],
        lambda body, reply: [{**body, **reply}],
        lambda body, reply: [{**body, "response": ANSWER.strip()}],
        lambda body, reply: [
            {"custom_id": "a", "body": body, "response": {"status_code": 200, "body": reply}}
        ],
        lambda body, reply: [
            {"id": "b1", "custom_id": "a", "response": {"status_code": 200, "body": reply}},
            {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body},
        ],
        lambda body, reply: [{**body, "usage": {"completion_tokens": len(ANSWER)}}],
        lambda body, reply: [{**body, "choices": [{"token_ids": list(ANSWER.encode())}]}],
    ],
    ids=["pair", "merged", "text", "batch", "batch in two rows", "its length", "token ids"],
)
def test_the_next_turn_hits_a_reply_that_the_log_has(exact_hits, wrap):
    reply = say("assistant", ANSWER.strip())
    rows = [*wrap({"messages": ASK}, answered(reply)), {"messages": [*ASK, reply, ASK[1]]}]
    assert exact_hits(rows) == [0, len(PROMPT + ANSWER.strip())]


def test_litellm_keeps_a_requests_options_under_model_parameters(save, tmp_path):
    model = str(model_with(TEMPLATES["parts"], tmp_path / "model"))
    options = {"tools": TOOLS, "reasoning_effort": "low", "n": 2}
    extra = {
        "chat_template_kwargs": {"persona": "pirate"},
        "documents": [{"text": "Page 7"}],
        "add_generation_prompt": False,
        "cache_salt": "plum",
        "session_id": "a",
    }
    logged = {"session_id": "", "messages": ASK, "error_str": None}
    logged["model_parameters"] = {**options, "extra_body": extra}
    failed = {**logged, "error_str": "Connection refused"}

    def read(*rows):
        requests = internals.logged_prompts(save(list(rows)), model)
        return [
            ("".join(map(chr, request.tokens)), request.salt, request.session)
            for request in requests
        ]

    assert read(logged, failed) == read({"messages": ASK, **options, **extra})
    assert all(word in read(logged)[0][0] for word in ("search", "low", "pirate", "Page 7"))


def test_batches_that_use_the_same_ids_keep_their_own_replies(save):
    files = []
    for first in (0, 100):
        body = {"prompt": [*range(first, first + 20)]}
        reply = {"body": {"choices": [{"token_ids": [*range(first + 20, first + 60)]}]}}
        files.append(save([{"custom_id": "a", "body": body}], f"in{first}"))
        files.append(save([{"custom_id": "a", "response": reply}], f"out{first}"))
    later = save([{"prompt": [*range(first, first + 70)]} for first in (0, 100)])
    assert hits([*files, later], block_size=16) == [0, 0, 48, 48]


def test_it_says_when_replies_are_missing(cli, save, model, exact_hits):
    rows = [{"messages": ASK}, {"messages": [*ASK, say("assistant", ANSWER), ASK[1]]}]
    assert exact_hits(rows) == [0, len(PROMPT)]
    assert "no reply in the log" in cli.text("report", save(rows), "--tokenizer", model)


def test_a_reply_is_hit_as_far_as_it_comes_back_as_it_was_generated(exact_hits):
    def hit_on(reply, *later, **usage):
        first = {"request": {"messages": ASK}, "response": answered(reply, **usage)}
        return exact_hits([first, {"messages": [*ASK, *later]}])[1] - len(PROMPT)

    spaced = say("assistant", " " + ANSWER)
    assert hit_on(spaced, spaced, ASK[1]) == 0  # the template trims it
    thought = say("assistant", None, reasoning=ANSWER, tool_calls=[call('{"a":1,"b":2}')])
    generated = f'<think>{ANSWER}</think><call>search {{"a": 1, "b": 2}}</call>'
    result = say("tool", "Page 7")
    assert hit_on(thought, thought, result) == len(generated)
    assert hit_on(thought, thought, result, ASK[1]) == 1  # the template drops the thinking
    anew = {**thought, "tool_calls": [call('{"b":2,"a":1}')]}
    assert hit_on(thought, anew, result) == generated.index('a": 1')
    thoughtless = {**thought, "reasoning": None}
    only_the_call = len(generated.partition("</think>")[2])
    assert hit_on(thoughtless, thoughtless, result) == only_the_call
    with_an_empty_thought = only_the_call + len("<think></think>$")
    assert hit_on(thoughtless, thoughtless, result, completion_tokens=with_an_empty_thought) == 1
    plain = say("assistant", ANSWER)
    assert hit_on(plain, plain, ASK[1], completion_tokens=900) == 0  # its thinking is not shown


def test_a_hit_ends_at_another_image(cli, save, model, exact_hits):
    def shown(*urls):
        images = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        return {"messages": [ASK[0], say("user", [images[0], *parts(ANSWER), images[1]])]}

    rows = [shown(*urls) for urls in ("ab", "ab", "cb", "aa")]
    _, same, first, second = exact_hits(rows)
    assert first == PROMPT.index("Where") + len("[media ")
    assert second == first + len(f"0]\n{ANSWER}\n[media ") < same
    assert "video are left out of 4 of 4" in cli.text("report", save(rows), "--tokenizer", model)


def test_salts_models_and_logprobs_keep_equal_prompts_from_a_hit(save):
    row = {"prompt": [*range(40)], "model": "a"}
    salted = {**row, "extra_body": {"cache_salt": "plum"}}
    others = [salted, salted, {**row, "model": "b"}, {**row, "prompt_logprobs": 0}, row]
    assert hits(save([row, *others]), block_size=16) == [0, 0, 32, 0, 0, 32]
    assert hits(save([row, {"prompt": row["prompt"]}]), block_size=16) == [0, 32]
    summary = analysis.report(save([row, *others]), block_size=16)
    reasons = {each.reason for each in summary.diagnosis.breaks}
    assert reasons == {"salt", "skipped_cache"}


def test_each_prompt_and_sample_of_a_call_is_a_request(save, model):
    path = save([{"request_id": "a", "prompt": [RULES, [1, 2, 3]], "n": 2}])
    found = analysis.requests(path, tokenizer=model)
    assert [each.request_id for each in found] == ["0_a-0", "1_a-0", "0_a-1", "1_a-1"]
    assert [each.hit_tokens for each in found] == [0, len(RULES) // 64 * 64, 0, 0]
    assert len(analysis.explain(path, "a", tokenizer=model).requests) == 4


@pytest.mark.parametrize(
    "when",
    [
        lambda second: {"timestamp": 1_800_000_000 + second},
        lambda second: {"timestamp": 1_800_000_000_000 + 1000 * second},
        lambda second: {"timestamp": f"2027-01-15T09:00:0{second}+01:00"},
        lambda second: {"arrival_time_ns": second * 10**9},
        lambda second: {"response": {"created": second}},
    ],
)
def test_requests_are_served_in_the_order_of_their_times(save, when):
    path = save([{"input_ids": [*range(40)], **when(second)} for second in (5, 2)])
    assert hits(path, block_size=16) == [32, 0]
    assert analysis.plan(path).seconds == pytest.approx(3)


@pytest.mark.parametrize("name", ["prompt_token_ids", "input_tok_ids", "input_tokens", "prompt"])
def test_rows_of_token_ids_need_no_tokenizer(save, name):
    for reply in ({"output_token_ids": [*range(40, 90)]}, {"output_toks": 50}):
        path = save([{name: [*range(40)], **reply}, {name: [*range(200)]}])
        assert hits(path) == [0, 64]
        assert hits(path, block_size=16) == [0, 80]


def test_sessions_and_tags_are_taken_from_where_vllm_takes_them(save):
    row = {"prompt": [1], "vllm_xargs": {"kvevents_tag": "bot", "session_id": "c"}}
    path = save([{**row, "session_id": "a"}, {**row, "headers": {"X-Session-ID": "b"}}, row])
    assert [group.key for group in analysis.report(path, by="session").groups] == ["a", "b", "c"]
    assert [group.key for group in analysis.report(path, by="tag").groups] == ["bot"]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": "my secret"}, "field messages"),
        ({"messages": []}, "the chat template refuses it"),
        ({"messages": [{"content": "my secret"}]}, "no `role`"),
        ({"messages": [say("user", [{"type": "file"}])]}, "neither text nor media"),
        ({"messages": ASK, "tools": [{"name": "search"}]}, "no `function`"),
        ({"messages": ASK, "system": [["my secret"]]}, "field system[0]"),
        ({"messages": [say("user", [{"type": "document"}])], "system": "a"}, "does not take"),
        ({"input": [{"type": "my secret"}]}, "an input item is no message"),
        ({"input": "my secret", "previous_response_id": "a"}, "the log lacks the reply"),
        ({"messages": ASK, "chat_template": "{{ 1 }}"}, "its own chat template"),
        ({"messages": ASK, "response": {"status_code": 400}}, "its reply is an error"),
        ({"model": "m", "input": "my secret", "encoding_format": "float"}, "no `messages`"),
        ({"prompt": [1, -1]}, "field prompt"),
        ({"prompt": ""}, "is empty"),
        ({"prompt": "a", "n": 10**9}, "over 16,384 replies"),
        ({"prompt": "a", "response": "b", "output_tokens": 10**12}, "over 16,777,216 tokens"),
    ],
)
def test_a_row_that_cannot_be_rendered_is_named_and_left_out(cli, save, model, row, words):
    path = save([stamped(0), row, stamped(0)])
    summary = cli.json("report", path, "--tokenizer", model)
    (flaw,) = summary["incomplete"]
    assert "line 2 is left out: " in flaw and words in flaw and "secret" not in flaw
    assert summary["prompts"]["requests"] == 2
    assert flaw in analysis.plan(path, tokenizer=model).warnings


def test_it_notices_a_server_that_renders_otherwise(save, model):
    def flaws(length):
        row = {"messages": ASK, "usage": {"prompt_tokens": length}}
        return analysis.report(save([row]), tokenizer=model).incomplete

    assert flaws(len(PROMPT)) == []
    assert "other prompt lengths for 1 of 1" in flaws(len(PROMPT) + 1)[0]


def test_rows_are_counted_by_what_became_of_them(save):
    rows = [
        {"prompt": [1, 2, 3]},
        {"prompt": [-1], "prompt_tokens": 1},
        {"prompt": [1, 2, 3], "prompt_tokens": 3},
        {"prompt": [[1, 2], [3]], "n": 2, "prompt_tokens": 3},
        {"prompt": [1, 2, 3], "n": 2, "prompt_tokens": 9},
    ]
    assert internals.row_counts(save(rows), "log") == (5, 1, 3, 1)
    assert internals.row_counts(save(MOONCAKE), "trace") == (len(MOONCAKE), 0, 0, 0)


def test_a_reported_rate_is_over_the_reported_lengths(save, model):
    rows = [
        {"prompt": "short", "prompt_tokens": 1000, "cached_tokens": 800},
        {"prompt": [*range(40)], "cached_tokens": 32},
        {"prompt": "of no reported length", "cached_tokens": 800},
        {"prompt": "shorter than its hit", "prompt_tokens": 20, "cached_tokens": 800},
    ]
    measured = analysis.report(save(rows), tokenizer=model).measured
    assert (measured.requests, measured.tokens, measured.hit_tokens) == (2, 1040, 832)


@pytest.mark.parametrize(
    "write",
    [
        lambda rows: lines(rows).replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda rows: "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in rows).encode(
            "utf-16"
        ),
        lambda rows: gzip.compress(json.dumps(rows, indent=2, ensure_ascii=False).encode()),
    ],
)
def test_untidy_logs_read_like_clean_ones(exact_hits, write):
    text = "Grüß\u2028dich\x85\r\n👋 " * 9
    assert exact_hits(write([{"prompt": text}, {"prompt": text + "?"}])) == [0, len(text.encode())]


def test_what_stops_a_log_is_named(cli, save, model, tmp_path, monkeypatch):
    path = save([stamped(0)])
    assert "Give --tokenizer" in cli.error("report", path)
    assert "no such folder" in cli.error("report", path, "--tokenizer", tmp_path / "nowhere")
    bare = model_with(None, tmp_path / "bare")
    assert "has no chat template" in cli.error("report", path, "--tokenizer", bare)
    trace = save(MOONCAKE, "trace")
    assert "Give one kind" in cli.error("report", path, trace)
    assert "--tokenizer needs" in cli.error("report", trace, "--tokenizer", model)
    replies = save([{"custom_id": "a", "response": {"status_code": 200}}], "replies")
    assert "Batch API's input file" in cli.error("report", replies)
    assert "line 1 is left out" in cli.error("report", save([{"prompt": [-1]}], "bad"))
    internals.set_limit(monkeypatch, "tokens of a logged prompt", 100)
    assert "has over 100 tokens" in cli.error("report", path, "--tokenizer", model)
