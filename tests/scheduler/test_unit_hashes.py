"""The hashes with which an admission shows what `--prefix-match-unit` would gain."""

import pytest
from msgspec import msgpack
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from tests.harness.groups import full, mamba, sliding
from vllm_kvevents._engine.unit_hashes import MAX_HASHED_TOKENS
from vllm_kvevents.schema import decode


def admission_of(engine, prompt, **options):
    engine.payloads.clear()
    engine.run(prompt, **options)
    events = (event for payload in engine.payloads for event in decode(payload).events)
    (admission,) = filter(None, (event.admission for event in events))
    return admission


def image(name):
    return [MultiModalFeatureSpec(None, "image", name, PlaceholderRange(70, 20))]


@pytest.fixture
def engine(start):
    return start([mamba(256), full(256)])


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"cache_salt": "pepper"},
        {"lora_request": LoRARequest("poet", 3, "poet")},
        {"mm_features": image("cat")},
    ],
    ids=["text", "salt", "adapter", "image"],
)
def test_in_the_first_block_they_are_vllms_hashes_under_the_flag(start, engine, keys):
    admission = admission_of(engine, range(200), **keys)
    with_flag = start([mamba(256), full(256)], hash_size=64)
    request = with_flag.request(range(200), **keys)
    assert admission.unit == 64
    assert admission.unit_hashes == tuple(with_flag.hash_at(request, end) for end in (64, 128, 192))


def test_they_start_at_the_hit_and_do_not_depend_on_it(engine):
    first, turn = admission_of(engine, range(400)), admission_of(engine, range(600))
    assert (first.hit_tokens, len(first.unit_hashes)) == (0, 6)
    assert (turn.hit_tokens, len(turn.unit_hashes)) == (256, 5)
    assert turn.unit_hashes[:2] == first.unit_hashes[4:]


def test_a_tail_differs_after_another_block(engine):
    tail = range(256, 400)
    one, other = (admission_of(engine, [*[token] * 256, *tail]) for token in (1, 2))
    assert not set(one.unit_hashes) & set(other.unit_hashes)


def test_a_long_prompt_has_those_of_its_end_and_a_short_one_shows_no_token(start):
    engine = start([mamba(256), full(256)], blocks=400, max_len=1 << 17, budget=1 << 17)
    admission = admission_of(engine, range(MAX_HASHED_TOKENS + 1024))
    assert len(admission.unit_hashes) == MAX_HASHED_TOKENS // 64
    assert len(admission_of(engine, [77_777] * 200).unit_hashes) == 3
    assert msgpack.encode(77_777) not in b"".join(engine.payloads)


@pytest.mark.parametrize(
    ("groups", "options"),
    [
        ([full(256)], {}),
        ([sliding(256, 512), full(256)], {}),
        ([mamba(64), full(64)], {}),
        ([mamba(256), full(256)], {"hash_size": 128}),
    ],
    ids=["dense", "window", "small blocks", "with the flag"],
)
def test_other_engines_send_none(start, groups, options):
    admission = admission_of(start(groups, **options), range(400))
    assert (admission.unit, admission.unit_hashes) == (0, ())


def test_a_fault_in_them_costs_neither_the_admission_nor_the_labels(engine, monkeypatch, log):
    monkeypatch.delattr("vllm.utils.hashing.sha256")
    stores = engine.run(range(400))
    assert {store.origin for store in stores} == {"NEW"}
    assert (stores[0].admission.prompt_tokens, stores[0].admission.unit) == (400, 0)
    assert len(log) == 1
