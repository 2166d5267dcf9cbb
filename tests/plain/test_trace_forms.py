"""The public forms of traces, as `explain` and `plan` read them."""

import gzip
import json
import random

import pytest

from tests.plain.traces import MOONCAKE, hits, lines, sizes
from vllm_kvevents import analysis


def weka(scope="local", *more):
    requests = [
        {"t": 0.0, "type": "n", "in": 200, "out": 9, "hash_ids": [1, 2, 3]},
        {"t": 20.0, "type": "s", "in": 300, "out": 9, "hash_ids": [1, 2, 3, 4]},
        *more,
    ]
    return {"id": "trace_1", "block_size": 64, "hash_id_scope": scope, "requests": requests}


def turn(session, length, ids, **when):
    return dict(session_id=session, input_length=length, output_length=600, hash_ids=ids, **when)


def test_a_rows_own_block_size_wins(cli, save):
    rows = [dict(input_length=300, block_size=64, hash_ids=[1, 2, 3, last]) for last in (4, 5)]
    found = cli.json("explain", save(rows), 1, "--block-size", 16)
    assert sizes(found["overlaps"]) == [("0", 3, 192)]
    assert found["read_as"] == ["Mooncake's form in blocks of 64 tokens, as the file says"]


def test_a_tail_with_no_id_still_tells_the_block_size(cli, save):
    rows = [dict(input_length=64 * count + 9, hash_ids=[*range(count)]) for count in (269, 300)]
    assert sizes(cli.json("explain", save(rows), 1)["overlaps"]) == [("0", 269, 17_216)]
    assert "in blocks of 64 tokens" in cli.text("plan", save(rows))


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ([(300, 2)] * 2, "fit blocks of 128 or 256"),
        ([(4800, 100)] * 2, "no power of two fits"),
        ([(100, 1)] * 1000 + [(6400, 100)] * 200, "200 rows do not"),
    ],
)
def test_a_block_size_that_cannot_be_told_is_asked_for(cli, save, shapes, words):
    path = save([dict(input_length=length, hash_ids=[*range(ids)]) for length, ids in shapes])
    for error in (cli.error("explain", path, 1), cli.error("plan", path)):
        assert words in error
        assert "Give --block-size" in error
    assert cli.json("plan", path, "--block-size", 48)["block_size"] == 48


def test_plan_refuses_mixed_block_sizes(cli, save):
    rows = [dict(input_length=256, block_size=size, hash_ids=[1, 2]) for size in (128, 100)]
    assert "mixes blocks of 100 and 128" in cli.error("plan", save(rows))


def test_later_turns_that_list_only_new_tokens_hold_the_turns_before(cli, save):
    rows = [
        turn("a", 1100, [0, 1, 2], timestamp=0),
        turn("a", 600, [3, 4], delay=5000),
        turn("a", 10, [5], delay=5000),
        turn("b", 1100, [0, 1, 2], timestamp=1000),
        turn("b", 600, [3, 4], delay=1),
    ]
    found = cli.json("explain", save(rows), 2)
    assert found["input_length"] == 1100 + 600 + 600 + 600 + 10
    assert sizes(found["overlaps"]) == [("1", 4, 2048), ("0", 2, 1024)]
    assert sizes(cli.json("explain", save(rows), 4)["overlaps"])[0] == ("3", 2, 1024)
    plan = cli.json("plan", save(rows))
    # A turn also hits the blocks that the last reply filled.
    assert (plan["ceiling_hit_tokens"], plan["seconds"]) == ((3 + 5 + 2 + 3) * 512, 10)
    assert plan["read_as"][0].startswith("AIPerf's form")


def test_later_turns_that_list_their_whole_prompt_are_left_alone(cli, save):
    rows = [turn("a", 1024, [0, 1], timestamp=0), turn("a", 1500, [0, 1, 2], delay=5)]
    assert cli.json("explain", save(rows), 1)["input_length"] == 1500


def test_later_turns_that_could_be_either_are_asked_about(cli, save):
    path = save([turn("a", 1024, [0, 1], timestamp=0), turn("a", 100, [2], timestamp=9)])
    assert "--turns new" in cli.error("explain", path, 1)
    assert cli.json("explain", path, 1, "--turns", "new")["input_length"] == 1724
    assert cli.json("explain", path, 1, "--turns", "whole")["input_length"] == 100


@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        lambda value: json.dumps(value, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
        lambda value: gzip.compress(json.dumps(value, indent=1).encode()),
    ],
    ids=["one line", "indented", "gzip"],
)
def test_json_documents(cli, save, write):
    assert sizes(cli.json("explain", save(write(weka())), 1)["overlaps"]) == [("0", 3, 192)]
    as_lines = cli.json("plan", save(MOONCAKE))
    assert cli.json("plan", save(write(MOONCAKE))) == as_lines
    assert "item 7 is left out: field hash_ids" in cli.text("plan", save(write([*MOONCAKE, {}])))


