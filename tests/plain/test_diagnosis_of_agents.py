"""Each kind of fault, in random tokens. An unlimited cache says what fixing it gains."""

from functools import partial

import pytest

from tests import internals
from tests.plain.agents import (
    LEAD,
    PROMPT_FAULTS,
    REPLY_FAULTS,
    SYSTEM,
    TOOLS,
    TURNS,
    chats,
    flat,
    history,
    words,
)
from tests.plain.made_up import record, summary_of
from tests.plain.unlimited import UnlimitedCache
from vllm_kvevents import analysis


def breaks(cache):
    return summary_of(*cache.updates, tokens=True).diagnosis.breaks


@pytest.mark.parametrize("with_ids", [False, True])
@pytest.mark.parametrize(
    ("prompt_of", "kind", "edit", "reply_tokens"),
    [(*each, tokens) for each in PROMPT_FAULTS for tokens in (1, 80)]
    + [(*each, 200) for each in REPLY_FAULTS],
)
def test_a_fault_is_one_break_that_costs_what_fixing_gains(
    prompt_of, kind, edit, reply_tokens, with_ids
):
    faulty, fixed = (
        chats(partial(prompt_of, faulty=fault), reply_tokens=reply_tokens, with_ids=with_ids)
        for fault in (True, False)
    )
    (found,) = breaks(faulty)
    assert (found.kind, edit and found.edit) == (kind, edit)
    gain = faulty.computed_tokens - fixed.computed_tokens
    assert found.alone_tokens == found.lost_tokens == pytest.approx(gain, rel=0.1)
    assert breaks(fixed) == []


@pytest.mark.parametrize(("prompt_of", "kind"), [each[:2] for each in PROMPT_FAULTS])
def test_large_blocks_hide_the_end_of_each_turn(prompt_of, kind):
    faulty, fixed = (
        chats(partial(prompt_of, faulty=fault), reply_tokens=80, block_size=256)
        for fault in (True, False)
    )
    (found,) = breaks(faulty)
    assert found.kind == kind
    gain = faulty.computed_tokens - fixed.computed_tokens
    assert found.lost_tokens == pytest.approx(gain, rel=0.1)
    assert breaks(fixed) == []


def two_fields(*changing):
    cache = UnlimitedCache()
    for number in range(12):
        first, second = (words(n, n in changing and number, tokens=6) for n in (1, 2))
        question = words("q", number, tokens=30 + number)
        cache.serve(flat(LEAD, first, words("middle", tokens=200), second, SYSTEM, question))
    return cache


def test_two_fields_gain_only_together(cli, tmp_path):
    cache = two_fields(1, 2)
    second, first = breaks(cache)
    assert (first.token, second.token, first.needs, second.needs) == (5, 211, [], [first.id])

    def gain(*still_changing):
        return cache.computed_tokens - two_fields(*still_changing).computed_tokens

    assert (first.alone_tokens, second.alone_tokens) == (gain(2), gain(1))
    assert first.lost_tokens + second.lost_tokens == gain()

    path = record(tmp_path / "r", cache.updates, tokens=True)
    text = cli.text("report", path)
    assert "2 breaks gain only together, and cost 11 requests at most 10k tokens" in text
    assert "only with" in text
    (further,) = analysis.explain(path, "r5").requests[0].divergence.further
    assert (further.token, further.lost_tokens) == (211, second.lost_tokens / 11)
    assert "Fixing that too gains another" in cli.text("explain", path, "r5")


def test_a_finding_says_what_its_request_would_share_once_fixed():
    cache = two_fields(1, 2)
    second, first = breaks(cache)
    diagnosed = internals.diagnose_each(cache.updates)
    assert list(diagnosed) == [f"r{n}" for n in range(1, 12)]
    for each in diagnosed.values():
        assert each.causes == [(first.id, 211, 211), (second.id, 917, 917)]


def test_two_faults_of_one_session_are_two_breaks():
    def prompt_of(session, turn, past):
        return flat(LEAD, [100 + turn], SYSTEM, *(q + a[40:] for q, a in past))

    found = breaks(chats(prompt_of, reply_tokens=100))
    assert [(each.kind, each.needs) for each in found] == [
        ("changing_text", []),
        ("changed_reply", [found[0].id]),
    ]


@pytest.mark.parametrize(("apps", "requests"), [(2, 1), (2, 6), (12, 3)])
@pytest.mark.parametrize(
    ("system_tokens", "question_tokens"), [(30, 40), (60, 100), (400, 5), (400, 100)]
)
def test_apps_that_share_their_tools_are_no_fault(system_tokens, apps, requests, question_tokens):
    cache = UnlimitedCache()
    for number in range(requests):
        for app in range(apps):
            question = words("q", app, number, tokens=question_tokens + 11 * ((app + number) % 3))
            cache.serve(flat(LEAD, words("app", app, tokens=system_tokens), *TOOLS, question))
    assert breaks(cache) == []


@pytest.mark.parametrize("reply_tokens", [1, 80])
def test_apps_with_one_session_each_are_no_fault(reply_tokens):
    def prompt_of(session, turn, past):
        return flat(LEAD, words("app", session, tokens=300), *TOOLS, history(past))

    assert breaks(chats(prompt_of, reply_tokens=reply_tokens, sessions=8)) == []


