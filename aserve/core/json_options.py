"""Options whose value is a JSON object: text on a command line, or a dict in Python."""

import json
from typing import Any

JsonObject = str | dict[str, Any]


def read_object(name: str, written: JsonObject | None) -> dict[str, Any]:
    try:
        settings = json.loads(written) if isinstance(written, str) else written or {}
    except ValueError as error:
        raise ValueError(f"{name} is not JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{name} must be a JSON object")
    return settings
