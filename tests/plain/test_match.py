"""`CacheMirror.match` on made-up streams. tests/scheduler/test_match.py holds it to vLLM."""

import random

import numpy as np
import pytest

from tests.plain.made_up import A, B, batch, new, offloaded, removed, stored
from vllm_kvevents import CacheMirror, HashScheme, Health, block_hashes
from vllm_kvevents.updates import Gap, Restarted, Stale, StreamId, Synced

SCHEME = HashScheme(4)
PROMPT = list(range(100, 141))
HASHES = block_hashes(PROMPT, SCHEME)
KINDS = [
    dict(kv_cache_spec_kind="sliding_window", kv_cache_spec_sliding_window=8),
    dict(kv_cache_spec_kind="mamba"),
    dict(kv_cache_spec_kind="full_attention"),
]


def start_of(blocks, scheme=SCHEME, **fields):
    tokens = PROMPT[: 4 * blocks]
    return new(*block_hashes(tokens, scheme), tokens=tokens, **fields)


def mirror_of(*updates, **options):
    mirror = CacheMirror(**options)
    for update in (Synced(A), *updates):
        mirror.apply(update)
    return mirror


def test_the_hashes_are_those_of_vllm_0_35():
    assert block_hashes(range(9), SCHEME) == [10429158316690216413, 5745192707610611011]


def test_an_empty_cache_gives_0_only_while_it_is_exact():
    assert mirror_of().match(PROMPT) == {A: (0, {}, Health.EXACT, None)}
    assert mirror_of(Stale(A, "quiet")).match(PROMPT)[A].tokens is None


@pytest.mark.parametrize(("length", "hit"), [(0, 0), (1, 0), (4, 0), (5, 4), (12, 8), (41, 12)])
def test_the_last_token_is_always_computed(length, hit):
    assert mirror_of(batch(start_of(3))).match(PROMPT[:length])[A].tokens == hit


def test_a_stale_stream_answers_as_of_its_last_batch():
    mirror = mirror_of(batch(start_of(3)), Stale(A, "quiet"))
    assert mirror.match(PROMPT)[A] == (12, {"GPU": 12}, Health.STALE, None)


def test_after_a_gap_only_the_certain_part_is_given():
    match = mirror_of(Gap(A, 3, "lost"), batch(start_of(3))).match(PROMPT)[A]
    assert match[:3] == (None, {"GPU": 12}, Health.PARTIAL)
    assert "events were lost" in match.reason


def test_each_stream_has_its_own_scheme_and_a_restart_may_change_it():
    cbor = HashScheme(4, "sha256_cbor", as_bytes=True)
    mirror = mirror_of(batch(start_of(3)), Synced(B), batch(start_of(2, cbor), on=B))
    assert [match.tokens for match in mirror.match(PROMPT).values()] == [12, 8]
    assert (mirror.scheme(A), mirror.scheme(B)) == (SCHEME, cbor)
    mirror.apply(Restarted(A))
    mirror.apply(batch(start_of(5, cbor)))
    assert mirror.match(PROMPT)[A].tokens == 20


def test_without_tokens_or_a_layout_the_scheme_has_to_be_stated():
    update = batch(new(*HASHES[:3]))
    assert "tokens=True" in mirror_of(update).match(PROMPT)[A].reason
    assert mirror_of(update, scheme=SCHEME).match(PROMPT)[A].tokens == 12
    assert "do not fit" in mirror_of(update, scheme=HashScheme(3)).match(PROMPT)[A].reason


@pytest.mark.parametrize("medium", ["CPU", "cpu", "STORAGE"])
def test_no_load_is_promised_from_a_tier_that_may_not_be_read_or_may_have_dropped_it(medium):
    in_tier = stored(None, *HASHES[:4], size=0, medium=medium)
    mirror = mirror_of(batch(start_of(8), in_tier, removed(*HASHES[1:8])))
    assert mirror.match(PROMPT)[A][:2] == (None, {"GPU": 4})
    # Only vLLM's own CPU tier is sure to hold nothing that it has not announced.
    assert mirror.match(range(500, 520))[A].tokens == (0 if medium == "CPU" else None)


@pytest.mark.parametrize(
    ("events", "options", "reason"),
    [
        ([start_of(3), offloaded(77)], {}, "how its offload tier names"),
        ([start_of(3), start_of(3, group_idx=2)], {}, "group 1 has stored nothing"),
        ([start_of(3, kv_cache_spec_kind="novel")], {}, "group 0 (novel)"),
        ([new(1, 2, tokens=range(8))], {}, "cannot be reproduced"),
        ([new(2, parent=1, tokens=range(4))], {}, "no store that starts a prompt"),
        ([start_of(3)], {"has_media": True}, "images"),
    ],
)
def test_what_cannot_be_told_has_a_reason(events, options, reason):
    match = mirror_of(batch(*events)).match(PROMPT, **options)[A]
    assert (match.tokens, reason in match.reason) == (None, True)


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "[" * 60_000,
        '{"groups": [], "hash_unit": 4, "hit_unit": 4}',
        '{"groups": [{"index": 0, "kind": null, "block_size": 4}], "hash_unit": 0, "hit_unit": 4}',
        '{"groups": [{"index": 0, "kind": null, "block_size": 6}], "hash_unit": 4, "hit_unit": 4}',
    ],
    ids=range(5),
)
def test_an_unusable_layout_is_ignored(layout):
    assert mirror_of(batch(start_of(3, layout=layout))).match(PROMPT)[A].tokens == 12


def test_token_ids_may_be_any_sequence_of_integers():
    mirror = mirror_of(batch(start_of(3)))
    for token_ids in (tuple(PROMPT), range(100, 141), np.array(PROMPT), list(np.array(PROMPT))):
        assert mirror.match(token_ids)[A].tokens == 12
    for wrong in ("text", b"text", [PROMPT], [1.0], None):
        with pytest.raises(TypeError, match="flat sequence of integers"):
            mirror.match(wrong)
    with pytest.raises(ValueError, match="both lora_name and lora_path"):
        mirror.match(PROMPT, lora_name="poet")


@pytest.mark.parametrize("seed", range(10))
def test_a_large_fleet_gives_what_each_of_its_streams_gives_alone(seed):
    pick = random.Random(seed)
    fleet = CacheMirror()
    expected = {}
    for number in range(70):
        stream = StreamId(str(number))
        events = []
        for index, kind in enumerate(pick.choice((KINDS, KINDS[2:]))):
            events.append(start_of(10, group_idx=index, **kind))
            events.append(removed(*pick.sample(HASHES, pick.randrange(3))))
            events[-1].group_idx = index
            if number % 3 == 0:
                events.append(offloaded(*HASHES[1 : pick.randint(2, 10) : 2], group_idx=index))
        alone = CacheMirror()
        for mirror in (fleet, alone):
            mirror.apply(Synced(stream))
            mirror.apply(batch(*events, on=stream))
        expected |= alone.match(PROMPT)
    assert fleet.match(PROMPT) == expected
    assert len({match.tokens for match in expected.values()}) > 5
