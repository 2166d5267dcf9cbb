"""The store event that the engine sends."""

from vllm_kvevents.block_pool_ext import OriginBlockStored as LabelledStored

__all__ = ["LabelledStored"]
