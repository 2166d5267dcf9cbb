"""Faults that people have reported in public, rebuilt from their descriptions.

Each is named by its GitHub repository and number. An unlimited cache gives the real gain.
"""

import random

import pytest

from tests.plain.agents import LEAD, SYSTEM, chats, flat, history, words
from tests.plain.made_up import record
from tests.plain.unlimited import UnlimitedCache
from vllm_kvevents import analysis


def served(prompts):
    cache = UnlimitedCache()
    for prompt in prompts:
        cache.serve(prompt)
    return cache


def with_notes(past, note_of):
    """The history, with each turn's note kept after its question."""
    return history(
        [(flat(asked, note_of(turn)), reply) for turn, (asked, reply) in enumerate(past)]
    )


def a_nudge_ends_the_system_prompt(is_fixed):  # ranxianglei/billion-context 1
    def prompt_of(session, turn, past):
        def nudge(turn):
            return words("nudge", session, turn, tokens=400 if turn % 3 == 2 else 45)

        if is_fixed:
            return flat(LEAD, SYSTEM, with_notes(past, nudge))
        return flat(LEAD, SYSTEM, nudge(turn), history(past))

    return chats(prompt_of, reply_tokens=120, sessions=6)


def a_row_stands_between_fixed_sections(is_fixed):  # matt-house-e/accrue 115
    def prompt(row):
        data, results = words("row", row, tokens=40 + 7 * row), words("prior", row, tokens=30)
        fields, reminder = words("fields", tokens=700), words("reminder", tokens=90)
        rest = (fields, reminder, data, results) if is_fixed else (data, fields, results, reminder)
        return flat(SYSTEM[:200], *rest, LEAD)

    return served(map(prompt, range(30)))


def fixed_sections_follow_the_history(is_fixed):  # agentforce314/clawcodex 816
    def prompt_of(session, turn, past):
        guides, project = words("guides", tokens=2500), words("project", session, tokens=600)

        def status(turn):
            return words("status", session, turn, tokens=35)

        if is_fixed:
            return flat(LEAD, SYSTEM, guides, project, with_notes(past, status))
        return flat(LEAD, SYSTEM, history(past), status(turn), project, guides)

    return chats(prompt_of, reply_tokens=120, sessions=6)


def each_command_has_its_prompt_before_the_files(is_fixed):  # karthink/gptel 1110
    def prompt(number):
        command = random.Random(number).randrange(8)
        parts = [words("command", command, tokens=50 + 20 * command)]
        parts.append(words("files", number // 6, tokens=5000))
        return flat(LEAD, *(parts[::-1] if is_fixed else parts), words(number, tokens=90))

    return served(map(prompt, range(36)))


def retrieved_text_is_in_the_system_prompt(is_fixed):  # open-webui/open-webui 25150
    def prompt_of(session, turn, past):
        def chunks(turn):
            keys = random.Random(f"{session} {turn}").sample(range(400), 3)
            return flat(*(words("chunk", key, tokens=130) for key in keys))

        if is_fixed:
            return flat(LEAD, SYSTEM, with_notes(past, chunks))
        return flat(LEAD, SYSTEM, chunks(turn), history(past))

    return chats(prompt_of, reply_tokens=120, sessions=6)


def a_judge_has_the_criterion_before_the_answers(is_fixed):  # bastani-inc/atomic 2493
    def prompt(pair, criterion):
        answers, scale = words("answers", pair, tokens=1500), words("scale", tokens=300)
        asked = words("criterion", criterion, tokens=70)
        return flat(LEAD, *((scale, answers, asked) if is_fixed else (asked, answers, scale)))

    return served(prompt(pair, criterion) for pair in range(12) for criterion in range(3))


def grounding_precedes_the_persona(is_fixed):  # letuhao/lore-weave 298
    def prompt_of(session, turn, past):
        stable, persona = words("book", session, tokens=300), words("persona", tokens=2000)

        def volatile(turn):
            return words("scene", session, turn, tokens=150 + 20 * turn)

        if is_fixed:
            return flat(LEAD, persona, stable, with_notes(past, volatile))
        return flat(LEAD, stable, volatile(turn), persona, history(past))

    return chats(prompt_of, reply_tokens=120, sessions=6)


def lore_floats_two_turns_from_the_end(is_fixed):  # SillyTavern/SillyTavern 5852
    def prompt_of(session, turn, past):
        def lore(turn):
            return words("lore", session, turn // 3, tokens=250)

        if is_fixed:
            notes = with_notes(past, lambda turn: [] if turn % 3 else lore(turn))
            return flat(LEAD, SYSTEM, notes)
        return flat(LEAD, SYSTEM, history(past[:-2]), lore(turn), history(past[-2:]))

    return chats(prompt_of, reply_tokens=120, sessions=6)


def a_session_s_sections_lie_among_fixed_ones(is_fixed):  # getkimchi/kimchi 574
    def prompt_of(session, turn, past):
        mode, folder = words("mode", session % 3, tokens=200), words("env", session, tokens=80)
        rules, skills = words("rules", tokens=900), words("skills", tokens=1400)
        parts = (rules, skills, mode, folder) if is_fixed else (mode, rules, folder, skills)
        return flat(SYSTEM[:60], *parts, history(past))

    return chats(prompt_of, reply_tokens=120, sessions=12)


def the_minute_and_the_sender_precede_the_history(is_fixed):  # sipeed/picoclaw 3321
    def prompt_of(session, turn, past):
        def context(turn):
            minute = words("minute", turn // 2, tokens=7)
            return flat(minute, words("runtime", tokens=25), words("sender", session, tokens=12))

        if is_fixed:
            return flat(LEAD, SYSTEM, with_notes(past, context))
        return flat(LEAD, SYSTEM, context(turn), history(past))

    return chats(prompt_of, reply_tokens=120, sessions=6)


@pytest.mark.parametrize(
    "traffic",
    [
        a_nudge_ends_the_system_prompt,
        a_row_stands_between_fixed_sections,
        fixed_sections_follow_the_history,
        each_command_has_its_prompt_before_the_files,
        retrieved_text_is_in_the_system_prompt,
        a_judge_has_the_criterion_before_the_answers,
        grounding_precedes_the_persona,
        lore_floats_two_turns_from_the_end,
        a_session_s_sections_lie_among_fixed_ones,
        the_minute_and_the_sender_precede_the_history,
    ],
)
def test_one_line_has_the_real_gain(tmp_path, traffic):
    faulty, fixed = traffic(False), traffic(True)
    check = analysis.check(record(tmp_path / "r", faulty.updates, tokens=True), since="all")
    points = [100 * action.saved_tokens / check.prompt_tokens for action in check.actions]
    real = 100 * (faulty.computed_tokens - fixed.computed_tokens) / check.prompt_tokens
    assert points == [pytest.approx(real, abs=2.5)]
