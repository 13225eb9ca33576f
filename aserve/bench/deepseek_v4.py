"""DeepSeek V4's tensors, under its makers' names and in their formats."""

import re
from typing import Any

from aserve.bench.tensors import Tensors

_PACKED = re.compile(r"\.experts\.\d+\.w\d\.weight$")
_FP8 = re.compile(r"(shared_experts\.w\d|attn\.w\w+|indexer\.wq_b)\.weight$")
_FLOAT32 = re.compile(r"(hc_[a-z_]+|attn_sink|\.ape|ffn\.gate\.bias)$")


def tensor_groups(config: dict[str, Any]) -> list[Tensors]:
    """The embedding, each layer, and the head."""
    hidden, streams = config["hidden_size"], config["hc_mult"]
    table = config["vocab_size"], hidden
    layers = [
        {f"layers.{index}.{name}": shape for name, shape in _layer(config, index).items()}
        for index in range(config["num_hidden_layers"])
    ]
    head: Tensors = {"head.weight": table, "norm.weight": (hidden,)}
    return [
        {"embed.weight": table},
        *layers,
        head | _mixing("hc_head", streams, streams * hidden, 1),
    ]


def stored_dtype(name: str) -> str | None:
    """As safetensors names it, for the tensors of this family that are not in BF16."""
    if name.endswith(".scale"):
        return "F8_E8M0"
    if name.endswith(".tid2eid"):
        return "I64"
    kinds = (_PACKED, "I8"), (_FP8, "F8_E4M3"), (_FLOAT32, "F32")
    return next((dtype for pattern, dtype in kinds if pattern.search(name)), None)


def _layer(config: dict[str, Any], index: int) -> Tensors:
    hidden, streams = config["hidden_size"], config["hc_mult"]
    count, width = config["n_routed_experts"], config["moe_intermediate_size"]
    tensors = _attention(config, config["compress_ratios"][index])
    for block in "attn", "ffn":
        tensors[f"{block}_norm.weight"] = (hidden,)
        tensors |= _mixing(f"hc_{block}", streams * (streams + 2), streams * hidden, 3)
    tensors["ffn.gate.weight"] = count, hidden
    if index < config["num_hash_layers"]:
        tensors["ffn.gate.tid2eid"] = config["vocab_size"], config["num_experts_per_tok"]
    else:
        tensors["ffn.gate.bias"] = (count,)
    for name, outputs, inputs in (
        ("w1", width, hidden),
        ("w2", hidden, width),
        ("w3", width, hidden),
    ):
        tensors |= _fp8(f"ffn.shared_experts.{name}", outputs, inputs)
        for expert in range(count):
            tensors[f"ffn.experts.{expert}.{name}.weight"] = outputs, inputs // 2
            tensors[f"ffn.experts.{expert}.{name}.scale"] = outputs, inputs // 32
    return tensors


def _attention(config: dict[str, Any], ratio: int) -> Tensors:
    hidden, heads, size = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    rank, groups = config["q_lora_rank"], config["o_groups"]
    low_rank = groups * config["o_lora_rank"]
    tensors: Tensors = {
        "attn.attn_sink": (heads,),
        "attn.q_norm.weight": (rank,),
        "attn.kv_norm.weight": (size,),
        **_fp8("attn.wq_a", rank, hidden),
        **_fp8("attn.wq_b", heads * size, rank),
        **_fp8("attn.wkv", size, hidden),
        **_fp8("attn.wo_a", low_rank, heads * size // groups),
        **_fp8("attn.wo_b", hidden, low_rank),
    }
    if ratio:
        tensors |= _compressor("attn.compressor", ratio, size, hidden)
    if ratio == 4:
        heads, size = config["index_n_heads"], config["index_head_dim"]
        tensors |= _compressor("attn.indexer.compressor", ratio, size, hidden)
        tensors |= _fp8("attn.indexer.wq_b", heads * size, rank)
        tensors["attn.indexer.weights_proj.weight"] = heads, hidden
    return tensors


def _compressor(name: str, ratio: int, size: int, hidden: int) -> Tensors:
    width = 2 * size if ratio == 4 else size
    linears: Tensors = {f"{name}.{each}.weight": (width, hidden) for each in ("wkv", "wgate")}
    return linears | {f"{name}.ape": (ratio, width), f"{name}.norm.weight": (size,)}


def _mixing(name: str, outputs: int, inputs: int, scales: int) -> Tensors:
    return {f"{name}_fn": (outputs, inputs), f"{name}_base": (outputs,), f"{name}_scale": (scales,)}


def _fp8(name: str, outputs: int, inputs: int) -> Tensors:
    blocks = -(-outputs // 128), -(-inputs // 128)
    return {f"{name}.weight": (outputs, inputs), f"{name}.scale": blocks}
