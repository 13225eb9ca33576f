"""A small random checkpoint of any causal model type of transformers."""

import dataclasses
import json

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from aserve.core import model_config
from aserve.models.generic.config import read_sizes
from tests.checkpoints import write_tokenizer

# Each size under all the names that models give it.
SIZES = {
    259: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size d_model n_embd dim emb_dim embed_dim word_embed_proj_dim embedding_size",
    96: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_ff dff ffn_hidden_size"
    " intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " expert_ffn_hidden_size kv_lora_rank q_lora_rank moe_shared_expert_intermediate_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"
    " num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k eos_token_id",
    16: "head_dim v_head_dim qk_nope_head_dim kv_channels",
    8: "qk_rope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts"
    " hidden_size_per_layer_input",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id",
    512: "max_position_embeddings n_positions max_seq_len",
    20: "sliding_window",
}
TWO_LAYERS = dict(hidden_size=64, intermediate_size=96, num_hidden_layers=2, num_attention_heads=4)
PARTICULAR = {
    "dots1": dict(n_shared_experts=1),
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]], window_size=20),
    "gemma3n_text": dict(num_kv_shared_layers=0),
    "got_ocr2": dict(
        text_config=dict(model_type="qwen2", vocab_size=259, num_key_value_heads=2, **TWO_LAYERS),
        vision_config=dict(TWO_LAYERS, output_channels=16, mlp_dim=32, image_size=64),
    ),
    "phi4_multimodal": dict(
        vision_config=TWO_LAYERS,
        audio_config=dict(
            hidden_size=64,
            intermediate_size=96,
            num_blocks=1,
            num_attention_heads=4,
            ext_pw_out_channel=64,
            depthwise_separable_out_channel=64,
            nemo_conv_channels=16,
        ),
    ),
    "lfm2": dict(layer_types=["conv", "full_attention"] * 2),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
}
MOST_PARAMETERS = 30_000_000


def small_config(model_type, **overrides):
    kind = CONFIG_MAPPING[model_type]
    keys = {field.name for field in dataclasses.fields(kind)}
    sizes = {key: size for size, names in SIZES.items() for key in names.split()}
    sizes |= dict(is_decoder=True, initializer_range=0.1, init_std=0.1)
    if "kv_lora_rank" in keys:
        sizes |= dict(num_key_value_heads=4, head_dim=8)
    overrides = PARTICULAR.get(model_type, {}) | overrides
    return kind(**{key: size for key, size in sizes.items() if key in keys} | overrides)


@torch.no_grad()
def write_small_model(folder, model_type, **overrides):
    config = small_config(model_type, **overrides)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        # Weights that start as zeros or ones would hide one that was never loaded.
        for tensor in model.state_dict().values():
            if tensor.is_floating_point():
                tensor += (0.1 if tensor.ndim < 2 else 0.03) * torch.randn_like(tensor)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def write_default_config(folder, model_type):
    try:
        written = CONFIG_MAPPING[model_type]().to_json_string()
    except Exception:  # a composite config has no defaults
        written = json.dumps(dict(model_type=model_type))
    (folder / "config.json").write_text(written)


def read_sizes_in_process(patch):
    """The frontend's child process takes seconds to import transformers."""
    patch(model_config, "_sizes_by_transformers", lambda text: json.dumps(read_sizes(text)))
