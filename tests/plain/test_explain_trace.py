import gzip
import json
import random

import pytest

from tests.plain.made_up import HOSTILE
from tests.plain.traces import MOONCAKE, lines, sizes

_CHAT = dict(type="text", timestamp=0.5, output_length=3)
BAILIAN = [
    dict(chat_id=0, parent_chat_id=-1, turn=1, input_length=40, hash_ids=[1, 2, 3], **_CHAT),
    dict(chat_id=7, parent_chat_id=-1, turn=1, input_length=64, hash_ids=[1, 9, 4, 5], **_CHAT),
    dict(chat_id=8, parent_chat_id=0, turn=2, input_length=60, hash_ids=[1, 2, 4, 5], **_CHAT),
]


def quoted(rows):
    return json.loads(json.dumps(rows), parse_int=str, parse_float=str)


@pytest.fixture
def file(tmp_path):
    def write(content):
        content = lines(content) if isinstance(content, list) else content
        (tmp_path / "t").write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / "t"

    return write


def test_mooncake(cli, file):
    found = cli.json("explain", file(MOONCAKE), "--window", 1, 4)
    assert sizes(found["overlaps"]) == [("1", 2, 1024), ("0", 2, 1024), ("2", 1, 512)]
    best = found["overlaps"][0]
    assert (best["block_fraction"], best["token_fraction"]) == (0.5, 0.512)
    assert sizes(found["neighbors"]) == [("3", 0, 0), ("5", 4, 2000)]
    assert found["parent"] is None


def test_bailians_unchained_ids_count_only_from_the_start(cli, file):
    found = cli.json("explain", file(BAILIAN), 2)
    assert sizes(found["overlaps"]) == [("0", 2, 32), ("1", 1, 16)]
    assert found["parent"]["request_id"] == "0"
    assert "## Parent chat `0`" in cli.text("explain", file(BAILIAN), 2)
    assert cli.json("explain", file(BAILIAN), 1)["parent_chat_id"] is None
    assert "is not in the file" in cli.json("explain", file(BAILIAN[1:]), 1)["notes"][0]


def test_a_sidecar_names_requests_and_sizes_their_blocks(cli, file):
    rows = [
        dict(request_id=name, hash_ids=[1, 2], block_token_counts=[32, 5])
        for name in (HOSTILE, "b", "b")
    ]
    found = cli.json("explain", file(rows), "b")
    assert sizes(found["overlaps"]) == [(HOSTILE, 2, 37)]
    assert found["overlaps"][0]["token_fraction"] == 1
    assert "same id" in found["notes"][0]
    assert r"| `` <img src=x onerror=alert(1)>\x1b[2J\x9b[red]`\|\n `` |" in cli.text(
        "explain", file(rows), "b"
    )


def test_a_block_size_that_only_fits_otherwise_is_taken(cli, file):
    rows = [dict(input_length=256, hash_ids=[1, 2, 3, last]) for last in (4, 5)]
    assert sizes(cli.json("explain", file(rows), 1)["overlaps"]) == [("0", 3, 192)]


@pytest.mark.parametrize("top_k", [0, 1, 7, 500])
def test_overlaps_match_a_plain_sort(cli, file, top_k):
    rng = random.Random(top_k)
    prompts = [rng.choices(range(2), k=rng.randrange(9)) for _ in range(200)] + [[0, 1] * 4]
    rows = [dict(input_length=512 * len(ids), hash_ids=ids) for ids in prompts]
    common = [
        (max(n for n in range(len(ids) + 1) if ids[:n] == prompts[-1][:n]), position)
        for position, ids in enumerate(prompts[:-1])
    ]
    expected = [pair for pair in sorted(common, reverse=True) if pair[0]][:top_k]
    found = cli.json("explain", file(rows), 200, "--top-k", top_k)["overlaps"]
    assert [(other["blocks"], other["position"]) for other in found] == expected


@pytest.mark.parametrize("rows", [MOONCAKE, BAILIAN], ids=["mooncake", "bailian"])
@pytest.mark.parametrize(
    "save",
    [
        lambda rows: lines(rows).encode("utf-8-sig"),
        lambda rows: lines(rows).encode("utf-16"),
        lambda rows: "\r\n" + lines(rows).replace("\n", "\r\n \r\n"),
        lambda rows: gzip.compress(lines(rows).encode("utf-8-sig")),
        lambda rows: lines(quoted(rows)).strip(),
    ],
    ids=["bom", "utf-16", "crlf and blank lines", "gzip", "numbers as strings"],
)
def test_untidy_files_read_like_clean_ones(cli, file, rows, save):
    clean, untidy = (cli.json("explain", file(content), 2) for content in (rows, save(rows)))
    assert untidy == clean


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ('{"input_length": 1}', "field hash_ids: it is missing"),
        ('{"hash_ids": []}', "field input_length: it is missing"),
        ('{"input_length": -1, "hash_ids": []}', "field input_length"),
        ('{"input_length": 1, "hash_ids": [1, "x"]}', "field hash_ids[1]"),
        ('{"input_length": 1, "hash_ids": [true]}', "field hash_ids[0]"),
        ('{"input_length": 1, "hash_ids": [], "timestamp": "noon"}', "field timestamp"),
        ('{"hash_ids": [1], "block_token_counts": []}', "field block_token_counts: 0 counts"),
        ('{"input_length": 1', "it is cut short"),
        ('{"input_length": NaN, "hash_ids": []}', "field input_length"),
        ("[]", "it is no JSON object"),
        pytest.param('{"x": ' + "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_row_is_named_by_line_and_field(cli, file, row, words):
    path = file(f"{lines(MOONCAKE)}\n{row}\n")
    (flaw,) = cli.json("report", path)["incomplete"]
    assert "line 8 is left out: " in flaw
    assert words in flaw
    assert "1 of 7 rows cannot be read" in cli.text("explain", path, 0)


def test_other_bad_input(cli, file):
    assert "positions: 0 to 5" in cli.error("explain", file(MOONCAKE), 6)
    assert "holds no requests" in cli.error("explain", file("\n"), 0)
    wrong_checksum = gzip.compress(lines(MOONCAKE).encode())[:-8] + bytes(8)
    assert "cannot read" in cli.error("explain", file(wrong_checksum), 0)


def test_a_row_may_have_16_mi_characters_and_no_more(cli, file):
    longest = json.dumps(MOONCAKE[0]).ljust(16 << 20)
    assert cli.json("explain", file(longest), 0)["blocks"] == 3
    assert "line 1 is left out: it is over 16,777,216" in cli.error(
        "explain", file(longest + " "), 0
    )
