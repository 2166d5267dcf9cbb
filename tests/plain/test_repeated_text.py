"""Faults that no rule names, found by their repeated text. An unlimited cache gives the truth."""

import random

import pytest
from msgspec.structs import replace

from tests.plain.agents import LEAD, SYSTEM, chats, flat, history, reminder, words
from tests.plain.made_up import HOSTILE, batch, record
from tests.plain.prompts import request
from tests.plain.unlimited import UnlimitedCache
from vllm_kvevents import analysis
from vllm_kvevents._sandbox.launch import MODEL_DIR


@pytest.fixture
def checked(tmp_path):
    def check(cache, **options):
        path = record(tmp_path / str(id(cache)), cache.updates, tokens=True)
        return analysis.check(path, since="all", **options)

    return check


def served(prompts, **options):
    cache = UnlimitedCache()
    for prompt in prompts:
        cache.serve(prompt, **options)
    return cache


def attached_file(is_fixed):
    def prompt_of(session, turn, past):
        *old, (question, _) = past
        file = words("file", session, tokens=2000)
        parts = (file, history(old)) if is_fixed else (history(old), file)
        return flat(LEAD, SYSTEM[:100], *parts, question)

    return chats(prompt_of, reply_tokens=120)


def instructions_after_the_history(is_fixed):
    def prompt_of(session, turn, past):
        if is_fixed:
            return flat(LEAD, SYSTEM, words("reminder", tokens=300), history(past))
        return reminder(session, turn, past, faulty=True)

    return chats(prompt_of, reply_tokens=120)


def two_tasks_on_one_transcript(is_fixed):
    def prompt(number, task):
        parts = [words(task, tokens=60), words("transcript", number, tokens=2000 + 30 * number)]
        return flat(LEAD, *(parts[::-1] if is_fixed else parts))

    return served(prompt(number, task) for number in range(10) for task in ("title", "summary"))


def utterance_before_labels(is_fixed):
    def prompt(number):
        parts = [words(number, tokens=6 + number), words("labels", tokens=1200)]
        return flat(SYSTEM[:30], *(parts[::-1] if is_fixed else parts), LEAD)

    return served(map(prompt, range(40)))


def five_of_twelve_tools(is_fixed):
    def prompt_of(session, turn, past):
        chosen = sorted(random.Random(f"{session} {turn}").sample(range(12), 5))
        tools = (
            words("tool", number, tokens=120) for number in (range(12) if is_fixed else chosen)
        )
        return flat(LEAD, *tools, SYSTEM, history(past))

    return chats(prompt_of, reply_tokens=120, sessions=6)


def five_tools_in_one_chat_after_another(is_fixed):
    cache, pick = UnlimitedCache(), random.Random(1)
    for session in range(8):
        past = []
        for turn in range(4):
            chosen = sorted(pick.sample(range(12), 5))
            tools = (words("tool", n, tokens=120) for n in (range(12) if is_fixed else chosen))
            past += words(session, turn, tokens=40)
            reply = words("reply", session, turn, tokens=60)
            cache.serve(flat(LEAD, *tools, SYSTEM, past), reply)
            past += reply
    return cache


def short_keys_shuffled_in_every_tool(is_fixed):
    def prompt(number):
        parts = []
        for tool in range(10):
            keys = [words("key", tool, key, tokens=9) for key in range(5)]
            random.Random(f"{tool} {is_fixed or number}").shuffle(keys)
            parts += words("tool", tool, tokens=20), *keys
        return flat(SYSTEM[:100], *parts, words(number, tokens=80))

    return served(map(prompt, range(20)))


def a_profile_first(is_fixed):
    def prompt_of(session, turn, past):
        parts = [words("user", session, tokens=300), SYSTEM]
        return flat(LEAD, *(parts[::-1] if is_fixed else parts), history(past[:2]))

    return chats(prompt_of, reply_tokens=40, sessions=12)


def a_title_is_made_of_each_chat(is_fixed):
    cache = UnlimitedCache()
    for session in range(20):
        chat = words(session, tokens=100)
        reply = words("reply", session, tokens=600)
        cache.serve(flat(LEAD, SYSTEM, chat), reply)
        task = words("title", tokens=60)
        cache.serve(flat(LEAD, *((SYSTEM, chat, reply, task) if is_fixed else (task, chat, reply))))
    return cache


