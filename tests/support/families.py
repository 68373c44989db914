"""Current model families, at toy size."""

from tests.support.tiny import byte_tokenizer, tiny_config, tiny_model

HEAD, WINDOW = {"head_dim": 8}, {"sliding_window": 4}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"layer_types": ["linear_attention", "linear_attention", "full_attention"], "head_dim": 32}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
SIZES = {
    "llama": {},
    "mistral": HEAD | WINDOW,
    "mixtral": HEAD | {"num_local_experts": 4},
    "qwen2": {},
    "qwen3": HEAD,
    "qwen3_moe": HEAD | EXPERTS | {"num_experts": 4},
    "qwen3_5_text": DELTA,
    "qwen3_next": DELTA | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "gemma2": HEAD | WINDOW | {"final_logit_softcapping": 2.0},
    "gemma3_text": HEAD | WINDOW,
    "gemma4_text": HEAD
    | WINDOW
    | {
        "final_logit_softcapping": 2.0,
        "global_head_dim": 8,
        "vocab_size_per_layer_input": 257,
        "hidden_size_per_layer_input": 8,
    },
    "phi": {},
    "phi3": {},
    "olmo2": {},
    "olmo3": WINDOW,
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "granite": {"logits_scaling": 4.0},
    "granitemoehybrid": MAMBA
    | {"layer_types": ["mamba", "attention", "mamba"], "num_local_experts": 4, "shared_intermediate_size": 16},
    "gpt_oss": HEAD | WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "cohere2": WINDOW,
    "smollm3": {},
    "glm4": HEAD,
    "deepseek_v3": LATENT
    | EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "mamba2": {"num_heads": 8, "head_dim": 8, "state_size": 8, "n_groups": 1, "chunk_size": 8},
}


def model_of(name, **overrides):
    settings = {"initializer_range": 0.1, "pad_token_id": 0} | SIZES[name] | overrides
    return tiny_model(name, byte_tokenizer(), **settings)


def deep_config(name, layers, vocab_size):
    """The family's pattern of three layers, repeated."""
    settings = SIZES[name] | {"num_hidden_layers": layers, "vocab_size": vocab_size, "pad_token_id": 0}
    if "layer_types" in settings:
        settings["layer_types"] = settings["layer_types"] * (layers // 3)
    if "vocab_size_per_layer_input" in settings:
        settings["vocab_size_per_layer_input"] = vocab_size
    return tiny_config(name, **settings)
