"""Advice for the setup and the traffic that are there, against the change made on the scheduler."""

import contextlib
import json
import mmap
import random
import re
import shlex

import pytest

from tests.accounting.fleet import Settings, serve
from tests.accounting.tail_traffic import as_calls, rounds, single_questions
from tests.harness.engine import Engine
from tests.harness.groups import full
from tests.plain.made_up import record
from vllm_kvevents import analysis
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, StreamId, Synced

SMALL = Settings(1, 300)
MAMBA = Settings(1, 400, model="mamba of 256")
WITH_UNIT = MAMBA._replace(model="mamba of 256, unit 64")
CHATS = rounds(system=100, message=(100, 200), sessions=20)


@pytest.fixture
def checked(tmp_path):
    """Serves prompts. Gives the run, and `check`'s answer on its recording."""

    def check(prompts, settings, steps_between=12):
        run = serve(as_calls(prompts, steps_between), settings)
        return run, analysis.check(run.record(tmp_path / "r", tokens=True))

    return check


def action_with(words, answer):
    (action,) = (action for action in answer.actions if words in action.what)
    return action


def assert_saves(action, today, changed_hit_tokens, points=1.5):
    saved_tokens = changed_hit_tokens - today.hit_tokens
    assert saved_tokens > 4 * points * today.prompt_tokens / 100
    tolerance = points * today.prompt_tokens / 100
    assert action.saved_tokens == pytest.approx(saved_tokens, abs=tolerance)


def test_a_batch_is_sorted_and_that_is_listed_last(checked):
    pick = random.Random(0)
    documents = [pick.choices(range(10, 50_000), k=pick.randint(400, 800)) for _ in range(16)]
    # Each question is longer than the last, as the turns of a chat are.
    batch = [[*document, *[size] * size] for size in (20, 40, 60, 80) for document in documents]
    today, answer = checked(batch, SMALL, steps_between=3)
    last = answer.actions[-1]
    assert (last.kind, last.what) == ("order", "Sort the requests by their prompts")
    assert last.saved_tokens >= answer.actions[0].saved_tokens
    assert_saves(last, today, serve(as_calls(sorted(batch), 3), SMALL).hit_tokens)


