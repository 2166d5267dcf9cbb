"""The public forms of traces, as `explain` and `plan` read them."""

import gzip
import json

import pytest

from tests.plain.test_explain_trace import MOONCAKE, lines, sizes


@pytest.fixture
def save(tmp_path):
    def write(content, name="t"):
        content = lines(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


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
    assert "item 7: field hash_ids" in cli.error("plan", save(write([*MOONCAKE, {}])))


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
    assert "is not valid" in cli.error("plan", save(json.dumps(MOONCAKE, indent=1)[:-9]))
    broken = weka("local", {"t": 1, "hash_ids": [1]})
    assert "field requests[2].in: it is missing" in cli.error("plan", save([broken]))
