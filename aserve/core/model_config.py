"""A checkpoint's `config.json`, read into the one form that every family shares."""

import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from aserve.core.errors import StartupError
from aserve.core.expert_config import ExpertConfig, Size, read_experts
from aserve.core.quantization import Quantization, read_quantization

Positive = Annotated[float, Meta(gt=0)]

# Each family, with the values that transformers gives it where the file is silent.
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
    "granite": {"max_position_embeddings": 2048, "attention_multiplier": 1.0},
    "granitemoe": {"max_position_embeddings": 2048, "attention_multiplier": 1.0},
    "mixtral": {
        "max_position_embeddings": 131072,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
    "qwen3_moe": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "deepseek_v2": {
        "max_position_embeddings": 2048,
        "first_k_dense_replace": 0,
        "n_shared_experts": 2,
        "routed_scaling_factor": 1.0,
    },
    "deepseek_v3": {
        "max_position_embeddings": 4096,
        "first_k_dense_replace": 3,
        "n_shared_experts": 1,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "n_group": 8,
        "topk_group": 4,
    },
}
# Each scaling, with the keys that it cannot do without.
ROPE_SCALINGS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": (),  # departs from the default only past the window, where no request goes
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}


class RopeConfig(Struct, frozen=True, kw_only=True):
    rope_type: str
    rope_theta: Positive
    original_max_position_embeddings: Size
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True


class LatentConfig(Struct, frozen=True, kw_only=True):
    """With it, the model's `head_dim` is the rotated part of a query alone."""

    q_lora_rank: Size | None = 1536
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    v_head_dim: Size
    rope_interleave: bool = True


class _Sizes(Struct):
    """Checked first, because the rest of the config is worked out from them."""

    hidden_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None


class ModelConfig(Struct, frozen=True, kw_only=True):
    """Fields that `config.json` also has keep their names from there."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size
    head_dim: Size
    max_position_embeddings: Size
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    dtype: str = "float32"
    rope: RopeConfig
    windows: tuple[Size | None, ...]  # by layer: how many tokens it looks at, or None for all
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool = False
    qk_norm: bool
    experts: ExpertConfig | None = None
    latent: LatentConfig | None = None
    quantization: Quantization | None = None
    attention_multiplier: Positive | None = None  # in place of 1 / sqrt(head_dim)
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    @property
    def context_length(self) -> int:
        if self.rope.rope_type != "yarn":
            return self.max_position_embeddings
        # Users switch YaRN on by adding `rope_scaling` and leave the old limit beside it.
        stretched = int(self.rope.original_max_position_embeddings * self.rope.factor)
        return max(self.max_position_embeddings, stretched)


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    try:
        written = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        config = _normalize(written) | {"quantization": _quantization(written, folder)}
        return msgspec.convert(config, ModelConfig, strict=False)
    except FileNotFoundError:
        raise StartupError(
            f"{folder} has no config.json. Name a folder that holds a Hugging Face checkpoint."
        ) from None
    except KeyError as error:
        raise StartupError(f"{path} lacks the key {error}.") from None
    except (OSError, ValueError, TypeError, ZeroDivisionError) as error:
        raise StartupError(f"{path} cannot be used: {error}") from None


def _normalize(written: dict[str, Any]) -> dict[str, Any]:
    _refuse_unsupported(written)
    family = written["model_type"]
    config = FAMILY_DEFAULTS[family] | written
    config |= msgspec.structs.asdict(msgspec.convert(config, _Sizes, strict=False))
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    if heads % kv_heads:
        raise ValueError(f"{kv_heads} key/value heads do not divide {heads} attention heads")
    latent = family.startswith("deepseek")
    bias = family not in ("mistral", "mixtral", "qwen2") and bool(config.get("attention_bias"))
    if latent and (bias or config.get("mlp_bias")):
        raise ValueError(f"attention_bias and mlp_bias are not supported for {family}")
    head_dim = config["qk_rope_head_dim"] if latent else config.get("head_dim")
    return config | {
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim or config["hidden_size"] // heads,
        "dtype": config.get("dtype") or config.get("torch_dtype") or "float32",
        "rope": _rope(config),
        "windows": _windows(config),
        "qkv_bias": bias or family == "qwen2",
        "output_bias": bias,
        "qk_norm": family in ("qwen3", "qwen3_moe"),
        "experts": read_experts(config),
        "latent": config if latent else None,
    }


def _quantization(config: dict[str, Any], folder: Path) -> Quantization | None:
    # ModelOpt's own file comes first: config.json may still describe the checkpoint it began from.
    if (own := folder / "hf_quant_config.json").exists():
        return read_quantization(dict(json.loads(own.read_bytes()), quant_method="modelopt"))
    written = config.get("quantization_config") or config.get("compression_config")
    return read_quantization(dict(written)) if written else None


def _refuse_unsupported(config: dict[str, Any]) -> None:
    architectures = config.get("architectures") or []
    generates = not architectures or any(name.endswith("ForCausalLM") for name in architectures)
    if config.get("model_type") not in FAMILY_DEFAULTS or not generates:
        raise StartupError(
            f"The architecture {', '.join(architectures) or config.get('model_type')} is not "
            f"supported. Choose a causal language model of type {', '.join(FAMILY_DEFAULTS)}."
        )
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise StartupError(f"The activation {config['hidden_act']} is not supported, only silu.")


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    # A `rope_scaling` added by hand to a newer file stands beside its `rope_parameters`.
    parameters = dict(config.get("rope_parameters") or {})
    scaling = dict(config.get("rope_scaling") or parameters)
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind not in ROPE_SCALINGS:
        raise StartupError(
            f"The RoPE scaling {kind} is not supported, only {', '.join(ROPE_SCALINGS)}."
        )
    given = {key: value for key, value in scaling.items() if value is not None}
    if missing := [key for key in ROPE_SCALINGS[kind] if key not in given]:
        raise ValueError(f"the RoPE scaling {kind} needs {', '.join(missing)}")
    # Files older than the key, such as Llama 2's, mean 10000.
    theta = parameters.get("rope_theta") or config.get("rope_theta") or 10000.0
    trained = config.get("original_max_position_embeddings") or config["max_position_embeddings"]
    defaults = {"rope_theta": theta, "original_max_position_embeddings": trained}
    return defaults | given | {"rope_type": kind}


def _windows(config: dict[str, Any]) -> list[int | None]:
    layers = range(config["num_hidden_layers"])
    family = config["model_type"]
    if family in ("mistral", "mixtral") or (
        family == "qwen3_moe" and config.get("use_sliding_window")
    ):
        return [config["sliding_window"] for _ in layers]
    if not config.get("use_sliding_window"):
        return [None for _ in layers]
    if kinds := config.get("layer_types"):
        if len(kinds) < len(layers):
            raise ValueError(f"layer_types names {len(kinds)} of {len(layers)} layers")
        sliding = [kinds[layer] == "sliding_attention" for layer in layers]
    else:
        sliding = [layer >= config.get("max_window_layers", 28) for layer in layers]
    return [config["sliding_window"] if slides else None for slides in sliding]