def passages_before_the_rules(is_fixed):
    def prompt(number):
        keys = random.Random(number).sample(range(60), 3)
        parts = [flat(*(words("passage", key, tokens=150) for key in keys)), SYSTEM]
        return flat(LEAD, *(parts[::-1] if is_fixed else parts), words(number, tokens=30))

    return served(map(prompt, range(100)))


@pytest.mark.parametrize(
    ("traffic", "kind"),
    [
        (attached_file, None),
        (instructions_after_the_history, "dropped_tail"),
        (two_tasks_on_one_transcript, "changing_text"),
        (utterance_before_labels, "changing_text"),
        (five_of_twelve_tools, "varying_selection"),
        (five_tools_in_one_chat_after_another, "varying_selection"),
        (short_keys_shuffled_in_every_tool, "reordered"),
        (a_profile_first, "changing_text"),
        (a_title_is_made_of_each_chat, "changing_text"),
        (passages_before_the_rules, "changing_text"),
    ],
)
def test_one_cause_is_one_line_with_the_real_gain(checked, traffic, kind):
    faulty, fixed = traffic(False), traffic(True)
    check = checked(faulty)
    (action,) = check.actions
    gain = faulty.computed_tokens - fixed.computed_tokens
    assert action.saved_tokens == pytest.approx(gain, abs=0.025 * check.prompt_tokens)
    assert not action.at_most
    costliest = max(action.breaks, key=lambda found: found.lost_tokens)
    assert costliest.kind == (kind or "moved_text")
    assert checked(fixed).healthy


@pytest.mark.parametrize("traffic", [attached_file, instructions_after_the_history])
def test_at_most_in_a_report_is_a_bound(cli, tmp_path, traffic):
    faulty, fixed = traffic(False), traffic(True)
    path = record(tmp_path / "r", faulty.updates, tokens=True)
    (found,) = analysis.report(path, since="all").diagnosis.breaks
    # The rest is what the three conversations share, which is no part of this break.
    assert found.most_tokens >= faulty.computed_tokens - fixed.computed_tokens - 600
    assert f"{found.most_tokens:,}" in cli.text("report", path, "--since", "all")


@pytest.mark.parametrize("passages", [20, 200, 2000])
def test_retrieved_passages_are_repeated_but_no_fault(checked, passages):
    pick = random.Random(0)

    def prompt(number):
        texts = (words("passage", key, tokens=150) for key in pick.sample(range(passages), 3))
        return flat(SYSTEM, *texts, words(number, tokens=40))

    check = checked(served(map(prompt, range(150))))
    assert check.repeated_tokens > 0.02 * check.prompt_tokens
    assert (check.actions, check.healthy) == ([], True)


def test_texts_from_a_few_words_are_no_reordering_of_each_other(checked):
    vocabulary = [words(number, tokens=6) for number in range(10)]
    texts = (flat(*random.Random(number).choices(vocabulary, k=500)) for number in range(40))
    assert checked(served(flat(SYSTEM, text) for text in texts)).actions == []


def test_a_stub_in_place_of_the_first_tool_result_is_a_trim_too(checked):
    def prompt(turn):
        results = [words(n, tokens=300) if n >= turn - 3 else LEAD * 2 for n in range(turn + 1)]
        return flat(SYSTEM, *(words("call", n, tokens=50) + results[n] for n in range(turn + 1)))

    (action,) = checked(served(map(prompt, range(20)))).actions
    assert [(found.kind, found.requests) for found in action.breaks] == [("trimmed_history", 16)]


def test_repeated_tokens_are_those_in_a_run_that_was_seen_before(checked):
    prompts, seen, repeated = [], set(), 0
    for number in range(30):
        parts = (words(random.Random(f"{number} {n}").randrange(40), tokens=32) for n in range(8))
        prompts.append(flat(words("own", number, tokens=16), *parts))
        runs = {start: tuple(prompts[-1][start : start + 16]) for start in range(257)}
        repeated += len(
            {start + n for start, run in runs.items() if run in seen for n in range(16)}
        )
        seen.update(runs.values())
    check = checked(served(prompts))
    assert check.repeated_tokens == pytest.approx(repeated, abs=0.01 * check.prompt_tokens)
    assert sum(app.repeated_tokens for app in check.apps) == check.repeated_tokens


