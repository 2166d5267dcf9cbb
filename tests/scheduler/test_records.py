"""What an engine with no settings says of its requests, of itself and of its pool."""

import json
import mmap
import time

import pytest
import vllm
from msgspec import msgpack
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

from tests.harness.connectors import Load, connector, scripted
from tests.harness.engine import STREAM
from tests.harness.groups import full, mamba, sliding
from vllm_kvevents import CacheMirror, Health
from vllm_kvevents._cache.naming import landmark_depths
from vllm_kvevents.schema import decode
from vllm_kvevents.updates import Batch, Gap, Synced


def sent(engine, field):
    events = (event for payload in engine.payloads for event in decode(payload).events)
    return [value for event in events if (value := getattr(event, field, None)) is not None]


def joined_late(engine, missed):
    mirror = CacheMirror()
    mirror.apply(Gap(STREAM, missed, "", joined=True))
    mirror.apply(Synced(STREAM))
    for seq, payload in enumerate(engine.payloads[missed:], missed):
        mirror.apply(Batch(STREAM, seq, decode(payload)))
        yield mirror


def test_a_request_has_an_admission_and_an_ending(start):
    engine = start([sliding(4, 8), full(4)])
    engine.run(range(9))
    arrived_at = time.time() - 3
    asker = dict(session_id="chat", tag="app", name="1_cmpl-x-0-0123abcd")
    request = engine.add(range(18), outputs=9, arrival_time=arrived_at, **asker)
    first_store, *others = engine.drain()
    admission, ending = first_store.admission, sent(engine, "ending")[1]
    assert not any(event.admission or event.origin == "REUSED" for event in others)
    assert (admission.prompt_tokens, admission.hit_tokens, admission.loaded_tokens) == (18, 8, 0)
    assert (admission.call, admission.session_id, admission.tag) == ("cmpl-x", "chat", "app")
    assert (admission.group, admission.block_size, admission.blocks) == (1, 4, 4)
    assert admission.hit_hash == engine.hash_at(request, 8)
    assert admission.landmarks == tuple(engine.hash_at(request, end) for end in (4, 8, 12, 16))
    assert (ending.prompt_tokens, ending.output_tokens, ending.reason) == (18, 9, "length")
    assert admission.arrived_at == arrived_at
    assert 3 <= admission.queue_seconds <= ending.first_token_at - arrived_at
    assert ending.first_token_at < ending.ended_at <= time.time()


def test_so_has_one_that_stores_nothing(start):
    engine = start([full(4)])
    engine.run(range(9))
    assert engine.run(range(9)) == engine.run([1, 2], sampling={"prompt_logprobs": 1}) == []
    facts = [(a.prompt_tokens, a.hit_tokens, a.reads_cache) for a in sent(engine, "admission")]
    assert facts == [(9, 0, True), (9, 8, True), (2, 0, False)]
    assert len(sent(engine, "ending")) == 3


def test_an_abort_ends_a_request_even_before_its_admission(start):
    engine = start([full(4)], seqs=1)
    names = [engine.add(range(n), outputs=50).request_id for n in (9, 7)]
    engine.step()
    engine.scheduler.finish_requests(names, RequestStatus.FINISHED_ABORTED)
    engine.drain()
    endings = sorted((e.prompt_tokens, e.output_tokens, e.reason) for e in sent(engine, "ending"))
    assert endings == [(7, 0, "abort"), (9, 1, "abort")]
    assert len(sent(engine, "admission")) == 1


@pytest.mark.parametrize(
    ("load", "arrived"),
    [
        (Load(16), 16),
        (Load(16, 1), 16),
        (Load(16, 1, 8), 8),
        (Load(16, 1, 0), 0),
        (Load(16, None, 8), 8),
    ],
    ids=str,
)
def test_the_ending_says_what_a_load_really_brought(start, load, arrived):
    engine = start([full(4)], connector=scripted())
    engine.run(range(25), loads=[load])
    assert sent(engine, "admission")[0].loaded_tokens == 16
    assert [ending.loaded_tokens for ending in sent(engine, "ending")] == [arrived]


def test_a_load_that_is_aborted_has_brought_nothing(start):
    engine = start([full(4)], connector=scripted())
    request = engine.add(range(25), loads=[Load(16, steps=3)])
    engine.step()
    engine.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)
    engine.drain()
    assert [ending.loaded_tokens for ending in sent(engine, "ending")] == [0]


def test_streamed_input_is_no_output(start):
    engine = start([full(4)])
    for tokens in (range(10), range(6)):
        engine.add(tokens, name="session", outputs=3, resumable=True)
        for _ in range(4):
            engine.step()
    engine.add([1], name="session")
    engine.drain()
    (ending,) = sent(engine, "ending")
    assert sent(engine, "more_input") == [(12, 18)]
    assert (ending.prompt_tokens, ending.output_tokens) == (16, 5)


