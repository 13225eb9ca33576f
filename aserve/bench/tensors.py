"""The names and shapes of the tensors that follow from a benchmark model's config."""

from typing import Any

from aserve.bench.shapes import INT4_GROUP

Tensors = dict[str, tuple[int, ...]]
# The language model's prefix, and its embedding and final norm, where they are not Llama's.
_NAMES = {
    "qwen3_5_text": ("model.language_model", "embed_tokens", "norm"),
    "nemotron_h": ("backbone", "embeddings", "norm_f"),
}


def tensor_groups(config: dict[str, Any]) -> list[Tensors]:
    """The embedding, each layer, and the head."""
    hidden, family = config["hidden_size"], config["model_type"]
    root, embedding, norm = _NAMES.get(family, ("model", "embed_tokens", "norm"))
    table = (config["vocab_size"], hidden)
    build = _nemotron_layer if family == "nemotron_h" else _layer
    layers = [
        _under(f"{root}.layers.{index}", build(config, index))
        for index in range(config["num_hidden_layers"])
    ]
    head: Tensors = {} if config["tie_word_embeddings"] else {"lm_head.weight": table}
    return [
        {f"{root}.{embedding}.weight": table},
        *layers,
        head | {f"{root}.{norm}.weight": (hidden,)},
    ]


def _layer(config: dict[str, Any], index: int) -> Tensors:
    hidden, kinds = config["hidden_size"], config.get("layer_types", [None])
    if kinds[index % len(kinds)] == "linear_attention":
        parts = _under("linear_attn", _delta_net(config))
    else:
        parts = _under("self_attn", _attention(config))
    if config["model_type"] == "gpt_oss":
        parts |= _under("mlp", _mxfp4_experts(config))
    elif index >= config.get("first_k_dense_replace", config["num_hidden_layers"]):
        parts |= _under("mlp", _experts(config))
    else:
        parts |= _under("mlp", _gated(hidden, config["intermediate_size"]))
    if config.get("quantization_config", {}).get("format") == "pack-quantized":
        parts = _in_int4(parts)
    return parts | _weights(input_layernorm=(hidden,), post_attention_layernorm=(hidden,))


def _in_int4(linears: Tensors) -> Tensors:
    tensors: Tensors = {}
    for name, (outputs, inputs) in linears.items():
        tensors[f"{name}_packed"] = outputs, inputs // 8
        tensors[f"{name}_scale"] = outputs, inputs // INT4_GROUP
        tensors[f"{name}_shape"] = (2,)
    return tensors


def _nemotron_layer(config: dict[str, Any], index: int) -> Tensors:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    pattern = config["hybrid_override_pattern"]
    mixers = {
        "M": _mamba(config),
        "*": _attention(config),
        "-": _weights(up_proj=(width, hidden), down_proj=(hidden, width)),
    }
    return _weights(norm=(hidden,)) | _under("mixer", mixers[pattern[index % len(pattern)]])


def _mamba(config: dict[str, Any]) -> Tensors:
    hidden, heads = config["hidden_size"], config["mamba_num_heads"]
    width = heads * config["mamba_head_dim"]
    channels = width + 2 * config["n_groups"] * config["ssm_state_size"]
    tensors = _weights(
        in_proj=(width + channels + heads, hidden),
        conv1d=(channels, 1, config["conv_kernel"]),
        norm=(width,),
        out_proj=(hidden, width),
    )
    return (
        tensors | {"conv1d.bias": (channels,)} | dict.fromkeys(("A_log", "D", "dt_bias"), (heads,))
    )


def _delta_net(config: dict[str, Any]) -> Tensors:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    width = heads * config["linear_value_head_dim"]
    channels = width + 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"]
    tensors = _weights(
        in_proj_qkv=(channels, hidden),
        in_proj_z=(width, hidden),
        in_proj_a=(heads, hidden),
        in_proj_b=(heads, hidden),
        conv1d=(channels, 1, config["linear_conv_kernel_dim"]),
        norm=(config["linear_value_head_dim"],),
        out_proj=(hidden, width),
    )
    return tensors | dict.fromkeys(("A_log", "dt_bias"), (heads,))


def _mxfp4_experts(config: dict[str, Any]) -> Tensors:
    hidden, width, count = (
        config["hidden_size"],
        config["intermediate_size"],
        config["num_local_experts"],
    )
    tensors: Tensors = {"router.weight": (count, hidden), "router.bias": (count,)}
    for name, outputs, inputs in ("gate_up", 2 * width, hidden), ("down", hidden, width):
        blocks = count, outputs, inputs // 32
        parts = {"blocks": (*blocks, 16), "scales": blocks, "bias": blocks[:2]}
        tensors |= {f"experts.{name}_proj_{part}": shape for part, shape in parts.items()}
    return tensors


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
    queries = (heads * size * (2 if config.get("attn_output_gate") else 1), hidden)
    linears = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "o_proj": (hidden, heads * size)}
    tensors = _weights(q_norm=(size,), k_norm=(size,)) if "qwen3" in config["model_type"] else {}
    if config["attention_bias"]:
        tensors |= {f"{name}.bias": shape[:1] for name, shape in linears.items()}
    if config["model_type"] == "gpt_oss":
        tensors["sinks"] = (heads,)
    return tensors | _weights(**linears)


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
