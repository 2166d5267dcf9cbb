"""`check` on made-up recordings, traces and logs. tests/accounting holds its gains against vLLM."""

import json
import re
import shlex
from pathlib import Path

import msgspec
import pytest

from tests.plain.agents import (
    LEAD,
    PROMPT_FAULTS,
    REPLY_FAULTS,
    SYSTEM,
    chats,
    flat,
    stamped_questions,
    words,
)
from tests.plain.chats import RULES, TEMPLATES, model_with, say
from tests.plain.made_up import HOSTILE, A, B, batch, record, removed, served
from tests.plain.unlimited import UnlimitedCache
from vllm_kvevents import analysis
from vllm_kvevents._recording.records import Capacity
from vllm_kvevents._recording.writer import RecordingWriter
from vllm_kvevents.updates import Gap, Snapshot, Stale, Synced, Trouble

GUIDE = Path(__file__).parents[2] / "docs" / "ci.md"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with(TEMPLATES["text"], tmp_path_factory.mktemp("model"))


@pytest.fixture
def saved(tmp_path):
    def write(cache, name="r", tokens=True):
        return record(tmp_path / name, cache.updates, tokens=tokens)

    return write


def logged(minutes, **more):
    return [
        {
            "messages": [say("system", f"It is 10:{minute:02}. {RULES}"), say("user", f"{n}?")],
            **more,
        }
        for n, minute in enumerate(minutes)
    ]


@pytest.mark.parametrize(("prompt_of", "kind", "_"), PROMPT_FAULTS + REPLY_FAULTS[:-1])
def test_a_fix_gains_what_fixed_prompts_do(saved, prompt_of, kind, _):
    faulty, fixed = (
        chats(lambda *turn: prompt_of(*turn, fault), reply_tokens=200, sessions=5)  # noqa: B023
        for fault in (True, False)
    )
    check = analysis.check(saved(faulty), since="all")
    action = next(each for each in check.actions if each.breaks[0].kind == kind)
    gain = faulty.computed_tokens - fixed.computed_tokens
    assert (action.kind, action.at_most) == ("prompt", kind == "trimmed_history")
    assert action.saved_tokens == pytest.approx(gain, abs=0.02 * check.prompt_tokens)
    assert action.hit_tokens == check.prompt_tokens - faulty.computed_tokens + action.saved_tokens
    assert action.saved_share == action.saved_tokens / faulty.computed_tokens


def test_two_fields_are_one_line(cli, saved):
    faulty = stamped_questions(20, fields=2)
    (action,) = analysis.check(saved(faulty), since="all").actions
    assert [each.token for each in action.breaks] == [5, 99]
    assert "only together" in action.what
    assert (
        action.saved_tokens
        == faulty.computed_tokens - stamped_questions(20, fields=0).computed_tokens
    )


def test_each_line_says_whose_traffic_it_concerns(cli, saved, tmp_path):
    cache = stamped_questions(30, fields=0, session="careful", system=words("other", tokens=700))
    path = saved(stamped_questions(12, session=HOSTILE, cache=cache))
    (action,) = analysis.check(path, since="all").actions
    assert action.whose.startswith("11 of 42 requests, of the session ")
    assert [(each.key, each.requests) for each in action.traffic] == [(HOSTILE, 11)]
    text = cli.text("check", path, "--since", "all", "--html", tmp_path / "page")
    page = (tmp_path / "page").read_text()
    assert len(text.splitlines()) <= 24
    assert "\x1b" not in text + page
    assert not re.search('<img|<script|src="|href=', page)
    assert page.index("<details") < page.index("Who loses most") < page.index("<svg")


