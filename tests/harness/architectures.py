"""Small configs of real architectures, for `sandbox MODEL` and `--model`. Imports no vLLM.

Each has the cache shapes and the pattern of layers of a published model, so vLLM gives it the same
groups and block sizes. It has few layers and few experts, so it builds in two or three seconds.
"""

import json
from pathlib import Path
from typing import NamedTuple


class Architecture(NamedTuple):
    config: dict
    flags: tuple[str, ...] = ()  # of `vllm serve`


def _config(architecture, model_type, **shape):
    common = dict(dtype="bfloat16", vocab_size=262_144, max_position_embeddings=32_768)
    common |= dict(hidden_size=1024, intermediate_size=1024, eos_token_id=256)
    return {"architectures": [architecture], "model_type": model_type, **common, **shape}


def _layers(kind, count):
    """Layers of one kind, and then a layer of full attention."""
    return dict(num_hidden_layers=count + 1, layer_types=[kind] * count + ["full_attention"])


def _heads(queries, keys, size):
    return dict(num_attention_heads=queries, num_key_value_heads=keys, head_dim=size)


_DEEPSEEK = dict(
    hidden_act="silu",
    rms_norm_eps=1e-6,
    q_lora_rank=1024,
    qk_rope_head_dim=64,
    index_head_dim=128,
    index_n_heads=64,
    n_routed_experts=8,
    n_shared_experts=1,
    num_experts_per_tok=2,
    moe_intermediate_size=1024,
    norm_topk_prob=True,
    routed_scaling_factor=1.5,
    topk_method="noaux_tc",
    rope_theta=10_000,
    rope_scaling=dict(
        type="yarn", factor=8, original_max_position_embeddings=4096, beta_fast=32, beta_slow=1
    ),
    quantization_config=dict(
        quant_method="fp8",
        fmt="e4m3",
        scale_fmt="ue8m0",
        activation_scheme="dynamic",
        weight_block_size=[128, 128],
    ),
)

ARCHITECTURES = {
    "dense": Architecture(
        _config("Qwen3ForCausalLM", "qwen3", num_hidden_layers=2, **_heads(8, 8, 128))
    ),
    "gpt-oss": Architecture(
        _config(
            "GptOssForCausalLM",
            "gpt_oss",
            **_layers("sliding_attention", 1),
            **_heads(64, 8, 64),
            sliding_window=128,
            max_position_embeddings=131_072,
            num_local_experts=4,
            num_experts_per_tok=2,
        )
    ),
    "gemma4": Architecture(
        _config(
            "Gemma4ForCausalLM",
            "gemma4_text",
            **_layers("sliding_attention", 5),
            **_heads(16, 8, 256),
            sliding_window=1024,
            global_head_dim=512,
            num_global_key_value_heads=2,
            attention_k_eq_v=True,
            hidden_size_per_layer_input=0,
        )
    ),
    "qwen3.5": Architecture(
        _config(
            "Qwen3_5ForCausalLM",
            "qwen3_5_text",
            **_layers("linear_attention", 3),
            **_heads(24, 4, 256),
            linear_conv_kernel_dim=4,
            linear_key_head_dim=128,
            linear_value_head_dim=128,
            linear_num_key_heads=16,
            linear_num_value_heads=48,
            mamba_ssm_dtype="float32",
        )
    ),
    "nemotron": Architecture(
        _config(
            "NemotronHForCausalLM",
            "nemotron_h",
            num_hidden_layers=6,
            hybrid_override_pattern="MMMM*-",
            **_heads(32, 2, 128),
            mamba_num_heads=64,
            mamba_head_dim=64,
            ssm_state_size=128,
            n_groups=8,
            conv_kernel=4,
            chunk_size=128,
            mamba_ssm_cache_dtype="float32",
        )
    ),
    "deepseek-v3.2": Architecture(
        _config(
            "DeepseekV32ForCausalLM",
            "deepseek_v32",
            **_DEEPSEEK,
            num_hidden_layers=2,
            first_k_dense_replace=1,
            num_attention_heads=128,
            num_key_value_heads=128,
            kv_lora_rank=512,
            qk_nope_head_dim=128,
            v_head_dim=128,
            index_topk=2048,
            n_group=1,
            topk_group=1,
            scoring_func="sigmoid",
        ),
        ("--tensor-parallel-size", "8"),
    ),
    "deepseek-v4": Architecture(
        _config(
            "DeepseekV4ForCausalLM",
            "deepseek_v4",
            **_DEEPSEEK,
            num_hidden_layers=6,
            compress_ratios=[0, 4, 128, 4, 128, 4],
            **_heads(64, 1, 512),
            sliding_window=128,
            index_topk=512,
            compress_rope_theta=160_000,
            expert_dtype="fp4",
            hc_eps=1e-6,
            hc_mult=4,
            hc_sinkhorn_iters=20,
            num_hash_layers=1,
            o_groups=8,
            o_lora_rank=1024,
            scoring_func="sqrtsoftplus",
            swiglu_limit=10.0,
        ),
        ("--kv-cache-dtype", "fp8"),
    ),
}


def model_folder(name: str, parent: Path, **changes) -> Path:
    """Write the architecture's config.json into a folder of that name."""
    folder = parent / name
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(ARCHITECTURES[name].config | changes))
    return folder
