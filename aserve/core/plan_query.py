"""Ask for a model's sharding plan. Its modules need torch, so a child process builds them."""

import os
import subprocess
import sys

from msgspec import Struct, json

from aserve.core.drafter_source import DrafterSource
from aserve.core.errors import StartupError
from aserve.core.launchers import python_path
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options

_SECONDS = 300


class PlanQuery(Struct):
    config: ModelConfig
    options: Options
    memory: float = 80.0  # of each device, in GiB
    drafter: DrafterSource | None = None


def ask_for_plan(query: PlanQuery) -> str:
    """Raises `StartupError` if the model's family cannot run this config with these options."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", "aserve.runner.plan_report"],
            input=json.encode(query).decode(),
            capture_output=True,
            encoding="utf-8",
            env=os.environ | {"PYTHONPATH": python_path(), "PYTHONUTF8": "1"},
            timeout=_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise StartupError(f"Planning the model took more than {_SECONDS} s.") from None
    if status := child.returncode:
        raise StartupError(child.stderr.strip() or f"Planning ended with status {status}.")
    return child.stdout