def test_a_record_is_small_and_gives_nothing_away(start):
    engine = start([full(16)], blocks=9000, max_len=1 << 17, budget=1 << 17)
    prompt = [77_777] * 128_001
    secrets = dict(cache_salt="pepper", lora_request=LoRARequest("poet", 3, "/private/poet"))
    engine.run(prompt, **secrets)
    engine.payloads.clear()
    engine.run(prompt, name="é" * 999, tag=["\ud800"] * 999, session_id="s" * 999, **secrets)
    (admission,) = sent(engine, "admission")
    assert (admission.hit_tokens, admission.adapter) == (128_000, "poet")
    assert len(admission.landmarks) == len(landmark_depths(8000)) < 50
    assert len(msgpack.encode(admission)) < 1200
    for secret in (b"pepper", b"private", msgpack.encode(77_777)):
        assert secret not in b"".join(engine.payloads)


@pytest.mark.parametrize("params", ["text", 5, ["do_remote_prefill"]])
def test_odd_extra_arguments_do_no_harm(start, params):
    engine = start([full(4)])
    request = engine.request(range(9))
    request.kv_transfer_params = params
    engine.scheduler.add_request(request)
    assert engine.drain()[0].admission.decodes is False


def test_the_engine_describes_itself_again_and_again(start):
    options = dict(cpu_bytes_to_use=1 << 20, store_threshold=2, eviction_policy="arc")
    tier = connector("OffloadingConnector", **options)
    engine = start([full(4), sliding(4, 8)], blocks=40, retention=12, connector=tier)
    for _ in range(40):
        engine.run(range(9))
    first, *repeats = map(json.loads, sent(engine, "engine"))
    assert len(repeats) >= 2
    assert (first["vllm"], first["blocks"]) == (vllm.__version__, 40)
    assert first["model"] == sent(engine, "admission")[0].model
    assert [group["kind"] for group in first["layout"]["groups"]][1] == "sliding_window"
    settings = first["settings"]
    assert (settings["max_num_seqs"], settings["prefix_cache_retention_interval"]) == (8, 12)
    assert settings["connectors"][0]["options"].items() >= options.items()
    assert settings["connectors"][0]["blocks"] == (1 << 20) // mmap.PAGESIZE
    whole, window = first["managers"]
    assert (whole["name"], whole["block_size"]) == ("FullAttentionManager", 4)
    assert (window["name"], window["params"]["sliding_window"]) == ("SlidingWindowManager", 8)


def test_a_connectors_other_text_is_not_described(start):
    engine = start([full(4)], connector=scripted(password="s3cret"))
    engine.run(range(9))
    assert "ScriptedConnector" in sent(engine, "engine")[0]
    assert b"s3cret" not in b"".join(engine.payloads)


@pytest.mark.parametrize("groups", [[full(4)], [full(4), mamba(4)]], ids=["full", "mamba"])
def test_a_late_mirror_is_exact_once_it_has_every_copy(start, groups):
    engine = start(groups, blocks=24)
    for _ in range(2):  # the second makes a second copy of its last block
        engine.run(range(8))
    missed = len(engine.payloads)
    truths = []
    for first in (0, *range(100, 1500, 100)):
        engine.add(range(first, first + 8))
        while engine.busy:
            engine.step()
            truths += [engine.resident()] * (len(engine.payloads) - missed - len(truths))
    healths = []
    for mirror, truth in zip(joined_late(engine, missed), truths, strict=True):
        healths.append(mirror.health(STREAM))
        found = {(*at[1:3], key[2]): at.copies for key in truth for at in mirror.locate(key[2])}
        assert (found == truth) >= (healths[-1] is Health.EXACT)
    assert (healths[0], healths[-1]) == (Health.PARTIAL, Health.EXACT)
    engine.run(range(1400, 1409))
    assert (
        mirror.match(range(1400, 1409))[STREAM].tokens == sent(engine, "admission")[-1].hit_tokens
    )


def test_the_count_does_not_vouch_for_an_offload_tier(start):
    tier = connector("OffloadingConnector", cpu_bytes_to_use=1 << 20)
    engine = start([full(4)], blocks=8, connector=tier)
    for first in range(0, 900, 100):
        engine.run(range(first, first + 17))
    *_, mirror = joined_late(engine, 2)
    assert mirror.blocks(STREAM)["GPU", 0] == len(engine.resident())
    assert mirror.health(STREAM) is Health.PARTIAL


@pytest.mark.parametrize("unsaid", ["store", "removal"])
def test_a_mirror_that_differs_from_the_count_is_partial(start, unsaid):
    engine = start([full(4)])
    engine.run(range(9))
    assert engine.mirror().health(STREAM) is Health.EXACT
    (pool,) = engine.pools
    if unsaid == "store":
        pool.cache_full_blocks(engine.request(range(50, 55)), pool.get_new_blocks(1), 0, 1, 4, 0)
    else:
        pool.evict_blocks({block.block_id for block in pool.blocks if block.block_hash})
    assert pool.take_events(), "these never reach the mirror"
    engine.run(range(100, 109))
    mirror = engine.mirror()
    assert mirror.health(STREAM) is Health.PARTIAL
    assert sum(mirror.blocks(STREAM).values()) <= len(engine.resident())
