"""Whether a folder's config.json describes the served model. The ranks check its tensors."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from aserve.core.errors import StartupError
from aserve.core.json_options import JsonObject
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options
from aserve.core.overrides import find_model

# Keys that trainers and new releases of transformers rewrite, and that no forward pass reads.
_IRRELEVANT = re.compile(
    r"token_id|drop|init|use_cache|dtype|version|name_or_path|architectures|auto_map|loss"
    r"|output_|quantization|compression|implementation|unsloth|pretraining_tp|nextn|mtp"
)
_ROPE = "rope_parameters", "rope_scaling"


def find_weights(model: str, served: ModelConfig, hf_overrides: JsonObject | None = None) -> Path:
    """The folder of `model`, which may be a name on the hub."""
    options = Options(model_impl=served.model_impl, hf_overrides=hf_overrides)
    try:
        folder, config = find_model(model, options)[:2]
    except (OSError, RuntimeError) as error:  # such as a name that is too long for a path
        raise StartupError(str(error)) from None
    old, new = _settings(served), _settings(config)
    # transformers writes out the defaults as it saves, so a key that only one has says nothing.
    for key in (key for key in old if key in new and old[key] != new[key]):
        raise StartupError(
            f"{folder} does not fit the served model: its {key} is {new[key]}, not {old[key]}."
        )
    return folder


def _settings(config: ModelConfig) -> dict[str, Any]:
    written = dict(_flatten(json.loads(config.json)))
    if not any(key.endswith("rope_type") for key in written):
        written["rope_type"] = written.get("type", "default")
    if config.quantization is None:
        return written | {"quantization": "none"}
    details = {f"quantization's {key}": value for key, value in asdict(config.quantization).items()}
    return written | {"quantization": config.quantization.name} | details


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if value is None or _IRRELEVANT.search(key):
            continue
        if isinstance(value, dict):  # RoPE's settings stand at the top, or under either key
            yield from _flatten(value, prefix if key in _ROPE else f"{prefix}{key}.")
        else:
            yield prefix + key, value