def test_a_fix_that_needs_routing_shares_its_line(tmp_path):
    """Two servers take each chat's turns in turn, and nothing is shared but a chat's own turns."""

    def served(stamp_of):
        caches = [UnlimitedCache(), UnlimitedCache()]
        updates = [Synced(A), Synced(B)]
        for turn, chat in ((turn, chat) for turn in range(2) for chat in range(15)):
            cache = caches[(turn + chat) % 2]
            cache.updates.clear()
            cache.requests = 15 * turn + chat
            history = words("chat", chat, tokens=900)[: 600 + 300 * turn]
            cache.serve(flat(LEAD, stamp_of(turn, chat), history), session=str(chat))
            stream = (A, B)[(turn + chat) % 2]
            updates += [msgspec.structs.replace(each, stream=stream) for each in cache.updates]
        return record(tmp_path / str(stamp_of(1, 1)), updates, tokens=True)

    (action,) = analysis.check(served(lambda *at: words(*at, tokens=4)), since="all").actions
    routing = analysis.check(served(lambda *at: [9] * 4), since="all").actions[0]
    assert (action.with_setup, routing.kind) == (True, "routing")
    assert re.fullmatch("Fix text that changes at token 5, and route each .*", action.what)
    assert action.hit_tokens == routing.hit_tokens


def test_a_healthy_server_gets_one_sentence(cli, saved):
    cache = stamped_questions(1, system=words("last release", tokens=90) + SYSTEM[90:])
    text = cli.text("check", saved(stamped_questions(20, fields=0, cache=cache)), "--since=all")
    assert text.splitlines()[1].startswith("This is healthy")
    text = cli.text("check", saved(stamped_questions(20), "hashes", tokens=False), "--since=all")
    assert "prompts were not compared" in text
    assert "This is healthy" not in text


def with_notices(cache, place, *notices):
    return [*cache.updates[:place], *notices, *cache.updates[place:]]


@pytest.mark.parametrize(
    ("notices", "said", "passed"),
    [
        ([Gap(A, 2, "there is no replay endpoint")], "no replay endpoint", True),
        ([Gap(A, 2500, "there is no replay endpoint")], "no replay endpoint", None),
        ([Snapshot(A, 2500, [])], "snapshot stands in", None),
        ([Gap(A, None, "the engine restarted unseen")], "restarted unseen", True),
        ([Trouble("http://b", "the server cannot be reached")], "cannot be reached", None),
        ([Synced(B), Stale(B, "the connection broke")], "connection broke", None),
    ],
)
def test_a_part_of_the_traffic_is_never_healthy(cli, tmp_path, notices, said, passed):
    path = record(
        tmp_path / "r", with_notices(stamped_questions(60, fields=0), 61, *notices), tokens=True
    )
    check = analysis.check(path, since="all", min_hit_rate=50)
    assert said in check.unseen[0] == check.notes[0]
    assert check.gate.passed is passed
    text = cli.text("check", path, "--since=all")
    assert "healthy" not in text
    assert text.index(said) < text.index("Hit rate")


def test_a_loss_of_unknown_size_counts_by_its_time(tmp_path):
    updates = stamped_questions(60, fields=0).updates
    kept = [*updates[:21], Gap(A, None, "the connection broke"), *updates[61:]]
    gate = analysis.check(record(tmp_path / "r", kept), since="all", min_hit_rate=50).gate
    assert (gate.passed, gate.reason) == (None, "about 36% of the input is missing or in doubt")


def test_a_late_start_and_a_server_that_is_scaled_away_are_no_loss(tmp_path):
    notices = Gap(B, 9000, "no replay", joined=True), Synced(B), Gap(B, 0, "it left", left=True)
    path = record(
        tmp_path / "r", with_notices(stamped_questions(20, fields=0), 9, *notices), tokens=True
    )
    check = analysis.check(path, since="all", min_hit_rate=50)
    assert (check.unseen, check.gate.passed) == ([], True)


