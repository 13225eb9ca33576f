"""Where a drafter's weights are, and which kind its config says that it is."""

import json
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from aserve.core.errors import StartupError
from aserve.core.model_config import ModelConfig, parse_model_config, reading_config

DrafterKind = Literal["mtp", "dspark", "eagle3", "draft"]
_TAPS = "eagle_aux_hidden_state_layer_ids"


class DrafterSource(Struct, frozen=True):
    kind: DrafterKind
    config: ModelConfig  # of its layers, with the drafter's own keys beside theirs
    folder: str | None = None  # none for layers in the target's checkpoint

    @property
    def built_in(self) -> bool:
        return self.folder is None


def read_drafter(folder: Path) -> DrafterSource:
    path = folder / "config.json"
    if not path.exists():
        raise StartupError(f"The draft_model {folder} has no config.json.")
    with reading_config(path):
        written = msgspec.convert(json.loads(path.read_bytes()), dict[str, Any])
        if (kind := _kind(written, folder)) != "draft":
            written = _in_one_dialect(written, kind)
        return DrafterSource(kind, parse_model_config(written, path), str(folder))


def _in_one_dialect(written: dict[str, Any], kind: DrafterKind) -> dict[str, Any]:
    """Each publisher nests some of the keys in another place, and counts layers in its own way."""
    own: dict[str, Any] = {"architectures": [], _TAPS: written.get(_TAPS)}
    flat = dict(written)
    for nested in "transformer_layer_config", "eagle_config", "dflash_config":
        flat |= written.get(nested) or {}
    if kind == "dspark":
        dspark = "dspark" in _architectures(written) or flat.get("projector_type") == "dspark"
        own["dflash"] = not dspark
    # speculators names the layers whose inputs are read. The others name those that give them.
    elif not own[_TAPS] and (outputs := flat.get(_TAPS) or flat.get("target_layer_ids")):
        own[_TAPS] = [layer + 1 for layer in outputs]
    return flat | own


def _architectures(written: dict[str, Any]) -> str:
    return " ".join(map(str, written.get("architectures") or ())).lower()


def _kind(written: dict[str, Any], folder: Path) -> DrafterKind:
    if "dflash2" in (architectures := _architectures(written)):
        raise ValueError("DFlash 2 is not supported")
    if (declared := written.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ValueError(f"of the drafters in speculators' layout, {declared} is not supported")
    if "dspark" in architectures or "dflash_config" in written:
        return "dspark"
    if "eagle3" in architectures or written.keys() & {"draft_vocab_size", "speculators_model_type"}:
        return "eagle3"
    # EAGLE's authors describe their head as a Llama of one layer, and give it no tokenizer.
    head = written.get("num_hidden_layers") == 1 and not (folder / "tokenizer.json").exists()
    if "eagle" in architectures or head:
        raise ValueError("EAGLE 1 and 2 are not supported, only EAGLE-3")
    return "draft"
