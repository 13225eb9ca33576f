"""Small random checkpoints, written by transformers."""

import copy
import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = dict(
    vocab_size=320,
    hidden_size=64,
    intermediate_size=160,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    max_position_embeddings=1024,
    bos_token_id=1,
    eos_token_id=2,
    initializer_range=0.15,  # large enough that a wrong position or mask moves the logits
)
GRANITE = dict(
    attention_multiplier=0.2, embedding_multiplier=3.0, residual_multiplier=0.6, logits_scaling=0.8
)
DEEPSEEK = dict(
    num_key_value_heads=4,
    kv_lora_rank=32,
    qk_nope_head_dim=32,
    qk_rope_head_dim=16,
    v_head_dim=16,
    moe_intermediate_size=48,
    first_k_dense_replace=1,
    n_routed_experts=9,
    num_experts_per_tok=3,
    n_group=3,
    topk_group=2,
    routed_scaling_factor=1.5,
    rms_norm_eps=1e-3,
)
YARN = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=128, rope_theta=5e3)
FAMILIES = {
    "llama": {},
    "mistral": dict(sliding_window=24),
    "qwen2": dict(use_sliding_window=True, sliding_window=20, max_window_layers=2),
    "qwen3": dict(head_dim=32, tie_word_embeddings=True),
    "granite": GRANITE,
    "granitemoe": GRANITE | dict(num_local_experts=6, num_experts_per_tok=2, intermediate_size=48),
    "mixtral": dict(num_local_experts=5, num_experts_per_tok=2, intermediate_size=48),
    "qwen3_moe": dict(
        num_experts=7, num_experts_per_tok=3, moe_intermediate_size=32, mlp_only_layers=[2]
    ),
    "deepseek_v2": DEEPSEEK | dict(q_lora_rank=None, topk_method="group_limited_greedy"),
    "deepseek_v3": DEEPSEEK
    | dict(q_lora_rank=48, rope_parameters=YARN | dict(mscale=0.8, mscale_all_dim=1.2)),
}
GEMMA = dict(sliding_window=20, query_pre_attn_scalar=24, initializer_range=0.1)
GEMMA4 = dict(
    sliding_window=20,
    global_head_dim=32,
    final_logit_softcapping=3.0,
    hidden_size_per_layer_input=0,
    layer_types=["sliding_attention", "full_attention"] * 2,
)
# These take one test of several ranks, where the others take every layout. "/" marks a variant.
MORE_FAMILIES = {
    "glm4_moe": dict(
        attention_bias=True,
        use_qk_norm=True,
        moe_intermediate_size=32,
        n_routed_experts=6,
        num_experts_per_tok=2,
        routed_scaling_factor=1.5,
    ),
    "gpt_oss": dict(
        sliding_window=20,
        num_local_experts=5,
        num_experts_per_tok=2,
        intermediate_size=96,
        rope_parameters=YARN | dict(truncate=False),
    ),
    # With few index heads, many scores would tie at 0, and torch breaks ties in no fixed order.
    "deepseek_v32": FAMILIES["deepseek_v3"]
    | dict(index_n_heads=32, index_head_dim=32, index_topk=24),
    "deepseek_v4": dict(
        num_key_value_heads=1,
        head_dim=32,
        qk_rope_head_dim=8,
        q_lora_rank=48,
        o_groups=2,
        o_lora_rank=32,
        sliding_window=12,
        compress_ratios=[4, 128, 0, 4],
        compress_rates=dict(compressed_sparse_attention=4, heavily_compressed_attention=16),
        index_n_heads=32,
        index_head_dim=16,
        index_topk=5,
        mlp_layer_types=["hash_moe", "moe", "moe", "hash_moe"],
        intermediate_size=32,
        moe_intermediate_size=32,
        n_routed_experts=8,
        num_experts_per_tok=3,
        swiglu_limit=1.5,
        hc_eps=1e-3,
        rms_norm_eps=1e-3,
        rope_parameters=YARN,
    ),
    "gemma2": GEMMA | dict(attn_logit_softcapping=1.0, final_logit_softcapping=3.0),
    "gemma3_text": GEMMA
    | dict(sliding_window_pattern=2, rope_scaling=dict(rope_type="linear", factor=8.0)),
    "gemma4_text/experts": GEMMA4
    | dict(enable_moe_block=True, num_experts=5, top_k_experts=2, moe_intermediate_size=32)
    | dict(attention_k_eq_v=True, num_global_key_value_heads=1),
    "gemma4_text/shared": GEMMA4
    | dict(hidden_size_per_layer_input=8, vocab_size_per_layer_input=320)
    | dict(num_hidden_layers=8, layer_types=["sliding_attention", "full_attention"] * 4)
    | dict(num_kv_shared_layers=2, use_double_wide_mlp=True),
}
DELTANET = dict(
    head_dim=32,
    full_attention_interval=3,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=24,
)
DELTANET_MOE = DELTANET | dict(
    num_experts=5,
    num_experts_per_tok=2,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=48,
)
HYBRIDS = {
    "nemotron_h": dict(
        hybrid_override_pattern="M-*EM",
        num_hidden_layers=5,
        mamba_num_heads=6,
        mamba_head_dim=24,
        n_groups=3,
        ssm_state_size=16,
        time_step_min=1e-12,  # which releases of transformers before 5.27 take for a limit
        n_routed_experts=5,
        moe_intermediate_size=32,
        moe_shared_expert_intermediate_size=48,
        routed_scaling_factor=1.5,
    ),
    "qwen3_5_text": DELTANET,
    "qwen3_5_moe_text": DELTANET_MOE,
    "qwen3_next": DELTANET_MOE | dict(mlp_only_layers=[1]),
    "granitemoehybrid": GRANITE
    | dict(
        layer_types=["mamba", "mamba", "attention", "mamba"],
        mamba_n_heads=8,
        mamba_d_state=32,
        mamba_proj_bias=True,
        num_local_experts=5,
        intermediate_size=48,
        shared_intermediate_size=96,
    ),
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def write_checkpoint(folder, family, **overrides):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = SMALL | (FAMILIES | MORE_FAMILIES | HYBRIDS)[family] | overrides
    config = AutoConfig.for_model(family.partition("/")[0], **copy.deepcopy(settings))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        # Biases start as zeros and norms as ones, which would hide one that was never loaded.
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or name.endswith(("proj_bias", "position_bias")):
                parameter += 0.2 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # a slow decay, so that a wrong state stays wrong for long
                parameter.uniform_(-5, -1)
            if name.endswith("dt_bias"):
                parameter.uniform_(-3, 0)
            if family == "gpt_oss" and name.endswith(("gate_up_proj", "experts.down_proj")):
                parameter *= 4 if "gate_up" in name else 1 / 16  # so that values reach the clamp
            if name.endswith("conv1d.weight"):
                parameter.normal_(0, 0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("correction_bias", "layer_scalar")):
                buffer += 0.1 * torch.randn_like(buffer)
            if name.endswith("tid2eid"):
                buffer.random_(config.n_routed_experts)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    """One token a byte after three special ones: 259 ids, fewer than the embedding has rows."""
    special = ["<unk>", "<s>", "</s>"]
    pieces = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = dict(bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=TEMPLATE)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
