"""The repeated tokens of `export` against a brute-force count, on the real scheduler."""

import pytest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from tests import internals
from tests.accounting.corpus.score import ScriptedEngine
from tests.accounting.fixes import FAULTS
from tests.harness.groups import block_size_of, full, mamba, sliding
from tests.plain import agents
from tests.plain.agents import LEAD, SYSTEM, flat, history, words
from tests.plain.scraping import app_figures
from vllm_kvevents.updates import Gap

RUN = 16
SESSIONS, TURNS = 3, 5


def short_keys(session, turn, past, faulty):
    keys = [[words(tool, key, tokens=9) for key in range(6)] for tool in range(8)]
    order = sorted(range(6), key=lambda key: words(session, turn, key, tokens=1))
    return flat(LEAD, SYSTEM, *(tool[key] for tool in keys for key in order), history(past))


APPS = {**FAULTS, "short keys": short_keys, "trimming": agents.window, "healthy": None}
ENGINES = {
    "chunks": lambda: ([full(16)], dict(budget=200)),
    "window": lambda: ([sliding(16, 128), full(16)], dict(budget=512, retention=256)),
    "mamba with partial blocks": lambda: ([mamba(64), full(64)], dict(budget=512, hash_size=16)),
}


def turns_of(app):
    """Each turn's prompts and replies. No two apps share a token."""
    shift = 1 + list(APPS).index(app)
    for turn in range(TURNS):
        for session in range(SESSIONS):
            past = [
                (words("q", session, n, tokens=150 + 7 * n), words("a", session, n, tokens=45))
                for n in range(turn + 1)
            ]
            reply = past[-1][1]
            past[-1] = past[-1][0], []
            prompt = (APPS[app] or agents.clock)(session, turn, past, app != "healthy")
            yield [token + shift for token in prompt], [token + shift for token in reply]


class BruteForce:
    """Keeps every run of 16 tokens in the full blocks of the requests that it is given."""

    def __init__(self, block_size):
        self.block_size = block_size
        self.runs = set()
        self.prompt = self.hit = self.repeated = 0

    def add(self, prompt, reply, hit, *, sees_hit=True):
        tokens = [*prompt, *reply[:-1]]
        tokens = tokens[: len(tokens) - len(tokens) % self.block_size]
        starts = range(0 if sees_hit else hit, len(tokens) - RUN + 1)
        runs = {start: tuple(tokens[start : start + RUN]) for start in starts}
        covered = set()
        for start, run in runs.items():
            if run in self.runs:
                covered.update(range(start, start + RUN))
        self.runs.update(runs.values())
        self.prompt += len(prompt)
        self.hit += hit
        self.repeated += sum(hit <= position < len(prompt) for position in covered)


def exported(updates):
    """Each tag's prompt, hit and repeated tokens."""
    exporter = internals.exporter()
    for update in updates:
        exporter.apply(update)
    columns = [app_figures(exporter, name) for name in ("prompt", "hit", "repeated")]
    return {app[1]: tuple(column.get(app) for column in columns) for app in columns[0]}


@pytest.mark.parametrize("kind", ENGINES)
def test_repeated_tokens_are_those_of_a_brute_force_count(kind):
    groups, options = ENGINES[kind]()
    size = block_size_of(groups[-1])
    from_start, after_join = ({app: BruteForce(size) for app in APPS} for _ in range(2))
    with ScriptedEngine(groups, blocks=8000, max_len=8192, **options) as engine:
        for number, calls in enumerate(zip(*map(turns_of, APPS), strict=True)):
            if number == SESSIONS:
                missed = len(engine.payloads)
            for app, (prompt, reply) in zip(APPS, calls, strict=True):
                engine.say(prompt, reply, f"{app}{number}", tag=app)
            hits = engine.serve()
            for app, (prompt, reply) in zip(APPS, calls, strict=True):
                from_start[app].add(prompt, reply, hits[f"{app}{number}"])
                if number >= SESSIONS:
                    after_join[app].add(prompt, reply, hits[f"{app}{number}"], sees_hit=False)
    synced, *batches = engine.updates()
    late = [Gap(synced.stream, missed, "", joined=True), synced, *batches[missed:]]
    for updates, expected in (([synced, *batches], from_start), (late, after_join)):
        found = exported(updates)
        for app, count in expected.items():
            prompt, hit, repeated = found[app]
            assert (prompt, hit) == (count.prompt, count.hit)
            assert repeated == pytest.approx(count.repeated, abs=0.015 * prompt), app
        assert expected["a clock"].repeated > 0.4 * expected["a clock"].prompt


def test_a_preempted_request_does_not_repeat_itself():
    with ScriptedEngine([full(16)], blocks=70, budget=128) as engine:
        requests = [
            engine.say(words("q", n, tokens=300), words("a", n, tokens=300), f"r{n}", tag="first")
            for n in range(3)
        ]
        engine.serve()
        preempted = max(requests, key=lambda request: request.num_preemptions)
        assert preempted.num_preemptions
        engine.say([1, *preempted.all_token_ids[:591]], [7], "quote", tag="quote")
        engine.serve()
    found = exported(engine.updates())
    assert found["first"] == (900, 0, 0)
    assert found["quote"][2] == pytest.approx(591, abs=8)


def test_an_image_is_repeated_only_if_it_is_the_same_image():
    with ScriptedEngine([full(16)], blocks=200) as engine:
        for number, (tag, image) in enumerate([("first", "a"), ("other", "b"), ("same", "a")]):
            place = PlaceholderRange(offset=32, length=320)
            features = [MultiModalFeatureSpec(None, "image", image, place)]
            placeholders = words("row", tokens=20) * 16
            prompt = flat(words(number, tokens=32), placeholders, words("q", number, tokens=32))
            engine.say(prompt, [7], tag, tag=tag, mm_features=features)
            engine.serve()
    found = exported(engine.updates())
    assert found["other"][2] == 0
    assert found["same"][2] == pytest.approx(320, abs=12)


def test_an_engine_that_stores_only_some_blocks_has_no_repeated_figure():
    with ScriptedEngine([sliding(16, 128)], blocks=200) as engine:
        for number in range(2):
            engine.say([number, *SYSTEM], [7], f"r{number}", tag="chat")
            engine.serve()
    assert exported(engine.updates()) == {"chat": (1402, 0, None)}
