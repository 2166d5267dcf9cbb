"""Why prompts missed, on made-up streams. tests/accounting has the real scheduler's."""

import itertools
import re

import pytest

from tests import internals
from tests.plain.gateway import handling, send
from tests.plain.made_up import HOSTILE, A, B, batch, offloaded, record, removed
from tests.plain.prompts import CHAT, SIZE, request, stamped
from vllm_kvevents import HashScheme, block_hashes
from vllm_kvevents._sandbox.launch import MODEL_DIR
from vllm_kvevents.updates import Synced, Trouble


@pytest.fixture
def recording(tmp_path):
    numbers = itertools.count()

    def make(*updates, tokens=True):
        path = tmp_path / f"{next(numbers)}.kvev"
        return record(path, [Synced(A), Synced(B), *updates], tokens=tokens)

    return make


def divergence(cli, path, name="second"):
    found = cli.json("explain", path, name)["requests"][0]["divergence"]
    return found and (found["reason"], found["request_id"], found["token"])


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        ([5, *CHAT], ("edited", "first", 0)),
        ([*CHAT[:50], *CHAT[53:]], ("edited", "first", 50)),
        ([*CHAT[:50], *CHAT[150:170], *CHAT[50:]], ("edited", "first", 50)),
        ([*CHAT[:50], *range(500), *CHAT[50:]], ("edited", "first", 50)),
        ([*CHAT[:40], *CHAT[120:], *CHAT[40:120]], ("reordered", "first", 40)),
        ([*CHAT, *range(100)], None),
        ([*CHAT[:100], *range(100)], None),
        ([*CHAT[:100], *range(100), *CHAT[170:180]], None),
        (CHAT, None),
    ],
)
def test_only_a_change_that_is_followed_by_a_match_is_a_fault(cli, recording, second, expected):
    path = recording(request("first", CHAT), request("second", second, on=B))
    assert divergence(cli, path) == expected


def test_the_report_ranks_breaks_and_names_a_request(cli, recording, tmp_path):
    stamps = [request(f"r{number}", stamped(number)) for number in range(5)]
    path = recording(*stamps, request("salted", stamped(0), salt="plum"))
    text = cli.text("report", path, "--html", tmp_path / "page.html")
    sentence = "Text that changes (token 9) costs 4 requests at most 768 tokens, 64.0 points"
    for output in (text, (tmp_path / "page.html").read_text()):
        assert sentence in output
        assert "vllm-kvevents check" in output
        assert "plum" not in output
    assert re.search(
        r"changing_text +4 +9 +768 +64.0 +r4\n +2 +salt +1 +- +192 +16.0 +salted", text
    )
    assert cli.json("report", path, "--no-diagnosis")["diagnosis"] is None


def test_cold_tokens_are_broken_down_as_far_as_the_recording_allows(cli, recording):
    def cold(**options):
        first = request("first", CHAT[:192], generated=40)
        gone = batch(removed(*first.batch.events[0].block_hashes))
        path = recording(first, gone, request("moved", CHAT[:65], on=B), **options)
        kinds = cli.json("report", path)["diagnosis"]["cold"]
        return {kind: tokens for kind, tokens in kinds.items() if tokens}, kinds["edited"]

    known = {"generated": 40, "evicted_elsewhere": 64}
    assert cold() == ({**known, "new_content": 152}, 0)
    assert cold(tokens=False) == ({**known, "unexplained": 152}, None)


def test_without_tokens_explain_says_what_they_would_add(cli, recording):
    skipping = request("third", CHAT, reads_cache=False)
    path = recording(request("first", CHAT), request("second", stamped(1)), skipping, tokens=False)
    assert "With `record --tokens`" in cli.text("explain", path, "second")
    assert divergence(cli, path, "third") == ("skipped_cache", "first", 0)
    assert "needs a recording that was made with --tokens" in cli.error(
        "explain", path, "second", "--tokenizer", "any"
    )


def test_a_prefix_from_before_the_recording_is_not_guessed_at(cli, recording):
    late = request("first", CHAT, hit=96)
    same_start = request("same start", [*CHAT[:110], 5, *CHAT[110:]], hit=96)
    path = recording(late, same_start, request("second", stamped(1)))
    assert divergence(cli, path, "same start") == ("edited", "first", 110)
    assert divergence(cli, path) is None


def test_text_is_shown_only_with_a_tokenizer_and_stays_text(cli, recording):
    first = list(f"Today is {HOSTILE}. {bytes(range(100)).hex()}".encode())
    second = list(f"Today is Friday. {bytes(range(100)).hex()}".encode())
    path = recording(request("first", first), request("second", second))
    assert "Today" not in cli.text("explain", path, "second")
    assert cli.json("explain", path, "second")["requests"][0]["divergence"]["diff"] is None
    text = cli.text("explain", path, "second", "--tokenizer", MODEL_DIR)
    assert "- this one: `Today is [Friday]. 0001" in text
    assert "- earlier: `` Today is [<img src=x onerror=alert(1)>\\x1b[2J" in text
    assert "\x1b" not in text
    assert "cannot load a tokenizer" in cli.error(
        "explain", path, "second", "--tokenizer", path.parent
    )


