"""Chats with each kind of fault and with it fixed, on real schedulers with small caches."""

import contextlib

from tests.accounting.corpus.score import ScriptedEngine
from tests.accounting.published import recording
from tests.harness.groups import full, mamba, sliding
from tests.plain import agents
from tests.plain.agents import LEAD, SYSTEM, flat, history, words

TURNS = 6
MODELS = {
    "full": lambda: ([full(16)], {}),
    "window": lambda: ([sliding(16, 128), full(16)], dict(retention=256)),
    "mamba": lambda: ([mamba(64), full(64)], {}),
}


def two_fields(session, turn, past, faulty):
    first, second = (words(name, faulty and (session, turn), tokens=5) for name in "ab")
    return flat(LEAD, SYSTEM[:100], first, SYSTEM[100:150], second, SYSTEM[150:], history(past))


def counter(session, turn, past, faulty):
    marks = [words("mark", session, n, tokens=9) for n in range(turn + 1)]
    if faulty:
        return flat(LEAD, SYSTEM, *marks, history(past))
    return flat(LEAD, SYSTEM, *(q + mark + a for (q, a), mark in zip(past, marks, strict=True)))


def retrieved_text(session, turn, past, faulty):
    """Single questions, whose own documents stand before or after the instructions."""
    found = words("found", session, turn, tokens=200)
    parts = (found, SYSTEM[100:]) if faulty else (SYSTEM[100:], found)
    return flat(LEAD, SYSTEM[:100], *parts, past[-1][0])


def reminder(session, turn, past, faulty):
    """The best fix sends the reminder once, before the history."""
    if faulty:
        return agents.reminder(session, turn, past, faulty)
    return flat(LEAD, SYSTEM, words("reminder", tokens=300), agents.history(past))


FAULTS = {
    "a clock": agents.clock,
    "a name of any length": agents.name_of_any_length,
    "a long id": agents.long_id,
    "two fields": two_fields,
    "a counter": counter,
    "a memory": agents.memory,
    "retrieved text": retrieved_text,
    "shuffled tools": agents.shuffle,
    "dropped thinking": agents.REPLY_FAULTS[0][0],
    "a reminder": reminder,
}


def serve(fault, model, blocks, *, faulty, sessions=6, servers=1, path=None):
    """Returns the prompt tokens and the computed ones. Sessions take turns in a changing order."""
    tokens = computed = 0
    groups, options = MODELS[model]()
    with contextlib.ExitStack() as stack:
        engines = [
            stack.enter_context(ScriptedEngine(groups, blocks=blocks, max_len=8192, **options))
            for _ in range(servers)
        ]
        for turn in range(TURNS):
            order = sorted(range(sessions), key=lambda each: words(each, turn, tokens=1))
            for number, session in enumerate(order):
                past = [
                    (words("q", session, n, tokens=150 + 7 * n), words("a", session, n, tokens=200))
                    for n in range(turn + 1)
                ]
                reply = past[-1][1]
                past[-1] = past[-1][0], []
                prompt = FAULTS[fault](session, turn, past, faulty)
                engine = engines[number % servers]
                engine.say(prompt, reply, f"s{session}t{turn}", session_id=f"s{session}")
                tokens += len(prompt)
                computed += len(prompt) - sum(engine.serve().values())
    if path:
        path.unlink(missing_ok=True)
        recording(path, *engines, tokens=True)
    return tokens, computed
