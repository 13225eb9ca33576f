"""An image-to-text model's config.json as transformers reads it.

Run as a child of the frontend, it prints the language model's part with all its defaults.
"""

import json
import sys
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from aserve.core.errors import StartupError

OMNI = "nemotron_h_omni"
_OMNI_TYPES = OMNI, "NemotronH_Nano_Omni_Reasoning_V3"
# Language models that differ from one of aserve's only by what images do in them.
_SAME_FOR_TEXT = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}


def read_config(written: dict[str, Any]) -> Any:
    """Only transformers' own classes are used, whatever code the checkpoint names."""
    written = {key: value for key, value in written.items() if key != "quantization_config"}
    kind = str(written.get("model_type"))
    if kind in _OMNI_TYPES:
        kind, written = OMNI, _as_transformers_writes_omni(written)
    elif kind not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        raise StartupError(
            f"The model type {kind} is not an image-to-text model of the installed transformers. "
            "No code from a checkpoint is run."
        )
    try:
        return (own := CONFIG_MAPPING[kind]).from_dict(own._decode_special_floats(written))
    except Exception as error:  # each config class checks its values in its own way
        raise StartupError(f"transformers refuses this config.json: {error}") from None


def rotary_axes(config: Any) -> tuple[int, ...]:
    """Qwen2-VL gives each axis a run of the frequencies, and later ones deal them out in turn."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if _SAME_FOR_TEXT.get(text.model_type) == "qwen2":
        counts = rope.get("mrope_section", (16, 24, 24))
        return tuple(axis for axis, count in enumerate(counts) for _ in range(count))
    if not text.model_type.startswith(("qwen3_5", "qwen3_vl")):
        return ()
    counts = rope.get("mrope_section", (24, 20, 20) if "vl" in text.model_type else (11, 11, 10))
    frequencies = range(int(text.head_dim * rope.get("partial_rotary_factor", 1)) // 2)
    return tuple(n % 3 if n // 3 < counts[n % 3] else 0 for n in frequencies)


def language_model(written: dict[str, Any]) -> dict[str, Any]:
    if written.get("model_type") not in (*MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, *_OMNI_TYPES):
        return written  # it may still be a causal model, for text alone
    config = read_config(written)
    if (text := config.get_text_config()) is config or config.is_encoder_decoder:
        raise StartupError(f"The model type {config.model_type} has no causal language model.")
    own = json.loads(text.to_json_string(use_diff=False))
    own |= {"model_type": _SAME_FOR_TEXT.get(text.model_type, text.model_type)}
    own |= {key: written[key] for key in ("quantization_config",) if key in written}
    dtype = written.get("dtype") or written.get("torch_dtype") or own.get("dtype")
    tied = getattr(config, "tie_word_embeddings", own.get("tie_word_embeddings", False))
    return dict(own, architectures=None, dtype=dtype, tie_word_embeddings=tied)


def _as_transformers_writes_omni(written: dict[str, Any]) -> dict[str, Any]:
    """NVIDIA's first release describes its towers for code of its own. Audio is left out."""
    vision = written.get("vision_config") or {}
    known = CONFIG_MAPPING["radio"].__annotations__
    vision = {key: value for key, value in vision.items() if key in known and value is not None}
    frames = {"video_temporal_patch_size": 2}
    kept = {key: value for key, value in written.items() if not key.startswith(("audio", "sound"))}
    return kept | frames | {"model_type": OMNI, "vision_config": vision | frames}


if __name__ == "__main__":
    try:
        print(json.dumps(language_model(json.load(sys.stdin))))
    except StartupError as error:
        sys.exit(str(error))