def test_a_recording_that_is_cut_short_is_partial(saved):
    path = saved(stamped_questions(60, fields=0))
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert "no end mark" in analysis.check(path, since="all").unseen[0]
    path.write_bytes(whole[: len(whole) // 2] + b"\xff" * len(whole))
    assert analysis.check(path, since="all", min_hit_rate=50).gate.passed is None


def test_a_folder_that_is_still_growing_can_be_healthy(tmp_path):
    (tmp_path / "folder").mkdir()
    path = record(
        tmp_path / "folder" / "r.kvev", stamped_questions(20, fields=0).updates, tokens=True
    )
    path.write_bytes(path.read_bytes()[:-1])
    check = analysis.check(path.parent, since="all")
    assert check.verdict.startswith("This is healthy")
    assert any("no end mark" in note for note in check.notes)


def test_a_rank_that_sent_nothing_is_named(tmp_path):
    with RecordingWriter(tmp_path / "r", tokens=True) as writer:
        for rank in (0, 1):
            writer.write_capacity("a", rank, Capacity(5000, 16))
        for update in stamped_questions(20, fields=0).updates:
            writer.write(update)
    check = analysis.check(tmp_path / "r", since="all", min_hit_rate=50)
    assert (check.unseen, check.gate.passed) == (["No events came from a rank 1."], None)
    assert "healthy" not in check.verdict


@pytest.mark.parametrize(("lost", "passed"), [(0, True), (2, True), (3, None), (500, None)])
def test_a_gate_needs_all_but_a_twentieth_of_the_rows(save, lost, passed):
    rows = [{"prompt_token_ids": flat(SYSTEM, [n])} for n in range(40)]
    log = save(rows + [{"prompt_token_ids": "lost"}] * lost)
    check = analysis.check(log, min_hit_rate=5)
    assert check.gate.passed is passed
    assert ("healthy" in check.verdict) == (not lost)
    assert analysis.check(save(rows, "whole"), baseline=log, max_drop=5).gate.passed is passed


def test_a_log_whose_server_had_other_prompts_gets_no_verdict(save, model):
    log = save(logged([0] * 8, usage={"prompt_tokens": 5000}))
    check = analysis.check(log, tokenizer=model, min_hit_rate=5)
    assert "other prompt lengths" in check.unseen[0]
    assert (check.verdict[:10], check.gate.passed) == ("No verdict", None)


def test_every_note_and_warning_is_printed(cli, tmp_path):
    gaps = [Gap(A, 1, f"cause number {number}") for number in range(5)]
    path = record(tmp_path / "r", with_notices(stamped_questions(20), 9, *gaps), tokens=True)
    text = cli.text("check", path, "--since=all")
    warnings = analysis.plan(path, since="all").warnings
    assert len(warnings) > len(gaps)
    assert [each for each in warnings if each[1:] not in text] == []


def test_an_idle_server_hides_no_figure(tmp_path):
    path = record(
        tmp_path / "r", [Synced(B), *stamped_questions(20, fields=0).updates], tokens=True
    )
    check = analysis.check(path, since="all")
    assert (check.requests, check.hit_tokens, check.actions) == (20, 19 * 704, [])


def test_too_little_traffic_gets_no_ranking(cli, saved):
    path = saved(stamped_questions(5))
    check = cli.json("check", path, "--since=all")
    assert (check["actions"], check["hit_tokens"]) == ([], 0)
    assert "5 requests are too few" in check["verdict"]
    assert "record --for 2m" in check["verdict"]
    judged = cli.run("check", path, "--since=all", "--min-hit-rate", 0, status=1)
    assert "Cannot be judged: the input has too little traffic" in judged.out


def test_a_trace_has_at_most_what_its_servers_missed(cli, save):
    rows = [dict(input_length=33, hash_ids=[1, 2], block_size=16) for _ in range(3)]
    check = cli.json("check", save(rows))
    assert (check["hit_tokens"], check["actions"]) == (64, [])
    check = cli.json("check", save([row | {"cached_tokens": 0} for row in rows], "measured"))
    (action,) = check["actions"]
    assert (check["hit_tokens"], action["hit_tokens"], action["at_most"]) == (0, 64, True)


def test_prompt_text_is_shown_only_with_a_tokenizer(cli, save, model, tmp_path):
    text = cli.text("check", save(logged(range(4))), "--tokenizer", model, "--html", tmp_path / "p")
    assert "It is 10:0[2 -> 3]." in text
    assert "<del>2</del><ins>3</ins>" in (tmp_path / "p").read_text()
    rows = [{"prompt_token_ids": flat(LEAD, [123_400 + n], SYSTEM)} for n in range(4)]
    check = cli.text("check", save(rows, "ids"), "--json")
    assert json.loads(check)["actions"][0]["diffs"] == []
    assert not re.search("12340[0-3]", check)


def test_the_guides_commands_pass_and_fail(cli, save, model, tmp_path, monkeypatch):
    guide = GUIDE.read_text()
    commands = re.findall(r"^ +vllm-kvevents (check .*)$", guide, re.MULTILINE)
    least, compared = (shlex.split(each.replace("$MODEL", str(model))) for each in commands)
    monkeypatch.chdir(tmp_path)
    save(logged([0] * 8)).rename("main.jsonl")
    save(logged([1] * 8)).rename("requests.jsonl")
    for command in (least, compared):
        assert "Passed: " in cli.text(*command)
    save(logged(range(8))).rename("requests.jsonl")
    assert "Costliest break: text that changes" in cli.run(*least, status=3).out
    last_lines = cli.run(*compared, status=3).out.splitlines()[-2:]
    assert last_lines[1].startswith("New break: text that changes")
    assert re.sub(r"[\d.,]+", "", last_lines[0]) in re.sub(r"[\d.,]+", "", guide)


def test_a_gate_blames_only_the_break_that_is_new(saved):
    def two_apps(fields):
        first = stamped_questions(12, session="old")
        other = words("other", tokens=900)
        for number in range(12):
            stamp = words("stamp", number * fields, tokens=4)
            first.serve(flat(other[:300], stamp, other[300:], words(number, tokens=30)))
        return first

    before, after = saved(two_apps(0), "before"), saved(two_apps(1), "after")
    gate = analysis.check(after, baseline=before, max_drop=5).gate
    assert (gate.passed, [each.token for each in gate.breaks]) == (False, [300])
    assert analysis.check(before, baseline=after, max_drop=0).gate.passed
    assert analysis.check(after, baseline=before, max_drop=50).gate.passed


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("FILE --max-drop 2", "together"),
        ("FILE --baseline FILE", "together"),
        ("FILE --min-hit-rate 170", "from 0 to 100"),
        ("FILE --min-hit-rate nan", "from 0 to 100"),
        ("FILE --for 1m", "live servers"),
        ("FILE http://127.0.0.1:1", "not both"),
        ("FILE --topic t", "no source option"),
        ("FILE --html FILE", "would be overwritten"),
        ("missing.kvev", "missing.kvev"),
        ("http://127.0.0.1:1 --since 1m", "for files"),
        ("http://127.0.0.1:1", "cannot be reached"),
    ],
)
def test_what_cannot_be_checked_is_named(cli, saved, words, said):
    assert said in cli.error(
        "check", *words.replace("FILE", str(saved(stamped_questions(1)))).split()
    )


@pytest.mark.parametrize("evicts", [False, True])
def test_a_tier_of_unknown_rules_bars_the_verdict_only_if_blocks_were_lost(tmp_path, evicts):
    with RecordingWriter(tmp_path / "r") as writer:
        writer.write_capacity(A.source, 0, Capacity(4, 4, 0, 4))
        writer.write(Synced(A))
        last = ()
        for number in range(30):
            first = 10 * (number % 10 if evicts else number) + 10
            writer.write(batch(removed(*last), at=number))
            last = range(first, first + 4)
            writer.write(served(*last, request=str(number), at=number))
    unseen = analysis.check(tmp_path / "r").unseen
    assert any("tier's rules are not known" in clause for clause in unseen) == evicts
