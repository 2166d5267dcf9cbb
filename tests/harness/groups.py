"""KV cache groups. Since 0.35 vLLM describes them by their manager, and before by their spec."""

import itertools

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

BY_MANAGER = hasattr(specs, "KVCacheGroup")
_OLD_NAMES = ("Source", "Resident")  # of HiSparse's managers
_names = (f"layer{number}" for number in itertools.count())


def _group(kind, spec_args, params=None, *, spec=None, **group_args):
    """`kind` is what the names of the manager and the older spec class start with."""
    params = params or {}
    if not BY_MANAGER:
        layer = getattr(specs, f"{kind}Spec")(**spec_args, **params)
        return specs.KVCacheGroupSpec([next(_names)], layer, **group_args)
    layer = getattr(specs, spec or "AttentionSpec")(**spec_args)
    config = getattr(managers, f"{kind}Manager").layer_config(layer, **params)
    return specs.KVCacheGroup.from_layers({next(_names): config}, **group_args)


def _attention(block_size):
    return dict(block_size=block_size, num_kv_heads=1, head_size=1, dtype=torch.float32)


def full(block_size, **group_args):
    return _group("FullAttention", _attention(block_size), **group_args)


def mla(block_size):
    if BY_MANAGER:
        return _group("FullAttention", _attention(block_size), spec="MLAAttentionSpec")
    return _group("MLAAttention", _attention(block_size))


def sharded(block_size):
    """Full attention whose blocks are spread over the decode context parallel ranks."""
    group = full(block_size)
    if BY_MANAGER:
        group.dcp_sharded = True
    return group


def sliding(block_size, window, **params):
    return _group("SlidingWindow", _attention(block_size), {"sliding_window": window, **params})


def chunked(block_size, chunk):
    return _group("ChunkedLocalAttention", _attention(block_size), {"attention_chunk_size": chunk})


def mamba(block_size, **params):
    state = dict(block_size=block_size, shapes=((1,),), dtypes=(torch.float32,))
    caching = {"enable_prefix_caching": True} if BY_MANAGER else {"mamba_cache_mode": "align"}
    return _group("Mamba", state, {**caching, **params}, spec="MambaSpec")


def hisparse(block_size):
    """The host, indexer, device and hot groups, in vLLM's order."""
    roles = specs.KVCacheGroupRole
    pages = dict(block_size=block_size, page_size=8 * block_size)
    local = dict(spec="HiSparsePageSpec", enable_kv_transfer=False)
    host, device = ("Host", "Device") if hasattr(managers, "HiSparseHostManager") else _OLD_NAMES
    return [
        _group(f"HiSparse{host}", _attention(block_size), host_resident=True)
        if BY_MANAGER
        else full(block_size, host_resident=True, role=roles.HISPARSE_SOURCE),
        full(block_size, role=roles.HISPARSE_INDEXER),
        _group(f"HiSparse{device}", pages, **local),
        _group("HiSparseHot", pages, {"blocks_per_request": 2}, **local),
    ]


def block_size_of(group):
    return group.block_size if BY_MANAGER else group.kv_cache_spec.block_size
