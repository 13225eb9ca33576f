"""What the frontend reads from config.json. On the ranks, the family's file reads the rest."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Struct

from aserve.core.child import ask_child
from aserve.core.errors import StartupError
from aserve.core.families import FAMILIES
from aserve.core.quantization import Quantization, read_quantization, with_expert_dtype
from aserve.core.rope_config import PositionSettings, Size
from aserve.core.safetensors_files import first_stored_dtype

S = TypeVar("S", bound=Struct)
_EXPERT_KEYS = "num_experts", "num_local_experts", "n_routed_experts"
_OUTER_KEYS = "tie_word_embeddings", "dtype", "torch_dtype", "quantization_config"


class ModelConfig(Struct, frozen=True, kw_only=True):
    model_type: str  # a key of `FAMILIES`, unless transformers defines the model
    model_impl: Literal["aserve", "transformers"] = "aserve"
    vocab_size: Size
    context_length: Size
    # These bound `pp`, `tp` and `ep`, so that an impossible layout launches no process.
    num_hidden_layers: Size
    num_attention_heads: Size
    experts: int
    dtype: str
    quantization: Quantization | None
    path: str  # of config.json, for error messages
    json: str  # all of config.json, or of its language model's part
    has_vision: bool = False  # whether the checkpoint also has a vision tower


def read_model_config(folder: Path, model_impl: str = "auto") -> ModelConfig:
    path = folder / "config.json"
    if not path.exists():
        raise StartupError(
            f"{folder} has no config.json. Name a folder that holds a Hugging Face checkpoint."
        )
    with reading_config(path):
        written = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        has_vision = bool(written.get("vision_config"))
        if has_vision and (model_impl == "transformers" or _language_model(written) is written):
            written = json.loads(_language_model_by_transformers(json.dumps(written)))
        if model_impl == "auto":
            model_impl = "aserve" if _family(_language_model(written)) else "transformers"
        parse = parse_model_config if model_impl == "aserve" else _parse_for_transformers
        return msgspec.structs.replace(parse(written, path), has_vision=has_vision)


def parse_model_config(contents: object, path: Path) -> ModelConfig:
    written = _language_model(msgspec.convert(contents, dict[str, Any]))
    if (model_type := _family(written)) is None:
        name = ", ".join(written.get("architectures") or ()) or written.get("model_type")
        raise StartupError(
            f"The architecture {name} is not one of aserve's own: {', '.join(FAMILIES)}."
        )
    written = {"max_position_embeddings": FAMILIES[model_type].default_context} | written
    if not written.get("rope_scaling"):  # which is also written as false
        written.pop("rope_scaling", None)
    if pattern := written.get("layers_block_type") or written.get("hybrid_override_pattern"):
        written["num_hidden_layers"] = len(pattern)  # in Nemotron-H, this overrides the key
    context = msgspec.convert(written, PositionSettings, strict=False).context_length
    return _with_weights(written, path, model_type=model_type, context_length=context)


def _parse_for_transformers(written: dict[str, Any], path: Path) -> ModelConfig:
    sizes = json.loads(_sizes_by_transformers(json.dumps(written)))
    return _with_weights(written, path, model_impl="transformers", experts=0, **sizes)


@lru_cache(maxsize=4)
def _sizes_by_transformers(text: str) -> str:
    """Only its config classes know each model's names for the sizes, and their defaults."""
    return ask_child("aserve.models.generic.config", text, "Reading config.json")


@lru_cache(maxsize=4)
def _language_model_by_transformers(text: str) -> str:
    return ask_child("aserve.vision.config", text, "Reading config.json")


def _with_weights(written: dict[str, Any], path: Path, **known: object) -> ModelConfig:
    derived = {
        "model_impl": "aserve",
        "dtype": written.get("dtype") or written.get("torch_dtype") or "float32",
        "quantization": _quantization(written, path.parent),
        "experts": next(filter(None, map(written.get, _EXPERT_KEYS)), 0),
        "path": str(path),
        "json": json.dumps(written),
    }
    return msgspec.convert(written | derived | known, ModelConfig, strict=False)


def read_family_config(config: ModelConfig, kind: type[S]) -> S:
    """A null stands for the key's default, unless the key has a meaning for null."""
    nullable = {f.name for f in msgspec.structs.fields(kind) if type(None) in get_args(f.type)}
    written = json.loads(config.json).items()
    given = {key: value for key, value in written if value is not None or key in nullable}
    return msgspec.convert(given, kind, strict=False)


@contextmanager
def reading_config(path: Path | str) -> Iterator[None]:
    """Report a missing or invalid value as a fault of this file."""
    try:
        yield
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"{path} cannot be used: {error}") from None


def nested_config(written: dict[str, Any]) -> dict[str, Any] | None:
    """The language model's part of a multimodal model's config.json."""
    nested = written.get("text_config") or written.get("llm_config")
    return nested if isinstance(nested, dict) else None


def _language_model(written: dict[str, Any]) -> dict[str, Any]:
    """A multimodal model's text config, with the keys that stand outside it but apply to it."""
    for known, family in FAMILIES.items():
        if written.get("model_type") in family.wrappers:
            nested = nested_config(written)
            if nested is None:
                raise ValueError("it has neither a text_config nor an llm_config")
            if known == "llama" and nested.get("model_type", known) != known:
                break  # SmolVLM's type allows any language model
            outer = {key: written[key] for key in _OUTER_KEYS if written.get(key) is not None}
            kind = {"model_type": known, "architectures": [family.architecture]}
            return dict(family.defaults) | nested | outer | kind
    return written


def _family(written: dict[str, Any]) -> str | None:
    model_type, architectures = written.get("model_type"), written.get("architectures") or []
    generates = not architectures or any(name.endswith("ForCausalLM") for name in architectures)
    if model_type in FAMILIES and generates:
        return str(model_type)
    # Some makers give a known architecture a type of their own, as Kimi K2 does DeepSeek V3.
    for known, family in FAMILIES.items():
        if family.architecture in architectures:
            return known
    return None


def _quantization(written: dict[str, Any], folder: Path) -> Quantization | None:
    # ModelOpt's own file comes first: config.json may still describe the checkpoint it began from.
    if (own := folder / "hf_quant_config.json").exists():
        return read_quantization(dict(json.loads(own.read_bytes()), quant_method="modelopt"))
    settings = written.get("quantization_config") or written.get("compression_config")
    if not settings:
        return None
    declared = read_quantization(settings := dict(settings))
    if declared is None or settings.get("quant_method") != "fp8":
        return declared
    expert_dtype = written.get("expert_dtype") or settings.get("expert_dtype")
    if expert_dtype is None and written.get("model_type") == "deepseek_v4":
        # The first V4 configs lack the key, whichever experts they have, so only the weights can
        # tell. Before those are fetched, the guess is the instruct models' FP4.
        stored = first_stored_dtype(folder, lambda n: ".experts." in n and n.endswith(".weight"))
        expert_dtype = "fp4" if stored in (None, "I8", "U8") else "fp8"
    return with_expert_dtype(declared, expert_dtype) if expert_dtype else declared