def test_a_servers_tokenizer_gets_the_bearer_token(cli, recording, monkeypatch):
    def detokenize(asked):
        asked.rfile.read(int(asked.headers["Content-Length"]))
        send(asked, {"prompt": "words"} if asked.headers["Authorization"] == "Bearer t" else 401)

    path = recording(request("first", CHAT), request("second", stamped(1)))
    with handling(detokenize) as url:
        assert "HTTP 401" in cli.error("explain", path, "second", "--tokenizer", url)
        monkeypatch.setenv("KVEVENTS_BEARER_TOKEN", "t")
        assert "words" in cli.text("explain", path, "second", "--tokenizer", url)


def test_a_call_across_two_servers_is_on_one_clock(cli, recording):
    def call(skew):
        prefill = request(
            "cmpl-x-0-0123abcd", CHAT, at=100.15, arrived_at=100.0, queue_seconds=0.05
        )
        times = dict(arrived_at=100.2 + skew, queue_seconds=0.01, load_seconds=0.08)
        load = dict(on=B, at=100.3 + skew, label="PROMOTED/LOADED")
        return recording(prefill, request("cmpl-x-0-89abcdef", CHAT, **load, **times))

    time = cli.json("explain", call(skew=0), "x")["time"]
    phases = [(each["source"], each["what"], round(each["seconds"], 3)) for each in time["phases"]]
    assert phases == [
        ("a", "queue", 0.05),
        ("a", "prefill", 0.1),
        ("b", "queue", 0.01),
        ("b", "transfer", 0.08),
        ("b", "prefill", 0.01),
    ]
    assert (time["total_seconds"], time["between_seconds"]) == pytest.approx((0.3, 0.05))
    assert "0.300 s | loaded" in cli.text("explain", call(skew=0), "x")
    assert "The clocks disagree by at least 1.9 s" in cli.text("explain", call(skew=-2), "x")


def test_a_source_that_was_never_reached_is_not_a_quiet_server(cli, tmp_path):
    never = record(tmp_path / "never", [Trouble("http://a", "the server cannot be reached")])
    quiet = record(tmp_path / "quiet", [Synced(A)])
    assert "no source was reached" in cli.text("report", never)
    assert "Where tokens came from" not in cli.text("report", never)
    assert "No events from 1 stream" in cli.text("report", quiet)
    assert [cli.json("report", path)["prompts"]["tokens"] for path in (never, quiet)] == [None, 0]


def test_a_tier_with_hashes_of_its_own_gets_a_warning(cli, recording):
    def warnings(*hashes):
        path = recording(request("first", CHAT), batch(*map(offloaded, hashes)))
        return [note for note in cli.json("report", path)["notes"] if "hash differently" in note]

    assert len(warnings(1, 2, 3)) == 1
    assert warnings(1, 2, 3, block_hashes(CHAT, HashScheme(SIZE))[0]) == []


def test_a_small_history_forgets_old_prompts_and_says_so(cli, recording):
    others = [request(f"r{n}", list(range(n << 12, (n + 1) << 12))) for n in range(1, 30)]
    path = recording(request("first", CHAT), *others, request("second", stamped(1)))
    assert cli.json("report", path)["diagnosis"]["cold"]["edited"] == 192
    small = cli.json("report", path, "--history", 2)["diagnosis"]
    assert small["cold"]["edited"] == 0
    assert "Raise --history" in small["notes"][0]


@pytest.mark.parametrize("start", ["chatcmpl-x", "cmpl-x-0"])
def test_each_step_of_a_beam_search_is_found_by_the_clients_id(cli, recording, start):
    names = [f"{start}-{step:016x}-beam-{beam}-0123abcd" for step in (1, 2) for beam in (0, 1)]
    path = recording(*(request(name, CHAT) for name in [*names, f"{start}y-0123abcd"]))
    for wanted in ("x", start.removesuffix("-0")):
        found = cli.json("explain", path, wanted)["requests"]
        assert [each["request_id"] for each in found] == names


def test_a_short_question_tells_which_request_was_edited(cli, recording):
    def asking(number):
        return [*CHAT, *range(number * 100, number * 100 + 24)]

    shifted = [request(f"s{shift}", [*range(shift), *CHAT]) for shift in range(1, 16)]
    others = [request(f"r{number}", asking(number), hit=192) for number in range(2, 9)]
    edited = request("second", [*asking(5)[:20], 1, 2, 3, *asking(5)[20:]])
    path = recording(request("first", asking(1)), *shifted, *others, edited)
    assert divergence(cli, path) == ("edited", "r5", 20)


def test_a_request_is_let_go_at_its_ending():
    updates = [request(f"r{n}", list(range(n << 12, (n + 1) << 12))) for n in range(60)]
    ended = internals.ended_before_the_input_ends(updates, history_blocks=8192)
    assert ended == [f"r{n}" for n in range(60)]
