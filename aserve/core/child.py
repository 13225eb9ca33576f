"""Ask a child process something that takes torch to answer, since the frontend never imports it."""

import os
import subprocess
import sys

from aserve.core.errors import StartupError
from aserve.core.launchers import python_path

_SECONDS = 300


def ask_child(module: str, question: str, purpose: str) -> str:
    """What the module prints. If it fails, its standard error becomes a `StartupError`."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", module],
            input=question,
            capture_output=True,
            encoding="utf-8",
            env=os.environ | {"PYTHONPATH": python_path(), "PYTHONUTF8": "1"},
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise StartupError(f"{purpose} took more than {_SECONDS} s.") from None
    if status := child.returncode:
        raise StartupError(child.stderr.strip() or f"{purpose} ended with status {status}.")
    return child.stdout
