"""What published checkpoints hold: the keys of their configs that shape tensors, and the tensors.

A pattern's `{a,b}` stands for each of those words, and `{0..3}` for the numbers 0 to 3. Towers and
draft layers are no part of the model, so most have no shapes here. The totals were counted in the
published files, and they catch a pattern that is missing or wrong.
"""

import re
from itertools import product
from typing import NamedTuple

import torch

BF16, F32, FP8, U8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.uint8


class Published(NamedTuple):
    config: dict
    tensors: dict  # each pattern's dtype and shape
    unread: list  # patterns
    count: int | None = None  # of all tensors
    nbytes: int | None = None  # of those that have shapes here


def expand(pattern):
    def choices(text):
        first, dots, last = text.partition("..")
        return map(str, range(int(first), int(last) + 1)) if dots else text.split(",")

    pieces = re.split("[{}]", pattern)
    options = [choices(piece) if n % 2 else [piece] for n, piece in enumerate(pieces)]
    return ["".join(each) for each in product(*options)]


def numbered(numbers):
    return "{" + ",".join(map(str, numbers)) + "}"


def plain(stem, outputs, inputs):
    return {f"{stem}.weight": (BF16, outputs, inputs)}


def block_fp8(stem, outputs, inputs):
    scales = F32, outputs // 128, inputs // 128
    return {f"{stem}.weight": (FP8, outputs, inputs), f"{stem}.weight_scale_inv": scales}


def channel_fp8(stem, outputs, inputs):
    return {f"{stem}.weight": (FP8, outputs, inputs), f"{stem}.weight_scale": (F32, outputs, 1)}


def tensor_fp8(stem, outputs, inputs):
    return {f"{stem}.weight": (FP8, outputs, inputs), stem + ".{weight,input}_scale": (F32,)}


