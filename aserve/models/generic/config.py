"""config.json as transformers reads it. The frontend, which has no torch, runs this as a child."""

import json
import sys
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from aserve.core.errors import StartupError

_UNSTATED_CONTEXT = 4096


def read_config(text: str) -> Any:
    """Only transformers' own classes are used, whatever code the checkpoint names."""
    written = json.loads(text)
    kind, architectures = str(written.get("model_type")), written.get("architectures") or []
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)
    if causal is None or causal not in (architectures or [causal]):
        raise StartupError(
            f"The architecture {', '.join(architectures) or kind} is not supported: it is not a "
            "causal language model of aserve or of the installed transformers. No code from a "
            "checkpoint is run."
        )
    if "text_config" in CONFIG_MAPPING[kind].sub_configs:
        raise StartupError(f"The architecture {causal} is not supported: it is multimodal.")
    written.pop("quantization_config", None)  # aserve's own formats read the weights
    try:
        return (own := CONFIG_MAPPING[kind]).from_dict(own._decode_special_floats(written))
    except Exception as error:  # each config class checks its values in its own way
        raise StartupError(f"transformers refuses this config.json: {error}") from None


def context_length(config: Any) -> int:
    length = max(getattr(config, "max_position_embeddings", None) or 0, 0) or _UNSTATED_CONTEXT
    rope = getattr(config, "rope_parameters", None) or {}
    for each in (rope, *(nested for nested in rope.values() if isinstance(nested, dict))):
        trained = each.get("original_max_position_embeddings") or length
        # Past this, LongRoPE changes the angles of all earlier tokens, whose keys are cached.
        if each.get("rope_type") == "longrope":
            return int(trained)
        if each.get("rope_type") == "yarn":
            length = max(length, int(trained * (each.get("factor") or 1)))
    return length


def read_sizes(text: str) -> dict[str, int]:
    config, sizes = read_config(text), {}
    for key in "vocab_size", "num_hidden_layers", "num_attention_heads":
        try:
            sizes[key] = int(getattr(config, key))
        except Exception:  # transformers has an error of its own for a size that differs by layer
            raise StartupError(
                f"The model type {config.model_type} is not supported: its config does not give "
                f"one {key}."
            ) from None
    return sizes | {"context_length": context_length(config)}


if __name__ == "__main__":
    try:
        print(json.dumps(read_sizes(sys.stdin.read())))
    except StartupError as error:
        sys.exit(str(error))
