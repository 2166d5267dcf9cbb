"""The form of the labelling under test, and the classes that the engine then uses."""

from importlib.util import find_spec

import vllm

from vllm_kvevents._engine.releases import is_older

from .engine import SERIES

PATCHED = find_spec("vllm._kvevents") is not None

if SERIES:
    from vllm.distributed.kv_events import BlockStored as LabelledStored
    from vllm.v1.core.block_pool import BlockPool as LabellingPool
elif PATCHED:
    from vllm._kvevents.block_pool_ext import OriginBlockPool as LabellingPool
    from vllm.distributed.kv_events import BlockStored as LabelledStored
else:
    from vllm_kvevents.block_pool_ext import OriginBlockPool as LabellingPool
    from vllm_kvevents.block_pool_ext import OriginBlockStored as LabelledStored

__all__ = ["PATCHED", "SERIES", "LabelledStored", "LabellingPool", "vllm_is_before"]


def vllm_is_before(release):
    return is_older(vllm.__version__, release)