def test_as_many_sessions_are_advised_as_fit(checked):
    today, answer = checked(CHATS, SMALL)
    action = action_with("sessions at once", answer)
    fitting = int(re.search(r"\d+", action.what)[0])
    assert (action.kind, "Up to 20 were open" in action.how) == ("order", True)

    def hit_tokens(sessions):
        openings = list(dict.fromkeys(prompt[100] for prompt in CHATS))
        in_waves = sorted(CHATS, key=lambda prompt: openings.index(prompt[100]) // sessions)
        return serve(as_calls(in_waves), SMALL).hit_tokens

    assert_saves(action, today, hit_tokens(fitting))
    assert hit_tokens(2 * fitting) < hit_tokens(fitting) - 0.05 * today.prompt_tokens


def test_no_order_is_advised_to_a_cache_that_loses_nothing(checked):
    _, answer = checked(CHATS, SMALL._replace(blocks=3000))
    assert (answer.actions, answer.healthy) == ([], True)


def test_a_small_tier_is_sized_from_the_gpu_cache(checked):
    settings = SMALL._replace(offload_blocks=200)
    today, answer = checked(CHATS, settings)
    action = action_with("tier of 4 times the GPU cache", answer)
    larger = serve(as_calls(CHATS), settings._replace(offload_blocks=1200))
    assert_saves(action, today, larger.hit_tokens)
    name, config = shlex.split(re.search(r"--kv\S+ \S+", action.how)[0])
    resized = settings._replace(offload_blocks=(1 << 30) // mmap.PAGESIZE).connector()
    assert name == "--kv-transfer-config"
    assert (
        json.loads(config).items()
        >= {key: value for key, value in resized.items() if value}.items()
    )


def served_on_four(path, server_of):
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(Engine([full(16)], blocks=300)) for _ in range(4)]
        for number, prompt in enumerate(CHATS):
            engines[server_of(number, prompt) % 4].run(prompt, outputs=6)
    streams = [StreamId(f"server-{number}") for number in range(4)]
    batches = [
        Batch(stream, seq, decode(payload))
        for stream, engine in zip(streams, engines, strict=True)
        for seq, payload in enumerate(engine.payloads)
    ]
    batches.sort(key=lambda update: update.batch.ts)
    return analysis.check(record(path, [*map(Synced, streams), *batches], tokens=True))


def test_routing_is_worded_by_what_is_wrong(tmp_path):
    openings = list(dict.fromkeys(prompt[100] for prompt in CHATS))
    spread = served_on_four(tmp_path / "a", lambda number, prompt: openings.index(prompt[100]))
    on_one = served_on_four(tmp_path / "b", lambda number, prompt: 0)
    action = action_with("Spread the sessions", on_one)
    assert action.how.startswith("One server got 100% of the requests, and 3 servers got none.")
    assert_saves(action, on_one, spread.hit_tokens, points=3)
    scattered = served_on_four(tmp_path / "c", lambda number, prompt: max(0, number % 6 - 2))
    assert action_with("to the server that has its prefix", scattered).kind == "routing"


def test_a_match_unit_is_advised_for_chats_shorter_than_a_block(checked):
    prompts = rounds(system=20, message=(50, 50))
    today, answer = checked(prompts, MAMBA)
    action = action_with("--prefix-match-unit 64", answer)
    assert action.kind == "engine"
    assert_saves(action, today, serve(as_calls(prompts), WITH_UNIT).hit_tokens)


def test_a_match_unit_is_not_advised_where_it_loses(checked):
    prompts = rounds(system=0, message=(300, 300), sessions=12, turns=3)
    today, answer = checked(prompts, MAMBA._replace(blocks=44))
    assert serve(as_calls(prompts), WITH_UNIT._replace(blocks=44)).hit_tokens < today.hit_tokens
    assert not any("match-unit" in text for text in [*answer.unseen, str(answer.actions)])


def test_a_call_with_the_shared_prefix_alone_is_replayed(checked):
    prompts = single_questions(prefixes=1, prefix=(200, 200), question=(64, 200), count=24)
    today, answer = checked(prompts, WITH_UNIT)
    action = action_with("as a prompt of its own", answer)
    with_call = serve(as_calls([prompts[0][:200], *prompts]), WITH_UNIT)
    assert_saves(action, today, with_call.hit_tokens - 200)
    assert answer.actions == [action]


def test_a_prefix_shorter_than_a_block_is_found_without_tokens(tmp_path):
    prompts = single_questions(prefixes=1, prefix=(100, 100), question=(64, 140), count=24)
    today = serve(as_calls(prompts), MAMBA)
    answer = analysis.check(today.record(tmp_path / "r"))
    action = action_with("--prefix-match-unit 64, and send each shared prefix", answer)
    assert (action.kind, action.with_setup) == ("prompt", True)
    with_call = serve(as_calls([prompts[0][:100], *prompts]), WITH_UNIT)
    assert_saves(action, today, with_call.hit_tokens - 100)
    assert (answer.actions, answer.unseen) == ([action], [])


def test_the_tails_of_an_older_plugin_get_no_figure_and_no_verdict(tmp_path):
    today = serve(as_calls(rounds(system=20, message=(50, 50))), MAMBA).without_unit_hashes()
    answer = analysis.check(today.record(tmp_path / "r", tokens=True))
    assert (answer.actions, answer.healthy) == ([], False)
    assert answer.unseen[0].startswith("--prefix-match-unit 64 is left out: it could gain")
    assert "worth a live check" in answer.unseen[0]


def test_no_gain_takes_the_hits_above_the_ceiling(tmp_path):
    """The recording states a size that is a little too small, so today's replay is too low."""
    today = serve(as_calls(CHATS), SMALL._replace(blocks=600)).without_records(admissions=True)
    path = today._replace(settings=SMALL._replace(blocks=585)).record(tmp_path / "r")
    plan = analysis.plan(path)
    assert plan.today.hit_tokens < plan.observed_hit_tokens
    best = max(action.hit_tokens for action in analysis.check(path).actions)
    assert best == plan.ceiling_hit_tokens
