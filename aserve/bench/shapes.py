"""The benchmark's models: each one's `config.json`, and the tensors that follow from it."""

from typing import Any

Tensors = dict[str, tuple[int, ...]]


def _config(architecture: str, family: str, **sizes: Any) -> dict[str, Any]:
    return {
        "architectures": [f"{architecture}ForCausalLM"],
        "model_type": family,
        "torch_dtype": "bfloat16",
        "hidden_act": "silu",
        "attention_bias": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | sizes


CONFIGS = {
    "dense-0.6b": _config(  # as Qwen3 0.6B
        "Qwen3",
        "qwen3",
        num_hidden_layers=28,
        hidden_size=1024,
        intermediate_size=3072,
        vocab_size=151_936,
        tie_word_embeddings=True,
        rms_norm_eps=1e-6,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40_960,
        rope_theta=1e6,
    ),
    "dense-8b": _config(  # as Llama 3.1 8B
        "Llama",
        "llama",
        num_hidden_layers=32,
        hidden_size=4096,
        intermediate_size=14_336,
        vocab_size=128_256,
        tie_word_embeddings=False,
        rms_norm_eps=1e-5,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=131_072,
        rope_theta=5e5,
        rope_scaling={
            "rope_type": "llama3",
            "original_max_position_embeddings": 8192,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        },
    ),
    "moe-16b": _config(  # DeepSeek-V3's architecture, with 3B of 16B weights used for a token
        "DeepseekV3",
        "deepseek_v3",
        num_hidden_layers=27,
        hidden_size=2048,
        intermediate_size=11_264,
        vocab_size=163_840,
        tie_word_embeddings=False,
        rms_norm_eps=1e-5,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=None,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        max_position_embeddings=8192,
        rope_theta=5e4,
        first_k_dense_replace=1,
        moe_layer_freq=1,
        moe_intermediate_size=1408,
        n_routed_experts=64,
        n_shared_experts=2,
        num_experts_per_tok=6,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        n_group=1,
        topk_group=1,
        norm_topk_prob=True,
        routed_scaling_factor=2.446,
        num_nextn_predict_layers=0,
    ),
}


def tensor_groups(config: dict[str, Any]) -> list[Tensors]:
    """The embedding, each layer, and the head."""
    hidden = config["hidden_size"]
    table = (config["vocab_size"], hidden)
    groups: list[Tensors] = [{"model.embed_tokens.weight": table}]
    for layer in range(config["num_hidden_layers"]):
        routed = layer >= config.get("first_k_dense_replace", config["num_hidden_layers"])
        feed_forward = _experts(config) if routed else _gated(hidden, config["intermediate_size"])
        parts = _under("self_attn", _attention(config)) | _under("mlp", feed_forward)
        parts |= {f"{place}_layernorm.weight": (hidden,) for place in ("input", "post_attention")}
        groups.append(_under(f"model.layers.{layer}", parts))
    head: Tensors = {} if config["tie_word_embeddings"] else {"lm_head.weight": table}
    return [*groups, head | {"model.norm.weight": (hidden,)}]


def _attention(config: dict[str, Any]) -> Tensors:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if latent := config.get("kv_lora_rank"):
        plain, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        return _weights(
            q_proj=(heads * (plain + rotated), hidden),
            kv_a_proj_with_mqa=(latent + rotated, hidden),
            kv_a_layernorm=(latent,),
            kv_b_proj=(heads * (plain + config["v_head_dim"]), latent),
            o_proj=(hidden, heads * config["v_head_dim"]),
        )
    size = config["head_dim"]
    keys = (config["num_key_value_heads"] * size, hidden)
    norms = _weights(q_norm=(size,), k_norm=(size,)) if config["model_type"] == "qwen3" else {}
    return norms | _weights(
        q_proj=(heads * size, hidden), k_proj=keys, v_proj=keys, o_proj=(hidden, heads * size)
    )


def _experts(config: dict[str, Any]) -> Tensors:
    hidden, count = config["hidden_size"], config["n_routed_experts"]
    width = config["moe_intermediate_size"]
    tensors: Tensors = {"gate.e_score_correction_bias": (count,), "gate.weight": (count, hidden)}
    for expert in range(count):
        tensors |= _under(f"experts.{expert}", _gated(hidden, width))
    return tensors | _under("shared_experts", _gated(hidden, width * config["n_shared_experts"]))


def _gated(hidden: int, width: int) -> Tensors:
    return _weights(gate_proj=(width, hidden), up_proj=(width, hidden), down_proj=(hidden, width))


def _weights(**shapes: tuple[int, ...]) -> Tensors:
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _under(module: str, tensors: Tensors) -> Tensors:
    return {f"{module}.{name}": shape for name, shape in tensors.items()}
