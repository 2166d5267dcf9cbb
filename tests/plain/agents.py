"""Agents' chats in random tokens, with each kind of fault and with the fault fixed."""

import random
from itertools import chain

from tests.plain.unlimited import UnlimitedCache

TURNS = 8


def words(*name, tokens):
    """The same for the same name, so that fixed traffic differs in nothing else."""
    return random.Random(str(name)).choices(range(1000, 150_000), k=tokens)


def flat(*parts):
    return list(chain.from_iterable(parts))


LEAD, SYSTEM = words("lead", tokens=5), words("system", tokens=700)
TOOLS = [words("open", tokens=12) + words(n, tokens=50) + words("end", tokens=60) for n in range(5)]


def chats(prompt_of, *, reply_tokens, sessions=3, with_ids=False, block_size=16):
    """`prompt_of` is given the session, the turn, and each turn's question and reply so far."""
    cache = UnlimitedCache(block_size)
    for turn in range(TURNS):
        for session in range(sessions):
            past = [
                (
                    words("q", session, n, tokens=150 + 7 * n),
                    words("a", session, n, tokens=reply_tokens),
                )
                for n in range(turn + 1)
            ]
            reply = past[-1][1]
            past[-1] = past[-1][0], []
            prompt = prompt_of(session, turn, past)
            cache.serve(prompt, reply, session=f"s{session}" if with_ids else None)
    return cache


def history(past):
    return flat(*chain.from_iterable(past))


def clock(session, turn, past, faulty):
    """Sessions share each minute, so one finds the system prompt cached by another."""
    now = [1 + turn // 4, 58, 100 + turn // 2, 58, 200 + turn] if faulty else [1, 58, 100, 58, 200]
    return flat(LEAD, now, SYSTEM, history(past))


def name_of_any_length(session, turn, past, faulty):
    name = words("name", session, turn, tokens=2 + turn % 3) if faulty else [9, 9, 9]
    return flat(LEAD, SYSTEM, name, history(past))


def long_id(session, turn, past, faulty):
    return flat(LEAD, words("id", faulty and (session, turn), tokens=32), SYSTEM, history(past))


def counter(session, turn, past, faulty):
    marks = (words("mark", session, n, tokens=9) for n in range(turn * faulty + 1))
    return flat(LEAD, SYSTEM, *marks, history(past))


def memory(session, turn, past, faulty):
    notes = [words("memory", session, n, tokens=200) for n in range(turn + 1)]
    if faulty:
        return flat(LEAD, SYSTEM, notes[-1], history(past))
    return flat(LEAD, SYSTEM, *(q + note + a for (q, a), note in zip(past, notes, strict=True)))


def window(session, turn, past, faulty):
    return flat(LEAD, SYSTEM, history(past[-4:] if faulty else past))


def truncation(session, turn, past, faulty):
    old = len(past) - 3 if faulty else 0
    cut = [([*q[:40], 5, 6, 7] if n < old else q, a) for n, (q, a) in enumerate(past)]
    return flat(LEAD, SYSTEM, history(cut))


def shuffle(session, turn, past, faulty):
    tools = random.Random(f"{session} {turn}").sample(TOOLS, len(TOOLS)) if faulty else TOOLS
    return flat(LEAD, SYSTEM, *tools, history(past))


def _replies(change):
    def prompt_of(session, turn, past, faulty):
        return flat(LEAD, SYSTEM, *(q + (change(a) if faulty and a else a) for q, a in past))

    return prompt_of


def reminder(session, turn, past, faulty):
    text = words("reminder", tokens=300)
    *old, (question, _) = past
    return flat(LEAD, SYSTEM, *(q + text * (not faulty) + a for q, a in old), question, text)


PROMPT_FAULTS = [
    (clock, "changing_text", "replaced"),
    (name_of_any_length, "changing_text", "replaced"),
    (long_id, "changing_text", "replaced"),
    (memory, "changing_text", "replaced"),
    (counter, "added_text", "inserted"),
    (window, "trimmed_history", "removed"),
    (truncation, "trimmed_history", "removed"),
    (shuffle, "reordered", None),
]
REPLY_FAULTS = [
    (_replies(lambda reply: reply[120:]), "changed_reply", "removed"),
    (_replies(lambda reply: [9, *reply[1:]]), "changed_reply", "replaced"),
    (
        _replies(lambda reply: flat(*([9, *reply[n : n + 5]] for n in range(0, 200, 5)))),
        "changed_reply",
        None,
    ),
    (reminder, "dropped_tail", "removed"),
]


def stamped_questions(count, *, fields=1, session=None, system=SYSTEM, cache=None):
    """Single questions. The first `fields` of two places in the system prompt change each time."""
    cache = cache or UnlimitedCache()
    for number in range(count):
        first, second = (words(n, number * (n < fields), tokens=4) for n in range(2))
        question = words("question", number, tokens=30)
        cache.serve(flat(LEAD, first, system[:90], second, system[90:], question), session=session)
    return cache
