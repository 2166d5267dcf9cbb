"""Serves the corpus on vLLM's scheduler, and holds its diagnosis against the faults put in."""

import os
import random
import subprocess
import sys
from collections import Counter, defaultdict, deque
from functools import partial
from typing import NamedTuple

from transformers import AutoTokenizer

from tests import internals
from tests.harness.engine import STREAM, Engine
from tests.harness.groups import full
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, Synced

from .sessions import FAULTY, HEALTHY, TEXTS

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 16
AT_ONCE = 8


class Sent(NamedTuple):
    app: str
    name: str
    session_id: str | None
    salt: str | None
    prompt: list[int]
    reply: list[int]
    faults: list[tuple[str, str | None]]
    token: int | None  # where it leaves its session's last turn


class ScriptedEngine(Engine):
    """Its model says what `replies` has for each request."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.replies = {}

    def _run_model(self, step):
        output = super()._run_model(step)
        for name, sampled in zip(output.req_ids, output.sampled_token_ids, strict=True):
            if sampled and name in self.replies:
                sampled[0] = self.replies[name][self.scheduler.requests[name].num_output_tokens]
        return output

    def say(self, prompt, reply, name, **options):
        """Queue a request that will get this reply."""
        self.replies[name] = reply
        return self.add(prompt, name=name, outputs=len(reply), **options)

    def serve(self):
        """Serve all that is queued. Returns each request's hit, by the scheduler's own count."""
        hits = {}
        while self.busy:
            self.step()
            for new in self.scheduled.scheduled_new_reqs:
                hits.setdefault(new.req_id, new.num_computed_tokens)
        return hits

    def updates(self):
        batches = (Batch(STREAM, seq, decode(each)) for seq, each in enumerate(self.payloads))
        return [Synced(STREAM), *batches]


def shared_length(one, other):
    """How many first tokens two lists have in common."""
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def render(tokenizer, seed, sessions, *, faulty):
    """The requests of each session. Every other session says its id."""
    apps = {**FAULTY, **HEALTHY} if faulty else FAULTY
    systems = random.Random(seed).sample(TEXTS["systems"][:-1], len(FAULTY) + len(HEALTHY))
    for (app, calls_of), system in zip(apps.items(), systems, strict=False):
        for number in range(sessions):
            session = f"{app} {number}"
            session_id = session if number % 2 else None
            sent = []
            for call in calls_of(system, random.Random(f"{seed} {session}"), number, faulty):
                prompt = tokenizer.apply_chat_template(
                    call.messages, add_generation_prompt=True, return_dict=False
                )
                reply = tokenizer.encode(call.reply + tokenizer.eos_token)
                last = sent[-1] if sent and len(call.messages) > 2 and not call.salt else None
                token = last and shared_length(prompt, last.prompt + last.reply)
                # A difference in the last turn's last, partial block costs nothing.
                cached = last and (len(last.prompt + last.reply) - 1) // BLOCK * BLOCK
                faults = [] if last and token >= cached else call.faults
                name = f"{session} {len(sent)}"
                sent.append(Sent(app, name, session_id, call.salt, prompt, reply, faults, token))
            yield deque(sent)


def serve(sessions, seed):
    """Interleave them in a cache that never fills. Returns the requests, hits and updates."""
    pick = random.Random(seed)
    sessions = list(sessions)
    served, hits = [], {}
    with ScriptedEngine([full(BLOCK)], blocks=40_000 + 900 * len(sessions), budget=16384) as engine:
        while sessions:
            for session in pick.sample(sessions, min(AT_ONCE, len(sessions))):
                sent = session.popleft()
                options = dict(session_id=sent.session_id, cache_salt=sent.salt)
                engine.say(sent.prompt, sent.reply, sent.name, **options)
                served.append(sent)
            hits |= engine.serve()
            sessions = list(filter(None, sessions))
        return served, hits, engine.updates()


class Score(NamedTuple):
    """By app: its `requests`, those that are `faulty`, `right` and `blamed`, and their tokens."""

    counts: dict[str, Counter]
    breaks: dict[str, set[int]]
    wrong: list[tuple]

    def total(self, key):
        return sum(each[key] for each in self.counts.values())


def load_tokenizer():
    """The harness keeps this process offline, so another one does the download."""
    download = f"from transformers import AutoTokenizer; AutoTokenizer.from_pretrained({MODEL!r})"
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    subprocess.run([sys.executable, "-c", download], env=online, check=True)
    return AutoTokenizer.from_pretrained(MODEL, local_files_only=True)


def score(seed, sessions):
    """`lost` is what the diagnosis says, and `gain` what the scheduler saves once it is fixed."""
    tokenizer = load_tokenizer()
    served, hits, updates = serve(render(tokenizer, seed, sessions, faulty=True), seed)
    result = judge(served, updates, partial(tokenizer.decode, skip_special_tokens=False))
    fixed, fixed_hits, _ = serve(render(tokenizer, seed, sessions, faulty=False), seed)
    for sign, requests, hit_of in ((1, served, hits), (-1, fixed, fixed_hits)):
        for sent in requests:
            if sent.app in FAULTY:
                result.counts[sent.app]["gain"] += sign * (len(sent.prompt) - hit_of[sent.name])
    return result


def judge(served, updates, detokenize):
    diagnosed = internals.diagnose_each(updates, detokenize)
    result = Score({app: Counter() for app in {**FAULTY, **HEALTHY}}, defaultdict(set), [])
    for sent in served:
        counts = result.counts[sent.app]
        faults = sent.faults if counts["requests"] else []  # an app's first has nothing to hit
        divergence, causes = diagnosed.get(sent.name, (None, []))
        found = [divergence, *divergence.further] if divergence else []
        is_right = len(found) == len(faults) and all(
            kind == each.kind and where in (None, each.where)
            for (kind, where), each in zip(faults, found, strict=True)
        )
        is_right = is_right and (not faults or sent.token in (None, divergence.token))
        counts["requests"] += 1
        counts["faulty" if faults else "healthy"] += 1
        counts["right" if faults else "blamed"] += is_right == bool(faults)
        if divergence:
            counts["lost"] += divergence.lost_tokens
            result.breaks[sent.app].update(cause.break_id for cause in causes)
        if not is_right:
            result.wrong.append((sent.name, faults, sent.token, divergence))
    return result
