"""Chats on several real schedulers, among which some prompts are changed in a known way."""

import contextlib
import itertools
import random
from typing import NamedTuple

from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from tests.harness.engine import SAMPLED_TOKEN, Engine
from tests.harness.groups import full, sliding
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, StreamId, Synced

KINDS = [
    "replace",
    "insert",
    "remove",
    "swap",
    "shuffle",
    "salt",
    "adapter",
    "media",
    "hashing",
    "below_one_block",
    "speculation",
    "skipped_cache",
]
EDITS = {"replace", "insert", "remove"}
VOCABULARY = 50_000
# Every turn ends and starts alike, as under a chat template.
USER, ASSISTANT = [1, 2, 3], [4, 5, 1, 6, 3]


class Expected(NamedTuple):
    reason: str
    request_id: str
    token: int


class Fleet:
    """The ordinary servers take chats at random. Each of the others has one oddity."""

    def __init__(self, stack, seed):
        def server(groups, **options):
            settings = {"report_reuse": options.pop("report_reuse", "requested")}
            options = {"blocks": 600, "max_len": 2048, "budget": 256, **options}
            return stack.enter_context(Engine(groups, settings=settings, **options))

        self.pick = random.Random(seed)
        self.special = {
            "hashing": server([full(16)], hash_algorithm="sha256_cbor"),
            "below_one_block": server([full(128)]),
            "speculation": server([full(16)], draft_tokens=2),
        }
        self.ordinary = [
            server([full(16)]),
            server([full(16)], report_reuse="all"),
            server([sliding(16, 64), full(16)], blocks=1200, retention=None),
        ]
        engines = [*self.ordinary, *self.special.values()]
        self.streams = {engine: StreamId(f"server-{n}") for n, engine in enumerate(engines)}
        self.updates = [Synced(stream) for stream in self.streams.values()]
        self.expected = {}  # by request id. None for an ordinary request
        self._names = (f"request-{number}" for number in itertools.count())
        self._systems = [self.words(100, 300) for _ in range(4)]
        self._chats = []

    def words(self, least, most):
        return self.pick.choices(range(100, VOCABULARY), k=self.pick.randint(least, most))

    def send(self, tokens, expected=None, *, engine=None, outputs=1, **options):
        engine = engine or self.pick.choice(self.ordinary)
        name = next(self._names)
        self.expected[name] = expected
        engine.add(tokens, name=name, outputs=outputs, **options)
        while engine.busy:
            engine.advance()
        stream = self.streams[engine]
        self.updates += [Batch(stream, 0, decode(payload)) for payload in engine.receive()]
        return name

    def chat(self, may_retry=False):
        """Send a first question or a next turn, sometimes twice. Returns its id and tokens."""
        pick = self.pick
        is_first = not self._chats or pick.random() < 0.4
        history = pick.choice(self._systems) if is_first else self._chats.pop(0)
        tokens = history + USER + self.words(80, 200) + ASSISTANT
        outputs = pick.choice((1, 1, 5, 40))
        name = self.send(tokens, outputs=outputs)
        if may_retry and pick.random() < 0.2:
            self.send(tokens)
        if len(tokens) < 900:
            self._chats.append(tokens + [SAMPLED_TOKEN] * outputs)
        return name, tokens

    def change(self, kind):
        """Send an ordinary request, some more traffic, and then a changed copy of that request."""
        if (kind in self.special and kind != "hashing") or kind == "media":
            getattr(self, f"_{kind}")()
            return
        name, tokens = self.chat()
        for _ in range(self.pick.randrange(2)):
            self.chat(may_retry=True)
        if kind in EDITS or kind in ("swap", "shuffle"):
            changed = self._edit(kind, tokens) if kind in EDITS else self._reorder(kind, tokens)
            token = next(
                at for at, (a, b) in enumerate(zip(tokens, changed, strict=False)) if a != b
            )
            self.send(changed, Expected("edited" if kind in EDITS else "reordered", name, token))
            return
        options = {
            "salt": {"cache_salt": name},
            "adapter": {"lora_request": LoRARequest(name, 1, f"/adapters/{name}")},
            "hashing": {"engine": self.special["hashing"]},
            "skipped_cache": {"sampling": {"prompt_logprobs": 1}},
        }
        self.send(tokens, Expected(kind, name, 0), **options[kind])

    def _edit(self, kind, tokens):
        at = self.pick.randrange(len(tokens) - 110)
        removed = 0 if kind == "insert" else self.pick.randint(1, 40)
        added = [] if kind == "remove" else self.words(1, 40)
        return tokens[:at] + added + tokens[at + removed :]

    def _reorder(self, kind, tokens):
        count = 2 if kind == "swap" else 4
        lengths = [self.pick.randint(12, (len(tokens) - 60) // count) for _ in range(count)]
        first = self.pick.randrange(len(tokens) - 50 - sum(lengths))
        cuts = list(itertools.accumulate(lengths, initial=first))
        pieces = [tokens[start:end] for start, end in itertools.pairwise(cuts)]
        shuffled = pieces
        while shuffled == pieces:
            shuffled = self.pick.sample(pieces, count)
        return [*tokens[:first], *itertools.chain(*shuffled), *tokens[cuts[-1] :]]

    def _media(self):
        tokens = self.words(150, 300)
        place = PlaceholderRange(self.pick.randrange(80), 20)
        first, second = (
            [MultiModalFeatureSpec(None, "image", self.pick.randbytes(8).hex(), place)]
            for _ in range(2)
        )
        name = self.send(tokens, mm_features=first)
        self.send(tokens, Expected("media", name, 0), mm_features=second)

    def _below_one_block(self):
        self._fork("below_one_block", shared=self.words(16, 127))

    def _speculation(self):
        self._fork("speculation", shared=self.words(160, 160)[: 16 * self.pick.randint(2, 10)])

    def _fork(self, reason, shared):
        engine = self.special[reason]
        name = self.send([*shared, 10, *self.words(150, 200)], engine=engine)
        expected = Expected(reason, name, len(shared))
        self.send([*shared, 11, *self.words(150, 200)], expected, engine=engine)


def play(changes, seed=0):
    with contextlib.ExitStack() as stack:
        fleet = Fleet(stack, seed)
        for kind in itertools.islice(itertools.cycle(KINDS), changes):
            fleet.change(kind)
    return fleet
