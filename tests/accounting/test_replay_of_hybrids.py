"""In a tight pool, the replay of a hybrid evicts the very blocks that its engine did."""

import random

import pytest

from tests.accounting import one_child
from tests.harness.engine import SAMPLED_TOKEN, Engine
from tests.harness.groups import full, mamba, sliding
from tests.plain.made_up import A, record
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, Synced

AT_ONCE = 8
SYSTEM_TOKENS = 500  # the system prompt ends inside a block


def deepseek_v4():
    groups = [sliding(64, 128), sliding(64, 128), full(256), sliding(4, 8), sliding(8, 128)]
    return Engine(groups, blocks=1700, budget=8192, max_len=8192)


def mamba_that_keeps_every_state():
    groups = [mamba(128), mamba(128), full(128)]
    return Engine(groups, blocks=160, budget=8192, max_len=8192, retention=None)


def serve_chats(engine, count, question, reply):
    """Four rounds of chats, of which a few run at a time."""
    pick = random.Random(0)

    def text(tokens):
        return pick.choices(range(10, 50_000), k=tokens)

    histories = [text(SYSTEM_TOKENS)] * count
    for number in (each for _ in range(4) for each in pick.sample(range(count), count)):
        while len(engine.scheduler.requests) >= AT_ONCE:
            engine.step()
        prompt, outputs = histories[number] + text(pick.randint(*question)), pick.randint(*reply)
        engine.add(prompt, outputs=outputs)
        histories[number] = prompt + [SAMPLED_TOKEN] * outputs
    engine.drain()


@pytest.mark.parametrize(
    ("start", "chats"),
    [
        (deepseek_v4, dict(count=40, question=(60, 90), reply=(10, 10))),
        (mamba_that_keeps_every_state, dict(count=24, question=(40, 300), reply=(20, 150))),
    ],
    ids=["small blocks inside a shared block", "states that a reply leaves behind"],
)
def test_the_replay_of_today_is_exact(tmp_path, start, chats):
    with start() as engine:
        serve_chats(engine, **chats)
    batches = [Batch(A, seq, decode(payload)) for seq, payload in enumerate(engine.payloads)]
    plan = one_child.plan(record(tmp_path / "r", [Synced(A), *batches]), since="all", servers=1)
    assert plan.observed_hit_tokens < 0.95 * plan.ceiling_hit_tokens
    assert plan.today.hit_tokens == plan.observed_hit_tokens