@pytest.mark.parametrize("inner_time", [1.0, 6.0], ids=["from its start", "from the session's"])
def test_wekas_subagents_take_their_place_in_time(cli, save, inner_time):
    inner = {"t": inner_time, "in": 130, "out": 1, "hash_ids": [1, 9]}
    subagent = {"t": 5.0, "type": "subagent", "requests": [inner]}
    found = cli.json("explain", save([weka("local", subagent)]), 1)
    assert (found["timestamp"], sizes(found["overlaps"])) == (6, [("0", 1, 64)])


@pytest.mark.parametrize(("scope", "blocks"), [("local", 3 + 3), ("global", 3 + 3 + 4)])
def test_local_ids_mean_nothing_in_another_session(cli, save, scope, blocks):
    two_files = [save([weka(scope)], name) for name in "ab"]
    for files in (two_files, [save([weka(scope)] * 2)]):
        assert cli.json("plan", *files)["ceiling_hit_tokens"] == blocks * 64
        assert bool(cli.json("explain", *files, 2)["overlaps"]) == (scope == "global")


def test_several_files_are_one_trace_in_the_order_of_time(cli, save):
    parts = save(MOONCAKE[3:], "late"), save(MOONCAKE[:3], "early")
    whole = cli.json("plan", save(MOONCAKE), "--blocks", "6,7,8")
    assert cli.json("plan", *parts, "--blocks", "6,7,8")["scenarios"] == whole["scenarios"]
    apart = cli.json("plan", *parts, "--separate-ids")
    assert apart["ceiling_hit_tokens"] == whole["ceiling_hit_tokens"] - 2 * 512


@pytest.mark.parametrize(
    "content",
    [
        [{"prompt": "my secret"}],
        [{"session_id": 1, "text_input": "my secret", "output_length": 3}],
        json.dumps([{"conversations": [{"from": "human", "value": "my secret"}]}], indent=1),
    ],
)
def test_a_trace_of_prompt_text_is_told_what_is_needed(cli, save, content):
    error = cli.error("plan", save(content))
    assert "holds prompts" in error
    assert "secret" not in error


def test_a_broken_document_is_named(cli, save):
    assert "is not valid" in cli.error("plan", save(json.dumps(MOONCAKE).replace(":", "", 1)))
    assert "item 1 is left out" in cli.error("plan", save(json.dumps(weka(), indent=1)[:-9]))
    broken = weka("local", {"t": 1, "hash_ids": [1]})
    assert "field requests[2].in: it is missing" in cli.error("plan", save([broken]))