def nvfp4(stem, outputs, inputs):
    return {
        f"{stem}.weight": (U8, outputs, inputs // 2),
        f"{stem}.weight_scale": (FP8, outputs, inputs // 16),
        f"{stem}.weight_scale_2": (F32,),
    }


def mlp(linear, stem, hidden, inner, firsts="{gate,up}"):
    first = linear(f"{stem}.{firsts}_proj", inner, hidden)
    return first | linear(f"{stem}.down_proj", hidden, inner)


def attention(linear, stem, hidden, queries, keys, sources="{k,v}", gated=False):
    return (
        linear(f"{stem}.q_proj", queries * (1 + gated), hidden)
        | linear(f"{stem}.{sources}_proj", keys, hidden)
        | linear(f"{stem}.o_proj", hidden, queries)
    )


def mamba(linear, stem, hidden, heads, inner, channels):
    return (
        linear(f"{stem}.in_proj", inner + channels + heads, hidden)
        | linear(f"{stem}.out_proj", hidden, inner)
        | {
            stem + ".{A_log,D,dt_bias}": (BF16, heads),
            f"{stem}.conv1d.weight": (BF16, channels, 1, 4),
            f"{stem}.conv1d.bias": (BF16, channels),
            f"{stem}.norm.weight": (BF16, inner),
        }
    )


def sizes(hidden, layers, heads, kv_heads, vocabulary, **more):
    keys = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    return (
        dict(zip(keys.split(), (hidden, layers, heads, kv_heads, vocabulary), strict=True)) | more
    )


def gpt_oss_20b():
    config = sizes(2880, 24, 64, 8, 201088, intermediate_size=2880, model_type="gpt_oss")
    config |= dict(num_local_experts=32, num_experts_per_tok=4, head_dim=64)
    layer = "model.layers.{0..23}"
    tensors = attention(plain, f"{layer}.self_attn", 2880, 4096, 512) | {
        "{lm_head,model.embed_tokens}.weight": (BF16, 201088, 2880),
        "model.norm.weight": (BF16, 2880),
        layer + ".{input,post_attention}_layernorm.weight": (BF16, 2880),
        f"{layer}.self_attn.sinks": (BF16, 64),
        f"{layer}.mlp.router.weight": (BF16, 32, 2880),
        f"{layer}.mlp.router.bias": (BF16, 32),
    }
    for name, size in ("q", 4096), ("{k,v}", 512), ("o", 2880):
        tensors[f"{layer}.self_attn.{name}_proj.bias"] = BF16, size
    for name, size in ("gate_up", 5760), ("down", 2880):
        stem = f"{layer}.mlp.experts.{name}_proj"
        tensors[f"{stem}_blocks"] = U8, 32, size, 90, 16
        tensors |= {f"{stem}_scales": (U8, 32, size, 90), f"{stem}_bias": (BF16, 32, size)}
    return Published(
        config | dict(quantization_config=dict(quant_method="mxfp4")), tensors, [], 459
    )


def glm_4_5_fp8():
    config = sizes(5120, 92, 96, 8, 151552, intermediate_size=12288, model_type="glm4_moe")
    config |= dict(head_dim=128, attention_bias=True, use_qk_norm=True, first_k_dense_replace=3)
    config |= dict(n_routed_experts=160, num_experts_per_tok=8, moe_intermediate_size=1536)
    weights = dict(type="float", num_bits=8, strategy="channel")
    groups = dict(group_0=dict(weights=weights, input_activations=dict(num_bits=8)))
    config["quantization_config"] = dict(quant_method="compressed-tensors", config_groups=groups)
    layer, sparse = "model.layers.{0..92}", "model.layers.{3..92}.mlp"  # the last one drafts
    tensors = (
        attention(channel_fp8, f"{layer}.self_attn", 5120, 12288, 1024)
        | mlp(channel_fp8, "model.layers.{0..2}.mlp", 5120, 12288)
        | mlp(channel_fp8, sparse + ".experts.{0..159}", 5120, 1536)
        | mlp(channel_fp8, f"{sparse}.shared_experts", 5120, 1536)
        | {
            "{lm_head,model.embed_tokens}.weight": (BF16, 151552, 5120),
            "model.norm.weight": (BF16, 5120),
            layer + ".{input,post_attention}_layernorm.weight": (BF16, 5120),
            layer + ".self_attn.{q,k}_norm.weight": (BF16, 128),
            layer + ".self_attn.{k,v}_proj.bias": (BF16, 1024),
            f"{layer}.self_attn.q_proj.bias": (BF16, 12288),
            f"{sparse}.gate.weight": (BF16, 160, 5120),
            f"{sparse}.gate.e_score_correction_bias": (F32, 160),
        }
    )
    unread = [
        "model.layers.92.{eh_proj,embed_tokens,enorm,hnorm,shared_head.norm}.weight",
        "model.layers.92.shared_head.head.{weight,weight_scale}",
    ]
    return Published(config, tensors, unread, 88543)


def qwen_layers(linear, root, count, hidden, kv_heads):
    """What Qwen3.5 and Qwen3-Next share, and the pattern of their DeltaNet blocks."""
    full = f"{root}.layers.{numbered(range(3, count, 4))}.self_attn"
    delta = f"{root}.layers.{numbered(n for n in range(count) if n % 4 < 3)}.linear_attn"
    norms = f"{root}.layers.{numbered(range(count))}" + ".{input,post_attention}_layernorm.weight"
    tensors = attention(linear, full, hidden, 4096, 256 * kv_heads, gated=True)
    return delta, tensors | linear(f"{delta}.out_proj", hidden, 4096) | {
        f"{root}.norm.weight": (BF16, hidden),
        norms: (BF16, hidden),
        full + ".{q,k}_norm.weight": (BF16, 256),
        f"{delta}.conv1d.weight": (BF16, 8192, 1, 4),
        delta + ".{A_log,dt_bias}": (BF16, 32),
        f"{delta}.norm.weight": (BF16, 128),
    }


def qwen_drafts(experts, ends="weight"):
    """`ends` are those of a linear's tensors."""
    unread = [
        "mtp.{fc,norm,pre_fc_norm_embedding,pre_fc_norm_hidden}.weight",
        "mtp.layers.0.{input_layernorm,post_attention_layernorm}.weight",
        "mtp.layers.0.self_attn.{q,k}_norm.weight",
        "mtp.layers.0.self_attn.{q,k,v,o}_proj." + ends,
    ]
    mlps = ["mlp"]
    if experts:
        mlps = ["mlp.shared_expert", f"mlp.experts.{numbered(range(experts))}"]
        unread.append("mtp.layers.0.mlp.{gate,shared_expert_gate}.weight")
    return unread + [f"mtp.layers.0.{each}." + "{gate,up,down}_proj." + ends for each in mlps]


def qwen_vision(depth):
    parts = "{attn.proj,attn.qkv,mlp.linear_fc1,mlp.linear_fc2,norm1,norm2}.{weight,bias}"
    return [
        f"model.visual.blocks.{numbered(range(depth))}.{parts}",
        "model.visual.{merger.linear_fc1,merger.linear_fc2,merger.norm}.{weight,bias}",
        "model.visual.{patch_embed.proj.weight,patch_embed.proj.bias,pos_embed.weight}",
    ]


def qwen3_5_layers(count, hidden, kv_heads):
    delta, tensors = qwen_layers(plain, "model.language_model", count, hidden, kv_heads)
    for name, outputs in ("qkv", 8192), ("z", 4096), ("{a,b}", 32):
        tensors |= plain(f"{delta}.in_proj_{name}", outputs, hidden)
    tensors |= plain("model.language_model.embed_tokens", 248320, hidden)
    return tensors | {f"{delta}.A_log": (F32, 32), f"{delta}.norm.weight": (F32, 128)}


def qwen_shared_expert(linear, stem, experts):
    return (
        mlp(linear, f"{stem}.shared_expert", 2048, 512)
        | plain(f"{stem}.shared_expert_gate", 1, 2048)
        | plain(f"{stem}.gate", experts, 2048)
    )


QWEN_EXPERTS = dict(moe_intermediate_size=512, shared_expert_intermediate_size=512)


def qwen3_5_4b():
    text = sizes(2560, 32, 16, 4, 248320, intermediate_size=9216, head_dim=256)
    config = dict(model_type="qwen3_5", text_config=text, tie_word_embeddings=True)
    tensors = qwen3_5_layers(32, 2560, 4)
    tensors |= mlp(plain, "model.language_model.layers.{0..31}.mlp", 2560, 9216)
    return Published(config, tensors, qwen_vision(24) + qwen_drafts(0), 738)


def qwen3_5_35b_a3b():
    text = sizes(2048, 40, 16, 2, 248320, num_experts=256, num_experts_per_tok=8, **QWEN_EXPERTS)
    stem = "model.language_model.layers.{0..39}.mlp"
    tensors = qwen3_5_layers(40, 2048, 2) | qwen_shared_expert(plain, stem, 256)
    tensors |= plain("lm_head", 248320, 2048) | {
        f"{stem}.experts.gate_up_proj": (BF16, 256, 1024, 2048),
        f"{stem}.experts.down_proj": (BF16, 256, 2048, 512),
    }
    config = dict(model_type="qwen3_5_moe", text_config=text)
    return Published(config, tensors, qwen_vision(27) + qwen_drafts(256), 1811)


def qwen3_next_80b_fp8():
    config = sizes(2048, 48, 16, 2, 151936, num_experts=512, num_experts_per_tok=10, **QWEN_EXPERTS)
    config["quantization_config"] = dict(quant_method="fp8", weight_block_size=[128, 128])
    stem, (delta, tensors) = (
        "model.layers.{0..47}.mlp",
        qwen_layers(block_fp8, "model", 48, 2048, 2),
    )
    tensors |= (
        block_fp8(f"{delta}.in_proj_qkvz", 12288, 2048)
        | plain(f"{delta}.in_proj_ba", 64, 2048)
        | plain("{lm_head,model.embed_tokens}", 151936, 2048)
        | qwen_shared_expert(block_fp8, stem, 512)
        | mlp(block_fp8, stem + ".experts.{0..511}", 2048, 512)
    )
    unread = qwen_drafts(512, "{weight,weight_scale_inv}")
    return Published(config | dict(model_type="qwen3_next"), tensors, unread, 151479)


GEMMA_NORMS = "{input,post_attention,pre_feedforward,post_feedforward}_layernorm.weight"


def gemma_layers(root, count, vocabulary):
    layer = f"{root}.layers.{numbered(range(count))}"
    tensors = mlp(plain, f"{layer}.mlp", 5376, 21504) | plain(
        f"{root}.embed_tokens", vocabulary, 5376
    )
    return layer, tensors | dict.fromkeys(
        [f"{root}.norm.weight", f"{layer}.{GEMMA_NORMS}"], (BF16, 5376)
    )


def medgemma_27b():
    """A fine-tune of Gemma 3 27B. Its index has only names, so the shapes are its config's."""
    text = sizes(5376, 62, 32, 16, 262208, intermediate_size=21504, head_dim=128)
    layer, tensors = gemma_layers("language_model.model", 62, 262208)
    tensors |= attention(plain, f"{layer}.self_attn", 5376, 4096, 2048)
    tensors[layer + ".self_attn.{q,k}_norm.weight"] = BF16, 128
    tower, both = "vision_tower.vision_model.", ".{weight,bias}"
    unread = [
        "multi_modal_projector.{mm_input_projection_weight,mm_soft_emb_norm.weight}",
        tower + "embeddings.position_embedding.weight",
        tower + "{embeddings.patch_embedding,post_layernorm}" + both,
        tower + "encoder.layers.{0..26}.{layer_norm1,layer_norm2,mlp.fc1,mlp.fc2}" + both,
        tower + "encoder.layers.{0..26}.self_attn.{q,k,v,out}_proj" + both,
    ]
    return Published(dict(model_type="gemma3", text_config=text), tensors, unread, 1247)


def gemma_4_31b():
    text = sizes(5376, 60, 32, 16, 262144, intermediate_size=21504, head_dim=256)
    text |= dict(attention_k_eq_v=True, num_global_key_value_heads=4, global_head_dim=512)
    text |= dict(hidden_size_per_layer_input=0, num_experts=None, moe_intermediate_size=None)
    text["layer_types"] = (["sliding_attention"] * 5 + ["full_attention"]) * 10
    layer, tensors = gemma_layers("model.language_model", 60, 262144)
    tensors[f"{layer}.layer_scalar"] = BF16, 1
    for full, head, keys, sources in (False, 256, 4096, "{k,v}"), (True, 512, 2048, "k"):
        numbers = numbered(n for n in range(60) if (n % 6 == 5) == full)
        stem = f"model.language_model.layers.{numbers}.self_attn"
        tensors |= attention(plain, stem, 5376, 32 * head, keys, sources)
        tensors[stem + ".{q,k}_norm.weight"] = BF16, head
    tower = "model.vision_tower.encoder.layers.{0..26}."
    unread = [
        "model.embed_vision.embedding_projection.weight",
        "model.vision_tower.patch_embedder.{input_proj.weight,position_embedding_table}",
        "model.vision_tower.std_{bias,scale}",
        tower + GEMMA_NORMS,
        tower + "mlp.{gate,up,down}_proj.linear.weight",
        tower + "self_attn.{q,k,v,o}_proj.linear.weight",
        tower + "self_attn.{q,k}_norm.weight",
    ]
    return Published(dict(model_type="gemma4", text_config=text), tensors, unread, 1188)


def nemotron_3_5_lightning_nvfp4():
    """No whole index was to be had. The names are from excerpts, and are held to the totals."""
    pattern = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
    config = sizes(2688, 52, 32, 2, 131072, intermediate_size=1856, model_type="nemotron_h")
    config |= dict(hybrid_override_pattern=pattern, mamba_num_heads=64, n_routed_experts=128)
    config |= dict(moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712)
    kinds = dict(mamba=dict(quant_algo="FP8"), experts=dict(quant_algo="W4A16_NVFP4"))
    config["quantization_config"] = dict(quant_algo="MIXED_PRECISION", quantized_layers=kinds)
    ssm, full, sparse = (
        f"backbone.layers.{numbered(n for n, each in enumerate(pattern) if each == kind)}.mixer"
        for kind in "M*E"
    )
    tensors = (
        mamba(tensor_fp8, ssm, 2688, 64, 4096, 6144)
        | attention(plain, full, 2688, 4096, 256)
        | mlp(nvfp4, sparse + ".experts.{0..127}", 2688, 1856, "up")
        | mlp(nvfp4, f"{sparse}.shared_experts", 2688, 3712, "up")
        | nvfp4("lm_head", 131072, 2688)
        | plain("backbone.embeddings", 131072, 2688)
        | {
            "backbone.norm_f.weight": (BF16, 2688),
            "backbone.layers.{0..51}.norm.weight": (BF16, 2688),
            full + ".{k_proj.k,v_proj.v}_scale": (F32,),
            f"{sparse}.gate.weight": (F32, 128, 2688),
            f"{sparse}.gate.e_score_correction_bias": (F32, 128),
        }
    )
    unread = [
        "mtp.layers.0.{eh_proj,enorm,hnorm,norm}.weight",
        "mtp.layers.0.mixer.{q,k,v,o}_proj.weight",
        "mtp.layers.1.{norm.weight,final_layernorm.weight}",
        "mtp.layers.1.mixer.gate.{weight,e_score_correction_bias}",
        "mtp.layers.1.mixer.shared_experts.{up,down}_proj.weight",
        "mtp.layers.1.mixer.experts.{0..127}.{up,down}_proj.weight",
    ]
    whole, drafts = 21_559_589_596, 2_670_652_160
    return Published(config, tensors, unread, 18487, whole - drafts)


def granite_4_h_tiny():
    """As for Nemotron, these are names from excerpts, held to the index's `total_size`."""
    config = sizes(1536, 40, 12, 4, 100352, intermediate_size=512, model_type="granitemoehybrid")
    config |= dict(mamba_n_heads=48, mamba_d_state=128, tie_word_embeddings=True)
    config |= dict(num_local_experts=64, num_experts_per_tok=6, shared_intermediate_size=1024)
    config["layer_types"] = ["attention" if n % 10 == 5 else "mamba" for n in range(40)]
    layer, ssm = "model.layers.{0..39}", numbered(n for n in range(40) if n % 10 != 5)
    tensors = (
        mamba(plain, f"model.layers.{ssm}.mamba", 1536, 48, 3072, 3328)
        | attention(plain, "model.layers.{5,15,25,35}.self_attn", 1536, 1536, 512)
        | plain("model.embed_tokens", 100352, 1536)
        | plain(f"{layer}.shared_mlp.input_linear", 2048, 1536)
        | plain(f"{layer}.shared_mlp.output_linear", 1536, 1024)
        | plain(f"{layer}.block_sparse_moe.router.layer", 64, 1536)
        | {
            "model.norm.weight": (BF16, 1536),
            layer + ".{input,post_attention}_layernorm.weight": (BF16, 1536),
            f"{layer}.block_sparse_moe.input_linear.weight": (BF16, 64, 1024, 1536),
            f"{layer}.block_sparse_moe.output_linear.weight": (BF16, 64, 1536, 512),
        }
    )
    return Published(config, tensors, [], nbytes=13_878_074_496)


PUBLISHED = [
    gpt_oss_20b,
    glm_4_5_fp8,
    qwen3_5_4b,
    qwen3_5_35b_a3b,
    qwen3_next_80b_fp8,
    medgemma_27b,
    gemma_4_31b,
    nemotron_3_5_lightning_nvfp4,
    granite_4_h_tiny,
]
