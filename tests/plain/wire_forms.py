"""A store's fields, as each release of vLLM and the plugin put them on the wire."""

STORE = dict(block_hashes=[11, 12], parent_block_hash=10, token_ids=[1, 2, 3, 4], block_size=2)
V0_10 = dict(STORE, lora_id=3, medium="GPU")
V0_18 = dict(V0_10, lora_name="poet", extra_keys=[("poet", "salt"), None])
V0_22 = dict(V0_18, group_idx=1, kv_cache_spec_kind="sliding", kv_cache_spec_sliding_window=8)
V0_33 = dict(V0_22, locality="LOCAL", ownership="o", session_id="s", lookahead_token_ids=[[3], [5]])
LABELLED = dict(V0_33, origin="PROMOTED", promotion="LOADED", request_id="r", load_seconds=0.5)


def store(**fields):
    return {"type": "BlockStored", **STORE, **fields}
