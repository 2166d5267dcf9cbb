"""`check` on made-up recordings, traces and logs. tests/accounting holds its gains against vLLM."""

import json
import re
import shlex
from pathlib import Path

import msgspec
import pytest

from tests.plain.chats import RULES, TEMPLATES, model_with, say
from tests.plain.made_up import HOSTILE, A, B, record
from tests.plain.test_diagnosis_of_agents import (
    LEAD,
    PROMPT_FAULTS,
    REPLY_FAULTS,
    SYSTEM,
    chats,
    flat,
    words,
)
from tests.plain.unlimited import UnlimitedCache
from vllm_kvevents import analysis
from vllm_kvevents.schema import BlockStored
from vllm_kvevents.updates import Batch, Synced

GUIDE = Path(__file__).parents[2] / "docs" / "ci.md"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with(TEMPLATES["text"], tmp_path_factory.mktemp("model"))


def stamped(count, *, fields=1, session=None, system=SYSTEM, cache=None):
    """Single questions. The first `fields` of two places in the system prompt change each time."""
    cache = cache or UnlimitedCache()
    for number in range(count):
        first, second = (words(n, number * (n < fields), tokens=4) for n in range(2))
        question = words("question", number, tokens=30)
        cache.serve(flat(LEAD, first, system[:90], second, system[90:], question), session=session)
    return cache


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


@pytest.mark.parametrize(("prompt_of", "kind", "_"), PROMPT_FAULTS + REPLY_FAULTS)
def test_a_mend_gains_what_mended_prompts_do(saved, prompt_of, kind, _):
    faulty, mended = (
        chats(lambda *turn: prompt_of(*turn, fault), reply_tokens=200, sessions=5)  # noqa: B023
        for fault in (True, False)
    )
    check = analysis.check(saved(faulty), since="all")
    action = next(each for each in check.actions if each.breaks[0].kind == kind)
    gain = faulty.computed_tokens - mended.computed_tokens
    assert (action.kind, action.at_most) == ("prompt", kind == "trimmed_history")
    assert action.saved_tokens == pytest.approx(gain, abs=0.02 * check.prompt_tokens)
    assert action.hit_tokens == check.prompt_tokens - faulty.computed_tokens + action.saved_tokens
    assert action.saved_share == action.saved_tokens / faulty.computed_tokens


def test_two_fields_are_one_line(cli, saved):
    faulty = stamped(20, fields=2)
    (action,) = analysis.check(saved(faulty), since="all").actions
    assert [each.token for each in action.breaks] == [5, 99]
    assert "only together" in action.what
    assert action.saved_tokens == faulty.computed_tokens - stamped(20, fields=0).computed_tokens


def test_each_line_says_whose_traffic_it_concerns(cli, saved, tmp_path):
    cache = stamped(30, fields=0, session="careful", system=words("other", tokens=700))
    path = saved(stamped(12, session=HOSTILE, cache=cache))
    (action,) = analysis.check(path, since="all").actions
    assert action.whose.startswith("11 of 42 requests, of the session ")
    assert [(each.key, each.requests) for each in action.traffic] == [(HOSTILE, 11)]
    text = cli.text("check", path, "--since", "all", "--html", tmp_path / "page")
    page = (tmp_path / "page").read_text()
    assert len(text.splitlines()) <= 24
    assert "\x1b" not in text + page
    assert not re.search('<img|<script|src="|href=', page)
    assert page.index("<details") < page.index("Who loses most") < page.index("<svg")


def test_a_mend_that_needs_routing_shares_its_line(tmp_path):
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
    assert re.fullmatch("Mend text that changes at token 5, and route each .*", action.what)
    assert action.hit_tokens == routing.hit_tokens


def test_a_healthy_server_gets_one_sentence(cli, saved):
    cache = stamped(1, system=words("last release", tokens=90) + SYSTEM[90:])
    _, sentence = cli.text(
        "check", saved(stamped(20, fields=0, cache=cache)), "--since=all"
    ).splitlines()
    assert sentence.startswith("This is healthy")
    text = cli.text("check", saved(stamped(20), "hashes", tokens=False), "--since=all")
    assert "prompts were not compared" in text
    assert "This is healthy" not in text


def test_an_idle_server_hides_no_figure(tmp_path):
    path = record(tmp_path / "r", [Synced(B), *stamped(20, fields=0).updates], tokens=True)
    check = analysis.check(path, since="all")
    assert (check.requests, check.hit_tokens, check.actions) == (20, 19 * 704, [])


def test_too_little_traffic_gets_no_ranking(cli, saved):
    path = saved(stamped(5))
    check = cli.json("check", path, "--since=all")
    assert (check["actions"], check["hit_tokens"]) == ([], 0)
    assert "5 requests are too few" in check["verdict"]
    assert "record --for 2m" in check["verdict"]
    judged = cli.run("check", path, "--since=all", "--min-hit-rate", 0, status=1)
    assert "Cannot be judged: the input has too little traffic" in judged.out


def test_stock_events_give_bounds_and_the_step_that_tells_more(saved):
    cache = stamped(20)
    for batch in (each.batch for each in cache.updates if isinstance(each, Batch)):
        stores = (each for each in batch.events if isinstance(each, BlockStored))
        batch.events = [
            msgspec.structs.replace(each, origin=None, request_id=None) for each in stores
        ]
    check = analysis.check(saved(cache), since="all")
    (action,) = check.actions
    assert (check.hit_tokens, action.hit_tokens, action.at_most) == (None, None, True)
    assert action.saved_tokens == pytest.approx(19 * 700, rel=0.03)
    assert "install this package" in check.notes[0]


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
        first = stamped(12, session="old")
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
    assert said in cli.error("check", *words.replace("FILE", str(saved(stamped(1)))).split())
