"""Traffic whose prompts do or do not share their tails, in blocks of 256 tokens."""

import random

from tests.accounting.fleet import Call
from tests.harness.engine import SAMPLED_TOKEN

_REPLY_TOKENS = 6


def _text(pick, least, most=None):
    return pick.choices(range(10, 50_000), k=pick.randint(least, most or least))


def as_calls(prompts, steps_between=12):
    return [Call(steps_between * n, prompt, _REPLY_TOKENS) for n, prompt in enumerate(prompts)]


def rounds(*, system, message, sessions=16, turns=4, reminder=0):
    """Chats under one system prompt. A prompt may end in a reminder, which the next turn drops."""
    pick = random.Random(0)
    lead = _text(pick, system)
    histories = [list(lead) for _ in range(sessions)]
    prompts = []
    for _ in range(turns):
        for history in pick.sample(histories, sessions):
            history += _text(pick, *message)
            prompts.append(history + _text(pick, reminder))
            history += [SAMPLED_TOKEN] * _REPLY_TOKENS
    return prompts


def single_questions(*, prefixes, prefix, question, count=64):
    """Each prompt is one of some prefixes, and a question of its own."""
    pick = random.Random(0)
    texts = [_text(pick, *prefix) for _ in range(prefixes)]
    return [pick.choice(texts) + _text(pick, *question) for _ in range(count)]