def test_repeated_text_that_nothing_explains_is_shown(checked):
    def prompt(number):
        shared = words("contract", tokens=900) if number in (3, 11) else []
        return flat(SYSTEM, words(number, tokens=100 + number), shared, words(-number, tokens=60))

    check = checked(served(map(prompt, range(20))))
    assert (check.actions, check.healthy) == ([], False)
    assert check.unexplained_tokens == pytest.approx(900, abs=32)
    assert "at token 811 of the request r11" in check.notes[0]


def test_many_breaks_of_one_request_each_are_not_healthy(checked):
    def prompt(number, version):
        text = words("system", number, tokens=1500)
        field = 200 + 40 * number
        question = words(number, version, tokens=40)
        return flat(text[:field], words(version, tokens=4), text[field:], question)

    check = checked(served(prompt(number, version) for number in range(8) for version in "ab"))
    assert (check.actions, check.healthy) == ([], False)
    assert check.unexplained_tokens == pytest.approx(check.repeated_tokens, rel=0.02)


def test_apps_have_lines_and_rows_of_their_own(checked):
    def prompt(number):
        app = number % 3
        field = words(number, tokens=5) if app else LEAD
        system = words("app", app, tokens=400)
        return flat(system[:200], field, system[200:], words("q", number, tokens=30))

    check = checked(served(map(prompt, range(60))))
    assert [action.whose for action in check.actions] == ["19 of 60 requests"] * 2
    assert [app.requests for app in check.apps] == [20, 20, 20]
    assert [app.repeated_tokens > 19 * 190 for app in check.apps] == [True, True, False]
    assert sorted(action.first_seen for action in check.actions) == [4, 5]


def test_each_of_several_small_apps_has_its_line(checked):
    def prompt(number):
        app = number % 5
        system = words("app", app, tokens=600)
        field = words(number if app < 3 else 0, tokens=5)
        return flat(system[: 100 * app + 100], field, system[300:], words(number, tokens=30))

    check = checked(served(map(prompt, range(100))))
    assert [action.whose for action in check.actions] == ["19 of 100 requests"] * 3


def test_a_tokenizer_names_the_app_and_shows_the_whole_line(cli, tmp_path):
    def prompt(number):
        rules = "Answer briefly, and never guess. " * 10
        text = f"You are the support agent {HOSTILE[:-1]}.\n"
        text += f"Weather: {chr(0x6674 + number)} now\n{rules}"
        return list(f"{text}\n{chr(0x41 + number) * 50}".encode())

    path = record(tmp_path / "r", served(map(prompt, range(12))).updates, tokens=True)
    check = analysis.check(path, since="all", tokenizer=MODEL_DIR)
    (diff,) = check.actions[0].diffs
    assert (diff.earlier, diff.this) == (chr(0x6674 + 10), chr(0x6674 + 11))
    assert diff.line == f"Weather: {chr(0x6674 + 11)} now"
    assert diff.costs.startswith("Answer briefly")
    assert check.apps[0].name.startswith('"You are the support agent')
    text = cli.text("check", path, "--since", "all", "--tokenizer", MODEL_DIR)
    assert "\x1b" not in text and "\N{REPLACEMENT CHARACTER}" not in text
    assert "support" not in cli.text("check", path, "--since", "all", "--json")


@pytest.mark.parametrize("reply", [(7,), words("reply", tokens=80)], ids=["a label", "a summary"])
def test_overlapping_chunks_of_a_text_get_no_line(checked, reply):
    book = words("book", tokens=30_000)
    chunks = (book[start : start + 800] for start in range(0, len(book) - 800, 600))
    check = checked(served((flat(SYSTEM[:200], chunk, LEAD) for chunk in chunks), reply=reply))
    assert (check.actions, check.healthy) == ([], True)


