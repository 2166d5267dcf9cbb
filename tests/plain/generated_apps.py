"""Seeded apps whose prompts are made of parts with different lifetimes, in any order.

The best order is known: the longest-lived parts come first, and then the history. A part that lives
for a turn or a request is appended to the history, and stays there.
"""

import heapq
import itertools
import math
import random
from typing import NamedTuple

LIFETIMES = ("fixed", "user", "session", "history", "turn", "request")
# For each lifetime: how many parts an app may have, and the least and the most tokens of one.
_PARTS = {
    "fixed": ((1, 1, 2, 3), 20, 1500),
    "user": ((0, 0, 1, 2), 8, 600),
    "session": ((0, 0, 1, 2), 6, 2000),
    "turn": ((0, 0, 1), 6, 400),
    "request": ((0, 0, 1), 6, 400),
}
_HEADER = [900, 901, 198]
_REQUESTS_PER_SECOND = 5


class Part(NamedTuple):
    lifetime: str
    name: int
    tokens: int
    varies_in_length: bool


class Call(NamedTuple):
    time: float
    session: int
    prompt: list[int]
    reply: list[int]


class App:
    """A sound app has its parts in the best order, and may also retrieve passages."""

    def __init__(self, seed, *, is_sound=False):
        pick = random.Random(f"app {seed}")
        self.seed = seed
        self.header = _HEADER  # the chat template's
        self.parts = [Part("history", 0, 0, False)]
        for lifetime, (counts, least, most) in _PARTS.items():
            for _ in range(pick.choice(counts)):
                tokens = round(math.exp(pick.uniform(math.log(least), math.log(most))))
                varies = lifetime != "fixed" and pick.random() < 0.5
                self.parts.append(Part(lifetime, len(self.parts), tokens, varies))
        pick.shuffle(self.parts)
        if is_sound:
            self.parts = self._best_order()
        self.is_sound = is_sound
        self.turns = pick.choice([1, 1, 3, 6])
        self.steps = pick.choice([1, 1, 2]) if self.turns > 1 else 1  # the requests of a turn
        self.users = pick.choice([5, 20, 100])
        self.passages = pick.choice([0, 30, 300, 3000]) if is_sound else 0

    def __repr__(self):
        parts = " ".join(f"{p.lifetime}:{p.tokens}{'~' * p.varies_in_length}" for p in self.parts)
        return f"{parts} | {self.turns}x{self.steps}, {self.users} users, {self.passages} passages"

    def calls(self, count, *, is_fixed=False):
        """The first calls, in order of time. Fixing the app changes nothing but the order."""
        pick = random.Random(f"traffic {self.seed}")
        sessions = itertools.count()
        coming = [(0.0, next(sessions), None)]
        for _ in range(count):
            time, session, requests = heapq.heappop(coming)
            if requests is None:
                wait = pick.expovariate(_REQUESTS_PER_SECOND / (self.turns * self.steps))
                heapq.heappush(coming, (time + wait, next(sessions), None))
                is_best = is_fixed or self.is_sound
                requests = list(self._session(session, pick.randrange(self.users), is_best))
            yield Call(time, session, *requests.pop(0))
            if requests:
                heapq.heappush(coming, (time + pick.uniform(5, 8), session, requests))

    def _session(self, session, user, is_best):
        pick = random.Random(f"{self.seed} {session}")
        history = []
        for turn, step in itertools.product(range(self.turns), range(self.steps)):
            owners = dict(fixed=0, user=user, session=session, turn=(session, turn))
            owners["request"] = (session, turn, step)
            for number in pick.sample(range(self.passages), 3) if self.passages else ():
                history = history + self._text(("passage", number), 150)
            history = history + self._text(owners["request"], pick.randint(15, 80))
            prompt = list(self.header)
            for part in self._best_order() if is_best else self.parts:
                if part.lifetime == "history":
                    start = len(prompt)
                    prompt += history
                elif not (is_best and part.lifetime == "turn" and step):
                    name = (part.name, owners[part.lifetime])
                    share = (
                        random.Random(str(name)).uniform(0.5, 1.5) if part.varies_in_length else 1
                    )
                    prompt += self._text(name, round(share * part.tokens))
            reply = self._text(("reply", owners["request"]), pick.randint(20, 120))
            yield prompt, reply
            history = (prompt[start:] if is_best else history) + reply

    def _best_order(self):
        return sorted(self.parts, key=lambda part: LIFETIMES.index(part.lifetime))

    def _text(self, name, tokens):
        return random.Random(f"{self.seed} {name}").choices(range(1000, 150_000), k=tokens)
