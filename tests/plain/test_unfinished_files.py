"""Logs and traces that are still being written, or whose writer crashed and went on."""

import gzip
import json
import math
import random
import zlib

import pytest

from tests import internals
from vllm_kvevents import analysis
from vllm_kvevents._sandbox.launch import MODEL_DIR

NOTE = {"text": 'Grüß "dich" {👋} \\', "parts": [{"a": None}, {"b": -1.5}]}


@pytest.fixture(params=["log", "trace"])
def kind(request):
    return request.param


@pytest.fixture
def rows(kind):
    prompt = {"prompt": [1, 2]} if kind == "log" else {"input_length": 512, "hash_ids": [1]}
    return [{"request_id": name, **prompt, "note": NOTE} for name in "abc"]


@pytest.fixture
def lines(rows):
    return [json.dumps(row, ensure_ascii=False).encode() + b"\n" for row in rows]


@pytest.fixture
def read(kind, save):
    """Gives the ids that are read, the number of unread rows, and the flaws."""

    def read(content):
        found = internals.read_rows(save(content), kind)
        assert found.rows == len(found.request_ids) + found.unread_rows
        return "".join(found.request_ids), found.unread_rows, " ".join(found.flaws)

    return read


@pytest.mark.parametrize("line_break", [b"", b"\n"])
@pytest.mark.parametrize("cut_row", [0, 1, 2])
def test_a_row_that_is_cut_at_any_byte_costs_only_itself(read, lines, cut_row, line_break):
    for size in range(1, len(lines[0]) - 1):
        cut = lines[cut_row][:size] + line_break
        ids, unread, flaws = read(b"".join([*lines[:cut_row], cut, *lines[cut_row + 1 :]]))
        assert (ids, unread) == ("abc".replace("abc"[cut_row], ""), 1), size
        assert f"line {cut_row + 1} is left out" in flaws


def test_a_row_that_lost_only_its_line_break_is_read(read, lines):
    assert read(lines[0][:-1] + lines[1] + lines[2][:-1]) == ("abc", 0, "")


def test_a_comma_may_follow_a_row(read, lines):
    assert read(lines[0] + lines[1][:-1] + b",\n" + lines[2]) == ("abc", 0, "")


def test_a_file_may_start_within_a_row(read, lines):
    for start in range(1, len(lines[0]) - 1):
        assert read(b"".join(lines)[start:])[:2] == ("bc", 1), start


def test_utf_16_may_end_within_a_character(read, lines):
    assert read(b"".join(lines).decode().encode("utf-16")[:-9])[:2] == ("ab", 1)


def test_a_gzip_member_that_is_cut_at_any_byte_gives_its_whole_rows(read, lines):
    first = gzip.compress(lines[0])
    member = gzip.compress(lines[1] * 2)
    for size in range(1, len(member)):
        written = zlib.decompressobj(31).decompress(member[:size]).splitlines()
        whole = written.count(lines[1].strip())
        for appended, last_id in ((b"", ""), (gzip.compress(lines[2]), "c")):
            ids, unread, flaws = read(first + member[:size] + appended)
            assert (ids, unread) == ("a" + "b" * whole + last_id, len(written) - whole), size
            assert "gzip data is cut short" in flaws


def test_whole_gzip_members_have_no_flaw(read, rows):
    noise = random.Random(1).randbytes(50_000).hex()
    members = [gzip.compress(json.dumps({**row, "x": noise}).encode() + b"\n") for row in rows]
    assert read(b"".join(members) + bytes(512)) == ("abc", 0, "")


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_that_is_not_closed_gives_its_whole_items(read, rows, indent):
    def unclosed(items):
        return json.dumps(items, indent=indent, ensure_ascii=False)[:-1].rstrip().encode()

    two, three = unclosed(rows[:2]), unclosed(rows)
    for size in range(len(two), len(three) + 1):
        ids, unread, flaws = read(three[:size])
        is_within_an_item = b"{" in three[len(two) : size] and size < len(three)
        assert (ids, unread) == ("abc" if size == len(three) else "ab", is_within_an_item), size
        assert "array is not closed" in flaws


def test_a_broken_item_costs_only_itself(read, rows):
    ids, unread, flaws = read(json.dumps(rows, indent=1).replace('"b",', '"b', 1))
    assert (ids, unread) == ("ac", 1)
    assert "item 2 is left out" in flaws


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize("odd", [math.nan, math.inf, -math.inf, "\ud83d", {"\udc00": [math.nan]}])
def test_what_json_dumps_writes_in_an_ignored_field_is_read(read, rows, odd, as_array):
    rows = [{**row, "temperature": odd, "ttft_ms": math.nan} for row in rows]
    assert read(json.dumps(rows) if as_array else rows) == ("abc", 0, "")


def test_a_lone_surrogate_in_a_name_or_a_prompt_is_replaced(save):
    path = save([{"prompt": "a\ud83d", "session_id": "b\ud83d"}])
    (request,) = analysis.requests(path, tokenizer=MODEL_DIR)
    assert (request.prompt_tokens, request.session) == (len("a\ufffd".encode()), "b\ufffd")


def test_a_file_with_no_whole_row_yet_is_an_error_only_by_itself(cli, save, lines):
    begun = save(lines[0][:20], "begun")
    assert "line 1 is left out: it is cut short" in cli.error("report", begun)
    summary = analysis.report([save(b"".join(lines)), begun])
    assert summary.prompts.requests == 3
    assert "begun, line 1 is left out" in summary.incomplete[0]


def test_many_unread_rows_are_all_counted(read, lines):
    ids, unread, flaws = read(lines[0] + b"starting\n" * 30 + lines[1])
    assert (ids, unread) == ("ab", 30)
    assert flaws.endswith("30 of 32 rows are left out")