def turns(reply_kept=400):
    """Three turns of 40 new tokens and a reply of 400, in blocks of 16."""
    lengths = [40, 80 + reply_kept, 120 + 2 * reply_kept]
    return [
        dict(timestamp=at, input_length=size, output_length=400, hash_ids=[*range(size // 16)])
        for at, size in enumerate(lengths)
    ]


def dynamo(row, **measured):
    replay = dict(
        trace_block_size=16, input_length=row["input_length"], input_sequence_hashes=row["hash_ids"]
    )
    request = dict(request_received_ms=1000 * row["timestamp"], replay=replay, **measured)
    request["output_tokens"] = row["output_length"]
    event = dict(schema="dynamo.request.trace.v1", event_type="request_end", request=request)
    return {"timestamp": 77, "event": {**event, "agent_context": {"session_id": "root"}}}


def as_weka(rows):
    names = dict(timestamp="t", input_length="in", output_length="out", hash_ids="hash_ids")
    requests = [{names[key]: value for key, value in row.items()} for row in rows]
    return [{"block_size": 16, "requests": requests}]


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: [dict(row, chat_id=n, parent_chat_id=n - 1) for n, row in enumerate(rows)],
        lambda rows: [dict(row, session_id="a") for row in rows],
        lambda rows: list(map(dynamo, rows)),
        as_weka,
    ],
    ids=["parent chat", "session", "dynamo", "weka"],
)
def test_a_next_turn_holds_the_last_reply_if_it_has_room_for_it(save, form):
    assert hits(save(form(turns()))) == [0, 432, 864]
    assert sum(hits(save(form(turns())[::-1]))) == 432 + 864
    assert hits(save(form(turns(reply_kept=80)))) == [0, 32, 160]


def test_only_a_turn_that_goes_on_from_a_prompt_holds_its_reply(save):
    first, second, _ = turns()
    assert hits(save([first, second])) == [0, 32]
    assert hits(save([dict(first, session_id=1), dict(second, session_id=2)])) == [0, 32]
    edited = dict(second, hash_ids=[0, 99, *second["hash_ids"][2:]])
    subagent = dict(first, hash_ids=[0, 50], output_length=99)
    rows = [dict(row, session_id=1) for row in (first, subagent, edited, second)]
    assert hits(save(rows)) == [0, 16, 16, 432]


def test_dynamos_trace_keeps_what_it_measured(cli, save):
    first, second, _ = turns()
    times = dict(prefill_wait_time_ms=250, ttft_ms=500, total_time_ms=4000)
    tool = {"event": {"schema": "dynamo.request.trace.v1", "event_type": "tool_start"}}
    last = dynamo(second, cached_tokens=400, model="m", worker={"prefill_worker_id": 7}, **times)
    path = save([tool, dynamo(first, cached_tokens=0, model="m"), tool, last])
    _, found = analysis.requests(path)
    assert (found.hit_tokens, found.measured_hit_tokens) == (432, 400)
    assert (found.session, found.model, found.server) == ("root", "m", "7")
    when = (found.arrived_at, found.admitted_at, found.first_token_at, found.ended_at)
    assert when == (1, 1.25, 1.5, 5)
    text = cli.text("report", path, "--by", "session")
    assert "Read as Dynamo's form" in text
    assert "Hit rate in an unlimited cache: 83.1%, 432 of 520" in text
    assert "Its own servers reported 76.9%, 400 of 520" in text
    assert "--by server needs a recording" in cli.error("report", path, "--by", "server")


@pytest.mark.parametrize(
    "names",
    [
        dict(timestamp="created_time", input_length="input_tokens", output_length="output_tokens"),
        dict(hash_ids="block_ids"),
    ],
)
def test_other_names_for_the_same_fields(cli, save, names):
    renamed = [{names.get(key, key): value for key, value in row.items()} for row in MOONCAKE]
    assert analysis.requests(save(renamed)) == analysis.requests(save(MOONCAKE))
    *_, name = names.values()
    assert f"line 7 is left out: field {name}: " in cli.text(
        "plan", save([*renamed, {**renamed[0], name: {}}])
    )


def test_a_first_row_with_no_time_comes_with_the_next(save):
    rows = [dict(MOONCAKE[0], timestamp=time) for time in (None, 1.8e12, 1.8e12 + 2000)]
    assert analysis.plan(save(rows)).seconds == 2


def test_models_share_no_block(save):
    rows = [dict(MOONCAKE[0], model=model) for model in "abab"]
    assert hits(save(rows)) == [0, 0, 1024, 1024]


@pytest.mark.parametrize("block_size", [None, 1, 7, 64])
def test_pieces_of_any_length_hit_as_their_tokens_would(save, block_size):
    pick = random.Random(1)
    lengths = [pick.choice((3, 16, 64, 41, 150)) for _ in range(6)]
    prompts = [pick.choices(range(6), k=pick.randint(1, 5)) for _ in range(120)]
    pieces = [dict(hash_ids=ids, block_token_counts=[lengths[n] for n in ids]) for ids in prompts]
    tokens = [dict(input_ids=[n for n in ids for _ in range(lengths[n])]) for ids in prompts]
    expected = hits(save(tokens), block_size=block_size or 16)
    assert hits(save(pieces), block_size=block_size) == expected


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16,374,44\n", "a CSV of lengths"),
        ('\ufeff"Time";"Prompt tokens"\r\n5;472\r\n', "a CSV of lengths"),
        ("timestamp\tinput_length\thash_ids\n0\t512\t[1]\n", "Save it as JSON Lines"),
        ([{"input_tokens": 5, "output_tokens": 1}], "lengths alone"),
        ([{"input_toks": 5, "input_tok_ids": []}], "lengths alone"),
        ([{"colour": "red"}], "is no recording, trace or log"),
    ],
)
def test_a_file_that_cannot_show_hits_is_told_what_it_is(cli, save, content, words):
    for command in ("plan", "report"):
        assert words in cli.error(command, save(content))


@pytest.mark.parametrize(("indent", "place"), [(None, "line 1203"), (1, "item 1201")])
def test_bytes_that_are_not_text_name_their_row(cli, save, indent, place):
    rows = [*MOONCAKE * 200, dict(MOONCAKE[0], note="caf?")]
    text = "\n\n" + (json.dumps(rows, indent=1) if indent else lines(rows))
    (flaw,) = analysis.report(save(text.replace("?", "é").encode("cp1252"))).incomplete
    assert f"{place} is left out: it has bytes that are not text" in flaw
