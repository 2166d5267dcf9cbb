"""Each shortcut gives what vLLM's own helper gives."""

import random

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.core import kv_cache_utils as helpers

from tests.harness.groups import full
from vllm_kvevents._engine.wire_fields import HashConverter


@pytest.fixture(params=["int", "bytes"])
def converter(request):
    if request.param == "bytes":
        request.getfixturevalue("byte_hashes")
    return HashConverter()


def digests(count, size):
    draw = random.Random(count).randbytes
    return [b"\xff" * size, bytes(size), *(draw(size) for _ in range(count))][:count]


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize("count", [1, 2, 9, 10, 500])
def test_hash_conversion(converter, count, size):
    hashes = digests(count, size)
    expected = list(map(helpers.maybe_convert_block_hash, hashes))
    assert converter.many(hashes) == list(map(converter.one, hashes)) == expected


@pytest.mark.parametrize("groups", [[0], [300], [2, 0, 70_000]])
@pytest.mark.parametrize("count", [1, 2, 9, 10, 500])
def test_key_conversion(converter, count, groups):
    keys, expected = [], {}
    for index, digest in enumerate(digests(count, 32)):
        group = groups[index % len(groups)]
        keys.append(helpers.make_block_hash_with_group_id(digest, group))
        expected.setdefault(group, []).append(helpers.maybe_convert_block_hash(digest))
    assert converter.by_group(keys) == expected


LORA = LoRARequest("poet", 3, "poet")
IMAGE = MultiModalFeatureSpec(None, "image", "cat", PlaceholderRange(30, 50))


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"cache_salt": "pepper"},
        {"lora_request": LORA},
        {"lora_request": LORA, "cache_salt": "pepper"},
        {"lora_request": LORA, "mm_features": [IMAGE]},
        {"prompt_embeds": torch.arange(400.0).reshape(200, 2)},
    ],
    ids="+".join,
)
def test_long_and_single_block_stores_equal_the_stock_ones(start, keys):
    ours, stock = (
        start([full(4)], budget=120, stock=stock).run(range(200), outputs=10, **keys)
        for stock in (False, True)
    )
    assert [len(event.block_hashes) for event in ours] == [30, 20, 1, 1]
    for event in ours:
        event.origin = event.request_id = event.layout = event.admission = None
    assert ours == stock


def test_evictions_share_one_event(start):
    ours, stock = start([full(4)], blocks=41), start([full(4)], blocks=41, stock=True)
    for engine in (ours, stock):
        engine.run(range(160))
    removed, _ = ours.run(range(200, 360))
    *stock_removals, _ = stock.run(range(200, 360))
    assert removed.block_hashes == [event.block_hashes[0] for event in stock_removals]
    assert len(removed.block_hashes) == 40
