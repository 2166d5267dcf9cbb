"""`CacheMirror.match` against the real scheduler's own count, before each of many requests."""

import os
import random
from collections import Counter

import msgspec
import pytest

from tests.harness.connectors import OFFLOAD_CONNECTORS
from tests.harness.engine import SAMPLED_TOKEN, STREAM, Engine
from tests.harness.groups import chunked, full, mamba, sliding
from tests.harness.producer import vllm_is_before
from tests.harness.scenarios import SCENARIOS
from tests.harness.workload import POET
from tests.server.helpers import eventually
from vllm_kvevents import CacheMirror, HashScheme, Health, block_hashes
from vllm_kvevents._fast_decoders import decode_without_tokens
from vllm_kvevents.schema import BlockStored, decode
from vllm_kvevents.updates import Batch, Synced

SEEDS = max(1, int(os.environ.get("KVEVENTS_SEEDS", "4")) // 4)
REQUESTS = 120


def offloading(**extra):
    options = OFFLOAD_CONNECTORS["OffloadingConnector"]
    extra = {**options["kv_connector_extra_config"], **extra}
    return {**options, "kv_connector_extra_config": extra}


def layout(groups, **options):
    return groups, {"blocks": 40, "seqs": 4, "max_len": 128, **options}


OFFLOADS = {
    "blocks": offloading(),
    "chunks": offloading(blocks_per_chunk=3),
    "described chunks": offloading(blocks_per_chunk=2, self_describing_kv_events=True),
    "simple": OFFLOAD_CONNECTORS["SimpleCPUOffloadConnector"],
}
OFFLOADED = {
    "full": lambda: [full(4)],
    "sliding": lambda: [sliding(4, 8), full(4)],
    "mamba": lambda: [full(4), mamba(4)],
    "chunked": lambda: [full(4), chunked(4, 12)],
}
# As Gemma 4 and DeepSeek V4 have them.
MIXED_SIZES = {
    "two sizes": lambda: [sliding(4, 12), sliding(4, 12), full(8)],
    "three sizes": lambda: [sliding(4, 8), full(8), sliding(2, 4), sliding(2, 8)],
}
LAYOUTS = {
    **{name: (groups, options) for name, (groups, _, _, options) in SCENARIOS.items()},
    "sliding first": layout([sliding(4, 8), sliding(4, 8), full(4)], blocks=64),
    "mamba first": layout([mamba(4), full(4)]),
    "all four kinds": layout([mamba(4), chunked(4, 8), sliding(4, 6), full(4)], blocks=80),
    "partial entries in two groups": layout([full(8), mamba(8), full(8)], hash_size=2),
    "speculative, mamba": layout([full(4), mamba(4)], draft_tokens=2),
    "speculative, offload": layout([full(4)], draft_tokens=2, blocks=20, connector=offloading()),
    "simple offload, partial entries": layout(
        [full(8), mamba(8)], hash_size=2, blocks=16, connector=OFFLOADS["simple"]
    ),
    "offload, partial entries": layout(
        [full(8), mamba(8)], hash_size=2, blocks=16, connector=offloading()
    ),
    **{
        f"offload of {kind}, {name}": layout(groups(), blocks=18 * len(groups()), connector=options)
        for kind, options in OFFLOADS.items()
        for name, groups in OFFLOADED.items()
    },
    **{
        f"offload of {kind}, {name}": layout(
            groups(), blocks=blocks, connector=offloading(cpu_bytes_to_use=1 << 22, **options)
        )
        for kind, options in {"blocks": {}, "chunks": {"blocks_per_chunk": 2}}.items()
        for (name, groups), blocks in zip(MIXED_SIZES.items(), (40, 84), strict=True)
    },
}
if not vllm_is_before("0.35"):
    LAYOUTS |= {
        "a tier that is only written": layout(
            [full(4)], blocks=18, connector=offloading(access_mode="write")
        ),
        "bounded replay": layout([full(4), sliding(4, 8, bounded_replay=True)]),
        "bounded replay, offload": layout(
            [full(4), sliding(4, 8, bounded_replay=True)], blocks=24, connector=offloading()
        ),
    }
# The cases that `help(vllm_kvevents)` lists as not modelled. Even there no number may be wrong.
MAY_NOT_TELL = {"offload, partial entries", "offload of simple, chunked"}
if vllm_is_before("0.34"):
    MAY_NOT_TELL.add("speculative, offload")


def undescribed(payload):
    """A batch as it would be from an engine that does not send its layout."""
    batch = decode(payload)
    for event in batch.events:
        if isinstance(event, BlockStored):
            event.layout = None
    return batch


DECODERS = {"tokens": decode, "no tokens": decode_without_tokens, "undescribed": undescribed}


class Traffic:
    """Repeats, forks and next turns of a few prompts, some with a salt or an adapter."""

    def __init__(self, seed):
        self._pick = random.Random(seed)
        self._earlier = [([1, 2], {})]

    def next(self):
        pick = self._pick
        tokens, keys = pick.choice(self._earlier[-12:])
        cut = tokens[: pick.randint(0, len(tokens))]
        start = pick.choice((tokens, tokens, cut, tokens + [SAMPLED_TOKEN] * 5, []))
        if not start:
            keys = pick.choice(({}, {}, {"cache_salt": "pepper"}, {"lora_request": POET}))
        tail = [pick.randrange(10, 14) for _ in range(pick.choice((0, 0, 1, 4, 9, 24)))]
        tokens = (start + tail)[:48] or [3]
        self._earlier.append((tokens, keys))
        return tokens, keys, pick.choice((1, 1, 2, 6))


def match_arguments(keys):
    if "lora_request" in keys:
        return dict(lora_name=POET.lora_name, lora_path=POET.lora_path)
    return keys


def serve(engine, tokens, **options):
    """The tokens that the engine did not compute, by its own count."""
    request = engine.add(tokens, **options)
    hit = None
    while engine.busy:
        engine.step()
        for new in engine.scheduled.scheduled_new_reqs:
            if new.req_id == request.request_id and hit is None:
                hit = new.num_computed_tokens
    for _ in range(3):  # a connector announces its stores a step or two later
        engine.step()
    return hit


def play(name, seed):
    """For each kind of mirror, how often it was right, could not tell, or was wrong."""
    groups, options = LAYOUTS[name]
    traffic = Traffic(seed)
    outcomes = {kind: Counter() for kind in DECODERS}
    mirrors = {kind: CacheMirror() for kind in DECODERS}
    for mirror in mirrors.values():
        mirror.apply(Synced(STREAM))
    with Engine(groups, **options) as engine:
        for number in range(REQUESTS):
            tokens, keys, outputs = traffic.next()
            matches = {
                kind: mirror.match(tokens, **match_arguments(keys))[STREAM]
                for kind, mirror in mirrors.items()
            }
            has_silent_group = len(mirrors["undescribed"].groups(STREAM)) < len(
                mirrors["tokens"].groups(STREAM)
            )
            hit = serve(engine, tokens, outputs=outputs, **keys)
            for kind, match in matches.items():
                case = f"{name}, seed {seed}, request {number}, {kind}: {match}, but hit {hit}"
                if kind == "undescribed" and has_silent_group:
                    continue  # nothing shows that the group exists
                assert sum(match.by_medium.values()) <= hit, case
                assert match.tokens in (hit, None), case
                assert (match.tokens is None) == bool(match.reason), case
                outcomes[kind]["cannot tell" if match.reason else "hit" if hit else "miss"] += 1
                outcomes[kind]["load"] += "CPU" in match.by_medium
            for payload in engine.payloads:
                for kind, mirror in mirrors.items():
                    mirror.apply(Batch(STREAM, 0, DECODERS[kind](payload)))
            engine.payloads.clear()
            groups = mirrors["tokens"].groups(STREAM)
            if "bounded replay" in name or any(group.held_back for group in groups):
                mirrors["undescribed"] = CacheMirror()  # nor does anything show that
                mirrors["undescribed"].apply(Synced(STREAM))
    return outcomes


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_prediction_is_the_engines_count(name, monkeypatch):
    if "xxhash" in name:
        monkeypatch.setenv("PYTHONHASHSEED", "42")
    for seed in range(SEEDS):
        outcomes = play(name, seed)
        print(name, {kind: dict(counts) for kind, counts in outcomes.items()})
        for kind in ("tokens", "no tokens"):
            assert outcomes[kind]["hit"] > (0 if name in MAY_NOT_TELL else 5)
            if name not in MAY_NOT_TELL:
                assert outcomes[kind]["cannot tell"] == 0
                assert outcomes[kind]["load"] or "offload" not in name.lower()


def test_a_match_names_its_media(start):
    engine = start([full(4)], blocks=14, max_len=48, connector=offloading(blocks_per_chunk=4))
    for prompt in (range(33), range(100, 137)):
        serve(engine, prompt)
    match = engine.mirror().match(range(40))[STREAM]
    assert match == (32, {"GPU": 12, "CPU": 20}, Health.EXACT, None)
    assert serve(engine, range(40)) == 32


@pytest.mark.skipif(vllm_is_before("0.35"), reason="its tiers are configured in another way")
def test_with_a_storage_tier_it_cannot_tell(start, tmp_path):
    tiers = [{"type": "fs", "root_dir": str(tmp_path)}]
    connector = offloading(spec_name="TieringOffloadingSpec", secondary_tiers=tiers)
    engine = start([full(4)], connector=connector)
    engine.add(range(9), outputs=100)
    eventually(lambda: bool(engine.step()), True)  # its lookup runs on a thread
    match = engine.mirror().match(range(20))[STREAM]
    assert (match.tokens, match.by_medium, "storage" in match.reason) == (None, {"GPU": 8}, True)


def test_stock_vllm_is_predicted_from_its_stores_alone(start):
    engine = start([sliding(4, 8), full(4)], stock=True)
    serve(engine, range(41))
    mirror = engine.mirror()
    kinds = [(group.kind, group.block_size, group.window) for group in mirror.groups(STREAM)]
    assert kinds == [("sliding_window", 4, 8), ("full_attention", 4, None)]
    for prompt in (range(45), [*range(24), *[1] * 9]):
        assert engine.mirror().match(prompt)[STREAM].tokens == serve(engine, prompt)


@pytest.mark.parametrize("algorithm", ["sha256", "sha256_cbor", "xxhash", "xxhash_cbor"])
def test_the_public_function_gives_vllms_hashes(start, monkeypatch, byte_hashes, algorithm):
    monkeypatch.setenv("PYTHONHASHSEED", "90125")
    engine = start([full(4)], hash_algorithm=algorithm, draft_tokens=2)
    keys = dict(cache_salt="pepper", lora_request=POET)
    tokens = [0, 255, 256, 65_535, 65_536, 150_000, *range(20)]
    scheme = HashScheme(4, algorithm, "90125", engine.lookahead, as_bytes=True)
    ours = block_hashes(tokens, scheme, cache_salt="pepper", **match_arguments(keys))
    assert ours == engine.request(tokens, **keys).block_hashes != []


@pytest.mark.parametrize("decoder", ["tokens", "no tokens"])
def test_an_unknown_seed_cannot_be_told_until_it_is_stated(start, monkeypatch, decoder):
    def match(**options):
        mirror = CacheMirror(**options)
        mirror.apply(Synced(STREAM))
        for payload in engine.payloads:
            mirror.apply(Batch(STREAM, 0, DECODERS[decoder](payload)))
        return mirror.match(range(21))[STREAM]

    monkeypatch.setenv("PYTHONHASHSEED", "90125")
    engine = start([full(4)])
    serve(engine, range(21))
    for options in ({}, {"scheme": HashScheme(4, seed="a wrong one")}):
        assert match(**options).tokens is None
        assert "PYTHONHASHSEED" in match(**options).reason
    assert match(scheme=HashScheme(4, seed="90125")).tokens == 20


def test_a_random_seed_cannot_be_told(start, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    engine = start([full(4)], hash_algorithm="xxhash")
    serve(engine, range(21))
    match = engine.mirror().match(range(21))[STREAM]
    assert (match.tokens, "random seed" in match.reason) == (None, True)


def test_a_wrong_path_of_an_adapter_is_not_taken_for_a_miss(start):
    engine = start([full(4)])
    serve(engine, range(21), lora_request=POET)
    match = engine.mirror().match(range(21), lora_name="poet", lora_path="/elsewhere")[STREAM]
    assert (match.tokens, "check lora_path" in match.reason) == (None, True)


def test_only_the_start_of_a_prompt_carries_the_layout(start):
    events = start([full(4)]).run(range(9), outputs=5)
    first, later = (event.layout for event in events)
    assert msgspec.json.decode(first)["groups"] == [
        {"index": 0, "kind": "full_attention", "block_size": 4}
    ]
    assert later is None
