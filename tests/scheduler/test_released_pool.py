"""What version 0.1.0 released in `block_pool_ext`. Adding to it passes, and nothing else does."""

from importlib import import_module

import pytest
from vllm.distributed.kv_events import BlockStored
from vllm.v1.core.block_pool import BlockPool

from tests.harness.producer import PATCHED, LabelledStored, LabellingPool
from tests.plain.signatures import assert_compatible


class ReleasedPool:
    def __init__(self, *args, **kwargs): ...

    def cache_full_blocks(
        self,
        request,
        blocks,
        num_cached_blocks,
        num_full_blocks,
        block_size,
        kv_cache_group_id,
        block_mask=None,
    ): ...

    def cache_partial_block(
        self,
        request,
        block,
        num_tokens,
        kv_cache_group_id,
        block_size,
        replace_existing_hashes=False,
    ): ...

    def emit_cached_block_events(
        self, request, num_cached_blocks, block_size, kv_cache_group_id
    ): ...

    def reset_prefix_cache(self): ...

    def take_events(self): ...


METHODS = [name for name, member in vars(ReleasedPool).items() if callable(member)]
ADDED_FIELDS = ("origin", "promotion", "request_id", "load_seconds")


def test_names():
    module = import_module(
        "vllm._kvevents.block_pool_ext" if PATCHED else "vllm_kvevents.block_pool_ext"
    )
    assert {"OriginBlockPool", "OriginBlockStored"} <= set(module.__all__)
    assert issubclass(module.OriginBlockPool, BlockPool)
    assert issubclass(module.OriginBlockStored, BlockStored)


@pytest.mark.parametrize("name", METHODS)
def test_the_pools_arguments(name):
    assert_compatible(getattr(LabellingPool, name), getattr(ReleasedPool, name))


def test_the_added_fields_follow_vllms_own_and_are_optional():
    fields = LabelledStored.__struct_fields__
    start = fields.index("origin")
    assert fields[start : start + len(ADDED_FIELDS)] == ADDED_FIELDS
    if not PATCHED:  # where the two classes are one
        assert fields[:start] == BlockStored.__struct_fields__
    store = LabelledStored([1], None, [7], 1, None, "GPU", None)
    assert [getattr(store, name) for name in ADDED_FIELDS] == [None] * len(ADDED_FIELDS)


def test_the_wire_tag_is_vllms():
    assert LabelledStored.__struct_config__.tag == "BlockStored"
