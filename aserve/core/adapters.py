"""LoRA adapters as PEFT saves them: what their config asks for. The ranks read their tensors."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from aserve.core.checkpoint import read_settings
from aserve.core.errors import StartupError
from aserve.core.model_config import reading_config

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"

# Config keys that, if set, make an adapter more than a low-rank term on each of some linears.
_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "saving whole modules",
    "trainable_token_indices": "training embeddings",
    "lora_bias": "a bias on lora_B",
    "target_parameters": "adapting bare parameters, such as experts,",
    "layer_replication": "replicating layers",
    "alora_invocation_tokens": "activated LoRA",
}
# PEFT switches on each new variant by a key `use_*` or `*_config`. These leave inference as it is.
_HARMLESS = "use_rslora", "eva_config", "velora_config", "megatron_config", "runtime_config"
_OF_INITIALIZATION = "loftq_config", "corda_config", "astra_config", "lora_ga_config"
# The other initializations, such as PiSSA and LoftQ, also change the base model's weights.
_PLAIN_INITIALIZATIONS = None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"

Rank = Annotated[int, Meta(ge=1)]


class AdapterConfig(Struct, frozen=True):
    """Defaults are PEFT's."""

    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str = []
    exclude_modules: list[str] | str = []
    layers_to_transform: list[int] | int = []

    def __post_init__(self) -> None:
        whole = [p for p in (self.target_modules, self.exclude_modules) if isinstance(p, str)]
        for pattern in (*self.rank_pattern, *self.alpha_pattern, *whole):
            try:
                (_selects if pattern in whole else _matches)(pattern, "")
            except re.error as error:
                raise ValueError(f"{pattern!r} is no regular expression: {error}") from None

    def rank(self, module: str) -> int:
        return next((r for key, r in self.rank_pattern.items() if _matches(key, module)), self.r)

    def scale(self, module: str) -> float:
        alphas = (alpha for key, alpha in self.alpha_pattern.items() if _matches(key, module))
        rank = self.rank(module)
        return next(alphas, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    def surely_targets(self, module: str) -> bool:
        """Whether PEFT would have adapted this module, had the adapter's base model had it."""
        if self.layers_to_transform != [] or _selects(self.exclude_modules, module):
            return False
        return self.target_modules == "all-linear" or _selects(self.target_modules, module)


class AdapterSource(Struct, frozen=True):
    id: int  # from 1. Never reused, so a name that is reused finds no stale prefix
    name: str
    config: AdapterConfig
    files: list[str]  # copies of its tensors' file. A rank reads the first that its host has


def read_adapter_folder(folder: Path) -> tuple[AdapterConfig, Path]:
    """The config, and the file of tensors. Refuses what is not plain LoRA."""
    if not (path := folder / CONFIG_FILE).exists():
        raise StartupError(
            f"{folder} has no {CONFIG_FILE}. Name a folder that PEFT's save_pretrained wrote."
        )
    written = {key: value for key, value in read_settings(path).items() if value is not None}
    with reading_config(path):
        _refuse_variants(written)
        config = msgspec.convert(written, AdapterConfig, strict=False)
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return config, folder / name
    raise StartupError(f"{folder} has no {WEIGHT_FILES[0]}.")


def _refuse_variants(written: dict[str, Any]) -> None:
    if (kind := written.get("peft_type", "LORA")) != "LORA":
        raise ValueError(f"its peft_type is {kind}, and only LORA is supported.")
    remedy = "is not supported. Merge the adapter into its base model, and serve that."
    for key, value in written.items():
        variant = key.startswith("use_") or key.endswith("_config")
        if value and (key in _REFUSED or (variant and key not in _HARMLESS + _OF_INITIALIZATION)):
            what = _REFUSED.get(key, "that variant of LoRA")
            raise ValueError(f"it sets {key} to {value}, and {what} {remedy}")
    if (bias := written.get("bias", "none")) != "none":
        raise ValueError(f"it sets bias to {bias}, and training the biases {remedy}")
    if (start := written.get("init_lora_weights")) not in _PLAIN_INITIALIZATIONS:
        raise ValueError(f"it sets init_lora_weights to {start}, and a changed base model {remedy}")


def _selects(modules: list[str] | str, module: str) -> bool:
    """A text is a regular expression for the whole name. A list has the last parts of names."""
    if isinstance(modules, str):
        return re.fullmatch(modules, module) is not None
    return any(f".{module}".endswith(f".{each}") for each in modules)


def _matches(pattern: str, module: str) -> bool:
    """A pattern stands for the last parts of a module's name."""
    return re.fullmatch(rf"(?:.*\.)?(?:{pattern})", module) is not None
