"""Where a drafter's weights are, and which kind its config says that it is."""

import json
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from aserve.core.errors import StartupError
from aserve.core.model_config import ModelConfig, parse_model_config, reading_config

DrafterKind = Literal["mtp", "dspark", "eagle3", "draft"]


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
        if (kind := _kind(written)) != "draft":
            # Each publisher nests some of the keys in another place.
            for nested in "transformer_layer_config", "eagle_config", "dflash_config":
                written |= written.get(nested) or {}
            written |= {"architectures": []}
        return DrafterSource(kind, parse_model_config(written, path), str(folder))


def _kind(written: dict[str, Any]) -> DrafterKind:
    architectures = " ".join(map(str, written.get("architectures") or ())).lower()
    if (declared := written.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ValueError(f"of the drafters in speculators' layout, {declared} is not supported")
    if "dspark" in architectures or "dflash_config" in written:
        return "dspark"
    if "eagle3" in architectures or written.keys() & {"draft_vocab_size", "speculators_model_type"}:
        return "eagle3"
    if "eagle" in architectures:
        raise ValueError("EAGLE 1 and 2 are not supported, only EAGLE-3")
    return "draft"
