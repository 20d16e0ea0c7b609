"""A tiny random model of any family that transformers has, made by shrinking its default config."""

import torch
import transformers

from tests.tiny import EOS, PAD, WORDS

_SIZES = {
    64: "intermediate_size ffn_dim n_inner ffn_hidden_size intermediate_size_mlp mamba_d_ssm dense_intermediate_size",
    32: "hidden_size n_embd d_model embedding_size word_embed_proj_dim out_hidden_size lru_width",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size q_lora_rank kv_lora_rank "
    "moe_shared_expert_intermediate_size mamba_d_head mamba_head_dim expert_ffn_hidden_size",
    8: "head_dim global_head_dim linear_key_head_dim linear_value_head_dim v_head_dim qk_rope_head_dim "
    "qk_nope_head_dim mamba_d_state ssm_state_size state_size hidden_size_per_layer_input rotary_dim "
    "mamba_chunk_size chunk_size",
    5: "sliding_window attention_chunk_size",
    4: "num_hidden_layers n_layer num_layers num_attention_heads n_head num_heads linear_num_value_heads mamba_n_heads "
    "mamba_num_heads num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers depth",
}
_TOKENS = {"bos_token_id": None, "eos_token_id": EOS, "pad_token_id": PAD}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_LATENT = {"num_key_value_heads": 4}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_LOCAL = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_MROPE = {"rope_parameters": {**_ROPE, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}}
_CONV = {"layer_types": ["conv", "full_attention"] * 2}
LONG_ROPE = {
    "max_position_embeddings": 64,
    "original_max_position_embeddings": 18,
    "rope_parameters": {**_ROPE, "rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
}
DYNAMIC_ROPE = {"max_position_embeddings": 20, "rope_parameters": {**_ROPE, "rope_type": "dynamic", "factor": 4.0}}
# What shrinking alone gets wrong, or would leave untested.
CHANGES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    **dict.fromkeys(["deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"], _LATENT),
    "kimi_linear": _HYBRID | _LATENT,
    "gemma3": _LOCAL,
    "gemma3_text": _LOCAL,
    "gemma4": _LOCAL | {"num_kv_shared_layers": 2},
    "gemma4_text": _LOCAL | {"num_kv_shared_layers": 2},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2": _CONV,
    "lfm2_moe": _CONV,
    "mamba2": {"num_heads": 8},
    "nemotron_h": {"layers_block_type": ["mamba", "attention", "moe", "mamba"]},
    "olmo_hybrid": _HYBRID,
    "qwen3_5": _HYBRID | _MROPE,
    "qwen3_5_text": _HYBRID | _MROPE,
    "qwen3_5_moe": _HYBRID | _MROPE,
    "qwen3_next": _HYBRID,
    "qwen3_vl": _MROPE,
}


def _shrunk(default, changes):
    given = default.to_dict()
    sizes = {name: size for size, names in _SIZES.items() for name in names.split()}
    known = {name: size for name, size in sizes.items() if isinstance(given.get(name), int) or name == "head_dim"}
    if "head_dim" not in given or "qk_rope_head_dim" in given:
        del known["head_dim"]
    known |= {name: len(WORDS) for name in ("vocab_size", "vocab_size_per_layer_input") if name in given}
    known |= {name: size for name, size in sizes.items() if "num_key_value" in name and name in given}
    dropouts = {name: 0.0 for name, rate in given.items() if isinstance(rate, float) and "drop" in name}
    # Weights large enough that attention is far from uniform, so that a wrong mask or position shows.
    return known | dropouts | _TOKENS | {"initializer_range": 0.2} | changes


def model(model_type, **changes):
    """A type with a vision tower keeps it, as it is published."""
    default = transformers.AutoConfig.for_model(model_type)
    changes = CHANGES.get(model_type, {}) | changes
    kind = transformers.AutoModelForCausalLM
    if default.get_text_config() is default:
        settings = _shrunk(default, changes)
    else:
        kind = transformers.AutoModelForImageTextToText
        parts = {name: part for name in default.sub_configs if (part := getattr(default, name)) is not None}
        settings = {name: _shrunk(part, changes if name == "text_config" else {}) for name, part in parts.items()}
    torch.manual_seed(0)
    return kind.from_config(transformers.AutoConfig.for_model(model_type, **settings))
