"""What a checkpoint's safetensors files hold, from their headers alone and with no torch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_LONGEST_HEADER = 100_000_000  # the format's own limit, in bytes


def in_draft_layers(name: str) -> bool:
    """Whether a tensor or module belongs to draft layers that are stored under `mtp`."""
    return "mtp" in name.split(".")[:2]


def first_stored_dtype(folder: Path, wanted: Callable[[str], bool]) -> str | None:
    """The dtype, such as "I8", of the first tensor whose name is `wanted`.

    None if there is none to be read, as before a download. The loader reports damaged files.
    """
    try:
        path = folder / SINGLE_FILE
        if not path.exists():
            files = json.loads((folder / INDEX_FILE).read_bytes())["weight_map"]
            path = folder / next(file for name, file in files.items() if wanted(name))
        return next(str(entry["dtype"]) for name, entry in _header(path).items() if wanted(name))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, StopIteration):
        return None


def _header(path: Path) -> Any:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(min(length, _LONGEST_HEADER)))
