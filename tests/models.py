"""The models that the tests run: one small real one, and tiny random ones of each family."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_ALTERNATING = ["sliding_attention", "full_attention", "sliding_attention"]

ODD_FAMILIES = {
    "opt-narrow": ("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}),
    "minimax": ("minimax", {"num_local_experts": 4}),
    "gemma3n": (
        "gemma3n_text",
        {
            "layer_types": _ALTERNATING,
            "hidden_size_per_layer_input": 8,
            "num_kv_shared_layers": 0,
            "activation_sparsity_pattern": [0.0] * 3,
        },
    ),
}
FAST_FAMILIES = {
    "llama": ("llama", {}),
    "llama-tied-mha": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama-dynamic-rope": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0, 1]}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {"sliding_window": 8, "attn_logit_softcapping": 0.5}),
    "gemma3": ("gemma3_text", {"sliding_window": 8, "layer_types": _ALTERNATING}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5}),
    "gpt2": ("gpt2", {"num_key_value_heads": 4}),
    "granite": ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.3}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3-moe": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2}),
}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 8, "mamba_n_groups": 2}
_CONVOLVED = {"layer_types": ["conv", "full_attention", "conv"]}
RECURRENT_FAMILIES = {
    "qwen3.5": ("qwen3_5_text", _DELTA),
    "qwen3.5-moe": ("qwen3_5_moe_text", _DELTA | _EXPERTS),
    "qwen3-next": ("qwen3_next", _DELTA | _EXPERTS),
    "lfm2": ("lfm2", _CONVOLVED),
    "lfm3": ("lfm3", _CONVOLVED),
    "granite4-h": (
        "granitemoehybrid",
        {"layer_types": _DELTA["layer_types"], "num_local_experts": 4, **_MAMBA},
    ),
    "nemotron3": (
        "nemotron_h",
        {
            "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"],
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "ssm_state_size": 8,
            "n_groups": 2,
            "n_routed_experts": 4,
            "moe_intermediate_size": 16,
            "moe_shared_expert_intermediate_size": 16,
        },
    ),
    "bamba": ("bamba", {"attn_layer_indices": [1], **_MAMBA}),
}
FAST_FAMILIES |= RECURRENT_FAMILIES | {
    "gpt-oss": ("gpt_oss", {"sliding_window": 8, "num_local_experts": 4}),
    "llama4": (
        "llama4_text",
        {
            "no_rope_layers": [1, 0, 1],
            "attention_chunk_size": 8,
            "floor_scale": 4,
            "num_local_experts": 4,
            "intermediate_size_mlp": 32,
        },
    ),
    "deepseek-v3": (
        "deepseek_v3",
        {
            "num_key_value_heads": 4,
            "head_dim": 8,
            "kv_lora_rank": 24,
            "q_lora_rank": 32,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 16,
            "v_head_dim": 12,
            "first_k_dense_replace": 1,
            "n_routed_experts": 4,
            "n_group": 1,
            "topk_group": 1,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
        },
    ),
    "phi4-mini": (
        "phi3",
        {
            "original_max_position_embeddings": 100,
            "rope_parameters": {
                "rope_type": "longrope",
                "short_factor": [1.0] * 8,
                "long_factor": [4.0] * 8,
            },
        },
    ),
}
ODD_FAMILIES["qwen4"] = ("qwen4_text", _DELTA | {"layer_types": None, "num_hidden_layers": 4})
PORTABLE_FAMILIES = {
    "mamba": ("mamba", {"state_size": 4}),
    "bloom": ("bloom", {}),
}


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(SMALL_MODEL)


def tiny_model(family="llama", **changes):
    """A random model with the small model's vocabulary, and plain eager attention."""
    kind, settings = (FAST_FAMILIES | PORTABLE_FAMILIES | ODD_FAMILIES)[family]
    settings = {"vocab_size": len(tokenizer()), **_TINY, **settings, **changes}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **settings), attn_implementation="eager"
    )
    with torch.no_grad():
        # Norm weights and biases start as constants, which would hide a mix-up between them.
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    return model.eval()
