"""Seeded random traffic: shared prefixes, loads, aborts, resets and resumed requests."""

import random
from collections import Counter

import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.request import RequestStatus

from .connectors import Load
from .engine import SAMPLED_TOKEN

POET = LoRARequest("poet", 3, "/adapters/poet")


class Alone:
    """One engine in the place of `Twins`, with nothing checked."""

    def __init__(self, engine):
        self.ours = engine
        self.engines = (engine,)
        self.requests = {}
        self.seen = Counter()

    def step(self):
        self.ours.advance()
        self.ours.payloads += self.ours.receive()


class Workload:
    """Gives the same traffic to all of `twins.engines`. The first is `twins.ours`."""

    def __init__(self, twins, seed, *, loads=False, keyed=False, resumable=True, asks=True):
        self._twins = twins
        self._random = random.Random(seed)
        self._loads, self._keyed, self._resumable = loads, keyed, resumable
        self._asks = asks  # whether half the requests ask for a report of their hit
        self._prompts = [[]]

    def run(self, steps):
        actions = [self._add, self._abort, self._resume, self._reset, lambda: None]
        for _ in range(steps):
            self._random.choices(actions, weights=(30, 3, 10, 1, 56))[0]()
            self._twins.step()
        for name in list(self._live()):
            self._finish(name)
        for _ in range(10):
            self._twins.step()
        assert not self._live()

    def _live(self):
        return self._twins.ours.scheduler.requests

    def _prompt(self):
        """An earlier prompt again, cut, or followed by its reply, and perhaps some new tokens."""
        pick = self._random
        earlier = pick.choice(self._prompts[-8:])
        cut, replied = earlier[: pick.randint(0, len(earlier))], earlier + [SAMPLED_TOKEN] * 6
        tail = [pick.randrange(10, 14) for _ in range(pick.choice((0, 0, 1, 3, 9, 18)))]
        tokens = (pick.choice((earlier, earlier, cut, replied, [])) + tail)[:44] or [1, 2]
        self._prompts.append(tokens)
        return tokens

    def _add(self):
        pick, twins = self._random, self._twins
        if len(self._live()) >= 10:
            return
        tokens = self._prompt()
        options = dict(
            outputs=pick.choice((1, 1, 2, 5, 12, 20)),
            resumable=self._resumable and pick.random() < 0.1,
            session_id=pick.choice((None, "session")),
        )
        if self._loads:
            options["loads"] = [self._load(len(tokens)) for _ in range(pick.randrange(3))]
        if self._keyed and not options["resumable"]:
            options.update(self._keys(len(tokens)))
        # Stock reuse reports crash on partial hits, and change no schedule: the twin has none.
        full_report = pick.random() < 0.5 and self._asks
        request = twins.ours.add(tokens, full_report=full_report, **options)
        for twin in twins.engines[1:]:
            twin.add(tokens, **options)
        twins.requests[request.request_id] = request

    def _load(self, length):
        pick = self._random
        steps = pick.choice((None, 0, 1, 3))
        tokens = pick.randint(0, length - (steps is None))
        if len(self._twins.ours.groups) > 1:
            tokens -= tokens % self._twins.ours.scheduler.block_size
        can_fail = steps is not None or len(self._twins.ours.groups) == 1
        fails = can_fail and tokens and pick.random() < 0.3
        return Load(tokens, steps, pick.choice((0, pick.randrange(tokens))) if fails else None)

    def _keys(self, length):
        """Everything besides tokens that goes into a hash."""
        pick = self._random
        images = [
            MultiModalFeatureSpec(None, "image", f"image{offset}", PlaceholderRange(offset, size))
            for offset, size in ((1, 2), (3, 7), (15, 2), (22, 9))
            if offset + size < length
        ]
        return pick.choice(
            (
                {},
                {"cache_salt": "pepper"},
                {"lora_request": POET},
                {"lora_request": POET, "cache_salt": "pepper"},
                {"mm_features": images},
                {"prompt_embeds": torch.arange(length * 2.0).reshape(length, 2)},
            )
        )

    def _finish(self, name):
        for engine in self._twins.engines:
            engine.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def _with_status(self, status):
        return [name for name, request in self._live().items() if request.status == status]

    def _abort(self):
        loading = self._with_status(RequestStatus.WAITING_FOR_REMOTE_KVS)
        if names := loading or list(self._live()):
            self._twins.seen["abort during a load"] += bool(loading)
            self._finish(self._random.choice(names))

    def _resume(self):
        if paused := self._with_status(RequestStatus.WAITING_FOR_STREAMING_REQ):
            name = self._random.choice(paused)
            if self._live()[name].num_tokens > 50:
                return self._finish(name)
            self._twins.seen["resumed"] += 1
            tokens = [self._random.randrange(10, 14) for _ in range(self._random.randint(1, 9))]
            for engine in self._twins.engines:
                engine.add(tokens, name=name, outputs=3, resumable=True)

    def _reset(self):
        """Reset the cache. Half the time it is in use, and vLLM refuses for some or all pools."""
        if self._random.random() < 0.5:
            for name in list(self._live()):
                self._finish(name)
            for _ in range(6):
                self._twins.step()
        results = {engine.scheduler.reset_prefix_cache() for engine in self._twins.engines}
        assert len(results) == 1
