"""The model families that aserve defines itself. Any other model is left to transformers."""

from typing import NamedTuple


class Family(NamedTuple):
    architecture: str  # its name in config.json, which is also its class in `module`
    module: str  # under `aserve.models`
    default_context: int  # transformers' `max_position_embeddings`, where config.json has none
    wrappers: tuple[str, ...] = ()  # types of the multimodal models whose language model it is
    # Makers leave out of a nested config the keys that have transformers' default values.
    defaults: tuple[tuple[str, int], ...] = ()


# transformers' type, and those of the checkpoints that NVIDIA published with their own code.
_NEMOTRON_WRAPPERS = "nemotron_h_omni", "NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Nano_VL_V2"
_LLAMA_SIZES = (
    ("vocab_size", 32000), ("hidden_size", 4096), ("intermediate_size", 11008),
    ("num_hidden_layers", 32), ("num_attention_heads", 32),
)  # fmt: skip

FAMILIES = {
    "llama": Family("LlamaForCausalLM", "llama", 2048, ("idefics3", "smolvlm"), _LLAMA_SIZES),
    "mistral": Family("MistralForCausalLM", "mistral", 131072),
    "ministral": Family("MinistralForCausalLM", "mistral", 131072),
    "mixtral": Family("MixtralForCausalLM", "mistral", 131072),
    "qwen2": Family("Qwen2ForCausalLM", "qwen", 32768),
    "qwen3": Family("Qwen3ForCausalLM", "qwen", 32768),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", "qwen", 32768),
    "granite": Family("GraniteForCausalLM", "granite", 2048),
    "granitemoe": Family("GraniteMoeForCausalLM", "granite", 2048),
    "granitemoehybrid": Family("GraniteMoeHybridForCausalLM", "granite_hybrid", 2048),
    "nemotron_h": Family("NemotronHForCausalLM", "nemotron_h", 4096, _NEMOTRON_WRAPPERS),
    "qwen3_next": Family("Qwen3NextForCausalLM", "qwen3_5", 32768),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", "qwen3_5", 32768, ("qwen3_5",)),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", "qwen3_5", 32768, ("qwen3_5_moe",)),
    "deepseek_v2": Family("DeepseekV2ForCausalLM", "deepseek", 2048),
    "deepseek_v3": Family("DeepseekV3ForCausalLM", "deepseek", 4096),
    "deepseek_v32": Family("DeepseekV32ForCausalLM", "deepseek", 163840),
    "deepseek_v4": Family("DeepseekV4ForCausalLM", "deepseek_v4", 1048576),
    "glm4_moe": Family("Glm4MoeForCausalLM", "glm", 131072),
    "gpt_oss": Family("GptOssForCausalLM", "gpt_oss", 131072),
    "gemma2": Family("Gemma2ForCausalLM", "gemma", 8192),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        "gemma",
        131072,
        ("gemma3",),
        (("vocab_size", 262208), ("num_attention_heads", 8)),
    ),
    "gemma4_text": Family("Gemma4ForCausalLM", "gemma4", 131072, ("gemma4",)),
    "gemma4_unified_text": Family(
        "Gemma4UnifiedForCausalLM", "gemma4", 262144, ("gemma4_unified",)
    ),
}
