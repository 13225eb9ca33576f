"""GSM8K's questions and examples, from the user's files or from its authors' repository."""

import hashlib
import http.client
import os
import sys
import urllib.request
from itertools import islice
from pathlib import Path

from aserve.bench.gsm8k import SHOTS, Problem
from aserve.bench.json_lines import read_json_lines
from aserve.core.errors import StartupError

SOURCE = (
    "https://raw.githubusercontent.com/openai/grade-school-math/"
    "3101c7d5072418e28b9008a6636bde82a006892c/grade_school_math/data"
)
DIGESTS = {
    "test.jsonl": "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
    "train.jsonl": "17f347dc51477c50d4efb83959dbb7c56297aba886e5544ee2aaed3024813465",
}
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "aserve/gsm8k")
_MAX_BYTES = 1 << 24


def read_task(
    data: Path | None, examples: Path | None, limit: int | None
) -> tuple[list[Problem], dict[str, Problem]]:
    """The worked examples, and the first `limit` questions by where each was read."""
    if data and data.is_dir():
        data /= "test.jsonl"
    problems = dict(islice(read_json_lines(data or _fetch("test.jsonl"), Problem), limit))
    beside = [data.with_name(name) for name in ("shots.jsonl", "train.jsonl")] if data else []
    examples = examples or next(filter(Path.exists, beside), None) or _fetch("train.jsonl")
    shots = [shot for _, shot in islice(read_json_lines(examples, Problem), SHOTS)]
    if len(shots) < SHOTS:
        raise StartupError(f"{examples} has {len(shots)} examples, and the task needs {SHOTS}.")
    print(f"The {SHOTS} worked examples are from {examples}.", file=sys.stderr)
    return shots, problems


def _fetch(name: str) -> Path:
    path, url = CACHE / name, f"{SOURCE}/{name}"
    try:
        if path.exists() and _is_genuine(name, path.read_bytes()):
            return path
        print(f"Downloading {url}", file=sys.stderr, flush=True)
        with urllib.request.urlopen(url, timeout=30) as reply:
            content = reply.read(_MAX_BYTES)
        if not _is_genuine(name, content):
            raise ValueError("its checksum is wrong")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except (OSError, ValueError, http.client.HTTPException) as error:
        flag = "--data" if name == "test.jsonl" else "--shots"
        raise StartupError(
            f"GSM8K's {name} could not be fetched: {error}. Name a copy of it with {flag}."
        ) from None
    return path


def _is_genuine(name: str, content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == DIGESTS[name]