def test_each_users_profile_before_the_tools_is_a_fault():
    def prompt_of(session, turn, past):
        return flat(LEAD, SYSTEM, words("user", session, tokens=150), *TOOLS, history(past))

    (found,) = breaks(chats(prompt_of, reply_tokens=80, sessions=8))
    assert (found.kind, found.token, found.requests) == ("changing_text", 705, 7)


def test_sessions_that_get_the_same_tool_results_are_no_fault():
    def prompt_of(session, turn, past):
        results = (words("result", n, tokens=400) if n else q[:20] for n, (q, _) in enumerate(past))
        return flat(LEAD, SYSTEM, *(r + a for r, (_, a) in zip(results, past, strict=True)))

    assert breaks(chats(prompt_of, reply_tokens=30)) == []


def test_a_question_before_its_document_is_a_fault():
    cache = UnlimitedCache()
    for number in range(40):
        question = words("q", number, tokens=30 + number)
        cache.serve(flat(LEAD, SYSTEM[:100], question, words("document", number % 5, tokens=1000)))
    (found,) = breaks(cache)
    assert (found.token, found.requests) == (105, 35)
    assert found.lost_tokens == pytest.approx(35_000, rel=0.03)


def test_trimming_as_advised_is_no_fault():
    def prompt_of(session, turn, past):
        return flat(LEAD, SYSTEM, history(past[4:] if turn >= 6 else past))

    assert breaks(chats(prompt_of, reply_tokens=80)) == []


def test_the_sessions_last_request_is_the_earlier_one(tmp_path):
    cache = UnlimitedCache()
    for number, session in enumerate(["mine", "other", "mine"]):
        cache.serve(flat(LEAD, [number], SYSTEM, words("q", number, tokens=40)), session=session)
    path = record(tmp_path / "r", cache.updates, tokens=True)
    assert analysis.explain(path, "r2").requests[0].divergence.request_id == "r0"


def test_a_long_history_with_a_change_in_every_message():
    cache = UnlimitedCache()
    for turn in range(200, 204):
        cache.serve(flat(SYSTEM, *([turn - n, *words("m", n, tokens=60)] for n in range(turn))))
    found = breaks(cache)
    assert sum(each.lost_tokens for each in found) == pytest.approx(3 * 201 * 61, rel=0.1)
    assert len(found) <= 2


@pytest.mark.parametrize(
    ("prompt_of", "kind"),
    [
        (lambda session, turn, past: flat(LEAD, *(q + a[40:] for q, a in past)), "changed_reply"),
        (lambda session, turn, past: flat(LEAD, [turn], history(past)), "changing_text"),
    ],
)
def test_chats_with_no_system_prompt_have_one_break(prompt_of, kind):
    (found,) = breaks(chats(prompt_of, reply_tokens=100, sessions=20))
    assert (found.kind, found.requests) == (kind, 20 * (TURNS - 1))


def test_each_app_has_its_own_break_even_if_its_sessions_run_in_turn():
    cache = UnlimitedCache()
    for app in range(2):
        for session in range(3):
            turns = [words(app, session, n, tokens=100) for n in range(TURNS)]
            for turn in range(1, TURNS + 1):
                cache.serve(flat(words("app", app, tokens=300), *turns[:turn][-4:]))
    assert [(each.kind, each.requests) for each in breaks(cache)] == [("trimmed_history", 12)] * 2


def test_dropped_thinking_is_known_by_its_place_if_the_input_lacks_the_replies():
    cache = UnlimitedCache()
    steps = [
        (words("thought", n, tokens=90), words("call and result", n, tokens=200)) for n in range(4)
    ]
    for count in range(len(steps) + 1):
        cache.serve(flat(SYSTEM, history(steps[:count])), ends=False)
    cache.serve(flat(SYSTEM, *(rest for _, rest in steps), words("q", tokens=50)), ends=False)
    assert [(each.kind, each.token) for each in breaks(cache)] == [("changed_reply", len(SYSTEM))]


def test_a_reply_that_is_changed_twice_is_still_a_reply():
    def prompt_of(session, turn, past):
        cuts = [50 if turn - n > 2 else 2 for n in range(len(past))]
        return flat(LEAD, SYSTEM, *(q + a[cut:] for (q, a), cut in zip(past, cuts, strict=True)))

    assert [each.kind for each in breaks(chats(prompt_of, reply_tokens=100))] == ["changed_reply"]


@pytest.mark.parametrize("opening", [0, 3, 10])
def test_a_timestamp_is_one_break_whatever_follows_it(opening):
    cache = UnlimitedCache()
    for number in range(100):
        now = [1 + number // 45, 58, 100 + number] if opening > 8 else [100 + number]
        document = words("document", number % 20, tokens=300)
        cache.serve(flat(SYSTEM[:opening], now, document, words("q", number, tokens=30)))
    assert [(each.token, each.requests) for each in breaks(cache)] == [(opening, 80)]


def test_a_sentence_that_two_turns_share_does_not_make_a_large_trim_a_break():
    sentence = words("a stock sentence", tokens=30)
    questions = [
        [*words("start", turn, tokens=20), *sentence, *words("end", turn, tokens=200)]
        for turn in range(7)
    ]
    replies = [words("reply", turn, tokens=80) for turn in range(7)]
    cache = UnlimitedCache()
    for turn in range(7):
        first_kept = 5 if turn == 6 else 0
        past = flat(*(questions[old] + replies[old] for old in range(first_kept, turn)))
        cache.serve([*SYSTEM, *past, *questions[turn]], replies[turn])
    assert breaks(cache) == []