def test_the_sessions_of_an_app_without_a_system_prompt_share_a_line(checked):
    def completions(is_fixed):
        for number in range(60):
            file = words("file", number // 10, tokens=3000)
            typed = words("typed", number // 10, tokens=90)[: 9 * (number % 10)]
            before, after = flat(file[:2000], typed), file[2000:]
            yield flat(after, before) if is_fixed else flat(before, after)

    today, fixed = served(completions(False)), served(completions(True))
    (action,) = checked(today).actions
    gain = today.computed_tokens - fixed.computed_tokens
    assert action.saved_tokens == pytest.approx(gain, rel=0.05)


def test_instructions_that_always_hit_are_computed_once_the_document_is_first(checked):
    def graded_essays(is_fixed):
        cache = UnlimitedCache()
        for number in range(200):
            if number == 50:  # the input starts here
                cache.updates, cache.computed_tokens = [], 0
            parts = [words("rule", number % 5, tokens=200), words(number // 5, tokens=1200)]
            cache.serve(flat(SYSTEM[:100], *(parts[::-1] if is_fixed else parts), LEAD))
        return cache

    today, fixed = graded_essays(False), graded_essays(True)
    (action,) = checked(today).actions
    gain = today.computed_tokens - fixed.computed_tokens
    assert action.saved_tokens == pytest.approx(gain, rel=0.04)


def test_an_app_stays_one_when_a_prompt_comes_during_another_prompts_prefill(tmp_path):
    def stamped(number, hit=16):
        tokens = flat(SYSTEM[:20], words("time", number, tokens=6), SYSTEM[26:400])
        return request(f"r{number}", tokens + words("chat", number, tokens=320), hit=hit)

    def in_two_chunks(update):
        reused, store, ending = update.batch.events
        hashes, tokens = store.block_hashes, store.token_ids
        first = replace(store, block_hashes=hashes[:30], token_ids=tokens[:480], extra_keys=None)
        second = replace(first, block_hashes=hashes[30:], token_ids=tokens[480:])
        return batch(reused, first), batch(replace(second, parent_block_hash=hashes[29]), ending)

    first_chunk, second_chunk = in_two_chunks(stamped(10))
    updates = [stamped(0, hit=0), *map(stamped, range(1, 10))]
    updates += [first_chunk, stamped(11), second_chunk, *map(stamped, range(12, 20))]
    check = analysis.check(record(tmp_path / "run", updates, tokens=True), since="all")
    assert [app.requests for app in check.apps] == [20]


@pytest.mark.parametrize("apps", [2, 4])
def test_apps_whose_prompts_open_with_a_session_have_a_line_each(checked, apps):
    def prompt(number):
        session = words("session", number, tokens=150)
        return flat(
            LEAD, session, words("app", number % apps, tokens=500), words(number, tokens=30)
        )

    check = checked(served(map(prompt, range(40 * apps))))
    assert [action.whose for action in check.actions] == [f"39 of {40 * apps} requests"] * apps


@pytest.mark.parametrize(("step", "lines"), [(300, 4), (0, 1)])
def test_openings_that_always_hit_are_of_users_only_if_they_break_at_one_place(
    checked, step, lines
):
    cache = UnlimitedCache()
    for number in range(200):
        if number == 40:  # the input starts here
            cache.updates = []
        opening = words("opening", number % 4, tokens=320 + step * (number % 4))
        rest = words("rest", number % 4, tokens=600)
        cache.serve(flat(opening, words("time", number, tokens=6), rest, words(number, tokens=30)))
    assert len(checked(cache).actions) == lines


def test_three_faulty_apps_among_twenty_have_a_line_each(checked):
    def prompt(number):
        app = number % 20
        system = words("app", app, tokens=1500)
        field = words(number if app < 3 else 0, tokens=5)
        return flat(system[: 100 * app + 100], field, system[300:], words(number, tokens=30))

    check = checked(served(map(prompt, range(300))))
    assert [action.whose for action in check.actions] == ["14 of 300 requests"] * 3


@pytest.mark.parametrize("first_seen", [0, 30])
@pytest.mark.parametrize(("header_tokens", "block_size"), [(40, 16), (70, 64)])
def test_a_chat_templates_long_header_does_not_make_three_apps_one(
    checked, header_tokens, block_size, first_seen
):
    def fleet(fixed_app=None):
        cache = UnlimitedCache(block_size)
        for number in range(180):
            if number == first_seen:
                cache.updates, cache.computed_tokens = [], 0
            app = number % 3
            parts = [words("app", app, tokens=600 + 400 * app), words("own", number, tokens=150)]
            is_sound = app in (2, fixed_app)
            header = words("header", tokens=header_tokens)
            cache.serve(
                flat(header, *(parts if is_sound else parts[::-1]), words(number, tokens=70))
            )
        return cache

    today = fleet()
    check = checked(today)
    gains = [today.computed_tokens - fleet(app).computed_tokens for app in (1, 0)]
    assert [action.saved_tokens for action in check.actions] == pytest.approx(gains, rel=0.05)
    assert [app.requests for app in check.apps] == [(180 - first_seen) // 3] * 3
